"""What decides a checkpoint's tokens besides its weights, compared with transformers.

These settings do not reach the compiler, so each test puts them into a copy of the tiny bundle.
"""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers

from sharkrun import Engine, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle, record, sibling
from sharkrun.export.options import ExportOptions
from sharkrun.export.rebuild import from_bundle
from sharkrun.export.source import from_checkpoint
from tests.export.checkpoint.gguf_files import write_gguf
from tests.support import (
    copy_bundle,
    edit_json,
    edit_manifest,
    sharkrun,
    tiny_bundle,
    tiny_checkpoint,
)

PROMPT = [42, 43, 44]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint()[0], tmp_path / "model")


def read(path):
    return from_checkpoint(str(path), ExportOptions())


def engine_for(folder):
    source = read(folder)
    vmfb = copy_bundle(tiny_bundle(), folder.parent / "copy.vmfb")
    files = Bundle(vmfb).manifest.files
    for suffix, text in source.texts.items():
        sibling(vmfb, suffix).write_text(text)
        files[suffix] = record(sibling(vmfb, suffix))
    names = ("stop_tokens", "special_tokens", "sampling", "response_template")
    edit_manifest(vmfb, files=files, **{name: getattr(source, name) for name in names})
    return Engine.load(vmfb)


def transformers_tokens(folder, **overrides):
    config = transformers.GenerationConfig.from_pretrained(folder, **overrides)
    tokens = tiny_checkpoint()[1].generate(torch.tensor([PROMPT]), generation_config=config)
    return tokens[0, len(PROMPT) :].tolist()


def ends_at(engine, token):
    """Whether an answer ends once the model writes this token."""
    (result,) = engine.generate([PROMPT], Sampling(max_tokens=3, logit_bias={token: 100}))
    (choice,) = result.choices
    return (list(choice.token_ids), choice.finish_reason, choice.text) == ([token], "stop", "")


def test_generation_config_gives_the_tokens_of_transformers(folder):
    file = folder / "generation_config.json"
    edit_json(file, max_new_tokens=9)
    answers = [transformers_tokens(folder)]
    for name, value_from in (
        ("suppress_tokens", lambda tokens: [tokens[1], tokens[4], 99_999]),
        ("begin_suppress_tokens", lambda tokens: [tokens[0]]),
        ("bad_words_ids", lambda tokens: [[tokens[2]], [5]]),
    ):
        edit_json(file, **{name: value_from(answers[-1])})
        answers.append(transformers_tokens(folder))
        assert answers[-1] != answers[-2]
    assert read(folder).notes == []
    with engine_for(folder) as engine:
        (result,) = engine.generate([PROMPT])
        (longer,) = engine.generate([PROMPT], Sampling(max_tokens=12))
        assert ends_at(engine, 5)
    assert list(result.choices[0].token_ids) == answers[-1]
    assert result.choices[0].finish_reason == "length"
    assert list(longer.choices[0].token_ids) == transformers_tokens(folder, max_new_tokens=12)


def test_every_setting_of_transformers_is_honoured_named_or_harmless(folder):
    """A setting that a new release of transformers adds fails this, until it is classified."""
    harmless = {
        *("bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version"),
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),  # Beams.
        *("renormalize_logits", "remove_invalid_values", "return_dict_in_generate", "low_memory"),
        *("use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "target_lookbehind"),
        *("speculation_type", "prefill_chunk_size", "continuous_batching_config"),
    }
    honoured = {
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
        *("max_new_tokens", "suppress_tokens", "begin_suppress_tokens", "eos_token_id"),
    }
    names = {
        name
        for name in transformers.GenerationConfig().to_dict().keys() - harmless - honoured
        if not name.startswith(("_", "output_"))
        and not any(word in name for word in ("cache", "assistant", "compile"))
    }
    settings = dict.fromkeys(names, 3) | {"do_sample": True, "bad_words_ids": [[8, 9]]}
    edit_json(folder / "generation_config.json", **settings)
    assert {note.split()[2] for note in read(folder).notes} == names


def test_settings_that_change_nothing_are_not_named(folder):
    defaults = {"num_beams": 1, "min_length": 0, "stop_strings": [], "forced_bos_token_id": None}
    edit_json(folder / "generation_config.json", typical_p=0.5, max_length=400, **defaults)
    assert read(folder).notes == []


def test_config_json_has_the_settings_if_there_is_no_file_for_them(folder):
    edit_json(folder / "config.json", suppress_tokens=[9], forced_eos_token_id=0)
    assert read(folder).sampling == {}
    (folder / "generation_config.json").unlink()
    source = read(folder)
    assert source.sampling == {"suppress_tokens": [9]}
    assert source.notes == ["config.json sets forced_eos_token_id to 0, which sharkrun ignores"]


@pytest.mark.parametrize(
    ("name", "value"), [("max_new_tokens", 0), ("suppress_tokens", 7), ("bad_words_ids", ["a"])]
)
def test_a_malformed_setting_is_refused_by_name(folder, name, value):
    edit_json(folder / "generation_config.json", **{name: value})
    with pytest.raises(SharkrunError, match=f"generation_config.json's {name} must be"):
        read(folder)


