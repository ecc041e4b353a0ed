"""Paged attention on a CPU.

A workgroup takes one token and the query heads that share a KV head, so each key and value is
loaded once for all of them. It walks the context in spans of absolute positions, with an online
softmax. Nothing in it depends on the other tokens of the call.
"""

import math

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.cpu.team import LANES, CpuTeam
from sharkrun.export.kernels.paged import Place, locate
from sharkrun.export.kernels.team import LOWEST, Strip
from sharkrun.export.kernels.values import F32, INDEX, Value, concatenate
from sharkrun.export.ops import Attend

SPAN = 128


def attend(
    team: CpuTeam, op: Attend, q: Buffer, cache: Buffer, rows: Buffer, layer: Value, out: Buffer
) -> None:
    kernel, dim = team.kernel, op.paging.head_dim
    sharing = op.num_heads // op.paging.num_kv_heads
    group = max(n for n in range(1, team.num_accumulators + 1) if sharing % n == 0)
    token, part = team.grid(q.size(0), op.num_heads // group)
    place = locate(team, op, token, cache, rows, layer)
    base = (token * op.num_heads + part * group) * dim
    heads = _Heads(team, op, cache, place, part * group // sharing, group)

    first = place.first_seen(op.window)
    with kernel.loop(first // SPAN * SPAN, place.position + 1, SPAN) as span:
        low, stop = first.max(span), (place.position + 1).min(span + SPAN)
        heads.score(q, base, span, low, stop)
        heads.soften(stop - span)
        heads.gather_values(span, low, stop)
    heads.store(out, base)


class _Heads:
    """The running softmax of a group of query heads."""

    def __init__(
        self, team: CpuTeam, op: Attend, cache: Buffer, place: Place, kv_head: Value, group: int
    ) -> None:
        self.team, self.kernel, self.paging = team, team.kernel, op.paging
        self.cache, self.place, self.kv_head, self.group = cache, place, kv_head, group
        self.padded_dim = -(-op.paging.head_dim // LANES) * LANES
        self.run = math.gcd(op.paging.page_size, LANES)  # Aligned positions that share a page.
        self.abreast = max(n for n in (1, 2, 4) if n * group <= team.num_accumulators)
        self.scores = self.kernel.local(group * SPAN, F32)
        self.sums = self.kernel.local(group * self.padded_dim, F32)
        self.highest = self.kernel.local(group, F32)
        self.totals = self.kernel.local(group * LANES, F32)
        zeros = self.kernel.constant(0.0, F32 * LANES)
        with self.kernel.loop(0, group * self.padded_dim, LANES) as at:
            self.sums[at] = zeros
        with self.kernel.loop(0, group) as head:
            self.highest[head], self.totals[head * LANES] = LOWEST, zeros

    def score(self, q: Buffer, base: Value, span: Value, low: Value, stop: Value) -> None:
        """Unwritten slots may hold anything, even NaN, so their scores are replaced outright."""
        team, kernel, paging, cache = self.team, self.kernel, self.paging, self.cache
        tiles, heads = range(self.abreast), range(self.group)
        step = self.abreast * LANES
        with kernel.loop(span, stop, step) as position:
            runs = [
                [
                    self.place.keys(self.kv_head, position + at)
                    for at in range(t, t + LANES, self.run)
                ]
                for t in range(0, step, LANES)
            ]
            values = [self.place.values(self.kv_head, position + t * LANES) for t in tiles]
            dots = {(h, t): team.variable(0.0) for h in heads for t in tiles}
            with kernel.loop(0, paging.head_dim) as d:
                for t in tiles:
                    cache.prefetch(values[t] + d * LANES)
                    parts = [cache.load(at + d * paging.page_size, self.run) for at in runs[t]]
                    keys = team.widen(concatenate(parts), paging.kind)
                    for h in heads:
                        dots[h, t].set(
                            team.fma(keys, q[base + h * paging.head_dim + d], dots[h, t])
                        )
            for (h, t), dot in dots.items():
                index = team.lane + (position + t * LANES)
                score = ((index >= low) & (index < stop)).where(dot * paging.head_dim**-0.5, LOWEST)
                self.scores[position - span + (h * SPAN + t * LANES)] = score

    def soften(self, length: Value) -> None:
        """Turns the span's scores into weights, and rescales what came before to match."""
        team, kernel, scores = self.team, self.kernel, self.scores
        with kernel.loop(0, self.group) as head:
            start, before = head * SPAN, self.highest[head]
            running = kernel.variable(before.splat(LANES))
            with kernel.loop(start, start + length, LANES) as at:
                running.set(scores.load(at, LANES).max(running))
            self.highest[head] = highest = running.reduce(Value.max)
            added = team.variable(0.0)
            with kernel.loop(start, start + length, LANES) as at:
                scores[at] = weights = team.exp(scores.load(at, LANES) - highest)
                added.set(added + weights)
            fade = team.exp(before - highest)
            self.totals[head * LANES] = team.fma(self.totals.load(head * LANES, LANES), fade, added)
            with kernel.loop(head * self.padded_dim, (head + 1) * self.padded_dim, LANES) as at:
                self.sums[at] = self.sums.load(at, LANES) * fade

    def gather_values(self, span: Value, low: Value, stop: Value) -> None:
        team, kernel, paging = self.team, self.kernel, self.paging
        dim, run = paging.head_dim, self.run
        for first_dim in range(0, dim, self.abreast * LANES):
            dims = range(first_dim, min(first_dim + self.abreast * LANES, dim), LANES)
            places = {(h, d): h * self.padded_dim + d for h in range(self.group) for d in dims}
            sums = {key: kernel.variable(self.sums.load(at, LANES)) for key, at in places.items()}
            with kernel.loop(low // run * run, stop, run) as start:
                values = self.place.values(self.kv_head, start)
                ahead = self.place.keys(self.kv_head, start + SPAN)
                with kernel.loop(start.max(low) - start, (stop - start).min(run)) as slot:
                    for d in dims:
                        if d % (2 * LANES) == 0:
                            self.cache.prefetch(ahead + slot * dim + d)
                        stored = team.load(self.cache, values + slot * dim, self._dims(d))
                        value = team.widen(stored, paging.kind)
                        for h in range(self.group):
                            weight = self.scores[start - span + slot + h * SPAN]
                            sums[h, d].set(team.fma(value, weight, sums[h, d]))
            for key, at in places.items():
                self.sums[at] = sums[key]

    def store(self, out: Buffer, base: Value) -> None:
        team, dim = self.team, self.paging.head_dim
        with self.kernel.loop(0, self.group) as head:
            total = team.sum(self.totals.load(head * LANES, LANES))
            with team.across(dim) as strip:
                sums = self.sums.load(head * self.padded_dim + strip.start, LANES)
                team.store(out, base + head * dim, strip, sums / total)

    def _dims(self, first: int) -> Strip:
        return self.team.strip(self.kernel.constant(first, INDEX), self.paging.head_dim)
