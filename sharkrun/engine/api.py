"""The Python API. It checks and tokenises requests on the caller's thread; the loop runs them."""

from __future__ import annotations

import atexit
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sharkrun.bundle.files import TOKENIZER, Bundle
from sharkrun.bundle.manifest import Manifest
from sharkrun.engine.adapters import AdapterRef, NamedAdapters
from sharkrun.engine.chrome_trace import ChromeTrace
from sharkrun.engine.classification import Classification, check_labels, tokenize_labels
from sharkrun.engine.drafters import load_drafter
from sharkrun.engine.generation import Generation
from sharkrun.engine.job import Job
from sharkrun.engine.loading import opened
from sharkrun.engine.loop import Loop
from sharkrun.engine.observer import Observer
from sharkrun.engine.pooling import PoolingCall, PoolingOutputs, Vectors
from sharkrun.engine.preprocess import Preprocessor
from sharkrun.engine.scoring import Echo, Scoring
from sharkrun.engine.stream import Stream
from sharkrun.engine.supervisor import Supervisor
from sharkrun.errors import PromptTooLong, SharkrunError, require, require_integer
from sharkrun.images.prompts import ImagePrompt, images_of
from sharkrun.requests import PoolingInput, Prompt, Reply, Request, Result, Sampling, Score
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.program.model import Model
from sharkrun.runtime.runner import LocalRunner, ModelRunner
from sharkrun.runtime.worker.process import open_runner
from sharkrun.scheduling import LlmRequest, Scheduler
from sharkrun.text.pooling_inputs import as_list

if TYPE_CHECKING:
    from sharkrun.text.conversation import ChatPrompt
    from sharkrun.text.grammar import Constraint

T = TypeVar("T")
_DEFAULT_WINDOW = 2048
# A request that has been prepared. Its `stream` has its output.
StreamedJob = Generation | Echo | PoolingCall


@dataclass(frozen=True, kw_only=True)
class EngineStatus:
    """A snapshot of an engine, for health checks, metrics and benchmarks."""

    failure: SharkrunError | None  # Why it has stopped, unless it was closed.
    stalled_seconds: float  # How long requests have been open with no step finishing.
    num_restarts: int  # Of the worker process.
    num_pages: int
    num_host_pages: int
    page_counts: dict[str, int]  # Those "held" and "cached", and "host_held" and "host_cached".
    request_counts: dict[str, int]  # The open requests, by state.
    # The sizes of the tiers of any window pool or state pool. Each has its `page_counts` too.
    side_sizes: dict[str, int] = field(default_factory=dict)


