"""Looking tokens up in a packed matrix on a CPU."""

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.cpu.team import CpuTeam
from sharkrun.export.kernels.lookup import token_at
from sharkrun.export.kernels.values import F32, I32, INDEX, Value
from sharkrun.export.ops import Embed
from sharkrun.export.packing import SCALE_WORDS, TILE, Matrix
from sharkrun.export.quantise import BLOCK


def embed(
    team: CpuTeam, op: Embed, tokens: Buffer, previous: Buffer, weight: Buffer, out: Buffer
) -> None:
    matrix = op.matrix
    (row,) = team.grid(tokens.size(0))
    token = token_at(op, tokens, previous, row).to(INDEX)
    with team.across(matrix.inputs) as strip:
        values = _read(team, matrix, weight, token, strip.keep(strip.index, 0))
        team.store(out, row * matrix.inputs, strip, values)


def _read(team: CpuTeam, matrix: Matrix, words: Buffer, column: Value, index: Value) -> Value:
    """One f32 weight for each lane, out of a packed matrix."""
    base, within = column // TILE * matrix.tile_words, (column % TILE).to(I32)

    def half(first_word: Value, element: Value) -> Value:
        return team.gather(words, base, first_word + (element >> 1)) >> ((element & 1) << 4)

    if matrix.kind == "f32":
        return team.gather(words, base, index * TILE + within).view(F32)
    if not matrix.is_quantised:
        return team.widen(half(index * (TILE // 2), within), matrix.kind)
    block = index // BLOCK * matrix.block_words
    if matrix.kind == "q4":
        word = team.gather(words, base, block + SCALE_WORDS + index % BLOCK // 8 * TILE + within)
        code = (word >> index % 4 * 8 + (index & 4) & 15) - 8
    else:
        pair = half(block + SCALE_WORDS + index % BLOCK // 2 * (TILE // 2), within)
        code = (pair << (24 - ((index & 1) << 3))).shift_signed(24)
    return code.to(F32) * team.widen(half(block, within), "f16")
