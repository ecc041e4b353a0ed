"""Builds a model from its config: with a file that `families` lists, or from transformers' code.

A config that takes the transformers route says so under `ROUTE_KEY`, with a digest of what was
traced. The manifest stores it, so a rebuild takes the same route and can tell that it still fits.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sharkrun.errors import SharkrunError
from sharkrun.export.config import Config
from sharkrun.export.models.families import CAUSAL_CLASSES, FAMILIES, native_model
from sharkrun.export.models.pooling import is_pooling, pooling_model
from sharkrun.export.models.towers import PROCESSOR_KEY, describe_tower
from sharkrun.export.nn.decoder import CausalLM
from sharkrun.export.nn.exported import ExportedModel
from sharkrun.export.nn.pooling import PoolingModel
from sharkrun.export.nn.settings import ExportSettings

if TYPE_CHECKING:
    from sharkrun.export.transformers_route import Route

ROUTE_KEY = "sharkrun_traced_program"


def choose_implementation(
    settings: Mapping[str, Any], implementation: str
) -> tuple[dict[str, Any], str]:
    """Gives the config to build from. If `auto` passes over a native file, it also says why."""
    own_keys = ROUTE_KEY, PROCESSOR_KEY
    settings = {name: value for name, value in settings.items() if name not in own_keys}
    if is_pooling(settings):
        if implementation == "transformers":
            raise SharkrunError("--implementation transformers takes only models that generate")
        describe(Config(settings))
        return settings, ""
    refusal = ""
    at_fault: set[str] = set()
    is_native = str(settings.get("model_type")) in FAMILIES
    if implementation == "native" or (implementation == "auto" and is_native):
        try:
            describe(Config(settings))
            return settings, ""
        except SharkrunError as error:
            refusal = str(error)
            # Only a setting that is given can be one that transformers has and we lack. It would
            # hide one that is missing behind a default.
            at_fault = _names_in(settings) & set(re.findall(r"\w+", refusal))
            if implementation == "native" or not at_fault:
                raise
    try:
        route = traced(settings)
    except SharkrunError as error:
        if refusal:
            raise SharkrunError(f"{refusal}. And sharkrun {error}") from error
        raise
    # The checkpoint's authors meant something by a setting, even if transformers passes over it.
    if undeclared := at_fault & route.reference.undeclared_settings():
        raise SharkrunError(
            f"{refusal}. transformers does not declare {min(undeclared)} either: "
            "--implementation transformers exports whatever it makes of this config.json"
        )
    return settings | {ROUTE_KEY: route.plan.digest()}, refusal


def _names_in(settings: Mapping[str, Any]) -> set[str]:
    given = {name for name, value in settings.items() if value is not None}
    return given.union(*(_names_in(each) for each in settings.values() if isinstance(each, dict)))


def traced(settings: Mapping[str, Any]) -> "Route":
    """Traces transformers' code for a config. It is cached, and only this imports transformers."""
    from sharkrun.export.transformers_route import route

    return route({name: value for name, value in settings.items() if name != ROUTE_KEY})


def describe(config: Config) -> CausalLM | PoolingModel:
    """Gives the config's model, with no buffers yet, or refuses a config that it cannot honour."""
    if ROUTE_KEY in config.settings:
        route = traced(config.with_nulls)
        if route.plan.digest() != config.get(ROUTE_KEY):
            raise SharkrunError(
                "this model was traced from transformers' code, and that now gives another "
                "program, which its weights do not fit: export its checkpoint again"
            )
        return route.model()
    if is_pooling(config.settings):
        return pooling_model(config)
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise SharkrunError(
            f"unsupported architecture {model_type!r}: "
            f"sharkrun's own files are for {', '.join(FAMILIES)} models"
        )
    classes = config.get("architectures", [])
    for name in classes if isinstance(classes, list) else [classes]:
        if not str(name).endswith(CAUSAL_CLASSES):
            raise SharkrunError(f"unsupported architecture {name!r}: it is not a causal model")
    return native_model(model_type, config)


def build_model(config: Config, settings: ExportSettings) -> ExportedModel:
    """Gives the config's model, ready to trace."""
    return ExportedModel(lambda: describe(config), settings, describe_tower(config))
