"""transformers' own model for a config, built with no weights. No code from a checkpoint runs."""

import dataclasses
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.models.auto import modeling_auto

from sharkrun.bundle.signature import MAX_CONTEXT
from sharkrun.errors import SharkrunError, require_integer
from sharkrun.export.models import limits
from sharkrun.export.per_token import Untraceable

EXPERTS_IMPLEMENTATION = "sharkrun"
MAX_MODULES = 200_000
MAX_CONSTANT = 1 << 28  # Elements of a buffer, of a table, or of a constant that the code makes.

# These can name code to fetch, or say how weights are stored, which is the checkpoint's business.
_DROPPED = re.compile(r".*_implementation(_\w+)?|auto_map|quantization_config|(torch_)?dtype")
_LAYER_COUNT = re.compile(r"(\w+_)?n(um)?_(\w+_)?layers?|(en|de)coder_layers")
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
_GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@contextmanager
def quietly() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def refusing_failures(prefix: str) -> Iterator[None]:
    """Turns any exception from transformers' code into a refusal."""
    try:
        yield
    except SharkrunError:
        raise
    except Exception as error:
        message = " ".join(str(error).split())[:300]
        raise Untraceable(f"{prefix} ({type(error).__name__}: {message})") from error


class Reference:
    """The model, with meta tensors for what a checkpoint holds, and real ones for the rest."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.model_type = str(settings.get("model_type"))
        with refusing_failures("cannot be built from its config.json"):
            self.model = _build(self.model_type, _checked(settings))
        # Tied tensors have several names. The first stands for them all.
        names: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            names[tensor].append(name)
        self.stored = {aliases[0]: tensor for tensor, aliases in names.items()}
        self.aliases = {aliases[0]: aliases for aliases in names.values()}
        self.module_names = {module: name for name, module in self.model.named_modules()}
        config = self.model.config
        # The tokens that stand for an image or the like, which a text does not have.
        self.placeholders = {
            token
            for name, token in vars(config).items()
            if _PLACEHOLDER.fullmatch(name) and isinstance(token, int)
        }

    @property
    def max_context(self) -> int:
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context is None or context == -1:
            raise Untraceable("has no max_position_embeddings, which sets the context")
        require_integer("config.json's max_position_embeddings", context, 2, MAX_CONTEXT)
        return int(context)

    @contextmanager
    def holding(self, tensors: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Puts these in place of parameters and buffers, and later undoes all that a run stores."""
        saved = {module: dict(vars(module)) for module in self.module_names}
        for module in saved:
            for kind in ("_parameters", "_buffers"):
                own = vars(module)[kind].items()
                vars(module)[kind] = {name: tensors.get(each, each) for name, each in own}
        try:
            yield
        finally:
            for module, attributes in saved.items():
                vars(module).clear()
                vars(module).update(attributes)

    def undeclared_settings(self) -> set[str]:
        """Names the settings that the config holds, but that its class does not know."""
        undeclared = set()
        for config in (self.model.config, self.model.config.get_text_config()):
            declared = {field.name for field in dataclasses.fields(config)}
            undeclared |= vars(config).keys() - declared - {"model_type"}
        return undeclared

    def computed_buffers(self) -> list[Tensor]:
        """Lists the buffers that a checkpoint does not hold, such as rotary frequencies."""
        return [buffer for buffer in self.model.buffers() if not buffer.is_meta]


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in settings.items():
        if _LAYER_COUNT.fullmatch(name) and isinstance(value, int) and value > 0:
            require_integer(f"config.json's {name}", value, 1, limits.MAX_LAYERS)
        if not _DROPPED.fullmatch(name):
            checked[name] = _checked(value) if isinstance(value, dict) else value
    return checked


def _build(model_type: str, settings: dict[str, Any]) -> Any:
    auto_class: Any
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        auto_class = transformers.AutoModelForCausalLM
    elif model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        auto_class = transformers.AutoModelForImageTextToText
    else:
        raise Untraceable(
            f"is no causal language model that transformers {transformers.__version__} knows"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class.from_dict(config_class._decode_special_floats(settings))  # noqa: SLF001
    if config.is_encoder_decoder:
        raise Untraceable("has an encoder")
    with torch.device("meta"), _limiting_modules():
        model = auto_class.from_config(
            config, trust_remote_code=False, attn_implementation="eager", dtype=torch.float32
        )
    for name in config.architectures or []:
        if name != type(model).__name__ and not name.endswith(_GENERATING_CLASSES):
            raise Untraceable(f"is a {name[:100]}, which is not a causal model")
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._experts_implementation = EXPERTS_IMPLEMENTATION  # noqa: SLF001
    _compute_buffers(model)
    return model.eval().requires_grad_(False)


@contextmanager
def _limiting_modules() -> Iterator[None]:
    count = 0

    def on_registration(*_: Any) -> None:
        nonlocal count
        count += 1
        if count > MAX_MODULES:
            raise Untraceable(f"has more than {MAX_MODULES:,} modules")

    with register_module_module_registration_hook(on_registration):
        yield


def _compute_buffers(model: Any) -> None:
    """Has the model initialise the buffers that no checkpoint holds, as it does when it loads."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True  # noqa: SLF001
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        if buffer.numel() > MAX_CONSTANT:
            raise Untraceable(f"has a buffer, {name}, of more than {MAX_CONSTANT:,} elements")
        path, _, attribute = name.rpartition(".")
        # One that it forgets stays NaN, and fails the proof if it is used.
        unset = torch.full_like(
            buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu"
        )
        module: nn.Module = model.get_submodule(path)
        module.register_buffer(attribute, unset, persistent=False)
    for module in model.modules():
        module._is_hf_initialized = False  # noqa: SLF001
    model.initialize_weights()
