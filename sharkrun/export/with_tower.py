"""Decides whether an export includes the checkpoint's vision tower."""

from collections.abc import Callable
from typing import Any

from sharkrun.errors import SharkrunError
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.config import Config
from sharkrun.export.models import build_model
from sharkrun.export.models.pooling import is_pooling
from sharkrun.export.models.towers import PROCESSOR_KEY, TOWERS
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.weighted import Weighted


def with_tower(
    settings: dict[str, Any],
    read_processor: Callable[[], dict[str, Any]],
    check_tensor: Callable[[str, tuple[int, ...]], None],
    notes: list[str],
) -> dict[str, Any]:
    """Gives the config with its tower, if that can be exported. If not, a note says why."""
    has_tower = settings.get("model_type") in TOWERS and settings.get("vision_config")
    if not has_tower or is_pooling(settings):
        return settings
    try:
        if not (processor := read_processor()):
            raise SharkrunError("the checkpoint has no preprocessor_config.json")
        extended = settings | {PROCESSOR_KEY: processor}
        any_export = ExportSettings(parse_target("cpu:portable"), "f32", "f32", 1, 1)
        tower = build_model(Config(extended), any_export).tower
        assert tower is not None
        for module in tower.modules():
            for _, source in module.stored_weights() if isinstance(module, Weighted) else ():
                for name, shape in source.tensors.items():
                    check_tensor(name, shape)
    except SharkrunError as error:
        notes.append(f"The model will not take images: {error}")
        return settings
    return extended
