"""The flags of `sharkrun serve`, and what they and the config file together ask for."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sharkrun.bundle.files import Bundle
from sharkrun.cli import flags
from sharkrun.cli.serve_config import Config, Settings, read_config
from sharkrun.errors import SharkrunError, require
from sharkrun.runtime.options import EngineOptions
from sharkrun.server.models.budget import ModelSpec
from sharkrun.server.options import KEY_VARIABLE, LOG_LEVELS, ServerOptions

MAX_MODELS = 256
_SERVER: flags.Flags = {
    "host": (str, "ADDRESS", "default: 127.0.0.1, which only this machine can reach"),
    "port": (int, "N", "default: 8000; 0 takes any that is free"),
    "api_key": (str, "KEY", f"require this bearer token (default: ${KEY_VARIABLE})"),
    "max_queue": (int, "N", "a model's open sequences, past which it answers 429 (default: 2048)"),
    "step_timeout": (float, "S", "restart a worker that is stuck for this long (default: 60)"),
    "send_timeout": (float, "S", "drop a client that reads nothing for this long (default: 60)"),
    "drain_timeout": (float, "S", "how long open requests get when stopping (default: 60)"),
    "lora_dir": (str, "DIR", "let clients load and unload the adapters in this folder"),
    "log_level": (str, "LEVEL", f"{', '.join(LOG_LEVELS)} (default: info)"),
}
_SEVERAL: flags.Flags = {
    "memory_gb": (
        float,
        "G",
        "GiB for all models, on the host or each card (default: 90%% of free)",
    ),
    "idle_timeout": (float, "S", "unload a model unused for this long; 0 is never (default: 900)"),
}
_CLUSTER: flags.Flags = {
    "replicas": (str, "N|MIN-MAX", "run this many engines on Ray; a range scales with the queue"),
    "replica_queue": (int, "N", "open requests a replica that scaling aims at (default: 32)"),
    "ray_address": (str, "HOST:PORT|auto", "join this Ray (default: start one on this machine)"),
}
_USAGE = "(--vmfb FILE | --model MODEL | --config FILE) ... [options]"
_EXAMPLES = """\
sharkrun serve --model HuggingFaceTB/SmolLM2-135M-Instruct
SHARKRUN_API_KEY=secret sharkrun serve --vmfb model.vmfb --host 0.0.0.0 --port 8080
sharkrun serve --vmfb small.vmfb --vmfb large.vmfb --memory-gb 12 --disk-cache pages
sharkrun serve --config sharkrun.toml
sharkrun serve --vmfb model.vmfb --replicas 2
"""


class ModelSettings(NamedTuple):
    """A model that has yet to be found, or exported."""

    arguments: argparse.Namespace
    options: EngineOptions

    def open(self) -> ModelSpec:
        bundle = Bundle(flags.bundle_path(self.arguments))
        return ModelSpec(self.arguments.name or bundle.manifest.source, bundle, self.options)


class ServeSettings(NamedTuple):
    server: ServerOptions
    models: list[ModelSettings]
    cluster: Settings  # Empty without replicas.

    @property
    def loads_on_demand(self) -> bool:
        asked = self.server.memory_gb, self.server.idle_timeout
        return len(self.models) > 1 or asked != (None, None)


def read_settings(arguments: Sequence[str]) -> ServeSettings:
    """A flag overrides the key's variable, which overrides the config file."""
    parsed = _make_parser().parse_args(arguments)
    given = flags.given(parsed, vars(parsed))
    if "lora" in given:
        given["lora"] = flags.adapter_folders(given["lora"])
    config = Config({}, [])
    if parsed.config:
        known = _SERVER | _SEVERAL | _CLUSTER | flags.ENGINE | flags.EXPORT
        config = read_config(parsed.config, {name: each[0] for name, each in known.items()})
    shared = argparse.Namespace(**config.shared | given)
    server = ServerOptions(**flags.given(shared, (each.name for each in fields(ServerOptions))))
    tables = _named(parsed.sources, parsed.names, config.models)
    settings = ServeSettings(
        server, _model_settings(tables, config.shared, given), flags.given(shared, _CLUSTER)
    )
    if settings.cluster and settings.loads_on_demand:
        raise SharkrunError(
            "replicas are of one model, which stays loaded: give one, and neither "
            "--memory-gb nor --idle-timeout"
        )
    if server.lora_dir is not None:
        require(not settings.cluster, "--lora-dir", server.lora_dir, "unset with replicas")
        is_folder = os.path.isdir(server.lora_dir)  # noqa: PTH112 (it never raises)
        require(is_folder, "--lora-dir", server.lora_dir, "a folder that exists")
    return settings


