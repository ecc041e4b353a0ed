"""Chooses a target from the name that a user types, or from this machine's hardware."""

import re
from collections.abc import Callable, Iterable

from sharkrun.errors import SharkrunError, require_known
from sharkrun.export.compiler.targets import EMULATIONS, INSTRUCTION_SETS, Target
from sharkrun.runtime.devices import gpus, vulkan
from sharkrun.runtime.devices.cuda import HOPPER, OLDEST, capability, ptx_level
from sharkrun.system import cpu


def _by_alias(groups: dict[str, str]) -> dict[str, str]:
    """Maps each architecture, and each of its space-separated aliases, to the architecture."""
    return {
        name: architecture
        for architecture, names in groups.items()
        for name in (architecture, *names.split())
    }


_CUDA = {
    "sm_80": "a100 a30 ampere",
    "sm_70": "v100 volta",
    "sm_75": "t4 rtx2080 turing",
    "sm_86": "a10 a40 a6000 rtx3060 rtx3070 rtx3080 rtx3090",
    "sm_89": "l4 l40 l40s rtx4060 rtx4070 rtx4080 rtx4090 ada",
    "sm_90": "",
    HOPPER: "h100 h200 h800 h20 gh200 hopper",
    "sm_100": "b200 blackwell",
    "sm_120": "rtx5070 rtx5080 rtx5090",
} | dict.fromkeys(("sm_60", "sm_61", "sm_72", "sm_87", "sm_103", "sm_110", "sm_121"), "")
_HIP = {
    "gfx942": "mi300 mi300a mi300x mi325x cdna3",
    "gfx90a": "mi210 mi250 mi250x cdna2",
    "gfx950": "mi350x mi355x cdna4",
    "gfx1100": "rx7900xt rx7900xtx w7900 rdna3",
    "gfx1101": "rx7700xt rx7800xt",
    "gfx1200": "rx9060xt",
    "gfx1201": "rx9070 rx9070xt rdna4",
} | dict.fromkeys(("gfx1103", "gfx1150", "gfx1151"), "")
# IREE has no HIP target for the AMD ones.
_VULKAN_ONLY = ["arc", "rdna2", "rx6800", "rx6900xt", "rx7600", "gfx1030", "gfx1031", "gfx1102"]
# For each family, every name that it takes and the architecture meant. The first is the default.
_GPUS = {
    "cuda": _by_alias(_CUDA),
    "hip": _by_alias(_HIP),
    # The generic module serves every Vulkan card.
    "vulkan": dict.fromkeys(
        ["generic", *_by_alias(_CUDA), *_by_alias(_HIP), *_VULKAN_ONLY], "generic"
    )
    | {name: name for name in (vulkan.SUBGROUP, *EMULATIONS)},
    "metal": dict.fromkeys(["generic", "apple", "m1", "m2", "m3", "m4", "m5"], "generic"),
}


def runnable_instruction_sets() -> list[str]:
    """Lists those that this CPU has, the fastest first."""
    return [
        name
        for name, isa in INSTRUCTION_SETS.items()
        if isa.architecture == cpu.architecture() and not cpu.missing(isa.features)
    ]


def parse_target(text: str, find: Callable[[], Iterable[gpus.Card]] = gpus.detected) -> Target:
    """Parses `--target`. For `auto`, or a family with no architecture, `find` lists the GPUs."""
    family, _, variant = text.lower().partition(":")
    if text.lower() == "auto":
        for card in find():
            if not _objection(card):
                return _for_card(card)
        family = "cpu"
    if family == "cpu":
        variant = variant or runnable_instruction_sets()[0]
        require_known("cpu target", [variant], INSTRUCTION_SETS)
        return Target(family, variant)
    if not variant:  # A card's name alone says which family it needs.
        for vendor, known in (
            ("cuda", _GPUS["cuda"]),
            ("hip", _GPUS["hip"]),
            ("vulkan", _VULKAN_ONLY),
        ):
            if _normalised(family) in map(_normalised, known):
                family, variant = vendor, family
    if family not in _GPUS:
        raise SharkrunError(
            f"unknown target {text!r}: use auto, cpu[:{'|'.join(INSTRUCTION_SETS)}], "
            "cuda[:ARCH], hip[:ARCH], vulkan or metal"
        )
    names = {_normalised(name): architecture for name, architecture in _GPUS[family].items()}
    if not variant and family in ("cuda", "hip"):
        found = (_best_variant(card) for card in find() if card.family == family)
        variant = next((each for each in found if each in _GPUS[family]), "")
    if not variant and family == "vulkan":
        # A software renderer says nothing about the card that the bundle is meant for.
        cards = [card for card in find() if card.family == family and not card.is_software]
        variant = min(cards, key=lambda card: card.shares_host_memory).architecture if cards else ""
    if variant and _normalised(variant) not in names:
        listed = _GPUS[family] if family != "vulkan" else [vulkan.GENERIC, vulkan.SUBGROUP]
        other = "; for another card, use vulkan" if family != "vulkan" else ""
        raise SharkrunError(
            f"unknown {family} target {variant!r}: use one of {', '.join(listed)}{other}"
        )
    return Target(family, names[_normalised(variant)] if variant else next(iter(names.values())))


def _best_variant(card: gpus.Card) -> str:
    return HOPPER if card.family == "cuda" and card.runs(HOPPER) else card.architecture


def _for_card(card: gpus.Card) -> Target:
    if card.architecture in _GPUS[card.family]:
        return Target(card.family, _best_variant(card))
    return Target(card.family, f"sm_{ptx_level(card.architecture)}")  # An NVIDIA card, unlisted.


def _objection(card: gpus.Card) -> str | None:
    """Says why `auto` does not take this card, if it does not."""
    if card.family == "cuda" and capability(card.architecture) < OLDEST:
        return f"it is a {card.architecture}, and sharkrun needs sm_{OLDEST} or later"
    if card.family == "hip" and card.architecture not in _GPUS["hip"]:
        return f"sharkrun has no hip target for a {card.architecture}"
    if card.is_software:
        return "it is a software renderer"
    if card.family == "vulkan" and card.shares_host_memory:
        return "it has no memory of its own; --target vulkan uses it anyway"
    return None


def passed_over() -> list[str]:
    """Gives a line for each GPU or failing driver that `auto` meets before its choice."""
    lines = []
    for family in gpus.FAMILIES:
        found, problem = gpus.search(family)
        if problem:
            lines.append(f"Passed over {problem}")
        for card in found:
            objection = _objection(card)
            if not objection:
                return lines
            if not card.is_software:
                lines.append(f"Passed over {card}: {objection}")
    return lines


def explain_auto() -> list[str]:
    """Gives lines that say what `auto` passes over, and what it chooses."""
    lines = passed_over()
    for card in gpus.detected():
        if not _objection(card):
            return [*lines, f"Chose {_for_card(card)}, for {card}"]
    why = "no GPU can be used" if lines else "no GPU was found"
    if any(card.is_software for card in gpus.detected()):
        why += " (Vulkan has a software renderer, which is slower)"
    return [*lines, f"Chose {parse_target('cpu')}, as {why}"]


def _normalised(name: str) -> str:
    return re.sub(r"[ _-]", "", name)
