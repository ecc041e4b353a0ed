"""The benchmarks start, and what they print is what the docs hold. Nothing is timed."""

import ast
import importlib.util
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest

from scripts.benchmarks import __main__ as benchmarks
from scripts.benchmarks import chart, host_time, ingress, report
from scripts.benchmarks.models import CACHE
from scripts.benchmarks.peers.build import LLAMA_BUILD

ROOT = Path(__file__).parents[1]
USERS_CACHE = platformdirs.user_cache_path("sharkrun")  # Tests get an empty one.
LLAMA_SERVER = USERS_CACHE / LLAMA_BUILD.relative_to(CACHE.parent) / "bin/llama-server"


def test_with_no_name_every_benchmark_is_listed():
    command = [sys.executable, "-m", "scripts.benchmarks"]
    listing = subprocess.check_output(command, cwd=ROOT, text=True)
    listed = {line.split()[0] for line in listing.splitlines() if line.startswith("  ")}
    modules = (ROOT / "scripts/benchmarks").glob("*.py")
    assert listed == {path.stem for path in modules if "\ndef run(" in path.read_text()}


def test_an_unknown_name_is_refused(capsys):
    assert benchmarks.main(["sped"]) == 2
    assert "use one of speed" in capsys.readouterr().err


@pytest.mark.parametrize("name", benchmarks.NAMES)
def test_each_benchmark_starts(name, capsys):
    if name == "routing":
        pytest.importorskip("ray")
    with pytest.raises(SystemExit) as caught:
        benchmarks.main([name, "--help"])
    assert caught.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: python -m scripts.benchmarks {name}")


@pytest.mark.slow
@pytest.mark.skipif(not LLAMA_SERVER.exists(), reason="needs the benchmark's build of llama-server")
def test_neither_server_computes_agents_prompts_twice_even_after_a_restart():
    flags = ["--dry-run", "--start=800", "--turns=4", "--threads=1"]
    command = [sys.executable, "-m", "scripts.benchmarks", "agents", *flags]
    env = os.environ | {"SHARKRUN_CACHE": str(USERS_CACHE)}
    table = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    counts = re.findall(r"\| ([\d,]+) of ", table)
    theirs = 800 + 16 * (200 + 16)  # Each turn has some markup.
    ours = theirs + 16 * 16  # And starts within a page.
    assert 4000 < int(counts[0].replace(",", "")) <= ours
    assert 4000 < int(counts[1].replace(",", "")) <= theirs


def test_timers_alternate_after_a_round_to_warm_up():
    clock = iter(range(6))
    assert report.alternate([lambda: next(clock), lambda: next(clock)], 2) == [[2, 4], [3, 5]]


def test_the_chart_is_that_of_the_table(tmp_path):
    benchmarks.main(["chart", "-o", str(tmp_path / "speed.svg")])
    assert (tmp_path / "speed.svg").read_text() == (chart.DOCS / "speed.svg").read_text()


def test_the_names_that_benchmarks_hold_as_text_exist():
    assert importlib.util.find_spec(ingress.WORKER_MODULE)
    assert 'mock.patch("sharkrun.runtime.known_answer.check_once")' in host_time.CHILD.read_text()
    assert pkgutil.resolve_name("sharkrun.runtime.known_answer.check_once")


def test_the_child_of_host_time_imports_only_what_old_commits_have():
    nodes = ast.walk(ast.parse(host_time.CHILD.read_text()))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = {name for name in modules if name.split(".")[0] not in sys.stdlib_module_names}
    assert ours == {"sharkrun", "sharkrun.scheduling"}
