"""The arguments and results of `prefill` and `decode`, shared by the kernels and the runner.

Both entry points take these i32 tensors, then the cache buffers, then `history`. Float fields hold
f32 bits.

    tokens    [T]           all rows' tokens; -1 - p stands for the token in previous[p]
    previous  [P', Picked]  an earlier call's `picked`
    rows      [R, 2 + W]    see Row; the page table follows the two fields
    picks     [P, Pick]     one for each position whose logits are wanted
    edits     [E, Edit]     changes to single logits; a pick names a token at most once
    masks     [M, V / 32]   one bit for each token, set where it is allowed
    penalties [P, Penalty]  for each pick
    history   [pages, slot] the token in each slot of the KV cache, which each step adds to

A model with a window pool or a state pool takes one more table after `penalties`:

    window_rows [R, 2 + W]  `rows`, with that pool's pages; those before the window may be any
    states      [T, State]  where each token's recurrent state comes from and goes

A model with a vision tower takes two more after that:

    image_tokens [T, ImageToken]  each token's row in `features`, and its rotary positions
    features     [F, width]       what takes the place of the embeddings of an image's tokens

Only `prefill` reads `features`. Where an image's tokens see each other, they have a row of their
own there, and `rows` and `window_rows` have one more column: the image's last position, or else 0.

They return `picked` [P, Picked], the f32 logits [P, V], then the same cache buffers and history.
Version 3 has no vision tower.
Version 2 has only the full pool. Version 1 also lacks `penalties` and `history`, and its penalties
come as edits.
No dimension may be zero. Kernels clamp every index that they read from these tensors.

`prefill_adapted` and `decode_adapted` are the same, with three more arguments before the cache:

    bands     [B, 1 + BAND] a slot, or -1 for none, and tokens that use it; each token is in one
    index     [S, 3 N]      N of Entry for each slot
    adapters  [S, size]     each slot's tensors, in the manifest's `adapter_kind`

A short band repeats a token. There is an entry for each of the manifest's `adaptable`, then those
of TableEntry for each of its `tables`, then one for each of its `norms`. A LoRA's A is
[rank / 16][input][16], and its B follows, as [output / 16][rank][16]. Ranks and outputs are padded
with zeros to multiples of 16.

With several devices, `index` and `adapters` come once for each, and are on it, as its cache buffers
are. Everything else is on the first.

The tower's stages are the entry points `vision0`, `vision1` and so on, for one image of N patches:

    x       f32 [N / patches_per_row, width]  the patches' pixels, or the last stage's result
    places  f32 [N, places_width]             rows of the table of position embeddings, as many
                                              weights, and then any cosines and sines to rotate by
    rows    i32 [1, 1]                        0

The last stage returns the features, f32 [tokens, width].

An embedder or a reranker has only `prefill`, and no `history`. Its last table is

    segments  [P, Segment]  for each pick; an encoder has a pick for each row

It ignores the sampling tables, and returns an f32 vector for each pick and then its cache buffers.

Two more entry points measure the device. `read` adds up i32 [N, READ_WORDS], and `multiply` does
PROBE_ROUNDS rounds of products for each of f32 [N].
"""

from enum import IntEnum

VERSION = 4
RUNNABLE_VERSIONS = (1, 2, 3, VERSION)
ENTRY_POINTS = ("prefill", "decode")
ADAPTED = "_adapted"
TOWER_STAGE = "vision"
BAND = 4  # Tokens with the same adapter that a LoRA kernel takes at once.
RANK_STEP = 16  # LoRA ranks are padded to a multiple of this.
MAX_RANK = 1024
MAX_RANK_WITHOUT_TABLES = 64  # In a bundle from before format version 3.
PARAMETER_SCOPE = "model"
MAX_TOP = 20  # The most top log-probabilities for one position.
MAX_DEVICES = 16
MAX_CONTEXT = 2**24  # Past it, f32 cannot tell positions apart.
MAX_TOKENS = 16384  # In one call. Vulkan promises only 65,535 workgroups along an axis.
MAX_PATCHES = MAX_TOKENS  # In one image.
FEW_TOKENS = 16  # The most that a GPU's `decode` is tuned for. It takes any number.
SPAN = 128  # Attention takes the positions of a sequence in runs of this many.
READ_WORDS = 1 << 16
# The element type of the cache's buffers, for each way of storing keys and values.
CACHE_ELEMENTS = {"f16": "f16", "bf16": "bf16", "f32": "f32", "q8": "i8"}
PRODUCTS_IN_A_ROUND = 1 << 18
PROBE_ROUNDS = 64
WORKER_MEMORY = 8 << 20  # Bytes of scratch that the runtime gives each CPU thread.


