"""A bundle's description of itself. docs/bundles.md describes the format."""

from __future__ import annotations

import hashlib
import json
import types
import typing
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from sharkrun.bundle.signature import CACHE_ELEMENTS, FEW_TOKENS, MAX_TOKENS
from sharkrun.errors import SharkrunError, require
from sharkrun.scheduling.cache_specs import FULL, STATE, WINDOW, CacheSpec, keeps_nothing
from sharkrun.system.files import read_object

FORMAT = "sharkrun-bundle"
VERSION = 5
_READABLE_VERSIONS = (1, 2, 3, 4, VERSION)
# What a manifest of an older version is read as having.
_ADDED_IN_VERSION_2 = {"adaptable": {}, "adapter_kind": "f16", "notes": [], "shares": []}
_ADDED_IN_VERSION_3: dict[str, Any] = {
    "cache_specs": [],
    "tables": [],
    "norms": {},
    "layer_formats": {},
}
# These are checked against the files and the machine, and a rebuild replaces them.
_NOT_IN_CHECKSUM = {"checksum", "files", "iree_version", "cpu_architecture", "cpu_features"}


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str


@dataclass(frozen=True)
class CacheBuffer:
    """A buffer of the cache, of shape [pages, page_elements], for some layers on one device.

    Each pool numbers its own pages. A page of the state pool is a slot, which holds a state.
    """

    first_layer: int
    num_layers: int
    device: int
    page_elements: int
    pool: str = FULL  # Or WINDOW or STATE. Before version 4, window layers are in the full pool.


@dataclass(frozen=True)
class PagedBuffer:
    """Any buffer with a row for each page: one of the cache's, or the history of tokens."""

    device: int
    page_elements: int
    element: str
    pool: str = FULL


@dataclass(frozen=True)
class Cut:
    """The slice of a matrix that a device holds: a range of inputs, and ranges of outputs."""

    inputs: list[int]  # The start and the stop.
    outputs: list[list[int]]

    @property
    def num_inputs(self) -> int:
        return self.inputs[1] - self.inputs[0]

    @property
    def num_outputs(self) -> int:
        return sum(stop - start for start, stop in self.outputs)


@dataclass(frozen=True)
class DeviceShare:
    """One device's shard of a tensor-parallel model."""

    weight_bytes: int
    cuts: list[Cut]  # For each of the adaptable modules.


@dataclass(frozen=True)
class VocabularyTable:
    """The embedding or the head, as adapters know it."""

    module: str
    tensor: str  # Its weight in the checkpoint. A tied head has the embedding's.
    width: int
    digest: str | None  # The SHA-256 of that tensor's values in `adapter_kind`, if it is known.


@dataclass(frozen=True)
class Work:
    """What one token costs one kind of kernel."""

    bytes: int  # Read from memory.
    products: int  # Multiply-adds.
    pick_products: int = 0  # Further multiply-adds, for a token whose logits are wanted.


@dataclass(frozen=True)
class KnownAnswer:
    """Some columns of the logits after each of the last few tokens, by the torch definition.

    A pooling model's "logits" are its vectors for the sequences that end at those tokens.
    """

    tokens: list[int]
    columns: list[int]
    logits: list[list[float]]


@dataclass(frozen=True)
class Pooling:
    """How an embedder or a reranker is used. Its module gives `width` numbers for each input."""

    task: str  # embed or rerank
    width: int
    dimensions: int = 0  # How many of them an embedding keeps by default.
    is_normalised: bool = False
    has_sigmoid: bool = False  # A score is the sigmoid of the module's number.
    prompts: dict[str, str] = field(default_factory=dict)  # By name.
    default_prompt: str = ""
    pools_prompt: bool = True
    template_variables: dict[str, Any] | None = None  # If set, inputs go through the chat template.


@dataclass(frozen=True)
class TowerStage:
    """The input of one stage of a vision tower, and its multiply-adds."""

    width: int
    patches_per_row: int
    products: int  # For each row.
    pair_products: int  # For each pair of patches.

    def total(self, num_patches: int) -> int:
        num_rows = num_patches // self.patches_per_row
        return num_rows * self.products + num_patches**2 * self.pair_products


@dataclass(frozen=True)
class Vision:
    """A vision tower, and how pictures are prepared for it. An image is one input of the tower."""

    family: str  # Names the processor in `images.processors`.
    token: int  # A prompt has one for each of an image's features.
    stand_in: int  # What the model is given in that token's place.
    patch_size: int  # The side of a patch, in pixels.
    merge_size: int  # The side of a token, in patches.
    max_tokens: int  # Of one image.
    places_width: int
    feature_width: int
    settings: dict[str, Any]  # Those that `sharkrun.images` reads for this family.
    stages: list[TowerStage] = field(default_factory=list)
    has_axes: bool = False  # The text model rotates by a token's time, row and column.
    is_bidirectional: bool = False  # An image's tokens see each other in the text model.


