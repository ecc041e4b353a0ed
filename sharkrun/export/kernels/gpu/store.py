"""Rotation and the cache write on a GPU: a thread for each head and pair of dimensions."""

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.gpu.team import GpuTeam
from sharkrun.export.kernels.paged import locate, rotate
from sharkrun.export.kernels.values import INDEX, Value
from sharkrun.export.ops import RotateAndStore


def rotate_and_store(
    team: GpuTeam,
    op: RotateAndStore,
    qkv: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    angles: Buffer,
    out: Buffer,
) -> None:
    kernel, paging, num_pairs = team.kernel, op.paging, qkv.fixed(1) // 2
    dim, half, first_value = (
        paging.head_dim,
        paging.head_dim // 2,
        op.num_heads + paging.num_kv_heads,
    )
    part, token = team.grid(-(-num_pairs // team.width), qkv.size(0))
    place, item = locate(team, op, token, cache, rows, layer), part * team.width + team.lane
    head, d = (item // half).to(INDEX), (item % half).to(INDEX)
    with kernel.when(item < num_pairs):
        pair = [qkv[token * qkv.fixed(1) + head * dim + d + at] for at in (0, half)]
        turn = place.position.min(angles.fixed(0) - 1) * dim + d
        rotated = rotate(team, pair[0], pair[1], angles[turn], angles[turn + half])
        with kernel.when(head < op.num_heads):
            for at, query in zip((0, half), rotated, strict=True):
                out[(token * op.num_heads + head) * dim + d + at] = query
        with kernel.when((head >= op.num_heads) & (head < first_value)):
            start = place.keys(head - op.num_heads, place.position) + d
            for at, key in zip((0, half), rotated, strict=True):
                cache[start + at] = team.narrow(key, paging.kind)
        with kernel.when(head >= first_value):
            start = place.values(head - first_value, place.position)
            for at, value in zip((0, half), pair, strict=True):
                cache[start + (d + at) * paging.page_size] = team.narrow(value, paging.kind)
