"""`prepare`: the one line for Keras."""

from typing import Any, TypeVar

import keras

from halfstep.core.rules import Rule
from halfstep.core.sam import SAM
from halfstep.keras import _hooks
from halfstep.keras._optimizer import wrapped

Model = TypeVar("Model")


class _Keep:
    """The default of a setting that stays as it was. `None` is a value of `sam`."""

    def __repr__(self) -> str:
        return "<as before>"


_KEEP: Any = _Keep()


def prepare(
    model: Model,
    *,
    rule: Rule | None = None,
    sam: SAM | None = _KEEP,
    retries: int = _KEEP,
    heal: bool = _KEEP,
) -> Model:
    """Make `fit` and `train_on_batch` safe in float16. Changes the model in place, and returns it.

    Bad steps are skipped, and leave BatchNorm statistics and metrics clean. The logs of `fit` gain
    `loss_scale` and `skipped_steps`, and a stall raises `halfstep.StallError`. The model stays
    prepared through `compile`, copying, saving and loading. Calling this again changes only the
    settings that are given.

    Args:
        model: A compiled Keras model.
        rule: How the scale moves; at first `halfstep.Adaptive()`, or the optimizer's own rule.
        sam: Train with sharpness-aware minimization; at first `None`.
        retries: How often to run a batch again, at a lower scale, if it overflows; at first 0.
        heal: Repair the model whenever float16 fails on a batch that float32 can train on; at
            first `False`. The logs then gain `healed_steps`.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
    options = {"sam": sam, "retries": retries, "heal": heal}
    given = {name: value for name, value in options.items() if value is not _KEEP}
    _hooks.protect(model, wrapped, rule, **given)
    return model
