"""`sharkrun inspect` describes a bundle, and checks its files."""

import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sharkrun.bundle.files import SUFFIXES, TEMPLATE, TOKENIZER, Bundle, sibling
from sharkrun.bundle.manifest import Manifest
from sharkrun.cli import flags
from sharkrun.cli.terminal import write
from sharkrun.errors import SharkrunError
from sharkrun.runtime.kv_cache.sizing import page_bytes, side_bytes
from sharkrun.text.tokenizer import Tokenizer

_EXAMPLES = """\
sharkrun inspect model.vmfb --verify
sharkrun inspect --model HuggingFaceTB/SmolLM2-135M-Instruct --json
"""


def run(arguments: Sequence[str]) -> int:
    parser = flags.Parser("sharkrun inspect", flags.MODEL_USAGE, "Describes a bundle.", _EXAMPLES)
    add = parser.add_argument_group("input and output").add_argument
    add("bundle", nargs="?", type=Path, metavar="FILE", help="the same as --vmfb")
    add("--verify", action="store_true", help="check every file's hash")
    add("--json", action="store_true", help="print the manifest")
    parser.add_bundle_flags()
    parsed = parser.parse_args(arguments)
    if parsed.bundle and (parsed.model or parsed.vmfb not in (None, parsed.bundle)):
        parser.error("name one bundle: as FILE, with --vmfb or with --model")
    parsed.vmfb = parsed.vmfb or parsed.bundle
    bundle = Bundle(flags.bundle_path(parsed))
    bundle.check_files()
    if parsed.verify:
        bundle.verify()
    write(bundle.manifest.dumps() if parsed.json else _describe(bundle, parsed.verify))
    return 0


def _sampling(defaults: dict[str, Any]) -> str:
    settings = [f"{name} {reprlib.repr(value)}" for name, value in defaults.items()]
    return ", ".join(settings if "temperature" in defaults else ["greedy", *settings])


def _num_cached_layers(manifest: Manifest) -> int:
    return sum(buffer.num_layers for buffer in manifest.cache if not buffer.device)


def _side_pool(manifest: Manifest) -> dict[str, str]:
    size = f"{side_bytes(manifest) / 1024:g} KiB"
    if manifest.window:
        return {"window": f"the last {manifest.window} tokens, in pages of their own ({size})"}
    return {"state": f"{size} for each sequence or snapshot"} if manifest.has_state else {}


def _cache(manifest: Manifest) -> str:
    size = page_bytes(manifest) / 1024
    return f"{manifest.kv}, pages of {manifest.page_size} tokens ({size:g} KiB)"


def _usage(bundle: Bundle) -> dict[str, str]:
    pooling = bundle.manifest.pooling
    if not pooling:
        return {**_reply_format(bundle), "sampling": _sampling(bundle.manifest.sampling)}
    if pooling.task == "embed":
        output = f"{pooling.dimensions} dimensions{', normalised' * pooling.is_normalised}"
    else:
        output = "scores from 0 to 1" if pooling.has_sigmoid else "scores are logits"
    prompts = [f"{name} {text!r}" for name, text in pooling.prompts.items() if text]
    return {"task": f"{pooling.task}: {output}", "prompts": ", ".join(prompts) or "none"}


def _reply_format(bundle: Bundle) -> dict[str, str]:
    manifest = bundle.manifest
    if TEMPLATE not in manifest.files:
        return {}
    try:
        tokenizer = Tokenizer(
            bundle.read_text(TOKENIZER),
            bundle.read_text(TEMPLATE),
            manifest.special_tokens,
            manifest.vocab_size,
            response_template=manifest.response_template,
        )
        return tokenizer.findings.describe()
    except SharkrunError as error:
        return {"tool calls": f"unknown: {error}"}


def _describe(bundle: Bundle, verified: bool) -> str:
    manifest = bundle.manifest
    runnable = "yes"
    try:
        bundle.check_version()
        bundle.check_cpu()
    except SharkrunError as error:
        runnable = f"no: {error}"
    rows = {
        "model": f"{manifest.source} ({manifest.config.get('model_type')})",
        "layers": len(manifest.cache_specs) or _num_cached_layers(manifest),
        "vocabulary": manifest.vocab_size,
        "context": manifest.max_context,
        "weights": manifest.weights,
        "cache": "none" if manifest.is_encoder else _cache(manifest),
        **_side_pool(manifest),
        "images": "yes" if manifest.vision else "no",
        "chat template": "yes" if TEMPLATE in manifest.files else "no",
        **_usage(bundle),
        "target": manifest.target,
        "IREE": manifest.iree_version,
        "compatible": runnable,
        "entry points": ", ".join(manifest.entry_points),
        "bundle id": manifest.bundle_id,
        "hashes": "all verified" if verified else "use --verify to check the weights",
    }
    lines = [f"{name:<15}{value}" for name, value in rows.items()]
    lines += [
        f"{f'device {number}':<15}{share.weight_bytes / 2**20:.1f} MiB of weights, and "
        f"{page_bytes(manifest, [number]) / 1024:g} KiB of each page"
        for number, share in enumerate(manifest.shares)
    ]
    lines += [f"{'note':<15}{note}" for note in manifest.notes]
    lines += [
        f"{manifest.files[suffix].size:>13,}  {sibling(bundle.path, suffix)}"
        for suffix in SUFFIXES
        if suffix in manifest.files
    ]
    return "\n".join(lines) + "\n"