def decoder(*tokens, start=256):
    return {str(start + place): token for place, token in enumerate(tokens)}


END = {"content": "<|end|>", "special": True, "normalized": False}
NOTE = {"content": "<note>", "special": False, "rstrip": True}


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": decoder(NOTE, END)}, {}),
        ({"added_tokens_decoder": decoder(END, start=290) | decoder(NOTE, start=280)}, {}),
        ({"additional_special_tokens": ["<note>"], "pad_token": "<pad>"}, {}),
        ({"extra_special_tokens": {"note_token": "<note>"}}, {}),
        ({}, {"added_tokens.json": {"<|end|>": 257, "<note>": 256}}),
        ({"eos_token": "<pad>"}, {"special_tokens_map.json": {"eos_token": END}}),
    ],
)
def test_added_tokens_get_the_ids_of_transformers(folder, settings, files):
    files = files | {"tokenizer_config.json": {"eos_token": "<|end|>"} | settings}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    source = read(folder)
    ours = tokenizers.Tokenizer.from_str(source.texts[".tokenizer.json"])
    text = "a<note>  b<|end|><pad>"
    ids = theirs.encode(text)
    assert ours.encode(text).ids == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert source.stop_tokens == [2, 5, theirs.eos_token_id]
    assert bool(source.notes) == ("280" in settings.get("added_tokens_decoder", {}))


def test_a_complete_tokenizer_is_kept_as_written(folder):
    assert read(folder).texts[".tokenizer.json"] == (folder / "tokenizer.json").read_text()


def with_tags(folder, template, **settings):
    """Gives the checkpoint a template, and tokens from 256 on that tokenizer.json lacks."""
    tags = ("<|im_start|>", "<|im_end|>", "<|end|>")
    special = [{"content": tag, "special": True} for tag in tags]
    tokens = decoder(*special, {"content": "</answer>"}, {"content": "\n\n"})
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=tokens, **settings)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_an_answer_ends_at_an_added_eos_and_at_the_end_of_its_turn(folder):
    (note,) = read(with_tags(folder, CHATML, eos_token="<|end|>")).notes
    assert "also end at <|im_end|>" in note
    with engine_for(folder) as engine:
        assert engine.tokenize("a")[0] == 256
        assert [ends_at(engine, token) for token in (256, 257, 258)] == [False, True, True]


def test_a_response_template_gives_the_format_of_replies(folder):
    calls = {"open": "<do>", "close": "</do>", "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "citations": {"open": "<cite>"}}
    declared = {"start_anchor": "]", "fields": fields}
    edit_json(folder / "tokenizer_config.json", response_template=declared)
    assert transformers.PreTrainedTokenizerFast.from_pretrained(folder).response_template
    (note,) = read(folder).notes
    assert "response_template's 'citations' is not used" in note
    call = json.dumps('<do>{"name": "f", "arguments": {}}</do>')
    with engine_for(folder) as engine:
        messages = [{"role": "user", "content": "?"}]
        tools = [{"type": "function", "function": {"name": "f"}}]
        reply = engine.chat(messages, Sampling(grammar=f"start: {call}"), tools=tools)
    assert (reply.text, [each.name for each in reply.tool_calls]) == ("", ["f"])
    vmfb = folder.parent / "copy.vmfb"
    assert from_bundle(str(vmfb), ExportOptions()).response_template == declared
    assert "</do> (from the response_template)" in sharkrun("inspect", vmfb).stdout


@pytest.mark.parametrize(
    ("turn", "closing"),
    [
        ("{{ m.content }} \n\n<|im_end|>\n<|end|>", {257}),
        ("{{ m.content }}{{ '<|end|>' if m.role == 'assistant' else '<|im_end|>' }}", {258}),
        ("{{ m.content }}</answer><|im_end|>", {257}),
        ("{{ m.content }}</answer>", {259}),
        ("<|im_start|>{{ m.content }}", {256}),
        ("{{ m.reasoning_content }}<|im_end|>{{ m.content }}<|im_end|>", set()),
        ("{{ m.content }}\n\nNext:", set()),
        ("{{ raise_exception('no') }}", set()),
        ("{% broken %}", set()),
    ],
)
def test_which_token_closes_a_turn(folder, turn, closing):
    source = read(with_tags(folder, f"{{% for m in messages %}}{turn}{{% endfor %}}"))
    assert set(source.stop_tokens) - {2, 5, 7} == closing
    assert len(source.notes) == len(closing)


def test_a_closing_token_that_is_listed_needs_no_note(folder):
    assert read(with_tags(folder, CHATML, eos_token="<|im_end|>")).notes == []


def test_a_gguf_file_has_a_closing_token_and_suppressed_tokens_too(tmp_path):
    keys = {
        "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}<note>{% endfor %}",
        "tokenizer.ggml.suppress_tokens": [4, 9_999],
    }
    source = read(write_gguf(tmp_path / "model.gguf", keys=keys))
    assert source.sampling == {"suppress_tokens": [4]}
    assert "also end at <note>" in source.notes[0]
