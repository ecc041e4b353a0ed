"""The scheduler's state for each request, and for each of its choices."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from sharkrun.scheduling.tasks import LlmImage, LlmRequest
from sharkrun.scheduling.tokens import Tokens

MAX_SKIPS = 16  # How many times in a row anything can be passed over, whatever the policy.
MAX_SETBACKS = 3  # See `Sequence.is_stuck`.
STATES = ("waiting", "preempted", "swapped", "prefilling", "decoding")


class PartialPage(NamedTuple):
    """A partly filled page. It is copied and never shared, since its user will write to it."""

    end: int  # The position in the sequence up to which it is filled.
    hash: bytes


@dataclass(eq=False, slots=True)
class UserUsage:
    """How much has been computed for a user. It is kept while they have requests."""

    num_tokens: int = 0
    num_requests: int = 0
    num_slots: int = 0  # How many of their sequences are admitted.


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """A request, the sequences of its unfinished choices, and what they share."""

    request: LlmRequest
    usage: UserUsage
    prompt: list[int]  # The tokens that every choice feeds in first.
    size: int  # The prompt's length, plus the most tokens that all the choices could generate.
    root_hash: bytes  # The parent of the first page's hash.
    is_private: bool  # It shares no pages with other requests, and leaves none in the cache.
    images: list[LlmImage] = field(default_factory=list)  # Their keys cover `root_hash` too.
    choices: dict[int, Sequence] = field(default_factory=dict)
    num_slots: int = 0  # How many of its choices are admitted.
    scorer: Sequence | None = None  # The choice that scores the prompt. The others wait for it.
    cached_tokens: int | None = None  # The prefix hit of its first admission.

    prompt_hashes: list[bytes] = field(default_factory=list)  # Of full pages, filled on demand.
    # The prompt's pages that its choices found cached. The group holds one reference to each.
    shared_pages: array[int] = field(default_factory=lambda: array("i"))
    # For each length, how many admitted choices start with that many of the shared pages.
    share_counts: dict[int, int] = field(default_factory=dict)
    # The choices are the same up to the prompt's last token. This is the page where they part.
    fork_page: PartialPage | None = None
    awaited_hash: bytes | None = None  # The page of the prompt that a choice last waited for.
    private_hashes: set[bytes] = field(default_factory=set)  # Evicted when the request ends.


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice of a request: its tokens, how far they are computed, and its pages."""

    group: SequenceGroup
    request: LlmRequest
    choice: int
    submit_order: int
    tokens: Tokens
    length: int  # Of `tokens`.
    max_length: int
    first_logit: int  # The first position whose logits have still to be delivered.
    # Set at its first admission, and never 0 after that. When pages run out, the highest is
    # preempted. That leaves it as it is, but cutting in and being displaced change it.
    admit_order: int = 0
    planned: int = 0  # Tokens that are computed, or in a task in flight.
    computed: int = 0  # Tokens whose keys and values are in its pages.
    epoch: int = 0  # Goes up whenever it loses its pages, which voids its rows in flight.
    # Where its next token will come from: the number of a task, and which logits of that task.
    pending_task: int | None = None
    pending_logit_index: int = 0
    has_cut_in: bool = False  # It was last admitted for fairness, and not in the policy's order.
    num_displaced: int = 0  # While it waits: how many tokens it had computed when displaced.
    num_skips: int = 0  # Steps in a row in which its prompt got no chunk, or it got no page.
    # Only for a model with window or recurrent layers: `first_logit` and `computed` at its last
    # admission, and how many times it has come back no further on, since it last delivered a token.
    resumed_logit: int = -1
    resumed_at: int = 0
    num_setbacks: int = 0

    # Its page table. Rows in flight share it, so it is replaced and never changed in place.
    pages: array[int] = field(default_factory=lambda: array("i"))
    num_shared: int = 0  # How many of the first pages are the group's `shared_pages`.
    output_hashes: list[bytes] = field(default_factory=list)  # Those after `prompt_hashes`.
    num_published: int = 0  # How many of its pages have been offered to the prefix cache.
    # The pages that it is going to compute and that others may wait for, as an ordered set.
    pending_hashes: dict[bytes, None] = field(default_factory=dict)
    swapped_pages: list[int] = field(default_factory=list)  # On the host, held until it returns.
    saved_partial: PartialPage | None = None  # Its last page, if that was cached as it left.

    @property
    def num_unplanned(self) -> int:
        return self.length - self.planned

    @property
    def num_generated(self) -> int:
        return len(self.tokens.output)

    @property
    def is_admitted(self) -> bool:
        return bool(self.pages)

    is_seated = is_admitted  # Its name in `Progress`, which policies read.

    @property
    def is_stuck(self) -> bool:
        """Whether it keeps losing all its work. It is then not displaced before its next token."""
        return self.num_setbacks >= MAX_SETBACKS and self.first_logit == self.resumed_logit

    def note_resume_point(self) -> None:
        """Counts a setback if it has been admitted no further on than the last time."""
        if self.first_logit != self.resumed_logit:
            self.num_setbacks = 0
        elif self.computed <= self.resumed_at:
            self.num_setbacks += 1
        self.resumed_logit = self.first_logit
        self.resumed_at = self.computed

    @property
    def state(self) -> str:
        if self.is_admitted:
            return "decoding" if self.num_generated and self.num_unplanned <= 1 else "prefilling"
        if self.swapped_pages:
            return "swapped"
        return "preempted" if self.admit_order else "waiting"
