"""POST /v1/rerank, in the form that Cohere's and Jina's clients and vLLM share."""

import secrets
from collections.abc import Iterable, Sequence

from sharkrun.engine import PoolingOutputs, Stream
from sharkrun.errors import get_typed, require, require_integer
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
    return count_as_sequences(fields.get("documents"))


def parse(backend: Backend, fields: Fields) -> PoolingRequest:
    pooling, maker = backend.preprocessor.pooling("rerank")
    refuse_fields(fields, "max_chunks_per_doc", "stream")
    require_defaults(fields, activation=pooling.has_sigmoid, use_activation=pooling.has_sigmoid)
    ranked = fields.get("rank_fields", ["text"])
    require(ranked == ["text"], "rank_fields", ranked, '["text"]')
    given = checked_inputs("documents", fields.get("documents"), "a list of one text or more")
    documents = [each.get("text") if isinstance(each, dict) else each for each in given]
    top_n = fields.get("top_n", 0)  # 0 is all, as in vLLM.
    require_integer("top_n", top_n, 0, 2**31)
    most_tokens = fields.get("max_tokens_per_doc", 0)
    require_integer("max_tokens_per_doc", most_tokens, 0, 2**31)
    returned = documents if get_typed(fields, "return_documents", True) else None

    prompt = maker.prompt(fields.get("prompt_name"), fields.get("prompt"))
    maker, truncate = read_truncation(fields, maker)
    truncate |= get_typed(fields, "truncation", False) or most_tokens > 0
    inputs = maker.for_pairs(fields.get("query"), documents, prompt, truncate, most_tokens)
    return _Ranking(backend, with_salt(fields, inputs), PoolingOutputs(pooling), top_n, returned)


class _Ranking(PoolingRequest):
    def __init__(
        self,
        backend: Backend,
        inputs: Sequence[PoolingInput],
        outputs: PoolingOutputs,
        top_n: int,
        documents: Sequence[object] | None,
    ) -> None:
        """`documents` are those to send back, if any are."""
        super().__init__(backend, inputs)
        self._outputs = outputs
        self._top_n = top_n
        self._documents = documents

    def answer(self, stream: Stream) -> tuple[Json, str, Iterable[Json]]:
        scores = self._outputs.scores(stream)
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = []
        for index in best_first[: self._top_n or None]:
            result: Json = {"index": index, "relevance_score": scores[index]}
            if self._documents:
                result["document"] = {"text": self._documents[index]}
            results.append(result)
        return {"id": f"rerank-{secrets.token_hex(12)}"}, "results", results
