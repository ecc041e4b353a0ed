"""Reads an adapter's adapter_config.json, as PEFT's `LoraConfig` means it."""

import math
import re
from collections.abc import Iterable
from typing import Any

from sharkrun.bundle.signature import MAX_RANK
from sharkrun.errors import SharkrunError, get_typed, require, require_integer, require_number

MERGE = "merge it into its model with PEFT, and export that"
# The settings that we follow, or that only concern training. Any other has to be unset.
# What `bias` and `modules_to_save` mean for a model shows in the tensors, which are checked.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "bias"),
    *("init_lora_weights", "eva_config", "corda_config", "astra_config", "loftq_config"),
    *("lora_ga_config", "fan_in_fan_out", "auto_mapping", "peft_version", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("runtime_config", "unsloth_fixed", "unsloth_training_method"),
}
_ALLOWED = {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
# Values of `init_lora_weights` that set only A and B, and prefixes of those that do more.
_PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_CHANGE_THE_MODEL = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_HUB_CACHE_FOLDER = re.compile(r"models--[^/\\]+?--([^/\\]+)[/\\]snapshots")

_Overrides = list[tuple[re.Pattern[str], Any]]  # A value for the modules that match each pattern.


class AdapterSettings:
    """An adapter's settings. Making it refuses those that sharkrun does not implement."""

    def __init__(self, config: dict[str, Any]) -> None:
        for name, value in config.items():
            if value and name not in _UNDERSTOOD and value != _ALLOWED.get(name):
                raise SharkrunError(f"{name} is {value!r:.80}, which sharkrun does not implement")
        _check_initialisation(config.get("init_lora_weights") or False)
        self._config = config
        self._modules_to_save = get_typed(config, "modules_to_save", list[object]())
        self._is_rank_stabilised = get_typed(config, "use_rslora", False)
        self._ranks = _compile_patterns(config, "rank_pattern")
        self._alphas = _compile_patterns(config, "alpha_pattern")
        self.base_name = str(config.get("base_model_name_or_path") or "")
        self.trained_biases = config.get("bias") or "none"
        self.keeps_tables_tied = get_typed(config, "ensure_weight_tying", False)

    def names_another_base(self, source: str) -> bool:
        """Compares the names without owner or parent folder, which mirrors and copies change."""
        return bool(self.base_name) and _model_name(self.base_name) != _model_name(source)

    def saves(self, module: str) -> bool:
        """Tells whether the adapter has its own copy of this module."""
        return _is_named(module, self._modules_to_save)

    def targets_in_every_layer(self, module: str) -> bool:
        """Tells whether the settings surely ask for a LoRA on this projection."""
        targets = self._config.get("target_modules")
        if self._config.get("layers_to_transform") is not None:
            return False
        if self._config.get("exclude_modules") or not isinstance(targets, list):
            return False
        return module.rpartition(".")[2] in targets

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._for_module(module, "r", self._ranks)
        alpha = self._for_module(module, "lora_alpha", self._alphas)
        require_integer("the rank", rank, 1, MAX_RANK)
        require_number("lora_alpha", alpha, -1e9, 1e9)
        return rank, alpha / (math.sqrt(rank) if self._is_rank_stabilised else rank)

    def trained_tokens(self, module: str, vocab_size: int) -> list[int]:
        """Gives the tokens whose rows of this table were trained."""
        name = "trainable_token_indices"
        tokens = self._config.get(name)
        if isinstance(tokens, dict):
            tokens = next((each for key, each in tokens.items() if _is_named(module, [key])), None)
        is_valid = isinstance(tokens, list) and 0 < len(tokens) <= MAX_RANK
        require(is_valid, name, tokens, f"a list of 1 to {MAX_RANK} tokens for {module}")
        assert tokens is not None
        for token in tokens:
            require_integer(f"a token in {name}", token, 0, vocab_size - 1)
        require(len(set(tokens)) == len(tokens), name, tokens, "free of repeats")
        return list(tokens)

    def _for_module(self, module: str, name: str, overrides: _Overrides) -> Any:
        """Reads a setting, which `overrides` may change for some modules."""
        fitting = (value for pattern, value in overrides if pattern.fullmatch(module))
        return next(fitting, self._config.get(name, 8))


def _check_initialisation(value: object) -> None:
    method = str(value).lower()
    if method.startswith(_CHANGE_THE_MODEL):
        raise SharkrunError(
            f"init_lora_weights is {value!r:.80}, which changes the model's own weights too: "
            f"have PEFT convert it to a plain LoRA, or {MERGE}"
        )
    known = f"one of {', '.join(_PLAIN_INITIALISATIONS)}"
    require(method in _PLAIN_INITIALISATIONS, "init_lora_weights", value, known)


def _compile_patterns(config: dict[str, Any], name: str) -> _Overrides:
    patterns = config.get(name) or {}
    require(isinstance(patterns, dict), name, patterns, "an object")
    try:
        return [(re.compile(rf"(.*\.)?({key})"), value) for key, value in patterns.items()]
    except (re.error, RecursionError, OverflowError) as error:
        raise SharkrunError(f"{name} has a bad pattern: {error}") from error


def in_text_model(name: str) -> str:
    """Turns a name in a model with a vision part into the name in its text model alone."""
    return name.replace("language_model.", "").replace("text_model.", "")


def _is_named(module: str, names: Iterable[object]) -> bool:
    return any(f".{module}".endswith(f".{in_text_model(str(name))}") for name in names)


def _model_name(name_or_path: str) -> str:
    if in_cache := _HUB_CACHE_FOLDER.search(name_or_path):
        return in_cache[1].lower()
    return re.split(r"[/\\]", name_or_path.rstrip("/\\"))[-1].lower()
