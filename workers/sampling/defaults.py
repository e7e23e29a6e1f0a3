"""Sampling for requests that leave it out: the model's settings, then what its file recommends."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields

from workers.messages import Sampling
from workers.settings import ModelSettings

_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_RULES = {field.name: field.metadata for field in fields(ModelSettings)}


def sampling_defaults(metadata: Callable[[str], str], settings: ModelSettings) -> dict[str, float]:
    """A recommendation that we could not honour, such as a top_k of -1 for none, is passed over."""
    defaults: dict[str, float] = {}
    for name, key in _KEYS.items():
        with suppress(ValueError):
            value = float(metadata(f"general.sampling.{key}"))
            if math.isfinite(value) and _RULES[name]["least"] <= value <= _RULES[name].get("most", value):
                defaults[name] = int(value) if name == "top_k" else value
    given = {field.name: getattr(settings, field.name, None) for field in fields(Sampling)}
    return defaults | {name: value for name, value in given.items() if value is not None}
