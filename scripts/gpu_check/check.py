"""Runs the kit's checks on a GPU machine. It goes on after a failure, then exits with status 1."""

import argparse
import gc
import gzip
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from scripts.gpu_check import shapes
from scripts.gpu_check.loaded import Loaded
from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.export.assemble import ModelSource, assemble
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.compiler.targets import Target
from sharkrun.export.options import DEFAULTS
from sharkrun.runtime.devices import gpus
from sharkrun.runtime.devices.device import Device
from sharkrun.runtime.known_answer import TOLERANCE
from tests.export.kernels import checks

_FAMILY_TOLERANCE = 1e-4  # Of a log-probability, at f32.


class Check:
    def __init__(self, kit: Path, target: Target, card: gpus.Card) -> None:
        self.kit = kit
        self.target = target
        self.card = card
        self.results: dict[str, Any] = {"card": str(card), "passed": 0, "failed": [], "shapes": {}}

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
            self.results["passed"] += 1
        except Exception as error:
            self.results["failed"].append(name)
            print(f"FAILED {name}: {error!r:.600}")

    def kernels(self) -> None:
        call = checks.on_device(Device(self.card.uri), self._vmfb("kernels"))
        kernels = checks.Kernels(self.target, call)
        for check, name in checks.checks(self.target):
            with self.attempt(f"{name} {check.__name__.replace('_', ' ')}"):
                check(kernels, name)

    def engine(self, folder: Path) -> None:
        """Checks that a tiny bundle loads, and gives the same answers alone and under load."""
        shape = shapes.TINY
        vmfb = folder / "tiny.vmfb"
        torch.manual_seed(0)
        source = ModelSource(
            name=shape.name,
            bundle_id=shape.name,
            config=shape.config,
            options=DEFAULTS,
            weights=shape.weights,
            texts={},
            stop_tokens=[],
            special_tokens={},
            sampling={},
            notes=[],
            find_weight=lambda key, size, weight: lambda: [shapes.random_tensor(weight, "cpu")],
        )
        assemble(vmfb, source, self.target, lambda _: self._vmfb(shape.name), lambda *_: None)
        prompts = [[n % shape.vocab for n in range(length)] for length in (135, 40, 17, 1)]
        sampling = Sampling(max_tokens=12, n=2, temperature=0.8, top_p=0.9, seed=1, logprobs=2)
        with Engine.load(vmfb, device=self.card.uri, prefix_cache=False) as engine:
            alone = [engine.generate([prompt], sampling)[0].choices for prompt in prompts]
        with Engine.load(
            vmfb, device=self.card.uri, pages=12, token_budget=40, preempt="swap"
        ) as engine:
            loaded = [result.choices for result in engine.generate(prompts * 2, sampling)]
            assert loaded == alone * 2, "answers change under load"
            assert engine.stats()["host_hit_pages"], "no page came back from the host"

    def family(self, vmfb: Path) -> None:
        """Checks a tiny model against transformers' log-probabilities, alone and in a batch."""
        expected = json.loads(vmfb.with_suffix(".expected.json").read_text())
        sampling = Sampling(
            max_tokens=len(expected[0]["tokens"]), temperature=0, ignore_eos=True, logprobs=0
        )
        with Engine.load(vmfb, device=self.card.uri, token_budget=37) as engine:
            results = engine.generate([each["prompt"] for each in expected], sampling)
            for each, result in zip(expected, results, strict=True):
                (choice,) = result.choices
                assert list(choice.token_ids) == each["tokens"], "the tokens differ"
                torch.testing.assert_close(
                    list(choice.logprobs or ()), each["logprobs"], atol=_FAMILY_TOLERANCE, rtol=0
                )
                assert engine.generate([each["prompt"]], sampling)[0].choices == [choice]

    def model(self, shape: shapes.Shape) -> None:
        loaded = Loaded(shape, self.target, Device(self.card.uri), self._vmfb(shape.name))
        bandwidth, rate = loaded.limits()
        error = loaded.error()
        print(
            f"\n{shape.name}: logits off by {error:.2%} of their spread. Measured limits: "
            f"{bandwidth / 1e9:,.1f} GB/s, {rate / 1e12:.3g} TFLOP/s\n\n"
            "| Work | ms | Of bandwidth | Of matrix rate | torch, ms |\n|---|---|---|---|---|"
        )
        result: dict[str, Any] = {
            "error": error,
            "bandwidth": bandwidth,
            "rate": rate,
            "timings": [],
        }
        self.results["shapes"][shape.name] = result
        for each in loaded.timings():
            result["timings"].append(asdict(each))
            cells = [
                each.work,
                f"{each.seconds * 1e3:.3f}",
                f"{each.bytes / each.seconds / bandwidth:.0%}",
                f"{each.operations / each.seconds / rate:.0%}",
                f"{each.torch_seconds * 1e3:.2f}" if each.torch_seconds else "",
            ]
            print(f"| {' | '.join(cells)} |")
        assert error < TOLERANCE, f"the logits are off by {error:.0%} of their spread"
        loaded.check_chunking()

    def _vmfb(self, name: str) -> bytes:
        return gzip.decompress((self.kit / f"{name}.vmfb.gz").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("--device", help="a card's number")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    given = parser.parse_args()
    start = time.monotonic()
    described = json.loads((given.kit / "kit.json").read_text())
    try:
        card = gpus.choose(described["target"], given.device)
    except SharkrunError as error:
        sys.exit(f"This kit is for {described['target']}, but {error}")
    check = Check(given.kit, parse_target(described["target"]), card)
    print(f"Checking {described['target']} on {card}")
    with check.attempt("loading the kernels"):
        check.kernels()
    with check.attempt("the engine"), tempfile.TemporaryDirectory() as folder:
        check.engine(Path(folder))
    for vmfb in sorted(given.kit.glob("families/*.vmfb")):
        with check.attempt(f"the family {vmfb.stem}"):
            check.family(vmfb)
    for shape in (shapes.TINY, *shapes.REAL):
        if shape.name in described["timed"]:
            with check.attempt(shape.name):
                check.model(shape)
            gc.collect()
            torch.cuda.empty_cache()
    passed = check.results["passed"]
    failed = check.results["failed"]
    print(f"\n{passed} checks passed and {len(failed)} failed, in {time.monotonic() - start:.0f} s")
    if given.json:
        given.json.write_text(json.dumps(check.results, indent=1))
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
