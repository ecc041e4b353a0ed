"""OpenAI's protocol, with the extensions of vLLM and llama-server."""

from functools import partial

from sharkrun.server.handler import Route
from sharkrun.server.openai import chat, completions, size, tokens
from sharkrun.server.openai.fields import needs_grammar
from sharkrun.server.openai.models import add_model_routes
from sharkrun.server.openai.request import failure_events
from sharkrun.server.sse import EarlyEvents

__all__ = ["POST_ROUTES", "add_model_routes"]

_streaming_route = partial(Route, early_events=EarlyEvents(failure_events))
POST_ROUTES = {
    "/v1/chat/completions": _streaming_route(chat.parse, needs_grammar, size.count_choices),
    "/v1/completions": _streaming_route(
        completions.parse, needs_grammar, size.count_text_sequences
    ),
    "/tokenize": Route(tokens.tokenize, task=None),
    "/detokenize": Route(tokens.detokenize, task=None),
}
