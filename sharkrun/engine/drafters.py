"""Chooses the source of draft tokens, and drafts with a smaller model."""

import itertools
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sharkrun.bundle.files import VMFB, Bundle
from sharkrun.bundle.manifest import Manifest
from sharkrun.engine.lookup_drafter import LookupDrafter
from sharkrun.engine.quarantine import SequenceId
from sharkrun.engine.speculation import Drafter, Select
from sharkrun.errors import SharkrunError
from sharkrun.runtime.options import EngineOptions
from sharkrun.runtime.runner import ModelRunner, RunnerLost
from sharkrun.runtime.worker.process import open_runner
from sharkrun.scheduling import Decoding, Drafts, LlmTask, LlmTaskInput, StepCosts
from sharkrun.scheduling.drafts import Odds
from sharkrun.scheduling.page_pool import PagePool
from sharkrun.system.serial_executor import SerialExecutor

_log = logging.getLogger("sharkrun")
_PRIOR_ACCEPTANCE = 0.7  # The chance that a draft model's token is accepted, until it is measured.
_DRAFT_MEMORY_FRACTION = 0.1
_DRAFT_TOKEN_BUDGET = 256
_MAX_STRIKES = 2  # A request that was being drafted for at so many deaths gets no more drafts.


def load_drafter(options: EngineOptions, manifest: Manifest) -> Drafter | None:
    """Makes the drafter that `speculate` names.

    Call it before the main model is loaded, whose pool is sized from the memory that is left.
    """
    if options.speculate is None:
        return None
    if options.speculate == "ngram":
        return LookupDrafter()
    bundle = open_draft(options.speculate, manifest)
    draft_options = _draft_options(options, manifest, bundle.manifest)
    try:
        return ModelDrafter(open_runner(bundle, draft_options), bundle.manifest)
    except SharkrunError as error:
        raise SharkrunError(f"the draft model: {error}") from error


def open_draft(path: str | os.PathLike[str], manifest: Manifest) -> Bundle:
    """Opens a draft model's bundle, and refuses one that cannot draft for this model."""
    if not os.fspath(path).endswith(VMFB):
        raise SharkrunError(f"speculate must be ngram or a {VMFB} file, not {path!r}")
    bundle = Bundle(Path(path))
    if bundle.manifest.pooling:
        raise SharkrunError(f"{bundle.path} generates no text, so it cannot be a draft model")
    if bundle.manifest.vocab_size != manifest.vocab_size:
        raise SharkrunError(
            f"{bundle.path} has {bundle.manifest.vocab_size} tokens and the model "
            f"{manifest.vocab_size}: a draft model needs the same vocabulary"
        )
    if bundle.manifest.has_state:
        raise SharkrunError(
            f"{bundle.path} has recurrent layers, which a draft model may not have: "
            "use one with only attention, or ngram"
        )
    return bundle


def _draft_options(options: EngineOptions, main: Manifest, draft: Manifest) -> EngineOptions:
    device = None
    if draft.target.partition(":")[0] == main.target.partition(":")[0]:  # The same kind of device.
        names = (options.device or "").split(",")
        device = ",".join(names[: draft.num_devices])
    pages = None
    if options.pages:  # Room for as many tokens as the main model has.
        pages = math.ceil(options.pages * main.page_size / draft.page_size)
    return EngineOptions(
        device=device,
        threads=options.threads,
        pages=pages,
        window_pages=pages,
        memory_fraction=_DRAFT_MEMORY_FRACTION,
        token_budget=_DRAFT_TOKEN_BUDGET,
        isolate=options.isolate,
        step_timeout=options.step_timeout,
    )


