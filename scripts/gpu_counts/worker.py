"""Runs steps of a compiled subject, whose weights and pages are zeros. It does not import torch.

Its arguments are the VMFB, and the most tokens that take the `decode` entry point. Its input is a
JSON list of jobs: a method of `Worker`, and its arguments.
"""

import json
import sys
from pathlib import Path

import iree.runtime as iree
import numpy as np

from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.program.batch import TableSpec
from sharkrun.runtime.program.model import Model
from sharkrun.runtime.program.module import Module
from sharkrun.runtime.selection import Selection
from sharkrun.scheduling import LlmTask, LlmTaskInput

_MAX_TOKENS = 256 * 2064  # In the cache.


class Worker:
    def __init__(self, vmfb: Path, decode_tokens: int) -> None:
        self.decode_tokens = decode_tokens
        self.sizes = sizes = json.loads(vmfb.with_suffix(".json").read_text())
        weights = iree.ParameterIndex()
        zeros = np.zeros(max(sizes["weights"].values()), np.uint8)
        for name, size in sizes["weights"].items():
            weights.add_buffer(name, zeros[:size])
        self.device = Device("cuda://0")
        self.module = Module(self.device, vmfb.read_bytes(), weights)
        spec = TableSpec(sizes["vocab"])
        self.model = Model(self.module, spec, sizes["page_size"], decode_tokens)
        num_pages = _MAX_TOKENS // sizes["page_size"]
        cache = [self.device.allocate((num_pages, size), "f16") for size in sizes["pages"]]
        self.history = self.device.allocate((num_pages, sizes["page_size"]), "i32")
        self.model.attach([*cache, self.history])

    def step(self, num_sequences: int, depth: int, num_tokens: int) -> None:
        """Runs a whole step. Each sequence has pages of its own, and wants one greedy token."""
        task = self._task(num_sequences, depth, num_tokens)
        self.model.launch(task, [Selection()] * num_sequences)()

    def select(self, top_k: int, top_p: float) -> None:
        """Samples one token from random logits."""
        selection = Selection(temperature=1, top_k=top_k, top_p=top_p)
        _, packed = self.model.pack(self._task(1, 0, 1), [selection])
        tables = [self.device.upload(each) for each in packed.arrays()[1:]]
        logits = np.random.default_rng(0).normal(0, 3, (1, self.sizes["vocab"])).astype(np.float32)
        self.module.call("select", [self.device.upload(logits, "f32"), self.history, *tables], 0)

    def experts(self, num_tokens: int, num_rows: int, groups: list[list[int]]) -> None:
        rows = self.device.allocate((num_rows, self.sizes["hidden"]), "f32")
        name = "decode" if num_tokens <= self.decode_tokens else "prefill"
        self.module.call(name, [rows, self.device.upload(np.array(groups, np.int32))], 0)

    def _task(self, num_sequences: int, depth: int, num_tokens: int) -> LlmTask:
        count = -(-(depth + num_tokens) // self.sizes["page_size"])
        tables = (range(n * count, (n + 1) * count) for n in range(num_sequences))
        return LlmTask(tuple(LlmTaskInput(0, (0,) * num_tokens, depth, each, 1) for each in tables))


def main() -> None:
    worker = Worker(Path(sys.argv[1]), int(sys.argv[2]))
    for method, *arguments in json.load(sys.stdin):
        getattr(worker, method)(*arguments)


if __name__ == "__main__":
    main()
