"""Checks halfstep's entries in a Keras file. It may have been downloaded, so none is trusted."""

import reprlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from halfstep._text import printable
from halfstep.core import formats, settings
from halfstep.core.rules import Backoff, Rule
from halfstep.core.settings import StepOptions
from halfstep.core.state import State
from halfstep.diagnosis import plan_checks
from halfstep.diagnosis.plan import Treatment

_TREATMENTS = tuple(treatment.name.lower() for treatment in Treatment)
_VARIABLE_DTYPES = ("float16", "bfloat16", "float32", "float64")


def _malformed(stored_format: formats.Format, requirement: str, received: object) -> ValueError:
    """The error to raise. It quotes little, and spells out control characters."""
    return ValueError(
        f"{stored_format.title} is malformed: {requirement}. Received: {reprlib.repr(received)}"
    )


def _content(stored_format: formats.Format, stored: object) -> dict[str, Any]:
    if not isinstance(stored, Mapping):
        raise _malformed(stored_format, "it must be an object", stored)
    return stored_format.read(stored)


def mark(stored: object) -> tuple[Treatment, str]:
    """A layer's treatment and the dtype of its weights, from the entry beside its policy."""
    stored_format = formats.KERAS_TREATMENT
    content = _content(stored_format, stored)
    for entry, allowed in (("treatment", _TREATMENTS), ("variable_dtype", _VARIABLE_DTYPES)):
        if content.get(entry) not in allowed:
            requirement = f"`{entry}` must be one of {', '.join(allowed)}"
            raise _malformed(stored_format, requirement, content.get(entry))
    return Treatment[content["treatment"].upper()], content["variable_dtype"]


def places(stored: object) -> dict[str, str]:
    """Where a weights file holds each layer, by the layer's path in the plan."""
    stored_format = formats.KERAS_PLACES
    table = _content(stored_format, stored).get("places")
    if not isinstance(table, dict) or not all(isinstance(each, str) for each in table.values()):
        raise _malformed(stored_format, "`places` must be an object of strings", table)
    return table


def repaired_layer(stored: formats.Stored) -> dict[str, Any]:
    """The content of a repaired layer's config."""
    stored_format = formats.KERAS_REPAIRED_LAYER
    precision: Any = stored.get("precision")
    is_table = isinstance(precision, list) and all(isinstance(row, list) for row in precision)
    if not is_table or len(precision) > plan_checks.MOST_LAYERS:
        requirement = f"`precision` must be a list of at most {plan_checks.MOST_LAYERS:,} lists"
        raise _malformed(stored_format, requirement, precision)
    content = _content(stored_format, stored)
    if not isinstance(content.get("layer"), Mapping):
        raise _malformed(stored_format, "`layer` must be a layer's config", content.get("layer"))
    for entry in content["precision"]:
        if not _is_precision(entry):
            requirement = "`precision` must hold a policy, a boolean and a treatment for each layer"
            raise _malformed(stored_format, requirement, entry)
    return content


def _is_precision(entry: list[object]) -> bool:
    if len(entry) != 3:
        return False
    policy, autocast, treatment = entry
    if not isinstance(policy, str) or len(policy) > plan_checks.LONGEST_NAME:
        return False
    return policy.isprintable() and isinstance(autocast, bool) and treatment in _TREATMENTS


def check_is_layer(made: object) -> None:
    """Refuse what a repaired layer's config gave, if that is no layer."""
    if not isinstance(made, keras.Layer):
        raise _malformed(formats.KERAS_REPAIRED_LAYER, "`layer` must be a layer's config", made)


def check_layer_count(precision: list[Any], count: int) -> None:
    """Refuse a repair that was saved for another number of layers."""
    if len(precision) != count:
        raise ValueError(
            f"The repaired layer was saved with {len(precision):,} layers, and now has {count:,}. "
            "Its class has changed since, or the file is damaged."
        )


def take_settings(config: dict[str, Any]) -> tuple[Rule | None, StepOptions | None]:
    """Take the rule and the settings of `prepare` out of an optimizer's config, if it has them."""
    stored_rule = config.pop("rule", None)
    stored_options = config.pop("prepared", None)
    rule = None
    try:
        if stored_rule:
            growth_steps = config.pop("dynamic_growth_steps", None)
            if growth_steps:  # Someone may have edited it, and it then overrides the rule.
                backoff = {"name": Backoff.__name__, "growth_interval": growth_steps}
                stored_rule = {**stored_rule, **backoff}
            rule = settings.rule_from_dict(stored_rule)
        options = StepOptions.from_dict(stored_options) if stored_options else None
    except (KeyError, TypeError, ValueError) as error:
        reason = printable(f"{type(error).__name__}: {error}"[: plan_checks.LONGEST_NAME])
        raise ValueError(  # A traceback would print the cause as it is.
            f"{formats.KERAS_OPTIMIZER.title} is malformed, in `rule` or in `prepared` ({reason}). "
            "To load the model without its optimizer, pass compile=False."
        ) from None
    return rule, options


def scaler(stored: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The content of the scaler's part of a weights file."""
    stored_format = formats.KERAS_SCALER
    if stored["version"].size != 1:
        raise _malformed(stored_format, "`version` must be a number", stored["version"])
    content = stored_format.read(stored)
    for name in State._fields:
        value = content.get(name)
        if value is None or value.size != 1 or value.dtype.kind not in "iuf":
            raise _malformed(stored_format, f"`{name}` must be a number", value)
    seeds = content.get("seeds")
    if seeds is None or seeds.ndim == 0 or seeds.dtype.kind not in "iu":
        raise _malformed(stored_format, "`seeds` must be a list of whole numbers", seeds)
    return content
