"""The kernels' test cases: each op, with inputs of awkward sizes.

The op's torch definition gives the expected values, and `checks` says what is tested.
"""

import functools
import itertools
from dataclasses import dataclass, replace

import torch

from sharkrun.bundle.signature import BAND, PICKED_WIDTH, READ_WORDS, Penalty, Pick, mask_width
from sharkrun.export import ops
from sharkrun.export.dtypes import DTYPES, FLOATS
from sharkrun.export.ops import experts, lora, probes, tensor_parallel
from sharkrun.export.ops.reorder import Reorder
from sharkrun.export.per_token import per_token
from sharkrun.export.weights import numbers
from sharkrun.export.weights.packing import Matrix
from sharkrun.export.weights.quantise import Quantised, QuantisedFormat, Quantiser
from tests.export.kernels import programs

F32_TOLERANCE = 2e-5
SHORT_SUM_TOLERANCE = 3e-6  # For ops that add up only a few terms.


@dataclass(frozen=True)
class Case:
    """An op, and the arguments to call it with."""

    op: ops.Op
    calls: list[tuple]  # Argument lists that differ only in their dynamic sizes and values.
    dynamic: dict[int, int]  # For an argument's index, how many of its leading axes are dynamic.
    tolerance: float = F32_TOLERANCE
    tuned_as: str = "prefill"  # The entry point whose choice of kernels it gets.
    has_outliers: bool = False  # Then the tolerance is a share of each row's largest result.
    has_whole_inputs: bool = False  # Then rounding to 8 bits or to bf16 does not change them.


def i32(values):
    return torch.tensor(values, dtype=torch.int32)


def bits(number):
    """An f32's bits, as an int."""
    return int(torch.tensor(float(number)).view(torch.int32))


def pick(source=0, temperature=0, top_p=1, min_p=0, target=-1, mask=-1, **integers):
    """One row of the `picks` table. `integers` sets other fields of `Pick`, by lower-case name."""
    fields = dict.fromkeys(Pick, 0) | {Pick[name.upper()]: n for name, n in integers.items()}
    fields |= {Pick.SOURCE: source, Pick.TARGET: target, Pick.MASK: mask}
    fields |= {Pick.TOP_P: bits(top_p), Pick.MIN_P: bits(min_p)}
    fields[Pick.INV_TEMPERATURE] = bits(1 / temperature if temperature else 0)
    return [fields[field] for field in Pick]


def stacked_outputs(matrix):
    """The rows of its weights: the gate's and the up matrix's, if it is gated."""
    return 2 * matrix.outputs if matrix.gated else matrix.outputs


