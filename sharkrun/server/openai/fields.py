"""Reads the fields that chat and text completions share, under OpenAI's names and vLLM's."""

from typing import Any

from sharkrun.engine import Preprocessor
from sharkrun.errors import (
    PromptTooLong,
    SharkrunError,
    Unsupported,
    get_typed,
    require,
    require_known,
)
from sharkrun.requests import Request, Sampling
from sharkrun.server.handler import Fields, Json
from sharkrun.server.openai.params import client_params
from sharkrun.system.files import parse_object
from sharkrun.text.blame import blaming
from sharkrun.text.reply import Reasoning
from sharkrun.text.schema import as_strict

_SAMPLING = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "n", "stop", "ignore_eos"),
    *("stop_token_ids", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "min_tokens"),
)
_ALIASES = {"max_completion_tokens": "max_tokens", "repeat_penalty": "repetition_penalty"}
_SCHEDULING = ("cache_salt", "ttft_ms", "tbt_ms", "priority", "user", "adapter")
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
# Other unknown fields are ignored, as vLLM ignores them. Ignoring these would be wrong.
_UNSUPPORTED = (
    *("suffix", "audio", "use_beam_search", "prompt_embeds"),
    *("truncate_prompt_tokens", "bad_words", "allowed_token_ids"),
    *("include_stop_str_in_output", "chat_template"),
)


def refuse(what: str, is_asked: object) -> None:
    """Refuses a feature. `what` starts with the name of its field."""
    if is_asked:
        raise Unsupported(f"{what} is not supported", param=what.split()[0])


def read_sampling(preprocessor: Preprocessor, fields: Fields, logprobs: Any) -> Sampling:
    """Reads all but `logprobs`, whose form differs between the two kinds of completion."""
    _refuse_unsupported(fields)
    given = {"temperature": preprocessor.manifest.sampling.get("temperature", 1.0)}
    given |= {name: fields[name] for name in _SAMPLING if name in fields}
    given |= {name: fields[alias] for alias, name in _ALIASES.items() if alias in fields}
    if given.get("max_tokens") == -1:  # llama-server's word for no limit.
        del given["max_tokens"]
    if given.get("top_p") == 0:  # OpenAI allows it, to mean the likeliest token.
        given["top_p"] = 1e-9
    stop = given.get("stop")
    if isinstance(stop, str | list):
        stops = [stop] if isinstance(stop, str) else stop
        given["stop"] = [each for each in stops if each != ""]
    return Sampling(**given, **read_constraints(fields), logprobs=logprobs)


def read_request(
    preprocessor: Preprocessor,
    fields: Fields,
    tokens: list[int],
    sampling: Sampling,
    reasoning: Reasoning = "none",
) -> Request:
    if not tokens:
        raise SharkrunError("the prompt is empty", param="prompt")
    check_length(preprocessor, tokens)
    scheduling = {name: fields[name] for name in _SCHEDULING if name in fields}
    return Request(tokens, sampling, reasoning=reasoning, **scheduling)


def check_length(preprocessor: Preprocessor, tokens: list[Any]) -> None:
    if len(tokens) > preprocessor.capacity:
        raise PromptTooLong(
            f"the prompt has {len(tokens)} tokens, but this model's maximum context length is "
            f"{preprocessor.capacity} tokens: shorten it"
        )


def needs_grammar(fields: Fields) -> bool:
    """Whether preparing this request will compile a grammar, which can take seconds."""
    choice = fields.get("tool_choice", fields.get("function_call", "auto"))
    may_call = bool(fields.get("tools") or fields.get("functions")) and choice != "none"
    with client_params(fields):
        return bool(read_constraints(fields)) or may_call


def _refuse_unsupported(fields: Fields) -> None:
    for name in _UNSUPPORTED:
        refuse(name, fields.get(name))
    refuse("modalities with audio", "audio" in get_typed(fields, "modalities", list[Any]()))
    refuse("prompt_logprobs", "prompt_logprobs" in fields)
    refuse("skip_special_tokens of false", fields.get("skip_special_tokens") is False)
    require(fields.get("best_of", 1) in (1, fields.get("n")), "best_of", fields.get("best_of"), "n")


def read_constraints(fields: Fields) -> Json:
    """Returns the request's constraint, if it has one, as a keyword of `Sampling`."""
    structured = get_typed(fields, "structured_outputs", Json())
    found = []
    with blaming("response_format"):
        schema = _response_format_schema(fields)
    if schema is not None:
        found.append(("json_schema", schema))
    refuse("structural_tag", structured.get("structural_tag"))
    if structured.get("json_object"):
        found.append(("json_schema", {"type": "object"}))
    for vllm_name, keyword in _STRUCTURED.items():
        for value in (structured.get(vllm_name), fields.get(f"guided_{vllm_name}")):
            if value is not None:
                found.append((keyword, value))
    if len(found) > 1:
        raise SharkrunError(
            "give only one of response_format, structured_outputs and guided_*",
            param="response_format" if schema is not None else found[0][0],
        )
    constraints = dict(found)
    if isinstance(constraints.get("json_schema"), str):
        with blaming("json_schema"):
            return {"json_schema": parse_object(constraints["json_schema"], "the schema")}
    return constraints


def _response_format_schema(fields: Fields) -> Any:
    response_format = get_typed(fields, "response_format", Json())
    kind = get_typed(response_format, "type", "text")
    require_known("response_format type", [kind], ("text", "json_object", "json_schema"))
    if kind == "json_schema":
        described = get_typed(response_format, "json_schema", Json())
        schema = described.get("schema")
        if schema is None:  # OpenAI's types do not require one.
            schema = {"type": "object"}
        require(isinstance(schema, dict), "response_format.json_schema.schema", schema, "an object")
        return as_strict(schema) if get_typed(described, "strict", False) else schema
    if kind == "json_object":
        return response_format.get("schema") or {"type": "object"}
    return None
