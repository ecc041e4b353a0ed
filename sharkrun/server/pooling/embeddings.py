"""POST /v1/embeddings, in OpenAI's form."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

from sharkrun.engine import PoolingOutputs, Stream
from sharkrun.errors import get_typed, require
from sharkrun.requests import PoolingInput
from sharkrun.server.backend import Backend
from sharkrun.server.handler import Fields, Json
from sharkrun.server.pooling.request import (
    PoolingRequest,
    checked_inputs,
    count_as_sequences,
    read_truncation,
    refuse_fields,
    require_defaults,
    with_salt,
)


def count_sequences(fields: Fields) -> int:
    return count_as_sequences(_inputs(fields))


def parse(backend: Backend, fields: Fields) -> PoolingRequest:
    pooling, maker = backend.preprocessor.pooling("embed")
    refuse_fields(fields, "messages", "stream")
    require_defaults(
        fields,
        add_special_tokens=True,
        normalize=pooling.is_normalised,
        use_activation=pooling.is_normalised,
        embed_dtype="float32",
    )
    require(fields.get("endianness") != "big", "endianness", "big", "native or little")
    encoding = get_typed(fields, "encoding_format", "float")
    require(encoding in ("float", "base64"), "encoding_format", encoding, "float or base64")
    outputs = PoolingOutputs(pooling, fields.get("dimensions"))
    given = checked_inputs("input", _inputs(fields), "text, token ids, or a list of either")
    prompt = maker.prompt(fields.get("prompt_name"), fields.get("prompt"))
    maker, truncate = read_truncation(fields, maker)
    inputs = maker.for_texts(given, prompt, truncate, "input")
    return _Embeddings(backend, with_salt(fields, inputs), outputs, encoding)


def _inputs(fields: Fields) -> Any:
    """Returns `input` as a list of inputs, if it is one input or such a list."""
    given = fields.get("input")
    is_ids = isinstance(given, list) and given and isinstance(given[0], int)
    return [given] if is_ids or isinstance(given, str) else given


class _Embeddings(PoolingRequest):
    def __init__(
        self,
        backend: Backend,
        inputs: Sequence[PoolingInput],
        outputs: PoolingOutputs,
        encoding: str,
    ) -> None:
        super().__init__(backend, inputs)
        self._outputs = outputs
        self._encoding = encoding

    def answer(self, stream: Stream) -> tuple[Json, str, Iterable[Json]]:
        items = (
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(self._outputs.embeddings(stream))
        )
        return {"object": "list"}, "data", items

    def _encode(self, vector: Any) -> Any:
        if self._encoding == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
