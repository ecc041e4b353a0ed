"""Adapters that load and unload while requests run, from Python and over HTTP."""

import gc
import json
import shutil
import weakref

import psutil
import pytest

from sharkrun import Engine, Request, Sampling, SharkrunError
from sharkrun.engine import adapters as adapter_names
from sharkrun.errors import ModelError
from tests.families import save_adapter
from tests.server.running import TEXT, Server, events, frozen
from tests.support import scratch, tiny_bundle, tiny_checkpoint, wait_for, workers

LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
RANKS = {"small": 4, "twin": 4, "large": 40}
PROMPT = list(range(10, 50))
SAMPLING = Sampling(max_tokens=60, ignore_eos=True, logprobs=0, temperature=0)


@pytest.fixture(scope="module")
def root():
    folder = scratch()
    for seed, (name, rank) in enumerate(RANKS.items()):
        save_adapter(tiny_checkpoint()[1], folder / name, seed, r=rank)
    return folder


@pytest.fixture(scope="module")
def wanted(root):
    """Each adapter's log-probabilities, from an engine that had it from the start."""
    with Engine.load(tiny_bundle(), lora={name: root / name for name in RANKS}) as engine:
        found = {name: run(engine, name).choices[0].logprobs for name in (None, *RANKS)}
    assert len(set(map(tuple, found.values()))) == len(found)
    return found


def request(name):
    return Request(PROMPT, SAMPLING, adapter=name)


def run(engine, name):
    return engine.generate([request(name)])[0]


def logprobs(result):
    return result.choices[0].logprobs


@pytest.mark.parametrize("options", [{"overlap": True}, {"isolate": True, "max_adapters": 1}])
def test_changes_leave_open_requests_and_cached_pages_right(root, wanted, options):
    with Engine.load(tiny_bundle(), **options) as engine:
        streams = {None: engine.stream(request(None))}
        for name in RANKS:  # One name, for other weights each time.
            engine.load_adapter("x", root / name, replace=True)
            streams[name] = engine.stream(request("x"))
        late = engine.prepare(request("x"))
        engine.unload_adapter("x")
        assert engine.adapters == []
        with pytest.raises(SharkrunError, match="there is no adapter 'x'"):
            run(engine, "x")
        results = {name: stream.result() for name, stream in streams.items()}
        assert {name: logprobs(result) for name, result in results.items()} == wanted
        assert not any(result.usage.cached_tokens for result in results.values())
        engine.start([late])
        assert logprobs(late.stream.result()) == wanted["large"]

        engine.load_adapter("another name", root / "twin")
        again = run(engine, "another name")
        assert (logprobs(again), again.usage.cached_tokens) == (wanted["twin"], 32)


@pytest.mark.parametrize("isolate", [False, True])
def test_weights_are_freed_after_their_last_name_and_request(root, wanted, isolate, monkeypatch):
    read = adapter_names.read_adapters
    arrays = []

    def read_and_watch(*arguments):
        found = read(*arguments)
        arrays.extend(weakref.ref(each.shards[0].matrices) for each in found.values())
        return found

    def is_freed():
        gc.collect()
        return not any(each() is not None for each in arrays)

    monkeypatch.setattr(adapter_names, "read_adapters", read_and_watch)
    with Engine.load(tiny_bundle(), isolate=isolate) as engine:
        engine.load_adapter("x", root / "small")
        engine.load_adapter("y", root / "small")
        engine.unload_adapter("x")
        assert logprobs(run(engine, "y")) == wanted["small"] and not is_freed()
        engine.unload_adapter("y")
        wait_for(is_freed, 20)


def test_a_restart_has_the_adapters_of_that_moment(root, wanted, tmp_path):
    with Engine.load(tiny_bundle(), isolate=True, lora={"x": root / "small"}) as engine:
        engine.load_adapter("y", shutil.copytree(root / "large", tmp_path / "y"))
        shutil.rmtree(tmp_path / "y")
        (worker,) = workers()
        worker.suspend()
        stream = engine.stream(request("x"))
        engine.unload_adapter("x")
        worker.kill()
        assert logprobs(stream.result()) == wanted["small"]
        assert logprobs(run(engine, "y")) == wanted["large"]
        assert engine.status().num_restarts == 1 and engine.adapters == ["y"]


