"""Finding a token's pages, and the kernel that writes to them, for any target."""

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.team import Team
from sharkrun.export.kernels.values import INDEX, Size, Value
from sharkrun.export.ops import Attend, RotateAndStore
from sharkrun.runtime.signature import MAX_TOKENS, Row


class Place:
    """A token's position, and the way through its row's page table into one layer of the cache."""

    def __init__(
        self,
        team: Team,
        op: Attend | RotateAndStore,
        token: Value,
        cache: Buffer,
        rows: Buffer,
        layer: Value,
    ) -> None:
        self._paging, self._cache, self._rows, self._layer = op.paging, cache, rows, layer
        kernel, width, last_row = team.kernel, rows.size(1), rows.size(0) - 1
        row = kernel.variable(token.min(last_row) if op.one_token_rows else 0, INDEX)
        if not op.one_token_rows:
            with kernel.loop(0, MAX_TOKENS.bit_length()) as step:  # A binary search.
                probe = (row + (kernel.constant(MAX_TOKENS, INDEX) >> step)).min(last_row)
                row.set((rows[probe * width + Row.OFFSET] <= token).where(probe, row))
        self._row = row * width
        position = rows[self._row + Row.START] + token - rows[self._row + Row.OFFSET]
        last_slot = (width - Row.PAGES) * op.paging.page_size - 1
        self.position = position.clamp(0, last_slot).to(INDEX)

    def first_seen(self, window: int) -> Value:
        return (self.position - (window - 1)).max(0) if window else self.position * 0

    def keys(self, kv_head: Size, position: Value) -> Value:
        """Where a position's key starts; its dimensions are a page size apart."""
        return self._head(kv_head, position) + position % self._paging.page_size

    def values(self, kv_head: Size, position: Value) -> Value:
        paging = self._paging
        slot = position % paging.page_size
        return self._head(kv_head, position) + paging.keys_size + slot * paging.head_dim

    def _head(self, kv_head: Size, position: Value) -> Value:
        """Positions on pages after the token's own are sent to its own page."""
        paging = self._paging
        entry = self._row + Row.PAGES + position.min(self.position) // paging.page_size
        page = self._rows[entry].clamp(0, self._cache.size(0) - 1).to(INDEX)
        head = self._layer * paging.num_kv_heads + kv_head
        return page * paging.page_elements + head * (2 * paging.keys_size)


def rotate_and_store(
    team: Team,
    op: RotateAndStore,
    qkv: Buffer,
    cache: Buffer,
    rows: Buffer,
    layer: Value,
    angles: Buffer,
    out: Buffer,
) -> None:
    kernel, paging = team.kernel, op.paging
    dim, half = paging.head_dim, paging.head_dim // 2
    # Neighbouring tokens' keys share cache lines, so on a CPU one thread should write them.
    batch = 1 if kernel.threads else 16
    (group,) = team.grid((qkv.size(0) + (batch - 1)) // batch)

    with kernel.loop(group * batch, (group * batch + batch).min(qkv.size(0))) as token:
        place = Place(team, op, token, cache, rows, layer)
        source, turn = token * qkv.fixed(1), place.position.min(angles.fixed(0) - 1) * dim
        with team.across(half) as strip:
            cos, sin = (team.load(angles, turn + at, strip) for at in (0, half))

            def rotated(head: Value) -> dict[int, Value]:
                low, high = (team.load(qkv, source + head * dim + at, strip) for at in (0, half))
                return {
                    0: team.fma(low, cos, high * (sin * -1.0)),
                    half: team.fma(high, cos, low * sin),
                }

            with kernel.loop(0, op.num_heads) as head:
                for at, query in rotated(head).items():
                    team.store(out, (token * op.num_heads + head) * dim + at, strip, query)
            with kernel.loop(0, paging.num_kv_heads) as head:
                keys, values = place.keys(head, place.position), place.values(head, place.position)
                value_source = source + (head + op.num_heads + paging.num_kv_heads) * dim
                for at, key in rotated(head + op.num_heads).items():
                    key, stride = team.narrow(key, paging.kind), paging.page_size
                    team.scatter(cache, keys + at * stride, stride, strip, key)
                    value = team.narrow(team.load(qkv, value_source + at, strip), paging.kind)
                    team.store(cache, values + at, strip, value)
