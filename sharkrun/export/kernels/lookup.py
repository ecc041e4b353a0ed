"""Picking rows by index, for any target."""

from sharkrun.export.kernels.builder import Buffer
from sharkrun.export.kernels.team import Team
from sharkrun.export.kernels.values import INDEX, Value
from sharkrun.export.ops import Embed, Take
from sharkrun.runtime.signature import PICKED_WIDTH, Pick, Picked


def token_at(op: Embed, tokens: Buffer, previous: Buffer, row: Value) -> Value:
    given = tokens[row]
    earlier = (-1 - given).clamp(0, previous.size(0) - 1) * PICKED_WIDTH + Picked.TOKEN
    return (given < 0).where(previous[earlier], given).clamp(0, op.matrix.outputs - 1)


def take(team: Team, op: Take, x: Buffer, picks: Buffer, out: Buffer) -> None:
    width = x.fixed(1)
    (row,) = team.grid(picks.size(0))
    source = picks[row * len(Pick) + Pick.SOURCE].clamp(0, x.size(0) - 1).to(INDEX)
    with team.across(width) as strip:
        team.store(out, row * width, strip, team.load(x, source * width, strip))
