"""The optional features that the target `vulkan:subgroup` needs, and whether a card has them."""

import re

GENERIC = "generic"  # The variant that runs on every card.
SUBGROUP = "subgroup"
MIN_SUBGROUP_SIZE = 8
_FEATURES = ("storageBuffer16BitAccess", "storageBuffer8BitAccess", "shaderInt8")
_SHUFFLE = 0x10  # VK_SUBGROUP_FEATURE_SHUFFLE_BIT


def missing_features(description: str) -> list[str]:
    """Lists what a card lacks for `SUBGROUP`, given IREE's description of it."""
    fields = dict(re.findall(r"(\w+)=(\w+)", description))
    missing = [name for name in _FEATURES if fields.get(name) != "yes"]
    if not int(fields.get("operations", "0"), 16) & _SHUFFLE:
        missing.append("subgroup shuffles")
    if int(fields.get("minSubgroupSize", "0")) < MIN_SUBGROUP_SIZE:
        missing.append(f"subgroups of {MIN_SUBGROUP_SIZE} or more")
    return missing
