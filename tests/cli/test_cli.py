"""The installed command, in a process of its own."""

import argparse
import itertools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from importlib import import_module

import pytest

from sharkrun import Engine, Sampling
from sharkrun.cli.flags import Parser
from sharkrun.cli.main import COMMANDS
from sharkrun.cli.terminal import inert
from tests.support import command, copy_bundle, sharkrun, tiny_bundle, tiny_checkpoint

ENDLESS = ["--prompts", "-", "--ignore-eos", "--max-tokens", 300]


def generate(*arguments, **options):
    bundle = [] if "--vmfb" in arguments else ["--vmfb", tiny_bundle()]
    limit = [] if "--max-tokens" in arguments else ["--max-tokens", 6]
    return sharkrun(*bundle, *limit, *arguments, **options)


def records(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_text_json_and_python_agree():
    flags = (
        "--prompt",
        "a",
        "--prompt",
        "b",
        "-n",
        2,
        "--temperature",
        1,
        "--top-k",
        40,
        "--seed",
        3,
    )
    sampling = Sampling(max_tokens=6, n=2, temperature=1, top_k=40, seed=3, logprobs=0)
    with Engine.load(tiny_bundle()) as engine:
        results = engine.generate(["a", "b"], sampling)
    done = generate(*flags, "--json", "--logprobs", 0, "--stats")
    assert records(done) == [result.to_json() for result in results]
    assert list(records(done)[0]) == ["prompt_token_ids", "choices", "usage"]
    assert list(records(done)[0]["choices"][0]) == [
        "text",
        "token_ids",
        "finish_reason",
        "logprobs",
    ]
    stats = json.loads(done.stderr)
    assert stats["decode_tokens"] == sum(each.usage.completion_tokens - 2 for each in results)
    assert stats.keys() >= {"steps", "preemptions", "swapped_pages", "prefill_tokens"}
    text = subprocess.check_output(command("--vmfb", tiny_bundle(), "--max-tokens", 6, *flags))
    assert text.decode() == "".join(c.text + "\n" for each in results for c in each.choices)


def test_raw_skips_the_template():
    usages = [
        records(generate("--prompt=ab", "--json", *raw))[0]["usage"] for raw in ([], ["--raw"])
    ]
    assert [usage["prompt_tokens"] for usage in usages] == [4, 2]


def test_bad_lines_fail_alone_and_in_place():
    lines = [
        '{"prompt": "a", "max_tokens": 2, "ignore_eos": true}',
        "",
        '{"prompt": [301]}',
        "{broken",
        '{"prompt": "a", "temprature": 1}',
        '{"prompt": ' + "[" * 100_000,
        json.dumps({"prompt": [1] * 40}),
        '{"messages": [{"role": "user", "content": "a"}], "ignore_eos": true}',
    ]
    done = generate("--prompts", "-", "--json", "--pages", 2, input="\n".join(lines))
    first, *errors, last = records(done)
    assert done.returncode == 1
    assert first["choices"][0]["token_ids"] == last["choices"][0]["token_ids"][:2]
    assert last["usage"]["completion_tokens"] == 6
    causes = [
        "outside the vocabulary",
        "not valid JSON",
        "'temperature'",
        "nested",
        "pool holds 32",
    ]
    for number, (error, cause) in enumerate(zip(errors, causes, strict=True), 3):
        assert f"line {number}: " in error["error"] and cause in error["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_prompt_file_reads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "my é.txt").write_bytes(newline.join(["café", "", "b\u2028c"]).encode(encoding))
    done = generate("--prompts", tmp_path / "my é.txt", "--json", "--raw")
    assert [each["usage"]["prompt_tokens"] for each in records(done)] == [5, 5]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "a" * 399], "401 tokens, but the context holds 400"),
        (["--prompt", "a", "--top-p", 2], "top_p must be"),
        (["--prompt", "a", "--seed", "x"], "--seed"),
        (["--prompt", "a", "--weights", "q8"], "--weights is fixed at export"),
        (["--prompt", "a", "--vmfb", "nothing.vmfb"], "does not exist"),
        (["--prompts", "nothing.txt"], "cannot read nothing.txt"),
        (["--prompts", os.devnull], "holds no prompts"),
        (["--prompt", "a", "--policy", "deadlin"], "did you mean 'deadline'"),
        (["--prompt", "a", "--disk-cache", os.devnull], "cannot keep a cache"),
        (["--prompt", "a", "--trace", "no/such/folder"], "cannot write the trace"),
        (["--prompt", "a", "--vmfb", "model"], "ends in .vmfb"),
        ([], "give --prompt"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause):
    done = generate(*arguments)
    assert done.returncode and not done.stdout
    (line,) = done.stderr.splitlines()
    assert line.startswith("sharkrun: error: ") and cause in line


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_or_a_closed_pipe_ends_quietly(ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command("--vmfb", tiny_bundle(), *ENDLESS), bufsize=0, **pipes
    ) as process:
        process.stdin.write(b"a\n")
        assert process.stdout.read(1)  # While standard input is still open.
        if ending == signal.SIGPIPE:
            process.stdout.close()
            process.stdin.write(b"b\n")
        else:
            process.send_signal(ending)
        assert (process.wait(60), process.stderr.read()) == (128 + ending, b"")


