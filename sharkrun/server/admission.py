"""Limits what all open requests hold together. Past a limit, the answer is 429.

Only the event loop's thread calls it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from sharkrun.requests import MAX_CHOICES
from sharkrun.server.errors import ApiError

MAX_BODY_BYTES = 256 << 20
MAX_ANSWER_BYTES = 1 << 30  # Of answers that are complete, and wait for their clients to read.
# Bodies and answers up to these sizes always fit, so that large ones cannot shut them out.
SMALL_BODY_BYTES = 64 << 10
SMALL_ANSWER_BYTES = 1 << 20
_CODE = "rate_limit_exceeded"


class Budget:
    """An amount that requests share. A request that is alone always fits."""

    def __init__(self, size: float, what: str, always_fits: int = 0, **headers: str) -> None:
        """`headers` go with a refusal."""
        self._size = size
        self._what = what
        self._always_fits = always_fits
        self._headers = {"retry-after": "1", **headers}
        self._used = 0

    @contextmanager
    def hold(self, amount: int = 0) -> Iterator[Callable[[int], None]]:
        """Holds `amount` during the block, and yields a function that adds to it."""
        held = 0

        def grow(more: int) -> None:
            nonlocal held
            self.check(more, held)
            held += more
            self._used += more

        grow(amount)
        try:
            yield grow
        finally:
            self._used -= held

    def fits(self, more: int, held: int = 0) -> bool:
        is_alone = self._used == held
        return self._used + more <= self._size or held + more <= self._always_fits or is_alone

    def check(self, more: int, held: int = 0) -> None:
        """Refuses `more` for a request that has `held` already, unless it fits."""
        if self.fits(more, held):
            return
        problem = f"the server's queue is full, at {self._size} {self._what}: try again shortly"
        raise ApiError(429, problem, _CODE, self._headers)


class AdmissionControl:
    """The server's budgets. Each model has its own queue, so a slow one cannot fill another's."""

    def __init__(self, models: Iterable[str], max_sequences: int, max_requests: float) -> None:
        self.requests = Budget(max_requests, "open requests (`ulimit -n`)", connection="close")
        self._queues = {
            name: Budget(max_sequences, "open sequences (--max-queue)") for name in models
        }
        self.body_bytes = Budget(MAX_BODY_BYTES, "bytes of request bodies", SMALL_BODY_BYTES)
        self.answer_bytes = Budget(MAX_ANSWER_BYTES, "bytes of unread answers", SMALL_ANSWER_BYTES)
        # A request with one prompt can be run under any limit, if only when it is alone.
        self._max_in_request = max(max_sequences, MAX_CHOICES)

    def check_any_room(self) -> None:
        """Refuses a request whose model is not yet known, if every queue is full."""
        queues = list(self._queues.values())
        if not any(queue.fits(1) for queue in queues):
            queues[0].check(1)

    def admit(self, model: str, num_sequences: int) -> AbstractContextManager[object]:
        """Holds a request's sequences during the block."""
        if num_sequences > self._max_in_request:
            problem = (
                f"the request has {num_sequences} sequences (prompts times n), but this server's "
                f"--max-queue allows {self._max_in_request} in one request: split it"
            )
            raise ApiError(429, problem, _CODE, {"x-should-retry": "false"})
        return self._queues[model].hold(num_sequences)
