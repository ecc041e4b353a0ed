"""Sampling, which turns each row of logits into a token and log-probabilities.

This is the CPU's kernel, and the arithmetic that it shares with `gpu/selection.py`.

A workgroup takes one row. Unless the row names a target token to score, it:

    1. copies the logits to scratch, less any penalties, with LOWEST for the tokens that a grammar
       forbids. For penalties it first counts the sequence's tokens there: see `common/history.py`;
    2. applies biases, which come as a list of edits to single logits;
    3. takes the argmax, which is the answer at temperature 0;
    4. otherwise turns the scratch row into weights, exp((logit - max) / temperature), finds one
       cutoff weight for top-k, top-p and min-p, and samples among the rest by Gumbel-max.

The noise is a hash of the token and the row's key, so a sample does not depend on the batch.
Log-probabilities come from the unedited logits. Nothing sorts: see `common/scores.py`.

    logits, scratch   [row][token]
    picks             [row][Pick]      the row's sampling parameters, with floats as their bits
    edits             [edit][Edit]
    masks             [mask][token / 32], a bit for each token
    penalties         [row][Penalty]
    out               [row][Picked]
"""

from collections.abc import Callable

from sharkrun.bundle.signature import (
    MAX_CONTEXT,
    MAX_TOP,
    PICKED_WIDTH,
    Edit,
    Penalty,
    Pick,
    Picked,
)
from sharkrun.export.kernels.common.history import SEEN, History, count_tokens
from sharkrun.export.kernels.common.scores import Scores
from sharkrun.export.kernels.dsl.memory import Buffer, View
from sharkrun.export.kernels.dsl.values import F32, I32, INDEX, Value
from sharkrun.export.kernels.dsl.workgroup import LOWEST, Strip, Workgroup
from sharkrun.export.ops import Select
from sharkrun.export.ops.sampling import scramble

Parameters = dict[Pick, Value]
Load = Callable[[Strip], Value]


def select(
    workgroup: Workgroup,
    op: Select,
    logits: Buffer,
    history: Buffer,
    rows: Buffer,
    picks: Buffer,
    edits: Buffer,
    masks: Buffer,
    penalties: Buffer,
    out: Buffer,
) -> None:
    kernel = workgroup.kernel
    scratch = kernel.scratch(logits.shape, "f32")
    (row,) = workgroup.grid(logits.size(0))
    parameters = read_parameters(picks, row)
    original = Scores(workgroup, logits, row)
    working = Scores(workgroup, scratch, row)

    token = kernel.variable(parameters[Pick.TARGET].min(original.size - 1))
    with kernel.when(token < 0):
        penalty = penalties.row(row.min(penalties.size(0) - 1))
        with kernel.when(penalty[Penalty.PROMPT_LENGTH] <= 0):
            _copy_masked(original.load, working, parameters[Pick.MASK], masks)
        with kernel.when(penalty[Penalty.PROMPT_LENGTH] > 0):
            sequence = History(workgroup, history, rows, parameters[Pick.SOURCE].max(0).to(INDEX))
            penalised = _penalised(original, working, sequence, penalty)
            _copy_masked(penalised, working, parameters[Pick.MASK], masks)
        _apply_edits(working, parameters, edits)
        greedy = working.best()
        token.set(greedy.column)
        with kernel.when(parameters[Pick.INV_TEMPERATURE].view(F32) > 0.0):
            token.set(_sample(working, parameters, greedy.score))
    _write_logprobs(original, token, parameters[Pick.NUM_TOP], out.row(row))


def read_parameters(picks: Buffer, row: Value) -> Parameters:
    pick = picks.row(row.min(picks.size(0) - 1))
    return {field: pick[field] for field in Pick}


def penalise(
    workgroup: Workgroup, logit: Value, count: Value, penalty: dict[Penalty, Value]
) -> Value:
    """Returns the logit of a token that is in the sequence, and was generated `count` times."""
    repetition = penalty[Penalty.REPETITION].view(F32)
    presence = penalty[Penalty.PRESENCE].view(F32)
    frequency = penalty[Penalty.FREQUENCY].view(F32)
    scaled = (logit > 0.0).where(logit / repetition, logit * repetition)
    return scaled - (count > 0.0).where(workgroup.fma(count, frequency, presence), 0.0)


def edit_range(parameters: Parameters, edits: Buffer) -> tuple[Value, Value]:
    start = parameters[Pick.FIRST_EDIT].clamp(0, edits.size(0))
    stop = start + parameters[Pick.NUM_EDITS].clamp(0, edits.size(0) - start)
    return start.to(INDEX), stop.to(INDEX)


def edit(logit: Value, fields: View) -> Value:
    """Applies one row of `edits` to its token's logit."""
    penalty = fields[Edit.PENALTY].view(F32)
    return (logit > 0.0).where(logit / penalty, logit * penalty) + fields[Edit.BIAS].view(F32)


def noise(workgroup: Workgroup, token: Value, parameters: Parameters) -> Value:
    """Returns a token's exponential variate. The largest weight over its variate is the sample."""
    bits = scramble(token, parameters[Pick.KEY_LOW], parameters[Pick.KEY_HIGH])
    return _exponential_variate(workgroup, bits)


