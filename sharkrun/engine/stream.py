"""Carries a request's deltas from the thread that makes them to the threads that read them."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from threading import Event
from typing import TYPE_CHECKING, Any

from sharkrun.errors import SharkrunError
from sharkrun.requests import Choice, Delta, Result, Usage

if TYPE_CHECKING:
    import asyncio

Listener = Callable[[], object]
PROMPT_CHOICE = -1  # The `choice` of a delta that scores one of the prompt's tokens.


class StreamWriter:
    """The producer's end of a stream: the deltas so far, and how the request ended."""

    def __init__(self) -> None:
        self.deltas: list[Delta] = []
        self.cached_tokens = 0
        self.error: SharkrunError | None = None
        self.ended = Event()
        self.listeners: list[Listener] = []
        self.is_backed_up = False  # The producer has paused, and waits for the reader.
        self._max_backlog: int | None = None
        self._resume: Listener = lambda: None

    def limit_backlog(self, max_deltas: int, resume: Listener) -> None:
        """Limits how many deltas may wait to be drained. `resume` wakes a paused producer."""
        self._max_backlog = max_deltas
        self._resume = resume

    def check_backlog(self) -> None:
        """Sets `is_backed_up` if too many deltas are waiting. The producer calls it."""
        limit = self._max_backlog
        if limit is not None and len(self.deltas) > limit:
            self.is_backed_up = True
            self.resume_if_caught_up()  # The reader may have come by since the count.

    def resume_if_caught_up(self) -> None:
        limit = self._max_backlog
        if self.is_backed_up and (limit is None or len(self.deltas) <= limit // 2):
            self.is_backed_up = False
            self._resume()

    def keep_all(self) -> None:
        """Lifts the limit, for a reader that removes no deltas."""
        self._max_backlog = None
        self.resume_if_caught_up()

    def push(self, delta: Delta) -> None:
        self.deltas.append(delta)
        self.notify()

    def end(self, error: SharkrunError | None) -> None:
        self.error = error
        self.ended.set()
        self.notify()

    def notify(self) -> None:
        for listener in self.listeners[:]:  # A copy, since readers come and go on other threads.
            with suppress(RuntimeError):  # The reader's event loop has closed.
                listener()


class Stream:
    """A caller's handle on a running request.

    Iterate over it for deltas, with `for` or `async for`. Leaving the loop early cancels.
    """

    def __init__(
        self, writer: StreamWriter, prompt: list[int], num_choices: int, cancel: Callable[[], None]
    ) -> None:
        self.prompt_token_ids = prompt
        self.num_choices = num_choices
        self._writer = writer
        self._cancel = cancel

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache. Set by the first delta."""
        return self._writer.cached_tokens

    def cancel(self) -> None:
        """Ends the request. Choices that are cut short finish with the reason "cancelled"."""
        if not self._writer.ended.is_set():
            self._cancel()

    def result(self) -> Result:
        """Waits for the request to end, and joins its deltas."""
        writer = self._writer
        writer.keep_all()
        writer.ended.wait()
        if writer.error:
            raise writer.error
        by_choice: list[list[Delta]] = [[] for _ in range(self.num_choices)]
        for delta in writer.deltas:
            if delta.choice != PROMPT_CHOICE:
                by_choice[delta.choice].append(delta)
        usage = Usage(
            prompt_tokens=len(self.prompt_token_ids),
            completion_tokens=sum(map(len, by_choice)),
            cached_tokens=writer.cached_tokens,
        )
        choices = list(map(_join, by_choice))
        return Result(prompt_token_ids=self.prompt_token_ids, choices=choices, usage=usage)

    def drain(self, limit: int = 256) -> tuple[list[Delta], bool]:
        """Removes the deltas that have arrived, without waiting, and says if they are the last.

        This is for a sole reader that keeps nothing, such as a server: `result` and iteration
        will not see what it has removed. A request's error is raised after its last delta.
        """
        writer = self._writer
        has_ended = writer.ended.is_set()  # Read first, so that no delta can slip in behind it.
        deltas = writer.deltas[:limit]
        del writer.deltas[: len(deltas)]
        writer.resume_if_caught_up()
        error = writer.error if has_ended else None
        if error and not deltas:
            raise error
        if writer.deltas or error:
            writer.notify()  # The reader has to come back for the rest.
            return deltas, False
        return deltas, has_ended

    def add_listener(self, listener: Listener) -> None:
        """Has `listener` called, on the producer's thread, after each delta and at the end."""
        self._writer.listeners.append(listener)

    def __iter__(self) -> Iterator[Delta]:
        changed = Event()
        for delta in self._follow(changed.set):
            if delta:
                yield delta
            else:
                changed.wait()
                changed.clear()

    def __aiter__(self) -> AsyncIterator[Delta]:
        watcher = StreamWatcher()
        return _AsyncReader(self._follow_in_task(watcher), watcher)

    def _follow_in_task(self, watcher: "StreamWatcher") -> Iterator[Delta | None]:
        """Is `_follow`, but also cancels the request if the watcher's task is cancelled."""

        def on_done(task: "asyncio.Task[Any]") -> None:
            if task.cancelled():
                self.cancel()

        if watcher.task:
            watcher.task.add_done_callback(on_done)
        try:
            yield from self._follow(watcher.wake)
        finally:
            if watcher.task:
                watcher.task.remove_done_callback(on_done)

    def _follow(self, listener: Listener) -> Iterator[Delta | None]:
        """Yields each delta, or None where the reader has to wait for `listener` to be called."""
        writer = self._writer
        writer.keep_all()
        writer.listeners.append(listener)
        position = 0
        try:
            while not writer.ended.is_set() or position < len(writer.deltas):
                if position < len(writer.deltas):
                    position += 1
                    yield writer.deltas[position - 1]
                else:
                    yield None
        finally:
            writer.listeners.remove(listener)
            self.cancel()
        if writer.error:
            raise writer.error


class StreamWatcher:
    """Wakes the running event loop when streams change: once, however many tokens arrive."""

    def __init__(self, streams: Iterable[Stream] = ()) -> None:
        import asyncio  # Only here: it is slow to import.

        self.task = asyncio.current_task()  # The one that made it.
        self._event_loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._is_woken = False
        for stream in streams:
            stream.add_listener(self.wake)

    async def wait(self) -> None:
        """Waits until a stream has changed since the last call."""
        await self._changed.wait()
        self._changed.clear()
        self._is_woken = False

    def wake(self) -> None:
        """Ends the current or next `wait`. Any thread may call it."""
        if not self._is_woken:
            self._is_woken = True
            self._event_loop.call_soon_threadsafe(self._changed.set)


class _AsyncReader(AsyncIterator[Delta]):
    """The iterator of `async for`. An async generator would not cancel at once after `break`."""

    def __init__(self, deltas: Iterator[Delta | None], watcher: StreamWatcher) -> None:
        self._deltas = deltas
        self._watcher = watcher

    async def __anext__(self) -> Delta:
        for delta in self._deltas:
            if delta:
                return delta
            try:
                await self._watcher.wait()
            except BaseException:
                del self  # Or the traceback would keep the iterator, and so the request, alive.
                raise
        raise StopAsyncIteration


def _join(deltas: list[Delta]) -> Choice:
    finish_reason = deltas[-1].finish_reason if deltas else None
    return Choice(
        text="".join(delta.text for delta in deltas),
        token_ids=[delta.token_id for delta in deltas],
        finish_reason=finish_reason or "cancelled",
        logprobs=[delta.logprob for delta in deltas if delta.logprob is not None] or None,
        top_logprobs=[delta.top_logprobs for delta in deltas if delta.top_logprobs] or None,
    )
