"""Each family's small random model, against transformers' processor and model."""

import json
import shutil
import sys

import numpy as np
import pytest

from sharkrun import Engine, Request, Sampling, SharkrunError
from sharkrun.bundle.files import Bundle
from sharkrun.export.config import Config
from sharkrun.export.models.towers import PROCESSOR_KEY, describe_tower
from sharkrun.export.options import ExportOptions
from sharkrun.export.pipeline import export
from sharkrun.export.source import from_checkpoint
from sharkrun.images.patches import patches
from sharkrun.images.processors import PROCESSORS
from tests.cuda.emulated import emulate
from tests.images import models
from tests.images.models import IMAGE, VIDEO, bundle, chat, picture, saved
from tests.support import edit_json, vulkan_device

# The model must not write a token that transformers would take for part of an image.
SAMPLING = Sampling(
    temperature=0, max_tokens=5, ignore_eos=True, logprobs=5, logit_bias={IMAGE: -100, VIDEO: -100}
)
CONTENTS = "Look:", picture(61, 40), " and ", picture(23, 50, seed=1), "Which?"
MAIN_FAMILIES = ["idefics3", "gemma3", "qwen3_5", "gemma4"]
FAMILIES = [
    *MAIN_FAMILIES[:3],
    *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma4", "smolvlm")),
]


def largest_error(vmfb, family, **options):
    """Gives the largest difference from transformers in the likeliest tokens' log-probabilities."""
    prompt, arguments = models.reference_inputs(family, *CONTENTS)
    with Engine.load(vmfb, **options) as engine:
        (result,) = engine.generate([chat(*CONTENTS)], SAMPLING)
    assert result.prompt_token_ids == prompt
    (choice,) = result.choices
    want = models.reference_logprobs(family, prompt, arguments, choice.token_ids)
    rows = zip(want, choice.top_logprobs, strict=True)
    return max(abs(float(row[token]) - logprob) for row, top in rows for token, logprob in top)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers(family):
    assert largest_error(bundle(family), family) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_no_load_changes_a_bit(family):
    prompts = [chat(*CONTENTS), chat(picture(30, 30, seed=2), "a"), "Only text", chat(*CONTENTS)]
    with Engine.load(bundle(family), prefix_cache=False, threads=1) as engine:
        alone = [engine.generate([each], SAMPLING)[0].choices for each in prompts]
    for options in (
        {"token_budget": 7, "overlap": True},
        {"token_budget": 50, "speculate": "ngram"},
    ):
        with Engine.load(bundle(family), pages=16, **options) as engine:
            for _ in ("cold", "cached"):
                assert [each.choices for each in engine.generate(prompts, SAMPLING)] == alone


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_picture_skips_the_tower_and_another_never_hits(family):
    def ask(image, question, **fields):
        before = engine.stats()["encoded_images"]
        request = Request(chat("Twenty-four tokens lead.", image, question), **fields)
        (result,) = engine.generate([request], SAMPLING)
        return result, engine.stats()["encoded_images"] - before

    image = picture(40, 30)
    with Engine.load(bundle(family)) as engine:
        first, num_images = ask(image, "a")
        again, num_encoded = ask(models.encoded(image), "a")
        assert (num_encoded, again.choices) == (0, first.choices) and num_images > 0
        assert again.usage.prompt_tokens - again.usage.cached_tokens <= 16
        assert ask(image, "another question")[1] == 0
        assert ask(image, "a", cache_salt="tenant")[1] == num_images
        other, num_encoded = ask(picture(40, 30, seed=1), "a")
        assert other.prompt_token_ids == first.prompt_token_ids and num_encoded == num_images
        assert other.usage.cached_tokens <= 16 and other.choices != first.choices


@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "smolvlm"])
def test_pictures_of_any_shape_are_resized_as_in_transformers(family):
    _, model, theirs = saved(family)
    settings = model.config.to_dict() | {PROCESSOR_KEY: json.loads(theirs.to_json_string())}
    vision = describe_tower(Config(settings)).vision
    ours = PROCESSORS[vision.family](vision, str)
    for size in [(1, 1), (7, 3), (20, 20), (41, 40), (150, 2), (2, 150), (333, 500), (640, 427)]:
        image = picture(*size)
        inputs = theirs(images=[[image]], return_tensors="np", input_data_format="channels_last")
        want = inputs["pixel_values"]
        images = ours.cut(image)
        assert [each.size for each in images] == ours.fit(size)
        if family == "gemma4":
            want = 2 * want[inputs["image_position_ids"][..., 0] >= 0] - 1
        elif family != "qwen3_5":  # A side of 20 is not a whole number of patches.
            side = want.shape[-1] // 3 * 3
            want = want[..., :side, :side]
        got = np.concatenate([patches(vision, np.asarray(each)) for each in images])
        # The order of the patches is the tower's own.
        np.testing.assert_allclose(np.sort(got, None), np.sort(want, None), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("preprocessor_config.json", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("preprocessor_config.json", {"size": {"height": 9, "width": 9}}, "height"),
        ("config.json", {"mm_tokens_per_image": 35}, "mm_tokens_per_image"),
        ("preprocessor_config.json", None, "no preprocessor_config.json"),
    ],
)
def test_a_tower_that_cannot_be_exported_leaves_the_text_model(tmp_path, file, changes, reason):
    folder = shutil.copytree(saved("gemma3")[0], tmp_path / "model")
    edit_json(folder / file, **changes) if changes else (folder / file).unlink()
    source = from_checkpoint(str(folder), ExportOptions(target="cpu"))
    assert PROCESSOR_KEY not in source.config
    assert any("will not take images" in note and reason in note for note in source.notes)


def test_classify_sees_the_picture_and_too_many_are_refused():
    with Engine.load(bundle("idefics3")) as engine:
        prompts = [chat(picture(30, 30, seed), "?") for seed in (0, 1)]
        first, second = engine.classify(prompts, ["a", "b"])
        assert first != second
        with pytest.raises(SharkrunError, match="images take 5760 tokens"):
            engine.chat(chat(*[picture(30, 30)] * 64))


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_rebuild_for_vulkan_matches_transformers(family, tmp_path):
    vulkan_device()
    export(ExportOptions(str(bundle(family)), "vulkan"), tmp_path / "model.vmfb")
    assert largest_error(tmp_path / "model.vmfb", family, token_budget=40) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_the_emulated_card_matches_transformers(family):
    program = "import sys, tests.images.test_families as t; print(t.largest_error(*sys.argv[1:]))"
    done = emulate(sys.executable, "-c", program, bundle(family, "cuda:sm_90"), family)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"weights": "q8", "kv": "bf16"}, 0.2),
        ({"weights": "q4", "kv": "f16"}, 1.5),
        ({"tensor_parallel": 2}, 1e-4),
    ],
)
def test_other_formats_and_two_devices(options, tolerance):
    vmfb = bundle("gemma3", **options)
    assert largest_error(vmfb, "gemma3") < tolerance
    assert Bundle(vmfb).manifest.vision == Bundle(bundle("gemma3")).manifest.vision
