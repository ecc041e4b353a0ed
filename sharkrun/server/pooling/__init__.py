"""The routes of embedders and rerankers: OpenAI's embeddings, and Cohere's and Jina's rerank."""

from sharkrun.server.handler import Route
from sharkrun.server.pooling import embeddings, rerank

__all__ = ["POST_ROUTES"]

_RERANK = Route(rerank.parse, count_sequences=rerank.count_sequences, task="rerank")
POST_ROUTES = {
    "/v1/embeddings": Route(
        embeddings.parse, count_sequences=embeddings.count_sequences, task="embed"
    ),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/rerank": _RERANK,
}
