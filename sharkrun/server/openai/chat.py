"""POST /v1/chat/completions: translates to `ChatPrompt`, and its replies back to OpenAI's JSON."""

from typing import Any

from sharkrun.errors import get_typed, require_integer
from sharkrun.images.parts import pictures_in
from sharkrun.requests import MAX_LOGPROBS, Delta, Sampling
from sharkrun.server.backend import Backend, Job
from sharkrun.server.errors import ApiError
from sharkrun.server.handler import Fields, Json
from sharkrun.server.openai.calls import CallWriter, choose_writer, join_calls
from sharkrun.server.openai.fields import read_request, read_sampling, refuse
from sharkrun.server.openai.params import with_client_params
from sharkrun.server.openai.request import CompletionRequest, ResponseFormat
from sharkrun.text.conversation import ChatPrompt
from sharkrun.text.reply_reader import ReplyDelta
from sharkrun.text.tokenizer import Tokenizer


@with_client_params
def parse(backend: Backend, fields: Fields) -> CompletionRequest:
    chat, job, sampling = prepare_chat(backend, fields)
    reader = _ChatReader(job, chat, backend.preprocessor.tokenizer, fields)
    return CompletionRequest(backend, fields, [reader], _FORMAT, sampling)


@with_client_params
def prepare_chat(backend: Backend, fields: Fields) -> tuple[ChatPrompt, Job, Sampling]:
    """Renders a chat and prepares its job. Every protocol's chats go through here."""
    preprocessor = backend.preprocessor
    refuse("echo in a chat", fields.get("echo"))
    chat = read_chat(preprocessor.tokenizer, fields)
    sampling = read_sampling(preprocessor, fields, logprobs=_read_logprobs(fields))
    if preprocessor.images.is_full and pictures_in(fields["messages"]):
        problem = "the server's queue is full of images: try again shortly"
        raise ApiError(429, problem, "rate_limit_exceeded", {"retry-after": "1"})
    tokens = chat.encode(preprocessor.capacity, sampling)
    sampling = chat.constrain(sampling)
    job = backend.prepare(read_request(preprocessor, fields, tokens, sampling, chat.reasoning))
    return chat, job, sampling


def read_chat(tokenizer: Tokenizer, fields: Fields) -> ChatPrompt:
    variables = get_typed(fields, "chat_template_kwargs", Json())
    continues = get_typed(fields, "continue_final_message", False)
    defaults = {"add_generation_prompt": get_typed(fields, "add_generation_prompt", not continues)}
    fields = _functions_as_tools(fields)
    return ChatPrompt(
        tokenizer,
        fields.get("messages"),
        tools=fields.get("tools"),
        tool_choice=fields.get("tool_choice", "auto"),
        parallel_tool_calls=get_typed(fields, "parallel_tool_calls", True),
        template_variables=defaults | variables,
        continue_final_message=continues,
        reasoning_effort=fields.get("reasoning_effort"),
    )


def _functions_as_tools(fields: Fields) -> Fields:
    """Translates `functions` and `function_call`, the fields that came before tools."""
    functions = get_typed(fields, "functions", list[Any]())
    if not functions:
        return fields
    refuse("functions beside tools", fields.get("tools"))
    choice = fields.get("function_call", "auto")
    return {
        **fields,
        "tools": [{"function": function} for function in functions],
        "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
        "parallel_tool_calls": False,
    }


def _read_logprobs(fields: Fields) -> int | None:
    num_top = fields.get("top_logprobs", 0)
    require_integer("top_logprobs", num_top, 0, MAX_LOGPROBS)
    return num_top if get_typed(fields, "logprobs", False) or num_top else None


class _ChatReader:
    """The `PromptReader` of a chat. It makes a chunk of each token."""

    def __init__(self, job: Job, chat: ChatPrompt, tokenizer: Tokenizer, fields: Fields) -> None:
        self.jobs = [job]
        self.num_prompt_tokens = len(job.stream.prompt_token_ids)
        self.num_generated = 0
        self.is_done = False
        self._stream = job.stream
        self._replies = [chat.reply_reader() for _ in range(job.stream.num_choices)]
        self._new_call_writer = choose_writer(fields)
        self._call_writers: dict[int, CallWriter] = {}  # Of the choices that have started.
        self._tokenizer = tokenizer
        self._with_token_ids = get_typed(fields, "return_token_ids", False)

    def read(self) -> list[Json]:
        deltas, self.is_done = self._stream.drain()
        self.num_generated += len(deltas)
        return [self._chunk(delta) for delta in deltas]

    def _chunk(self, delta: Delta) -> Json:
        reply = self._replies[delta.choice].add(delta.text, delta.finish_reason)
        message = _message_delta(reply)
        if delta.choice not in self._call_writers:
            self._call_writers[delta.choice] = self._new_call_writer()
            message = {"role": "assistant", "content": ""} | message
        call_writer = self._call_writers[delta.choice]
        message |= call_writer.write(reply)
        reason = reply.finish_reason
        chunk: Json = {
            "index": delta.choice,
            "delta": message or {"content": ""},
            "logprobs": None,
            "finish_reason": call_writer.finish_reason if reason == "tool_calls" else reason,
        }
        if delta.logprob is not None:
            top = [self._logprob(token, logprob) for token, logprob in delta.top_logprobs or ()]
            entry = self._logprob(delta.token_id, delta.logprob) | {"top_logprobs": top}
            chunk["logprobs"] = {"content": [entry]}
        if self._with_token_ids:
            chunk["token_ids"] = [delta.token_id]
        return chunk

    def _logprob(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.spell(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def _message_delta(reply: ReplyDelta) -> Json:
    message: Json = {}
    if reply.reasoning:  # Clients know it by either name.
        message["reasoning"] = reply.reasoning
        message["reasoning_content"] = reply.reasoning
    if reply.content:
        message["content"] = reply.content
    return message


def _finish_choice(choice: Json) -> Json:
    """Turns a choice's merged `delta` into its `message`."""
    message = choice.pop("delta")
    if "tool_calls" in message:
        message["tool_calls"] = join_calls(message["tool_calls"])
    if "tool_calls" in message or "function_call" in message:
        message["content"] = message["content"] or None
    return choice | {"message": message}


_FORMAT = ResponseFormat("chatcmpl", "chat.completion", "chat.completion.chunk", _finish_choice)
