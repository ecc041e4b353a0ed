"""Writes GGUF files of random blocks in published models' shapes, laid out as llama.cpp's are."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

# Layers add little to the residual stream, so each token's own embedding steers the routers.
# Otherwise what the tokens have in common would send them all to the same few experts.
_OUTPUT_GAIN = 0.2
_Q8_0_DEVIATION = 73.6  # Of codes that are uniform from -127 to 127.
_MXFP4_DEVIATION = 5.85  # Of its 16 codes. A block's scale is 2 ** (its first byte - 128).


class Random(NamedTuple):
    """A tensor to draw."""

    name: str
    shape: tuple[int, ...]
    type: Type
    deviation: float
    mean: float = 0


class Model(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    tensors: Callable[[], Iterator[Random]]


def _matrix(name: str, *shape: int, gain: float = 1, kind: Type = Type.Q8_0) -> Random:
    return Random(f"{name}.weight", shape, kind, gain / math.sqrt(shape[-1]))


def _norm(name: str, size: int) -> Random:
    return Random(f"{name}.weight", (size,), Type.F32, 0.02, mean=1)


def _bias(name: str, *shape: int) -> Random:
    return Random(f"{name}.bias", shape, Type.F32, 0.01)


def _qwen35_tensors() -> Iterator[Random]:
    yield Random("token_embd.weight", (248_320, 1024), Type.Q8_0, 0.1)
    yield _norm("output_norm", 1024)
    for index in range(24):
        layer = f"blk.{index}"
        yield _norm(f"{layer}.attn_norm", 1024)
        if (index + 1) % 4:
            yield _matrix(f"{layer}.attn_qkv_gate", 8192, 1024)
            yield _matrix(f"{layer}.ssm_beta_alpha", 32, 1024)
            yield _matrix(f"{layer}.ssm_conv1d", 6144, 4, kind=Type.F32)
            yield _bias(f"{layer}.ssm_dt", 16)
            yield Random(f"{layer}.ssm_a", (16,), Type.F32, 0.01, mean=-0.1)
            yield _norm(f"{layer}.ssm_norm", 128)
            yield _matrix(f"{layer}.ssm_out", 1024, 2048, gain=_OUTPUT_GAIN)
        else:
            yield _matrix(f"{layer}.attn_q", 4096, 1024)
            yield from (_matrix(f"{layer}.attn_{each}", 512, 1024) for each in "kv")
            yield from (_norm(f"{layer}.attn_{each}_norm", 256) for each in "qk")
            yield _matrix(f"{layer}.attn_output", 1024, 2048, gain=_OUTPUT_GAIN)
        yield _norm(f"{layer}.post_attention_norm", 1024)
        yield from (_matrix(f"{layer}.ffn_{each}", 3584, 1024) for each in ("gate", "up"))
        yield _matrix(f"{layer}.ffn_down", 1024, 3584, gain=_OUTPUT_GAIN)


def _gpt_oss_tensors() -> Iterator[Random]:
    yield Random("token_embd.weight", (201_088, 2880), Type.Q8_0, 1)
    yield _norm("output_norm", 2880)
    yield _matrix("output", 201_088, 2880)
    for index in range(4):
        layer = f"blk.{index}"
        yield _norm(f"{layer}.attn_norm", 2880)
        for name, outputs in (("q", 4096), ("k", 512), ("v", 512)):
            yield _matrix(f"{layer}.attn_{name}", outputs, 2880)
            yield _bias(f"{layer}.attn_{name}", outputs)
        yield _matrix(f"{layer}.attn_output", 2880, 4096, gain=_OUTPUT_GAIN)
        yield _bias(f"{layer}.attn_output", 2880)
        yield Random(f"{layer}.attn_sinks.weight", (64,), Type.F32, 1)
        yield _norm(f"{layer}.post_attention_norm", 2880)
        yield _matrix(f"{layer}.ffn_gate_inp", 32, 2880, kind=Type.F32)
        yield _bias(f"{layer}.ffn_gate_inp", 32)
        for name, gain in (("gate", 1), ("up", 1), ("down", _OUTPUT_GAIN)):
            yield _matrix(f"{layer}.ffn_{name}_exps", 32, 2880, 2880, gain=gain, kind=Type.MXFP4)
            yield _bias(f"{layer}.ffn_{name}_exps", 32, 2880)


QWEN35_0_8B = Model(
    "qwen35",
    {
        "vocab_size": 248_320,
        "block_count": 24,
        "context_length": 262_144,
        "embedding_length": 1024,
        "feed_forward_length": 3584,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048,
    },
    _qwen35_tensors,
)
GPT_OSS_20B_4_LAYERS = Model(
    "gpt-oss",
    {
        "vocab_size": 201_088,
        "block_count": 4,
        "context_length": 131_072,
        "embedding_length": 2880,
        "feed_forward_length": 2880,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        "expert_count": 32,
        "expert_used_count": 4,
        "expert_feed_forward_length": 2880,
    },
    _gpt_oss_tensors,
)


def write(model: Model, path: Path) -> None:
    """Writes a file with no tokenizer, one tensor at a time."""
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_tokenizer_model("none")
    kinds = gguf.GGUFValueType
    for key, value in model.keys.items():
        kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    for tensor in model.tensors():
        num_bytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), num_bytes, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    generator = np.random.default_rng(0)
    for tensor in model.tensors():
        writer.write_tensor_data(_draw(tensor, generator))
    writer.close()


def _draw(tensor: Random, generator: np.random.Generator) -> NDArray[Any]:
    if tensor.type == Type.F32:
        return generator.normal(tensor.mean, tensor.deviation, tensor.shape).astype(np.float32)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
    shape = (math.prod(tensor.shape) // block_size, block_bytes)
    blocks = generator.integers(0, 256, shape, np.uint8)
    if tensor.type == Type.MXFP4:
        blocks[:, 0] = 128 + round(math.log2(tensor.deviation / _MXFP4_DEVIATION))
        return blocks
    codes = blocks.view(np.int8)
    np.maximum(codes, -127, out=codes)
    blocks.view(np.float16)[:, 0] = tensor.deviation / _Q8_0_DEVIATION
    return blocks
