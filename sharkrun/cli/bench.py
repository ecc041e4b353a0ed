"""`sharkrun bench`: times the standard jobs, and sets them against the device's limits."""

import json
import resource
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sharkrun.bench import profile, timing
from sharkrun.bench.jobs import JOBS, Job
from sharkrun.bundle.files import WEIGHTS, Bundle
from sharkrun.bundle.manifest import Work
from sharkrun.cli import flags
from sharkrun.cli.terminal import say, write
from sharkrun.engine import Engine
from sharkrun.errors import SharkrunError, require_integer
from sharkrun.runtime.kv_cache import sizing
from sharkrun.scheduling.cache_specs import STATE, WINDOW

_MIB = 1 << 20
_EXAMPLES = """\
sharkrun bench --vmfb model.vmfb
sharkrun bench --vmfb model.vmfb --threads 4 --profile --json
"""


def run(arguments: Sequence[str]) -> int:
    about = "Times a bundle, against the limits of its device."
    parser = flags.Parser("sharkrun bench", flags.MODEL_USAGE, about, _EXAMPLES)
    add = parser.add_argument_group("benchmark").add_argument
    add("--rounds", type=int, default=3, metavar="N", help="timings of each job (default: 3)")
    add("--profile", action="store_true", help="time each kernel too, on a CPU")
    add("--json", action="store_true", help="print the results as one JSON object")
    parser.add_engine_flags()
    parsed = parser.parse_args(arguments)
    require_integer("--rounds", parsed.rounds, 1, 1000)
    options = flags.engine_options(parsed)
    bundle = Bundle(flags.bundle_path(parsed))
    manifest = bundle.manifest
    if parsed.profile and manifest.shares:
        raise SharkrunError("--profile is for bundles of one device")
    if parsed.profile and not manifest.cpu_architecture:
        raise SharkrunError("--profile is for CPU bundles: the GPU check times a card's kernels")

    with Engine(bundle, options) as engine:
        engine.preprocessor.require_task("generate")
        jobs = [job for job in JOBS if _fits(job, engine, options.prefix_cache)]
        if not jobs:
            raise SharkrunError(f"the shortest job needs room for {JOBS[0].length} tokens")
        results = _measure(engine, jobs, parsed.rounds)
    if parsed.profile:
        for job, result in zip(jobs, results["jobs"], strict=True):
            result["kernels"] = _profile(bundle, job, options.threads)
    write((json.dumps(results) if parsed.json else "\n".join(_lines(results))) + "\n")
    return 0


def _fits(job: Job, engine: Engine, has_prefix_cache: bool) -> bool:
    if job.length > engine.capacity:
        say(f"Skipping {job.name}: there is room for only {engine.capacity} tokens")
    elif job.depth and not has_prefix_cache:
        say(f"Skipping {job.name}: it needs the prefix cache")
    else:
        return True
    return False


def _measure(engine: Engine, jobs: list[Job], rounds: int) -> dict[str, Any]:
    manifest = engine.manifest
    times = []
    for job in jobs:
        say(f"Timing {job.name}")
        timing.run(engine, job)  # To warm up.
        times.append([timing.run(engine, job).seconds for _ in range(rounds)])
    outside = statistics.median(
        timing.run(engine, jobs[0], timing.DRAWN).outside for _ in range(rounds)
    )
    rss_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit
    cache_bytes = _cache_bytes(engine)
    model = engine.local_model()
    one_device = timing.measure_limits(model.device, model.module)
    limits = timing.Limits(*(each * manifest.num_devices for each in one_device))
    return {
        "bytes_a_second": limits.bytes_a_second,
        "operations_a_second": 2 * limits.products_a_second,
        "outside_vmfb": outside,
        "peak_bytes": peak_bytes,
        "weight_bytes": manifest.files[WEIGHTS].size,
        "page_bytes": cache_bytes,
        "jobs": [
            {
                "name": job.name,
                "tokens_a_second": [job.num_tokens / each for each in seconds],
                "limit": job.num_tokens / timing.least_seconds(manifest, job, limits),
            }
            for job, seconds in zip(jobs, times, strict=True)
        ],
    }


def _cache_bytes(engine: Engine) -> int:
    """Returns the bytes of the device's pages and state slots that are in use or cached."""
    counts = Counter(engine.status().page_counts)
    num_pages = counts["held"] + counts["cached"]
    num_side = sum(counts[f"{kind}_held"] + counts[f"{kind}_cached"] for kind in (WINDOW, STATE))
    manifest = engine.manifest
    return num_pages * sizing.page_bytes(manifest) + num_side * sizing.side_bytes(manifest)


def _profile(bundle: Bundle, job: Job, threads: int | None) -> dict[str, Any]:
    """Returns the time of each role's kernels in one step, beside the work that they do."""
    work_by_role = timing.step_work(bundle.manifest, job)
    kernels = {}
    for role, dispatches in profile.dispatches(bundle, job, threads).items():
        work = work_by_role.get(role, Work(0, 0))
        kernels[role] = {
            "seconds": sum(each.seconds for each in dispatches),
            "workgroups": sorted({each.workgroups for each in dispatches}),
            "bytes": work.bytes,
            "operations": 2 * work.products,
        }
    return kernels


def _lines(results: dict[str, Any]) -> list[str]:
    bandwidth = results["bytes_a_second"]
    rate = results["operations_a_second"]
    lines = [
        f"Limits: {bandwidth / 1e9:.1f} GB/s read, {rate / 1e9:.0f} billion operations a second\n",
        f"{'Job':<24}{'Tokens/s':>9}{'Lowest':>9}{'Highest':>9}{'Limit':>9}{'Share':>7}",
    ]
    for job in results["jobs"]:
        rates = job["tokens_a_second"]
        limit = job["limit"]
        median = statistics.median(rates)
        cells = "".join(f"{each:>9.1f}" for each in (median, min(rates), max(rates), limit))
        lines.append(f"{job['name']:<24}{cells}{median / limit:>7.0%}")
    peak = results["peak_bytes"] // _MIB
    weights = results["weight_bytes"] // _MIB
    pages = results["page_bytes"] // _MIB
    lines += [
        f"\nOutside the VMFB: {results['outside_vmfb']:.1%} of a step, with temperature and top-p",
        f"Peak host memory: {peak} MiB. The weights are {weights} MiB, and the pages used {pages}",
    ]
    for job in results["jobs"]:
        if "kernels" not in job:
            continue
        titles = f"{'ms':>9}{'Workgroups':>12}{'MB':>9}{'GOP':>9}{'Of read':>9}{'Of rate':>9}"
        lines.append(f"\n{job['name']:<24}{titles}")
        for role, each in job["kernels"].items():
            seconds = each["seconds"]
            size = each["bytes"]
            count = each["operations"]
            shares = f"{size / seconds / bandwidth:>9.0%}{count / seconds / rate:>9.0%}"
            work = f"{size / 1e6:>9.1f}{count / 1e9:>9.3f}{shares}" if size else ""
            workgroups = ", ".join(map(str, each["workgroups"]))
            lines.append(f"  {role:<22}{seconds * 1e3:>9.2f}{workgroups:>12}{work}")
    return lines
