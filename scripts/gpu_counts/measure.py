"""Profiles one subject's steps, and turns the profiles into the figures that are bounded."""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scripts.cuda_emulator import counts, profiles, ptxas
from scripts.cuda_emulator.build import ROOT
from scripts.cuda_emulator.profiles import SECTOR_BYTES, Profile
from scripts.gpu_check import pieces
from scripts.gpu_counts.subjects import EXPERTS_A_TOKEN, NUM_EXPERTS, TARGETS, Subject
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.ops.experts import Group

DEPTH = 2048
FEW_ROWS = (1, 8, 9, 16)  # These all take the `decode` entry point, whatever the target prefers.
# Each side of every size that a tile of rows may have.
MANY_ROWS = (5, 16, 17, 32, 33, 64, 65, 128, 129, 256)
PREFILL_TOKENS = 2048
ENOUGH_WORKGROUPS = 128
_ALL = 1 << 40
_LAYER = ("qkv", "attention", "out", "gate_up", "down")

Job = Sequence[Any]  # See `worker`.
Step = list[Profile]


@dataclass(frozen=True)
class Reads:
    """What a decode step loads, as multiples of the weights, keys and values that it needs."""

    layer: float  # The distinct sectors of each of a layer's launches, the small ones too.
    head: float | None
    transactions: dict[str, float]  # Each role's, on its weights or pages alone.


