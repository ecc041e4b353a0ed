"""`sharkrun cache`, and the folder behind `--model`."""

import json
import os
import shutil
import subprocess

import pytest

from sharkrun.bundle_cache import models, store
from sharkrun.cli import cache
from sharkrun.errors import SharkrunError
from sharkrun.export.options import DEFAULTS, ExportOptions
from tests.support import command, copy_bundle, edit_json, tiny_bundle

A = "a-0123456789abcdef"
B = "b.1-fedcba9876543210"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    vmfb = tiny_bundle()
    monkeypatch.setenv("SHARKRUN_CACHE", str(tmp_path))
    store.folder().mkdir()
    for name in (A, B):
        copy_bundle(vmfb, store.vmfb_of(name))
        edit_json(store.folder() / f"{name}.manifest.json", source=f"owner/{name[0]}")
    return store.folder()


def names():
    return [each.name for each in store.stored()]


def test_the_list_has_sizes_options_and_the_latest_use_first(folder, capsys):
    for path in folder.iterdir():
        os.utime(path, (0, 86400))
    os.close(store.hold(B))
    cache.run(["--json"])
    b, a = map(json.loads, capsys.readouterr().out.splitlines())
    assert (a["name"], a["model"], a["last_used"]) == (A, "owner/a", "1970-01-02T00:00:00+00:00")
    assert a["size"] == sum(path.stat().st_size for path in folder.glob("a-*"))
    assert (b["options"]["kv"], b["in_use"]) == ("f32", False)
    cache.run([])
    _, first, second = capsys.readouterr().out.splitlines()
    assert first.startswith(B) and "weights=f32" in first and second.endswith("days ago")


@pytest.mark.parametrize("name", [A, "a", "owner/a"])
def test_a_bundle_is_removed_by_its_name_or_its_models(folder, name):
    assert cache.run(["remove", name]) == 0
    assert all(path.name.startswith(B) for path in folder.iterdir()) and names() == [B]


def test_a_misspelt_name_removes_nothing(folder):
    with pytest.raises(SharkrunError, match="did you mean 'owner/"):
        cache.run(["remove", A, "ownr/b"])
    assert sorted(names()) == [A, B]


def test_removing_all_takes_wreckage_too_and_nothing_of_the_users(folder):
    (folder / f"{A}.manifest.json").write_text("{")
    (folder / ".killed-0000000000000000.partial").mkdir()
    (folder / ".killed-0000000000000000.partial" / "killed.irpa").write_text("half")
    os.close(store.hold("refused-0000000000000000"))
    kept = {"mine.vmfb", "mine.irpa", f"{A}.notes.txt", ".lock"}
    for name in kept:
        (folder / name).write_text("kept")
    assert sorted(str(each.model) for each in store.stored()) == ["None", "None", "owner/b"]
    assert cache.run(["remove", "--all"]) == 0
    assert {path.name for path in folder.iterdir()} == kept


def test_a_bundle_stays_while_it_is_exported(folder, capsys):
    name = "new-0000000000000000"
    handle = store.hold(name)
    (folder / f".{name}.partial").mkdir()
    assert cache.run(["remove", "--all"]) == 1
    assert names() == [name] and (folder / f".{name}.partial").exists()
    assert f"{name} is being exported or run" in capsys.readouterr().err
    os.close(handle)


def test_a_bundle_stays_while_it_runs(folder):
    options = ExportOptions("owner/c", "cpu:portable").over(DEFAULTS)
    name = store.name_for("owner/c", models._fingerprint(options))
    copy_bundle(tiny_bundle(), store.vmfb_of(name))
    flags = "--model=owner/c", "--target=cpu:portable", "--prompts=-", "--max-tokens=1", "--json"
    with subprocess.Popen(command(*flags), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdin.write(b"a\n")
        run.stdin.flush()
        assert run.stdout.readline()
        assert not store.remove(name)
    assert store.remove(name)


def test_a_gguf_file_is_exported_again_when_it_changes(tmp_path):
    path = tmp_path / "m.gguf"
    seen = set()
    for content, time in (("a", 1), ("ab", 1), ("ab", 2), ("ab", 2)):
        path.write_text(content)
        os.utime(path, (time, time))
        seen.add(models._fingerprint(ExportOptions(str(path))))
    assert len(seen) == 3


def test_a_model_is_exported_again_when_the_code_that_shapes_a_bundle_changes(
    tmp_path, monkeypatch
):
    options = ExportOptions("owner/a")
    installed = models._fingerprint(options)
    package = tmp_path / "sharkrun"
    shutil.copytree(models._PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(models, "_PACKAGE", package)
    assert models._fingerprint(options) == installed

    def is_covered(path):
        source = path.read_bytes()
        path.write_bytes(source + b"\n")
        changed = models._fingerprint(options)
        path.write_bytes(source)
        return changed != installed

    for name in ("export", "bundle"):
        paths = list((package / name).rglob("*.py"))
        assert paths and all(map(is_covered, paths))
    assert is_covered(package / "scheduling/cache_specs.py")
    assert not is_covered(package / "cli/main.py")


@pytest.mark.parametrize("pattern", models._EXPORT_CODE)
def test_the_fingerprint_names_no_code_that_has_moved(pattern):
    assert list(models._PACKAGE.glob(pattern))
