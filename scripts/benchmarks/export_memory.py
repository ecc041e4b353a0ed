"""Measures export's peak resident memory, on a large checkpoint of random weights.

The checkpoint is a Qwen3-MoE with 512 experts in each layer, in bf16. It and the bundle are written
to a temporary folder, which needs room for both.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.benchmarks.report import print_header, print_row
from sharkrun.export.options import ExportOptions

GB = 1e9
VOCABULARY = 151_936
HIDDEN = 2048
EXPERT_SIZE = 512
NUM_EXPERTS = 512
HEAD = 128
SAMPLE_SECONDS = 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, default=3, help="of 3.3 GB each")
    parser.add_argument("--weights", default="native")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rebuild", metavar="TARGET", help="also rebuild the bundle for this")


def run(arguments: argparse.Namespace) -> None:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
    ):
        folder = Path(scratch)
        total, largest = fresh.submit(write_checkpoint, folder, arguments.layers).result()
        print(f"The checkpoint has {total / GB:.2f} GB, its largest tensor {largest / GB:.2f} GB.")
        vmfb = folder / "model.vmfb"
        jobs = {"Export": ExportOptions(scratch, arguments.target, arguments.weights)}
        if arguments.rebuild:
            jobs["Rebuild"] = ExportOptions(str(vmfb), arguments.rebuild)
        print_header("Job", "Stage", "Peak GB")
        for job, options in jobs.items():
            for stage, peak in fresh.submit(peaks_of_export, options, vmfb).result().items():
                print_row(job, stage, f"{peak / GB:.2f}")


def peaks_of_export(options: ExportOptions, vmfb: Path) -> dict[str, int]:
    """Exports, and gives each stage's peak in bytes, with the compiler's process added in.

    Those are sampled. The peak of "All" is at least the kernel's exact figure for this process.
    """
    from sharkrun.export.pipeline import export

    peaks = {"Starting": 0}
    process = psutil.Process()
    finished = threading.Event()

    def sample() -> None:
        while not finished.wait(SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess):
                stage = [*peaks][-1]
                family = [process, *process.children(recursive=True)]
                peaks[stage] = max(peaks[stage], sum(each.memory_info().rss for each in family))

    def report(stage: str, done: float) -> None:
        peaks.setdefault(stage, 0)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        export(options, vmfb, report)
    finally:
        finished.set()
        sampler.join()
    exact = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return {stage: peak for stage, peak in peaks.items() if peak} | {
        "All": max(exact, *peaks.values())
    }


def write_checkpoint(folder: Path, num_layers: int) -> tuple[int, int]:
    """Returns the bytes of all the tensors, and of the largest. Each expert has its own tensors."""
    import torch
    from safetensors.torch import save_file

    config = {
        "model_type": "qwen3_moe",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": EXPERT_SIZE,
        "moe_intermediate_size": EXPERT_SIZE,
        "num_experts": NUM_EXPERTS,
        "num_experts_per_tok": 10,
        "num_hidden_layers": num_layers,
        "num_attention_heads": HIDDEN // HEAD,
        "num_key_value_heads": HIDDEN // HEAD,
        "head_dim": HEAD,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    # Drawing every weight would take minutes, so each matrix repeats these from its own start.
    pool = (torch.randn(1_000_003) / HIDDEN**0.5).bfloat16()
    weight_map: dict[str, str] = {}
    sizes = []

    def random(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=pool.dtype)
        count = shape[0] * shape[1]
        rolled = pool.roll(int(torch.randint(len(pool), ())))
        return rolled.repeat(count // len(pool) + 1)[:count].view(shape)

    for number, shapes in enumerate(files(num_layers)):
        tensors = {f"{name}.weight": random(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{number}.safetensors")
        sizes += [tensor.nbytes for tensor in tensors.values()]
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return sum(sizes), max(sizes)


def files(num_layers: int) -> list[dict[str, tuple[int, ...]]]:
    """Gives the shapes of each file's tensors, by their modules' names."""
    made: list[dict[str, tuple[int, ...]]] = [
        {"model.embed_tokens": (VOCABULARY, HIDDEN)},
        {"lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)},
    ]
    for layer in (f"model.layers.{n}" for n in range(num_layers)):
        shapes: dict[str, tuple[int, ...]] = {f"{layer}.mlp.gate": (NUM_EXPERTS, HIDDEN)}
        shapes |= {f"{layer}.self_attn.{each}_proj": (HIDDEN, HIDDEN) for each in "qkvo"}
        shapes |= {f"{layer}.self_attn.{each}_norm": (HEAD,) for each in "qk"}
        shapes |= {f"{layer}.{each}_layernorm": (HIDDEN,) for each in ("input", "post_attention")}
        made.append(shapes)
        for module in ("gate_proj", "up_proj", "down_proj"):
            shape = (HIDDEN, EXPERT_SIZE) if module == "down_proj" else (EXPERT_SIZE, HIDDEN)
            made.append({f"{layer}.mlp.experts.{n}.{module}": shape for n in range(NUM_EXPERTS)})
    return made
