"""The scheduler that callers use: submit, cancel, plan, commit.

A sequence moves through three places, and preemption sends it back to the first:

    waiting queue ──admit──▶ prefill (in chunks) ──last chunk──▶ decode (a token a step)
"""

import hashlib
import itertools
from collections import abc, deque
from collections.abc import Hashable
from operator import attrgetter
from typing import Protocol

from sharkrun.errors import SharkrunError, require, require_integer
from sharkrun.scheduling.cache_specs import CacheSpec, keeps_nothing, require_paged
from sharkrun.scheduling.checked_policy import CheckedPolicy, Rank
from sharkrun.scheduling.costs import CostModel
from sharkrun.scheduling.decode import DecodeScheduler
from sharkrun.scheduling.drafts import Decoding, StepCosts
from sharkrun.scheduling.fairness import Fairness
from sharkrun.scheduling.image_encoder import IMAGE_CACHE_TOKENS, ImageEncoder, keyed
from sharkrun.scheduling.lora_rotation import LoraRotation
from sharkrun.scheduling.no_cache import NoCache
from sharkrun.scheduling.page_hashes import partial_page
from sharkrun.scheduling.pages import PageCache
from sharkrun.scheduling.plan import Plan
from sharkrun.scheduling.policies import Policy, Step
from sharkrun.scheduling.prefill import ChunkedPrefillScheduler
from sharkrun.scheduling.sequences import MAX_SKIPS, STATES, Sequence, SequenceGroup, UserUsage
from sharkrun.scheduling.state_cache import StateCache
from sharkrun.scheduling.tasks import Drafts, Event, LlmRequest, LlmTask, Load, PromptEvent, Stats
from sharkrun.scheduling.tiered_pool import PoolSize
from sharkrun.scheduling.tokens import Tokens
from sharkrun.scheduling.window_cache import WindowCache, WindowShape

Results = abc.Sequence[abc.Sequence[int]]  # For each row, a token for each logit that it wanted.
_DEFAULT_COSTS = StepCosts(1.0, 0.25)  # Used until steps of two sizes have been timed.
_NUM_LOGITS = attrgetter("num_logits")
_PROMPT_SHARE = 8  # However many decodes there are, they leave prompts one part in this many.
_new_tuple = tuple.__new__  # Twice as fast as a named tuple's own constructor.


class Runner(Protocol):
    """Anything that can compute a task, for `Scheduler.run`."""

    def run(self, task: LlmTask) -> Results: ...


