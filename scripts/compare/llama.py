"""llama.cpp's library, called as its own llama-bench and llama-batched-bench call it."""

import ctypes
import importlib
import os
import sys
import time
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scripts.compare.peers import LLAMA, LLAMA_BUILD, PEERS
from sharkrun.bench.jobs import Job


def _bindings() -> Any:
    """The package's low-level module, without the dependencies of the rest."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(LLAMA_BUILD / "bin")
    package = sys.modules["llama_cpp"] = types.ModuleType("llama_cpp")
    package.__path__ = [str(LLAMA / "llama_cpp")]
    return importlib.import_module("llama_cpp.llama_cpp")


class Llama:
    def __init__(self, gguf: Path, threads: int, flash: bool) -> None:
        api = self._api = _bindings()
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(gguf), api.llama_model_default_params())
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._threads, self._flash, self._name = threads, flash, gguf.stem.rpartition("-")[0]
        self._contexts: dict[object, Any] = {}
        self._batch = api.llama_batch_init(2048, 0, 1)

    def time(self, job: Job) -> float:
        """With no sampling: each step is given its tokens."""
        context, prompts = self._context(job.sequences, job.length), job.prompts(self.vocab_size)
        if job.depth:
            self._fill(context, prompts[0][: job.depth])
        start = time.perf_counter()
        self._decode(context, [prompt[job.depth :] for prompt in prompts], job.depth)
        for position in range(job.depth + job.prompt, job.length - 1):
            self._decode(context, [[position + row] for row in range(job.sequences)], position)
        return time.perf_counter() - start

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        context = self._context(1, len(tokens))
        self._decode(context, [tokens], 0, wants_all=True)
        return np.ctypeslib.as_array(
            self._api.llama_get_logits(context), (len(tokens), self.vocab_size)
        )

    def _context(self, sequences: int, length: int) -> Any:
        """An empty one."""
        api, key = self._api, (sequences, length)
        if key not in self._contexts:
            settings = api.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max = sequences * -(-length // 256) * 256, sequences
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.flash_attn_type = int(self._flash)
            self._contexts[key] = api.llama_init_from_model(self._model, settings)
        api.llama_memory_clear(api.llama_get_memory(self._contexts[key]), False)
        return self._contexts[key]

    def _fill(self, context: Any, tokens: list[int]) -> None:
        """The cache's contents take minutes to compute, and suit any precision of the weights."""
        path = PEERS / f"{self._name}-{len(tokens)}-{int(self._flash)}.state"
        array, count = (ctypes.c_int32 * len(tokens))(*tokens), ctypes.c_size_t()
        place = context, bytes(path), 0, array, len(tokens)
        if not (path.exists() and self._api.llama_state_seq_load_file(*place, ctypes.byref(count))):
            self._decode(context, [tokens], 0)
            self._api.llama_state_seq_save_file(*place)

    def _decode(
        self, context: Any, rows: Sequence[Sequence[int]], start: int, wants_all: bool = False
    ) -> None:
        batch, at = self._batch, 0
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[at], batch.pos[at] = token, start + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = wants_all or offset == len(row) - 1
                at += 1
        batch.n_tokens = at
        if status := self._api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        self._api.llama_synchronize(context)
