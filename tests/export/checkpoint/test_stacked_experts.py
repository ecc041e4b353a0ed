"""Experts that a checkpoint stacks in one tensor are served one matrix at a time."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import linear, silu

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint import open_checkpoint

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 16,  # So the fused matrix is square, and its own shape tells nothing.
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 3,
    "num_experts_per_tok": 1,
    "pad_token_id": 0,
}


def opened(folder, tensors=None):
    if tensors is not None:
        (folder / "config.json").write_text(json.dumps({"model_type": "any"}))
        save_file(tensors, folder / "model.safetensors")
    return open_checkpoint(str(folder), None, lambda config: None)


def clamped_swiglu(gate, up):
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)


@pytest.mark.parametrize(
    ("model_type", "prefix"),
    [
        ("gpt_oss", "mlp.experts"),
        ("llama4_text", "feed_forward.experts"),
        ("granitemoe", "block_sparse_moe.experts"),
    ],
)
def test_an_expert_computes_what_it_does_in_transformers(tmp_path, model_type, prefix):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    prefix = f"model.layers.0.{prefix}"
    experts = model.get_submodule(prefix)
    for parameter in experts.parameters():
        parameter.normal_(0, 0.2)
    model.save_pretrained(tmp_path)
    checkpoint = opened(tmp_path)

    def project(name, x):
        bias = f"{prefix}.2.{name}.bias"
        weight = checkpoint.tensor(f"{prefix}.2.{name}.weight")
        return linear(x, weight, checkpoint.tensor(bias) if bias in checkpoint.names else None)

    x = torch.randn(4, 32)
    gate, up = project("gate_proj", x), project("up_proj", x)
    hidden = clamped_swiglu(gate, up) if model_type == "gpt_oss" else silu(gate) * up
    if model_type == "llama4_text":  # Each of its experts takes every token.
        expected = experts(x.repeat(3, 1))[8:]
    else:
        expected = experts(x, torch.full((4, 1), 2), torch.ones(4, 1))
    torch.testing.assert_close(project("down_proj", hidden), expected)
    assert not [name for name in checkpoint.names if "gate_up" in name or "_linear" in name]


def stacks(count, down=(6, 2)):
    return {
        "x.experts.gate_up_proj": torch.randn(count, 4, 6),
        "x.experts.down_proj": torch.randn(count, *down),
    }


def test_a_stack_and_tensors_of_any_rank_are_read_by_their_own_names(tmp_path):
    tensors = stacks(1024) | {"scalar": torch.tensor(2.0), "conv.weight": torch.randn(5, 1, 4)}
    checkpoint = opened(tmp_path, tensors)
    assert len(checkpoint.names) == 3 * 1024 + 2
    for name, tensor in tensors.items():
        checkpoint.check(name, tuple(tensor.shape))
        assert torch.equal(checkpoint.tensor(name), tensor)
    up = checkpoint.tensor("x.experts.1023.up_proj.weight")
    assert torch.equal(up, tensors["x.experts.gate_up_proj"][1023, 2:])


@pytest.mark.parametrize(
    ("tensors", "error"),
    [
        (stacks(1025), "number of experts in x.experts"),
        (stacks(2, down=(6, 3)), "does not go with its down_proj"),
        (stacks(2) | {"x.experts.down_proj_bias": torch.zeros(3, 6)}, "its layer has 2 experts"),
    ],
)
def test_stacks_that_do_not_agree_are_refused(tmp_path, tensors, error):
    with pytest.raises(SharkrunError, match=error):
        opened(tmp_path, tensors)
