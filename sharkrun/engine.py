"""The Python API. It checks and tokenises requests on the caller's thread; `loop` runs them."""

from __future__ import annotations

import atexit
import itertools
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

from sharkrun.errors import SharkrunError, require, require_integer, require_known
from sharkrun.generation import Generation
from sharkrun.loop import Loop
from sharkrun.requests import Prompt, Request, Result, Sampling, Score
from sharkrun.runtime.bundle import TEMPLATE, TOKENIZER, Bundle
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.runner import LocalRunner
from sharkrun.scheduling import LlmRequest, Scheduler
from sharkrun.scoring import Scoring
from sharkrun.speculation import load_drafter
from sharkrun.stream import Stream
from sharkrun.text.tokenizer import Tokenizer
from sharkrun.timeline import Timeline

_DEFAULT_WINDOW = 2048
_MAX_TOKEN_LENGTH = 256  # Characters, on average over a prompt.


class Engine:
    """Make one with `load`. Its methods may be called from any thread."""

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        manifest = self._manifest = bundle.manifest
        self._ids = itertools.count()
        drafter = load_drafter(options, manifest)
        with ExitStack() as on_failure:
            runner = LocalRunner(bundle, options)
            on_failure.callback(runner.close)
            texts = bundle.read_text(TOKENIZER), bundle.read_text(TEMPLATE)
            self._tokenizer = Tokenizer(*texts, manifest.special_tokens, manifest.vocab_size)
            self._scheduler = Scheduler(
                num_pages=runner.num_pages,
                page_size=manifest.page_size,
                max_context=manifest.max_context,
                token_budget=runner.token_budget,
                max_sequences=options.max_sequences,
                max_chunked=options.max_chunked,
                policy=options.policy,
                preempt=options.preempt,
                prefix_cache=options.prefix_cache,
                host_pages=runner.num_host_pages,
                disk=options.disk_cache is not None,
            )
            timeline = None if options.trace is None else Timeline(Path(options.trace).absolute())
            on_failure.pop_all()
        self._token_budget = runner.token_budget
        overlap = True if options.overlap is None and not runner.is_cpu else options.overlap
        self._loop = Loop(runner, self._scheduler, overlap, timeline, drafter)
        atexit.register(self.close)

    @classmethod
    def load(cls, vmfb: str | os.PathLike[str], **options: Any) -> Engine:
        """The keywords are the command line's engine flags; see docs/cli.md."""
        require_known("option", options, [each.name for each in fields(EngineOptions)])
        settings = EngineOptions(**options)
        return cls(Bundle(vmfb), settings)

    @property
    def capacity(self) -> int:
        """The most tokens that a prompt may have: the context, or the pool if that is smaller."""
        return self._scheduler.capacity

    def tokenize(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        return self._tokenizer.encode(prompt, raw)

    def generate(
        self,
        prompts: Iterable[Prompt | Request],
        sampling: Sampling | None = None,
        *,
        raw: bool = False,
    ) -> list[Result]:
        """Results in the prompts' order. If any prompt is refused, none is run."""
        prompts = [prompts] if isinstance(prompts, str | Request) else prompts
        holds = isinstance(prompts, Iterable) and not isinstance(prompts, Mapping)
        require(holds, "prompts", prompts, "a list of prompts")
        generations = []
        for index, prompt in enumerate(prompts):
            try:
                wanted = "a whole prompt (put token ids or messages in a list of their own)"
                require(not isinstance(prompt, int | Mapping), "it", prompt, wanted)
                generations.append(self._prepare(prompt, sampling, raw))
            except SharkrunError as error:
                raise SharkrunError(f"prompts[{index}]: {error}") from error
        self._loop.start(generations)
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
        self._loop.start([generation])
        return generation.stream

    def score(
        self, text: str | Sequence[int], *, context: int | None = None, logits: bool = False
    ) -> Iterator[Score]:
        """Scores every token but the first of each window of `context` tokens, chunk by chunk."""
        context = min(_DEFAULT_WINDOW, self.capacity) if context is None else context
        require_integer("context", context, 2, self.capacity)
        tokens = self.tokenize(text, raw=True)
        if len(tokens) < 2:
            raise SharkrunError("the text has only one token, and scoring needs two")
        return self._score(tokens, context, logits)

    def stats(self) -> dict[str, int]:
        """Counts since the engine was loaded."""
        return asdict(self._scheduler.stats)

    def close(self) -> None:
        """Lets the current step end, fails the open requests, and frees the device."""
        atexit.unregister(self.close)
        self._loop.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, given: Prompt | Request, sampling: Sampling | None, raw: bool) -> Generation:
        arrival = time.monotonic()
        if not isinstance(given, Request):
            given = Request(given)
        sampling = given.sampling or sampling or Sampling()
        require(isinstance(sampling, Sampling), "sampling", sampling, "a Sampling")
        if isinstance(given.prompt, str) and len(given.prompt) > _MAX_TOKEN_LENGTH * self.capacity:
            raise SharkrunError(  # Tokenising it would take seconds, and a hundred times its size.
                f"the prompt has {len(given.prompt)} characters, but there is room for only "
                f"{self.capacity} tokens: shorten it"
            )
        prompt = self.tokenize(given.prompt, raw=given.raw or raw)
        for token in itertools.chain(sampling.logit_bias, *sampling.stop_sequences):
            self._tokenizer.token_id(token)
        request = LlmRequest(
            next(self._ids),
            prompt,
            max_tokens=sampling.max_tokens,
            stop_tokens=frozenset(() if sampling.ignore_eos else self._manifest.stop_tokens),
            n=sampling.n,
            cache_salt=(given.cache_salt or "").encode(errors="surrogatepass"),
            arrival=arrival,
            ttft_ms=given.ttft_ms,
            tbt_ms=given.tbt_ms,
            priority=given.priority,
            user=given.user,
        )
        self._scheduler.check(request)
        stream = Stream(prompt, sampling.n, partial(self._loop.cancel, request.task_id))
        return Generation(request, sampling, self._manifest.sampling, self._tokenizer, stream)

    def _score(self, tokens: list[int], context: int, logits: bool) -> Iterator[Score]:
        starts = iter(range(0, len(tokens) - 1, context))
        num_ahead = 2 + self._token_budget // context  # Enough to fill every step.
        windows: deque[Scoring] = deque()
        try:
            while True:
                for start in itertools.islice(starts, num_ahead - len(windows)):
                    window, now = tokens[start : start + context], time.monotonic()
                    request = LlmRequest(next(self._ids), window, score=True, arrival=now)
                    windows.append(Scoring(request, start, logits))
                    self._loop.start([windows[-1]])
                if not windows:
                    return
                yield from windows[0].read(partial(self._loop.resume, windows[0].request.task_id))
                windows.popleft()
        finally:
            for scoring in windows:
                self._loop.cancel(scoring.request.task_id)
