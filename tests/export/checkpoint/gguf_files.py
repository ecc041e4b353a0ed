"""Small GGUF files, written by the `gguf` package from transformers' models."""

import functools
import json
import re

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from gguf import GGMLQuantizationType as Type

AWKWARD = (
    "Hello  world's WE'LL don't\r\n\n\tcamelCase HTTPServer 1234567 3.14 ٣٤½ cafe\u0301 café "
    f"鮫🦈👨\u200d👩 приветМир नमस्ते{' ' * 37}a/b//\n $+<=>^~|`... \u00a0\u3000x \x04/ "
    "<|im_end|> the<|endoftext|>\n  the end"
)
CORPUS = [*re.sub(r"<\|\w+\|>", "", AWKWARD).split("\n"), *json.__doc__.split("\n")]
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 200,
    "rms_norm_eps": 1e-5,
}
EXPERTS = {"num_experts_per_tok": 2}
FAMILIES = {  # llama.cpp's name for each, and its settings.
    "llama": ("llama", {}),
    "mistral": ("llama", {"sliding_window": 8}),
    "mixtral": ("llama", EXPERTS | {"num_local_experts": 3}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": (
        "qwen3moe",
        EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
}
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


@functools.cache
def trained_bpe():
    """Trains a small BPE whose merges cross words, so that a wrong split changes the tokens."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500,
        initial_alphabet=to_bytes.alphabet(),
        special_tokens=["<|endoftext|>"],
        max_token_length=4,
        show_progress=False,
    )
    inner.train_from_iterator([re.sub(r"<\|\w+\|>", "", AWKWARD)] * 50 + CORPUS, trainer)
    model = json.loads(inner.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [*map(" ".join, model["merges"])]


def text_keys():
    tokens, merges = trained_bpe()
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": merges, "bos_token_id": 0, "eos_token_id": 0}
    keys |= {"tokens": [*tokens, "<|im_end|>", "<note>"]}
    keys |= {"token_type": [3, *[1] * (len(tokens) - 1), 3, 4]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def random_model(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family][1] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        mean = 1 if "norm" in name else 0
        parameter.data = torch.randn_like(parameter) * 0.15 + mean
    return model


def write_gguf(
    path, state=None, family="llama", types=lambda name: Type.F32, keys=(), extra=(), part_size=0
):
    """Writes a model's state dict, with the type that `types` gives for each matrix's name.

    `keys` overrule the metadata, and None removes one. `extra` tensors are written as given.
    With `part_size`, the model is split into files of that many tensors, and the first is returned.
    """
    architecture, settings = FAMILIES[family]
    given = {f"{architecture}.{_KEYS[k]}": v for k, v in (SIZES | settings).items() if k in _KEYS}
    metadata = given | text_keys() | dict(keys)
    named = metadata.pop("general.architecture", architecture)
    state = random_model().state_dict() if state is None else state
    tensors = {}
    for name, values in _converted(state, architecture).items():
        if name not in extra:
            kind = types(name) if values.ndim > 1 and "gate_inp" not in name else Type.F32
            tensors[name] = gguf.quantize(values, kind), kind
    return write_raw(path, named, metadata, tensors | dict(extra), part_size)


def write_raw(path, architecture, metadata, tensors, part_size=0):
    """Writes the keys that are not None, and tensors that are each given as bytes and a type."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_size)
    kinds = gguf.GGUFValueType
    for key, value in metadata.items():
        if value is not None:
            kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _converted(state, architecture):
    """Renames, permutes and stacks tensors as llama.cpp's converter does."""
    (number,) = (n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, SIZES["num_hidden_layers"])
    size = SIZES["head_dim"]
    stacks = {}
    for name, tensor in sorted(state.items()):
        values = tensor.numpy()
        if architecture == "llama" and re.search("[qk]_proj", name):
            head, at = np.divmod(np.arange(len(values)), size)
            values = values[head * size + at // 2 + at % 2 * size // 2]
        merged = re.sub(r"experts\.\d+", "experts", name)
        merged = re.sub(r"^model\.(.*)block_sparse_moe(?=\.experts)", r"\1feed_forward", merged)
        stacks.setdefault(names.get_name(merged, (".weight", ".bias")), []).append(values)
    return {name: np.stack(each) if "_exps" in name else each[0] for name, each in stacks.items()}
