"""The model families, by the `model_type` of their config.json."""

from sharkrun.errors import SharkrunError
from sharkrun.export.config import Config
from sharkrun.export.layers import Build
from sharkrun.export.models.llama import Llama

_FAMILIES = {"llama": Llama}


def family(config: Config) -> type[Llama]:
    name = str(config.get("model_type"))
    if name not in _FAMILIES:
        raise SharkrunError(
            f"unsupported architecture {name!r}: sharkrun exports {', '.join(_FAMILIES)} models"
        )
    kinds = config.get("architectures", [])
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if not str(kind).endswith("ForCausalLM"):
            raise SharkrunError(f"unsupported architecture {kind!r}: it is not a causal model")
    if "quantization_config" in config.settings:
        raise SharkrunError("the checkpoint is quantised: export the original with --weights q8")
    return _FAMILIES[name]


def build_model(config: Config, build: Build) -> Llama:
    return family(config)(config, build)
