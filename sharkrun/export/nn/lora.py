"""LoRA, added to a finished model by wrapping each `Linear`."""

from torch import Tensor, nn

from sharkrun.export.nn.adapters import AdapterLayout
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import CausalLM
from sharkrun.export.nn.linear import Linear, Part
from sharkrun.export.nn.norms import Normalising
from sharkrun.export.ops import lora


class LoRALinear(nn.Module):
    """A `Linear` plus each token's adapter term, in the entry points that take adapters."""

    def __init__(self, base: Linear, first_part: int) -> None:
        """`first_part` is the index of its first part among the manifest's `adaptable` modules."""
        super().__init__()
        self.base = base
        self.first_part = first_part

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None = None) -> Tensor:
        base = self.base
        adapters = context.adapters
        if adapters is None:
            return base.forward(x, context, residual)
        widths = tuple(part.cut.num_outputs for part in base.parts.values())
        settings = (widths, base.norm_epsilon, adapters.layout.dtype)
        x = base.apply_unfused_norm(x, context)
        gains = base.fused_gains(x, context)
        operands = (gains, self.first_part, *adapters.operands)
        if base.activation:  # The term has to go in before the activation.
            term = lora.Adapt(*settings)(x, None, *operands)
            return base.multiply(x, gains=gains, added=term, residual=residual)
        y = base.multiply(x, gains=gains, residual=residual)
        return lora.AdaptInPlace(*settings)(x, y, *operands)


def add_lora(model: CausalLM, dtype: str) -> tuple[dict[str, Part], AdapterLayout]:
    """Wraps the model's `Linear`s. Gives the checkpoint's modules in them, and the layout."""
    adaptable: dict[str, Part] = {}
    for path, module in list(model.named_modules()):
        if isinstance(module, Linear):
            model.set_submodule(path, LoRALinear(module, len(adaptable)))
            adaptable |= module.parts
    norms = {
        name: part.size
        for module in model.modules()
        if isinstance(module, Normalising)
        for parts in module.norm_parts.values()
        for name, part in parts.items()
    }
    return adaptable, AdapterLayout(dtype, len(adaptable), norms)