def random_codes(format, outputs, inputs):
    """Weights of a format that cannot round floats, with fields and multipliers of all sizes."""
    fields = torch.randint(1 << format.bits, (outputs, inputs), dtype=torch.int32)
    num_blocks = -(-inputs // format.block_size)
    terms = torch.randn(outputs, num_blocks, format.layout.num_terms) / inputs**0.5
    terms[..., 0] /= format.max_code
    if not format.has_integer_codes:
        fields = without_fp8_nan(fields)
    multipliers = None
    if format.group_size:
        shape = (outputs, terms[0].numel() * format.block_size // format.group_size)
        multipliers = torch.randint(-128, 128, shape, dtype=torch.int8)
        if format.multiplier_type == "e4m3":
            multipliers = without_fp8_nan(multipliers)
        terms /= 128
    if format.has_zero_points:
        terms[..., 1] = torch.randint(-format.max_code, format.max_code, terms.shape[:2])
        terms[..., 0] /= 2
    if format.scale_type == "e8m0":
        terms = terms.abs()
    terms[0] = 0
    for term, kind in enumerate(format.layout.term_types):
        terms[..., term] = numbers.decode(numbers.encode(terms[..., term], kind), kind)
    codes = format.from_fields(fields).to(torch.int8)
    return Quantised(codes, terms.flatten(1), format, multipliers)


def without_fp8_nan(fields):
    return fields.where(fields & 0x7F != 0x7F, 0)


def packed(matrix):
    """The shards of random weights, with one output all zeros."""
    format = matrix.format
    if isinstance(format, QuantisedFormat) and not isinstance(format, Quantiser):
        weight = random_codes(format, stacked_outputs(matrix), matrix.inputs)
    else:
        weight = torch.randn(stacked_outputs(matrix), matrix.inputs) / matrix.inputs**0.5
        weight[0] = 0
    return matrix.pack(weight).split([len(tiles) for tiles in matrix.shards])


def projection(order, format, outputs, inputs, gated=False, activation=None, extras="", rows=77):
    """A matmul, called with all the rows and then with ever more of the last ones.

    `extras` names any of the op's optional arguments, "shards" to split the weights on a GPU, and
    "whole" for activations that a CPU's rounding does not change.
    """
    matrix = Matrix(outputs, inputs, format, gated, order)
    if "shards" in extras and order == "gpu":
        matrix = replace(matrix, max_bytes=6 * 4 * matrix.tile_words)
    shards = packed(matrix)
    width = stacked_outputs(matrix)
    x, added, residual = (torch.randn(rows, size) for size in (inputs, width, outputs))
    x[1] = 0
    x[2, 0] = 8
    if "whole" in extras:  # Steps of 1/32 up to 127 in every block, which 8 bits hold exactly.
        x = (x * 32).round().clamp(-127, 127) / 32
        x[:, ::32] = 127 / 32
    norm = torch.randn(inputs) if "norm" in extras else None
    bias = torch.randn(width) if "bias" in extras else None
    calls = [
        (
            x[-rows:],
            norm,
            bias,
            added[-rows:] if "added" in extras else None,
            residual[-rows:] if "residual" in extras else None,
            None,
            *shards,
        )
        for rows in (len(x), 1, 2, 3, 4, 5, 7, 9, 13, 15, 21, 32, 33, 37)
    ]
    if gated and activation is None:
        activation = "silu"
    op = ops.Project(matrix, 0.0 if norm is None else 1e-5, activation)
    return Case(op, calls, {0: 1, 3: 1, 4: 1}, has_whole_inputs="whole" in extras)


def mixture(order, format, gated):
    """Five experts, of which one has several bands of rows and one has none."""
    one = Matrix(37, 50, format, gated, order)
    matrix = replace(one, count=5, max_bytes=40 * one.tile_words if order == "gpu" else 0)
    tiles = torch.cat([packed(one)[0] for _ in range(5)]).split(list(map(len, matrix.shards)))
    choices = i32([0, 1, 1, *[3] * 70, 4, 4, 4, 4])
    x = torch.randn(len(choices), 50)
    norm = torch.randn(50)
    calls = [
        (x[-n:], norm, None, None, None, experts.Group(5)(choices[-n:])[1], *tiles)
        for n in (len(x), 1, 5, 38)
    ]
    op = ops.Project(matrix, 1e-5, "silu" if gated else None)
    return Case(op, calls, {0: 1})


def with_outlier_inputs(case):
    """Rows beyond the range of f16, among ordinary ones. Every call has the last row."""
    x, *_, residual, _ = case.calls[0][:6]  # The other calls are views of these.
    x[-1, -1] = 300_000
    x[-3, 0] = -65_504  # The largest that needs no scale.
    x[-4, 5] = -70_000
    x[-12, x.shape[1] // 2] = 3e38
    for row, size in ((-6, 1e5), (-20, 1e30), (3, 1e9)):
        x[row] *= size
        residual[row] *= size
    return replace(case, calls=case.calls[:4] + case.calls[-4:-3], has_outliers=True)


def with_outlier_norm(case):
    """The norm's weight takes most rows beyond the range of f16, each by its own amount."""
    x, norm = case.calls[0][:2]  # The other calls are views of these.
    norm[-2] = 1e6
    x[-1, -2] = 1
    x[::3, -2] = 0
    return replace(case, calls=case.calls[:4], has_outliers=True)


def routing():
    logits = torch.randn(9, 19)
    x = torch.randn(9, 37)
    logits[0, [3, 17]] = 5  # A tie.
    choices, weights = experts.Route(3, False)(logits)
    places, _ = experts.Group(19)(choices)
    blended = torch.randn(27, 37), places, weights
    return {
        "route": Case(experts.Route(3, False), [(logits,)], {0: 1}, SHORT_SUM_TOLERANCE),
        "route_normalised": Case(experts.Route(2, True), [(logits,)], {0: 1}, SHORT_SUM_TOLERANCE),
        "group": Case(experts.Group(19), [(choices,), (choices[:1],)], {0: 1}, 0),
        "spread": Case(experts.Spread(), [(x, places)], {0: 1, 1: 1}, 0),
        "blend": Case(
            experts.Blend(), [(x, *blended)], dict.fromkeys(range(4), 1), SHORT_SUM_TOLERANCE
        ),
        "blend_onto_zero": Case(
            experts.Blend(), [(None, *blended)], {1: 1, 2: 1, 3: 1}, SHORT_SUM_TOLERANCE
        ),
    }


BANDS = [[1, 4, 0, 6, 2], [-1, 1, 7, 1, 1], [0, 3, 5, 3, 3], [1, *[8] * BAND]]


def lora_case(op, inputs):
    """LoRA with two adapter slots. The second skips one module, and some tokens have no adapter."""
    index = torch.zeros(2, 1 + len(op.widths), 3, dtype=torch.int32)
    offset = 16
    for part, width in enumerate(op.widths, 1):
        second_rank = 16 if part > 1 else 0
        index[:, part] = i32([[offset, 48, bits(0.3)], [offset, second_rank, bits(2)]])
        offset += 48 * (inputs + width + -width % 16)
    matrices = (torch.randn(2, offset) / 8).to(FLOATS[op.kind])
    y = torch.randn(9, sum(op.widths)) if op.passes_on else None
    norm = gains_by_slot(inputs) if op.norm_epsilon else None
    call = torch.randn(9, inputs), y, norm, 1, i32(BANDS), index.flatten(1), matrices
    return Case(op, [call], {0: 1, 1: 1, 2: 1, 4: 1, 5: 1, 6: 2}, SHORT_SUM_TOLERANCE)


def gains_by_slot(size):
    """A row of a norm's gains for each token of `BANDS`. Tokens of one slot have the same."""
    slot_of = {token: slot for slot, *tokens in BANDS for token in tokens}
    return torch.randn(3, size)[[slot_of[token] for token in range(9)]]


def saved_modules():
    """The first slot has all three of a table's entries, and the second has no whole table."""
    vocab, width, rank = 150, 21, 32
    whole_at = rank * (160 + 32)
    cleared_at = whole_at + 160 * width
    pair = [0, rank, bits(0.3)]
    cleared = [cleared_at, 1, 0]
    unused = [0, 0, 0]
    index = i32([[unused, pair, [whole_at, 140, 0], cleared], [unused, pair, unused, cleared]])
    matrices = torch.randn(2, cleared_at + 160) / 8
    matrices[:, cleared_at:] = torch.arange(160) % 3 == 0
    slots = i32(BANDS), index.flatten(1), matrices.half()
    dynamic = {0: 1, 1: 1, 2: 1, 4: 1, 5: 1, 6: 2}

    x = torch.randn(9, width)
    previous = torch.zeros(1, PICKED_WIDTH, dtype=torch.int32)
    previous[0, 0] = 17
    embedded = x, i32([149, 3, 3, 4, 16, -1, 0, 8, 77]), previous, 1, *slots
    logits = x, torch.randn(9, vocab), gains_by_slot(width), 1, *slots
    norm = lora.NormWeights((lora.NormPart(20, 0.5, 1.0), lora.NormPart(130)), "f16")
    weights = x, torch.randn(150), 1, *slots
    picks = [(i32(BANDS), i32([pick(n) for n in each])) for each in ([2, 4, 7], range(9), [0])]
    return {
        "adapt_picks": Case(lora.PickBands(), picks, {0: 1, 1: 1}, 0),
        "adapt_norm": Case(norm, [weights], {0: 1, 3: 1, 4: 1, 5: 2}, SHORT_SUM_TOLERANCE),
        "adapt_embedding": Case(
            lora.AdaptEmbedding(vocab, 8.5, "f16"), [embedded], dynamic, SHORT_SUM_TOLERANCE
        ),
        "adapt_logits": Case(
            lora.ReplaceLogits(1e-5, "f16"), [logits], dynamic, SHORT_SUM_TOLERANCE
        ),
    }


def norms():
    x = torch.randn(3, 120) + 2
    weight, bias = torch.randn(2, 120)
    residual = torch.randn(3, 120)
    heads = ops.Norm(1e-5, 20, (3, 2))
    layer = ops.Norm(1e-5, 120, centres=True)
    rows = i32([[0, 5, 0], [2, 9, 0]])
    return {
        "norm_heads": Case(heads, [(x, weight[:40], None, None)], {0: 1}, SHORT_SUM_TOLERANCE),
        "norm_layer": Case(layer, [(x, weight, bias, residual)], {0: 1, 3: 1}, SHORT_SUM_TOLERANCE),
        "positions": Case(ops.AddPositions(), [(x, rows, torch.randn(10, 120))], {0: 1, 1: 2}, 0),
    }


def embedding(order, format, max_bytes=0, scale=1.0, inputs=150):
    """A lookup of tokens, of which the negative ones stand for the last step's picks."""
    matrix = Matrix(37, inputs, format, False, order, max_bytes if order == "gpu" else 0)
    previous = torch.zeros(2, PICKED_WIDTH, dtype=torch.int32)
    previous[:, 0] = i32([5, 35])
    calls = [(i32(tokens), previous, *packed(matrix)) for tokens in ([0, 36, -2, 16, -1, 15], [7])]
    return Case(ops.Embed(matrix, scale), calls, {0: 1, 1: 1}, 0)


def paged(paging, spans, written):
    """Lays out sequences on shuffled pages, and returns the cache, the rows and the token count.

    A span is the (start, length) of a sequence's new tokens. The cache is NaN except for the
    tokens before `start`, and also the new ones if `written`.
    """
    counts = [-(-(start + length) // paging.page_size) for start, length in spans]
    free = iter(torch.randperm(sum(counts) + 2).tolist())
    num_bytes = paging.page_elements * paging.element_bytes
    cache = torch.full(
        (sum(counts) + 2, num_bytes), -1, dtype=torch.int8
    )  # NaN, in any float type.
    cache = cache.view(DTYPES[paging.element])
    rows = []
    offset = 0
    for (start, length), count in zip(spans, counts, strict=True):
        pages = [next(free) for _ in range(count)]
        rows.append([offset, start, *pages, *[0] * (max(counts) - count)])
        offset += length
        seen = torch.arange(start + length if written else start)
        slots = i32(pages)[seen // paging.page_size], seen % paging.page_size
        new = torch.randn(2, len(seen), paging.num_kv_heads, paging.head_dim)
        paging.write(cache, 1, slots, *new)
    return cache, i32(rows), offset


RAGGED = [(0, 37), (125, 6), (5, 1), (254, 4)]
SINGLE = [(position, 1) for position in (0, 15, 16, 127, 128, 300)]


def cache_ops(order, kind, num_heads, num_kv_heads, head_dim, page_size, window=0, decode=False):
    """Yields a case that stores keys and values, and then one that attends to them."""
    paging = ops.Paging(2, num_kv_heads, head_dim, page_size, kind, order)
    spans = SINGLE if decode else RAGGED
    cache, rows, count = paged(paging, spans, written=False)
    qkv = torch.randn(count, (num_heads + 2 * num_kv_heads) * head_dim)
    qkv[0, -4:] = torch.tensor([1e6, -3e-6, 1 + 2**-11, 1 + 3 * 2**-8])
    # RoPE on some of a head's dimensions, on none, or on all.
    num_rotated_pairs = {24: 5, 6: 0, 48: 16}.get(head_dim, head_dim // 2)
    angles = torch.rand(301, num_rotated_pairs) * 7
    table = torch.cat([angles.cos(), angles.sin()], 1) if num_rotated_pairs else None
    call = qkv, cache, rows, 1, table
    yield Case(ops.RotateAndStore(paging, num_heads, decode), [call], {0: 1, 1: 1, 2: 2})
    cache, rows, count = paged(paging, spans, written=True)
    call = torch.randn(count, num_heads * head_dim) * 3, cache, rows, 1, None
    yield Case(ops.Attend(paging, num_heads, decode, window), [call], {0: 1, 1: 1, 2: 2})


def outlier_queries(order):
    """Some heads have one dimension beyond the range of f16. The keys are small there, so that the
    other dimensions still count. Both are exact in f16, since a softmax magnifies rounding."""
    _, case = cache_ops(order, "f16", 4, 2, 24, 16)
    ((q, cache, _, layer, _),) = case.calls
    keys, _ = case.op.paging.split(cache, layer)
    keys[..., 21] = (keys[..., 21] * 2).round() * 2**-14
    heads = q.unflatten(1, (4, 24))
    heads[::2, 1, 21] = 5 * 2**16
    heads[::3, 2, 21] = -3 * 2**15
    heads[38, 3, 2] = 2.0**100
    return case


def selection(vocab):
    """Sampling with every mix of filters, then with penalties, targets, grammar masks and edits."""
    settings = itertools.product((0, 0.6, 1.7), (0, 1, 5), (1, 0.7), (0, 0.2))
    picks = [
        pick(
            temperature=t, top_k=k, top_p=p, min_p=m, key_low=n * 7919, key_high=-n, num_top=n % 21
        )
        for n, (t, k, p, m) in enumerate(settings)
    ]
    penalties = [[0] * len(Penalty)] * len(picks)
    amounts = itertools.product((1, 0.6, 2.5), (0, -2), (0, 0.7), (0, 8, 9, 14))
    for n, (repetition, presence, frequency, source) in enumerate(amounts):
        picks.append(pick(source, temperature=n % 3 // 2, key_low=n, mask=1 if n % 5 else -1))
        penalties.append([bits(repetition), bits(presence), bits(frequency), 1 + n % 7])
    picks += [pick(target=target, num_top=20) for target in (0, vocab - 1)]
    for temperature in (0, 1):
        picks += [pick(temperature=temperature, mask=mask, key_low=mask) for mask in (0, 1)]
        picks += [pick(temperature=temperature, first_edit=n, num_edits=2) for n in (0, 1)]
        picks += [pick(temperature=temperature, mask=1, num_edits=3)]
    logits = torch.randn(len(picks), vocab) * 3
    logits[:6, [1, vocab - 1]] = 20
    logits[-14:, 2] = 15
    edits = i32([[2, bits(50), 0], [3, bits(1.5), bits(-2)], [vocab - 1, bits(1), bits(100)]])
    masks = torch.zeros(2, mask_width(vocab), dtype=torch.int32)
    masks[0, -1] = 1 << ((vocab - 1) % 32 - 1)  # Only the last token but one.
    masks[1] = 0x2AAAAAAA
    penalties += [penalties[0]] * (len(picks) - len(penalties) - 1) + penalties[-1:]

    # The sequences repeat a few tokens, which are also the likeliest.
    common = torch.randint(vocab, (9,), dtype=torch.int32)
    logits[36:84, common] += 6
    history = common[torch.randint(len(common), (400, 3))]
    pages = torch.randperm(400).tolist()
    rows = i32([[0, 0, *pages[:9], *[0] * 382], [9, 1100, *pages[9:]]])
    call = logits, history, rows, i32(picks), edits, masks, i32(penalties)
    return Case(ops.Select(), [call], {0: 1, 1: 1, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1})


def stored_tokens():
    previous = torch.zeros(2, PICKED_WIDTH, dtype=torch.int32)
    previous[:, 0] = i32([5, 35])
    rows = i32([[0, 2, 4, 1, 0], [4, 7, 2, 5, 3]])
    call = i32([9, 36, 0, 8, -2]), torch.full((6, 3), -7, dtype=torch.int32), rows, previous
    return Case(ops.StoreTokens(37), [call], {0: 1, 1: 1, 2: 2, 3: 1}, 0)


def per_token_programs():
    made = {}
    for function in programs.PROGRAMS:
        op = per_token(function, *programs.widths_of(function), label=function.__name__)
        calls = [programs.arguments_for(function, num_rows) for num_rows in (3, 1)]
        dynamic = {index: 1 for index, each in enumerate(calls[0]) if each.ndim == 2}
        made[f"per_token_{function.__name__}"] = Case(op, calls, dynamic, SHORT_SUM_TOLERANCE)
    call = torch.randn(5, 3), i32([[0, 2, 4], [2, 7, 1]]), torch.randn(10, 37)
    return made | {"positions_at": Case(ops.AtPositions(), [call], {0: 1, 1: 2}, 0)}


@functools.cache
def cases(order):
    """Every case by name, for weights and pages in this order ("cpu" or "gpu").

    `NAME_few` has the inputs of `NAME`, and runs the kernels that decode uses.
    """
    # These build on this module.
    from tests.export.kernels.encoder_cases import encoder_cases
    from tests.export.kernels.image_cases import image_cases
    from tests.export.kernels.mixer_cases import mixer_cases
    from tests.export.kernels.sampling_cases import chunked_selection

    torch.manual_seed(0)
    project = functools.partial(projection, order)
    made = {
        "project_q8_even": project("q8", 320, 96, extras="norm shards"),
        "project_q8_odd": project("q8", 37, 75, extras="bias added residual"),
        "project_q8_gated": project("q8", 21, 48, True, extras="norm bias added"),
        "project_bf16": project("bf16", 131, 33, extras="norm residual"),
        "project_f16_gated": project("f16", 48, 7, True, "gelu_tanh", "residual"),
        "project_f32": project("f32", 1, 130, False, "gelu_tanh", "norm bias"),
        "take": Case(ops.Take(), [(torch.randn(9, 139), i32([pick(8), pick(0)]))], {0: 1, 1: 1}, 0),
        "sum": Case(tensor_parallel.Sum(), [tuple(torch.randn(3, 5, 139))], {0: 1, 1: 1, 2: 1}, 0),
        "concatenate": Case(
            ops.Concatenate(), [(torch.randn(3, 139), torch.randn(3, 20))], {0: 1, 1: 1}, 0
        ),
        "select_small": selection(13),
        "select_large": selection(1031),
        "select_chunks": chunked_selection(8500),
        "history": stored_tokens(),
    }
    made |= {
        "embed_q8": embedding(order, "q8", max_bytes=6000),
        "embed_q4": embedding(order, "q4"),
        "embed_bf16": embedding(order, "bf16", scale=8.5),
        "embed_f16": embedding(order, "f16"),
        "embed_f32": embedding(order, "f32"),
    }
    made["project_q4_deep"] = project("q4", 40, 1100, extras="norm")  # Several steps in a slice.
    # Between them, these have every part that a kept format can have.
    for format, inputs in (("q5_0", 96), ("q5_k", 512), ("q6_k", 512), ("iq4_xs", 256)):
        made[f"project_{format}"] = project(format, 37, inputs, extras="whole")
        made[f"embed_{format}"] = embedding(order, format, inputs=inputs)
    made |= routing() | norms()
    made["project_experts_q8"] = mixture(order, "q8", gated=True)
    made["adapt"] = lora_case(lora.Adapt((37, 37), 1e-5, "f32"), 21)
    made["adapt_in_place"] = lora_case(lora.AdaptInPlace((2064, 16, 32), 0.0, "f16"), 48)
    words = torch.randint(-(2**31), 2**31, (3, READ_WORDS), dtype=torch.int32)
    made["read"] = Case(probes.Read(), [(words,)], {0: 1}, 0)
    numbers = torch.tensor([1.0, 2.0])
    for format in ("bf16", "q8", "q4") if order == "cpu" else ("bf16",):
        made[f"multiply_{format}"] = Case(probes.Multiply(format, 3), [(numbers,)], {0: 1}, 0)
    shapes = {
        "f16": ("f16", 9, 3, 64, 16),
        "bf16_window": ("bf16", 7, 1, 24, 12, 37),
        "f32_decode": ("f32", 2, 2, 136, 32, 0, True),
        "page_of_one": ("f16", 2, 1, 6, 1),
        "q8": ("q8", 4, 2, 24, 16, 150),
        "q8_small_pages": ("q8", 17, 1, 6, 3),
    }
    for name, shape in shapes.items():
        made[f"store_{name}"], made[f"attend_{name}"] = cache_ops(order, *shape)
    if order == "gpu":
        # Enough workgroups for the GEMM to choose its large tile.
        wide = project("bf16", 8200, 20, rows=130)
        made["project_bf16_wide"] = replace(wide, calls=wide.calls[:2])
        made |= tensor_core_cases()
    else:
        # Long enough for a single row to be read in streams, with and without a remainder.
        made["project_q4_long"] = project("q4", 1000, 40, extras="bias added residual whole")
        made["project_q8_tall"] = project("q8", 20, 160, extras="whole", rows=150)
        made["project_bf16_tall"] = project("bf16", 20, 70, extras="whole", rows=150)
        made["project_bf16_long"] = project("bf16", 590, 9, True, extras="norm bias added")
    made["project_outliers_q8"] = with_outlier_inputs(project("q8", 40, 1100, extras="residual"))
    made["project_outliers_q4"] = with_outlier_norm(project("q4", 40, 75, extras="norm bias"))
    made["project_outliers_experts"] = with_outlier_norm(mixture(order, "f16", gated=True))
    made["attend_outliers"] = outlier_queries(order)
    made |= saved_modules()
    made |= mixer_cases(order)
    made |= per_token_programs()
    made |= scaled_formats(order) | reorders()
    if order == "gpu":
        made["project_small_weights"] = small_weights()
        made["project_iq4_nl"] = project("iq4_nl", 16, 64)
    made |= encoder_cases(order)
    for name, case in list(made.items()):
        if isinstance(case.op, ops.Project) and order == "gpu" and "wide" not in name:
            made[f"{name}_few"] = replace(case, tuned_as="decode")
        elif isinstance(case.op, ops.Attend) and not (case.op.one_token_rows or case.op.sees_ahead):
            made[f"{name}_few"] = one_token_rows(case)
    return made | image_cases(order)


def tensor_core_cases():
    """Shapes that reach the rest of the kernels for NVIDIA's tensor cores."""
    from tests.export.kernels.image_cases import seeing_ahead  # It builds on this module.

    wider = projection("gpu", "q8", 8200, 70, True, extras="norm residual", rows=130)
    wider.calls[0][1].mul_(0.5)  # A gate multiplies rounding errors by its size.
    wider = replace(wider, calls=wider.calls[:2])
    made = {
        "project_wider": wider,  # Tall bands, in two slices.
        "project_wider_few": replace(wider, tuned_as="decode"),
        # More steps in a slice than a ring holds, or than one row can stage.
        "project_long": projection("gpu", "bf16", 20, 8300, extras="norm", rows=38),
    }
    for name, shape, settings in (
        ("large_heads", ("bf16", 4, 2, 128, 32, 150), {}),
        ("largest_heads", ("f16", 3, 1, 256, 16), {}),
        ("many_heads", ("f16", 18, 1, 48, 16), {"softcap": 3.0}),
    ):
        store, attend = cache_ops("gpu", *shape)
        ((qkv, cache, rows, layer, angles),) = store.calls
        op = replace(attend.op, **settings)
        sinks = torch.randn(op.num_heads) if settings else None
        made[f"attend_{name}"] = replace(attend, op=op, calls=[(*attend.calls[0][:4], sinks)])
        qkv[0, -4:] = 1
        call = qkv, cache, rows, layer, angles, sinks
        made[f"both_{name}"] = replace(store, op=ops.StoreAndAttend(op), calls=[call])
        few = one_token_rows(replace(store, op=op, calls=[call]))
        made[f"both_{name}_few"] = replace(few, op=ops.StoreAndAttend(few.op))
    made["attend_ahead"] = seeing_ahead("gpu", head_dim=32)
    # Too many sequences to split by span, of which one outlasts a load of its page table.
    paging = ops.Paging(2, 8, 16, 16, "f16", "gpu")
    cache, rows, count = paged(paging, [(0, 1), (2170, 20), *[(n * 9, 1) for n in range(30)]], True)
    call = torch.randn(count, 128) * 3, cache, rows, 1, None
    made["attend_unsplit"] = Case(ops.Attend(paging, 8, False), [call], {0: 1, 1: 1, 2: 2})
    return made


def scaled_formats(order):
    """Between them, these have every element and type of scale, and short last blocks."""
    made = {}
    for name, format, inputs in (
        ("mxfp4", "mxfp4", 96),
        ("nvfp4", "nvfp4_g96", 80),
        ("fp8", "fp8_g64_f32", 150),
        ("int4", "int4_g64_f16_zp", 160),
        ("int8", "int8_g96_bf16_zp", 96),
    ):
        outputs = 150 if name == "fp8" else 37  # Its own loop reads a single row in streams too.
        made[f"project_{name}"] = projection(order, format, outputs, inputs, extras="whole")
        made[f"embed_{name}"] = embedding(order, format, inputs=inputs)
    return made


def small_weights():
    """The scales are far too small for an f16, though the weights are not."""
    matrix = Matrix(16, 64, "int8_g64_f32", False, "gpu")
    codes = random_codes(matrix.format, 16, 64)
    weights = matrix.pack(replace(codes, scales=codes.scales / 1024))
    call = torch.randn(3, 64) * 1024, None, None, None, None, None, weights
    return Case(ops.Project(matrix, 0.0, None), [call], {0: 1})


def reorders():
    """For one matrix, and for experts of which one has no rows and each row has its own gains."""
    x = torch.randn(7, 300)
    orders = torch.rand(4, 300).argsort().float()
    _, groups = experts.Group(4)(i32([0, 0, 2, 3, 3, 3, 3]))
    by_expert = x, torch.randn(7, 300), groups, orders
    return {
        "reorder": Case(Reorder(), [(x, None, None, orders[:1])], {0: 1}, 0),
        "reorder_experts": Case(Reorder(1e-5), [by_expert], {0: 1, 1: 1}, SHORT_SUM_TOLERANCE),
    }


def one_token_rows(case):
    """The same attention, with each token in a row of its own, as decode has them."""
    ((q, cache, rows, *rest),) = case.calls
    token = torch.arange(len(q))
    rows = rows[torch.searchsorted(rows[:, 0].contiguous(), token, right=True) - 1]
    rows[:, 1] += token - rows[:, 0]
    rows[:, 0] = token
    return replace(case, op=replace(case.op, one_token_rows=True), calls=[(q, cache, rows, *rest)])