class Counts:
    """Each property runs the emulator once, when it is first asked for."""

    def __init__(self, subject: Subject, vmfb: Path) -> None:
        self.subject = subject
        self._vmfb = vmfb

    def by_role(self, step: Step) -> dict[str, Profile]:
        """Names the first layer's launches that have matrix instructions, by their order."""
        multiplying = [each for each in step if each.products]
        if self.subject.has_experts:
            return dict(zip(_LAYER[-2:], multiplying, strict=True))
        assert len(multiplying) == len(_LAYER) * self.subject.shape.layers + 1, multiplying
        return dict(zip(_LAYER, multiplying, strict=False)) | {"head": multiplying[-1]}

    @cached_property
    def few_rows(self) -> dict[int, Step]:
        """Decode steps by their number of sequences, with all their working workgroups counted."""
        steps = self._run([self._job(rows, DEPTH, 1) for rows in FEW_ROWS], 1, _ALL, as_decode=True)
        return dict(zip(FEW_ROWS, steps, strict=True))

    @cached_property
    def many_rows(self) -> dict[tuple[int, int], Step]:
        """Steps by their sequences and each one's tokens. Counting stops at enough workgroups."""
        sizes = [(rows, 1) for rows in MANY_ROWS]
        sizes += [] if self.subject.has_experts else [(1, rows) for rows in MANY_ROWS]
        jobs = [self._job(sequences, DEPTH, tokens) for sequences, tokens in sizes]
        return dict(zip(sizes, self._run(jobs, 1, ENOUGH_WORKGROUPS - 1), strict=True))

    @cached_property
    def prefill(self) -> dict[str, Profile]:
        """A long prompt's launches, less the head, which has one row."""
        (step,) = self._run([self._job(1, 0, PREFILL_TOKENS)], 4, 0)
        return {role: each for role, each in self.by_role(step).items() if role != "head"}

    @cached_property
    def resources(self) -> dict[str, ptxas.Resources]:
        """Those of the prefill kernels, by role."""
        by_name = profiles.resources(self.prefill.values())
        return {role: by_name[each.kernel] for role, each in self.prefill.items()}

    def on_an_sm(self, role: str) -> int:
        launch = self.prefill[role]
        registers = self.resources[role].registers
        return ptxas.workgroups_on_an_sm(registers, launch.threads, launch.shared_bytes)

    def layer(self, step: Step) -> Step:
        """The launches from the first layer's first matmul up to the second layer's."""
        if self.subject.has_experts:
            return step
        multiplying = [index for index, each in enumerate(step) if each.products]
        return step[multiplying[0] : multiplying[len(_LAYER)]]

    def reads(self, num_rows: int) -> Reads:
        """Runs every workgroup of a decode step."""
        (step,) = self._run([self._job(num_rows, DEPTH, 1)], _ALL, 0, as_decode=True)
        by_role = self.by_role(step)
        needed = {role: self._needed_bytes(role, num_rows) for role in by_role}
        transactions = {}
        for role, launch in by_role.items():
            # No argument but the weights or the pages comes near this size.
            large = [n for n in launch.loads if SECTOR_BYTES * n.sectors > needed[role] / 4]
            transactions[role] = SECTOR_BYTES * sum(n.transactions for n in large) / needed[role]
        head = None
        if "head" in needed:
            head = _distinct_bytes([by_role["head"]]) / needed.pop("head")
        return Reads(_distinct_bytes(self.layer(step)) / sum(needed.values()), head, transactions)

    @cached_property
    def sampling(self) -> dict[str, Step]:
        """The launches that sample one row, by its filter."""
        filters = {"top-k": (50, 1.0), "top-p": (0, 0.9), "both": (50, 0.9)}
        steps = self._run([("select", *each) for each in filters.values()], _ALL, 0)
        return dict(zip(filters, steps, strict=True))

    def passes(self, step: Step) -> float:
        """All that the sampler loads, as a multiple of the logits."""
        loaded = sum(traffic.bytes for launch in step for traffic in launch.loads)
        return loaded / (4 * self.subject.shape.vocab)

    def sampling_workgroups(self, step: Step) -> int:
        """The fewest working workgroups in any launch that reads as much as half the logits."""
        half = 2 * self.subject.shape.vocab
        return min(each.working for each in step if sum(n.bytes for n in each.loads) >= half)

    def _needed_bytes(self, role: str, num_rows: int) -> int:
        shape = self.subject.shape
        if role == "attention":  # Keys and values, in f16.
            return num_rows * (DEPTH + 1) * shape.kv_heads * shape.head_dim * 2 * 2
        projection = pieces.projections(self.subject.model(), role)[0]
        stored = sum(shard.nbytes for shard in projection.shards(projection.segments[0]))
        if self.subject.has_experts:
            return stored // NUM_EXPERTS * len(np.unique(_choices(num_rows)))
        return stored

    def _job(self, num_sequences: int, depth: int, num_tokens: int) -> Job:
        if not self.subject.has_experts:
            return "step", num_sequences, depth, num_tokens
        choices = _choices(num_sequences * num_tokens)
        _, groups = Group(NUM_EXPERTS).eager(torch.from_numpy(choices))
        return "experts", len(choices), choices.size, groups.tolist()

    def _run(
        self, jobs: Sequence[Job], num_whole: int, num_probes: int, as_decode: bool = False
    ) -> list[Step]:
        decode_tokens = _ALL if as_decode else parse_target(self.subject.target).decode_tokens
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "log"
            command: list[str | Path] = [
                *(ROOT / "scripts/emulate-cuda", "--memory=80000", "--profile", f"--log={log}"),
                f"--capability={TARGETS[self.subject.target]}",
                *(f"--sample={num_whole}", f"--probe={num_probes}"),
                *(
                    sys.executable,
                    "-m",
                    "scripts.gpu_counts.worker",
                    self._vmfb,
                    str(decode_tokens),
                ),
            ]
            subprocess.run(command, input=json.dumps(jobs), text=True, cwd=ROOT, check=True)
            launches = iter(profiles.profiles(log))
            return [list(itertools.islice(launches, size)) for size in _submission_sizes(log)]


def _distinct_bytes(launches: Step) -> int:
    return SECTOR_BYTES * sum(each.sectors for launch in launches for each in launch.loads)


def _choices(num_tokens: int) -> np.ndarray:
    """Each token's experts, drawn evenly."""
    scores = np.random.default_rng(0).random((num_tokens, NUM_EXPERTS))
    return scores.argsort()[:, :EXPERTS_A_TOKEN].copy()


def _submission_sizes(log: Path) -> list[int]:
    """The number of launches in each submission that has any."""
    kinds = (each["event"] for each in counts.events(log) if each["event"] in ("launch", "submit"))
    return [len(list(run)) for kind, run in itertools.groupby(kinds) if kind == "launch"]