@dataclass
class _DraftSequence:
    """A sequence in the draft model's cache: `num_computed` real tokens, then the last draft."""

    pages: list[int] = field(default_factory=list)
    num_computed: int = 0
    draft: list[int] = field(default_factory=list)
    acceptance: Odds = field(default_factory=lambda: Odds(_PRIOR_ACCEPTANCE))

    def roll_back_to(self, tokens: Sequence[int]) -> None:
        """Keeps the part of the last draft that matches the sequence's real tokens."""
        if self.draft and len(tokens) > self.num_computed:
            num_accepted = 0
            for guess, real in zip(self.draft, tokens[self.num_computed :], strict=False):
                self.acceptance.observe(guess == real)
                if guess != real:
                    break
                num_accepted += 1
            # The draft's last token was never fed in, so it is not in the cache.
            self.num_computed += min(num_accepted, len(self.draft) - 1)
        self.num_computed = min(self.num_computed, len(tokens) - 1)
        self.draft = []


class _DraftRow(NamedTuple):
    """A sequence's row in the draft model's next step, and how long its draft is to become."""

    row: LlmTaskInput
    sequence: _DraftSequence
    length: int


class ModelDrafter:
    """Drafts with a smaller model.

    It samples with the main model's random keys, so the two agree as often as their logits allow.
    If its runner is lost, another thread restarts that, and meanwhile there are no drafts.
    """

    def __init__(self, runner: ModelRunner, manifest: Manifest) -> None:
        self._runner = runner
        self._manifest = manifest
        self._sequences: dict[SequenceId, _DraftSequence] = {}
        # Its tasks have no window tables, so window layers keep the same pages as the others.
        self._pool = PagePool(min(runner.num_pages, runner.num_side or runner.num_pages))
        self._step_seconds = 0.0  # A moving average over its decode steps.
        self.num_restarts = 0
        self._strikes: Counter[Hashable] = Counter()  # By task id.
        self._is_available = True  # It is not after a restart has failed, or after closing.
        self._has_lost_pages = False
        self._runner_lock = threading.Lock()  # Held while drafting, and while restarting.
        self._restarter = SerialExecutor("sharkrun-draft-restart")
        runner.on_loss = lambda: self._restarter.submit(self._restart)

    def would_draft(self, sequences: Sequence[Decoding], costs: StepCosts) -> bool:
        if self._runner_lock.locked() or not self._is_available:
            return False
        return any(self._draft_length(each, costs) for each in sequences)

    def draft(self, sequences: Sequence[Decoding], costs: StepCosts, select: Select) -> Drafts:
        if not self._runner_lock.acquire(blocking=False):
            return {}
        try:
            if not self._is_available:
                return {}
            self._runner.check()
            return self._draft(sequences, costs, select)
        except RunnerLost:
            self._restarter.submit(self._restart)
            return {}
        finally:
            self._runner_lock.release()

    def forget(self, task_id: Hashable) -> None:
        self._strikes.pop(task_id, None)
        self._drop([key for key in self._sequences if key[0] == task_id])

    def interrupt(self) -> None:
        """Stops drafting, and kills a worker that keeps us waiting. Any thread may call it."""
        self._is_available = False
        self._runner.interrupt()

    def close(self) -> None:
        self.interrupt()
        self._restarter.close()
        self._runner.on_loss = lambda: None  # A reference cycle would keep the device's memory.
        self._runner.close()

    def _restart(self) -> None:
        """Runs on the restarter's thread. It may be asked for more than once for one loss."""
        with self._runner_lock:
            try:
                if self._is_available:
                    self._runner.check()
            except RunnerLost as loss:
                _log.warning("the draft model: %s: restarting it", loss)
                self._has_lost_pages = True
                try:
                    self._runner.restart()
                    self.num_restarts += 1
                except SharkrunError as error:
                    _log.warning("the draft model: %s: going on without drafts", error)
                    self._is_available = False

    def _draft(self, sequences: Sequence[Decoding], costs: StepCosts, select: Select) -> Drafts:
        running = {(each.task_id, each.choice) for each in sequences}
        self._drop([key for key in self._sequences if self._has_lost_pages or key not in running])
        self._has_lost_pages = False
        rows = self._first_rows(sequences, costs)
        try:
            while rows:
                rows = self._extend_drafts(rows, select)
        except RunnerLost:
            self._strikes.update({each.row.task_id for each in rows})
            raise
        return {key: sequence.draft for key, sequence in self._sequences.items()}

    def _first_rows(self, sequences: Sequence[Decoding], costs: StepCosts) -> list[_DraftRow]:
        """Feeds each sequence the real tokens that it lacks. A long prompt takes several steps."""
        rows = []
        budget = self._runner.token_budget
        for real in sequences:
            sequence = self._sequences.setdefault((real.task_id, real.choice), _DraftSequence())
            sequence.roll_back_to(real.tokens)
            length = self._draft_length(real, costs)
            if not (length and budget and self._reserve(sequence, len(real.tokens) + length - 1)):
                continue
            start = sequence.num_computed
            tokens = tuple(real.tokens[start : start + budget])
            sequence.num_computed += len(tokens)
            budget -= len(tokens)
            is_caught_up = sequence.num_computed == len(real.tokens)
            num_logits = 1 if is_caught_up else 0
            row = LlmTaskInput(real.task_id, tokens, start, sequence.pages, num_logits, real.choice)
            rows.append(_DraftRow(row, sequence, length if is_caught_up else 0))
        return rows

    def _extend_drafts(self, rows: list[_DraftRow], select: Select) -> list[_DraftRow]:
        """Runs one step of the draft model, and returns the rows of the next."""
        drawn = iter(self._run([each.row for each in rows], select))
        next_rows = []
        for row, sequence, length in rows:
            sequence.draft += itertools.islice(drawn, row.num_logits)
            if len(sequence.draft) < length:
                start = row.start_position + len(row.tokens)
                next_row = row._replace(tokens=(sequence.draft[-1],), start_position=start)
                next_rows.append(_DraftRow(next_row, sequence, length))
        return next_rows

    def _draft_length(self, real: Decoding, costs: StepCosts) -> int:
        if self._strikes[real.task_id] >= _MAX_STRIKES:
            return 0
        sequence = self._sequences.get((real.task_id, real.choice))
        chances = itertools.repeat(sequence.acceptance.chance if sequence else _PRIOR_ACCEPTANCE)
        length = costs.worthwhile(chances, self._step_seconds)
        if not length:  # Only drafting corrects these estimates, so pessimistic ones must decay.
            self._step_seconds *= 0.998
            if sequence:
                sequence.acceptance.forget()
        context_left = max(self._manifest.max_context - len(real.tokens), 0)
        return min(length, context_left)

    def _run(self, rows: list[LlmTaskInput], select: Select) -> list[int]:
        selections = [each for row in rows if row.num_logits for each in select(row)]
        wait = self._runner.launch(LlmTask(tuple(rows)), selections)
        outcome = wait()
        if all(len(row.tokens) <= 2 for row in rows):
            self._observe_seconds(outcome.seconds)
        return [each.token for each in outcome.selected]

    def _observe_seconds(self, seconds: float) -> None:
        if not self._step_seconds:
            self._step_seconds = seconds * 0.5
            return
        # Capped, so that one slow step cannot stop drafting, and with it all further timings.
        seconds = min(seconds, 2 * self._step_seconds)
        self._step_seconds += (seconds - self._step_seconds) * 0.1

    def _reserve(self, sequence: _DraftSequence, num_tokens: int) -> bool:
        """Gives a sequence pages for this many tokens. Returns False if the pool runs out."""
        while len(sequence.pages) * self._manifest.page_size < num_tokens:
            if not self._pool.num_free:
                return False
            page, _ = self._pool.take()
            sequence.pages = [*sequence.pages, page]  # A new list: earlier rows hold the old one.
        return True

    def _drop(self, keys: list[SequenceId]) -> None:
        for key in keys:
            for page in self._sequences.pop(key).pages:
                self._pool.release(page)
