"""The kernels that send tokens to a mixture of experts and back.

The experts' matmuls take a row for each token and choice, sorted by expert. A choice's "place" is
the index of its row there. Four kernels surround those matmuls:

    route    takes each token's top-k experts, and their softmax weights
    group    sorts the choices by expert, with a stable counting sort
    spread   copies each token's row to its k places (the permute)
    blend    adds up a token's k weighted results, best expert first (the unpermute)

`group` is a single workgroup, and a GPU has its own in `gpu/grouping.py`. The others have one for
each token. The order of every sum is fixed.

    choices, weights, places   [token][k]
    groups                     [entry][expert, first place], with unused experts last
"""

from sharkrun.export.kernels.common.scores import Scores
from sharkrun.export.kernels.dsl.memory import Buffer
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Operand, Value
from sharkrun.export.kernels.dsl.workgroup import Workgroup
from sharkrun.export.ops.experts import Blend, Group, Route, Spread


def route(
    workgroup: Workgroup, op: Route, logits: Buffer, choices: Buffer, weights: Buffer
) -> None:
    kernel = workgroup.kernel
    numerators = kernel.local(op.chosen, F32)
    (token,) = workgroup.grid(logits.size(0))
    scores = Scores(workgroup, logits, token)
    denominator = kernel.variable(0.0)
    max_score = scores.best().score
    with scores.top_k(max_score, op.chosen) as (rank, expert):
        numerator = workgroup.exp(expert.score - max_score)
        denominator.set(denominator + numerator)
        with workgroup.single_thread():
            choices.row(token)[rank] = expert.column
            numerators[rank] = numerator
    if not op.normalises:  # The softmax is over all the experts.
        denominator.set(scores.sum(lambda score: workgroup.exp(score - max_score)))
    for rank in workgroup.parallel_for(op.chosen):
        weights.row(token)[rank] = numerators[rank] / denominator


def group(workgroup: Workgroup, op: Group, choices: Buffer, places: Buffer, groups: Buffer) -> None:
    """One CPU thread counts each expert's choices, lists the experts, and places the choices."""
    kernel = workgroup.kernel
    counts = kernel.local(op.count, I32)
    next_places = kernel.local(op.count, I32)
    workgroup.grid(1)
    num_choices = choices.size(0) * choices.fixed(1)
    with kernel.loop(0, op.count) as expert:
        counts[expert] = 0
    with kernel.loop(0, num_choices) as choice:
        expert = choices[choice].clamp(0, op.count - 1)
        counts[expert] = counts[expert] + 1

    place = kernel.variable(0, I32)
    entry = kernel.variable(0, INDEX)
    for is_used in (True, False):
        with (
            kernel.loop(0, op.count) as expert,
            kernel.when(counts[expert] > 0 if is_used else counts[expert] == 0),
        ):
            groups.row(entry)[0] = expert
            groups.row(entry)[1] = place
            next_places[expert] = place
            place.set(place + counts[expert])
            entry.set(entry + 1)

    with kernel.loop(0, num_choices) as choice:
        expert = choices[choice].clamp(0, op.count - 1)
        places[choice] = next_places[expert]
        next_places[expert] = next_places[expert] + 1


def spread(workgroup: Workgroup, op: Spread, x: Buffer, places: Buffer, out: Buffer) -> None:
    (token,) = workgroup.grid(x.size(0))
    own_places = _places_of(places, token, out)
    with workgroup.across(x.fixed(1)) as strip:
        value = workgroup.read(x.row(token), strip)
        for place in own_places:
            workgroup.write(out.row(place), strip, value)


def blend(
    workgroup: Workgroup,
    op: Blend,
    residual: Buffer | None,
    y: Buffer,
    places: Buffer,
    weights: Buffer,
    out: Buffer,
) -> None:
    (token,) = workgroup.grid(places.size(0))
    own_places = _places_of(places, token, y)
    with workgroup.across(y.fixed(1)) as strip:
        total: Operand = workgroup.read(residual.row(token), strip) if residual else 0.0
        for rank, place in enumerate(own_places):
            weight = weights.row(token)[rank]
            total = workgroup.fma(workgroup.read(y.row(place), strip), weight, total)
        assert isinstance(total, Value)
        workgroup.write(out.row(token), strip, total)


def _places_of(places: Buffer, token: Value, sorted_rows: Buffer) -> list[Value]:
    """Returns a token's places, clamped to the rows that exist."""
    given = (places.row(token)[rank] for rank in range(places.fixed(1)))
    return [place.to(INDEX).clamp(0, sorted_rows.size(0) - 1) for place in given]
