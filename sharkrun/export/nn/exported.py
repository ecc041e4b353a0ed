"""A model fitted to one export: split between devices, open to LoRA, with its cache and buffers."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from torch import Tensor, nn

from sharkrun.bundle.signature import MAX_TOKENS
from sharkrun.errors import SharkrunError
from sharkrun.export.nn import tensor_parallel
from sharkrun.export.nn.adapters import AdapterLayout, Adapters
from sharkrun.export.nn.attention import PagedMixer
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM, LayerStack
from sharkrun.export.nn.kv_cache import CacheBuffer, lay_out_cache
from sharkrun.export.nn.latent_attention import LatentAttention
from sharkrun.export.nn.linear import Part
from sharkrun.export.nn.lora import add_lora
from sharkrun.export.nn.pooling import PoolingModel
from sharkrun.export.nn.rotary import RotaryTables
from sharkrun.export.nn.settings import ExportSettings
from sharkrun.export.nn.vision import VisionTower
from sharkrun.export.nn.weighted import Weighted, WeightSource
from sharkrun.export.ops.images import AtAxes

_MAX_GRID = 65_535  # The workgroups along an axis that every GPU allows.
_SUBLAYER = re.compile(r"\.(mixer|feed_forward)\b")


class DevicePlan(nn.Module):
    """What one device has besides its layers: its cache buffers, rotary tables and LoRA targets."""

    def __init__(self, model: LayerStack, rotary: RotaryTables, settings: ExportSettings) -> None:
        """`model` is this device's shard. It is changed in place."""
        super().__init__()
        self.rotary = rotary
        self.adaptable: dict[str, Part] = {}
        self.adapter_layout = AdapterLayout(settings.adapter_dtype, 0, {})
        self.cache_buffers: list[CacheBuffer] = []
        if isinstance(model, CausalLM):
            self.adaptable, self.adapter_layout = add_lora(model, settings.adapter_dtype)
        if isinstance(model, PoolingModel) and model.is_encoder:
            return
        layout = lay_out_cache([mixer.cache_spec for mixer in model.mixers], settings)
        self.cache_buffers = layout.buffers
        for mixer, location in zip(model.mixers, layout.locations, strict=True):
            mixer.cache_location = location

    def context(
        self,
        rows: Tensor,
        cache: Sequence[Tensor],
        one_token_rows: bool,
        pool_table: Tensor | None = None,
        adapter_tensors: Sequence[Tensor] = (),
    ) -> ForwardContext:
        adapters = Adapters(self.adapter_layout, *adapter_tensors) if adapter_tensors else None
        return ForwardContext(rows, list(cache), one_token_rows, self.rotary, pool_table, adapters)


