import json
import os
import re
import shutil

import pytest
from iree.compiler import compile_str

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle import manifest
from sharkrun.bundle.files import SUFFIXES, Bundle, record, sibling
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from sharkrun.export.rebuild import from_bundle
from sharkrun.system import cpu
from tests.support import copy_bundle, edit_json, exported, tiny_bundle


@pytest.fixture
def vmfb(tmp_path):
    return copy_bundle(tiny_bundle(), tmp_path / "é new.v2.vmfb")


def answer(vmfb):
    with Engine.load(vmfb) as engine:
        return engine.generate(["hello"], Sampling(max_tokens=8, logprobs=2))


def refusal(vmfb, **options):
    with pytest.raises(SharkrunError) as caught:
        Engine.load(vmfb, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_a_bundle_can_be_moved_and_renamed(vmfb):
    assert answer(vmfb) == answer(tiny_bundle())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_or_missing_file_is_named(vmfb, suffix):
    path = sibling(vmfb, suffix)
    for size in (path.stat().st_size // 2, 0):
        os.truncate(path, size)
        assert refusal(vmfb).startswith((f"{path} is truncated", f"{path} is not valid JSON"))
    path.unlink()
    assert refusal(vmfb).startswith(f"{path} is missing")


@pytest.mark.parametrize("suffix", [".vmfb", ".tokenizer.json", ".chat_template.jinja"])
def test_a_changed_small_file_is_refused(vmfb, suffix):
    flip(sibling(vmfb, suffix), 20)
    assert "does not match" in refusal(vmfb)


def test_weights_of_another_export_are_refused(vmfb):
    other = exported(target="cpu:portable", kv="f32", page_size=8)
    shutil.copy(sibling(other, ".irpa"), sibling(vmfb, ".irpa"))
    assert "belongs to another bundle" in refusal(vmfb)


def test_damage_to_the_weights_is_found_and_never_rebuilt_into_a_new_bundle(vmfb):
    Bundle(vmfb).verify()
    flip(sibling(vmfb, ".irpa"), 200_000)
    for check in (Bundle(vmfb).verify, lambda: export(ExportOptions(str(vmfb)), vmfb)):
        with pytest.raises(SharkrunError, match="irpa does not match"):
            check()
    flip(sibling(vmfb, ".irpa"), 0)
    assert "cannot be loaded" in refusal(vmfb)


def test_a_vmfb_from_another_tool_is_refused(tmp_path):
    foreign = compile_str("func.func @f() { return }", target_backends=["vmvx"])
    (tmp_path / "other.vmfb").write_bytes(foreign)
    assert "was not made by `sharkrun export`" in refusal(tmp_path / "other.vmfb")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 6}, "upgrade sharkrun"),
        ({"format": "other"}, "not a sharkrun manifest"),
        ({"page_size": "16"}, "damaged: page_size"),
        ({"page_size": 32}, "changed since the export"),
        ({"cache": [{}]}, "damaged: first_layer"),
        ({"cpu_architecture": "riscv64"}, "needs riscv64 instructions"),
        ({"iree_version": "3.1.0"}, "compiled by IREE 3.1.0"),
    ],
)
def test_a_manifest_that_does_not_fit_is_refused(vmfb, changes, message):
    edit_json(sibling(vmfb, ".manifest.json"), **changes)
    assert message in refusal(vmfb)


def test_a_bundle_for_instructions_that_this_cpu_lacks_is_refused():
    choices = [("cpu:avx512vnni", ["avx512vnni"]), ("cpu:neon", ["neon"]), ("cpu:avx2", ["avx2"])]
    target = next(name for name, features in choices if cpu.missing(features))
    assert "instructions, which this CPU lacks" in refusal(exported(target=target))


def test_a_vmfb_that_iree_cannot_load_is_rebuilt_by_the_command_named(vmfb):
    vmfb.write_bytes(bytes(4096))
    files = {key: vars(each) for key, each in Bundle(vmfb).manifest.files.items()}
    edit_json(sibling(vmfb, ".manifest.json"), files=files | {".vmfb": vars(record(vmfb))})
    assert f"`sharkrun export '{vmfb}'`" in refusal(vmfb)
    export(ExportOptions(str(vmfb)), vmfb)
    assert answer(vmfb) == answer(tiny_bundle())
    assert vars(Bundle(vmfb).manifest.files[".irpa"]) == files[".irpa"]


def test_a_bundle_of_format_version_4_runs(vmfb):
    path = sibling(vmfb, ".manifest.json")
    data = json.loads(path.read_text()) | {"version": 4}
    del data["response_template"]
    path.write_text(json.dumps(data | {"checksum": manifest._checksum(data)}))
    assert answer(vmfb) == answer(tiny_bundle())


def test_a_bundle_of_format_version_1_runs_and_can_be_rebuilt(vmfb):
    """It had no entry points for adapters, and these names for its weights."""
    path = sibling(vmfb, ".manifest.json")
    data = json.loads(path.read_text()) | {"version": 1}
    for name in ("adaptable", "adapter_kind", "notes", "shares", "cache_specs"):
        del data[name]
    path.write_text(json.dumps(data | {"checksum": manifest._checksum(data)}))
    names = {re.sub(r"\d", "N", name) for name, _ in Bundle(vmfb).weights().items()}
    parts = ["qkv.norm", "gate_up.norm"]
    parts += [f"{a}.{b}" for a in ("qkv", "out", "gate_up", "down") for b in ("weight", "bias")]
    outer = {"bundle_id", "attention.angles", "head.weight", "head.norm", "embedding.weight"}
    assert names == outer | {f"layers.N.{part}" for part in parts}
    assert answer(vmfb) == answer(tiny_bundle())
    assert "older than adapters: rebuild it" in refusal(vmfb, lora={"a": "folder"})
    assert from_bundle(str(vmfb), ExportOptions()).bundle_id == data["bundle_id"]


def test_a_rebuild_can_change_everything_but_the_weights(vmfb, tmp_path):
    export(ExportOptions(str(vmfb), page_size=5, max_context=50), tmp_path / "b.vmfb")
    assert answer(tmp_path / "b.vmfb") == answer(vmfb)
    with pytest.raises(SharkrunError, match="f32 weights, which a rebuild keeps"):
        export(ExportOptions(str(vmfb), weights="q8"), tmp_path / "c.vmfb")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "cannot run on 'cuda'"),
        ({"pages": 2**31 - 1}, "do not fit"),
        ({"memory_fraction": 0}, "no room"),
        ({"token_budget": 0}, "token_budget"),
        ({"max_sequences": 0}, "max_sequences"),
        ({"trace": True}, "a path"),
        ({"overlap": "no"}, "a bool"),
        ({"polcy": "deadline"}, "did you mean"),
        ({"threads": 1000}, "threads"),
    ],
)
def test_bad_engine_options_are_refused(options, message):
    assert message in refusal(tiny_bundle(), **options)
