"""Validation of settings, so that every front end words its refusals alike."""

import numbers
import warnings
from collections.abc import Sequence
from typing import TypeVar

F = TypeVar("F")

_NAMES_SHOWN = 3


def number(name: str, value: object, above: float, below: float) -> float:
    """Return `value` as a float if it lies strictly between the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {name}={value!r}")
    if not above < float(value) < below:
        raise ValueError(
            f"`{name}` must be above {above:.3g} and below {below:.3g}. Received: {name}={value!r}"
        )
    return float(value)


def count(name: str, value: object, least: int) -> int:
    """Return `value` as an int if it is a whole number that a 32-bit counter can reach."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer. Received: {name}={value!r}")
    if not least <= int(value) < 2**31:
        raise ValueError(f"`{name}` must be from {least} to 2**31 - 1. Received: {name}={value!r}")
    return int(value)


def function(name: str, value: F) -> F:
    """Return `value` if it can be called, or is `None`."""
    if value is not None and not callable(value):
        raise TypeError(f"`{name}` must be a function or None. Received: {name}={value!r}")
    return value


def no_float16_weights(names: Sequence[str], fix: str) -> None:
    """Refuse to train the named weights, if there are any."""
    if names:
        raise ValueError(
            f"These trainable weights are float16: {_first_few(names)}. Small "
            "updates to them round away, and Adam's epsilon rounds to zero, which gives NaN. "
            f"Keep the weights in float32 and compute in float16: {fix}."
        )


def warn_of_bfloat16_weights(names: Sequence[str], fix: str) -> None:
    """Warn of the named trainable weights, if there are any. Some optimizers do cope with them."""
    if names:
        warnings.warn(
            f"These trainable weights are bfloat16: {_first_few(names)}. An update of less than "
            "1/256 of a weight rounds away, so at the usual learning rates most of them never "
            "move, unless the optimizer keeps float32 copies or rounds at random. To get "
            f"float32's result, keep the trainable weights in float32: {fix}.",
            RuntimeWarning,
            stacklevel=3,
        )


def _first_few(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN} more"
    return shown
