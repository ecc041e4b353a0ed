"""The kernels that copy rows by index, for any target."""

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.projection import read_weight
from sharkrun.export.kernels.team import Team
from sharkrun.export.kernels.values import INDEX
from sharkrun.export.ops import Embed, Take
from sharkrun.runtime.signature import PICKED_WIDTH, Pick, Picked


def embed(
    team: Team, op: Embed, tokens: Buffer, previous: Buffer, weight: Buffer, out: Buffer
) -> None:
    matrix = op.matrix
    (row,) = team.grid(tokens.size(0))
    given = tokens[row]
    earlier = (-1 - given).clamp(0, previous.size(0) - 1) * PICKED_WIDTH + Picked.TOKEN
    token = (given < 0).where(previous[earlier], given).clamp(0, matrix.outputs - 1).to(INDEX)
    with team.across(matrix.inputs) as strip:
        values = read_weight(team, matrix, weight, token, strip.keep(strip.index, 0))
        team.store(out, row * matrix.inputs, strip, values)


def take(team: Team, op: Take, x: Buffer, picks: Buffer, out: Buffer) -> None:
    width = x.fixed(1)
    (row,) = team.grid(picks.size(0))
    source = picks[row * len(Pick) + Pick.SOURCE].clamp(0, x.size(0) - 1).to(INDEX)
    with team.across(width) as strip:
        team.store(out, row * width, strip, team.load(x, source * width, strip))
