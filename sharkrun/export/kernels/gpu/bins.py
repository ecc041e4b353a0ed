"""Top-k, top-p and min-p as a radix select, over chunks that are each sorted into 256 bins.

A token's weight is exp((logit - max) / temperature). Its key is that weight as a float of 28 bits,
with five bits of exponent and subnormals, so keys sort as weights do. A key's top 8 bits are its
bin. Tokens whose key is 0 are left out: their weight is below 2**-53, and no noise lifts that far.

`sort_chunk` is a counting sort of one chunk. `SortedRow` adds up a row's bins and finds the one
that a cutoff falls in. It settles the cutoff's other 20 bits in three passes over that bin's
entries alone. A token's score is its weight over its noise, and the best kept one is the sample.

The order of a bin's entries depends on the threads' timing. So whatever is summed over them is an
integer: a weight counts as the top 19 bits of its significand. Floats are added in a fixed order.

    entries   [row][token]             a key's low 20 bits, then the token's place in its chunk
    bins      [row][chunk][bin][4]     where its entries start, their count, mass and best score
"""

from collections.abc import Callable

from sharkrun.bundle.signature import Pick
from sharkrun.export.kernels.common import selection
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value, ceil_div, vector
from sharkrun.export.kernels.gpu.chunks import CHUNK, NO_TOKEN, Chunk, best, num_chunks, ranked
from sharkrun.export.kernels.gpu.workgroup import GpuWorkgroup

NUM_BINS = 256  # One for each thread.
BIN_WORDS = 4
_LOW_BITS = 20  # Of a key, below its bin.
_PLACE_BITS = 12
_DROPPED_BITS = 5  # Of a significand, so that a chunk's sum fits in an i32.
_SMALLEST_NORMAL = 1 << 23  # As a key. Its weight is 2**-30.
_REBIAS = (127 - 31) << 23
_BINS_IN_FLIGHT = 16  # How many loads a thread issues together.
_ENTRIES_IN_FLIGHT = 4


def _key(weight: Value) -> Value:
    subnormal = (weight.min(2.0**-30) * 2.0**53).to(I32)
    return (weight >= 2.0**-30).where(weight.min(1.0).view(I32) - _REBIAS, subnormal)


def _weight(key: Value) -> Value:
    return (key >= _SMALLEST_NORMAL).where((key + _REBIAS).view(F32), key.to(F32) * 2.0**-53)


def _units(key: Value) -> Value:
    """Returns a key's weight as a whole number of `_unit(key)`."""
    significand = key.min((key & (_SMALLEST_NORMAL - 1)) | _SMALLEST_NORMAL)
    return significand >> _DROPPED_BITS


def _unit(key: Value) -> Value:
    return (((key >> 23).max(1) + (127 - 54 + _DROPPED_BITS)) << 23).view(F32)


def _score(
    workgroup: GpuWorkgroup, key: Value, token: Value, parameters: selection.Parameters
) -> Value:
    return _weight(key) / selection.noise(workgroup, token, parameters)


def sort_chunk(
    workgroup: GpuWorkgroup,
    chunk: Chunk,
    weigh: Callable[[Value], Value],
    parameters: selection.Parameters,
    entries: Buffer,
    bins: Buffer,
    row: Value,
    index: Value,
) -> None:
    """Writes one chunk's entries and bins. `weigh` turns an adjusted logit into its weight."""
    kernel = workgroup.kernel
    lane = workgroup.lane
    counts, masses, scores, cursors = (kernel.local(NUM_BINS, I32) for _ in range(4))
    counts[lane] = masses[lane] = scores[lane] = 0
    workgroup.barrier()
    with chunk.across() as places:
        keys = [_key(weigh(chunk.words[place].view(F32))) for place in places]
        own_scores = [
            _score(workgroup, key, chunk.first + place, parameters)
            for key, place in zip(keys, places, strict=True)
        ]
        for place, key, score in zip(places, keys, own_scores, strict=True):
            chunk.words[place] = key
            with kernel.when(key > 0):
                workgroup.atomic("add", counts, key >> _LOW_BITS, 1)
                workgroup.atomic("add", masses, key >> _LOW_BITS, _units(key))
                # The bits of a positive float sort as it does.
                workgroup.atomic("max", scores, key >> _LOW_BITS, score.view(I32))
    workgroup.barrier()

    count = counts[lane]
    cursors[lane] = start = workgroup.sum_above(count)
    workgroup.barrier()
    own_entries = entries.row(row).starting_at(chunk.first)
    with chunk.across() as places:
        for place in places:
            key = chunk.words[place]
            with kernel.when(key > 0):
                at = workgroup.atomic("add", cursors, key >> _LOW_BITS, 1)
                own_entries[at] = (key << _PLACE_BITS) | place
    workgroup.barrier()

    size = num_chunks(entries.fixed(1))
    records = kernel.view(bins, I32 * BIN_WORDS).shaped(row=None, chunk=size, bin=NUM_BINS)
    records[row, index, lane] = vector([start, count, masses[lane], scores[lane]])