class Row(IntEnum):
    """The columns of `rows`, which has a row for each sequence in the step."""

    OFFSET = 0  # Of the row's first token in `tokens`, ascending.
    START = 1  # That token's position in its sequence.
    PAGES = 2


class State(IntEnum):
    """The columns of `states`, which has a row for each token.

    A run is one sequence's tokens in the step. It is several of `rows` if those are split into
    single tokens. It starts from its slot's state, or from zeros at position 0, and ends there.
    """

    SLOT = 0
    LENGTH = 1  # Of the run, on its first token. 0 on the others.
    SAVE = 2  # Another slot, which gets the state after this token, or -1.


class ImageToken(IntEnum):
    """The columns of `image_tokens`. Only a model with multi-axis rotation reads the positions."""

    FEATURE = 0  # -1 for text.
    TIME = 1
    ROW = 2
    COLUMN = 3


class Pick(IntEnum):
    """The columns of `picks`: a position that gets logits, and its sampling parameters."""

    SOURCE = 0  # Index in `tokens`, strictly ascending.
    INV_TEMPERATURE = 1  # f32: 1 / temperature, or 0 for the most likely token.
    TOP_K = 2  # 0 for no limit.
    TOP_P = 3  # f32
    MIN_P = 4  # f32
    KEY_LOW = 5  # With KEY_HIGH, the 64-bit key of the random numbers.
    KEY_HIGH = 6
    TARGET = 7  # A token to score in place of drawing one, or -1.
    NUM_TOP = 8
    FIRST_EDIT = 9
    NUM_EDITS = 10
    MASK = 11  # Index in `masks`, or -1.


class Edit(IntEnum):
    """The columns of `edits`: a penalty and a bias for one token's logit."""

    TOKEN = 0
    PENALTY = 1  # f32: divides a positive logit and multiplies a negative one.
    BIAS = 2  # f32: added afterwards.


class Penalty(IntEnum):
    """The columns of `penalties`: what a token loses for being in the pick's sequence already."""

    REPETITION = 0  # f32: divides a positive logit and multiplies a negative one.
    PRESENCE = 1  # f32: then subtracted, if the token comes after the prompt.
    FREQUENCY = 2  # f32: subtracted for each time that it does.
    PROMPT_LENGTH = 3  # 0 turns the penalties off.


class Segment(IntEnum):
    """The columns of `segments`, which are positions in a pick's sequence."""

    SECOND = 0  # Where the tokens of type 1 start, or 0 if there are none.
    FIRST_POOLED = 1


class Entry(IntEnum):
    """The fields in `index` that describe what one adapter has for one module."""

    OFFSET = 0  # In the slot.
    RANK = 1  # 0 where the adapter leaves the module alone. A vector's is 1.
    SCALE = 2  # f32


class TableEntry(IntEnum):
    """The entries in `index` for the embedding, and again for the head."""

    LORA = 0  # Added last. The embedding's input is a token, as a one-hot vector.
    WHOLE = 1  # A table in place of the model's, laid out as a B. RANK counts its tokens.
    CLEARED = 2  # A number for each token. Where it is not 0, the table's row counts as zeros.


class Picked(IntEnum):
    """The columns of `picked`: the sampled token, and log-probabilities.

    Those are the model's own: before penalties, edits, mask, temperature and filters.
    """

    TOKEN = 0
    LOGPROB = 1  # f32
    TOP_TOKENS = 2
    TOP_LOGPROBS = 2 + MAX_TOP  # f32


PICKED_WIDTH = 2 + 2 * MAX_TOP


def mask_width(vocab_size: int) -> int:
    """Gives the number of i32 words in a row of `masks`."""
    return (vocab_size + 31) // 32
