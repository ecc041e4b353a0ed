"""GGUF files: the container, the types of tensors, and tokenizers."""

import random
import struct

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle.files import WEIGHTS
from sharkrun.bundle_cache import models
from sharkrun.export.assemble import assemble
from sharkrun.export.checkpoint import open_checkpoint
from sharkrun.export.checkpoint.gguf import blocks
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.config import Config
from sharkrun.export.models import describe
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from sharkrun.export.rebuild import from_bundle
from sharkrun.export.source import from_checkpoint
from sharkrun.export.weights.packing import Matrix
from sharkrun.export.weights.registry import get_format
from sharkrun.text.chat import ChatTemplate
from tests.export.checkpoint.gguf_files import (
    AWKWARD,
    FAMILIES,
    SIZES,
    random_model,
    text_keys,
    write_gguf,
)
from tests.support import reference_logprobs

HEAD = "output.weight"
UP = "blk.0.ffn_up.weight"
DOWN = "blk.0.ffn_down.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.gguf"


def opened(path):
    return open_checkpoint(str(path), None, id)


def refusal(path):
    with pytest.raises(SharkrunError) as caught:
        opened(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rounded(tensor, kind):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


def tokenizer(path):
    return tokenizers.Tokenizer.from_str(opened(path).tokenizer())


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((name, {}) for name in FAMILIES), ("llama", {"attention_bias": True, "mlp_bias": True})],
)
def test_a_file_reads_as_the_checkpoint_it_was_made_from(path, family, changes):
    random_model(family, **changes).save_pretrained(path.parent)
    state = load_file(path.with_name("model.safetensors"))
    checkpoint = opened(write_gguf(path, state, family))
    assert set(checkpoint.names) == set(state)
    for name, want in state.items():
        checkpoint.check(name, want.shape)
        assert torch.equal(checkpoint.tensor(name), want), name
    usual = {"model_type": family, "rope_theta": 1e4, "tie_word_embeddings": False}
    assert checkpoint.config.items() >= (SIZES | usual | FAMILIES[family][1] | changes).items()


def conversion_notes(path, weights="native", **options):
    source = from_checkpoint(str(path), ExportOptions(weights=weights, **options))
    return source.weights, source.notes


@pytest.mark.parametrize(
    ("kind", "native"),
    [
        (Type.F16, "f16"),
        (Type.BF16, "bf16"),
        (Type.Q8_0, "q8"),
        (Type.Q5_0, "q5_0"),
        (Type.Q5_1, "q5_1"),
        (Type.Q4_0, "q4"),
        (Type.Q4_1, "q4_1"),
    ],
)
def test_values_are_kept_exactly(path, kind, native):
    random_model("mixtral").save_pretrained(path.parent)
    state = load_file(path.with_name("model.safetensors"))
    checkpoint = opened(write_gguf(path, state, "mixtral", lambda name: kind))
    note = f"28 {kind.name} matrices are kept exactly in {native}"
    assert conversion_notes(path) == (native, [note])
    for name, tensor in state.items():
        if tensor.ndim == 2 and ".gate." not in name:
            stored = get_format(native).stack([checkpoint.tensor(name)])
            assert torch.equal(stored.float(), rounded(tensor, kind)), name
            assert hasattr(stored, "codes") == native.startswith("q")


@pytest.mark.parametrize(
    ("odd", "kind", "note"),
    [
        (HEAD, Type.F16, "1 F16 matrix is kept exactly in f16"),
        ("token_embd.weight", Type.Q8_0, "1 Q8_0 matrix is kept exactly in q8"),
        ("blk.0.attn_k.weight", Type.Q5_1, "1 Q5_1 matrix is kept exactly in q5_1"),
        # A gate and its up matrix share a format.
        (UP, Type.Q5_0, "1 Q5_0 matrix is kept exactly in q8, at 1.55 times the size"),
        (UP, Type.Q4_1, "1 Q4_1 matrix is rounded again to q8, at 1.70 times the size"),
    ],
)
def test_a_mixed_file_keeps_each_matrix_in_its_own_format(path, odd, kind, note):
    write_gguf(path, types=lambda name: kind if name == odd else Type.Q4_0)
    native, notes = conversion_notes(path)
    assert native == "q4"
    assert note in notes


