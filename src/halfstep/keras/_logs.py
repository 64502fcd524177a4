"""Keeps halfstep's own logs, and the NaN of a skipped step, from confusing Keras."""

import math

from keras import ops

from halfstep.keras._compat import Method
from halfstep.step.engine import LOSS_SCALE, SKIPPED_STEPS, Logs
from halfstep.step.healing import HEALED_STEPS


def metrics_in(logs: Logs) -> Logs:
    """The logs that the model would give without halfstep."""
    ours = (LOSS_SCALE, SKIPPED_STEPS, HEALED_STEPS)  # An optimizer's name may be in front.
    return {name: value for name, value in logs.items() if not name.endswith(ours)}


def train_on_batch(method: Method, *args: object, **kwargs: object) -> object:
    """Hooks `Model.train_on_batch`, so that it returns the metrics alone."""
    result = method(*args, **kwargs)
    return metrics_in(result) if isinstance(result, dict) else result


def flatten(method: Method, logs: Logs) -> object:
    """Hooks the method that turns logs into a list, so that it lists the metrics alone."""
    return method(metrics_in(logs))


def at_end_of_epoch(method: Method, logs: Logs) -> object:
    """Hooks the method that recomputes an epoch's logs, across replicas.

    Keras does that only if they hold just metrics.
    """
    metrics = metrics_in(logs)
    if metrics.keys() == logs.keys():
        return method(logs)
    for name, value in metrics.items():
        if name.endswith("loss") and math.isnan(ops.convert_to_numpy(ops.mean(value))):
            return logs  # No step had a finite loss, which Keras would report as 0.
    return {**logs, **method(metrics)}


def hiding_skipped_losses(on_batch_end: Method, skipped_so_far: int) -> Method:
    """`on_batch_end` of a `TerminateOnNaN`, which is not shown the loss after a skipped step.

    The logged loss is NaN until an epoch has had a finite one. That is no reason to stop.
    """

    def hook(batch: int, logs: Logs) -> None:
        nonlocal skipped_so_far
        skipped = sum(count for name, count in logs.items() if name.endswith(SKIPPED_STEPS))
        shown = dict(logs)
        if skipped != skipped_so_far:
            shown.pop("loss", None)
        skipped_so_far = skipped
        on_batch_end(batch, logs=shown)

    return hook
