"""Reads sentence-transformers' files, which say how a checkpoint embeds or reranks.

A class that they name is looked up in a table here, and never imported.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from tokenizers import Tokenizer, normalizers

from sharkrun.errors import SharkrunError, get_typed, require, require_integer
from sharkrun.export.checkpoint.files import Files
from sharkrun.export.checkpoint.shards import FileFormat, Pickles, Safetensors
from sharkrun.export.pooling_settings import POOLING_KEY, PoolingSettings
from sharkrun.system.files import parse_json, read_text

_MODULES = "modules.json"
_MAX_MODULES = 16
_MAX_WIDTH = 1 << 16
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")
]
# Settings of the Transformer module that would change its input or its model.
_UNSUPPORTED = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args"),
    *("processor_kwargs", "tokenizer_name_or_path", "query_length", "document_length"),
    "query_expansion",
)
_MODE_FLAGS = {  # In the order in which their vectors are joined.
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_Json = Mapping[str, Any]
_EMPTY: dict[str, Any] = {}


def with_pooling(config: _Json, files: Files) -> dict[str, Any]:
    """Adds `PoolingSettings` to the config of a checkpoint that has modules or a classifier."""
    config = {name: value for name, value in config.items() if name != POOLING_KEY}
    if not may_pool(config, _MODULES in files):
        return config
    read = _from_modules if _MODULES in files else _from_classifier
    return config | {POOLING_KEY: asdict(read(config, files))}


def may_pool(config: _Json, has_modules: bool) -> bool:
    return has_modules or "ForSequenceClassification" in str(config.get("architectures"))


def dense_files(config: _Json, files: Files) -> Iterator[tuple[str, FileFormat]]:
    """Yields the folder of each Dense module, and the format of its weights."""
    for step in config.get(POOLING_KEY, {}).get("steps", []):
        if step["kind"] == "Dense":
            folder = step["name"].partition("/")[0]
            if f"{folder}/{Safetensors.name}" in files:
                yield folder, Safetensors()
            elif f"{folder}/{Pickles.name}" in files:
                yield folder, Pickles()


def with_lower_case(definition: str, files: Files) -> str:
    """Makes a tokenizer.json lower the case first, if the Transformer module says so."""
    if _MODULES not in files or not _transformer_settings(files).get("do_lower_case"):
        return definition
    tokenizer = Tokenizer.from_str(definition)
    steps = [normalizers.Lowercase(), *([tokenizer.normalizer] if tokenizer.normalizer else [])]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer.to_str()


def _from_classifier(config: _Json, files: Files) -> PoolingSettings:
    """Reads a cross-encoder that only transformers' files describe."""
    usage: dict[str, Any] = {"task": "rerank", "has_sigmoid": _has_sigmoid(config, {})}
    template = str(files.settings("tokenizer_config.json").get("chat_template"))
    if "chat_template.jinja" in files:
        template = read_text(files.path("chat_template.jinja"))
    if all(re.search(f"[\"']{role}[\"']", template) for role in ("query", "document")):
        usage["template_variables"] = {}
    return PoolingSettings(usage=usage, max_length=_max_length({}, files), is_classifier=True)


def _from_modules(config: _Json, files: Files) -> PoolingSettings:
    (first, path), *modules = _list_modules(files)
    require((first, path) == ("Transformer", ""), "the first module", first, "the top Transformer")
    transformer = _transformer_settings(files)
    for name in _UNSUPPORTED:
        if transformer.get(name):
            raise SharkrunError(f"the Transformer module sets {name}, which is not implemented")
    overall = files.settings("config_sentence_transformers.json")
    kind = get_typed(overall, "model_type", "SentenceTransformer")
    wanted = "SentenceTransformer or CrossEncoder"
    require(kind in wanted.split(" or "), "sentence-transformers' model_type", kind, wanted)
    usage = _prompts(overall) | {"template_variables": _template_variables(transformer)}
    if kind == "CrossEncoder":
        usage |= {"task": "rerank", "has_sigmoid": _has_sigmoid(config, overall)}
    else:
        usage |= {"task": "embed", "dimensions": max(get_typed(overall, "truncate_dim", 0), 0)}
    max_length = _max_length(transformer, files)

    task = get_typed(transformer, "transformer_task", "feature-extraction")
    names = [name for name, _ in modules]
    owns = [files.settings(f"{path}/config.json") for _, path in modules]
    if task == "sequence-classification" and not names:
        return PoolingSettings(usage=usage, max_length=max_length, is_classifier=True)
    if task == "text-generation" and names == ["LogitScore"]:
        yes, no = (owns[0].get(f"{answer}_token_id") for answer in ("true", "false"))
        tokens: list[Any] = [yes] if no is None else [yes, no]
        return PoolingSettings(usage=usage, max_length=max_length, logit_tokens=tokens)
    is_known = names[:1] == ["Pooling"] and set(names[1:]) <= {"Dense", "Normalize"}
    if task != "feature-extraction" or not is_known:
        raise SharkrunError(
            f"{_MODULES} follows a {task[:40]} model with {', '.join(names) or 'nothing'}: "
            "sharkrun implements Pooling, and then any Dense and Normalize modules"
        )
    pooling, *others = owns
    if not pooling:
        raise SharkrunError(f"{modules[0][1]}/config.json is missing: download the whole model")
    usage["pools_prompt"] = get_typed(pooling, "include_prompt", True)
    usage["is_normalised"] = names[-1] == "Normalize"
    steps = [_step(*module, own) for module, own in zip(modules[1:], others, strict=True)]
    return PoolingSettings(usage=usage, max_length=max_length, modes=_modes(pooling), steps=steps)


