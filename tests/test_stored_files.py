"""Disk caches and recipes from the last release still serve. Bundles are in `bundle/`."""

import json
import subprocess

from sharkrun import Engine, Sampling
from sharkrun.bundle.files import Bundle
from sharkrun.export.assemble import assemble
from sharkrun.export.compiler.target_names import parse_target
from sharkrun.export.options import ExportOptions, read_recipe
from sharkrun.export.rebuild import from_bundle
from tests.bundle.test_old_bundles import old_bundle, python
from tests.families import saved
from tests.releases import LATEST, release

FORMAT_3 = "d5cf5e5"  # The last release in which window layers kept all their pages.
PROMPT = list(range(20, 120))
FILL = f"""
import json, sys
from sharkrun import Engine, Sampling
with Engine.load(sys.argv[1], disk_cache=sys.argv[2]) as engine:
    (result,) = engine.generate([{PROMPT}], Sampling(max_tokens=3, temperature=0, logprobs=0))
print(json.dumps(result.choices[0].logprobs))
"""


def test_a_released_disk_cache_gives_hits_and_the_same_bits(tmp_path):
    vmfb = old_bundle(LATEST, "cpu")
    expected = subprocess.check_output(python(release(LATEST), "-c", FILL, vmfb, tmp_path))

    with Engine.load(vmfb, disk_cache=tmp_path) as engine:
        (result,) = engine.generate([PROMPT], Sampling(max_tokens=3, temperature=0, logprobs=0))
        assert engine.stats()["disk_hit_pages"] == 6
    assert result.choices[0].logprobs == json.loads(expected)


def test_a_window_model_of_format_3_keeps_its_one_pool_until_it_is_rebuilt(tmp_path):
    code = release(FORMAT_3)
    old = tmp_path / "old.vmfb"
    flags = "--target=cpu", "--weights=f32", f"-o{old}"
    subprocess.run(python(code, "-m", "sharkrun.export", saved("mistral")[0], *flags), check=True)
    expected = subprocess.check_output(python(code, "-c", FILL, old, tmp_path / "cache"))

    with Engine.load(old, disk_cache=tmp_path / "cache") as engine:
        (result,) = engine.generate([PROMPT], Sampling(max_tokens=3, temperature=0, logprobs=0))
        assert engine.stats()["disk_hit_pages"] == 6
        assert engine.manifest.window == 0
    assert result.choices[0].logprobs == json.loads(expected)

    source = from_bundle(str(old), ExportOptions())
    new = assemble(tmp_path / "new.vmfb", source, parse_target("cpu"), lambda _: b"", print)
    assert new.window == 13
    assert new.known_answer == Bundle(old).manifest.known_answer


def test_a_recipe_of_version_1_gives_the_same_options(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        'version = 1\nmodel = "owner/name"\ntarget = "cuda:sm_90"\nweights = "q4"\nkv = "bf16"\n'
        'page-size = 32\nmax_context = 4096\nrevision = "main"\ntensor-parallel = 2\n'
    )
    expected = ExportOptions("owner/name", "cuda:sm_90", "q4", "bf16", 32, 4096, "main", 2)
    assert read_recipe(recipe) == expected