def test_model_exports_once_and_running_imports_neither_torch_nor_the_compiler(tmp_path):
    folder = shutil.copytree(tiny_checkpoint()[0], tmp_path / "tiny")
    code = """if True:
        import sys
        from sharkrun.cli.main import main
        assert main(sys.argv[1:]) == 0
        slow = {"torch", "iree.compiler", "iree.turbine", "transformers", "tqdm"}
        assert not slow & set(sys.modules)
    """

    def run():
        flags = "--model", folder, "--kv=f32", "--prompt=a", "--max-tokens=6", "--json"
        environment = os.environ | {"SHARKRUN_CACHE": str(tmp_path / "cache")}
        options = {"env": environment, "capture_output": True, "text": True, "check": True}
        return subprocess.run([sys.executable, "-c", code, *flags], **options)

    first = run()
    second = run()
    assert "Compiling" in first.stderr and second.stderr == ""
    assert first.stdout == second.stdout == generate("--prompt=a", "--json").stdout
    (folder / "chat_template.jinja").write_text("changed")
    assert records(run())[0]["usage"]["prompt_tokens"] == len("changed")
    environment = os.environ | {"SHARKRUN_CACHE": str(tmp_path / "cache")}
    listed = records(sharkrun("cache", "--json", env=environment))
    assert [each["model"] for each in listed] == ["tiny", "tiny"]
    assert sharkrun("cache", "remove", "tiny", env=environment).returncode == 0
    assert [path.name for path in (tmp_path / "cache" / "bundles").iterdir()] == [".lock"]


def test_inspect_describes_and_verifies(tmp_path):
    vmfb = copy_bundle(tiny_bundle(), tmp_path / "m.vmfb")
    assert "all verified" in sharkrun("inspect", "--vmfb", vmfb, "--verify").stdout
    assert json.loads(sharkrun("inspect", vmfb, "--json").stdout)["config"]["hidden_size"] == 72
    with (tmp_path / "m.irpa").open("r+b") as weights:
        weights.seek(200_000)
        weights.write(b"damage")
    assert sharkrun("inspect", vmfb).returncode == 0
    assert "m.irpa does not match" in sharkrun("inspect", vmfb, "--verify").stderr


