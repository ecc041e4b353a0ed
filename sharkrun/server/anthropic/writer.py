"""Writes a message, the events that stream it, and errors, in Anthropic's forms."""

import json
import secrets
from collections.abc import Sequence

from sharkrun.engine import Preprocessor
from sharkrun.requests import MAX_STOP_LENGTH, Usage
from sharkrun.server import body, sse
from sharkrun.server.blocks import Block, Ending
from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Json

# Clients send back only reasoning that has a signature. This server checks none.
_SIGNATURE = "sharkrun"
_DELTAS = {  # The type of each kind of block's deltas, and the field with their text.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_MAX_STOP_BYTES = 4 * MAX_STOP_LENGTH


def error_json(error: ApiError) -> Json:
    message = str(error)
    if error.code == "context_length_exceeded":  # Clients know it by Anthropic's words.
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter:
    """The `BlockWriter` of one message."""

    def __init__(self, preprocessor: Preprocessor, stops: Sequence[str]) -> None:
        self._preprocessor = preprocessor
        self._stops = stops
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def start(self, model: str) -> list[str]:
        self._message["model"] = model
        return []

    def start_reply(self, usage: Usage) -> list[str]:
        return [_event("message_start", message=self._message | {"usage": _usage_json(usage)})]

    def open(self, block: Block) -> list[str]:
        return [_event("content_block_start", index=block.index, content_block=_block_json(block))]

    def add(self, block: Block, text: str) -> list[str]:
        kind, name = _DELTAS[block.kind]
        return [_event("content_block_delta", index=block.index, delta={"type": kind, name: text})]

    def close(self, block: Block, is_complete: bool) -> list[str]:
        self._message["content"].append(_block_json(block))
        events = []
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            events.append(_event("content_block_delta", index=block.index, delta=delta))
        return [*events, _event("content_block_stop", index=block.index)]

    def finish(self, ending: Ending) -> list[str]:
        stop = self._find_stop(ending.token_ids) if ending.finish_reason == "stop" else None
        reason = "stop_sequence" if stop else self._stop_reason(ending)
        delta = {"stop_reason": reason, "stop_sequence": stop}
        usage = _usage_json(ending.usage)
        self._message |= {**delta, "usage": usage}
        return [_event("message_delta", delta=delta, usage=usage), _event("message_stop")]

    def fail(self, error: ApiError) -> list[str]:
        return EARLY_EVENTS.failure(error)

    def keep_alive(self) -> str:
        return EARLY_EVENTS.keep_alive

    def whole(self) -> str:
        return body.encode(self._message)

    def _stop_reason(self, ending: Ending) -> str:
        if ending.finish_reason != "length":
            return "tool_use" if ending.finish_reason == "tool_calls" else "end_turn"
        length = ending.usage.prompt_tokens + ending.usage.completion_tokens
        is_full = length > self._preprocessor.capacity
        return "model_context_window_exceeded" if is_full else "max_tokens"

    def _find_stop(self, token_ids: list[int]) -> str | None:
        """Returns the stop string that ended the reply: the first to end within its last token."""
        if not self._stops:
            return None
        *before, last = map(self._preprocessor.tokenizer.spell, token_ids[-_MAX_STOP_BYTES:])
        tail = b"".join(before) + last
        hits = []
        for stop in filter(None, self._stops):
            data = stop.encode(errors="surrogatepass")
            at = tail.find(data, max(len(tail) - len(last) - len(data) + 1, 0))
            if at >= 0:
                hits.append((at + len(data), at, stop))
        return min(hits)[2] if hits else None


def _event(name: str, /, **fields: object) -> str:
    return sse.event(body.encode({"type": name, **fields}), name)


def _block_json(block: Block) -> Json:
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(block: Block) -> Json:
    """Returns a call's arguments, or an empty object if they are cut short or are not JSON."""
    try:
        arguments = json.loads(block.text)
        json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _usage_json(usage: Usage) -> Json:
    """Anthropic's `input_tokens` leaves out those from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


EARLY_EVENTS = sse.EarlyEvents(
    failure=lambda error: [sse.event(body.encode(error_json(error)), "error")],
    keep_alive=_event("ping"),
)