class Engine:
    """Runs requests on one model, batching all that are open. Any thread may call its methods.

    Make one with `load`, or from a bundle and options that are already in hand.
    """

    def __init__(
        self,
        bundle: Bundle,
        options: EngineOptions,
        *observers: Observer,
        preprocessor: Preprocessor | None = None,
    ) -> None:
        """A front end that loads a bundle again and again may keep one `preprocessor` for it.

        Parsing a tokenizer holds the GIL, and so stalls the other engines in a process.
        """
        self._owns_preprocessor = preprocessor is None
        self.manifest = bundle.manifest
        self._task_ids = itertools.count()
        self._bundle_hold = ExitStack()  # Keeps a bundle of the cache from being removed.
        self._trace: ChromeTrace | None = None
        with ExitStack() as on_failure:
            drafter = None if self.manifest.pooling else load_drafter(options, self.manifest)
            if drafter:
                on_failure.callback(drafter.close)
            runner = open_runner(bundle, options)
            on_failure.callback(runner.close)
            self._scheduler = _make_scheduler(self.manifest, options, runner)
            self.preprocessor = preprocessor or Preprocessor(
                bundle, self._scheduler.capacity, runner.adapters, options.tool_format
            )
            self.preprocessor.capacity = self._scheduler.capacity
            self.preprocessor.adapters = list(runner.adapters)
            if options.trace is not None:
                self._trace = ChromeTrace(Path(options.trace).absolute())
                observers = (*observers, self._trace)
            on_failure.pop_all()
        self._token_budget = runner.token_budget
        self._tokenizer = self.preprocessor.tokenizer
        self._loop = Loop(runner, self._scheduler, options.overlap, observers, drafter)
        self._supervisor = Supervisor(self._loop)
        on_change = partial(setattr, self.preprocessor, "adapters")
        self._adapters = NamedAdapters(bundle, self._supervisor, runner.adapters, on_change)
        atexit.register(self.close)

    @classmethod
    def load(cls, vmfb: str | os.PathLike[str], **options: Any) -> Engine:
        """Loads a bundle, or a hub name, folder or GGUF file, which is exported on first use.

        The keywords are the command line's engine flags and export flags; see docs/cli.md.
        """
        with ExitStack() as hold:
            engine = cls(*hold.enter_context(opened(vmfb, options)))
            engine._bundle_hold.push(hold.pop_all())
        return engine

    @property
    def capacity(self) -> int:
        """The most tokens that a prompt may have: the context, or the pool if that is smaller."""
        return self._scheduler.capacity

    @property
    def adapters(self) -> list[str]:
        """The names that a request's `adapter` may have."""
        return list(self.preprocessor.adapters)

    def load_adapter(
        self, name: str, folder: str | os.PathLike[str], *, replace: bool = False
    ) -> None:
        """Loads a PEFT adapter while requests run. With `replace`, the name may be in use."""
        require(isinstance(name, str), "name", name, "text")
        self._adapters.load(name, folder, replace)

    def unload_adapter(self, name: str) -> None:
        """Refuses new requests for an adapter. Open ones finish with it, and then it is freed."""
        require(isinstance(name, str), "name", name, "text")
        self._adapters.unload(name)

    def tokenize(self, prompt: Prompt, *, raw: bool = False) -> list[int]:
        """Returns the token ids that a prompt becomes."""
        return self._tokenizer.encode(prompt, raw)

    def detokenize(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the text of token ids."""
        is_list = isinstance(token_ids, Iterable) and not isinstance(token_ids, str | bytes)
        require(is_list, "token_ids", token_ids, "a list of token ids")
        if TOKENIZER not in self.manifest.files:
            raise SharkrunError("this bundle has no tokenizer, so its tokens have no text")
        tokenizer = self._tokenizer
        tokens = [tokenizer.token_id(token) for token in token_ids]
        return tokenizer.decode(tokens) if skip_special_tokens else tokenizer.decode_whole(tokens)

    def generate(
        self,
        prompts: Iterable[Prompt | Request],
        sampling: Sampling | None = None,
        *,
        raw: bool = False,
    ) -> list[Result]:
        """Runs prompts to their ends, and returns their results. If one is refused, none runs."""
        jobs = _prepare_each(prompts, partial(self._prepare, sampling=sampling, raw=raw))
        with self._running(jobs):
            return [job.stream.result() for job in jobs]

    async def agenerate(
        self,
        prompts: Iterable[Prompt | Request],
        sampling: Sampling | None = None,
        *,
        raw: bool = False,
    ) -> list[Result]:
        """Is `generate` for asyncio. Cancelling the task ends the requests."""
        prepare = partial(self._prepare, sampling=sampling, raw=raw)
        jobs = await _in_thread(partial(_prepare_each, prompts, prepare))
        with self._running(jobs):
            return [await _result_of(job.stream) for job in jobs]

    def stream(
        self, prompt: Prompt | Request, sampling: Sampling | None = None, *, raw: bool = False
    ) -> Stream:
        """Starts a request at once, beside any others."""
        generation = self._prepare(prompt, sampling, raw)
        self.start([generation])
        return generation.stream

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        adapter: str | None = None,
    ) -> Reply:
        """Returns the assistant's next turn. Messages and tools take OpenAI's forms."""
        prompt, job = self._prepare_chat(
            messages,
            sampling,
            tools,
            tool_choice,
            parallel_tool_calls,
            chat_template_kwargs,
            continue_final_message,
            reasoning_effort,
            adapter,
        )
        with self._running([job]):
            return prompt.reply_reader().read_whole(job.stream.result())

    async def achat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        adapter: str | None = None,
    ) -> Reply:
        """Is `chat` for asyncio. Cancelling the task ends the request."""
        prepare = partial(
            self._prepare_chat,
            messages,
            sampling,
            tools,
            tool_choice,
            parallel_tool_calls,
            chat_template_kwargs,
            continue_final_message,
            reasoning_effort,
            adapter,
        )
        prompt, job = await _in_thread(prepare)
        with self._running([job]):
            return prompt.reply_reader().read_whole(await _result_of(job.stream))

    def classify(
        self, prompts: Iterable[Prompt | Request], labels: Sequence[str], *, raw: bool = False
    ) -> list[dict[str, float]]:
        """Returns each label's probability as the reply to each prompt. A prompt's sum to 1."""
        check_labels(labels)
        jobs = _prepare_each(prompts, partial(self._prepare_classification, labels=labels, raw=raw))
        with self._running(jobs):
            return [dict(zip(labels, job.probabilities(), strict=True)) for job in jobs]

    def embed(
        self,
        texts: Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Vectors:
        """Returns an f32 array with a vector for each text, or for each list of token ids.

        `prompt` goes before each text, and `prompt_name` picks one of the checkpoint's own.
        """
        pooling, maker = self.preprocessor.pooling("embed")
        outputs = PoolingOutputs(pooling, dimensions)
        prompt = maker.prompt(prompt_name, prompt)
        call = self.prepare_pooling(
            maker.for_texts(as_list("texts", texts), prompt, truncate, "texts")
        )
        with self._running([call]):
            return outputs.embeddings(call.stream)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = False,
    ) -> list[float]:
        """Returns each document's score for the query, in the order given. Higher is better."""
        pooling, maker = self.preprocessor.pooling("rerank")
        prompt = maker.prompt(prompt_name, prompt)
        inputs = maker.for_pairs(query, as_list("documents", documents), prompt, truncate)
        call = self.prepare_pooling(inputs)
        with self._running([call]):
            return PoolingOutputs(pooling).scores(call.stream)

    def score(
        self,
        text: str | Sequence[int],
        *,
        context: int | None = None,
        logits: bool = False,
        adapter: str | None = None,
    ) -> Iterator[Score]:
        """Scores every token but the first of each window of `context` tokens, chunk by chunk."""
        self.preprocessor.require_task("generate")
        context = min(_DEFAULT_WINDOW, self.capacity) if context is None else context
        require_integer("context", context, 2, self.capacity)
        tokens = self.tokenize(text, raw=True)
        if len(tokens) < 2:
            raise SharkrunError("the text has only one token, and scoring needs two")
        return self._score(tokens, context, logits, self._adapters.find(adapter))

    def stats(self) -> dict[str, int]:
        """Returns the scheduler's counts since the engine was loaded."""
        return asdict(self._scheduler.stats)

    def close(self) -> None:
        """Lets the current step end, fails the open requests, and frees the device."""
        atexit.unregister(self.close)
        self._supervisor.close()
        if self._supervisor.is_forked:  # The grammar process and the trace belong to the parent.
            return
        if self._owns_preprocessor:
            self._tokenizer.close()
        self._bundle_hold.close()
        if trace := self._trace:
            self._trace = None
            trace.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The methods below are for front ends: servers, replicas and benchmarks.

    def prepare(
        self,
        request: Request,
        compiled: Constraint | None = None,
        resumed: Mapping[int, Sequence[int]] | None = None,
        *,
        echo: bool = False,
    ) -> Generation:
        """Checks and tokenises a request, and returns a job that has not started.

        `compiled` is the request's grammar, if it has been compiled already. `resumed` continues
        a request that began on another engine: it has the tokens so far of each unfinished choice.
        With `echo`, the stream starts with a delta of `PROMPT_CHOICE` for each of the prompt's
        tokens but the first. The job pauses whenever its reader falls behind in `Stream.drain`.
        """
        job = self._prepare(request, None, False, compiled, resumed, echo)
        job.pace_by_reader(partial(self._supervisor.resume, job.request.task_id))
        return job

    def prepare_echo(self, request: Request, num_top: int) -> Echo:
        """Returns a job that only scores a prompt's tokens, as `echo` does before it generates."""
        self.preprocessor.require_task("generate")
        prompt = self._tokenizer.encode(request.prompt, request.raw, self.capacity)
        scheduled = self._for_scheduler(request, prompt, arrival=time.monotonic(), score=True)
        return Echo(scheduled, num_top, partial(self._supervisor.cancel, scheduled.task_id))

    def prepare_pooling(self, inputs: Sequence[PoolingInput]) -> PoolingCall:
        """Returns a job for inputs from `preprocessor.pooling`. `PoolingOutputs` reads it."""
        width = self.manifest.output_width
        return PoolingCall(inputs, width, self._token_budget, self._task_ids, self._supervisor)

    def start(self, jobs: Sequence[StreamedJob | Classification]) -> None:
        """Starts prepared jobs together. It raises if the engine has stopped."""
        started: list[Job] = []
        for job in jobs:
            started += job.first_jobs if isinstance(job, PoolingCall) else [job]
        self._supervisor.start(started)

    def abort(self) -> None:
        """Fails the open requests without waiting for a worker's step. `close` has to follow."""
        self._supervisor.abort()

    @property
    def stopped(self) -> SharkrunError | None:
        """The error that new requests get, once the engine has been closed or has failed."""
        return self._supervisor.stopped

    def status(self) -> EngineStatus:
        return EngineStatus(
            failure=self._supervisor.failure,
            stalled_seconds=self._loop.router.stalled_seconds,
            num_restarts=self._supervisor.num_restarts,
            num_pages=self._scheduler.num_pages,
            num_host_pages=self._scheduler.num_host_pages,
            page_counts=self._scheduler.page_counts(),
            request_counts=self._scheduler.request_counts(),
            side_sizes=self._scheduler.side_sizes,
        )

    def local_model(self) -> Model:
        """Returns the loaded program, so that a benchmark can time it and probe its device."""
        if self.stopped:
            raise self.stopped
        if not isinstance(self._loop.runner, LocalRunner):
            raise SharkrunError("the model is in a worker process: load it without `isolate`")
        return self._loop.runner.model

    @contextmanager
    def _running(self, jobs: Sequence[StreamedJob | Classification]) -> Iterator[None]:
        """Starts jobs together, and cancels any that are still open if the wait is interrupted."""
        self.start(jobs)
        try:
            yield
        finally:
            for job in jobs:
                job.stream.cancel()

    def _prepare_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: Sampling | None,
        tools: Sequence[Mapping[str, Any]] | None,
        tool_choice: str | Mapping[str, Any],
        parallel_tool_calls: bool,
        chat_template_kwargs: Mapping[str, Any] | None,
        continue_final_message: bool,
        reasoning_effort: str | None,
        adapter: str | None,
    ) -> tuple[ChatPrompt, Generation]:
        from sharkrun.text.conversation import ChatPrompt  # Only here, to keep start-up short.

        self.preprocessor.require_task("generate")
        sampling = Sampling() if sampling is None else sampling
        require(isinstance(sampling, Sampling), "sampling", sampling, "a Sampling")
        require(sampling.n == 1, "n", sampling.n, "1 in a chat")
        is_bool = isinstance(parallel_tool_calls, bool)
        require(is_bool, "parallel_tool_calls", parallel_tool_calls, "true or false")
        is_mapping = isinstance(chat_template_kwargs, Mapping | None)
        require(is_mapping, "chat_template_kwargs", chat_template_kwargs, "a mapping")
        prompt = ChatPrompt(
            self._tokenizer,
            messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_variables=chat_template_kwargs,
            continue_final_message=continue_final_message,
            reasoning_effort=reasoning_effort,
        )
        tokens = prompt.encode(self.capacity, sampling)
        sampling = prompt.constrain(sampling)
        request = Request(tokens, sampling, adapter=adapter, reasoning=prompt.reasoning)
        return prompt, self._prepare(request, None, False)

    def _prepare_classification(
        self, prompt: Prompt | Request, labels: Sequence[str], raw: bool
    ) -> Classification:
        self.preprocessor.require_task("generate")
        arrival = time.monotonic()
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        tokens = self._encode_up_to_answer(request.prompt, request.raw or raw)
        images = images_of(tokens)
        tokens, label_tokens = tokenize_labels(self._tokenizer, tokens, labels)
        tokens = ImagePrompt(tokens, images)
        longest = max(map(len, label_tokens))
        if len(tokens) + longest - 1 > self.capacity:  # The last token is never fed in.
            raise PromptTooLong(
                f"the prompt and the longest label have {len(tokens) + longest} tokens, but "
                f"there is room for only {self.capacity + 1}: shorten them"
            )
        scheduled = self._for_scheduler(
            request, tokens, arrival=arrival, max_tokens=longest, n=len(labels)
        )
        cancel = partial(self._supervisor.cancel, scheduled.task_id)
        return Classification(scheduled, label_tokens, cancel)

    def _encode_up_to_answer(self, prompt: Any, raw: bool) -> list[int]:
        """Tokenises a prompt. A chat has its reasoning turned off, so that the answer is next."""
        from sharkrun.text.conversation import ChatPrompt

        if isinstance(prompt, str) and prompt and not raw and self._tokenizer.template is not None:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            chat = ChatPrompt(self._tokenizer, prompt, reasoning_effort="none")
            return chat.encode(self.capacity)
        return self._tokenizer.encode(prompt, raw, self.capacity)

    def _prepare(
        self,
        prompt: Prompt | Request,
        sampling: Sampling | None,
        raw: bool,
        compiled: Constraint | None = None,
        resumed: Mapping[int, Sequence[int]] | None = None,
        echo: bool = False,
    ) -> Generation:
        """Makes a generation job. `sampling` and `raw` apply where the request has not set them."""
        self.preprocessor.require_task("generate")
        arrival = time.monotonic()
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        sampling = request.sampling or sampling or Sampling()
        require(isinstance(sampling, Sampling), "sampling", sampling, "a Sampling")
        raw = request.raw or raw
        tokens = self._tokenizer.encode(request.prompt, raw, self.capacity)
        self.preprocessor.check_tokens(sampling)
        max_tokens = sampling.max_tokens or self.manifest.sampling.get("max_tokens")
        scheduled = self._for_scheduler(
            request,
            tokens,
            arrival=arrival,
            resumed=resumed,
            score_prompt=echo,
            max_tokens=max_tokens and max(max_tokens, sampling.min_tokens),
            stop_tokens=frozenset(() if sampling.ignore_eos else self.manifest.stop_tokens),
            n=sampling.n,
        )
        return Generation(
            scheduled,
            sampling,
            {**self.manifest.sampling, "stop_tokens": self.manifest.stop_tokens},
            self._tokenizer,
            partial(self._supervisor.cancel, scheduled.task_id),
            compiled or self.preprocessor.compile(sampling),
            request.reasoning or self._tokenizer.reasoning_after(request.prompt, raw, tokens),
            has_history=self.manifest.has_history,
        )

    def _for_scheduler(self, request: Request, tokens: list[int], **more: Any) -> LlmRequest:
        """Translates a request into the scheduler's form, and checks that it could ever run."""
        adapter = self._adapters.find(request.adapter)
        scheduled = LlmRequest(
            next(self._task_ids),
            list(tokens),  # The stream keeps them, and should not keep any images.
            cache_salt=(request.cache_salt or "").encode(errors="surrogatepass"),
            ttft_ms=request.ttft_ms,
            tbt_ms=request.tbt_ms,
            priority=request.priority,
            user=request.user,
            adapter=adapter.digest if adapter else None,
            images=images_of(tokens),
            **more,
        )
        self._scheduler.check(scheduled)
        if adapter:
            adapter.keep_for(scheduled)
        return scheduled

    def _score(
        self, tokens: list[int], context: int, logits: bool, adapter: AdapterRef | None
    ) -> Iterator[Score]:
        """Reads the windows in order, with enough of them started ahead to fill every step."""
        starts = iter(range(0, len(tokens) - 1, context))
        num_ahead = 2 + self._token_budget // context
        windows: deque[Scoring] = deque()
        try:
            while True:
                for start in itertools.islice(starts, num_ahead - len(windows)):
                    request = LlmRequest(
                        next(self._task_ids),
                        tokens[start : start + context],
                        score=True,
                        arrival=time.monotonic(),
                        adapter=adapter.digest if adapter else None,
                    )
                    windows.append(Scoring(request, start, logits))
                    self._supervisor.start([windows[-1]])
                if not windows:
                    return
                oldest = windows[0]
                yield from oldest.read(partial(self._supervisor.resume, oldest.request.task_id))
                windows.popleft()
        finally:
            for window in windows:
                self._supervisor.cancel(window.request.task_id)


