"""Keeps any request or user from holding all the slots or pages, whatever the policy.

A slot is a place among the admitted sequences. Three rules let a waiting sequence *cut in*: it is
admitted out of the policy's order, and others are preempted for it if there is no room.

- Fair shares. It displaces a sequence of worse priority, or one whose user holds at least two
  more slots than its own. Between one user's requests, their own slots count.
- Short turns. The smallest waiting request displaces ones many times its size.
- Round robin. When the queue stands still, the next request in a round displaces any.

The last two give it a *turn*, in which it cannot be displaced in return. A displaced sequence's
pages stay in the prefix cache, so it computes again only what was evicted meanwhile. Such
losses build up a debt of useful work, and until that is paid, costly displacements are put off.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from sharkrun.scheduling.decode import DecodeScheduler
from sharkrun.scheduling.fair_queue import TURN_TOKENS
from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.prefill import ChunkedPrefillScheduler
from sharkrun.scheduling.sequences import MAX_SKIPS, Sequence, SequenceGroup, UserUsage
from sharkrun.scheduling.tasks import Stats

SHORT_RATIO = 8  # A request is short beside one that is this many times its size.
ROUND_STEPS = 64  # How long the queue may stand still.
MAX_ROUND_STEPS = 1024  # The same, while turns are costing work.
_SHORT_SHARE = 8  # Short turns take at most one slot in this many, or else one.
_WORK_PER_LOST = 16  # Tokens to compute for each one that was lost, before risking more.
_MAX_CLAIMS = 16  # For fair shares, in one step.
_FEW_TOKENS = 256  # About a step's worth.
_RECHECK_STEPS = 4  # How often the rules are tried while nothing arrives or leaves.
# When pages run out, the lowest `admit_order` is safest. Each rule counts down from its own start.
_SHARE_ORDER, _ROUND_ORDER, _SHORT_ORDER = 0, -(2**60), -(2**61)


class _Turn(NamedTuple):
    start_step: int
    end_logit: int  # It is over when the sequence's `first_logit` gets here.
    is_short: bool


class _Holder(NamedTuple):
    """An admitted sequence, and the slots that its user and its request hold up to and with it."""

    sequence: Sequence
    user_slots: int
    request_slots: int


class Fairness:
    def __init__(
        self,
        prefill: ChunkedPrefillScheduler,
        decode: DecodeScheduler,
        cache: PageCache,
        num_slots: int,
        displace: Callable[[Sequence, bool], None],
    ) -> None:
        """`displace` preempts a sequence, and is told whether its pages are wanted too."""
        self._prefill = prefill
        self._decode = decode
        self._cache = cache
        self._num_slots = num_slots
        self._displace = displace
        self._queue = prefill.fair_queue
        self._turns: dict[Sequence, _Turn] = {}
        self._num_cut_ins = 0
        self._retry_steps: dict[Sequence, int] = {}  # Of those for whom no room could be made.
        self._last_short_turn = -ROUND_STEPS  # A step, like the next two.
        self._last_round_turn = -ROUND_STEPS
        self._next_in_round_since = 0
        self._next_in_round: SequenceGroup | None = None
        self._num_computed = 0  # Tokens, since the start.
        self._debt = 0  # Tokens to compute before more work may be put at risk.

    def enforce(self, step: int, stats: Stats) -> None:
        """Lets in the waiting sequences that the rules favour."""
        queue = self._queue
        queue.step = step
        num_computed = stats.prefill_tokens + stats.decode_tokens
        self._debt = max(self._debt - (num_computed - self._num_computed), 0)
        self._debt += _WORK_PER_LOST * queue.num_lost_tokens
        self._num_computed = num_computed
        queue.num_lost_tokens = 0
        has_changed = queue.update()
        if not self._prefill.may_admit:
            self._next_in_round = None
            self._debt = 0
            self._retry_steps.clear()
            return
        if not has_changed and step % _RECHECK_STEPS:
            return
        self._turns = {
            each: turn for each, turn in self._turns.items() if each.first_logit < turn.end_logit
        }
        self._retry_steps = {each: at for each, at in self._retry_steps.items() if at > step}

        rules = [self._give_short_turns, self._give_round_turn]
        if self._last_round_turn < self._last_short_turn:  # So that neither starves the other.
            rules.reverse()
        for rule in (*rules, self._even_out_shares):
            rule()

    def end_turn(self, sequence: Sequence) -> None:
        self._turns.pop(sequence, None)

    # Fair shares

    def _even_out_shares(self) -> None:
        for _ in range(_MAX_CLAIMS):
            if not (self._prefill.may_admit and self._claim_share()):
                return

    @property
    def _are_slots_scarce(self) -> bool:
        return 2 * len(self._queue.admitted) >= self._num_slots

    def _claim_share(self) -> bool:
        """Admits one sequence that is owed a slot. False if there is none."""
        head = self._prefill.peek()
        neediest = self._queue.neediest()
        if neediest.request.priority < head.request.priority and self._fits(head):
            return False  # The head has been overtaken too often.
        # When slots are scarce, one given to the head would only have to be taken back.
        if self._is_owed(neediest, _as_holder(head, num_more=int(self._are_slots_scarce))):
            claimants = [neediest]
        else:
            claimants = [each for each in dict.fromkeys([head, neediest]) if not self._fits(each)]
        for sequence in claimants:
            if self._would_get_chunks(sequence):
                victims = [] if self._fits(sequence) else self._over_their_share(sequence)
                if self._cut_in(sequence, victims, _SHARE_ORDER):
                    return True
        return False

    def _is_owed(self, sequence: Sequence, holder: _Holder) -> bool:
        """Whether a waiting sequence has a better right to a slot than its holder."""
        own = sequence.group
        other = holder.sequence.group
        if own.request.priority != other.request.priority:
            return own.request.priority < other.request.priority
        if own.usage is other.usage:
            lead = 0 if own is other else holder.request_slots - own.num_slots
        else:
            lead = holder.user_slots - own.usage.num_slots
        if lead < 2:
            return False
        # While most slots are free, the policy's order holds for a while.
        return self._are_slots_scarce or self._queue.steps_waited(sequence) >= MAX_SKIPS

    def _over_their_share(self, sequence: Sequence) -> list[Sequence]:
        """Returns the sequences that it may displace for its share, in order."""
        own = sequence.group
        priority = own.request.priority
        # Usually there are none, which this finds out without sorting.
        if not any(
            each.request.priority > priority
            or each.group.num_slots > own.num_slots + 1
            or each.group.usage.num_slots > own.usage.num_slots + 1
            for each in self._queue.admitted
        ):
            return []
        holders = [each for each in self._holders() if each.sequence not in self._turns]
        victims = [each.sequence for each in holders if self._is_owed(sequence, each)]
        is_cheap = not own.usage.num_slots and sequence.length <= _FEW_TOKENS
        if self._debt and not (is_cheap or self._cache.fits(sequence)):
            return [each for each in victims if each.request.priority > priority]
        return victims

    def _would_get_chunks(self, sequence: Sequence) -> bool:
        """Whether its prompt would advance soon, given the others that have cut in."""
        priority = sequence.request.priority
        ahead = [
            each.num_unplanned
            for each in self._prefill.chunking
            if each.has_cut_in and each.request.priority <= priority
        ]
        return sum(ahead) < _FEW_TOKENS or 2 * sequence.length <= min(ahead)

    # Turns

    def _give_short_turns(self) -> None:
        while self._prefill.may_admit and (sequence := self._queue.shortest()):
            if self._queue.steps_waited(sequence) < MAX_SKIPS or not self._try_short_turn(sequence):
                return

    def _try_short_turn(self, sequence: Sequence) -> bool:
        step = self._queue.step
        long_size = SHORT_RATIO * sequence.group.size
        peers = [
            each
            for each, turn in self._turns.items()
            if turn.is_short and each.group.size < long_size
        ]
        if len(peers) >= max(self._num_slots // _SHORT_SHARE, 1):
            return False
        # It goes ahead of a better priority too, but not often.
        may_invert = step - self._last_short_turn >= 2 * MAX_SKIPS
        priority = sequence.request.priority
        if not may_invert and self._queue.neediest().request.priority < priority:
            return False

        def must_yield(other: Sequence) -> bool:
            is_better = other.request.priority < priority
            if other.group.size < long_size or (is_better and not may_invert):
                return False
            return other not in self._turns or step - self._turns[other].start_step >= MAX_SKIPS

        victims = []
        if self._fits(sequence):
            head = self._prefill.peek()
            in_the_way = self._prefill.chunking if self._fits(head) else self._queue.admitted
            if not any(map(must_yield, [head, *in_the_way])):
                return False
        elif any(map(must_yield, self._queue.admitted)):
            victims = [each.sequence for each in self._holders() if must_yield(each.sequence)]
        if not self._cut_in(sequence, victims, _SHORT_ORDER):
            return False
        self._last_short_turn = step
        self._begin_turn(sequence, is_short=True)
        return True

    def _give_round_turn(self) -> None:
        queue = self._queue
        sequence = queue.next_in_round()
        group = sequence.group if sequence else None
        if group is not self._next_in_round:
            self._next_in_round = group
            self._next_in_round_since = queue.step
        patience = MAX_ROUND_STEPS if self._debt else ROUND_STEPS
        is_due = queue.step - self._next_in_round_since >= patience
        is_running = any(not turn.is_short for turn in self._turns.values())
        if not (sequence and is_due) or is_running:
            return

        victims = []
        if not self._fits(sequence):
            victims = [
                each.sequence for each in self._holders() if each.sequence not in self._turns
            ]
        if not self._cut_in(sequence, victims, _ROUND_ORDER):
            return
        self._last_round_turn = queue.step
        self._next_in_round = None
        self._begin_turn(sequence, is_short=False)
        # If the cache cannot keep all who were preempted, each turn wastes work. Space them out.
        if 2 * queue.num_preempted_tokens > self._cache.device.num_free * self._cache.page_size:
            self._debt += _WORK_PER_LOST * sum(each.num_displaced for each in victims)

    def _begin_turn(self, sequence: Sequence, is_short: bool) -> None:
        if sequence.is_admitted:  # It may be waiting for a prefix instead.
            end_logit = sequence.length - 1 + TURN_TOKENS
            self._turns[sequence] = _Turn(self._queue.step, end_logit, is_short)

    # Making room

    def _fits(self, sequence: Sequence) -> bool:
        return len(self._queue.admitted) < self._num_slots and self._cache.fits(sequence)

    def _holders(self) -> list[_Holder]:
        """Returns the sequences that could be displaced, from the one with least right to a slot.

        That is by priority, then by the slots of the user and of the request. Of a request's
        choices the newest goes first, and of equal requests the one that has run longest.
        """
        running = {*self._decode.running, *self._prefill.chunking}  # Not those that are loading.
        request_slots = Counter[SequenceGroup]()
        ranked = []
        for sequence, step in self._queue.admitted.items():
            request_slots[sequence.group] += 1
            ranked.append((sequence, request_slots[sequence.group], step))
        ranked.sort(key=lambda each: (each[0].request.priority, each[1], -each[2]))

        user_slots = Counter[UserUsage]()
        holders = []
        for sequence, num_of_request, _ in ranked:
            user = sequence.group.usage
            user_slots[user] += 1
            if sequence in running and not sequence.is_stuck:
                holders.append(_Holder(sequence, user_slots[user], num_of_request))
        holders.sort(key=lambda each: (each.sequence.request.priority, each.user_slots))
        return holders[::-1]

    def _cut_in(self, sequence: Sequence, victims: list[Sequence], first_order: int) -> bool:
        """Takes it out of the queue, displacing the first few victims, or else changes nothing."""
        if not self._fits(sequence) and (not victims or sequence in self._retry_steps):
            return False
        if self._prefill.await_prefix(sequence):
            self._queue.update()
            return True
        num_for_pages = self._cache.count_victims(sequence, victims)
        if num_for_pages is None:
            self._retry_steps[sequence] = self._queue.step + MAX_SKIPS
            return False
        num_for_slot = len(self._queue.admitted) + 1 - self._num_slots
        for victim in victims[: max(num_for_pages, num_for_slot)]:
            victim.num_displaced = victim.computed
            self._displace(victim, num_for_pages > 0)
        self._num_cut_ins += 1
        is_admitted = self._prefill.cut_in(sequence, first_order - self._num_cut_ins)
        self._queue.update()
        return is_admitted


def _as_holder(sequence: Sequence, num_more: int) -> _Holder:
    group = sequence.group
    return _Holder(sequence, group.usage.num_slots + num_more, group.num_slots + num_more)
