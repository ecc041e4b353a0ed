"""The vision towers, a file for each family.

A config whose model has a tower holds the image processor's settings under `PROCESSOR_KEY`. The
manifest stores that config, so a rebuild has a tower exactly if the old bundle had one.
"""

from collections.abc import Callable

from sharkrun.export.config import Config
from sharkrun.export.models.towers import gemma4, qwen3_5, siglip
from sharkrun.export.nn.vision import VisionTower

PROCESSOR_KEY = "sharkrun_image_processor"
# By `model_type`. Each takes config.json, and the image processor's settings.
TOWERS: dict[str, Callable[[Config, Config], VisionTower]] = {
    "idefics3": siglip.idefics3,
    "smolvlm": siglip.idefics3,
    "gemma3": siglip.gemma3,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5,
    "gemma4": gemma4.gemma4,
}


def describe_tower(config: Config) -> VisionTower | None:
    if PROCESSOR_KEY not in config.settings:
        return None
    return TOWERS[config.get("model_type")](config, config.section(PROCESSOR_KEY))
