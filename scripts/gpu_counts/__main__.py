"""Prints the tables of docs/gpu-counts.md. Each model takes about half a minute on one core."""

import argparse
import tempfile
from pathlib import Path

from scripts.gpu_counts.measure import ENOUGH_WORKGROUPS, Counts
from scripts.gpu_counts.subjects import all_subjects

_COLUMNS = (
    *("Model", "Weights", "Target", "Fewest workgroups, 1 row", "5 to 256 rows"),
    *("Launches a layer", "Decode's sectors", "Its transactions"),
    *("Prefill's conflicts", "Its registers", "Workgroups on an SM"),
)


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _print_header(*names: str) -> None:
    _print_row(*names)
    print("|---" * len(names) + "|")


def _print_counts(counts: Counts) -> None:
    subject = counts.subject
    one_row = counts.few_rows[1]
    with_many = min(
        each.working for step in counts.many_rows.values() for each in counts.by_role(step).values()
    )
    reads = counts.reads(1)
    _print_row(
        subject.name,
        subject.weights,
        subject.target.removeprefix("cuda:"),
        min(each.working for each in counts.by_role(one_row).values()),
        f"{with_many} or more" if with_many == ENOUGH_WORKGROUPS else with_many,
        "" if subject.has_experts else len(counts.layer(one_row)),
        f"{reads.layer:.3f}",
        f"{max(reads.transactions.values()):.3f}",
        sum(len(each.conflicts) for each in counts.prefill.values()),
        max(each.registers for each in counts.resources.values()),
        min(map(counts.on_an_sm, counts.prefill)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_counts", description=__doc__)
    parser.add_argument("words", nargs="*", help="only models that have them all, such as 1b q4")
    words = parser.parse_args().words
    subjects = [each for each in all_subjects() if all(word in str(each) for word in words)]
    if not subjects:
        parser.error(f"no model matches. They are {', '.join(map(str, all_subjects()))}")
    sampled = None
    _print_header(*_COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        for subject in subjects:
            vmfb = Path(folder) / f"{subject}.vmfb"
            subject.compile(vmfb)
            counts = Counts(subject, vmfb)
            _print_counts(counts)
            if not sampled and not subject.has_experts:
                sampled = counts
        if sampled:
            print()
            _print_header("Sampling one row", "Passes over the logits", "Workgroups", "Launches")
            for name, step in sampled.sampling.items():
                workgroups = sampled.sampling_workgroups(step)
                _print_row(name, f"{sampled.passes(step):.2f}", workgroups, len(step))


main()