@dataclass(frozen=True)
class Manifest:
    bundle_id: str
    source: str  # The name of the checkpoint.
    config: dict[str, Any]  # The checkpoint's config.json, whole.
    vocab_size: int
    max_context: int
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    sampling: dict[str, Any]
    weights: str  # As `--weights` named it, or else the format of most of the weights.
    kv: str  # How the KV cache is stored: a float type, or q8.
    page_size: int
    cache: list[CacheBuffer]
    target: str
    cpu_architecture: str | None
    cpu_features: list[str]
    iree_version: str
    signature_version: int
    entry_points: dict[str, dict[str, list[str]]]
    workload: dict[str, Work]  # By the kind of kernel.
    known_answer: KnownAnswer
    files: dict[str, FileRecord]  # By suffix.
    adaptable: dict[str, list[int]]  # The layers' projections, for LoRA: inputs and outputs.
    adapter_kind: str  # The element type of LoRA matrices.
    notes: list[str]
    shares: list[DeviceShare]  # Empty, if one device has it all.
    cache_specs: list[CacheSpec]  # For each layer of the unsplit model. Empty before version 3.
    # Adapters may change these too. Both are empty before version 3.
    tables: list[VocabularyTable]  # The embedding, then the head.
    norms: dict[str, int]  # The size of each of the norms' tensors.
    layer_formats: dict[str, str]  # Those that linear layers have in place of `weights`.
    scratch_bytes: int = 0  # The most that a kernel takes in one workgroup. 0 before version 4.
    max_step_tokens: int = MAX_TOKENS  # Lower where a GPU's grid has several rows for each token.
    response_template: dict[str, Any] | None = None  # The checkpoint's, from version 5.
    decode_tokens: int = FEW_TOKENS  # The most for which a GPU's `decode` beats its `prefill`.
    vision: Vision | None = None
    pooling: Pooling | None = None  # None for a model that generates.

    @property
    def task(self) -> str:
        """What the model is for: "generate", "embed" or "rerank"."""
        return self.pooling.task if self.pooling else "generate"

    @property
    def is_encoder(self) -> bool:
        """Whether it computes a sequence in one step, and has no KV cache."""
        return keeps_nothing(self.cache_specs)

    @property
    def output_width(self) -> int:
        """The numbers that the module gives for each pick: logits, or a pooled vector."""
        return self.pooling.width if self.pooling else self.vocab_size

    @property
    def num_devices(self) -> int:
        return len(self.shares) or 1

    @property
    def has_history(self) -> bool:
        """Whether the module keeps each page's tokens, and so applies penalties itself."""
        return self.signature_version > 1 and not self.pooling

    @property
    def window(self) -> int:
        """The most positions that a token reads from the window pool, or 0 if there is none."""
        if all(each.pool != WINDOW for each in self.cache):
            return 0
        return max(spec.window for spec in self.cache_specs if spec.kind == WINDOW)

    @property
    def image_block(self) -> int:
        """The most tokens that have to be computed in one step, for an image's sake, or 0."""
        return self.vision.max_tokens if self.vision and self.vision.is_bidirectional else 0

    @property
    def products_per_token(self) -> int:
        """The multiply-adds of one token in the layers' projections."""
        return sum(work.products for name, work in self.workload.items() if name != "attention")

    @property
    def has_state(self) -> bool:
        return any(each.pool == STATE for each in self.cache)

    @property
    def paged_buffers(self) -> list[PagedBuffer]:
        """In the order that the entry points take them."""
        buffers = []
        for each in self.cache:
            element = "f32" if each.pool == STATE else CACHE_ELEMENTS[self.kv]
            buffers.append(PagedBuffer(each.device, each.page_elements, element, each.pool))
        return [*buffers, PagedBuffer(0, self.page_size, "i32")] if self.has_history else buffers

    def dumps(self) -> str:
        data = {"format": FORMAT, "version": VERSION, **asdict(self)}
        return json.dumps(data | {"checksum": _checksum(data)}, indent=1) + "\n"

    @staticmethod
    def read(path: Path) -> Manifest:
        data = read_object(path)
        if data.get("format") != FORMAT:
            raise SharkrunError(f"{path} is not a sharkrun manifest")
        if data.get("version") not in _READABLE_VERSIONS:
            raise SharkrunError(
                f"{path} has format version {data.get('version')!r}, and this sharkrun reads "
                f"up to version {VERSION}: upgrade sharkrun"
            )
        complete = _ADDED_IN_VERSION_2 | _ADDED_IN_VERSION_3 | data
        try:
            manifest: Manifest = _convert(complete, Manifest, "the manifest")
            if data.get("checksum") != _checksum(data):
                raise SharkrunError("it has changed since the export, and does not fit the VMFB")
        except SharkrunError as error:
            raise SharkrunError(f"{path} is damaged: {error}") from error
        return manifest


def _checksum(data: dict[str, Any]) -> str:
    described = {name: value for name, value in data.items() if name not in _NOT_IN_CHECKSUM}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _convert(value: Any, annotation: Any, name: str) -> Any:
    """Builds a value of the annotated type from JSON, checking every type on the way."""
    if annotation is Any:
        return value
    container = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if container is types.UnionType:  # The only unions are `T | None`.
        return None if value is None else _convert(value, arguments[0], name)
    json_type = dict if is_dataclass(annotation) else container or annotation
    require(type(value) is json_type, name, value, f"of type {json_type.__name__}")
    if isinstance(annotation, type) and is_dataclass(annotation):
        hints = typing.get_type_hints(annotation)
        # A field with a default came with a later version.
        names = [f.name for f in fields(annotation) if f.name in value or f.default is MISSING]
        return annotation(**{each: _convert(value.get(each), hints[each], each) for each in names})
    if container is dict:
        return {key: _convert(each, arguments[1], name) for key, each in value.items()}
    if container is list:
        return [_convert(each, arguments[0], name) for each in value]
    return value