def test_every_prompt_file_is_run_and_a_json_array_is_explained(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    done = generate("--json", "--prompts", tmp_path / "a.txt", "--prompts", "-", input='[{"a": 1}]')
    assert len(records(done)) == 1 and "is a JSON array" in done.stderr


def test_chat_reuses_the_cache_and_drops_the_oldest_turns():
    turns = [f"{n} " * 20 for n in range(12)] + ["x" * 500, "/clear", "z"]
    flags = (
        "--vmfb",
        tiny_bundle(),
        "--max-tokens",
        4,
        "--stats",
        "--system",
        "s",
        "--logit-bias",
        "70=100",
    )
    done = sharkrun("chat", *flags, input="\n".join(turns))
    notes = done.stderr.splitlines()
    usages = [json.loads(line) for line in notes if line.startswith("{")]
    assert (done.returncode, len(done.stdout.splitlines()), len(usages)) == (1, 13, 13)
    for before, after in itertools.pairwise(usages[:6]):
        assert after["cached_tokens"] == before["prompt_tokens"] // 16 * 16
    assert max(usage["prompt_tokens"] for usage in usages) <= 396
    assert usages[-1]["prompt_tokens"] == len("[s][z]")
    assert any("dropped the oldest" in line for line in notes)
    assert any("there is room for 400" in line for line in notes)


def test_a_trace_has_requests_chunks_preemptions_and_pages(tmp_path):
    flags = "--pages", 4, "--token-budget", 8, "--max-tokens", 40, "--ignore-eos", "--stats"
    prompts = "--prompt", "private words", "--prompt", "b" * 20
    done = generate(*prompts, *flags, "--trace", tmp_path / "t.json")
    (path,) = tmp_path.iterdir()
    stats = json.loads(done.stderr)
    counts = Counter(
        (each["ph"], each["name"]) for each in json.loads(path.read_text())["traceEvents"]
    )
    assert counts["X", "prefill"] + counts["X", "decode"] == stats["steps"] == counts["C", "pages"]
    assert counts["n", "preempted"] == stats["preemptions"] > 0
    assert counts["b", "chunk"] == counts["e", "chunk"] > 2
    assert counts["b", "request 1"] == counts["e", "request 1"] == 1
    assert "private" not in path.read_text()


@pytest.mark.parametrize("name", ["generate", *COMMANDS])
def test_every_example_in_the_help_is_a_valid_command(name, capsys, monkeypatch):
    with pytest.raises(SystemExit):
        import_module(f"sharkrun.cli.{name}").run(["--help"])
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].splitlines()
    assert len(examples) >= 2
    parse = argparse.ArgumentParser.parse_args
    if name == "cache":
        parse = argparse.ArgumentParser.parse_intermixed_args

    def parse_and_stop(parser, arguments):
        parse(parser, arguments)
        raise SystemExit("parsed")

    monkeypatch.setattr(Parser, parse.__name__, parse_and_stop)
    for example in examples:
        words = shlex.split(example.partition("sharkrun ")[2].partition(" > ")[0])
        assert name == "generate" or words.pop(0) == name
        with pytest.raises(SystemExit, match="parsed"):
            import_module(f"sharkrun.cli.{name}").run(words)


def test_control_characters_cannot_reach_a_terminal():
    assert inert("a\x1b[2J\x9b\tb\n") == "a\\x1b[2J\\x9b\tb\n"


def test_bench_reports_the_jobs_that_fit_with_their_limits_and_kernels():
    done = sharkrun("bench", "--vmfb", tiny_bundle(), "--rounds=1", "--profile", "--json")
    results = json.loads(done.stdout)
    assert "Skipping prefill, 512 tokens" in done.stderr
    one, many = results["jobs"]
    assert (one["name"], many["name"]) == ("decode, one sequence", "decode, 16 sequences")
    assert min(*one["tokens_a_second"], one["limit"], results["bytes_a_second"]) > 0
    assert one["kernels"].keys() >= {"qkv", "attention", "out", "gate_up", "down", "selection"}
    assert many["kernels"]["head"]["operations"] == 16 * 2 * 301 * 72
    assert one["kernels"]["down"]["operations"] == 2 * 2 * 100 * 72
    assert many["kernels"]["selection"]["workgroups"] == [16]

    done = sharkrun("bench", "--vmfb", tiny_bundle(), "--rounds=1", "--profile", "--threads=8")
    assert "GB/s" in done.stdout and "Outside the VMFB" in done.stdout
    head = next(line.split() for line in done.stdout.splitlines() if line.startswith("  head"))
    assert head[2] == "8"  # A workgroup for each thread, of its ten pairs of tiles.