def _penalised(original: Scores, marks: Scores, sequence: History, penalty: View) -> Load:
    """Counts a sequence's tokens into `marks`, and returns a reader of the penalised logits."""
    fields = {field: penalty[field] for field in Penalty}
    presence = fields[Penalty.PRESENCE].view(F32)
    frequency = fields[Penalty.FREQUENCY].view(F32)
    needs_counts = (presence.math("absf") + frequency.math("absf")) > 0.0
    count_tokens(marks, sequence, needs_counts.where(penalty[Penalty.PROMPT_LENGTH], MAX_CONTEXT))

    def load(strip: Strip) -> Value:
        logit = original.load(strip)
        count = marks.load(strip) - SEEN  # Negative, for a token that has not been seen.
        return (count >= 0.0).where(penalise(marks.workgroup, logit, count, fields), logit)

    return load


def _copy_masked(load: Load, working: Scores, mask_index: Value, masks: Buffer) -> None:
    """Step 1. A negative `mask_index` allows every token."""
    workgroup = working.workgroup
    mask = masks.row(mask_index.clamp(0, masks.size(0) - 1).to(INDEX))
    forced_bits = (mask_index < 0).where(workgroup.kernel.constant(0xFFFFFFFF, I32), 0)
    with workgroup.across(working.size) as strip:
        word = mask[workgroup.scalar_index(strip).min(working.size - 1) // 32] | forced_bits
        is_allowed = ((word >> (strip.index & 31)) & 1) > 0
        working.store(strip, is_allowed.where(load(strip), LOWEST))


def _apply_edits(working: Scores, parameters: Parameters, edits: Buffer) -> None:
    """Step 2, on one thread. A forbidden token stays forbidden, whatever its bias."""
    workgroup = working.workgroup
    start, stop = edit_range(parameters, edits)
    with workgroup.single_thread(), workgroup.kernel.loop(start, stop) as index:
        token = edits.row(index)[Edit.TOKEN].clamp(0, working.size - 1)
        old = working.view[token]
        new = edit(old, edits.row(index))
        working.view[token] = (old > LOWEST).where(new.max(LOWEST), old)


def _sample(working: Scores, parameters: Parameters, max_logit: Value) -> Value:
    """Step 4. Returns the token."""
    workgroup = working.workgroup
    inv_temperature = parameters[Pick.INV_TEMPERATURE].view(F32)
    with workgroup.across(working.size) as strip:
        logit = working.load(strip)
        weight = workgroup.exp((logit - max_logit) * inv_temperature)
        working.store(strip, (logit > LOWEST).where(weight, 0.0))
    cutoff = _find_cutoff(working, parameters)

    # Gumbel-max, with both sides exponentiated: the largest weight over an exponential variate.
    def perturbed(strip: Strip) -> Value:
        variate = noise(workgroup, strip.index, parameters)
        weight = working.load(strip)
        return (weight >= cutoff).where(weight / variate, LOWEST)

    return working.best(perturbed).column


def _find_cutoff(weights: Scores, parameters: Parameters) -> Value:
    """Returns the lowest weight that top-k, top-p and min-p all keep. The highest weight is 1."""
    kernel = weights.workgroup.kernel
    top_k = parameters[Pick.TOP_K]
    top_p = parameters[Pick.TOP_P].view(F32)
    cutoff = kernel.variable(0.0)
    with kernel.when((top_k > 0) & (top_k < weights.size)):
        cutoff.set(weights.cutoff(lambda weight: kernel.constant(1.0, weight.type), top_k.to(F32)))
    with kernel.when(top_p < 1.0):
        mass = weights.sum(lambda weight: (weight >= cutoff).where(weight, 0.0))
        cutoff.set(weights.cutoff(lambda weight: weight, top_p * mass).max(cutoff))
    return cutoff.max(parameters[Pick.MIN_P].view(F32))


def _exponential_variate(workgroup: Workgroup, bits: Value) -> Value:
    """Returns -log(1 - u), for a u in (0, 1) that is made from 32 random bits."""
    u = (((bits >> 1).to(F32) + 0.5) * 2.0**-31).min(1 - 2.0**-24)
    # Small values decide the sample, and there the Taylor series is more exact than `log`.
    fma = workgroup.fma
    series = u * fma(u, fma(u, fma(u, 1 / 4, 1 / 3), 1 / 2), 1.0)
    return (u < 1 / 32).where(series, (1.0 - u).math("log") * -1.0)


def _write_logprobs(logits: Scores, token: Value, num_top: Value, picked: View) -> None:
    """Writes the token, its log-probability, and the `num_top` most likely tokens with theirs."""
    workgroup = logits.workgroup
    max_logit = logits.best().score
    log_sum = logits.sum(lambda logit: workgroup.exp(logit - max_logit)).math("log")

    def logprob_bits(logit: Value) -> Value:
        return (logit - max_logit - log_sum).view(I32)

    with workgroup.single_thread():
        picked[Picked.TOKEN] = token
        picked[Picked.LOGPROB] = logprob_bits(logits.view[token])
        with workgroup.kernel.loop(Picked.TOP_TOKENS, PICKED_WIDTH) as field:
            picked[field] = 0

    count = num_top.clamp(0, min(MAX_TOP, logits.size)).to(INDEX)
    with logits.top_k(max_logit, count) as (rank, found), workgroup.single_thread():
        picked[Picked.TOP_TOKENS + rank] = found.column
        picked[Picked.TOP_LOGPROBS + rank] = logprob_bits(found.score)
