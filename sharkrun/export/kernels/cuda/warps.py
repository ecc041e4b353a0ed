"""The two ways to divide a span's arithmetic between a workgroup's warps. They give the same bits.

A kernel gives its queries to `hold`. For each span it calls `score`, then has a barrier, and then
calls `scores` in the warps that have work.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from sharkrun.bundle.signature import SPAN
from sharkrun.export.kernels.cuda.ptx import WARP
from sharkrun.export.kernels.cuda.spans import NUM_WARPS, THREADS, Query, Span
from sharkrun.export.kernels.dsl.builder import Variable
from sharkrun.export.kernels.dsl.values import F32, I32, Size, Value, ceil_div, vector
from sharkrun.export.kernels.gpu.matrix import ROWS, Words
from sharkrun.export.ops import Attend

_LANE_SCORES = SPAN // 4  # Of one query.
_MAX_WARP_DIMS = 128


class ByQuery:
    """Each warp takes 16 of the tile's queries, and does everything for them.

    A large head's `acc` would not fit in registers. Two warps then compute the same scores, and
    each takes half of the dimensions.
    """

    def __init__(self, span: Span, num_queries: Value) -> None:
        self._span = span
        sharing = NUM_WARPS * ROWS // self.capacity(span.op)
        first = span.unit.wave // sharing * ROWS
        self._has_work = first < num_queries
        self.queries = [first + row for row in span.unit.rows]  # This lane's, within the tile.
        num_dims = span.head_dim // sharing
        first_dim = span.unit.wave % sharing * num_dims
        # Where each 8 dimensions of this warp's `acc` start.
        self.dims: Sequence[Size] = [first_dim + d for d in range(0, num_dims, 8)]

    @staticmethod
    def capacity(op: Attend) -> int:
        """Returns how many queries it takes."""
        return NUM_WARPS * ROWS // ceil_div(op.paging.head_dim, _MAX_WARP_DIMS)

    def working(self) -> AbstractContextManager[None]:
        return self._span.kernel.when(self._has_work)

    def hold(self, queries: Sequence[Query]) -> None:
        """Keeps the queries in shared memory, since the scores and `acc` need the registers."""
        span = self._span
        shared = span.kernel.local_array(I32 * 4, step=span.head_dim // 16, thread=THREADS)
        self._held = shared.starting_at(0, span.workgroup.lane)
        first, second = (query.words for query in queries)
        for step in range(span.head_dim // 16):
            at = 2 * step
            self._held[step, 0] = vector([first[at], second[at], first[at + 1], second[at + 1]])

    def score(self) -> None:
        span = self._span

        def queries(d: int) -> list[Words]:
            words = self._held[d // 16, 0].elements()
            return [words[::2], words[1::2]]

        self._scores = [[span.kernel.variable(0.0) for _ in range(_LANE_SCORES)] for _ in range(2)]
        with self.working():
            for own, computed in zip(self._scores, span.scores(queries, 0, SPAN), strict=True):
                for variable, value in zip(own, computed, strict=True):
                    variable.set(value)

    def scores(self) -> list[list[Variable]]:
        return self._scores


class ByPosition:
    """For the queries of one token, which would leave `ByQuery` with a single slow warp.

    Each warp scores a quarter of the positions, and they exchange the scores in shared memory. Each
    then computes the whole softmax, and a quarter of the dimensions of `acc`.
    """

    def __init__(self, span: Span) -> None:
        self._span = span
        self.queries = span.unit.rows[: self.capacity(span.op) // 8]
        # If the dimensions do not divide evenly, the last 8 are computed more than once.
        starts = range(0, span.head_dim, 8 * NUM_WARPS)
        self.dims: Sequence[Size] = [
            (span.unit.wave * 8 + start).min(span.head_dim - 8) for start in starts
        ]
        self._shared = span.kernel.local_array(
            F32 * 4, query=len(self.queries), quad=_LANE_SCORES // 4, lane=WARP
        )

    @staticmethod
    def capacity(op: Attend) -> int:
        """Returns how many queries it takes."""
        return min(ceil_div(op.group_size, 8) * 8, ROWS)

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def hold(self, queries: Sequence[Query]) -> None:
        self._held = [query.words for query in queries]

    def score(self) -> None:
        span = self._span

        def queries(d: int) -> list[Words]:
            return [words[d // 8 :][:2] for words in self._held]

        count = SPAN // NUM_WARPS
        for index, scores in enumerate(span.scores(queries, span.unit.wave * count, count)):
            own = self._shared.starting_at(index, span.unit.wave * (len(scores) // 4), span.lane)
            for at in range(0, len(scores), 4):
                own[0, at // 4, 0] = vector(scores[at : at + 4])

    def scores(self) -> list[list[Variable]]:
        span = self._span
        return [
            [
                span.kernel.variable(score)
                for quad in range(_LANE_SCORES // 4)
                for score in self._shared[index, quad, span.lane].elements()
            ]
            for index in range(len(self.queries))
        ]