def test_a_load_that_fails_changes_nothing(root, wanted):
    options = {"isolate": True, "step_timeout": 0.5, "lora": {"x": root / "small"}}
    with Engine.load(tiny_bundle(), **options) as engine:
        with pytest.raises(SharkrunError, match="'x' has already been loaded"):
            engine.load_adapter("x", root / "twin")
        with pytest.raises(SharkrunError, match="has no adapter_config"):
            engine.load_adapter("x", root, replace=True)
        with pytest.raises(SharkrunError, match="unknown adapter 'xx'"):
            engine.unload_adapter("xx")
        (worker,) = workers()
        worker.suspend()
        with pytest.raises(ModelError, match=r"not loaded, as the worker ran past.*try again"):
            engine.load_adapter("x", root / "large", replace=True)
        assert logprobs(run(engine, "x")) == wanted["small"]
    with pytest.raises(SharkrunError, match="the engine is closed"):
        engine.load_adapter("y", root / "twin")


def test_an_adapter_that_does_not_fit_is_refused(root, wanted):
    weights = tiny_bundle().with_suffix(".irpa").stat().st_size
    with Engine.load(tiny_bundle(), host_memory=weights + (500 << 10), pages=8) as engine:
        engine.load_adapter("x", root / "small")
        with pytest.raises(SharkrunError, match="do not fit the device"):
            engine.load_adapter("y", root / "large")
        assert engine.adapters == ["x"] and logprobs(run(engine, "x")) == wanted["small"]


def ask(name, **more):
    sampling = {"max_tokens": 60, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    return {"model": name, "prompt": PROMPT, **sampling, **more}


def served(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def test_the_routes_load_only_from_their_folder(root, wanted, tmp_path):
    folder = tmp_path / "adapters"
    for name in ("small", "twin"):
        shutil.copytree(root / name, folder / name)
    outside = shutil.copytree(root / "large", tmp_path / "adapters-too")
    (folder / "link").symlink_to(outside)
    with Server(tiny_bundle(), "--lora-dir", folder, "--served-model-name=base") as server:
        for path in (outside, "../adapters-too", "link", "missing", "a" * 300):
            status, message = server.refusal(LOAD, {"lora_name": "x", "lora_path": str(path)})
            assert status == 404 and "is not a folder inside" in message
        good = {"lora_name": "x", "lora_path": "small"}
        bad_paths = [{"lora_path": each} for each in ("", "a\0", "\ud800", 5, ".")]
        for bad in (*bad_paths, *({"lora_name": each} for each in ("base", "a\nb", "", []))):
            assert server.refusal(LOAD, good | bad)[0] == 400, bad

        assert server.call(LOAD, good).text == "Success: LoRA adapter 'x' added successfully."
        assert [each.id for each in server.client.models.list()] == ["base", "x"]
        assert served(server.json(TEXT, ask("x"))) == wanted["small"]
        assert "has already been loaded" in server.refusal(LOAD, good)[1]
        other = good | {"lora_path": str(folder / "twin"), "load_inplace": True}
        assert server.call(LOAD, other).status == 200
        with frozen(server):
            stream = server.send(TEXT, ask("x", stream=True)).getresponse()
            assert server.call(UNLOAD, {"lora_name": "x"}).status == 200
        assert [served(each)[0] for each in events(stream.read().decode())] == wanted["twin"]
        assert server.refusal(TEXT, ask("x"))[0] == 404  # The plain model must not answer for it.
        for name in ("x", "base"):
            assert server.refusal(UNLOAD, {"lora_name": name})[0] == 404


def test_adapters_come_back_with_their_model(root, wanted, tmp_path):
    for name in ("small", "twin"):
        shutil.copytree(root / name, tmp_path / name)
    config = tmp_path / "c.toml"
    model = f"name = 'b'\nvmfb = '{tiny_bundle()}'\nlora = {{ x = 'small' }}"
    config.write_text(f"lora_dir = '.'\nidle_timeout = 0.1\n[[models]]\n{model}")
    with Server(tiny_bundle(), "--config", config) as server:
        added = {"model": "b", "lora_name": "y", "lora_path": "twin"}
        assert server.call(LOAD, added).status == 200
        wait_for(lambda: not psutil.Process(server.process.pid).children())
        shutil.rmtree(tmp_path / "small")
        answer = server.json(TEXT, ask("y"))
        assert (answer["model"], served(answer)) == ("y", wanted["twin"])
        assert "b goes on without the adapter x" in server.log
        assert server.refusal(TEXT, ask("x"))[0] == 404
        assert "another model's adapter" in server.refusal(LOAD, added | {"model": None})[1]
        assert server.call(UNLOAD, {"lora_name": "y"}).status == 200
        assert len(json.loads(server.call("/v1/models").text)["data"]) == 2
