"""POST /tokenize and /detokenize, in vLLM's form and llama-server's."""

from typing import Any

from sharkrun.errors import PromptTooLong, get_typed, require
from sharkrun.images.parts import pictures_in
from sharkrun.requests import Sampling
from sharkrun.server.backend import Backend
from sharkrun.server.handler import Fields, Json
from sharkrun.server.openai.chat import read_chat
from sharkrun.server.openai.fields import read_constraints
from sharkrun.server.openai.params import with_client_params
from sharkrun.text.blame import blaming

# These routes serve to shorten a text that does not fit, so they take more than the model does.
_NUM_CONTEXTS = 2
_MIN_LIMIT = 1 << 17  # Tokens.


@with_client_params
def tokenize(backend: Backend, fields: Fields) -> Json:
    tokenizer = backend.preprocessor.tokenizer
    limit = _limit(backend)
    if "messages" in fields:
        sampling = Sampling(**read_constraints(fields))  # The prompt may describe a schema.
        chat = read_chat(tokenizer, fields)
        if pictures_in(fields["messages"]):
            return _counted(backend, list(chat.encode(limit, sampling)))
        text = chat.render(limit, sampling)
        add_special = False
    else:  # vLLM's `prompt` gets special tokens by default, and llama-server's `content` does not.
        name = "content" if "content" in fields else "prompt"
        require(name in fields, name, None, "text")
        text = get_typed(fields, name, "")
        add_special = get_typed(fields, "add_special", name == "prompt")
    add_special = get_typed(fields, "add_special_tokens", add_special)
    return _counted(backend, tokenizer.encode_text(text, add_special, limit))


def _counted(backend: Backend, tokens: list[int]) -> Json:
    _check_count(tokens, _limit(backend))
    return {"tokens": tokens, "count": len(tokens), "max_model_len": backend.preprocessor.capacity}


@with_client_params
def detokenize(backend: Backend, fields: Fields) -> Json:
    require("tokens" in fields, "tokens", None, "a list")
    tokenizer = backend.preprocessor.tokenizer
    tokens = get_typed(fields, "tokens", list[Any]())
    _check_count(tokens, _limit(backend))
    with blaming("tokens"):
        text = tokenizer.decode_whole([tokenizer.token_id(token) for token in tokens])
    return {"prompt": text, "content": text}


def _limit(backend: Backend) -> int:
    return max(_NUM_CONTEXTS * backend.preprocessor.capacity, _MIN_LIMIT)


def _check_count(tokens: list[Any], limit: int) -> None:
    if len(tokens) > limit:
        raise PromptTooLong(f"{len(tokens)} tokens are over the limit of {limit}: send fewer")