class SortedRow:
    """A row of sorted chunks. Each thread holds the totals of one bin."""

    def __init__(self, workgroup: GpuWorkgroup, entries: Buffer, bins: Buffer, row: Value) -> None:
        self._workgroup = workgroup
        self._kernel = kernel = workgroup.kernel
        self._vocab_size = entries.fixed(1)
        self._num_chunks = size = num_chunks(self._vocab_size)
        self._entries = entries.row(row)
        records = kernel.view(bins, I32 * BIN_WORDS).shaped(row=None, chunk=size, bin=NUM_BINS)
        self._records = records.at(row)
        self._digit_counts = kernel.local(NUM_BINS, I32)
        self._digit_excess = kernel.local(NUM_BINS, I32)
        self._longest = kernel.local(NUM_BINS, I32)  # The most entries that a chunk has in each.
        self._passed = kernel.local(1, F32)

        count = kernel.variable(0, I32)
        longest = kernel.variable(0, I32)
        units = kernel.variable(0.0)
        self._score = kernel.variable(0.0)
        step = ceil_div(size, ceil_div(size, workgroup.unrolling(_BINS_IN_FLIGHT)))
        with kernel.loop(0, size, step) as first:
            chunks = [first + at for at in range(step)]
            loaded = [self._records[chunk.min(size - 1), workgroup.lane] for chunk in chunks]
            for chunk, record in zip(chunks, loaded, strict=True):
                _, own_count, mass, score = record.elements()
                count.set(count + (chunk < size).where(own_count, 0))
                longest.set(longest.max(own_count))
                units.set(units + (chunk < size).where(mass, 0).to(F32))
                self._score.set(score.view(F32).max(self._score))
        self._longest[workgroup.lane] = longest
        workgroup.barrier()
        self._count = count.to(F32)
        self._mass = units * _unit(workgroup.lane << _LOW_BITS)

    def sample(self, parameters: selection.Parameters) -> Value:
        """Returns the token that wins among those that top-k, top-p and min-p all keep."""
        workgroup = self._workgroup
        kernel = self._kernel
        top_k = parameters[Pick.TOP_K]
        top_p = parameters[Pick.TOP_P].view(F32)
        cutoff = kernel.variable(0, I32)
        kept = kernel.variable(self._mass)
        has_top_k = (top_k > 0) & (top_k < self._vocab_size)
        first = has_top_k.where(kernel.constant(0, INDEX), 1)
        stop = (top_p < 1.0).where(kernel.constant(2, INDEX), 1)
        with kernel.loop(first, stop) as turn:  # Top-k, and then top-p of what that keeps.
            by_mass = turn > 0
            goal = by_mass.where(top_p * workgroup.sum(kept), top_k.to(F32))
            key, share = self._cutoff(goal, by_mass)
            cutoff.set(key.max(cutoff))
            kept.set(share)
        cutoff.set(cutoff.max(_key(parameters[Pick.MIN_P].view(F32).max(0.0))))

        score = kernel.variable(0.0)
        winner = kernel.variable(NO_TOKEN, I32)

        def compete(key: Value, token: Value) -> None:
            own = _score(workgroup, key, token, parameters)
            wins = (key >= cutoff) & ((own > score) | ((own == score) & (token < winner)))
            winner.set(wins.where(token, winner))
            score.set(wins.where(own, score))

        # The best bin has the winner, unless the cutoff is in it. Then the next best may have it.
        last_bin = cutoff >> _LOW_BITS
        scores = [(workgroup.lane >= last_bin).where(self._score, 0.0)]
        is_open = kernel.variable(last_bin >= 0)
        with (
            ranked(workgroup, scores, [workgroup.lane], kernel.constant(2, I32)) as (_, found),
            kernel.when(is_open),
        ):
            self._visit(found.column, compete)
            is_open.set(found.column == last_bin)
        return best(workgroup, [score], [winner]).column

    def _cutoff(self, goal: Value, by_mass: Value) -> tuple[Value, Value]:
        """Finds the highest key such that the count or the mass from it up reaches `goal`.

        It also returns this thread's share of that mass.
        """
        kernel = self._kernel
        lane = self._workgroup.lane
        found = kernel.variable(0, I32)
        left = kernel.variable(goal)
        kept = kernel.variable(0.0)
        # The bin, and then digits of 8, 8 and 4 bits.
        with kernel.loop(0, 4) as level:
            shift = (_LOW_BITS - 8 * level.to(I32)).max(0)
            count = kernel.variable(self._count)
            mass = kernel.variable(self._mass)
            with kernel.when(level > 0):
                num_digits = (shift > 0).where(kernel.constant(NUM_BINS, I32), 16)
                in_digit = self._count_digits(found.now, shift, num_digits)
                count.set(in_digit[0])
                mass.set(in_digit[1])
            digit, rest = self._choose(by_mass.where(mass, count), left)
            found.set(found | (digit << shift))
            left.set(rest)
            is_kept = (lane > digit) | ((lane == digit) & (shift == 0))
            kept.set(kept + is_kept.where(mass, 0.0))
        return found.now, kept.now

    def _count_digits(self, prefix: Value, shift: Value, num_digits: Value) -> tuple[Value, Value]:
        """Returns the count and the mass of the keys that follow `prefix` with this thread's digit.

        The mass is summed as each key's excess over the digit's lowest key, which cannot overflow.
        """
        workgroup = self._workgroup
        lane = workgroup.lane
        self._digit_counts[lane] = self._digit_excess[lane] = 0
        workgroup.barrier()

        def add(key: Value, token: Value) -> None:
            digit = (key ^ prefix) >> shift
            with self._kernel.when(digit < num_digits):
                excess = (key & ((1 << shift) - 1)) >> _DROPPED_BITS
                workgroup.atomic("add", self._digit_counts, digit, 1)
                workgroup.atomic("add", self._digit_excess, digit, excess)

        self._visit(prefix >> _LOW_BITS, add)
        workgroup.barrier()
        count = self._digit_counts[lane].to(F32)
        lowest = _units(prefix | (lane << shift)).to(F32)
        return count, workgroup.fma(count, lowest, self._digit_excess[lane].to(F32)) * _unit(prefix)

    def _choose(self, amount: Value, goal: Value) -> tuple[Value, Value]:
        """Finds the highest thread such that the amounts from it up reach `goal`, or else thread 0.

        It also returns what the threads above that one leave of the goal.
        """
        workgroup = self._workgroup
        above = workgroup.sum_above(amount)
        reaches = (amount > 0.0) & (above + amount >= goal)
        chosen = workgroup.reduce(reaches.where(workgroup.lane, 0), Value.max)
        with self._kernel.when(workgroup.lane == chosen):
            self._passed[0] = above
        workgroup.barrier()
        return chosen, goal - self._passed[0]

    def _visit(self, bin: Value, visit: Callable[[Value, Value], None]) -> None:
        """Calls `visit` with each key of a bin and its token. A few threads share each chunk."""
        kernel = self._kernel
        workgroup = self._workgroup
        sharing = max(workgroup.width // self._num_chunks, 1)
        count_at_once = workgroup.unrolling(_ENTRIES_IN_FLIGHT)
        longest = self._longest[bin].to(INDEX)
        for first_item in range(0, self._num_chunks * sharing, workgroup.width):
            item = workgroup.lane + first_item
            chunk = (item // sharing).min(self._num_chunks - 1)
            start, count, _, _ = self._records[chunk, bin].elements()
            count = (item < self._num_chunks * sharing).where(count, 0)
            entries = self._entries.starting_at(chunk * CHUNK + (count > 0).where(start, 0))
            with kernel.loop(0, longest, sharing * count_at_once) as first:
                ranks = [item % sharing + first + n * sharing for n in range(count_at_once)]
                loaded = [entries[(rank < count).where(rank, 0)] for rank in ranks]
                for rank, entry in zip(ranks, loaded, strict=True):
                    with kernel.when(rank < count):
                        key = (bin << _LOW_BITS) | (entry >> _PLACE_BITS)
                        visit(key, chunk * CHUNK + (entry & (CHUNK - 1)))
