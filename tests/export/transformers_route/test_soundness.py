"""Models that the transformers route has to refuse, most of them planted in Llama's code."""

import pytest
import torch
from torch.nn import functional
from transformers import masking_utils
from transformers.models.llama import modeling_llama as llama

from scripts.census.models import small_config
from sharkrun.errors import SharkrunError
from sharkrun.export import transformers_route
from sharkrun.export.transformers_route import fusion

CONTEXT = 20_000
MIXES = "mixes tokens outside attention"
NOT_ALIKE = "does not treat each token alike"


@pytest.fixture(autouse=True)
def no_cached_traces():
    transformers_route._route.cache_clear()
    yield
    transformers_route._route.cache_clear()


def route(model_type="llama", **changes):
    settings = small_config(model_type, **changes).to_dict()
    return transformers_route.route(settings)


def planted_llama():
    return route(num_hidden_layers=2, max_position_embeddings=CONTEXT)


def wrap(monkeypatch, owner, name, change):
    """`change` takes the original function and its arguments."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original, *args, **kwargs))


def counting(x):
    return torch.arange(x.shape[1])[:, None]


# Each takes [1, tokens, width], and is applied to the result of every MLP.
PLANTED = {
    "convolution": (
        lambda x: functional.conv1d(x.mT, torch.ones(64, 1, 2), padding=1, groups=64).mT[:, :-1],
        "aten.convolution",
    ),
    "cumsum": (lambda x: x.cumsum(1), MIXES),
    "faint cumsum": (lambda x: x + 1e-3 * x.cumsum(1), MIXES),
    "mean over tokens": (lambda x: x - x.mean(1, keepdim=True), MIXES),
    "roll": (lambda x: x + x.roll(1, 1), MIXES),
    "long delay": (lambda x: x + functional.pad(x, (0, 0, 100, 0))[:, :-100], NOT_ALIKE),
    "positions from arange": (lambda x: x * (1 + counting(x)), NOT_ALIKE),
    "late positions from arange": (lambda x: x * (1 + counting(x) // 8192), NOT_ALIKE),
    "scale by length": (lambda x: x * max(1.0, x.shape[1] / 8192), NOT_ALIKE),
    "branch on length": (lambda x: x.tanh() if x.shape[1] > 8192 else x, NOT_ALIKE),
    "branch on one token": (lambda x: x.tanh() if x.shape[1] == 1 else x, MIXES),
    "branch on activations": (lambda x: x if x.sum() > 0 else -x, "depends on the tokens or on"),
    "values in Python": (lambda x: x * x.flatten().tolist()[0], "tolist"),
    "noise": (lambda x: x + torch.randn_like(x), "random numbers"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_what_is_planted_after_the_mlp_is_refused(name, monkeypatch):
    change, reason = PLANTED[name]
    wrap(monkeypatch, llama.LlamaMLP, "forward", lambda forward, *args: change(forward(*args)))
    with pytest.raises(SharkrunError, match=reason):
        planted_llama()


def test_a_harmless_change_in_the_same_place_is_accepted(monkeypatch):
    wrap(monkeypatch, llama.LlamaMLP, "forward", lambda forward, *args: forward(*args).cumsum(2))
    assert planted_llama().max_context == CONTEXT


def test_a_matrix_that_only_several_tokens_use_is_refused(monkeypatch):
    def change(forward, mlp, x):
        earlier = x.roll(1, 1) * mlp.up_proj.weight[0] if x.shape[1] > 1 else 0
        return forward(mlp, x) + earlier

    wrap(monkeypatch, llama.LlamaMLP, "forward", change)
    with pytest.raises(SharkrunError, match=MIXES):
        planted_llama()


def test_a_branch_on_a_parameter_is_refused(monkeypatch):
    def change(forward, norm, x):
        return forward(norm, x) if norm.weight.max() > 0 else x

    wrap(monkeypatch, llama.LlamaRMSNorm, "forward", change)
    with pytest.raises(SharkrunError, match=r"depends on model\.layers\.0\.input_layernorm"):
        planted_llama()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda positions: torch.arange(positions.shape[1])[None], NOT_ALIKE),
        (lambda positions: positions - positions[:, :1], MIXES),
        (lambda positions: positions / (1 + positions.max() // 8192), MIXES),
    ],
)
def test_positions_must_come_from_their_argument_alone(change, reason, monkeypatch):
    def changed(forward, module, x, position_ids):
        return forward(module, x, change(position_ids))

    wrap(monkeypatch, llama.LlamaRotaryEmbedding, "forward", changed)
    with pytest.raises(SharkrunError, match=reason):
        planted_llama()


@pytest.mark.parametrize(
    ("sees", "reason"),
    [
        (lambda q, k: k >= 0, "see later ones"),
        (lambda q, k: (k <= q) | (q == 12_345), "see later ones"),
        (lambda q, k: (k <= q) & (k // 8192 == q // 8192), "neither causal nor"),
        (lambda q, k: (k <= q) & ((k > q - 9000) | (k < 4)), "neither causal nor"),
        (lambda q, k: (k <= q) & (k != q - 5000), "neither causal nor"),
        (lambda q, k: k < q, "neither causal nor"),
    ],
    ids=["bidirectional", "one row", "chunked", "sink tokens", "hole", "not itself"],
)
def test_other_masks_are_refused(sees, reason, monkeypatch):
    monkeypatch.setattr(masking_utils, "causal_mask_function", lambda _b, _h, q, k: sees(q, k))
    with pytest.raises(SharkrunError, match=reason):
        planted_llama()


def test_a_window_is_read_from_the_mask(monkeypatch):
    def window(_batch, _head, q, k):
        return (k <= q) & (k > q - 9001)

    monkeypatch.setattr(masking_utils, "causal_mask_function", window)
    assert [mixer.window for mixer in planted_llama().model().mixers] == [9001, 9001]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda mask: {"attention_mask": mask + torch.arange(mask.shape[3])}, "has changed"),
        (lambda mask: {"attention_mask": None}, "no causal mask"),
        (lambda mask: {"position_bias": torch.ones(1)}, "the argument position_bias"),
        (lambda mask: {"sliding_window": 4096}, "that its mask does not have"),
    ],
    ids=["ALiBi", "no mask", "unknown argument", "another window"],
)
def test_attention_takes_only_the_mask_and_arguments_that_we_know(change, reason, monkeypatch):
    def changed(forward, module, **keywords):
        return forward(module, **keywords | change(keywords["attention_mask"]))

    wrap(monkeypatch, llama.LlamaAttention, "forward", changed)
    with pytest.raises(SharkrunError, match=reason):
        planted_llama()


def test_an_eager_attention_of_its_own_is_refused(monkeypatch):
    def with_alibi(eager, module, query, key, value, mask, **keywords):
        return eager(module, query, key, value, mask + torch.arange(key.shape[2]) / 256, **keywords)

    wrap(monkeypatch, llama, "eager_attention_forward", with_alibi)
    with pytest.raises(SharkrunError, match="in a way of its own"):
        planted_llama()


def test_the_proof_catches_a_wrong_fusion(monkeypatch):
    def with_wrong_epsilon(recognise, node):
        found = recognise(node)
        return found and (found[0], 0.01)

    wrap(monkeypatch, fusion, "_rms_norm", with_wrong_epsilon)
    with pytest.raises(SharkrunError, match="cannot be computed from one token"):
        planted_llama()


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("lfm2", {}, "aten.convolution"),
        ("mamba", {}, "has no attention"),
        ("falcon", {"alibi": True}, "one that it has changed"),
        ("bert", {"is_decoder": False}, "see later ones"),
        ("roberta", {}, MIXES),
        ("bart", {"is_encoder_decoder": False}, NOT_ALIKE),
        ("deepseek_v32", {"index_topk": 100}, "the argument indices"),
        ("paligemma", {}, MIXES),
    ],
)
def test_transformers_own_unsuitable_models_are_refused(model_type, changes, reason):
    with pytest.raises(SharkrunError, match=reason):
        route(model_type, **changes)


def test_long_rotary_factors_bound_the_context():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 50}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    traced = route("phi3", rope_parameters=rope, original_max_position_embeddings=50)
    assert traced.max_context == 50
    assert "at most 50 tokens" in traced.notes()[0]


def test_dynamic_rotary_scaling_is_never_reached():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    assert route(rope_parameters=rope, max_position_embeddings=100).max_context == 99


def test_a_config_cannot_name_code_to_run():
    settings = small_config("llama").to_dict()
    plain = transformers_route.route(settings)
    settings["auto_map"] = {"AutoModelForCausalLM": "evil.Model", "AutoConfig": "evil.Config"}
    settings["attn_implementation"] = settings["_attn_implementation"] = "evil/kernel"
    settings["experts_implementation"] = "evil/kernel"
    traced = transformers_route.route(settings)
    assert type(traced.reference.model) is llama.LlamaForCausalLM
    assert "evil" not in repr(vars(traced.reference.model.config))
    assert traced.plan.digest() == plain.plan.digest()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 1 to 1024"),
        ({"hidden_size": "wide"}, "cannot be built from its config.json"),
        ({"intermediate_size": 1 << 17}, "the limit is"),
        ({"head_dim": 1024}, "the limits are"),
        ({"max_position_embeddings": 1 << 30}, "max_position_embeddings must be"),
        ({"architectures": ["LlamaForTokenClassification"]}, "not a causal model"),
    ],
)
def test_a_bad_config_is_refused(changes, message):
    with pytest.raises(SharkrunError, match=message):
        transformers_route.route(small_config("llama").to_dict() | changes)
