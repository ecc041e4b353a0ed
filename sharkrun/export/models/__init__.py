"""Builds a model from its config. `families` lists the files that do so."""

from sharkrun.errors import SharkrunError
from sharkrun.export.config import Config
from sharkrun.export.models.families import CAUSAL_CLASSES, FAMILIES
from sharkrun.export.nn.decoder import CausalLM
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.settings import ExportSettings


def describe(config: Config) -> CausalLM:
    """Gives the config's model, with no buffers yet, or refuses a config that it cannot honour."""
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise SharkrunError(
            f"unsupported architecture {model_type!r}: "
            f"sharkrun exports {', '.join(FAMILIES)} models"
        )
    classes = config.get("architectures", [])
    for name in classes if isinstance(classes, list) else [classes]:
        if not str(name).endswith(CAUSAL_CLASSES):
            raise SharkrunError(f"unsupported architecture {name!r}: it is not a causal model")
    if "quantization_config" in config.settings:
        raise SharkrunError(
            "the checkpoint is quantised (it has a quantization_config): "
            "export the original with --weights q8"
        )
    config.one_of("is_causal", True)
    if not model_type.startswith("gemma4"):
        config.refuse("per_layer_config")
    return FAMILIES[model_type](config)


def build_model(config: Config, settings: ExportSettings) -> ExportedModel:
    """Gives the config's model, ready to trace."""
    return ExportedModel(lambda: describe(config), settings)
