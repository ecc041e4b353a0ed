"""The real scheduler under a seeded load, against a fake machine.

    python -m tests.scheduling.simulator [FIRST STOP]

The machine stores what it is given in page slots, and derives each token from a hash of the
history that it reads back through the page table. Any wrong copy, swap or hit changes the tokens.
Each seed runs with three kinds of model: plain, with window layers, and with a recurrent state.
The machine then checks that whatever a token reads of those comes from its own history.
Seeds of `WithImages` add pictures, whose features the machine makes stage by stage.
One seed in `OVERLOAD_EVERY` also runs an `Overload`, which bounds a short request's wait.
"""

import dataclasses
import itertools
import random
import sys
from collections import Counter, defaultdict

from sharkrun.scheduling import LlmRequest, PendingToken, Scheduler
from sharkrun.scheduling.tasks import ImageSpan, LlmImage
from sharkrun.scheduling.window_cache import WindowShape

KINDS = "full", "window", "state"
OVERLOAD_EVERY = 20
MAX_WAIT = 100  # In steps, from a short request's arrival to its end.
ENDLESS = {"max_tokens": None, "stop_tokens": frozenset(), "score": False}
SHORT = {"max_tokens": 1, "n": 1, "score": False}


def next_token(history, choice):
    return hash((choice, *history)) % 20


def seen(request):
    """The prompt as the model sees it, with features in place of its images' tokens."""
    tokens = list(request.prompt)
    for span, _, (content, _) in request.images:
        tokens[span.start : span.stop] = [hash((content, at)) for at in range(span.length)]
    return tokens


def alone(request, choice, capacity, limit=None):
    """The oracle: no batches and no pages."""
    tokens = seen(request)
    new = []
    if request.score:
        return [next_token(tokens[:stop], choice) for stop in range(1, len(tokens))]
    while len(new) not in (request.max_tokens, limit) and len(tokens + new) <= capacity:
        new.append(next_token(tokens + new, choice))
        if new[-1] in request.stop_tokens:
            break
    return new


class Machine:
    def __init__(self, page_size=16, num_pages=0, window=0):
        self.page_size = page_size
        self.num_pages = num_pages  # Window pages and state slots are numbered after these.
        self.window = window
        self.tasks = []
        self.last = []  # The previous task's tokens.
        self.salts = {}  # By task id.
        self.memory = defaultdict(lambda: [None] * page_size)
        self.features = {}  # By an image's key.
        self.unfinished = None  # An image's key, its pixels and its next stage.

    def encode(self, stage):
        if not stage.number:
            self.unfinished = stage.key, stage.pixels, 0
        key, (content, num_stages), expected = self.unfinished
        assert (stage.key, stage.number) == (key, expected), "a stage of another image"
        self.unfinished = key, (content, num_stages), expected + 1
        if stage.number + 1 == num_stages:
            self.features[key] = content

    def transfer(self, source, destination):
        if source != destination:
            self.memory[destination] = list(self.memory[source])

    def slots(self, row, stop):
        return [slot for page in row.pages for slot in self.memory["device", page]][:stop]

    def run(self, task):
        self.tasks.append(task)
        for transfer in task.transfers:
            self.transfer(*transfer)
        for stage in task.encoder_stages:
            self.encode(stage)
        for row, spans in zip(task.rows, task.images or itertools.repeat(()), strict=False):
            before = [self.salts.get(row.task_id), *self.slots(row, row.start_position)][-1]
            for position, token in enumerate(row.tokens, row.start_position):
                token = self.last[token.index] if isinstance(token, PendingToken) else token
                for span in spans:
                    if span.start <= position < span.stop:
                        token = hash((self.features[span.key], position - span.start))
                page, slot = divmod(position, self.page_size)
                # Like a real key, what is stored depends on everything before it.
                before = self.memory["device", row.pages[page]][slot] = token, hash(before)
        for key in task.dropped_images:
            del self.features[key]
        results = []
        for row in task.rows:
            stop = row.start_position + len(row.tokens)
            slots = self.slots(row, stop)
            befores = [self.salts.get(row.task_id), *slots[:-1]]
            assert [slot and slot[1] for slot in slots] == [*map(hash, befores)], "another's slot"
            history = [token for token, _ in slots]
            ends = range(stop - row.num_logits + 1, stop + 1)
            results.append([next_token(history[:end], row.choice) for end in ends])
        self.last = [token for tokens in results for token in tokens]
        if self.window:
            self.run_windows(task)
        elif task.states:
            self.run_states(task)
        return results

    def side(self, page):
        return self.memory["device", self.num_pages + page]

    def run_windows(self, task):
        """All rows write before any reads, as in a real step."""
        written = []
        for row, table in zip(task.rows, task.window_pages, strict=True):
            slots = self.slots(row, row.start_position + len(row.tokens))
            for position in range(row.start_position, len(slots)):
                page, slot = divmod(position, self.page_size)
                self.side(table[page])[slot] = "window", slots[position]
            written.append((row.start_position, table, slots))
        for start, table, slots in written:
            for position in range(max(start - self.window + 1, 0), len(slots)):
                page, slot = divmod(position, self.page_size)
                assert self.side(table[page])[slot] == ("window", slots[position]), "a wrong window"

    def run_states(self, task):
        targets = [slot for live, saves in task.states for slot in (live, *dict(saves).values())]
        assert len(targets) == len(set(targets)), "two writes to one slot"
        for row, (live, saves) in zip(task.rows, task.states, strict=True):
            start = row.start_position
            slots = self.slots(row, start + len(row.tokens))
            assert not start or self.side(live)[0] == ("state", slots[start - 1]), "a wrong state"
            for index, slot in (*saves, (len(row.tokens) - 1, live)):
                self.side(slot)[0] = "state", slots[start + index]


