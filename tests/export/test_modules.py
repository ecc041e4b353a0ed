"""What export derives from a model's modules: cache buffers, weights' names and the split."""

import re
from dataclasses import replace

import pytest

from sharkrun import SharkrunError
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.config import Config
from sharkrun.export.models import build_model
from sharkrun.export.models.args import ModelArgs
from sharkrun.export.nn.attention import Attention, Heads
from sharkrun.export.nn.decoder import DecoderLayer
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.mlp import GatedMLP
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.scheduling.cache_specs import FULL, WINDOW, CacheSpec
from tests.export.comparisons import uncompiled
from tests.families import saved
from tests.support import TINY

ARGS = ModelArgs.read(Config(TINY | {"rope_theta": 1e4}))
WIDE = Heads(4, 2, 24)
NARROW = Heads(4, 2, 8)


def settings(target="cpu", num_devices=1):
    placed = replace(parse_target(target), num_devices=num_devices)
    return ExportSettings(placed, "f32", "f16", 16, 400)


def custom_model(heads_by_layer, settings, mlp=GatedMLP):
    def layer(index, heads):
        norm = ARGS.rms_norm(f"{index}.norm")
        attention = Attention(f"{index}.attn", norm, heads, rope=None)
        return DecoderLayer(attention, mlp(f"{index}.mlp", norm, 64, "silu"))

    def make_model():
        return ARGS.causal_lm(layer(index, heads) for index, heads in enumerate(heads_by_layer))

    return ExportedModel(make_model, settings)


@pytest.mark.parametrize(
    ("target", "buffers", "locations"),
    [
        ("cpu", [(2, 24), (1, 8)], [(0, 0), (0, 1), (1, 0)]),
        ("vulkan", [(1, 24), (1, 24), (1, 8)], [(0, 0), (1, 0), (2, 0)]),
    ],
)
def test_cache_buffers_follow_the_mixers_specs(target, buffers, locations):
    exported = custom_model([WIDE, WIDE, NARROW], settings(target))
    (device,) = exported.devices
    layouts = [each.layout for each in device.cache_buffers]
    assert [(each.num_layers, each.head_dim) for each in layouts] == buffers
    found = [mixer.cache_location for mixer in exported.model.mixers]
    assert [(each.buffer, each.layer) for each in found] == locations


def test_the_manifest_has_the_cache_specs_of_the_unsplit_model():
    manifest = uncompiled(saved("gemma3_text")[0], tensor_parallel=2)
    assert manifest.cache_specs == [CacheSpec(WINDOW, 2, 24, 13), CacheSpec(FULL, 2, 24)]
    one_kv_head = 2 * 24 * 16  # Keys and values, head size, page size.
    buffers = [(buffer.pool, buffer.page_elements) for buffer in manifest.cache]
    assert buffers == [(WINDOW, one_kv_head), (FULL, one_kv_head)] * 2


def test_a_sublayer_with_no_rule_for_splitting_is_refused_by_name():
    class SharedExpertMLP(GatedMLP):
        pass

    exported = custom_model([WIDE], settings(), SharedExpertMLP)
    assert "0.mlp.down_proj" in exported.devices[0].adaptable
    with pytest.raises(SharkrunError, match="cannot split this model's SharedExpertMLP"):
        custom_model([WIDE], settings(num_devices=2), SharedExpertMLP)


MATRICES = ["qkv.weight", "out.weight", "gate_up.weight", "down.weight"]
NORMS = ["qkv.norm", "gate_up.norm"]
LAYER_NORMS = [f"{a}.layer_norm.{b}" for a in ("qkv", "gate_up") for b in ("weight", "bias")]


@pytest.mark.parametrize(
    ("family", "in_layers", "in_first_devices_layers", "tables", "ends"),
    [
        (
            "gemma3_text",
            [*MATRICES, *NORMS, "head_norm.weight"],
            ["output_norms.0.weight", "output_norms.1.weight"],
            ["attention.angles", "attention.angles1"],
            ["head.weight", "head.norm"],
        ),
        (
            "gpt2",
            [*MATRICES, *LAYER_NORMS, "qkv.bias", "gate_up.bias"],
            ["out.bias", "down.bias"],
            [],
            ["head.weight", "head.layer_norm.weight", "head.layer_norm.bias", "positions.table"],
        ),
        (
            "mixtral",
            [*MATRICES, *NORMS, "router.weight", "router.norm"],
            [],
            ["attention.angles"],
            ["head.weight", "head.norm", "embedding.weight"],
        ),
    ],
)
def test_weights_keep_the_names_that_rebuilding_looks_for(
    family, in_layers, in_first_devices_layers, tables, ends
):
    model = build_model(Config(saved(family)[1].config.to_dict()), settings(num_devices=2))
    stored = (name for buffers, _ in model.stored_weights() for name in buffers)
    on_each_device = [*tables, *(f"layers.N.{name}" for name in in_layers)]
    assert {re.sub(r"layers\.\d", "layers.N", name) for name in stored} == {
        *on_each_device,
        *(f"peers.1.{name}" for name in on_each_device),
        *(f"layers.N.{name}" for name in in_first_devices_layers),
        *ends,
    }
