"""Runs every example in docs/python.md, on the tiny model."""

import re

import pytest

from tests.support import ROOT, SMOL, copy_bundle, edit_manifest, tiny_bundle, tiny_checkpoint

PAGE = (ROOT / "docs/python.md").read_text()
EXAMPLES = [
    pytest.param(code, id=title, marks=[pytest.mark.slow] * (SMOL in code))  # Those export.
    for title, section in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.S | re.M)
    for code in re.findall(r"```python\n(.*?)```", section, re.S)
]


def test_no_example_is_missed():
    assert len(EXAMPLES) == PAGE.count("```python") > 5


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARKRUN_CACHE", str(tmp_path / "cache"))
    # Tools described in bytes need a longer context, and random weights may never stop.
    vmfb = copy_bundle(tiny_bundle(), tmp_path / "model.vmfb")
    edit_manifest(vmfb, max_context=2048, sampling={"max_tokens": 200})
    if SMOL in code:  # A folder of that name is found before the hub is asked.
        (tmp_path / SMOL).parent.mkdir()
        (tmp_path / SMOL).symlink_to(tiny_checkpoint()[0])
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()
