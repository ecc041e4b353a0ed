"""Where a split model's work and tensors are, by the compiled stream IR.

CPU devices share memory, so running on them would not show a missing transfer.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from sharkrun.export.compiler import program
from sharkrun.export.compiler.compile import compile_module
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.trace import trace
from sharkrun.export.config import Config
from sharkrun.export.models import build_model
from sharkrun.export.nn.settings import ExportSettings
from tests.support import TINY

LAYERS = TINY["num_hidden_layers"]
VALUE = r"%[\w.]+"


@dataclass
class Submission:
    device: int
    depth: int  # The longest chain of submissions that it waits for.
    body: str
    homes: dict  # For each operand, the devices that it was allocated for.
    caches: set


def device_of(key):
    """Gives the device that holds the weight of this stored name."""
    return int(key.split(".")[1]) if key.startswith("peers.") else 0


def devices(text):
    return {int(number) for number in re.findall(r"@__device_(\d+)", text)}


def submissions(function):
    homes = {}
    caches = set()
    depths = {}
    found = []
    for statement in re.split(r"\n    (?=[%a-z])", function):
        head, _, body = statement.partition("\n")
        left, _, right = head.partition(" = ")
        results = re.findall(VALUE, left)
        depth = max((depths.get(name, 0) for name in re.findall(VALUE, right)), default=0)
        if "global.load" in head:
            homes[results[0]] = {device_of(results[0].removeprefix("%__auto."))}
        elif re.search(r"tensor\.import|resource\.alloca", head):
            homes[results[0]] = devices(head)
            if re.search(r"tensor<\?x\d+xf16>", head):
                caches.add(results[0])
        elif "cmd.execute" in head:
            names = dict(pair[::-1] for pair in re.findall(f"({VALUE}) as ({VALUE})", head))
            own = {inner: homes[outer] for inner, outer in names.items()}
            held = {inner for inner, outer in names.items() if outer in caches}
            found.append(Submission(*devices(head), depth, body, own, held))
            depth += 1
        if results and "timepoint" in statement:
            depths[results[-1]] = depth
    return found


@pytest.mark.parametrize(
    ("name", "count"), [("cpu", 4), ("cuda", 2), pytest.param("hip", 2, marks=pytest.mark.slow)]
)
def test_each_device_works_on_its_own_tensors_at_the_same_time(name, count, tmp_path):
    target = replace(parse_target(name), num_devices=count)
    config = Config(TINY | {"model_type": "llama", "rope_theta": 1e4, "num_key_value_heads": 4})
    model = build_model(config, ExportSettings(target, "f32", "f16", 16, 400))
    source = trace(model, program.entry_points(model), target, "tiny")
    dump = [f"--dump-compilation-phases-to={tmp_path}"]
    assert b"prefill" in compile_module(source, target, dump)
    stream = re.sub(r" loc\(.*", "", next(tmp_path.glob("*.stream.mlir")).read_text())

    keys = dict(re.findall(f'({VALUE}) = util.buffer.constant .* = "(.*)"', stream))
    loaded = {}
    for head, body in re.findall(
        r"stream\.cmd\.parameter\.(?:load|gather) (.*)\n((?:.*::.*\n)+)", stream
    ):
        loaded |= {keys[each]: devices(head) for each in re.findall(f"::({VALUE})", body)}
    stored = [key for buffers, _ in model.stored_weights() for key in buffers]
    assert len(stored) == len(list(model.buffers()))
    assert loaded == {key: {device_of(key)} for key in stored}

    entries = re.findall(r"public @((?:prefill|decode)\w*)\$async(.*?)util.return", stream, re.S)
    assert len(entries) == 4
    for entry, function in entries:
        sent = Counter()
        starts = {device: [] for device in range(count)}
        for each in submissions(function):
            for operand in re.findall(f"(?:ro|wo|rw) ({VALUE})", each.body):
                assert each.device in each.homes[operand]
            for source, copy in re.findall(rf"cmd\.copy ({VALUE})\S* ({VALUE})", each.body):
                assert not each.caches & {source, copy}
                (receiver,) = each.homes[copy] - {each.device} or {each.device}
                sender = each.device if receiver != each.device else min(each.homes[source])
                sent[sender, receiver] += 1
            if re.search("@(qkv|gate_up)_", each.body):
                starts[each.device].append(each.depth)
        tables = 2 if "adapted" in entry else 1  # The rows, and LoRA's bands.
        peers = range(1, count)
        out = {(0, peer): 2 * LAYERS + tables for peer in peers}
        assert sent == out | {(peer, 0): 2 * LAYERS for peer in peers}
        assert list(starts.values()) == [[1 + 2 * half for half in range(2 * LAYERS)]] * count
