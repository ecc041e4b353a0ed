"""OpenAI's protocol, with the extensions of vLLM and llama-server."""

from sharkrun.server.handler import Route
from sharkrun.server.openai import chat, completions, size, tokens
from sharkrun.server.openai.fields import needs_grammar
from sharkrun.server.openai.models import add_model_routes

__all__ = ["POST_ROUTES", "add_model_routes"]

POST_ROUTES = {
    "/v1/chat/completions": Route(chat.parse, needs_grammar, size.count_choices),
    "/v1/completions": Route(completions.parse, needs_grammar, size.count_text_sequences),
    "/tokenize": Route(tokens.tokenize, task=None),
    "/detokenize": Route(tokens.detokenize, task=None),
}
