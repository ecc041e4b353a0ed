"""What the flags of `serve` and its config file ask for. No model is loaded."""

import re

import pytest

from sharkrun import SharkrunError
from sharkrun.cli.serve_settings import read_settings
from sharkrun.server.options import KEY_VARIABLE
from tests.support import ROOT

CONFIG = """\
version = 1
port = 8080
api-key = "sesame"
allow_origin = ["https://example.org"]
idle_timeout = 30
threads = 3
weights = "q8"
disk_cache = "pages"

[[models]]
name = "chat"
vmfb = "bundles/chat.vmfb"
device = 0
speculate = "ngram"
lora = { sql = "adapters/sql" }

[[models]]
model = "owner/name"
threads = 1
overlap = false
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text, *flags, encoding="utf-8"):
        (tmp_path / "c.toml").write_bytes(text.encode(encoding))
        return read_settings(["--config", str(tmp_path / "c.toml"), *flags])

    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    return read


def test_a_file_gives_the_server_and_each_model_their_settings(read, tmp_path):
    server, (chat, hub), cluster = read(CONFIG)
    assert (server.port, server.api_key, server.idle_timeout) == (8080, "sesame", 30)
    assert server.allow_origin == ("https://example.org",) and not cluster
    assert (chat.arguments.name, chat.arguments.vmfb) == ("chat", f"{tmp_path}/bundles/chat.vmfb")
    assert (chat.options.threads, chat.options.device, chat.options.speculate) == (3, "0", "ngram")
    assert chat.options.lora == {"sql": f"{tmp_path}/adapters/sql"}
    assert (hub.arguments.model, hub.arguments.weights) == ("owner/name", "q8")
    assert not hasattr(chat.arguments, "weights")
    assert (hub.options.threads, hub.options.overlap, hub.options.lora) == (1, False, {})
    assert chat.options.disk_cache == hub.options.disk_cache == f"{tmp_path}/pages"


def test_flags_override_the_file_and_add_models(read, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "variable")
    flags = "--port=1", "--threads=2", "--model=m", "--vmfb=v.vmfb"
    server, models, _ = read(CONFIG, *flags, "--served-model-name=x", "--served-model-name=y")
    assert (server.port, server.api_key) == (1, "variable")
    assert [each.arguments.name for each in models] == ["x", "y", "chat", None]
    assert [each.options.threads for each in models] == [2, 2, 2, 2]
    assert read(CONFIG, "--api-key=flag").server.api_key == "flag"
    assert not read("prefix_cache = false", "--vmfb=v.vmfb").models[0].options.prefix_cache


def test_one_model_stays_loaded_unless_a_flag_says_otherwise():
    assert not read_settings(["--vmfb=a.vmfb", "--vmfb=a.vmfb"]).loads_on_demand
    for flag in ("--vmfb=b.vmfb", "--idle-timeout=0", "--memory-gb=1"):
        assert read_settings(["--vmfb=a.vmfb", flag]).loads_on_demand


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(read, encoding):
    assert read(CONFIG.replace("\n", "\r\n") + "\x1a", encoding=encoding) == read(CONFIG)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2\nnew_key = 1", "version must be 1 for this release of sharkrun, not 2"),
        ("prot = 1", "unknown key 'prot': did you mean 'port'?"),
        ("port = '80'", "port must be an integer"),
        ("port = 70000", "port must be an integer from 0 to 65535"),
        ("port = 1\nhost = localhost", "line 2"),
        ("threads = true", "threads must be an integer"),
        ("api_key = 12345", "api_key must be text in quotes$"),
        ("log_level = 'loud'", "log_level must be one of debug, info"),
        ("memory_gb = nan", "memory_gb must be a number from"),
        ("disk_cache = ''", "disk_cache must not be empty"),
        ("max-queue = 1\nmax_queue = 2", "max_queue is given twice"),
        ("vmfb = 'a.vmfb'", "vmfb belongs in a model's table"),
        ("[models]\nvmfb = 'a.vmfb'", "each model must be a table"),
        ("[[model]]\nvmfb = 'a.vmfb'", r"starts with \[\[models\]\]"),
        ("[[models]]\nname = 'a'", "model 1: give either vmfb"),
        ("[[models]]\nvmfb = 'a'\nmodel = 'b'", "model 1: give either vmfb"),
        ("[[models]]\nvmfb = 'a'\nport = 1", "model 1: port is for the whole server"),
        ("[[models]]\nvmfb = 'a'\nlora = { a = 1 }", "lora must be a table of names and folders"),
        ("x = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(SharkrunError, match=f"c.toml.*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--lora=x=y", "--lora is for one model"),
        ("--trace=t.json", "--trace is for one model"),
        ("--replicas=2", "replicas are of one model"),
        ("--served-model-name=x", "once for each model"),
    ],
)
def test_flags_for_one_model_are_refused_with_several(flag, message):
    with pytest.raises(SharkrunError, match=message):
        read_settings(["--vmfb=a.vmfb", "--vmfb=b.vmfb", flag])


def test_the_examples_are_valid(read):
    pages = [(ROOT / "docs" / name).read_text() for name in ("server.md", "serving-models.md")]
    examples = re.findall(r"(?s)```toml\n(.*?)```", "".join(pages))
    assert examples
    for text in [*examples, (ROOT / "deploy/sharkrun.toml").read_text()]:
        assert all(each.arguments.vmfb or each.arguments.model for each in read(text).models)