class ExportedModel(nn.Module):
    """The torch module that export traces. `make_model` is called once for each device."""

    def __init__(
        self,
        make_model: Callable[[], CausalLM | PoolingModel],
        settings: ExportSettings,
        tower: VisionTower | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.tower = tower  # On the first device.
        self.scratch_bytes = 0  # Of its largest kernel's workgroup memory. Tracing sets it.
        world_size = settings.target.num_devices
        models = [make_model() for _ in range(world_size)]
        self.model = models[0]
        self.vocab_size = self.model.vocab_size
        self.pooling = self.model.pooling if isinstance(self.model, PoolingModel) else None
        self.cache_specs = [mixer.cache_spec for mixer in self.model.mixers]  # Before any split.
        for mixer in (each for model in models for each in model.mixers):
            if tower and isinstance(mixer, PagedMixer):
                mixer.sees_ahead = tower.sees_ahead(mixer.window)

        shards = [model for model in models if isinstance(model, CausalLM)]
        if world_size > 1:
            if not shards:
                raise SharkrunError(
                    "--tensor-parallel cannot split an embedder or a reranker: use replicas"
                )
            tensor_parallel.check_divisible(shards[0], world_size)
            for index, model in enumerate(shards):
                tensor_parallel.shard(model, tensor_parallel.Rank(index, world_size))
        tables = [RotaryTables(model.ropes) for model in models]
        self._weighted = _name_modules(models, tables, tower)
        for module in self._weighted:
            module.create_weights(settings)
        self.plans = nn.ModuleList(
            DevicePlan(model, rotary, settings)
            for model, rotary in zip(models, tables, strict=True)
        )
        if world_size > 1:
            tensor_parallel.join(shards, on_gpus=not settings.target.isa)

    @property
    def devices(self) -> list[DevicePlan]:
        return cast(list[DevicePlan], list(self.plans))

    @property
    def max_step_tokens(self) -> int:
        """A GPU's latent attention may launch a workgroup for each head of each token."""
        latent = [each.num_heads for each in self.modules() if isinstance(each, LatentAttention)]
        if self.settings.target.isa or not latent:
            return MAX_TOKENS
        return min(_MAX_GRID // (max(latent) + 1), MAX_TOKENS)

    @property
    def pools(self) -> set[str]:
        return {buffer.pool for buffer in self.devices[0].cache_buffers}

    def forward(
        self, tokens: Tensor, previous: Tensor, picks: Tensor, contexts: Sequence[ForwardContext]
    ) -> Tensor:
        """Gives the logits, [picks, vocabulary]. There is a context for each device."""
        first, *peers = contexts
        first.peers = peers
        return self.model(tokens, previous, picks, first)

    def add_images(
        self, contexts: Sequence[ForwardContext], image_tokens: Tensor, features: Tensor
    ) -> None:
        """Gives the contexts what the layers need of the step's images."""
        assert self.tower is not None
        for context in contexts:
            context.images = None if context.one_token_rows else (image_tokens, features)
        if self.tower.axis_pairs:
            (context,) = contexts  # No such model can be split.
            (rope,) = self.model.ropes
            table = context.rotary.table(rope)
            context.token_angles = AtAxes(*self.tower.axis_pairs)(image_tokens, table)

    def stored_weights(self) -> Iterator[tuple[dict[str, Tensor], WeightSource]]:
        """`Weighted.stored_weights` of the whole model, in the order of the weights file."""
        for module in self._weighted:
            yield from module.stored_weights()

    def weight_bytes(self, rank: int) -> int:
        modules = (module for module in self._weighted if module.rank == rank)
        return sum(buffer.nbytes for module in modules for buffer in module.buffers(recurse=False))

    def load_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Replaces the meta buffers with views of these tensors, which are by stored name."""
        for module in self._weighted:
            for name, meta in list(module.named_buffers(recurse=False)):
                tensor = tensors[f"{module.stored_name}.{name}"]
                setattr(module, name, tensor.view(meta.dtype).view(meta.shape))


def _name_modules(
    models: Sequence[LayerStack], tables: Sequence[RotaryTables], tower: VisionTower | None
) -> list[Weighted]:
    """Gives the modules with weights their names in the weights file, and lists them in its order.

    A name is the module's path without `mixer` or `feed_forward`, such as `layers.0.qkv`. On rank
    N > 0, it starts with `peers.N`. Rebuilding a bundle finds its weights by these names.
    """
    named: dict[str, Weighted] = {}

    def add(module: nn.Module, path: str, rank: int) -> None:
        if isinstance(module, Weighted):
            name = _SUBLAYER.sub("", path)
            module.stored_name = f"peers.{rank}.{name}" if rank else name
            module.rank = rank
            assert module.stored_name not in named, f"a layer's two halves both have {name}"
            named[module.stored_name] = module

    for rank, model in enumerate(models):
        add(tables[rank], "attention", rank)
        for path, module in model.layers.named_modules(prefix="layers"):
            if rank == 0 or _SUBLAYER.search(path):  # The other ranks run only sublayers.
                add(module, path, rank)
    for path, module in models[0].named_modules():
        if not path.startswith("layers."):
            add(module, path, 0)
    for path, module in tower.named_modules(prefix="vision") if tower else ():
        add(module, path, 0)
    return list(named.values())
