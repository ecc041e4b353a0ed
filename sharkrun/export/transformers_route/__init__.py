"""Exports a model from transformers' own code, if its tokens mix only through attention.

That code is run on one token, with tensors that only record. Embeddings, linear layers, attention
and experts become our ops. What lies between them becomes per-token programs, what depends only on
parameters becomes weights, and what depends on the position becomes tables. The result is then
checked against the same code, and the model is refused if it cannot be shown to be right.

reference    builds transformers' model from the config, with no weights
calls        runs it, with the calls that become our ops handed to a subclass
recording    the run on one token
deferred     computes weights and tables
fusion       merges sibling products, and folds norms, activations and residuals into them
plan         cuts what is left into programs, and lists the steps
masks        decides which window a mask function stands for
lengths      checks that the code does the same for a few tokens as for a whole context
proof        checks the plan's numbers against a real run on several tokens
modules      the plan as a model that export can trace
names        presents a checkpoint under the names that transformers' model has

Only this package imports transformers.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sharkrun.errors import SharkrunError
from sharkrun.export.checkpoint import Checkpoint
from sharkrun.export.nn.decoder import CausalLM
from sharkrun.export.per_token import Untraceable
from sharkrun.export.transformers_route.lengths import check_lengths
from sharkrun.export.transformers_route.modules import RoutedModel
from sharkrun.export.transformers_route.names import RenamedCheckpoint
from sharkrun.export.transformers_route.plan import Plan, make_plan
from sharkrun.export.transformers_route.proof import prove
from sharkrun.export.transformers_route.recording import record
from sharkrun.export.transformers_route.reference import Reference, quietly, refusing_failures


class Route(NamedTuple):
    """A model that has been traced and checked."""

    reference: Reference
    plan: Plan
    max_context: int

    def model(self) -> CausalLM:
        return RoutedModel(self.plan, self.reference, self.max_context)

    def renamed(self, checkpoint: Checkpoint) -> Checkpoint:
        return RenamedCheckpoint.of(checkpoint, self.reference, self.plan.tensor_names())

    def notes(self) -> list[str]:
        if self.max_context >= self.reference.max_context - 1:
            return []
        return [
            f"The context is at most {self.max_context} tokens: beyond that, transformers' code "
            "computes every position in another way"
        ]


def route(settings: Mapping[str, Any]) -> Route:
    """Traces and checks the model of a config.json, or refuses it with the reason."""
    try:
        return _route(json.dumps(settings, sort_keys=True))
    except Untraceable as error:
        raise SharkrunError(
            f"cannot export this {str(settings.get('model_type'))[:100]} model from "
            f"transformers' code: it {error}"
        ) from error


@functools.lru_cache(maxsize=2)  # One export describes its model several times.
def _route(settings: str) -> Route:
    with (
        quietly(),
        refusing_failures("cannot be traced"),
        torch.no_grad(),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):
        torch.manual_seed(0)
        reference = Reference(json.loads(settings))
        recording = record(reference)
        context = recording.usable_context(reference.max_context)
        windows = check_lengths(reference, recording, context)
        plan = make_plan(recording, windows)
        prove(reference, recording, plan, context)
    return Route(reference, plan, context)
