"""/v1/completions"""

from dataclasses import replace
from typing import Any

from sharkrun.engine import Engine
from sharkrun.errors import SharkrunError, require
from sharkrun.generation import Generation
from sharkrun.requests import Delta, Request, Sampling
from sharkrun.scoring import Echo
from sharkrun.server import fields as shared
from sharkrun.server.fields import MAX_SEQUENCES, Fields, get
from sharkrun.server.order import Json, Order

_KINDS = "cmpl", "text_completion", "text_completion"
_DEFAULT_MAX_TOKENS = 16  # OpenAI's.
_COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


def order(engine: Engine, fields: Fields) -> Order:
    limit = fields.get("max_completion_tokens", fields.get("max_tokens", _DEFAULT_MAX_TOKENS))
    generates = not (get(fields, "echo", False) and type(limit) is int and limit == 0)
    logprobs = fields.get("logprobs")
    sampling = shared.sampling(
        engine,
        {**fields, "max_completion_tokens": limit if generates else 1},
        logprobs=(0 if logprobs else None) if isinstance(logprobs, bool) else logprobs,
    )
    prompts = fields.get("prompt")
    require(
        isinstance(prompts, str | list), "prompt", prompts, "text, token ids or a list of either"
    )
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        prompts = [prompts]
    if len(prompts) * sampling.n > MAX_SEQUENCES:
        raise SharkrunError(
            f"{len(prompts)} prompts with n of {sampling.n} are over the limit of "
            f"{MAX_SEQUENCES} choices in a request"
        )
    lanes = [
        _Lane(engine, fields, prompt, sampling, number * sampling.n, generates)
        for number, prompt in enumerate(prompts)
    ]
    return Order(fields, lanes, _KINDS)


class _Lane:
    """With `echo`, every choice starts with the prompt, and so waits for the prompt's scores."""

    def __init__(
        self,
        engine: Engine,
        fields: Fields,
        prompt: Any,
        sampling: Sampling,
        first_index: int,
        generates: bool,
    ) -> None:
        self._tokenizer, self._first_index = engine._tokenizer, first_index
        request = _request(engine, fields, prompt, sampling)
        self._prompt: list[Any] = list(request.prompt)
        self._has_logprobs = sampling.logprobs is not None
        self._has_ids = get(fields, "return_token_ids", False)
        self._echo = self._echoed = None
        if get(fields, "echo", False):
            is_text = isinstance(prompt, str)
            self._echoed = prompt if is_text else self._tokenizer.decode_whole(self._prompt)
            if sampling.logprobs is not None and len(self._prompt) > 1:
                self._echo = engine._prepare_echo(
                    replace(request, sampling=None), sampling.logprobs
                )
        self._generation = engine._prepare(request, None, True) if generates else None
        self.jobs: list[Generation | Echo] = [job for job in (self._echo, self._generation) if job]
        self._scores: list[Delta] = []
        self._offsets = [len(self._echoed or "")] * sampling.n
        self.num_prompt_tokens, self.num_generated, self.is_done = len(self._prompt), 0, False

    def read(self) -> list[Json]:
        if self._echo:
            scores, is_scored = self._echo.stream._drain()
            self._scores += scores
            if not is_scored:
                return []
        chunks = [] if self._echoed is None else self._prompt_chunks(self._echoed)
        self._echo = self._echoed = None
        deltas, self.is_done = self._generation.stream._drain() if self._generation else ([], True)
        self.num_generated += len(deltas)
        return chunks + [self._chunk(delta) for delta in deltas]

    def _prompt_chunks(self, text: str) -> list[Json]:
        logprobs = None
        if self._has_logprobs:
            rows, offset = [], 0
            for token, score in zip(self._prompt, [None, *self._scores], strict=True):
                name = self._name(token)
                rows.append(self._row(score, offset) if score else (name, None, None, offset))
                # A token may be missing from the text, as BOS is, or lack its space there.
                found = (each for each in (name, name.lstrip()) if text.startswith(each, offset))
                offset += len(next(found, self._started(token)))
            logprobs = dict(zip(_COLUMNS, map(list, zip(*rows, strict=True)), strict=True))
        reason = None if self._generation else "length"
        indexes = range(self._first_index, self._first_index + len(self._offsets))
        return [
            {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
            for index in indexes
        ]

    def _started(self, token: int) -> bytes:
        """For a token that holds parts of characters, a byte for each that starts in it."""
        data = self._tokenizer.spell(token)
        return b"" if data.isascii() else bytes(byte for byte in data if byte >> 6 != 2)

    def _chunk(self, delta: Delta) -> Json:
        index, reason = self._first_index + delta.choice, delta.finish_reason
        chunk: Json = {
            "index": index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": reason,
        }
        if self._has_logprobs:
            row = self._row(delta, self._offsets[delta.choice])
            chunk["logprobs"] = {name: [cell] for name, cell in zip(_COLUMNS, row, strict=True)}
            self._offsets[delta.choice] += len(delta.text)
        return chunk | {"token_ids": [delta.token_id]} if self._has_ids else chunk

    def _row(self, delta: Delta, offset: int) -> tuple[str, float | None, Json | None, int]:
        top: Json = {}
        for token, logprob in [*(delta.top_logprobs or ()), (delta.token_id, delta.logprob)]:
            top.setdefault(self._name(token), logprob)
        return self._name(delta.token_id), delta.logprob, top, offset

    def _name(self, token: int) -> str:
        data = self._tokenizer.spell(token)
        try:
            return data.decode()
        except UnicodeError:  # OpenAI's spelling, which keeps such tokens apart as keys.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _request(engine: Engine, fields: Fields, prompt: Any, sampling: Sampling) -> Request:
    require(isinstance(prompt, str | list), "a prompt", prompt, "text or token ids")
    if isinstance(prompt, list):
        shared.check_length(engine, prompt)
        tokens = [engine._tokenizer.token_id(token) for token in prompt]
    else:
        is_added = get(fields, "add_special_tokens", True)
        tokens = engine._tokenizer.encode_text(prompt, is_added, engine.capacity)
    return shared.request(engine, fields, tokens, sampling)
