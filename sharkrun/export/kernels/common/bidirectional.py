"""What the CPU's and the GPU's bidirectional attention share: where a workgroup's operands are.

    qkv    f32 [token][query heads, key heads, value heads][dim]
    bias   f32 [head][distance]
    out    f32 [token][head][dim]

A workgroup takes one head and one tile of a sequence's queries. Tiles count from the start of their
sequence, so a sequence gets the same bits wherever it is in a batch.
"""

from sharkrun.bundle.signature import Row
from sharkrun.export.kernels.common.paged import find_tile, num_tiles
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops import AttendBidirectional


def sequence_bounds(rows: Buffer, row: Value, num_tokens: Value) -> tuple[Value, Value]:
    """Returns the start and the stop of a row's tokens. There is at least one."""
    offsets = rows.by_rows()
    start = offsets[row, Row.OFFSET].to(INDEX).clamp(0, num_tokens - 1)
    following = offsets[(row + 1).min(rows.size(0) - 1), Row.OFFSET].to(INDEX)
    stop = (row + 1 < rows.size(0)).where(following, num_tokens)
    return start, stop.clamp(start + 1, num_tokens)


class QueryTile:
    """Launches the grid, (tile, head), and locates this workgroup's tile.

    Queries and keys are numbered as the call's tokens. A spare tile has `num_queries` of 0 or less.
    """

    def __init__(
        self, workgroup: Workgroup, op: AttendBidirectional, qkv: Buffer, rows: Buffer, size: int
    ) -> None:
        self._op = op
        self._qkv = qkv
        if workgroup.is_gpu:
            index, self.head = workgroup.grid(num_tiles(qkv, rows, size, 1), op.num_heads)
        else:  # A thread then reads along the tokens' rows, and finds the next head prefetched.
            self.head, index = workgroup.grid(op.num_heads, num_tiles(qkv, rows, size, 1))
        row, first_query, num_queries = find_tile(workgroup, qkv, rows, index, size, 1)
        self.first_query = first_query.to(INDEX)
        self.num_queries = num_queries.to(INDEX)
        # The keys that any of its queries sees.
        self.first_key, self.stop_key = sequence_bounds(rows, row, qkv.size(0))
        if op.window:
            self.first_key = self.first_key.max(self.first_query - op.window)
            self.stop_key = self.stop_key.min(self.first_query + self.num_queries + op.window)

    def query(self, index: Value) -> View:
        """Returns the tile's query with this index, or its last one."""
        return self._head(self.first_query + index.min(self.num_queries - 1), self.head)

    def key(self, token: Value) -> View:
        """Returns a token's key, or the last one that the tile sees."""
        head = self.head // self._op.group_size + self._op.num_heads
        return self._head(token.min(self.stop_key - 1), head)

    def value(self, token: Value) -> View:
        op = self._op
        head = self.head // op.group_size + (op.num_heads + op.num_kv_heads)
        return self._head(token.min(self.stop_key - 1), head)

    def output(self, out: Buffer, index: Value) -> View:
        heads = out.shaped(token=None, head=self._op.num_heads, dim=self._op.head_dim)
        return heads.at(self.first_query + index, self.head)

    def bias_at(self, bias: Buffer, distance: Value) -> Value:
        """Loads the bias for a query that is this far after its key."""
        reach = bias.fixed(1) // 2
        return bias.by_rows()[self.head, distance.clamp(-reach, reach) + reach]

    def _head(self, token: Value, head: Value) -> View:
        dim = self._op.head_dim
        return self._qkv.shaped(token=None, head=self._qkv.fixed(1) // dim, dim=dim).at(token, head)