def _make_parser() -> flags.Parser:
    about = "Serves models through the HTTP APIs of OpenAI and Anthropic."
    parser = flags.Parser("sharkrun serve", _USAGE, about, _EXAMPLES)
    add = parser.add_argument_group("models").add_argument
    for name, metavar, text in (
        ("vmfb", "FILE", "a bundle from `sharkrun export`"),
        ("model", "MODEL", "a Hugging Face id, a folder or a .gguf file, exported on first use"),
    ):
        add(
            flags.flag(name),
            dest="sources",
            action="append",
            type=partial(_tagged, name),
            metavar=metavar,
            help=f"{text}; may be repeated",
        )
    text = "a model's name (default: its source); with several, give one for each, in order"
    add("--served-model-name", dest="names", action="append", metavar="NAME", help=text)
    text = "a TOML file of models and of these settings, which flags override"
    add("--config", type=Path, metavar="FILE", help=text)
    add = parser.add_group("server", _SERVER).add_argument
    text = "let web pages from here use the server; may be repeated"
    add("--allow-origin", action="append", metavar="URL", help=text)
    parser.add_group("several models, which load on first use", _SEVERAL)
    parser.add_group("replicas, with sharkrun[ray]", _CLUSTER)
    parser.add_group("export, with --model", flags.EXPORT)
    parser.add_engine_settings()
    parser.set_defaults(api_key=os.environ.get(KEY_VARIABLE), prefix_cache=None)
    return parser


def _tagged(flag: str, value: str) -> tuple[str, str]:
    return flag, value


def _named(
    sources: list[tuple[str, str]] | None, names: list[str] | None, from_file: list[Settings]
) -> list[Settings]:
    """Returns each model's own settings, with the command line's models first."""
    sources = sources or []
    names = list(dict.fromkeys(names or []))
    if len(names) != len(sources):  # A repeat counts once, unless each has its own name.
        sources = list(dict.fromkeys(sources))
    tables = [dict([source]) for source in sources] + from_file or [{}]  # A recipe may name one.
    if len(tables) > MAX_MODELS:
        raise SharkrunError(f"{len(tables)} models are over the limit of {MAX_MODELS}")
    if names and len(names) != (len(sources) or len(tables)):
        raise SharkrunError("give --served-model-name once for each model, each time another name")
    for table, name in zip(tables, names, strict=False):
        table["name"] = name
    for name in (table.get("name") or "" for table in tables):
        require(
            name.isprintable() and len(name) <= 256,
            "a name",
            name,
            "up to 256 printable characters",
        )
    return tables


def _model_settings(
    tables: list[Settings], defaults: Settings, given: Settings
) -> list[ModelSettings]:
    for name in ("lora", "trace"):
        if len(tables) > 1 and name in defaults | given:
            raise SharkrunError(
                f"{flags.flag(name)} is for one model: with several, put {name} in that model's "
                "table of a --config file"
            )
    is_any_exported = any("vmfb" not in table for table in tables)
    models = []
    for table in tables:
        # Shared export settings are for the models that are exported. If none is, they are refused.
        skipped = flags.EXPORT if "vmfb" in table and is_any_exported else ()
        under = {name: value for name, value in defaults.items() if name not in skipped}
        over = {name: value for name, value in given.items() if name not in skipped}
        settings: Settings = {"name": None, "vmfb": None, "recipe": None, **under, **table, **over}
        settings["lora"] = list(settings.get("lora", {}).items())
        arguments = argparse.Namespace(**settings)
        models.append(
            ModelSettings(arguments, replace(flags.engine_options(arguments), isolate=True))
        )
    return models