def _prepare_each(
    prompts: Iterable[Prompt | Request], prepare: Callable[[Prompt | Request], T]
) -> list[T]:
    """Prepares a job for each prompt. An error names the prompt at fault."""
    prompts = [prompts] if isinstance(prompts, str | Request) else prompts
    is_list = isinstance(prompts, Iterable) and not isinstance(prompts, Mapping)
    require(is_list, "prompts", prompts, "a list of prompts")
    jobs = []
    for index, prompt in enumerate(prompts):
        try:
            wanted = "a whole prompt (put token ids or messages in a list of their own)"
            require(not isinstance(prompt, int | Mapping), "it", prompt, wanted)
            jobs.append(prepare(prompt))
        except SharkrunError as error:
            if error.param == "model":  # No prompt is at fault.
                raise
            raise SharkrunError(f"prompts[{index}]: {error}", param=error.param) from error
    return jobs


async def _in_thread(prepare: Callable[[], T]) -> T:
    """Tokenises and compiles grammars off the event loop, since those can take seconds."""
    import asyncio  # Only here: it is slow to import.

    return await asyncio.to_thread(prepare)


async def _result_of(stream: Stream) -> Result:
    async for _ in stream:
        pass
    return stream.result()


def _make_scheduler(manifest: Manifest, options: EngineOptions, runner: ModelRunner) -> Scheduler:
    return Scheduler(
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
        max_adapters=options.max_adapters,
        cache_specs=manifest.cache_specs,
        window=manifest.window,
        image_block=manifest.image_block,
        window_pages=runner.num_side,
        state_slots=runner.num_side if manifest.has_state else 0,
    )