def random_blocks(kind, outputs, inputs):
    """Bytes for a type that the `gguf` package cannot write. Its f16 scales come out small."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (outputs, inputs // block_size, block_bytes)
    data = np.random.default_rng(outputs).integers(0, 256, shape, np.uint8)
    high_bytes = {Type.Q2_K: [-3, -1], Type.Q3_K: [-1], Type.Q6_K: [-1], Type.IQ4_NL: [1]}
    if kind == Type.MXFP4:
        data[..., 0] = 112 + data[..., 0] % 16
        return data.reshape(outputs, -1)
    for at in high_bytes.get(kind, [1, 3]):
        data[..., at] &= 0x87
    return data.reshape(outputs, -1)


@pytest.mark.parametrize("order", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "kind", [Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.IQ4_NL, Type.IQ4_XS, Type.MXFP4]
)
def test_packing_keeps_the_values_and_nearly_the_size(path, kind, order):
    data = random_blocks(kind, 2112, 512)  # Decoded in two chunks.
    matrix = Matrix(2112, 512, blocks.own_format(kind), order=order)
    checkpoint = opened(write_gguf(path, extra={DOWN: (data, kind)}))
    packed = matrix.pack(checkpoint.tensor("model.layers.0.mlp.down_proj.weight"))
    rows = torch.arange(0, 2112, 7)
    assert np.array_equal(matrix.look_up(rows, packed), gguf.dequantize(data, kind)[rows])
    assert packed.nbytes <= 1.03 * data.nbytes


@pytest.mark.parametrize(("kind", "growth"), [(Type.Q2_K, "3.24"), (Type.Q3_K, "2.47")])
def test_other_types_are_rounded_to_q8(path, kind, growth):
    data = random_blocks(kind, 2500, 512)
    checkpoint = opened(write_gguf(path, extra={DOWN: (data, kind)}))
    got = checkpoint.tensor("model.layers.0.mlp.down_proj.weight")
    assert np.array_equal(got, gguf.dequantize(data, kind))
    note = f"1 {kind.name} matrix is rounded again to q8, at {growth} times the size"
    assert note in conversion_notes(path)[1]


def test_a_split_between_devices_that_cuts_a_block_rounds_it_again(path):
    keys = {"llama.feed_forward_length": 256}
    state = random_model(intermediate_size=256).state_dict()
    extra = {DOWN: (random_blocks(Type.Q4_K, 64, 256), Type.Q4_K)}
    write_gguf(path, state, types=lambda name: Type.Q8_0, keys=keys, extra=extra)
    assert "1 Q4_K matrix is kept exactly in q4_k" in conversion_notes(path)[1]
    note = "1 Q4_K matrix is rounded again to q8, at 1.89 times the size"
    assert note in conversion_notes(path, tensor_parallel=2)[1]


def test_a_cut_block_that_keeps_its_format_is_not_called_exact(path):
    state = random_model(intermediate_size=96).state_dict()
    write_gguf(path, state, types=lambda name: Type.Q8_0, keys={"llama.feed_forward_length": 96})
    assert all("kept exactly" in note for note in conversion_notes(path)[1])
    notes = conversion_notes(path, tensor_parallel=2)[1]
    assert "2 Q8_0 matrices are rounded again to q8" in notes


def test_a_mixed_file_runs_as_its_model_does_and_is_rebuilt_as_it_was(path):
    def kind_of(name):
        return Type.F16 if "v_proj" in name or "attn_v" in name else Type.Q5_1

    model = random_model(attention_bias=True)
    write_gguf(path, model.state_dict(), types=kind_of)
    for name, parameter in model.named_parameters():
        parameter.data = rounded(parameter.data, kind_of(name) if parameter.ndim == 2 else Type.F32)
    vmfb = path.with_suffix(".vmfb")
    manifest = export(ExportOptions(str(path), "cpu", kv="f32"), vmfb)
    with Engine.load(vmfb) as engine:
        (result,) = engine.generate([AWKWARD[:60]], Sampling(max_tokens=8, logprobs=0))
    (choice,) = result.choices
    want = reference_logprobs(model, result.prompt_token_ids, choice.token_ids)
    chosen = want[range(len(want)), choice.token_ids]
    assert choice.logprobs == pytest.approx(chosen.tolist(), abs=0.1)  # With 8-bit activations.

    source = from_bundle(str(vmfb), ExportOptions())
    again = path.with_name("again.vmfb")
    rebuilt = assemble(again, source, parse_target("cpu"), lambda model: b"", lambda *_: None)
    assert rebuilt.files[WEIGHTS] == manifest.files[WEIGHTS]


def test_a_file_runs_as_its_model_does(path):
    model = random_model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0})
    keys = {"llama.rope.scaling.factor": 2.0, "llama.rope.freq_base": 50.0}
    write_gguf(path, model.state_dict(), types=lambda name: Type.Q4_0, keys=keys)
    for parameter in model.parameters():
        parameter.data = rounded(parameter.data, Type.Q4_0 if parameter.ndim == 2 else Type.F32)
    vmfb = path.with_suffix(".vmfb")
    export(ExportOptions(str(path), "cpu", "f32", "f32"), vmfb)
    with Engine.load(vmfb) as engine:
        (result,) = engine.generate([AWKWARD[:60]], Sampling(max_tokens=8, logprobs=0))
    prompt = result.prompt_token_ids
    (choice,) = result.choices
    assert list(prompt) == tokenizer(path).encode(AWKWARD[:60]).ids
    want = reference_logprobs(model, prompt, choice.token_ids).amax(-1)
    assert choice.logprobs == pytest.approx(want.tolist(), abs=3e-5)


def test_rope_settings(path):
    given = {"type": "yarn", "factor": 4.0, "original_context_length": 50, "yarn_beta_fast": 16.1}
    keys = {f"llama.rope.scaling.{key}": value for key, value in given.items()}
    want = {"factor": 4, "original_max_position_embeddings": 50, "beta_fast": 16.1}
    assert (
        opened(write_gguf(path, keys=keys)).config["rope_scaling"] == {"rope_type": "yarn"} | want
    )
    extra = {"rope_freqs.weight": (np.arange(1, 13, dtype=np.float32), Type.F32)}
    scaling = opened(write_gguf(path, extra=extra)).config["rope_scaling"]
    assert scaling["short_factor"] == scaling["long_factor"] == [*range(1, 13)]
    assert "both rope_freqs and" in refusal(write_gguf(path, keys=keys, extra=extra))


@pytest.mark.parametrize(
    ("name", "value", "gain"),
    [
        ("attn_factor", 0.8782488562869419, 1.0),
        ("attn_factor", 1.0, 1.1386294),
        ("attention_factor", 1.1386294, 1.1386294),
    ],
)
def test_yarn_is_the_same_from_a_file_and_from_its_folder(path, name, value, gain):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50, name: value}
    folder_config = SIZES | {"model_type": "llama", "rope_theta": 1e4, "rope_scaling": yarn}
    # llama.cpp's converter writes either name under one key.
    given = {"type": "yarn", "factor": 4.0, "original_context_length": 50}
    given["yarn_attn_factor"] = value
    keys = {f"llama.rope.scaling.{key}": each for key, each in given.items()}
    checkpoint = opened(write_gguf(path, keys=keys))
    (ours,) = describe(Config(checkpoint.config)).ropes
    (theirs,) = describe(Config(folder_config)).ropes
    assert torch.equal(ours.frequencies, theirs.frequencies)
    assert [ours.attention_factor, theirs.attention_factor] == pytest.approx([gain, gain], 1e-6)
    is_noted = any("yarn_attn_factor" in note for note in checkpoint.notes())
    assert is_noted == (name == "attn_factor")


def parts_of(path, family="llama"):
    random_model(family).save_pretrained(path.parent)
    state = load_file(path.with_name("model.safetensors"))
    write_gguf(path, state, family, part_size=10)
    return state, sorted(path.parent.glob("*.gguf"))


@pytest.mark.parametrize("given", [0, 2])
def test_a_split_model_reads_as_one(path, given):
    state, parts = parts_of(path, "mixtral")
    checkpoint = opened(parts[given])
    assert len(parts) == 3 and set(checkpoint.names) == set(state)
    assert all(torch.equal(checkpoint.tensor(name), want) for name, want in state.items())
    assert checkpoint.config["model_type"] == "mixtral" and checkpoint.tokenizer()


def test_a_bad_part_is_named(path):
    _, (first, second, third) = parts_of(path)
    whole = second.read_bytes()
    for data, cause in (
        (whole[:-100], "it is truncated"),
        (third.read_bytes(), "it is not part 2"),
    ):
        second.write_bytes(data)
        assert f"part {second.name}: {cause}" in refusal(first)
    second.unlink()
    assert f"part {second.name}: it is missing" in refusal(first)


def test_a_change_to_any_part_makes_a_cached_bundle_stale(path):
    _, parts = parts_of(path)
    before = models._fingerprint(ExportOptions(str(parts[0])))
    parts[-1].write_bytes(b"other weights")
    assert models._fingerprint(ExportOptions(str(parts[0]))) != before


def test_prompting_and_sampling_come_from_the_file(path):
    keys = {"tokenizer.chat_template": "{{ bos_token }}", "tokenizer.chat_template.tool_use": "t"}
    keys |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.eot_token_id": 9}
    given = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.05, "mirostat": 2}
    keys |= {f"general.sampling.{key}": value for key, value in given.items()}
    checkpoint = opened(write_gguf(path, keys=keys))
    inner = tokenizer(path)
    assert checkpoint.sampling() == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert "mirostat is ignored" in checkpoint.notes()[-1]
    assert checkpoint.stop_tokens() == {0, 9, inner.token_to_id("<|im_end|>")}
    template = ChatTemplate(checkpoint.chat_template(), checkpoint.special_tokens())
    assert [template.render([], each) for each in ({}, {"tools": [1]})] == ["<|endoftext|>", "t"]
    encoding = inner.encode("a<note><|im_end|>")
    assert encoding.tokens == ["<|endoftext|>", "a", "<note>", "<|im_end|>"]
    assert inner.decode(encoding.ids) == "a<note>"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("default", "WE|'|LL| aB| |123|4|+|\n|\n|x"),
        ("gpt-2", "WE|'|LL| aB| 1234|+|\n|\n|x"),
        ("smollm", "WE|'|LL| aB| |1|2|3|4|+|\n|\n|x"),
        ("llama-bpe", "WE|'LL| aB| |123|4|+\n\n|x"),
        ("deepseek-r1-qwen", "WE|'LL| aB| |1|2|3|4|+\n\n|x"),
        ("deepseek-llm", "WE|'|LL| aB| |1234|+|\n|\n|x|鮫한|.| é|ª|  "),
        ("deepseek-coder", "WE|'|LL| aB| |1|2|3|4|+|\n|\n|x|鮫한|.| éª|  "),
        ("deepseek-v3", "WE|'LL| aB| |123|4|+\n\n|x|鮫|한|.| éª|  "),
        ("tekken", "WE|'LL| a|B| |1|2|3|4|+\n\n|x"),
        ("pixtral", "WE|'LL| a|B| |1|2|3|4|+\n\n|x"),
        ("gpt-4o", "WE'LL| a|B| |123|4|+\n\n/|x"),
        ("qwen35", "WE|'LL| aB| |1|2|3|4|+\n\n|xe\u0301s"),
        ("glm4", "WE|'LL| aB| |123|4|+\n\n|xe|\u0301s"),
        ("lfm2", "WE|'LL| aB| |123|4|+\n\n|x"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_way(path, name, words):
    inner = tokenizer(write_gguf(path, keys={"tokenizer.ggml.pre": name}))
    text = words.replace("|", "")
    spans = [span for _, span in inner.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:end] for start, end in spans) == words
    assert inner.decode(inner.encode(AWKWARD, add_special_tokens=False).ids, False) == AWKWARD
    assert (inner.encode("a").ids[0] == 0) == (name in ("llama-bpe", "tekken", "pixtral", "lfm2"))


def sentencepiece_keys():
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    pieces |= dict.fromkeys(["▁▁", "▁▁▁", "▁▁▁▁"], -1e9)
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces],
        "scores": [0.0] * 259 + [*pieces.values()],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
    }
    return dict.fromkeys(text_keys()) | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}


def test_sentencepiece_joins_by_score(path):
    inner = tokenizer(write_gguf(path, keys=sentencepiece_keys()))
    want = ["<s>", "▁a", "bc", "▁▁▁▁", "▁", "<0xC3>", "<0xA9>", "</s>", "▁", "ab"]
    assert inner.encode("abc     é</s>ab").tokens == want
    assert opened(path).stop_tokens() == {2}
    write_gguf(path, keys=sentencepiece_keys() | {"tokenizer.ggml.add_space_prefix": False})
    assert tokenizer(path).encode("ab").tokens == ["<s>", "ab"]


def test_gemma_4_joins_by_its_merges_and_adds_no_space(path):
    keys = sentencepiece_keys() | {"tokenizer.ggml.model": "gemma4"}
    keys |= {"tokenizer.ggml.merges": ["a b", "▁ a", "b c"], "tokenizer.ggml.bos_token_id": 1}
    inner = tokenizer(write_gguf(path, keys=keys))
    encoding = inner.encode("abc acé")
    assert encoding.tokens == ["<s>", "ab", "c", "▁a", "c", "<0xC3>", "<0xA9>"]
    assert inner.decode(encoding.ids) == "abc acé"


@pytest.mark.parametrize(("name", "spaces"), [("Phi 2", ["▁▁"]), ("Phi-3.5-mini", ["▁"])])
def test_phi_3s_special_tokens_swallow_the_spaces_after_them(path, name, spaces):
    inner = tokenizer(write_gguf(path, keys=sentencepiece_keys() | {"general.name": name}))
    assert [*map(inner.id_to_token, inner.encode("</s> c").ids)] == ["<s>", "</s>", *spaces, "c"]


@pytest.mark.parametrize(
    ("special", "ending"),
    [
        (["<|end|>", "<|user|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["<|turn>", "<turn|>", "<|tool_response>"], ["<turn|>", "<|tool_response>"]),
    ],
)
def test_answers_end_at_the_usual_spellings(path, special, ending):
    tokens = [*text_keys()["tokenizer.ggml.tokens"][:-2], *special]
    write_gguf(path, keys={"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": None})
    assert opened(path).stop_tokens() == {0, *map(tokens.index, ending)}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "rwkv7", "not 'rwkv7'"),
        ("general.type", "adapter", "LoRA"),
        ("split.count", 3, "NAME-00001-of-00003.gguf"),
        ("llama.block_count", None, "lacks llama.block_count"),
        ("llama.block_count", 1, "tensor 'blk.1."),
        ("llama.attention.head_count", [4, 2], "llama.attention.head_count must"),
        ("llama.attention.causal", False, "llama.attention.causal"),
        ("llama.attention.value_length", 32, "llama.attention.value_length"),
        ("llama.attention.scale", 0.5, "llama.attention.scale"),
        ("llama.rope.dimension_count", 12, "llama.rope.dimension_count"),
        ("llama.rope.scaling.type", "longrope", "not 'longrope'"),
        ("llama.final_logit_softcapping", 30.0, "llama.final_logit_softcapping"),
        ("tokenizer.ggml.model", "t5", "not 't5'"),
        ("tokenizer.ggml.pre", "chameleon", "not 'chameleon'"),
        ("tokenizer.ggml.merges", ["no such"], "merge 'no such'"),
        ("tokenizer.ggml.token_type", [1], "tokenizer.ggml.token_type"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(path, key, value, message):
    assert message in refusal(write_gguf(path, keys={key: value}))


def test_unfit_tensors_are_refused(path):
    integers = np.zeros((64, 96), np.int8)
    name = "model.layers.0.mlp.down_proj.weight"
    assert "is I8" in refusal(write_gguf(path, extra={DOWN: (integers, Type.I8)}))
    norm = {"blk.0.attn_q_norm.weight": (np.ones(24, np.float32), Type.F32)}
    assert "attn_q_norm" in refusal(write_gguf(path, extra=norm))
    checkpoint = opened(
        write_gguf(path, extra={DOWN: (np.full((2, 34), 255, np.uint8), Type.Q8_0)})
    )
    with pytest.raises(SharkrunError, match=r"shape \(2, 32\)"):
        checkpoint.check(name, (64, 96))
    with pytest.raises(SharkrunError, match="NaN"):
        checkpoint.tensor(name)


def test_damaged_files_are_refused(path):
    whole = write_gguf(path).read_bytes()
    count = whole.index(b"ggml.tokens") + len("ggml.tokens") + 8
    for data, message in [
        (b"version https://git-lfs.github.com/spec/v1\n", "not GGUF"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "big-endian"),
        (whole[:8] + b"\xff" * 8 + whole[16:], "over the limit"),
        (whole[:count] + b"\xff" * 8 + whole[count + 8 :], "over the limit"),
        *((whole[:length], "truncated") for length in (6, 30, 2000, len(whole) // 2, -1)),
    ]:
        path.write_bytes(data)
        assert message in refusal(path)


def test_no_damage_to_the_header_raises_anything_else(path):
    keys = dict.fromkeys(text_keys()) | {"tokenizer.ggml.model": "llama"}
    keys["tokenizer.ggml.tokens"] = ["<unk>", "<s>", "</s>", "a", "aa"]
    whole = write_gguf(path, keys=keys).read_bytes()
    rng = random.Random(0)
    end = gguf.GGUFReader(path).data_offset
    num_refused = 0
    for _ in range(300):
        at = rng.randrange(end)
        path.write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        try:
            opened(path).native_kind()
        except SharkrunError:
            num_refused += 1
    assert num_refused > 200
