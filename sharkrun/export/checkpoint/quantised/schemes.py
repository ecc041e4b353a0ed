"""Checks a checkpoint's `quantization_config`, and chooses how its layers are read.

Which layers are quantised is seen from their tensors, so lists of targets and of exceptions are not
read here. A setting that changes what the tensors mean is either understood or refused.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sharkrun.errors import SharkrunError, require, require_integer
from sharkrun.export.checkpoint.entries import Entry
from sharkrun.export.checkpoint.quantised import floats, integers
from sharkrun.export.checkpoint.quantised.expected import Expected, Rule
from sharkrun.export.checkpoint.quantised.integers import IntegerSettings
from sharkrun.export.checkpoint.quantised.layer import ALL, PER_CHANNEL, PER_TENSOR, Block, Layer
from sharkrun.export.weights.base import CHUNK
from sharkrun.export.weights.scaled import MXFP4, NVFP4, Fp8, ScaledFormat, ScaledIntegers

_KEY = "quantization_config"
_MAX_BLOCK_SIDE = 1 << 20
_INSTEAD = "Export the original model with --weights q8 or q4, or use a GGUF file"
_EXCEPTION_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantised."""

    name: str  # As notes call it.
    read_layer: Callable[[Layer], Entry]
    expected: Expected  # What the config leads one to expect, before there are tensors to see.
    # Whether the checkpoint was made for rounded activations or a rounded KV cache.
    rounds_activations: bool = False
    has_null_biases: bool = False  # AutoGPTQ saves zeros for a layer that has no bias.


class _Settings:
    """Checked access to an object in the config. Null counts as absent."""

    def __init__(self, name: str, values: Any) -> None:
        require(isinstance(values, dict), name, values, "an object")
        self._name = name
        self.values = {key: value for key, value in values.items() if value is not None}

    def section(self, key: str) -> "_Settings":
        return _Settings(f"{self._name}'s {key}", self.values.get(key, {}))

    def sections(self, key: str) -> list["_Settings"]:
        """Gives each value of a nested object."""
        outer = self.section(key)
        return [outer.section(name) for name in outer.values]

    def one_of(self, key: str, *supported: Any, default: Any = None) -> Any:
        """Gives a setting that must be one of these values, in any letter case."""
        given = self.values.get(key, default)
        for value in supported:
            if type(given) is type(value) and str(given).lower() == str(value).lower():
                return value
        raise SharkrunError(
            f"the checkpoint is quantised in a way that sharkrun does not read: {self._name}'s "
            f"{key} is {given!r:.100}, and not {' or '.join(map(str, supported))}. {_INSTEAD}"
        )

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                raise SharkrunError(
                    f"{self._name} sets {key}, which sharkrun does not implement. {_INSTEAD}"
                )

    def names(self, *keys: str) -> list[str]:
        """Joins these lists of layers. Export does not depend on them, so none is refused."""
        lists = (self.values[key] for key in keys if isinstance(self.values.get(key), list))
        return [name for each in lists for name in each if isinstance(name, str)]

    def expect(self, *rules: Rule) -> Expected:
        return Expected(rules, self.names(*_EXCEPTION_KEYS))

    def group(self, default: int | None = None) -> Block:
        """Reads `group_size`, of which -1 means a scale for each output."""
        size: Any = self.values.get("group_size", default)
        if size != -1:
            require_integer(f"{self._name}'s group_size", size, 1, _MAX_BLOCK_SIDE)
        return Block(1, ALL if size == -1 else size)

    def block(self, key: str, default: list[int] | None = None) -> Block:
        sides: Any = self.values.get(key, default)
        name = f"{self._name}'s {key}"
        require(isinstance(sides, list) and len(sides) == 2, name, sides, "two sizes")
        for side in sides:
            require_integer(name, side, 1, _MAX_BLOCK_SIDE)
        return Block(*sides)


def split_config(
    config: Mapping[str, Any], modelopt_file: Mapping[str, Any]
) -> tuple[dict[str, Any], Scheme | None]:
    """Returns the config without its quantisation, and the scheme, or refuses the scheme.

    `modelopt_file` is hf_quant_config.json, where ModelOpt's older checkpoints have their settings.
    """
    plain = dict(config)
    given = plain.pop(_KEY, None)
    if isinstance(text := plain.get("text_config"), dict) and _KEY in text:
        plain["text_config"] = {key: value for key, value in text.items() if key != _KEY}
        given = given or text[_KEY]
    if given is None and "quantization" in modelopt_file:
        return plain, _modelopt(_Settings("hf_quant_config.json", modelopt_file["quantization"]))
    if given is None:
        return plain, None
    settings = _Settings(_KEY, given)
    default = "modelopt" if "quant_algo" in settings.values else None
    return plain, _METHODS[settings.one_of("quant_method", *_METHODS, default=default)](settings)


def _fp8(settings: _Settings) -> Scheme:
    settings.one_of("fmt", "e4m3", default="e4m3")
    settings.one_of("expert_dtype", "fp8", default="fp8")
    blocks = [settings.block("weight_block_size", [128, 128]), PER_TENSOR, PER_CHANNEL]
    block = blocks[0] if "weight_block_size" in settings.values else PER_CHANNEL
    expected = settings.expect(Rule(Fp8(CHUNK, "f32"), block.inputs))
    return Scheme("FP8", partial(floats.fp8, blocks=blocks), expected, rounds_activations=True)


def _mxfp4(settings: _Settings) -> Scheme:
    expected = settings.expect(Rule(MXFP4(), MXFP4.block_size, ["experts"]))
    return Scheme("MXFP4", floats.mxfp4_blocks, expected)


