"""The package as others install it, run from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import anthropic
import pytest

import sharkrun
from tests.families import save_adapter
from tests.server.running import Client
from tests.support import ROOT, scratch, tiny_bundle, tiny_checkpoint
from tests.support import sharkrun as from_checkout

GENERATE = "--prompt=a", "--max-tokens=6", "--logprobs=0", "--json"
EXPORT = "--target=cpu", "--weights=f32", "--kv=f32"
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, status=0, **environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=scratch(),
        env=CLEAN | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return done


def new_environment():
    folder = scratch()
    venv.create(folder, symlinks=True)
    return folder / "bin"


def install(programs, *what):
    run(sys.executable, "-m", "pip", "--python", programs / "python", "install", "-q", *what)


@pytest.fixture(scope="module")
def wanted():
    return json.loads(from_checkout("--vmfb", tiny_bundle(), *GENERATE).stdout)


@pytest.fixture(scope="module")
def wheel():
    source = scratch()  # setuptools builds in place, and packs what an earlier build left.
    shutil.copytree(ROOT / "sharkrun", source / "sharkrun")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", source, source)
    return source / f"sharkrun-{sharkrun.__version__}-py3-none-any.whl"


@pytest.fixture(scope="module")
def run_only(wheel):
    programs = new_environment()
    install(programs, wheel)
    return programs


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    paths = [path for path in (ROOT / "sharkrun").rglob("*") if path.is_file()]
    files = {str(path.relative_to(ROOT)) for path in paths if path.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_a_run_only_install_is_small_and_generates(run_only, wanted):
    files = [path for path in run_only.parent.rglob("*") if path.is_file()]
    assert sum(path.lstat().st_size for path in files) < 250e6
    (packages,) = run_only.parent.glob("lib/*/site-packages")
    assert (packages / "iree" / "runtime").exists()
    assert not any((packages / name).exists() for name in ("torch", "iree/compiler"))
    done = run(run_only / "sharkrun", "--vmfb", tiny_bundle(), *GENERATE)
    assert json.loads(done.stdout) == wanted
    assert sharkrun.__version__ in run(run_only / "sharkrun", "--version").stdout


def test_a_run_only_install_has_all_that_running_imports(run_only):
    """Late imports too, which a single run would not reach."""
    imports = {
        match[1]
        for path in (ROOT / "sharkrun").rglob("*.py")
        if path.relative_to(ROOT).parts[1] not in ("export", "cluster")
        for match in re.finditer(
            r"(?m)^ *(?:from|import) ([\w.]+)(?: import .*| as \w+)?$", path.read_text()
        )
    }
    assert {"tqdm", "llguidance", "uvicorn"} <= imports
    imports -= {"sharkrun.export.pipeline", "rich.console", "rich.progress"}  # For `export` alone.
    imports -= {"sharkrun.export.memory_plan"}  # For `plan`, which needs what `export` does.
    imports -= {"sharkrun.cluster", "sharkrun.cluster.options"}  # For --replicas alone.
    run(run_only / "python", "-c", f"import {', '.join(imports)}")


def test_a_run_only_install_is_a_service(run_only, tmp_path):
    """Two models from a config file, the page, an adapter, and the real clients of two APIs."""
    save_adapter(tiny_checkpoint()[1], tmp_path / "tuned")
    models = (f"[[models]]\nname = '{name}'\nvmfb = '{tiny_bundle()}'\n" for name in "ab")
    config = tmp_path / "sharkrun.toml"
    config.write_text("version = 1\nport = 0\nlora_dir = '.'\n" + "".join(models))
    command = [run_only / "sharkrun", "serve", "--config", config]
    options = {"cwd": scratch(), "env": CLEAN, "stderr": subprocess.PIPE, "text": True}
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    chat["extra_body"] = {"temperature": 0, "ignore_eos": True}
    with subprocess.Popen(command, **options) as server:
        try:
            port = next(m[1] for line in server.stderr if (m := re.search(r"http:.*:(\d+)", line)))
            user = Client(int(port))
            assert user.call("/").text == (ROOT / "sharkrun/server/page/index.html").read_text()
            adapter = {"model": "b", "lora_name": "tuned", "lora_path": "tuned"}
            assert user.call("/v1/load_lora_adapter", adapter).status == 200
            with user.client, anthropic.Anthropic(base_url=user.url, api_key="none") as other:
                plain = user.client.chat.completions.create(model="a", **chat)
                same, tuned = (other.messages.create(model=name, **chat) for name in ("b", "tuned"))
        finally:
            server.terminate()
        log = server.stderr.read()
    assert plain.choices[0].message.content == same.content[0].text != tuned.content[0].text
    assert f"model tuned, id {tuned._request_id}" in log and server.returncode == 0


def test_a_run_only_install_says_what_export_needs(run_only):
    for flags in (["export"], ["plan"], ["--prompt=a", "--model"]):
        done = run(run_only / "sharkrun", *flags, tiny_checkpoint()[0], "--target=cpu", status=1)
        (line,) = done.stderr.splitlines()
        assert "install the `export` extra" in line


def test_a_run_only_install_says_what_replicas_need(run_only):
    done = run(run_only / "sharkrun", "serve", "--vmfb", tiny_bundle(), "--replicas=2", status=1)
    (line,) = done.stderr.splitlines()
    assert "install the `ray` extra" in line


def test_the_wheel_exports(wheel, run_only, wanted, tmp_path):
    """With this environment's torch and compiler, which take minutes to install."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "code")
    vmfb, path = tmp_path / "m.vmfb", str(tmp_path / "code")
    where = run(sys.executable, "-c", "import sharkrun; print(sharkrun.__file__)", PYTHONPATH=path)
    assert where.stdout.startswith(path)
    export = sys.executable, "-m", "sharkrun.export", tiny_checkpoint()[0], *EXPORT, "-o", vmfb
    run(*export, PYTHONPATH=path)
    assert json.loads(run(run_only / "sharkrun", "--vmfb", vmfb, *GENERATE).stdout) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("source", ["git", "wheel"])
def test_a_full_install_exports_and_generates(source, wheel, wanted, tmp_path):
    """From git, it is the last commit that is installed."""
    programs = new_environment()
    url = f"git+file://localhost{ROOT}" if source == "git" else wheel.as_uri()
    install(programs, "torch==2.13.0")
    install(programs, f"sharkrun[export] @ {url}")
    flags = "--model", tiny_checkpoint()[0], *EXPORT, *GENERATE
    done = run(programs / "sharkrun", *flags, SHARKRUN_CACHE=str(tmp_path))
    assert json.loads(done.stdout) == wanted
