"""Writes a response, and the events that stream it. Each block of the reply is an output item."""

import itertools
import time
from collections.abc import Mapping

from sharkrun.requests import Usage
from sharkrun.server import body, sse
from sharkrun.server.blocks import Block, Ending
from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Json
from sharkrun.server.openai.calls import custom_input
from sharkrun.server.responses.store import ResponseStore, StoredResponse, item_id, new_response_id
from sharkrun.server.responses.tools import ToolName

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseWriter:
    """The `BlockWriter` of one response."""

    def __init__(self, settings: str, tool_names: Mapping[str, ToolName]) -> None:
        """`settings` is the JSON of what the response repeats. It is encoded only once."""
        self._settings = settings
        self._tool_names = tool_names
        self._id = new_response_id()
        self._output: list[Json] = []  # The finished items.
        self._fields: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        }
        self._sequence_numbers = itertools.count()
        self._store: ResponseStore | None = None
        self._input = ""

    def store_in(self, store: ResponseStore, encoded_input: str) -> None:
        """Has the response stored once it has finished."""
        self._store = store
        self._input = encoded_input

    def start(self, model: str) -> list[str]:
        self._fields["model"] = model
        return [self._response_event("created"), self._response_event("in_progress")]

    def start_reply(self, usage: Usage) -> list[str]:
        return []

    def open(self, block: Block) -> list[str]:
        item = self._item(block, "in_progress")
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._part_event("content_part.added", block, part=_part(block)))
        return events

    def add(self, block: Block, text: str) -> list[str]:
        if block.kind == "reasoning":
            return [self._part_event("reasoning_text.delta", block, delta=text)]
        if block.kind == "text":
            return [self._part_event("output_text.delta", block, delta=text, logprobs=[])]
        if self._is_custom(block):  # Its input is inside JSON, which is read once it is whole.
            return []
        return [self._item_event("function_call_arguments.delta", block, delta=text)]

    def close(self, block: Block, is_complete: bool) -> list[str]:
        item = self._item(block, "completed" if is_complete else "incomplete")
        self._output.append(item)
        if block.kind == "reasoning":
            events = [self._part_event("reasoning_text.done", block, text=block.text)]
        elif block.kind == "text":
            events = [self._part_event("output_text.done", block, text=block.text, logprobs=[])]
        elif self._is_custom(block):
            events = [
                self._item_event("custom_tool_call_input.delta", block, delta=item["input"]),
                self._item_event("custom_tool_call_input.done", block, input=item["input"]),
            ]
        else:
            done = {"name": item["name"], "arguments": item["arguments"]}
            events = [self._item_event("function_call_arguments.done", block, **done)]
        if block.kind != "call":
            events.append(self._part_event("content_part.done", block, part=_part(block)))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def finish(self, ending: Ending) -> list[str]:
        self._fields["usage"] = _usage_json(ending)
        if ending.finish_reason == "length":
            self._fields["status"] = "incomplete"
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._fields["status"] = "completed"
            self._fields["completed_at"] = int(time.time())
        if self._store:  # Before the last event, at which a client may send its next request.
            output = list(map(body.encode, self._output))
            self._store.add(self._id, StoredResponse(self.whole(), self._input, output))
        return [self._response_event(self._fields["status"])]

    def fail(self, error: ApiError) -> list[str]:
        self._fields["status"] = "failed"
        self._fields["error"] = {"code": "server_error", "message": str(error)}
        return [self._response_event("failed")]

    def keep_alive(self) -> str:
        """An event, since a comment does not reset the idle timer of Codex CLI."""
        return self._response_event("in_progress")

    def whole(self) -> str:
        return f"{body.encode(self._fields)[:-1]},{self._settings[1:]}"

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tool(block).is_custom

    def _tool(self, block: Block) -> ToolName:
        return self._tool_names.get(block.name, ToolName(block.name, "", is_custom=False))

    def _item_id(self, block: Block) -> str:
        prefix = "ctc" if self._is_custom(block) else _ID_PREFIXES[block.kind]
        return item_id(prefix, self._id, block.index)

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [_part(block)] if block.pieces else []
            if block.kind == "reasoning":
                return item | {"type": "reasoning", "summary": []}
            return item | {"type": "message", "role": "assistant"}
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _part_event(self, name: str, block: Block, /, **fields: object) -> str:
        return self._item_event(name, block, content_index=0, **fields)

    def _item_event(self, name: str, block: Block, /, **fields: object) -> str:
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: object) -> str:
        head = self._event_head(name)
        return sse.event(body.encode(head | fields), head["type"])

    def _response_event(self, name: str) -> str:
        head = self._event_head(name)
        return sse.event(f'{body.encode(head)[:-1]},"response":{self.whole()}}}', head["type"])

    def _event_head(self, name: str) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers)}


def early_failure_events(error: ApiError) -> list[str]:
    """Ends a stream that has no response yet. OpenAI's clients raise at the field `error`."""
    details = error.to_json()["error"]
    fields = details | {"type": "error", "sequence_number": 0, "error": details}
    return [sse.event(body.encode(fields), "error")]


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage_json(ending: Ending) -> Json:
    usage = ending.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": ending.num_reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
