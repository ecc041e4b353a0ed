"""The libraries of llama.cpp and ik_llama.cpp, called as their own benchmark tools call them."""

import ctypes
import importlib
import math
import os
import sys
import time
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scripts.benchmarks.peers.build import IK, IK_BUILD, LLAMA, LLAMA_BUILD
from sharkrun.bench.jobs import Job

_BATCH = 512  # Tokens in one call: both libraries' default.
_LogCallback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
_QUIET = _LogCallback(lambda *_: None)


def _bindings(package: Path, module: str) -> Any:
    """Imports a package's ctypes module alone, since the rest has more dependencies."""
    stand_in = sys.modules[package.name] = types.ModuleType(package.name)
    stand_in.__path__ = [str(package)]
    return importlib.import_module(f"{package.name}.{module}")


def _llama_cpp() -> Any:
    os.environ["LLAMA_CPP_LIB_PATH"] = str(LLAMA_BUILD / "bin")
    api = _bindings(LLAMA / "llama_cpp", "llama_cpp")
    api.llama_log_set(ctypes.cast(_QUIET, api.llama_log_callback), None)
    return api


def tokenize(gguf: Path, text: str) -> list[int]:
    """Returns llama.cpp's tokens for a text, with special tokens added and recognised."""
    api = _llama_cpp()
    settings = api.llama_model_default_params()
    settings.vocab_only = True
    model = api.llama_model_load_from_file(bytes(gguf), settings)
    data = text.encode()
    tokens = (api.llama_token * (4 * len(data) + 2))()
    vocabulary = api.llama_model_get_vocab(model)
    count = api.llama_tokenize(vocabulary, data, len(data), tokens, len(tokens), True, True)
    api.llama_model_free(model)
    return list(tokens[:count])


class Llama:
    """A GGUF model in llama.cpp, with or without flash attention."""

    def __init__(self, gguf: Path, threads: int, flash: bool) -> None:
        api = self._api = self._open_library()
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(gguf), self._model_settings())
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._threads = threads
        self._flash = flash
        self._contexts: dict[tuple[int, int], Any] = {}
        self._num_cached: dict[Any, int] = {}  # By context.
        self._batch = api.llama_batch_init(_BATCH, 0, 1)

    def time(self, job: Job) -> float:
        """Returns the job's seconds. Nothing is sampled: each step is given its tokens."""
        context = self._context(job.sequences, job.length)
        prompts = job.prompts(self.vocab_size)
        if self._num_cached.get(context, 0) < job.depth:  # Otherwise an earlier job's tokens serve.
            self._truncate(context, 0)
            self._prefill(context, [prompts[0][: job.depth]], 0)
        self._truncate(context, job.depth)
        start = time.perf_counter()
        self._prefill(context, [prompt[job.depth :] for prompt in prompts], job.depth)
        for position in range(job.depth + job.prompt, job.length - 1):
            self._decode(context, [[position + row] for row in range(job.sequences)], position)
        self._num_cached[context] = job.length - 1
        return time.perf_counter() - start

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        context = self._context(1, len(tokens))
        self._truncate(context, 0)
        self._decode(context, [tokens], 0, wants_all=True)
        return np.ctypeslib.as_array(
            self._api.llama_get_logits(context), (len(tokens), self.vocab_size)
        )

    def _open_library(self) -> Any:
        return _llama_cpp()

    def _model_settings(self) -> Any:
        return self._api.llama_model_default_params()

    def _set_flash(self, settings: Any) -> None:
        settings.flash_attn_type = int(self._flash)

    def _truncate(self, context: Any, length: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(context), -1, length, -1)

    def _context(self, sequences: int, length: int) -> Any:
        size = math.ceil(length / 256) * 256
        if (sequences, size) not in self._contexts:
            settings = self._api.llama_context_default_params()
            settings.n_ctx = sequences * size
            settings.n_seq_max = sequences
            settings.n_threads = settings.n_threads_batch = self._threads
            self._set_flash(settings)
            self._contexts[sequences, size] = self._api.llama_init_from_model(self._model, settings)
        return self._contexts[sequences, size]

    def _prefill(self, context: Any, rows: Sequence[Sequence[int]], start: int) -> None:
        step = _BATCH // len(rows)
        for first in range(0, len(rows[0]), step):
            self._decode(context, [row[first : first + step] for row in rows], start + first)

    def _decode(
        self, context: Any, rows: Sequence[Sequence[int]], start: int, wants_all: bool = False
    ) -> None:
        """Runs one batch. Each row holds a sequence's tokens from position `start` on."""
        batch = self._batch
        index = 0
        for sequence, row in enumerate(rows):
            for offset, token in enumerate(row):
                batch.token[index] = token
                batch.pos[index] = start + offset
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = sequence
                batch.logits[index] = wants_all or offset == len(row) - 1
                index += 1
        batch.n_tokens = index
        if status := self._api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        self._api.llama_get_logits_ith(context, index - 1)  # This waits for the batch.


class IkLlama(Llama):
    """A GGUF model in ik_llama.cpp, which may repack its weights as it loads them."""

    def __init__(self, gguf: Path, threads: int, repacks: bool) -> None:
        self._repacks = repacks
        super().__init__(gguf, threads, flash=True)

    def _open_library(self) -> Any:
        path = str(IK_BUILD / "src/libllama.so")
        os.environ["IK_LLAMA_CPP_LIB_PATH"] = path
        self._library = ctypes.CDLL(path)  # For the functions that the bindings lack.
        self._library.llama_log_set(_QUIET, None)
        return _bindings(IK / "ik_llama_cpp", "_ctypes_api")

    def _model_settings(self) -> Any:
        settings = super()._model_settings()
        settings.repack_tensors = self._repacks
        settings.use_mmap = not self._repacks
        return settings

    def _set_flash(self, settings: Any) -> None:
        # With several sequences, its flash attention fails an assertion of its own.
        settings.flash_attn = settings.n_seq_max == 1

    def _truncate(self, context: Any, length: int) -> None:
        self._library.llama_kv_cache_seq_rm(ctypes.c_void_p(context), -1, length, -1)