def _list_modules(files: Files) -> list[tuple[str, str]]:
    """Gives each module's class and folder. Dropout does nothing in inference, and is left out."""
    listed = parse_json(read_text(files.path(_MODULES)), _MODULES)
    is_list = isinstance(listed, list) and all(isinstance(each, dict) for each in listed)
    wanted = f"a list of 1 to {_MAX_MODULES} objects"
    require(is_list and 0 < len(listed) <= _MAX_MODULES, _MODULES, listed, wanted)
    modules = []
    for each in listed:
        name = get_typed(each, "type", "")
        path = get_typed(each, "path", "")
        is_own = name.startswith("sentence_transformers.")
        require(is_own, "a module's type", name, "one of sentence-transformers' own")
        require(bool(re.fullmatch(r"[\w-]*", path)), "a module's path", path, "a folder's name")
        modules.append((name.rpartition(".")[2], path))
    return [modules[0], *(each for each in modules[1:] if each[0] != "Dropout")]


def _transformer_settings(files: Files) -> _Json:
    return next((files.settings(name) for name in _TRANSFORMER_FILES if name in files), {})


def _max_length(transformer: _Json, files: Files) -> int:
    if (length := transformer.get("max_seq_length")) is not None:
        require_integer("max_seq_length", length, 1, 2**63)
        return int(length)
    length = files.settings("tokenizer_config.json").get("model_max_length")
    return length if isinstance(length, int) and 0 < length < 2**31 else 0


def _prompts(overall: _Json) -> dict[str, Any]:
    prompts = {name: text or "" for name, text in get_typed(overall, "prompts", _EMPTY).items()}
    is_text = all(isinstance(text, str) for text in prompts.values())
    require(is_text, "prompts", prompts, "an object of texts")
    default = get_typed(overall, "default_prompt_name", "")
    require(not default or default in prompts, "default_prompt_name", default, "among the prompts")
    return {"prompts": prompts, "default_prompt": prompts.get(default, "")}


def _template_variables(transformer: _Json) -> dict[str, Any] | None:
    """Gives the chat template's variables, or None if inputs do not go through it."""
    processing = get_typed(transformer, "processing_kwargs", _EMPTY)
    others = [name for name, value in processing.items() if value and name != "chat_template"]
    require(not others, "processing_kwargs", others, "for the chat template alone")
    modalities = get_typed(transformer, "modality_config", _EMPTY)
    if "message" not in modalities:
        return None
    form = get_typed(get_typed(modalities, "message", _EMPTY), "format", "flat")
    require(form in ("flat", "auto"), "the format of messages", form, "flat")
    variables = get_typed(processing, "chat_template", _EMPTY)
    for name in ("chat_template", "continue_final_message", "max_length"):
        require(not variables.get(name), f"the template's {name}", variables.get(name), "unset")
    return variables


def _has_sigmoid(config: _Json, overall: _Json) -> bool:
    """Whether a cross-encoder's score is its logit's sigmoid. There are three places to say so."""
    named = (
        overall.get("activation_fn")
        or get_typed(config, "sentence_transformers", _EMPTY).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    name = _torch_class(named)
    require(name in ("Sigmoid", "Identity"), "the score's activation", named, "Sigmoid or Identity")
    return name == "Sigmoid"


def _modes(pooling: _Json) -> list[str]:
    given = pooling.get("pooling_mode")
    if given:
        return [str(mode) for mode in (given if isinstance(given, list) else [given])]
    return [mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)] or ["mean"]


def _step(kind: str, path: str, own: _Json) -> dict[str, Any]:
    """Describes a Dense or a Normalize module."""
    source = get_typed(own, "module_input_name", "sentence_embedding")
    require(source == "sentence_embedding", f"{path}'s input", source, "sentence_embedding")
    if kind == "Normalize":
        return {"kind": kind}
    require(not own.get("use_residual"), f"{path}'s use_residual", True, "false")
    require_integer(f"{path}'s out_features", own.get("out_features"), 1, _MAX_WIDTH)
    return {
        "kind": kind,
        "name": f"{path}/linear",
        "inputs": own.get("in_features"),
        "outputs": own["out_features"],
        "bias": get_typed(own, "bias", True),
        "activation": _torch_class(own.get("activation_function", "torch.nn.Tanh")),
    }


def _torch_class(path: object) -> str:
    """Gives the name of a class of torch's, or the whole path of any other."""
    return str(path).rpartition(".")[2] if str(path).startswith("torch.") else str(path)
