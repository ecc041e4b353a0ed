"""Files as people save them, and long ones."""

import gc
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.cli import generate, perplexity
from sharkrun.cli.prompts import open_prompts, read_prompts
from sharkrun.export.options import ExportOptions, read_recipe
from sharkrun.system.files import read_object
from tests.support import command, tiny_bundle

SAVED = {
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: (text + "\n  \n\n").encode(),
}


@pytest.fixture(params=SAVED)
def save(request, tmp_path):
    def save(name, text):
        path = tmp_path / f"my café {name}"
        path.write_bytes(SAVED[request.param](text))
        return path

    return save


def requests(path):
    entries = read_prompts(open_prompts(str(path)), str(path), Sampling(), False)
    return [read() for _, read in entries]


def test_requests_recipes_and_configs_read_however_they_were_saved(save):
    first, second = requests(save("a.jsonl", '{"prompt": "é", "n": 2.0}\n\n{"prompt": "b"}\n'))
    assert (first.prompt, first.sampling.n, second.prompt) == ("é", 2, "b")
    recipe = save("a.toml", 'model = "é"\n\npage-size = 8\n')
    assert read_recipe(recipe) == ExportOptions("é", page_size=8)
    assert read_object(save("a.json", '{\n"a": "é"\n}\n')) == {"a": "é"}


def test_perplexity_does_not_depend_on_how_the_text_was_saved(save, tmp_path, capsys):
    (tmp_path / "plain").write_bytes("café\n\nb\n".encode())
    for path in (tmp_path / "plain", save("a.txt", "café\n\nb\n")):
        perplexity.run([str(path), "--vmfb", str(tiny_bundle()), "--json"])
    plain, saved = map(json.loads, capsys.readouterr().out.splitlines())
    assert plain == saved and plain["tokens"] == 7


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_object, b'{\n"a": 1\n"b": 2}', "delimiter at line 3, column 1"),
        (read_object, b"\r\n", "it is empty"),
        (read_recipe, b'kv = "f16"\n# caf\xe9\n', "UTF-8 at line 2"),
        (read_recipe, b"\nkv = f16\n", "at line 2"),
        (read_recipe, b'wieghts = "q8"', "did you mean 'weights'"),
        (requests, b'{"prompt": "a" "n": 1}', "delimiter at column 16$"),
        (requests, b'{\n "prompt": "a"\n}', "give one on each line"),
        (requests, b'{"prompt": "a", "n": 1.5}', "n must be an integer"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, read, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(SharkrunError, match=message):
        read(tmp_path / "a.json")


def test_a_finished_request_leaves_nothing_in_memory(tmp_path, monkeypatch):
    # Recorded steps hold memory too, and how many shapes occur depends on timing.
    monkeypatch.setattr("sharkrun.runtime.program.steps._MAX_RECORDINGS", 1)
    (tmp_path / "a.txt").write_text("".join(f"{number:>16}.\n" for number in range(6000)))
    name = str(tmp_path / "a.txt")
    blocks = []
    entries = list(read_prompts(open_prompts(name), name, Sampling(max_tokens=2), True))
    with Engine.load(tiny_bundle(), pages=256) as engine:
        for half in (entries[:3000], entries[3000:]):
            for _, stream in generate.start_ahead(engine.stream, half):
                stream.result()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 1500


def on_terminal(*arguments, stdout=None):
    """What was sent to a terminal, and the lines that it is left showing."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    sent = b""
    streams = {"stdin": subprocess.DEVNULL, "stdout": stdout or theirs, "stderr": theirs}
    with subprocess.Popen(command(*arguments), env=environment, **streams):
        os.close(theirs)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(ours, 1 << 16):
                sent += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[\d;]*m", "", sent.decode())  # Without its colours.
    screen = []
    for row in text.split("\n"):
        line = ""
        for stroke in row.split("\r"):
            written, erase, after = stroke.partition("\x1b[K")
            line = written + (after if erase else line[len(written) :])
        screen.append(line)
    return text, screen


@pytest.mark.parametrize("form", [["--json"], ["--logit-bias=70=100"]])
def test_the_bar_leaves_a_shared_terminal_as_it_would_be_without(tmp_path, form):
    lines = [json.dumps({"prompt": str(number)}) for number in range(40)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:20], "", "{bad", *lines[20:]]))
    flags = "--vmfb", tiny_bundle(), "--prompts", tmp_path / "a.jsonl", "--max-tokens=3", *form
    sent, screen = on_terminal(*flags)
    plain, wanted = on_terminal(*flags, "--no-progress")
    assert "/41 prompts" in sent and "prompts" not in plain.replace(str(tmp_path), "")
    assert screen == wanted and len(screen) > 41


def test_the_bar_stays_out_of_a_results_file(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    flags = "--vmfb", tiny_bundle(), "--prompts", tmp_path / "a.txt", "--max-tokens=1", "--json"
    with (tmp_path / "out").open("w") as out:
        sent, screen = on_terminal(*flags, stdout=out)
    assert "0/2 prompts" in sent and screen == [""]
    assert len([json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]) == 2
