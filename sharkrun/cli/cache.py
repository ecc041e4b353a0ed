"""`sharkrun cache` lists and removes the bundles that `--model` exported."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from sharkrun.bundle_cache import store
from sharkrun.bundle_cache.store import CachedBundle
from sharkrun.cli import flags
from sharkrun.cli.terminal import complain, say, write
from sharkrun.errors import SharkrunError, require_known

_EXAMPLES = """\
sharkrun cache
sharkrun cache remove HuggingFaceTB/SmolLM2-135M-Instruct
sharkrun cache remove --all
"""


def run(arguments: Sequence[str]) -> int:
    usage = "[list] [--json]\n       sharkrun cache remove (NAME ... | --all)"
    about = "Lists and removes the bundles that --model made."
    parser = flags.Parser("sharkrun cache", usage, about, _EXAMPLES)
    add = parser.add_argument_group("cache").add_argument
    add("action", nargs="?", choices=("list", "remove"), default="list", help="default: list")
    add("names", nargs="*", metavar="NAME", help="a listed bundle, or a model for all its bundles")
    add("--all", action="store_true", help="remove every bundle that is not in use")
    add("--json", action="store_true", help="list one JSON object a line")
    parsed = parser.parse_intermixed_args(arguments)
    if parsed.action == "list":
        if parsed.names or parsed.all:
            parser.error("a name or --all goes with `remove`")
        if parsed.json:
            _write_json(store.stored())
        else:
            _write_table(store.stored())
        return 0
    if bool(parsed.names) == parsed.all:
        parser.error("`remove` takes either names or --all")
    return _remove(store.stored() if parsed.all else _named(parsed.names))


def _write_json(bundles: list[CachedBundle]) -> None:
    for each in bundles:
        when = datetime.fromtimestamp(each.last_used, UTC).isoformat(timespec="seconds")
        path = str(store.vmfb_of(each.name))
        write(json.dumps(vars(each) | {"last_used": when, "path": path}) + "\n")


def _write_table(bundles: list[CachedBundle]) -> None:
    if not bundles:
        say(f"No bundles in {store.folder()}")
        return
    rows = [("NAME", "MODEL", "OPTIONS", "SIZE", "LAST USED")]
    for each in bundles:
        options = ",".join(f"{key}={value}" for key, value in each.options.items())
        used = "in use" if each.in_use else _age(time.time() - each.last_used)
        rows.append((each.name, each.model or "(unfinished)", options, _size(each.size), used))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
    total = _size(sum(each.size for each in bundles))
    say(f"{total} in {store.folder()}")


def _named(names: list[str]) -> list[CachedBundle]:
    """Finds bundles by listed name, by that name without its hash, or by model.

    Raises if any name is unknown, so that nothing is removed.
    """
    known: dict[str, list[CachedBundle]] = {}
    for each in store.stored():
        for name in (each.name, each.name.rpartition("-")[0], each.model or each.name):
            known.setdefault(name, []).append(each)
    if not known:
        raise SharkrunError(f"there are no bundles to remove in {store.folder()}")
    require_known("bundle", names, known)
    return list({each.name: each for name in names for each in known[name]}.values())


def _remove(bundles: list[CachedBundle]) -> int:
    status = 0
    for each in bundles:
        if store.remove(each.name):
            say(f"Removed {each.name} ({_size(each.size)})")
        else:
            complain(f"{each.name} is being exported or run: remove it once that has ended")
            status = 1
    store.remove_stray_lock_files()
    return status


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _age(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if (count := int(seconds // length)) > 0:
            return f"1 {unit} ago" if count == 1 else f"{count} {unit}s ago"
    return "just now"
