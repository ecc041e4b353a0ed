"""The flags that commands share, and the options objects that are built from them."""

import argparse
import os
import textwrap
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from sharkrun import Engine, Sampling
from sharkrun.bundle.files import Bundle
from sharkrun.cli.models import cached_bundle
from sharkrun.cli.terminal import complain
from sharkrun.errors import SharkrunError, require
from sharkrun.export.options import KV, WEIGHTS, ExportOptions, read_recipe
from sharkrun.runtime.options import TOOL_FORMATS, EngineOptions
from sharkrun.system.files import parse_object, read_object

Flags = dict[str, tuple[Any, str, str]]  # By keyword: the flag's type, metavar and help.

MODEL_USAGE = "(--vmfb FILE | --model MODEL) [options]"

EXPORT: Flags = {
    "target": (str, "T", "auto (default), cpu[:NAME], cuda[:ARCH], hip[:ARCH], vulkan or metal"),
    "weights": (str, "|".join(WEIGHTS), "default: native, the checkpoint's own precision"),
    "calibration": (str, "FILE", "a text that guides q4's rounding (default: a built-in one)"),
    "kv": (str, "|".join(KV), "precision of the KV cache (default: f16)"),
    "implementation": (
        str,
        "WHICH",
        "native, transformers, or auto (default): native if it has a file that fits",
    ),
    "page_size": (int, "N", "tokens in a page of the cache (default: 16)"),
    "max_context": (int, "N", "longest sequence (default: the model's)"),
    "tensor_parallel": (int, "N", "split each layer between N devices (default: 1)"),
    "revision": (str, "REF", "a branch, tag or commit on the hub (default: main)"),
    "recipe": (Path, "FILE", "a TOML file of these settings, which flags override"),
}
ENGINE: Flags = {
    "device": (
        str,
        "URI",
        "a GPU's number or URI, or a list such as 0,1 (default: the first fit)",
    ),
    "threads": (int, "N", "CPU threads (default: one for each core)"),
    "pages": (int, "N", "size of the KV cache pool (default: from free memory)"),
    "window_pages": (int, "N", "size of the pool for window layers (default: from --pages)"),
    "state_slots": (int, "N", "recurrent states and their snapshots (default: from free memory)"),
    "memory_fraction": (float, "F", "the pool's share of free memory (default: 0.8)"),
    "token_budget": (int, "N", "most tokens in a step (default: 256 on a CPU, 2048 on a GPU)"),
    "max_sequences": (int, "N", "most sequences running at once (default: 256)"),
    "max_chunked": (int, "N", "prompts whose prefill chunks share a step (default: 2)"),
    "policy": (str, "NAME", "decode-first (default), prefill-first or deadline"),
    "preempt": (str, "HOW", "recompute (default) or swap"),
    "host_pages": (int, "N", "pages of host memory, for swap and the prefix cache"),
    "disk_cache": (str, "DIR", "keep the prefix cache on disk too"),
    "disk_cache_gb": (float, "G", "its size (default: 10)"),
    "speculate": (str, "ngram|DRAFT.vmfb", "speculative decoding, from the text or a draft model"),
    "max_adapters": (
        int,
        "N",
        "adapters on the device and in a step; more take turns (default: 8)",
    ),
    "tool_format": (str, "NAME", f"{', '.join(TOOL_FORMATS)} (default: from the chat template)"),
    "trace": (str, "FILE", "write a Chrome trace, which Perfetto opens"),
}
_SAMPLING: Flags = {
    "max_tokens": (int, "N", "default: the model's, else until the answer or the context ends"),
    "min_tokens": (int, "N", "do not end the answer, or apply a stop, before N tokens"),
    "temperature": (float, "T", "0 is greedy (default: the model's, else 0)"),
    "top_k": (int, "K", "sample from the K likeliest tokens"),
    "top_p": (float, "P", "sample from the likeliest tokens that sum to this probability"),
    "min_p": (float, "P", "drop tokens less than P times as likely as the likeliest"),
    "seed": (int, "S", "makes sampling repeatable"),
    "logprobs": (int, "K", "with --json: log-probabilities, and K alternatives for each token"),
    "presence_penalty": (float, "X", "taken from the logit of each token generated so far"),
    "frequency_penalty": (float, "X", "the same, for each time that it was generated"),
    "repetition_penalty": (float, "X", "scales down the logit of each token seen so far"),
    "json_schema": (str, "FILE|JSON", "constrain the output to this JSON Schema"),
    "regex": (str, "PATTERN", "constrain the output to this regular expression"),
}


class _StoreOnce(argparse.Action):
    """Stores a flag's value, where argparse's own action would let a second one replace it."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if option is not None:
            parser.refuse_second_value(self, value)
        setattr(namespace, self.dest, value)


class _OnOrOff(argparse.BooleanOptionalAction):
    """A flag with a --no- form, of which only one may be given."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        parser.refuse_second_value(self, option)
        super().__call__(parser, namespace, value, option)


