"""The server's budget and `sharkrun plan` count what a vision tower takes."""

from sharkrun import Engine, Sampling
from sharkrun.export.memory_plan import plan_memory
from sharkrun.export.options import ExportOptions
from sharkrun.runtime.kv_cache import sizing
from sharkrun.scheduling.image_encoder import IMAGE_CACHE_TOKENS
from tests.images.models import bundle, chat, picture, saved
from tests.server.test_models import sized
from tests.support import copy_bundle, edit_manifest, scratch


def test_the_budget_and_the_plan_cover_the_towers_buffers_and_features(monkeypatch):
    vmfb = bundle("idefics3")
    with Engine.load(vmfb, threads=1) as engine:
        model = engine._loop.runner.model
        working = model.tower.reserve() + model._steps.workspace.bytes_on(model.device)
        engine.chat(chat(picture(50, 20), "?"), Sampling(max_tokens=1))
        features = next(iter(model.tower.features.values()))
        manifest = engine.manifest
    assert working <= sizing.tower_bytes(manifest) <= 2 * working
    needed = working + IMAGE_CACHE_TOKENS * features[0].nbytes

    blind = copy_bundle(vmfb, scratch() / "model.vmfb")
    edit_manifest(blind, vision=None)
    (seeing, without), _ = sized(vmfb, blind, pages=8)
    counted = seeing.size["host"] - without.size["host"]
    assert needed <= counted <= 1.5 * needed

    options = ExportOptions(str(saved("idefics3")[0]), "cpu", "f32", "f32")
    planned = plan_memory(options, 1 << 30).working_bytes
    for name in ("tower_bytes", "feature_bytes"):
        monkeypatch.setattr(sizing, name, lambda _: 0)
    assert planned - plan_memory(options, 1 << 30).working_bytes == counted
