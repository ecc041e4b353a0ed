"""The one loop that joins the scheduler, the runner and text.

Callers check and tokenise requests on their own threads, and post them to an inbox. One thread
owns the scheduler and the runner: it empties the inbox, runs a step, and delivers the tokens.
"""

from __future__ import annotations

import atexit
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict
from functools import partial

from sharkrun.errors import SharkrunError, require_integer, require_number
from sharkrun.generation import Generation
from sharkrun.requests import Prompt, Request, Result, Sampling
from sharkrun.runtime.bundle import TEMPLATE, TOKENIZER, Bundle
from sharkrun.runtime.device import MAX_THREADS
from sharkrun.runtime.runner import LocalRunner
from sharkrun.runtime.signature import MAX_TOKENS
from sharkrun.scheduling import LlmRequest, Scheduler
from sharkrun.stream import Stream
from sharkrun.text.tokenizer import Tokenizer


class Engine:
    """Make one with `load`. Its methods may be called from any thread."""

    def __init__(self, bundle: Bundle, runner: LocalRunner, scheduler: Scheduler) -> None:
        manifest = self._manifest = bundle.manifest
        texts = bundle.read_text(TOKENIZER), bundle.read_text(TEMPLATE)
        self._tokenizer = Tokenizer(*texts, manifest.special_tokens, manifest.vocab_size)
        self._runner, self._scheduler = runner, scheduler
        self._ids = itertools.count()
        self._running: dict[Hashable, Generation] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._posting = threading.Lock()
        self._stopped: SharkrunError | None = None
        self._thread = threading.Thread(target=self._serve, name="sharkrun-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @classmethod
    def load(
        cls,
        vmfb: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
        pages: int | None = None,
        memory_fraction: float | None = None,
        token_budget: int = 256,
        max_sequences: int = 256,
    ) -> Engine:
        """The keywords are the command line's engine flags; see docs/cli.md."""
        require_integer("token_budget", token_budget, 1, MAX_TOKENS)
        if threads is not None:
            require_integer("threads", threads, 1, MAX_THREADS)
        if pages is not None:
            require_integer("pages", pages, 1, 2**31 - 1)
        if memory_fraction is not None:
            require_number("memory_fraction", memory_fraction, 0, 1)
        bundle = Bundle(vmfb)
        runner = LocalRunner(bundle, device, threads, pages, memory_fraction)
        scheduler = Scheduler(
            num_pages=runner.num_pages,
            page_size=bundle.manifest.page_size,
            max_context=bundle.manifest.max_context,
            token_budget=token_budget,
            max_sequences=max_sequences,
        )
        return cls(bundle, runner, scheduler)

    def generate(
        self,
        prompts: Iterable[Prompt | Request],
        sampling: Sampling | None = None,
        *,
        raw: bool = False,
    ) -> list[Result]:
        """Results in the prompts' order. If any prompt is refused, none is run."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        generations = [self._prepare(prompt, sampling, raw) for prompt in prompts]
        self._post(partial(self._start, generations))
        try:
            return [generation.stream.result() for generation in generations]
        finally:
            for generation in generations:
                generation.stream.cancel()

    def stream(
        self, prompt: Prompt | Request, sampling: Sampling | None = None, *, raw: bool = False
    ) -> Stream:
        """Starts a request at once, beside any others."""
        generation = self._prepare(prompt, sampling, raw)
        self._post(partial(self._start, [generation]))
        return generation.stream

    def stats(self) -> dict[str, int]:
        """Counts since the engine was loaded."""
        return asdict(self._scheduler.stats)

    def close(self) -> None:
        """Lets the current step end, fails the open requests, and frees the device."""
        self._stop(SharkrunError("the engine is closed"))
        self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, given: Prompt | Request, sampling: Sampling | None, raw: bool) -> Generation:
        if not isinstance(given, Request):
            given = Request(given, sampling or Sampling(), raw)
        prompt, sampling = self._tokenizer.encode(given.prompt, given.raw), given.sampling
        request = LlmRequest(
            next(self._ids),
            prompt,
            max_tokens=sampling.max_tokens,
            stop_tokens=frozenset(() if sampling.ignore_eos else self._manifest.stop_tokens),
            n=sampling.n,
        )
        self._scheduler.check(request)
        cancel = partial(self._inbox.put, partial(self._end, request.task_id))
        stream = Stream(prompt, sampling.n, cancel)
        return Generation(request, sampling, self._manifest.sampling, self._tokenizer, stream)

    def _post(self, action: Callable[[], None]) -> None:
        with self._posting:
            if self._stopped:
                raise self._stopped
            self._inbox.put(action)

    def _stop(self, reason: SharkrunError) -> None:
        with self._posting:
            self._stopped = self._stopped or reason
            self._inbox.put(lambda: None)

    # Everything below runs on the engine's thread.

    def _serve(self) -> None:
        try:
            while not self._stopped:
                if self._scheduler.is_idle or not self._inbox.empty():
                    self._inbox.get()()
                else:
                    self._step()
        except SharkrunError as error:
            self._stop(error)
        finally:  # Even after a bug, nobody is left waiting.
            self._stop(SharkrunError("the engine has crashed"))
            while not self._inbox.empty():
                self._inbox.get()()
            for task_id in list(self._running):
                self._end(task_id, self._stopped)
            del self._runner

    def _start(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._running[generation.request.task_id] = generation
            self._scheduler.submit(generation.request)

    def _end(self, task_id: Hashable, error: SharkrunError | None = None) -> None:
        self._scheduler.cancel(task_id)
        if generation := self._running.pop(task_id, None):
            generation.stream._end(error)

    def _step(self) -> None:
        task = self._scheduler.plan(time.monotonic())
        wanting = [row for row in task.rows if row.num_logits]
        selections = [self._running[row.task_id].selection(row) for row in wanting]
        selected = iter(self._runner.run(task, selections))
        by_row = [list(itertools.islice(selected, row.num_logits)) for row in task.rows]
        for event in self._scheduler.commit(task, [[s.token for s in row] for row in by_row]):
            generation, (chosen,) = self._running.get(event.task_id), by_row[event.row]
            if generation is None:
                continue
            if not math.isfinite(chosen.logprob):
                problem = "the model's logits are not finite: check it with `inspect --verify`"
                self._end(event.task_id, SharkrunError(problem))
                continue
            delta = generation.advance(event, chosen)
            generation.stream._push(delta)
            if delta.finish_reason:
                self._scheduler.cancel(event.task_id, event.choice)
            if generation.is_finished:
                self._end(event.task_id)