class Parser(argparse.ArgumentParser):
    """A command's parser, with examples in its help and errors of one line."""

    def __init__(self, prog: str, usage: str, description: str, examples: str) -> None:
        super().__init__(
            prog,
            usage=f"{prog} {usage}",
            description=description,
            epilog="examples:\n" + textwrap.indent(examples, "  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation would break when a flag is added.
        )
        self.register("action", None, _StoreOnce)
        self._first_values: dict[argparse.Action, Any] = {}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._first_values.clear()
        return super().parse_known_args(args, namespace)

    def refuse_second_value(self, action: argparse.Action, value: Any) -> None:
        """Refuses a flag that had another value before. Neither is shown: it may be a key."""
        if str(self._first_values.setdefault(action, value)) != str(value):
            names = "/".join(action.option_strings)
            self.error(f"{names} takes one value, and was given two that differ: keep one")

    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see `{self.prog} --help`)")
        raise SystemExit(2)

    def add_group(self, title: str, flags: Flags) -> Any:
        group = self.add_argument_group(title)
        for name, (parse, metavar, text) in flags.items():
            group.add_argument(flag(name), type=parse, metavar=metavar, help=text)
        return group

    def add_export_flags(self) -> None:
        self.add_group("export", EXPORT)

    def add_bundle_flags(self) -> None:
        which = self.add_argument_group("model").add_mutually_exclusive_group()
        which.add_argument(
            "--vmfb", type=Path, metavar="FILE", help="a bundle from `sharkrun export`"
        )
        text = "a Hugging Face id, a folder or a .gguf file, exported on first use"
        which.add_argument("--model", help=text)
        self.add_group("export, with --model", EXPORT)

    def add_engine_flags(self) -> None:
        self.add_bundle_flags()
        self.add_engine_settings()

    def add_engine_settings(self) -> None:
        add = self.add_group("engine", ENGINE).add_argument
        add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="share no pages")
        text = "plan each step while the last one runs (default: on a GPU, or for one sequence)"
        add("--overlap", action=_OnOrOff, help=text)
        text = "load a PEFT adapter under this name; may be repeated"
        add("--lora", action="append", type=named_folder, metavar="NAME=DIR", help=text)

    def add_adapter_flag(self) -> None:
        add = self.add_argument_group("adapter").add_argument
        add("--adapter", metavar="NAME", help="use this one of --lora (default: none)")

    def add_sampling_flags(self) -> None:
        self.add_adapter_flag()
        add = self.add_group("sampling", _SAMPLING).add_argument
        add("-n", type=int, metavar="N", help="choices for each prompt (default: 1)")
        add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
        text = "constrain the output to one of these; may be repeated"
        add("--choice", dest="choices", action="append", metavar="TEXT", help=text)
        add("--ignore-eos", action="store_true", help="go on past the end of the answer")
        text = "end before these tokens; may be repeated"
        add("--stop-token-ids", action="append", type=token_ids, metavar="ID[,ID]", help=text)
        text = "add to a token's logit; may be repeated"
        add("--logit-bias", action="append", type=token_bias, metavar="ID=X", help=text)


def token_ids(text: str) -> list[int]:
    return [int(token) for token in text.split(",")]


def token_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    return int(token), float(bias)


def named_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not (name and folder):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=DIR")
    return name, os.path.expanduser(folder)  # noqa: PTH111 (it never raises)


def flag(name: str) -> str:
    """Spells a keyword as a flag: `page_size` is `--page-size`."""
    return "--" + name.replace("_", "-")


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Returns those of the named flags that have a value."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def export_options(arguments: argparse.Namespace) -> ExportOptions:
    options = ExportOptions(**given(arguments, (each.name for each in fields(ExportOptions))))
    return options.over(read_recipe(arguments.recipe)) if arguments.recipe else options


def bundle_path(arguments: argparse.Namespace) -> Path:
    """Returns the bundle of --vmfb, or that of --model, which is exported if it is not cached."""
    if arguments.vmfb is not None:
        if unused := given(arguments, EXPORT):
            raise SharkrunError(f"{flag(min(unused))} is fixed at export: use it with --model")
        return Path(arguments.vmfb)
    options = export_options(arguments)
    if options.model is None:
        raise SharkrunError("name a bundle with --vmfb, or a model with --model")
    return cached_bundle(options)


def adapter_folders(pairs: list[tuple[str, str]]) -> dict[str, str]:
    lora = dict(pairs)
    require(len(lora) == len(pairs), "the names of --lora", [*lora], "given once each")
    return lora


def engine_options(arguments: argparse.Namespace) -> EngineOptions:
    settings = given(arguments, (each.name for each in fields(EngineOptions)))
    lora = adapter_folders(settings.pop("lora", []))
    if (adapter := getattr(arguments, "adapter", None)) is not None:
        require(adapter in lora, "--adapter", adapter, "a name given to --lora")
    return EngineOptions(**settings, lora=lora)


def load_engine(arguments: argparse.Namespace) -> Engine:
    options = engine_options(arguments)  # Refuse bad flags before a slow first export.
    return Engine(Bundle(bundle_path(arguments)), options)


def sampling(arguments: argparse.Namespace) -> Sampling:
    settings = given(arguments, (each.name for each in fields(Sampling)))
    biases = settings.get("logit_bias", [])
    settings["logit_bias"] = dict(biases)
    is_once_each = len(dict(biases)) == len(set(biases))
    require(is_once_each, "--logit-bias", biases, "given once for each token")
    if (schema := settings.get("json_schema")) is not None:
        if schema.lstrip().startswith("{"):
            settings["json_schema"] = parse_object(schema, "--json-schema")
        else:
            settings["json_schema"] = read_object(Path(schema))
    return Sampling(**settings)
