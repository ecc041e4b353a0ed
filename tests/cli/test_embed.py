"""`sharkrun embed`, and what the other commands say of an embedder."""

import json

import pytest

from sharkrun import Engine
from tests.pooling_models import Embedder, bundle
from tests.support import sharkrun


def test_each_line_gets_its_vector_or_its_error():
    vmfb = bundle(Embedder, "bert")
    lines = "a whale\n" + "fin " * 99 + "\nkrill\n"
    flags = "--prompt", "a shark", "--prompts", "-", "--dimensions", 4, "--prompt-name", "query"
    done = sharkrun("embed", "--vmfb", vmfb, *flags, input=lines)
    got = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["index"] for each in got] == [0, 1, 2, 3]
    error = got.pop(2)["error"]
    assert error.startswith("standard input, line 2: the input has 308 tokens")
    assert done.returncode == 1 and error in done.stderr
    with Engine.load(vmfb) as engine:
        want = engine.embed(["a shark", "a whale", "krill"], dimensions=4, prompt_name="query")
    assert [each["embedding"] for each in got] == want.tolist()


@pytest.mark.parametrize("command", [["--prompt", "a"], ["chat"], ["bench"]])
def test_a_command_that_generates_refuses_an_embedder(command):
    done = sharkrun(*command, "--vmfb", bundle(Embedder, "bert"), input="")
    assert done.returncode == 1 and "is an embedder, and cannot generate" in done.stderr


def test_inspect_gives_the_task_and_the_prompts():
    shown = sharkrun("inspect", bundle(Embedder, "bert")).stdout
    assert "embed: 20 dimensions, normalised" in shown and "query 'find this: '" in shown
