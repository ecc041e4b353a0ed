"""Gives a GGUF file's tensors Hugging Face's names.

A table of names maps llama.cpp's modules to Hugging Face's, as "attn_q" to "self_attn.q_proj", and
then covers the weight and the bias. It may also name a tensor in full. Absent tensors are skipped:
export asks for those that the model needs.
"""

from collections.abc import Iterator, Mapping

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint.gguf import views
from sharkrun.export.checkpoint.gguf.container import Stored
from sharkrun.export.checkpoint.gguf.views import Undo, View

EMBEDDING = {"token_embd.weight": "model.embed_tokens.weight"}
FINAL_NORM = {"output_norm.weight": "model.norm.weight"}
HEAD = {"output.weight": "lm_head.weight"}
QUERY_KEY = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj"}
ATTENTION = QUERY_KEY | {"attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj"}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MAX_FACTORS = 1024


def mlp(prefix: str = "mlp", suffix: str = "") -> dict[str, str]:
    """The table for a gated MLP. llama.cpp gives a shared expert's names the suffix "_shexp"."""
    return {f"ffn_{each}{suffix}": f"{prefix}.{each}_proj" for each in ("gate", "up", "down")}


class Scope:
    """The tensors of one layer, or those outside the layers.

    Each method takes tensors out of `stored`, so what is left there at the end is unknown.
    """

    def __init__(
        self, stored: dict[str, Stored], renamed: dict[str, View], old: str = "", new: str = ""
    ) -> None:
        self._stored = stored
        self._renamed = renamed
        self._old_prefix = old
        self._new_prefix = new

    def __contains__(self, name: str) -> bool:
        return self._old_prefix + name in self._stored

    def rename(self, names: Mapping[str, str], *undo: Undo) -> None:
        """Renames tensors, and applies the steps of `undo` to each."""
        for old, new in names.items():
            for ending, stored in self._take(old):
                view = views.whole(stored)
                for step in undo:
                    view = step(view)
                self.add(new + ending, view)

    def unstack(self, names: Mapping[str, str], count: int) -> None:
        """Renames stacks of experts or of heads. "{}" in a new name stands for the index."""
        for old, new in names.items():
            for ending, stack in self._take(old):
                for index, stored in enumerate(stack.unstack(count)):
                    self.add(new.format(index) + ending, views.whole(stored))

    def experts(self, prefix: str, count: int, names: tuple[str, str, str] = _PROJECTIONS) -> None:
        """Renames the experts' gate, up and down matrices. The first two may be fused."""
        gate, up, down = (f"{prefix}.{{}}.{name}" for name in names)
        for ending, stack in self._take("ffn_gate_up_exps"):
            for index, both in enumerate(stack.unstack(count)):
                size = both.shape[0]
                if size % 2:
                    raise stack.misfit()
                self.add(gate.format(index) + ending, views.whole(both.rows(0, size // 2)))
                self.add(up.format(index) + ending, views.whole(both.rows(size // 2, size)))
        self.unstack({"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}, count)

    def split(self, fused: str, sizes: Mapping[str, int]) -> None:
        """Replaces a fused module with llama.cpp's separate ones, which have so many rows each."""
        for ending, stored in self._take(fused):
            if stored.shape[0] != sum(sizes.values()) or 0 in sizes.values():
                raise stored.misfit()
            start = 0
            for name, size in sizes.items():
                if name + ending in self:
                    raise _twice(self._old_prefix + name + ending)
                self._stored[self._old_prefix + name + ending] = stored.rows(start, start + size)
                start += size

    def join(self, parts: list[str], new: str) -> None:
        """Joins modules' matrices by rows into one, if the file has them all."""
        if all(f"{part}.weight" in self for part in parts):
            self.add(f"{new}.weight", views.joined([self.take(f"{part}.weight") for part in parts]))

    def drop(self, *modules: str) -> None:
        """Forgets tensors that llama.cpp does not use either."""
        for module in modules:
            for _ in self._take(module):
                pass

    def take(self, name: str) -> View:
        return views.whole(self._stored.pop(self._old_prefix + name))

    def take_factors(self, name: str) -> list[float] | None:
        """Reads what each rotary frequency is divided by, if the file has this tensor."""
        if name not in self:
            return None
        view = self.take(name)
        if len(view.shape) != 1 or view.shape[0] > _MAX_FACTORS:
            raise view.source.misfit()
        return views.finite(name, view).float().tolist()

    def add(self, name: str, view: View) -> None:
        if self._renamed.setdefault(self._new_prefix + name, view) is not view:
            raise _twice(self._new_prefix + name)

    def _take(self, module: str) -> Iterator[tuple[str, Stored]]:
        for ending in ("", ".weight", ".bias"):
            if module + ending in self:
                yield ending, self._stored.pop(self._old_prefix + module + ending)


def _twice(name: str) -> SharkrunError:
    return SharkrunError(f"it has {name} both fused and by itself: convert the model again")