def _modelopt(settings: _Settings) -> Scheme:
    algorithms = {settings.one_of("quant_algo", *_MODELOPT_ALGORITHMS, "MIXED_PRECISION")}
    targets: dict[str, list[str]] = {algorithm: [] for algorithm in algorithms}
    if algorithms == {"MIXED_PRECISION"}:
        layers = settings.section("quantized_layers")
        targets = {}
        for name in layers.values:
            algorithm = layers.section(name).one_of("quant_algo", *_MODELOPT_ALGORITHMS)
            targets.setdefault(algorithm, []).append(name)
        algorithms = set(targets)
    rules = (
        Rule(NVFP4(CHUNK) if "NVFP4" in algorithm else Fp8(CHUNK, "f32"), ALL, names)
        for algorithm, names in targets.items()
    )

    def read_layer(layer: Layer) -> Entry:
        if layer.kind_of("weight") == "u8":
            return floats.nvfp4(layer)
        return floats.fp8(layer, [PER_TENSOR, PER_CHANNEL])

    rounds = algorithms != {"W4A16_NVFP4"}
    return Scheme("ModelOpt", read_layer, settings.expect(*rules), rounds_activations=rounds)


def _awq(settings: _Settings) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        settings.one_of(key, "gemm", default="gemm")
    if settings.values.get("backend") == "llm-awq":  # It orders a word's fields in another way.
        settings.one_of("backend", "autoawq")
    settings.one_of("bits", 4, default=4)
    settings.refuse("adapter", "rotation")
    group = settings.group(128)
    rule = Rule(ScaledIntegers(4, CHUNK, "f16", has_zero_points=True), group.inputs)
    return Scheme("AWQ", partial(integers.awq, blocks=[group]), settings.expect(rule))


def _gptq(settings: _Settings) -> Scheme:
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    is_v1 = settings.one_of(key, "gptq", "gptq_v2", default="gptq") == "gptq"
    settings.refuse("is_marlin_format")
    bits = settings.one_of("bits", 4, 8)
    group = settings.group(128)
    is_symmetric = settings.one_of("sym", True, False, default=True)
    variants = [settings, *settings.sections("dynamic")]  # Those override it for some layers.
    for each in variants:
        each.refuse("adapter", "rotation")
    allowed = IntegerSettings(
        {each.one_of("bits", 4, 8, default=bits) for each in variants},
        {each.group(group.inputs or -1) for each in variants},
        {each.one_of("sym", True, False, default=is_symmetric) for each in variants},
    )
    read_layer = partial(integers.gptq, settings=allowed, is_v1=is_v1)
    rule = Rule(ScaledIntegers(bits, CHUNK, "f16", has_zero_points=not is_symmetric), group.inputs)
    dynamic = settings.section("dynamic").values  # "-:" marks the layers that are left alone.
    skipped = [f"re:{key[2:]}" for key in dynamic if key.startswith("-:")]
    expected = Expected([rule], [*settings.names(*_EXCEPTION_KEYS), *skipped])
    return Scheme("GPTQ", read_layer, expected, has_null_biases=True)


def _compressed_tensors(settings: _Settings) -> Scheme:
    settings.refuse("transform_config", "moe_sparsity_config")
    settings.section("sparsity_config").one_of("format", "dense", default="dense")
    groups = settings.sections("config_groups")
    bits, blocks, symmetries = set(), set(), set()
    rules = []
    for group in (each for each in groups if "weights" in each.values):
        (group if "format" in group.values else settings).one_of("format", *_COMPRESSED_FORMATS)
        weights = group.section("weights")
        bits.add(weights.one_of("num_bits", 4, 8, default=8))
        blocks.add(_compressed_block(weights))
        symmetries.add(weights.one_of("symmetric", True, False, default=True))
        rules.append(_compressed_rule(group))

    def read_layer(layer: Layer) -> Entry:
        if not bits:
            layer.refuse("is in none of the config_groups")
        if layer.kind_of("weight_packed") == "u8":
            is_nvfp4 = layer.kind_of("weight_scale") == "f8_e4m3"
            return floats.nvfp4(layer) if is_nvfp4 else floats.mxfp4_rows(layer)
        if layer.kind_of("weight") == "f8_e4m3":
            return floats.fp8(layer, blocks)
        return integers.compressed(layer, IntegerSettings(bits, blocks, symmetries))

    rounds = "kv_cache_scheme" in settings.values or any(
        "input_activations" in each.values or "output_activations" in each.values for each in groups
    )
    rules.sort(key=lambda rule: not rule.targets)  # A group that names its layers comes first.
    expected = settings.expect(*rules)
    return Scheme("compressed-tensors", read_layer, expected, rounds_activations=rounds)


def _compressed_rule(group: _Settings) -> Rule:
    weights = group.section("weights")
    bits = weights.values.get("num_bits", 8)
    group_size = _compressed_block(weights).inputs
    targets = group.names("targets")
    if "Linear" in targets:
        targets = []
    format: ScaledFormat
    if weights.values.get("type") != "float":
        format = ScaledIntegers(bits, CHUNK, "bf16", not weights.values.get("symmetric", True))
    elif bits == 8:
        format = Fp8(CHUNK, "bf16")
    elif group_size == NVFP4.group_size:
        return Rule(NVFP4(CHUNK), ALL, targets)
    else:
        return Rule(MXFP4(), MXFP4.block_size, targets)
    return Rule(format, group_size, targets)


def _compressed_block(weights: _Settings) -> Block:
    implied = "group" if "group_size" in weights.values else "tensor"
    strategies = "tensor", "channel", "group", "tensor_group", "block"
    match weights.one_of("strategy", *strategies, default=implied):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "block":
            return weights.block("block_structure")
    return weights.group()


_METHODS: dict[str, Callable[[_Settings], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}
