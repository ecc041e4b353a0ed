"""Runs one engine for the `embeddings` benchmark, in a process of its own.

It prints a blank line once it is ready. Then for each line of JSON that it reads, with texts and a
batch size, it prints the seconds that they took and their vectors. Imports are local, so that a
process loads one engine alone.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Embed = Callable[[list[str], int], Any]  # Takes texts and a batch size, and gives their vectors.


def turn_off_telemetry() -> None:
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It cannot be imported.


def sharkrun(path: Path, weights: str, threads: int) -> Embed:
    from sharkrun import Engine

    engine = Engine.load(path, threads=threads)
    return lambda texts, _: engine.embed(texts)


def sentence_transformers(path: Path, weights: str, threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model: Any = SentenceTransformer(str(path), device="cpu")
    if weights == "q8":
        quantise: Any = torch.ao.quantization.quantize_dynamic
        model = quantise(model, {torch.nn.Linear})
    return lambda texts, batch_size: model.encode(texts, batch_size=batch_size)


def onnxruntime(path: Path, weights: str, threads: int) -> Embed:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options)
    return _in_sorted_batches(path, lambda inputs: session.run(None, inputs)[0])


def openvino(path: Path, weights: str, threads: int) -> Embed:
    import openvino as ov

    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads}
    if weights != "q8":  # Around 8-bit products it chooses for itself.
        settings["INFERENCE_PRECISION_HINT"] = weights
    request = ov.Core().compile_model(path, "CPU", settings).create_infer_request()
    return _in_sorted_batches(path, lambda inputs: request.infer(inputs, share_outputs=True)[0])


def _in_sorted_batches(path: Path, hidden_states: Callable[[dict[str, Any]], Any]) -> Embed:
    """Sorts texts by their tokens, pads each batch to its longest, and pools as the models do."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path.with_name("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str], batch_size: int) -> Any:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda index: -len(tokens[index]))
        vectors = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            lengths = np.array([len(tokens[index]) for index in batch])
            mask = np.arange(lengths[0]) < lengths[:, None]
            ids = np.ones(mask.shape, np.int64)
            ids[mask] = np.concatenate([tokens[index] for index in batch])
            states = hidden_states({"input_ids": ids, "attention_mask": mask.astype(np.int64)})
            for index, own, length in zip(batch, states, lengths, strict=True):
                total = own[:length].sum(0)
                vectors[index] = total / np.linalg.norm(total)
        return np.array([vectors[index] for index in range(len(texts))])

    return embed


ENGINES = {each.__name__: each for each in (sharkrun, sentence_transformers, onnxruntime, openvino)}

if __name__ == "__main__":
    engine, path, weights, threads = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Some engines print as they load.
    turn_off_telemetry()
    embed = ENGINES[engine](Path(path), weights, int(threads))
    embed(["Warm up."], 1)
    print(file=answers, flush=True)
    for line in sys.stdin:
        job = json.loads(line)
        start = time.perf_counter()
        vectors = [embed(texts, job["batch_size"]) for texts in job["calls"]]
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, np.concatenate(vectors).tolist()]), file=answers, flush=True)
