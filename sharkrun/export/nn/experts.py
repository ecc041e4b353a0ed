"""The mixture-of-experts feed-forward: gated MLPs, of which a router picks a few for each token."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharkrun.export.nn.constant import Constant
from sharkrun.export.nn.context import ForwardContext
from sharkrun.export.nn.decoder import Sublayer
from sharkrun.export.nn.linear import Projection
from sharkrun.export.nn.norms import Norm
from sharkrun.export.ops import Op, experts
from sharkrun.export.per_token import per_token


class Router(Projection):
    """Softmax top-k routing. With `renormalise`, the chosen experts' weights add up to 1."""

    def __init__(
        self,
        name: str,
        norm: Norm,
        num_experts: int,
        top_k: int,
        *,
        renormalise: bool,
        bias: bool = False,
    ) -> None:
        super().__init__("router", [name], norm.size, [num_experts], norm=norm, bias=bias)
        self.num_choices = num_experts
        self.top_k = top_k
        self.renormalise = renormalise

    def forward(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Gives each token's experts and their weights, both [tokens, top_k]."""
        x = self.apply_unfused_norm(x, context)
        return self.choose(self.multiply(x, gains=self.fused_gains(x, context)))

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return experts.Route(self.top_k, self.renormalise)(logits)


class SigmoidRouting(NamedTuple):
    num_experts: int
    top_k: int
    num_groups: int
    top_groups: int
    renormalise: bool
    scale: float  # Of the chosen experts' weights.


class SigmoidRouter(Router):
    """DeepSeek's routing. A bias on each sigmoid score affects the choice, but not the weight.

    Experts are in groups, and only those in the groups with the best two scores may be chosen.
    """

    def __init__(self, name: str, norm: Norm, routing: SigmoidRouting) -> None:
        num_experts = routing.num_experts
        super().__init__(name, norm, num_experts, routing.top_k, renormalise=routing.renormalise)
        self.correction = Constant(f"{name}.e_score_correction_bias", (num_experts,))
        self.route = _sigmoid_route(routing)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.route(logits, self.correction.value)


@functools.cache
def _sigmoid_route(routing: SigmoidRouting) -> Op:
    def route(logits: Tensor, correction: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        biased = (scores + correction).view(routing.num_groups, -1)
        if routing.top_groups < routing.num_groups:
            group_scores = biased.topk(2).values.sum(1)
            best_groups = group_scores.topk(routing.top_groups).indices
            is_open = torch.zeros_like(group_scores).scatter(0, best_groups, 1.0)
            biased = biased.masked_fill(is_open[:, None] == 0, -torch.inf)
        choices = biased.flatten().topk(routing.top_k).indices
        weights = scores.gather(0, choices)
        if routing.renormalise:
            weights = weights / (weights.sum() + 1e-20)
        return choices, weights * routing.scale

    return per_token(route, routing.num_experts, routing.num_experts, label="route")


class GroupedProjection(Projection):
    """A matrix for each expert. Its names have `{expert}` for the expert's number."""

    def forward(self, x: Tensor, groups: Tensor, gains: Tensor | None = None) -> Tensor:
        """`x` has its rows sorted by expert, and `groups` says where each expert's start."""
        return self.multiply(x, gains=gains, groups=groups)


class MixtureOfExperts(Sublayer):
    """Experts whose projections are under `name`.N in the checkpoint, for N from 0."""

    def __init__(
        self,
        name: str,
        norm: Norm,
        router: Router,
        intermediate_size: int,
        activation: str,
        *,
        bias: bool = False,
        gate_up_names: Sequence[str] = ("gate_proj", "up_proj"),
        down_name: str = "down_proj",
    ) -> None:
        super().__init__()
        self.intermediate_size = intermediate_size
        self.router = router
        expert = name + ".{expert}"
        self.gate_up = GroupedProjection(
            "gate_up",
            [f"{expert}.{each}" for each in gate_up_names],
            norm.size,
            [intermediate_size, intermediate_size],
            norm=norm,
            bias=bias,
            activation=activation,
            gated=True,
        )
        down_names = [f"{expert}.{down_name}"]
        self.down = GroupedProjection("down", down_names, intermediate_size, [norm.size], bias=bias)
        for projection in (self.gate_up, self.down):
            projection.num_experts = router.num_choices
            projection.experts_per_token = router.top_k

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        choices, weights = self.router(x, context)
        places, groups = experts.Group(self.router.num_choices)(choices)
        x = self.gate_up.apply_unfused_norm(x, context)
        gains = self.gate_up.fused_gains(x, context)
        if gains is not None and context.adapters:  # Each token has its own.
            gains = experts.Spread()(gains, places)
        by_expert = experts.Spread()(x, places)  # [tokens * top_k, hidden]
        outputs = self.down(self.gate_up(by_expert, groups, gains), groups)
        return experts.Blend()(residual, outputs, places, weights)


class WithSharedExpert(Sublayer):
    """A mixture of experts, plus a dense feed-forward that every token takes."""

    def __init__(self, routed: MixtureOfExperts, shared: Sublayer) -> None:
        super().__init__()
        self.routed = routed
        self.shared = shared

    def forward(self, x: Tensor, context: ForwardContext, residual: Tensor | None) -> Tensor:
        return self.routed(x, context, self.shared(x, context, residual))
