"""Paged attention on a GPU: a workgroup for each token and head, with an online softmax.

In each span of absolute positions a thread scores one position, then sums one dimension's values.
"""

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.gpu.team import THREADS, GpuTeam
from sharkrun.export.kernels.paged import Place
from sharkrun.export.kernels.team import LOWEST
from sharkrun.export.kernels.values import F32, INDEX, Value
from sharkrun.export.ops import Attend


def attend(
    team: GpuTeam, op: Attend, q: Buffer, cache: Buffer, rows: Buffer, layer: Value, out: Buffer
) -> None:
    kernel, paging, dim = team.kernel, op.paging, op.paging.head_dim
    token, head = team.grid(q.size(0), op.num_heads)
    kv_head = head // (op.num_heads // paging.num_kv_heads)
    place = Place(team, op, token, cache, rows, layer)
    base, first = (token * op.num_heads + head) * dim, place.first_seen(op.window)
    strips = [team.strip(kernel.constant(at, INDEX), dim) for at in range(0, dim, THREADS)]
    weights = kernel.local(THREADS, F32)

    highest, total = team.variable(LOWEST), team.variable(0.0)
    sums = [team.variable(0.0) for _ in strips]
    with kernel.loop(first // THREADS * THREADS, place.position + 1, THREADS) as span:
        own = span + team.thread
        keys, dot = place.keys(kv_head, own), team.variable(0.0)
        with kernel.loop(0, dim) as d:
            key = team.widen(cache[keys + d * paging.page_size], paging.kind)
            dot.set(team.fma(key, q[base + d], dot))
        score = ((own >= first) & (own <= place.position)).where(dot * dim**-0.5, LOWEST)

        before = highest.now
        highest.set(team.reduce(score, Value.max).max(before))
        fade, weight = team.exp(before - highest), team.exp(score - highest)
        weights[team.thread] = weight
        total.set(team.fma(total, fade, team.sum(weight)))  # Its barriers publish the weights.
        for running in sums:
            running.set(running * fade)
        with kernel.loop(first.max(span), (place.position + 1).min(span + THREADS)) as position:
            values = place.values(kv_head, position)
            for strip, running in zip(strips, sums, strict=True):
                value = team.widen(team.load(cache, values, strip), paging.kind)
                running.set(team.fma(value, weights[position - span], running))
    for strip, running in zip(strips, sums, strict=True):
        team.store(out, base, strip, running / total)
