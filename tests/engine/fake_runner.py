"""A runner with no model, and the rest of an engine around it, for testing the loop quickly."""

import itertools
import math
from functools import partial

from sharkrun import Sampling, SharkrunError
from sharkrun.engine.generation import Generation
from sharkrun.engine.loop import Loop
from sharkrun.runtime.runner import RunnerLost
from sharkrun.runtime.selection import Outcome, Selected
from sharkrun.scheduling import LlmRequest, PendingToken, Scheduler
from sharkrun.text.tokenizer import Tokenizer

PAGE_SIZE = 4
FATAL = 1000  # A token that kills the runner.
BROKEN = 2000  # A token after which the logits are not finite.
_TOKENIZER = Tokenizer(None, None, {}, 4096)


def next_token(tokens):
    """The fake model. It depends on every token and its position, so a wrong page shows."""
    return sum(position * token for position, token in enumerate(tokens, 1)) % 251


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRunner:
    """Keeps tokens in pages, as a real runner keeps keys and values, until it dies."""

    is_cpu = False
    token_budget = 16
    num_pages = 64
    num_side = 0
    num_host_pages = 0

    def __init__(self, dies_at=(), can_restart=True):
        """It dies in the tasks of these numbers, counted from 0."""
        self.calls = []  # "launch" and "wait", in order.
        self.tasks = []
        self.is_closed = False
        self.adapters = {}
        self.on_loss = lambda: None
        self._dies_at = dies_at
        self._can_restart = can_restart
        self._is_lost = False
        self._cache = {}  # By page and slot.
        self._last_selected = []

    def launch(self, task, selections, wants_logits=False, loaded=None):
        has_fatal_token = any(FATAL in row.tokens for row in task.rows)
        if has_fatal_token or len(self.tasks) in self._dies_at:
            self._is_lost = True
        self.calls.append("launch")
        self.tasks.append(task)
        if self._is_lost:
            return partial(self._wait, None)
        for source, destination in task.transfers:
            for slot in range(PAGE_SIZE):
                self._cache[destination.page, slot] = self._cache.get((source.page, slot))
        self._last_selected = [each for row in task.rows for each in self._compute(row)]
        return partial(self._wait, Outcome(self._last_selected, None, 0.0, 0.0))

    def die(self):
        self._is_lost = True
        self.on_loss()

    def check(self):
        if self._is_lost:
            raise RunnerLost("the worker died")

    def restart(self):
        if not self._can_restart:
            raise SharkrunError("the worker cannot be restarted")
        self._is_lost = False
        self._cache.clear()

    def interrupt(self):
        pass

    def close(self):
        self.is_closed = True

    def _wait(self, outcome):
        self.calls.append("wait")
        if outcome is None:
            raise RunnerLost("the worker died")
        return outcome

    def _compute(self, row):
        def slot(position):
            return row.pages[position // PAGE_SIZE], position % PAGE_SIZE

        for position, token in enumerate(row.tokens, row.start_position):
            if isinstance(token, PendingToken):
                token = self._last_selected[token.index].token
            self._cache[slot(position)] = token
        length = row.start_position + len(row.tokens)
        tokens = [self._cache[slot(position)] for position in range(length)]
        logprob = math.nan if BROKEN in tokens else -1.0
        ends = range(length - row.num_logits + 1, length + 1)
        return [Selected(next_token(tokens[:end]), logprob, []) for end in ends]


def make_loop(runner, **options):
    scheduler = Scheduler(
        num_pages=runner.num_pages, page_size=PAGE_SIZE, token_budget=runner.token_budget
    )
    return Loop(runner, scheduler, **options)


_task_ids = itertools.count()


def make_job(prompt, max_tokens, cancel=lambda task_id: None, **sampling):
    request = LlmRequest(next(_task_ids), prompt, max_tokens=max_tokens)
    on_cancel = partial(cancel, request.task_id)
    return Generation(request, Sampling(**sampling), {}, _TOKENIZER, on_cancel)