class Scheduler:
    """Batches requests continuously. `plan` says what to run, and `commit` takes the results."""

    def __init__(
        self,
        *,
        num_pages: int,
        page_size: int = 16,
        max_context: int = 2**31,
        token_budget: int = 256,
        max_sequences: int = 256,
        max_chunked: int = 2,
        policy: str | Policy = "decode-first",
        preempt: str = "recompute",
        prefix_cache: bool = True,
        host_pages: int = 0,
        disk: bool = False,
        max_adapters: int = 8,
        cache_specs: abc.Sequence[CacheSpec] = (),
        window: int = 0,
        window_pages: int | None = None,
        state_slots: int = 0,
        image_block: int = 0,
        image_cache_tokens: int = IMAGE_CACHE_TOKENS,
    ) -> None:
        """A model with a pool of window pages sets `window`, and a recurrent one `state_slots`.

        An encoder, whose `cache_specs` keep nothing, has no pages and computes each prompt whole.
        One in which an image's tokens all see each other sets `image_block` to the most that an
        image has. No chunk then ends inside an image, so a step may exceed its budget by that many.
        """
        require_paged(cache_specs)
        self._is_encoder = keeps_nothing(cache_specs)
        require_integer("num_pages", num_pages, 0 if self._is_encoder else 1, 2**31)
        require_integer("page_size", page_size, 1, 2**31)
        require_integer("max_context", max_context, 1, 2**31)
        require_integer("token_budget", token_budget, 1, 2**31)
        require_integer("max_sequences", max_sequences, 1, 2**31)
        require_integer("max_chunked", max_chunked, 1, 2**31)
        require_integer("max_adapters", max_adapters, 1, 2**31)
        require_integer("host_pages", host_pages, 0, 2**31)
        require_integer("window", window, 0, 2**31)
        require_integer("state_slots", state_slots, 0, 2**31)
        require_integer("image_block", image_block, 0, 2**31)
        require_integer("image_cache_tokens", image_cache_tokens, 0, 2**31)
        require(not (window and state_slots), "state_slots", state_slots, "0 if there is a window")
        require(preempt in ("recompute", "swap"), "preempt", preempt, "recompute or swap")

        self.stats = Stats()
        self.num_pages = num_pages
        self.num_host_pages = host_pages
        self.capacity = min(max_context, num_pages * page_size)  # The longest prompt.

        self._policy = CheckedPolicy(policy)
        self._max_context = max_context
        self._token_budget = token_budget
        self._swaps_on_preemption = preempt == "swap"
        self._has_prefix_cache = prefix_cache

        common = PoolSize(num_pages, host_pages), page_size, disk, self.stats
        self._cache: PageCache
        if self._is_encoder:
            self._cache = NoCache(page_size, self.stats)
            self.capacity = max_context
        elif window:
            shape = WindowShape.of(window, page_size, token_budget + image_block)
            window_pages = shape.default_pool(num_pages) if window_pages is None else window_pages
            least = shape.least_pool(-(-self.capacity // page_size))
            require_integer("window_pages", window_pages, least, 2**31)
            self._cache = WindowCache(*common, window_pages, shape)
        elif state_slots:
            self._cache = StateCache(*common, state_slots)
        else:
            self._cache = PageCache(*common)
        # No more than the budget, so that every admitted sequence can advance in every step.
        self._max_admitted = min(max_sequences, token_budget, self._cache.max_admitted)
        self._lora_rotation = LoraRotation(max_adapters)
        self._image_block = image_block
        self._encoder = ImageEncoder(image_cache_tokens, image_block > 0, self.stats)
        allows = self._lora_rotation.allows
        self._prefill = ChunkedPrefillScheduler(
            self._cache, max_chunked, self._rank, allows, self.stats, self._encoder
        )
        self._decode = DecodeScheduler(self._cache, self._preempt_newest)
        self._fairness = Fairness(
            self._prefill, self._decode, self._cache, self._max_admitted, self._displace
        )
        self._costs = CostModel()
        self._step = Step(0.0, token_budget, (), (), self._costs)  # What the policy is shown.

        self._groups: dict[Hashable, SequenceGroup] = {}  # By task id.
        self._usage_by_user: dict[str | None, UserUsage] = {}
        self._paused: set[SequenceGroup] = set()
        self._in_flight: deque[tuple[LlmTask, Plan]] = deque()  # Planned, not yet committed.
        self._preempted: list[Hashable] = []  # Since the last task.
        self._serial_numbers = itertools.count()
        self._num_tasks = 0
        self._num_lora_requests = 0
        self._num_image_requests = 0

    # A step

    def plan(self, now: float = 0.0, drafts: Drafts | None = None) -> LlmTask:
        """Chooses the tokens that the next step computes, at most `token_budget` of them.

        The task has a row for each sequence that advances: a chunk of its prompt, or one token
        and any draft if it is decoding. The task is false if there is nothing to do. It may be
        planned while earlier tasks are still running. `now` is for the policy, and `drafts` are
        speculative tokens.
        """
        plan = Plan(self._num_tasks)
        # The policy ranks sequences during admission, before the step's lists are known.
        self._step = Step(now, self._token_budget, (), (), self._costs)

        # 1. If a waiting request is being treated unfairly, preempt others and let it cut in.
        self._prefill.begin_step()
        self._fairness.enforce(self._num_tasks, self.stats)

        # 2. Find the decoding sequences that can take a token. One whose last page is full gets
        #    a new page, and if none is free, the newest sequence is preempted.
        decodes = self._decode.ready(plan)
        if self._num_lora_requests:
            decodes = self._rotate_adapters(decodes)

        # 3. Admit waiting sequences. Each gets pages for its prompt, and skips any cached prefix.
        max_prefilling = self._max_admitted - len(self._decode.running)
        self._prefill.admit(max_prefilling)

        # 4. Ask the policy how much of the token budget goes to prompts.
        prompts = tuple(self._prefill.allowed())
        self._step = Step(now, self._token_budget, decodes, prompts, self._costs)
        prompt_budget = self._prompt_budget(len(decodes))

        # 5. Add chunks of prompts, and the vision tower's work for their images. Decodes get the
        #    rest of the budget, and drafts what they leave.
        prefilled = self._prefill.fill(plan, prompt_budget, max_prefilling)
        plan.num_prefill_tokens = plan.num_tokens
        spent = min(plan.num_tokens + plan.encoder_cost, prompt_budget)
        self._decode.fill(plan, decodes, self._token_budget - spent, drafts or {})

        # 6. Give the rows their window pages or state slots, if the model has such layers.
        self._cache.prepare_rows(plan)
        if self._num_image_requests:
            self._encoder.finish_plan(plan, self._prefill.chunking)

        # 7. A sequence whose prompt ends in this step decodes from the next.
        for sequence in prefilled:
            self._decode.add(sequence)
        if self._num_lora_requests:
            self._lora_rotation.end_step(plan.rows)
        return self._issue(plan)

    def commit(self, task: LlmTask, results: Results, seconds: float = 0.0) -> list[Event]:
        """Takes the results of the oldest task in flight, and returns an event for each new token.

        Full pages enter the prefix cache, and a sequence that has finished releases its pages.
        `seconds` is how long the task took, if that is known.
        """
        if not task:
            return []
        plan = self._retire(task, results)
        if seconds > 0 and task.rows:
            self._costs.observe(plan.num_tokens + plan.encoder_cost, plan.num_attended, seconds)

        events: list[Event] = []
        page_size = self._cache.page_size
        logit_index = 0  # The task's logits are numbered through all its rows.
        rows = zip(task.rows, plan.owners, plan.epochs, results, strict=True)
        for row, sequence, epoch, sampled in rows:
            length = sequence.length
            request = sequence.request
            if sequence.epoch != epoch:
                pass  # It was cancelled or preempted after this row was planned.
            elif sequence.computed + 1 != length or request.score:
                events += self._commit_chunk(sequence, len(row.tokens), sampled, logit_index)
            elif (
                len(sampled) > 1
                or (token := sampled[0]) in request.stop_tokens
                or length + 1 >= sequence.max_length
            ):
                events += self._commit_decode(sequence, row.tokens[1:], sampled, logit_index)
            else:
                # Nearly every row: `_commit_decode` with no draft and no end, inlined for speed.
                sequence.computed = sequence.first_logit = length
                sequence.length = length + 1
                sequence.tokens.output.append(token)
                if not length % page_size or sequence.pending_hashes:
                    self._cache.publish(sequence)
                cached = sequence.group.cached_tokens
                fields = request.task_id, sequence.choice, token, None, logit_index, cached
                events.append(_new_tuple(Event, fields))
            logit_index += len(sampled)
        return events

    def loaded(self, load: Load, count: int) -> None:
        """Reports, once for each load and at any time, how many of its first pages arrived."""
        self._prefill.loaded(load, count)

    def run(self, runner: Runner) -> list[Event]:
        """Runs everything that has been submitted to its end. Loads count as misses."""
        events = []
        while task := self.plan():
            events += self.commit(task, runner.run(task))
            for load in task.loads:
                self.loaded(load, 0)
        return events

    # Requests

    def check(self, request: LlmRequest) -> None:
        """Refuses a request that could never run. It reads no state, so any thread may call it."""
        num_resumed = max(map(len, (request.resumed or {}).values()), default=0)
        length = len(request.prompt) + num_resumed
        if length == 0:
            raise SharkrunError("the prompt is empty")
        if length == 1 and request.score:
            raise SharkrunError("scoring needs two tokens")
        if length > self._max_context:
            raise SharkrunError(
                f"the prompt has {length} tokens, but the context holds {self._max_context}: "
                "shorten it"
            )
        if length > self.capacity:
            raise SharkrunError(
                f"the prompt has {length} tokens, but the pool holds {self.capacity} "
                f"({self.num_pages} pages of {self._cache.page_size}): shorten it, or raise --pages"
            )
        require_integer("n", request.n, 1, 2**16)
        if self._is_encoder and (request.max_tokens != 1 or request.score or request.score_prompt):
            raise SharkrunError("an encoder gives one result for a prompt: set max_tokens to 1")
        self._check_images(request)
        if request.max_tokens is not None:
            require_integer("max_tokens", request.max_tokens, 1, 2**63)

    def submit(self, request: LlmRequest) -> None:
        """Puts a sequence for each of the request's choices in the waiting queue."""
        self.check(request)
        if request.task_id in self._groups:
            raise SharkrunError(f"request {request.task_id!r} is already running")
        group = self._new_group(request)
        for choice, generated in request.choices.items():
            sequence = self._new_sequence(group, choice, generated)
            group.choices[choice] = sequence
        if len(group.choices) > 1 and not request.score and self._cache.has_partial_pages:
            end = len(request.prompt) - 1
            group.fork_page = partial_page(sequence, end, self._cache.page_size)
        can_score = len(request.prompt) > 1 and not any(request.choices.values())
        if request.score_prompt and not request.score and can_score:
            group.scorer = group.choices[min(group.choices)]
            group.scorer.first_logit = 0
        try:
            self._enqueue(group)
        except SharkrunError:  # The policy has failed.
            self.cancel(request.task_id)
            raise

    def cancel(self, task_id: Hashable, choice: int | None = None) -> None:
        """Ends a request, or one of its choices. What has already ended is left alone."""
        group = self._groups.get(task_id)
        if group and choice is None:
            group.scorer = None
            for sequence in list(group.choices.values()):
                self._finish(sequence)
        elif group and choice in group.choices:
            self._finish(group.choices[choice])

    def pause(self, task_id: Hashable) -> None:
        """Takes a request out until `resume`, for a reader that has fallen behind.

        It keeps no slot and holds no page. What it has computed stays cached until it is evicted.
        """
        group = self._groups.get(task_id)
        if group and group not in self._paused:
            self._paused.add(group)
            for sequence in group.choices.values():
                self._cache.save_partial(sequence)
                self._release(sequence)
                self._cache.release_swapped(sequence)

    def resume(self, task_id: Hashable) -> None:
        """Puts a paused request back in the waiting queue."""
        group = self._groups.get(task_id)
        if group and group in self._paused:
            self._paused.remove(group)
            self._enqueue(group)

    def restart(self) -> None:
        """Requeues everything, for a runner that lost its memory and its tasks and loads."""
        for group in self._groups.values():
            for sequence in group.choices.values():
                self._release(sequence)
                self._cache.forget_saved(sequence)
        self._cache.clear()
        self._encoder.clear()
        self._in_flight.clear()
        for group in self._groups.values():
            if group not in self._paused:
                self._enqueue(group)

    # State

    @property
    def is_idle(self) -> bool:
        return not (self._groups or self._in_flight or self._cache.transfers or self._cache.loads)

    @property
    def num_free_pages(self) -> int:
        return self._cache.device.num_free

    @property
    def side_sizes(self) -> dict[str, int]:
        """The sizes of any "window" or "state" pool, and of its "window_host" or "state_host"."""
        return self._cache.side_sizes

    def page_counts(self) -> dict[str, int]:
        """Counts the pages that are in use, and those kept only for the prefix cache.

        The keys are "held" and "cached", also with "host_" or a name from `side_sizes` in front.
        """
        return self._cache.counts()

    def request_counts(self) -> dict[str, int]:
        """Counts requests by the state of each one's furthest choice. Any thread may call it."""
        counts = dict.fromkeys(STATES, 0)
        for group in list(self._groups.values()):
            states = [each.state for each in list(group.choices.values())]
            counts[max(states, key=STATES.index, default=STATES[0])] += 1
        return counts

    def decoding(self) -> tuple[list[Decoding], StepCosts]:
        """Returns the sequences that could take a draft, and what drafts cost under this load."""
        running = self._decode.running
        sequences = [Decoding(each.request.task_id, each.choice, each.tokens) for each in running]
        num_attended = sum(sequence.planned for sequence in running)
        one_token_each = self._costs.seconds(len(running), num_attended)
        two_tokens_each = self._costs.seconds(2 * len(running), 2 * num_attended)
        if not self._costs.has_varied:
            return sequences, _DEFAULT_COSTS
        return sequences, StepCosts(one_token_each, two_tokens_each - one_token_each)

    # The parts of `plan`

    def _rotate_adapters(self, decodes: list[Sequence]) -> list[Sequence]:
        """Picks the LoRA adapters that run in this step, and drops the decodes of the others."""
        self._lora_rotation.begin_step([*decodes, *self._prefill.chunking])
        return [sequence for sequence in decodes if self._lora_rotation.allows(sequence)]

    def _prompt_budget(self, num_decodes: int) -> int:
        """Returns the policy's answer, corrected so that neither prompts nor decodes starve."""
        budget = self._policy.prompt_budget(self._step)
        left_by_decodes = self._token_budget - num_decodes
        if budget >= left_by_decodes and budget:
            # Prompts get a share even of a full step, unless the policy has held them back.
            budget = max(budget, self._token_budget // _PROMPT_SHARE)
        if self._decode.is_overdue:  # Decodes that have been skipped too often come first.
            budget = min(budget, left_by_decodes)
        if budget == 0 and (self._prefill.is_overdue or num_decodes == 0):
            budget = left_by_decodes  # Never starve a prompt, or leave the step empty.
        return budget

    def _issue(self, plan: Plan) -> LlmTask:
        """Makes a task of the plan's rows and the page moves they need, and puts it in flight."""
        cache = self._cache
        task = LlmTask(
            tuple(plan.rows),
            tuple(cache.transfers),
            tuple(cache.loads),
            tuple(self._preempted),
            tuple(plan.window_pages),
            tuple(plan.states),
            tuple(plan.encoder_stages),
            tuple(plan.images),
            tuple(plan.dropped_images),
        )
        if not task:
            return task
        cache.transfers.clear()
        cache.loads.clear()
        self._preempted.clear()
        self._in_flight.append((task, plan))
        self._num_tasks += 1
        if plan.rows:
            self.stats.steps += 1
        self.stats.prefill_tokens += plan.num_prefill_tokens
        self.stats.decode_tokens += plan.num_tokens - plan.num_prefill_tokens - plan.num_drafted
        self.stats.drafted_tokens += plan.num_drafted
        return task

    def _rank(self, sequence: Sequence, user_tokens: int) -> Rank:
        return self._policy.rank(sequence, user_tokens, self._step)

    def _preempt_newest(self, requester: Sequence) -> bool:
        """Frees the pages of the newest sequence. Returns False if that is the requester itself.

        The newest has the highest `admit_order`, which a sequence keeps when it is readmitted and
        which fairness may change. If it is the requester, it waits a few steps before it gives up.
        """
        candidates = self._decode.running[-1:] + self._prefill.chunking
        victim = max(candidates, key=lambda sequence: sequence.admit_order)
        if victim is requester:
            requester.num_skips += 1
            # It waits for a page, but not for long: in the queue, it may be owed a turn.
            if requester.num_skips <= MAX_SKIPS or requester.computed < requester.planned:
                return False
        if self._swaps_on_preemption:
            self._cache.swap_out(victim)
        self._release(victim)
        self._requeue(victim)
        return victim is not requester

    def _displace(self, victim: Sequence, for_pages: bool) -> None:
        """Preempts a sequence for one that cuts in. If only its slot is wanted, nothing moves."""
        if for_pages and self._swaps_on_preemption:
            self._cache.swap_out(victim)
        else:
            self._cache.save_partial(victim)
        self._release(victim)
        self._prefill.demote(victim)
        self._requeue(victim)

    def _requeue(self, victim: Sequence) -> None:
        self._prefill.add(victim)
        self._preempted.append(victim.request.task_id)
        self.stats.preemptions += 1

    # The parts of `commit`

    def _retire(self, task: LlmTask, results: Results) -> Plan:
        """Checks that the results are those of the oldest task in flight, and returns its plan."""
        if not self._in_flight or self._in_flight[0][0] is not task:
            raise ValueError("tasks must be committed once each, in the order of planning")
        if list(map(len, results)) != list(map(_NUM_LOGITS, task.rows)):
            raise ValueError("each row needs one token for each of the logits that it wanted")
        _, plan = self._in_flight.popleft()
        return plan

    def _commit_chunk(
        self, sequence: Sequence, count: int, sampled: abc.Sequence[int], logit_index: int
    ) -> list[Event]:
        """Takes a chunk of a prompt. Unless that is scored, only its end samples a token."""
        sequence.computed += count
        self._cache.publish(sequence)
        events = []
        for index, token in enumerate(sampled, logit_index):
            is_scored = sequence.request.score or sequence.group.scorer
            accept = self._score_token if is_scored else self._append_token
            events.append(accept(sequence, token, index))
        return events

    def _commit_decode(
        self,
        sequence: Sequence,
        draft: abc.Sequence[object],
        sampled: abc.Sequence[int],
        logit_index: int,
    ) -> list[Event]:
        """Accepts sampled tokens up to the first that the draft did not predict, and that one too.

        Later ones were sampled after a wrong token, so their positions will be computed again.
        """
        events: list[Event] = []
        for token, guess in itertools.zip_longest(sampled, draft):
            sequence.computed += 1
            self._cache.publish(sequence)
            events.append(self._append_token(sequence, token, logit_index + len(events)))
            if events[-1].finish_reason or guess != token:
                break
        if draft:
            self.stats.accepted_tokens += len(events) - 1
            sequence.planned = sequence.computed
            if sequence.is_admitted:
                self._cache.end_draft(sequence)
        return events

    def _append_token(self, sequence: Sequence, token: int, logit_index: int) -> Event:
        """Adds a generated token, and finishes the sequence at its end."""
        request = sequence.request
        sequence.tokens.output.append(token)
        sequence.first_logit = sequence.length
        sequence.length += 1
        reason = None
        if token in request.stop_tokens:
            reason = "stop"
        elif sequence.length >= sequence.max_length:
            reason = "length"
        if reason:
            self._finish(sequence)
        cached = sequence.group.cached_tokens or 0
        return Event(request.task_id, sequence.choice, token, reason, logit_index, cached)

    def _score_token(self, sequence: Sequence, token: int, logit_index: int) -> Event:
        """Counts a token of the prompt as scored."""
        group = sequence.group
        task_id = sequence.request.task_id
        sequence.first_logit += 1
        is_last = sequence.first_logit == len(sequence.request.prompt) - 1
        if sequence.request.score:
            if is_last:
                self._finish(sequence)
            reason = "length" if is_last else None
            cached = group.cached_tokens or 0
            return Event(task_id, sequence.choice, token, reason, logit_index, cached)
        if is_last:
            group.scorer = None
            for other in group.choices.values():
                if other is not sequence:
                    self._prefill.add(other)
        return PromptEvent(task_id, sequence.choice, token, None, logit_index)

    # The start and the end of a sequence

    def _check_images(self, request: LlmRequest) -> None:
        first_free = 0
        for span, stage_costs, _ in request.images:
            is_inside = first_free <= span.start < span.stop <= len(request.prompt) - request.score
            require(is_inside, "images", span[:2], "in order, apart, and within the prompt")
            require_integer("an image's length", span.length, 1, self._image_block or 2**31)
            require(min(stage_costs, default=0) > 0, "stage_costs", stage_costs, "above 0")
            first_free = span.stop

    def _new_group(self, request: LlmRequest) -> SequenceGroup:
        usage = self._usage_by_user.setdefault(request.user, UserUsage())
        usage.num_requests += 1
        if request.adapter is not None:
            self._num_lora_requests += 1
        prompt = list(request.prompt)
        size = len(prompt)
        if request.score:
            prompt.pop()  # The last token, scored or generated, is never fed in.
        else:
            size += request.n * (request.max_tokens or self._max_context)
        is_private = request.score or not self._has_prefix_cache
        root_hash = self._root_hash(request, is_private)
        group = SequenceGroup(request, usage, prompt, size, root_hash, is_private)
        if request.images:
            group.images = keyed(request.images, root_hash)
            self._num_image_requests += 1
        self._groups[request.task_id] = group
        return group

    def _root_hash(self, request: LlmRequest, is_private: bool) -> bytes:
        """Starts the chain of page hashes. Only requests with equal roots can share pages."""
        if is_private:
            seed = b"own %d" % next(self._serial_numbers)
        else:
            seed = b"salt " + request.cache_salt
        if request.adapter is not None:
            seed = f"{request.adapter!a} ".encode() + seed
        return hashlib.sha256(seed).digest()

    def _new_sequence(
        self, group: SequenceGroup, choice: int, generated: abc.Sequence[int]
    ) -> Sequence:
        request = group.request
        tokens = Tokens(group.prompt, [] if request.score else list(generated))
        length = len(tokens)
        if request.score:
            max_length = 0
            first_logit = 0
        else:
            max_tokens = request.max_tokens or self.capacity
            # The last token needs no place in a page.
            max_length = min(self.capacity + 1, len(request.prompt) + max_tokens)
            first_logit = length - 1
        order = next(self._serial_numbers)
        return Sequence(group, request, choice, order, tokens, length, max_length, first_logit)

    def _enqueue(self, group: SequenceGroup) -> None:
        for sequence in group.choices.values():
            self._prefill.add(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Takes a sequence out of wherever it is, and frees its slot and its device pages."""
        self._prefill.remove(sequence)
        if sequence.is_admitted:
            self._decode.remove(sequence)
            self._fairness.end_turn(sequence)
            self._cache.release(sequence)

    def _finish(self, sequence: Sequence) -> None:
        self._cache.touch_on_disk(sequence)
        self._release(sequence)
        self._cache.forget_saved(sequence)
        group = sequence.group
        del group.choices[sequence.choice]
        if not group.choices:
            self._remove_group(group)
        elif group.scorer is sequence:
            group.scorer = next(reversed(group.choices.values()))
            group.scorer.first_logit = sequence.first_logit
            if group not in self._paused:
                self._prefill.add(group.scorer)

    def _remove_group(self, group: SequenceGroup) -> None:
        del self._groups[group.request.task_id]
        self._paused.discard(group)
        self._cache.evict_private_pages(group)
        if group.request.adapter is not None:
            self._num_lora_requests -= 1
        if group.images:
            self._encoder.forget(group)
            self._num_image_requests -= 1
        group.usage.num_requests -= 1
        if not group.usage.num_requests:
            del self._usage_by_user[group.request.user]
