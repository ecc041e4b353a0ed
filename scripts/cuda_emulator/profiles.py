"""Reads the profile of each launch from the log of `emulate-cuda --profile`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scripts.cuda_emulator import counts, ptxas

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Traffic:
    """A launch's loads from one argument, or its stores to it."""

    argument: int  # -1 for memory that no argument points into.
    bytes: int  # Summed over each warp's accesses. Lanes that share a byte count it once.
    transactions: int  # The 32-byte sectors of each warp's access, summed.
    sectors: int  # Distinct ones, in the whole launch.


@dataclass(frozen=True)
class Instruction:
    """The counts of one memory or matrix instruction."""

    line: int
    opcode: str
    is_in_main_loop: bool  # A warp ran it between two matrix instructions.
    bytes: int
    transactions: int
    wavefronts: int  # Cycles of shared memory.
    ideal_wavefronts: int  # With no bank conflicts.


@dataclass(frozen=True)
class Profile:
    """One launch. Under `--sample`, its counts of accesses are those of the `whole` workgroups."""

    kernel: str
    threads: int  # In a workgroup.
    shared_bytes: int
    workgroups: int
    started: int  # Under `--sample`, the rest were skipped.
    working: int  # Of those started, the ones that did real work.
    whole: int  # Of the working ones, those that ran to their end.
    products: int  # Matrix products of 16 by 8 by 16.
    loads: list[Traffic] = field(repr=False)
    stores: list[Traffic] = field(repr=False)
    instructions: list[Instruction] = field(repr=False)
    ptx: str = field(repr=False)  # The whole module's.

    @property
    def main_loop(self) -> list[Instruction]:
        return [each for each in self.instructions if each.is_in_main_loop]

    @property
    def conflicts(self) -> list[Instruction]:
        """The main loop's instructions that have bank conflicts."""
        return [each for each in self.main_loop if each.wavefronts > each.ideal_wavefronts]


def profiles(path: str | Path) -> list[Profile]:
    """Returns the launches in the order in which they ran."""
    modules = {}
    found = []
    for event in counts.events(path):
        kind = event.pop("event")
        if kind == "module":
            modules[event["pid"], event["module"]] = event["ptx"]
        elif kind == "profile":
            del event["card"]
            event["ptx"] = modules[event.pop("pid"), event.pop("module")]
            for name in ("loads", "stores"):
                event[name] = [Traffic(**each) for each in event[name]]
            event["instructions"] = [Instruction(**each) for each in event["instructions"]]
            found.append(Profile(**event))
    return found


def resources(launches: Iterable[Profile]) -> dict[str, ptxas.Resources]:
    """Assembles the launches' kernels for an H100. Gives their resources, by name."""
    names_by_module: dict[str, set[str]] = {}
    for launch in launches:
        names_by_module.setdefault(launch.ptx, set()).add(launch.kernel)
    found: dict[str, ptxas.Resources] = {}
    for ptx, names in names_by_module.items():
        found |= ptxas.assemble(ptx, sorted(names))
    return found


def summary(path: str | Path) -> str:
    """Returns a table with a row for the last launch of each kernel."""
    launches = {each.kernel: each for each in profiles(path)}.values()
    assembled = resources(launches) if ptxas.find() else {}
    rows = [
        [
            *("kernel", "workgroups", "working", "whole", "loaded", "distinct", "full", "stored"),
            *("products", "wavefronts", "ideal", "conflicts", "registers", "spilled", "on an SM"),
        ]
    ]
    rows += [_row(each, assembled.get(each.kernel)) for each in launches]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def fullness(traffic: Sequence[Traffic]) -> float:
    """Returns the share of the transactions' bytes that were asked for."""
    moved = SECTOR_BYTES * sum(each.transactions for each in traffic)
    return sum(each.bytes for each in traffic) / moved if moved else 1.0


def _row(launch: Profile, used: ptxas.Resources | None) -> list[str]:
    cells = [
        launch.kernel,
        launch.workgroups,
        launch.working,
        launch.whole,
        sum(each.bytes for each in launch.loads),
        SECTOR_BYTES * sum(each.sectors for each in launch.loads),
        f"{fullness(launch.loads):.0%}",
        sum(each.bytes for each in launch.stores),
        launch.products,
        sum(each.wavefronts for each in launch.instructions),
        sum(each.ideal_wavefronts for each in launch.instructions),
        f"line {launch.conflicts[0].line}" if launch.conflicts else "none",
    ]
    if used:
        on_an_sm = ptxas.workgroups_on_an_sm(used.registers, launch.threads, launch.shared_bytes)
        cells += [used.registers, used.spilled_bytes, on_an_sm]
    else:
        cells += ["?"] * 3
    return [str(cell) for cell in cells]