class Hostile:
    """Prefers the newest request, and gives the prompts all or nothing."""

    def __init__(self, share):
        self.share = share

    def rank(self, sequence, user_tokens, step):
        return -sequence.request.arrival

    def prompt_budget(self, step):
        return self.share


class Simulation:
    POOL_SIZES = 2, 4, 6, 9, 14
    INTERRUPTED_STEPS = 200

    def __init__(self, seed, kind="full"):
        self.kind = kind
        rng = self.rng = random.Random(seed)
        self.settings = {
            "page_size": rng.choice([1, 2, 3, 4, 8]),
            "num_pages": rng.choice(self.POOL_SIZES),
            "host_pages": rng.choice([0, 2, 20]),
            "token_budget": rng.choice([1, 3, 7, 32]),
            "max_sequences": rng.choice([1, 2, 256, 256, 256]),
            "max_chunked": rng.randint(1, 3),
            "policy": rng.choice(
                ["decode-first", "prefill-first", "deadline", Hostile(rng.choice([0, 999]))]
            ),
            "preempt": rng.choice(["recompute", "swap"]),
            "prefix_cache": rng.random() < 0.8,
            "disk": rng.random() < 0.4,
            "max_adapters": rng.randint(1, 2),
        }
        self.adapters = rng.choice([[None], [None], [None, "x", "y", "z"]])
        self.settings |= self.image_settings()
        self.settings |= self.side_settings()
        self.scheduler = Scheduler(**self.settings)
        if kind == "state":
            self.scheduler._cache._interval = rng.choice([2, 3, 99])
        sizes = self.settings["page_size"], self.settings["num_pages"]
        self.machine = Machine(*sizes, self.settings.get("window", 0))
        self.draft_rate = rng.choice([0, 0, 0.5, 1])
        self.depth = rng.randint(1, 2)
        self.prefixes = [rng.choices(range(20), k=self.scheduler.capacity) for _ in range(2)]
        self.requests = []
        self.in_flight = []
        self.loads = []
        self.tokens = defaultdict(list)  # By task id and choice, like the next two.
        self.ended = set()
        self.cancelled = set()
        self.paused = set()
        self.scores = defaultdict(list)  # By task id.
        self.reached = Counter()

    def image_settings(self):
        return {}

    def add_images(self, request):
        return request

    @property
    def max_step_tokens(self):
        return self.settings["token_budget"] + self.settings.get("image_block", 0)

    def side_settings(self):
        rng = self.rng
        settings = self.settings
        if self.kind == "full":
            return {}
        if self.kind == "state":
            return {"state_slots": rng.choice([1, 2, 4, 7, 30])}
        window = rng.choice([1, 2, 3, 5, 9])
        shape = WindowShape.of(window, settings["page_size"], self.max_step_tokens)
        least = shape.least_pool(settings["num_pages"])
        return {"window": window, "window_pages": least + rng.choice([0, 0, 1, 3, 20])}

    def submit(self, now, **fields):
        rng = self.rng
        capacity = self.scheduler.capacity
        length = rng.choice([capacity, *(rng.randint(2, max(capacity // 2, 2)) for _ in range(5))])
        prompt = rng.choice(self.prefixes)[: rng.choice([length, length, rng.randrange(length)])]
        request = LlmRequest(
            len(self.requests),
            prompt + rng.choices(range(20), k=length - len(prompt)),
            max_tokens=rng.choice([1, 5, 14, None]),
            stop_tokens=frozenset([3]),
            n=rng.choice([1, 1, 2, 4]),
            score=rng.random() < 0.1,
            score_prompt=rng.random() < 0.2,
            cache_salt=rng.choice([b"", b"", b"", b"tenant"]),
            arrival=now,
            ttft_ms=rng.choice([None, 20, 300]),
            tbt_ms=rng.choice([None, 15]),
            priority=rng.choice([0, 0, 1]),
            user=rng.choice([None, "a", "b"]),
            adapter=rng.choice(self.adapters),
        )
        request = self.add_images(dataclasses.replace(request, **fields))
        self.requests.append(request)
        self.machine.salts[request.task_id] = request.cache_salt, request.adapter
        self.scheduler.submit(request)
        return request

    def disturb(self, step):
        rng = self.rng
        scheduler = self.scheduler
        # These stop, or sooner or later a cancellation would free whatever was stuck.
        if step < 60 and self.requests and rng.random() < 0.04:
            request = rng.choice(self.requests)
            if rng.random() < 0.5:
                self.paused.add(request.task_id)
                scheduler.pause(request.task_id)
            else:
                choice = rng.choice([None, 0])
                choices = range(request.n) if choice is None else [0]
                self.cancelled |= {(request.task_id, each) for each in choices}
                scheduler.cancel(request.task_id, choice)
        if step < 60 and rng.random() < 0.01:
            self.crash()
        if self.paused and rng.random() < 0.2:
            scheduler.resume(self.paused.pop())
        if (
            self.kind != "full" and step < self.INTERRUPTED_STEPS
        ):  # Chance alone seldom interrupts these.
            for load, sequence in list(scheduler._prefill._loading.items()):
                if load in scheduler._cache._side_loads and rng.random() < 0.1:
                    self.paused.add(sequence.request.task_id)
                    scheduler.pause(sequence.request.task_id)
        if self.loads and rng.random() < 0.5:
            load = self.loads.pop(rng.randrange(len(self.loads)))
            count = self.read_last(load) if load.last_only else self.read_in_order(load)
            is_abandoned = load not in scheduler._prefill._loading
            self.reached["abandoned load"] += is_abandoned
            if self.kind != "full" and load in scheduler._cache._side_loads:
                self.reached["abandoned side load"] += is_abandoned
                self.reached["short side load"] += count < len(load.transfers)
            scheduler.loaded(load, count)

    def read(self, source, destination):
        if source not in self.machine.memory:
            return False
        if self.rng.random() < 0.1:
            self.reached["failed load"] += 1
            return False
        self.machine.transfer(source, destination)
        return True

    def read_in_order(self, load):
        return len(list(itertools.takewhile(lambda each: self.read(*each), load.transfers)))

    def read_last(self, load):
        counts = range(len(load.transfers), 0, -1)
        return next((count for count in counts if self.read(*load.transfers[count - 1])), 0)

    def crash(self):
        """The machine loses its memory and its work, but a load's last report is still heard."""
        self.scheduler.restart()
        for place in [place for place in self.machine.memory if place[0] != "disk"]:
            del self.machine.memory[place]
        for load in self.loads:
            self.scheduler.loaded(load, len(load.transfers))
        self.reached["crash"] += bool(self.in_flight)
        self.in_flight = []
        self.loads = []
        self.machine.last = []
        self.machine.features = {}
        self.machine.unfinished = None

    def drafts(self):
        """The oracle's own tokens, with some made wrong."""
        drafts = {}
        for task_id, choice, tokens in self.scheduler.decoding()[0] if self.draft_rate else ():
            guessed = seen(self.requests[task_id]) + tokens.output
            for _ in range(self.rng.randint(1, 6) * (self.rng.random() < self.draft_rate)):
                guessed.append((next_token(guessed, choice) + (self.rng.random() < 0.2)) % 20)
            drafts[task_id, choice] = guessed[len(tokens) :]
        return drafts

    def commit(self):
        task = self.in_flight.pop(0)
        results = self.machine.run(task)
        self.loads += task.loads
        seconds = 0.005 + 0.001 * sum(len(row.tokens) for row in task.rows)
        events = self.scheduler.commit(task, results, seconds)
        self.reached["dropped result"] += len(events) < len(self.machine.last)
        for event in events:
            key = event.task_id, event.choice
            assert key not in self.ended and key not in self.cancelled
            assert event.token == self.machine.last[event.logit_index]
            if event.is_prompt:
                self.scores[event.task_id].append(event)
                self.reached["scored prompt"] += 1
                continue
            self.check_scores(self.requests[event.task_id])
            self.tokens[key].append(event.token)
            if event.finish_reason:
                self.ended.add(key)

    def check_scores(self, request):
        """A prompt is scored once, before any choice generates."""
        scores = self.scores[request.task_id]
        is_scored = request.score_prompt and not request.score
        assert len(scores) == (len(request.prompt) - 1 if is_scored else 0)
        for stop, event in enumerate(scores, 1):
            assert event.token == next_token(seen(request)[:stop], event.choice)

    def check_task(self, task):
        assert sum(len(row.tokens) for row in task.rows) <= self.max_step_tokens
        assert len(task.rows) <= self.settings["max_sequences"]
        adapters = {row.adapter for row in task.rows} - {None}
        assert len(adapters) <= self.settings["max_adapters"]
        assert all(row.adapter == self.requests[row.task_id].adapter for row in task.rows)
        running = {each.request.adapter for each in self.scheduler._decode.running}
        self.reached["adapter waits"] += len(running - {None}) > self.settings["max_adapters"]
        for source, to in task.transfers:
            pages = [place.page for place in (source, to) if place.tier == "device"]
            is_side = any(page >= self.settings["num_pages"] for page in pages)
            self.reached[f"{'side ' * is_side}{source.tier} to {to.tier}"] += 1
        self.reached["overlap"] += any(isinstance(row.tokens[0], PendingToken) for row in task.rows)
        self.reached["cut in"] += any(each.has_cut_in for each in self.scheduler._prefill.chunking)
        self.reached["turn"] += bool(self.scheduler._fairness._turns)
        self.reached["awaited prefix"] += bool(self.scheduler._prefill._awaiting_prefix)

    def check_pages(self):
        cache = self.scheduler._cache
        groups = self.scheduler._groups.values()
        sequences = [sequence for group in groups for sequence in group.choices.values()]
        loads = self.loads + [load for task in self.in_flight for load in task.loads] + cache.loads
        loaded = [to.page for load in loads for to in {to for _, to in load.transfers}]
        num_pages = self.settings["num_pages"]
        held = [page for each in sequences for page in each.pages[each.num_shared :]]
        assert sum(bool(each.pages) for each in sequences) <= self.settings["max_sequences"]
        for group in groups:
            admitted = [each for each in group.choices.values() if each.pages]
            assert group.num_slots == len(admitted)
            if group.request.task_id in self.paused:
                assert not any(each.pages or each.swapped_pages for each in group.choices.values())
            shared = [each.pages[: each.num_shared] for each in admitted]
            assert list(group.shared_pages) == list(max(shared, key=len, default=[]))
            held += group.shared_pages
        held += [page for page in loaded if page < num_pages]
        swapped = [page for sequence in sequences for page in sequence.swapped_pages]
        pools = [(cache.device, held), (cache.host, swapped)]
        if self.kind != "full":
            side = [page - num_pages for page in loaded if page >= num_pages]
            side += self.window_pages() if self.kind == "window" else self.state_slots()
            side_swapped = [
                page for each in sequences for page in cache._side_swapped.get(each, ())
            ]
            pools += [(cache.side.device, side), (cache.side.host, side_swapped)]
            self.reached["side swapped"] += bool(side_swapped)
            self.reached["stuck"] += any(each.is_stuck for each in sequences)
            waiting = [each for each in sequences if each in cache._num_needed]
            self.reached["side is full"] += any(
                cache._side_needed[each] > cache._side_room for each in waiting
            )
        for pool, pages in pools:
            assert pool.ref_counts == Counter(pages)
            every_page = [*pool.ref_counts, *pool._evictable, *pool._empty]
            assert sorted(every_page) == [*range(pool._num_touched)]
            assert pool._num_touched <= pool.num_pages

    def window_pages(self):
        """Checks the reservations, and returns the window pages that sequences hold."""
        cache = self.scheduler._cache
        held = []
        borrowed = []
        for window in cache._windows.values():
            held += window.table[window.first_held :]
            borrowed += window.table[window.first_held : window.first_own]
            num_own = len(window.table[max(window.first_held, window.first_own) :])
            assert num_own <= window.num_reserved <= cache._shape.quota
            self.reached["left the window"] += window.first_held > window.first_own
        assert cache._borrowed == Counter(borrowed)
        assert 0 <= cache._side_room <= cache.side.device.num_free
        self.reached["shared window"] += len(borrowed) > len(set(borrowed))
        return held

    def state_slots(self):
        cache = self.scheduler._cache
        held = []
        for slots in cache._slots.values():
            held += [slots.live, *slots.snapshots.values(), *slots.drafted.values()]
            assert slots.live not in cache.side.device._hashes_by_page, "a snapshot is changed"
        self.reached["drafted snapshot"] += len(held) > len(set(held))
        return held

    def advance(self, step):
        self.disturb(step)
        if task := self.scheduler.plan(step / 100, self.drafts()):
            self.check_task(task)
            self.in_flight.append(task)
        if self.in_flight and (not task or len(self.in_flight) >= self.depth):
            self.commit()
        self.check_pages()

    def run(self):
        rate = self.rng.choice([0.1, 0.4, 1])
        for step in range(10_000):
            if len(self.requests) < 7 and self.rng.random() < rate:
                self.submit(step / 100)
            self.advance(step)
            if len(self.requests) == 7 and self.scheduler.is_idle and not self.loads:
                break
        return self.check_end()

    def check_end(self):
        scheduler = self.scheduler
        assert scheduler.is_idle, "it did not drain"
        counts = scheduler.page_counts()
        assert not any(count for name, count in counts.items() if name.endswith("held"))
        assert self.kind != "state" or not scheduler._cache._rolling
        assert self.kind != "window" or scheduler._cache._side_room == self.settings["window_pages"]
        assert self.settings["prefix_cache"] or not any(counts.values())
        assert not (scheduler._cache._pending or scheduler._usage_by_user or scheduler._paused)
        assert not scheduler._prefill.fair_queue.num_preempted_tokens
        for request in self.requests:
            for choice in range(request.n):
                key = request.task_id, choice
                got = self.tokens[key]
                want = alone(request, choice, scheduler.capacity, len(got) + 1)
                assert got == (want[: len(got)] if key in self.cancelled else want)
                assert key in self.ended or key in self.cancelled
        self.reached["rejected draft"] += (
            scheduler.stats.drafted_tokens > scheduler.stats.accepted_tokens
        )
        return +(self.reached + Counter(vars(scheduler.stats)))


class WithImages(Simulation):
    """Prompts have images at a few fixed places, so that they often differ in nothing else."""

    def image_settings(self):
        self.image_length = self.rng.choice([1, 2, 5])
        self.stage_costs = tuple(self.rng.choices([1, 2, 9], k=self.rng.randint(1, 4)))
        return {
            "image_block": self.rng.choice([0, self.image_length]),
            "image_cache_tokens": self.rng.choice([0, 5, 99]),
        }

    def add_images(self, request):
        length = self.image_length
        images = []
        for start in (0, length, 2 * length + 3, 5 * length + 3):
            if start + length <= len(request.prompt) - request.score and self.rng.random() < 0.7:
                content = self.rng.choice([0, 0, 0, 1, 2])
                span = ImageSpan(start, length, b"%d" % content)
                images.append(LlmImage(span, self.stage_costs, (content, len(self.stage_costs))))
        return dataclasses.replace(request, images=images)

    def check_task(self, task):
        super().check_task(task)
        assert len({(row.task_id, row.choice) for row in task.rows}) == len(task.rows)
        # Only the last stage or block that is planned may overrun the budget.
        cost = sum(self.stage_costs[stage.number] for stage in task.encoder_stages)
        cost += sum(len(row.tokens) for row in task.rows)
        assert cost < self.settings["token_budget"] + max(*self.stage_costs, self.image_length)
        for row in task.rows:
            stop = row.start_position + len(row.tokens)
            for span, _, _ in self.requests[row.task_id].images:
                is_cut = span.start < stop < span.stop
                assert not (is_cut and self.settings["image_block"]), "a block is cut"
                self.reached["cut image"] += is_cut
                self.reached["resumed in a block"] += bool(
                    self.settings["image_block"] and span.start < row.start_position < span.stop
                )
        self.reached["dropped image"] += bool(task.dropped_images)
        self.reached["stage alone"] += bool(task.encoder_stages and not task.rows)
        self.reached["stage beside a decode"] += bool(task.encoder_stages) and any(
            row.start_position >= len(self.requests[row.task_id].prompt) for row in task.rows
        )


class Overload(Simulation):
    """Long requests keep the slots, the pages and the queue full, while short ones come by."""

    POOL_SIZES = 9, 14, 40
    INTERRUPTED_STEPS = 0

    def run(self):
        rng = self.rng
        users = rng.choice([[None], ["a"], ["a", "b"], [str(number) for number in range(99)]])
        priorities = rng.choice([[0], [-1], [-1, 0, 1]])
        n = rng.choice([1, 1, 8])
        step = 60  # Past the cancellations and the crashes.
        for _ in range(3):
            arrival = step + rng.randrange(30)
            short = None
            while not short or (short.task_id, 0) not in self.ended:
                while len(self.scheduler._groups) < 24 // n:
                    fields = {"user": rng.choice(users), "priority": rng.choice(priorities)}
                    self.submit(step / 100, n=n, **ENDLESS, **fields)
                if step == arrival:
                    prompt = rng.choice(self.prefixes)[: rng.randint(1, 4)]
                    short = self.submit(step / 100, prompt=prompt, **SHORT)
                assert step - arrival <= MAX_WAIT, "a short request is kept waiting"
                self.advance(step)
                step += 1
            self.longest_wait = max(getattr(self, "longest_wait", 0), step - arrival)

        for request in self.requests:
            self.cancelled |= {(request.task_id, choice) for choice in range(request.n)}
            self.scheduler.cancel(request.task_id)
        while self.loads or not self.scheduler.is_idle:
            self.advance(step)
        return self.check_end()


def simulate(seeds, kind="full"):
    """For each thing that can happen, the number of seeds in which it did."""
    reached = Counter()
    for seed in seeds:
        try:
            if kind == "images":
                reached.update(WithImages(seed, KINDS[seed % len(KINDS)]).run().keys())
                continue
            reached.update(Simulation(seed, kind).run().keys())
            if not seed % OVERLOAD_EVERY:
                Overload(seed, kind).run()
        except Exception as error:
            error.add_note(f"seed {seed}, kind {kind}")
            raise
    return reached


if __name__ == "__main__":
    for kind in (*KINDS, "images"):
        print(kind, dict(simulate(range(*map(int, sys.argv[1:] or [100_000])), kind)))
