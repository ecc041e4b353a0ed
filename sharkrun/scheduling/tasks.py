"""The values that go into and come out of the scheduler."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

Drafts = Mapping[tuple[Hashable, int], Sequence[int]]  # By task id and choice.


class ImageSpan(NamedTuple):
    """The tokens of a prompt that stand for an image, or for one tile of it."""

    start: int
    length: int
    key: bytes  # It goes into page hashes, so it must stand for the content.
    # For multi-axis rotation: the tokens in each row of the image, and how far the rotary position
    # of its first token is behind `start`.
    columns: int = 1
    lag: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def lag_after(self) -> int:
        """The lag of the tokens that follow. An image takes its longer side in positions."""
        return self.lag + self.length - max(self.columns, self.length // self.columns)


class LlmImage(NamedTuple):
    """An image in a prompt. The vision tower makes the features that replace its tokens."""

    span: ImageSpan
    stage_costs: tuple[int, ...]  # For each stage of the tower: as many tokens as take as long.
    pixels: Any  # Only the runner reads them.


class EncoderStage(NamedTuple):
    """A stage of the vision tower. The first takes pixels, and the last leaves features."""

    task_id: Hashable  # Of the request that the image came with.
    key: bytes
    number: int
    pixels: Any


@dataclass(frozen=True)
class LlmRequest:
    """A prompt to continue `n` times, or to score."""

    task_id: Hashable  # The request's id. It does not name an `LlmTask`.
    prompt: Sequence[int]
    _: KW_ONLY
    max_tokens: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    n: int = 1
    score: bool = False  # Generate nothing, and want the logits before each token but the first.
    score_prompt: bool = False  # Score the prompt as `score` does, once, and then generate.
    pools: bool = False  # Its one token stands for a vector, and does not count as generated.
    cache_salt: bytes = b""  # Pages are shared only between requests with the same salt.
    arrival: float = 0.0  # In seconds, on the clock that `plan` is given.
    ttft_ms: float | None = None
    tbt_ms: float | None = None
    priority: int = 0  # Lower goes first.
    user: str | None = None
    adapter: str | None = None  # It goes into page hashes, so it must stand for the content.
    # For a request that began elsewhere: its unfinished choices, with what each has generated.
    resumed: Mapping[int, Sequence[int]] | None = None
    images: Sequence[LlmImage] = ()  # In the order of their tokens.

    @property
    def choices(self) -> Mapping[int, Sequence[int]]:
        """The choices to run, each with the tokens that it has already generated."""
        return self.resumed or dict.fromkeys(range(self.n), ())


@dataclass(frozen=True, slots=True)
class PendingToken:
    """A token that is not back yet: the one that the previous task samples from these logits."""

    index: int  # Among all the logits of that task.


class LlmTaskInput(NamedTuple):
    """One row of work: tokens to compute, from a position on, in these pages."""

    task_id: Hashable  # Its request's id.
    tokens: tuple[int | PendingToken, ...]
    start_position: int
    pages: Sequence[int]  # All the sequence's, from position 0. Not to be changed.
    num_logits: int = 0  # For that many of the last tokens.
    choice: int = 0
    adapter: str | None = None


class RowState(NamedTuple):
    """Where a row's recurrent layers keep their state."""

    slot: int  # Read before the row, unless that starts at position 0, and written after it.
    # Each is the index of one of the row's tokens, and a slot that gets the state after that token.
    saves: tuple[tuple[int, int], ...] = ()


class Location(NamedTuple):
    """Where a page is. Window pages or state slots are numbered after the tier's full pages."""

    tier: Literal["device", "host", "disk"]
    page: Any  # An id, or on disk the page's hash.


class Transfer(NamedTuple):
    """A page to copy. From a place on disk to itself, it only marks the page as just used."""

    source: Location
    destination: Location


@dataclass(frozen=True, eq=False)
class Load:
    """Pages to read from disk, in order, up to the first that is not there.

    With `last_only`, only the last one that is there is read. Those before it count as arrived.
    """

    transfers: tuple[Transfer, ...]
    last_only: bool = False


@dataclass(frozen=True, eq=False)
class LlmTask:
    """One step's work. The runner does the transfers in order, starts the loads, and runs the rows.

    Before the rows it runs the encoder's stages, in order. A task with none of the four is false.
    """

    rows: tuple[LlmTaskInput, ...] = ()
    transfers: tuple[Transfer, ...] = ()
    loads: tuple[Load, ...] = ()
    preempted: tuple[Hashable, ...] = ()  # For information: the requests preempted for this task.
    # For each row, if the model has window layers: its table in the window pool, from position 0.
    # Entries that have left the window mean nothing. Without these, rows use their `pages` there.
    window_pages: tuple[Sequence[int], ...] = ()
    # For each row, if the model has recurrent layers. Without these, row `n` uses slot `n`.
    states: tuple[RowState, ...] = ()
    encoder_stages: tuple[EncoderStage, ...] = ()
    # For each row, if any has images: those that start in it, after the last that starts before it.
    images: tuple[tuple[ImageSpan, ...], ...] = ()
    dropped_images: tuple[bytes, ...] = ()  # The keys of features that no later task reads.

    def __bool__(self) -> bool:
        return bool(self.rows or self.transfers or self.loads or self.encoder_stages)

    @property
    def entry_point(self) -> str:
        """The one that a CPU runs. A GPU uses `decode` for any task of up to 16 tokens."""
        return "decode" if all(len(row.tokens) == 1 for row in self.rows) else "prefill"


class Event(NamedTuple):
    """A token that a choice has generated or scored."""

    task_id: Hashable
    choice: int
    token: int
    finish_reason: str | None
    pick: int  # The same as `logit_index`.
    cached_tokens: int = 0  # Of the request's prompt.

    @property
    def logit_index(self) -> int:
        """Which of the task's logits the token came from, counting through all its rows."""
        return self.pick

    @property
    def is_prompt(self) -> bool:
        """Whether it scores one of the prompt's tokens for `score_prompt`."""
        return False


class PromptEvent(Event):
    """An event of `score_prompt`. It is a subclass so that an event stays a tuple of six."""

    __slots__ = ()

    @property
    def is_prompt(self) -> bool:
        return True


@dataclass
class Stats:
    """Totals since the scheduler was made."""

    steps: int = 0
    preemptions: int = 0
    swapped_pages: int = 0
    prefill_tokens: int = 0  # Tokens recomputed after a preemption count again.
    decode_tokens: int = 0
    cached_tokens: int = 0
    host_hit_pages: int = 0
    disk_hit_pages: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # Of those drafted.
    encoded_images: int = 0  # Each tile of an image counts.
