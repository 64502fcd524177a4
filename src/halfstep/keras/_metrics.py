"""Keeping a bad step out of a model's metrics."""

import math

import keras
from keras import ops

from halfstep.core.state import Scalar, Tensor
from halfstep.keras._backends import scalars, state
from halfstep.step.engine import Logs


def results(model: keras.Model) -> Logs:
    """The results of the built metrics, with NaN for one that has seen nothing.

    Keras reports 0 for such a metric, which would pass for a perfect loss.
    """
    logs = {}
    for metric in model.metrics:
        if not metric.variables:
            continue
        is_nonzero = [ops.any(ops.not_equal(v.value, 0)) for v in metric.variables]
        has_seen_data = ops.any(ops.stack(is_nonzero))
        result = metric.result()
        values = result if isinstance(result, dict) else {metric.name: result}
        for name, value in values.items():
            value = ops.convert_to_tensor(value)
            if keras.backend.is_float_dtype(value.dtype):
                value = ops.where(has_seen_data, value, math.nan)
            logs[name] = value
    return logs


def step_counts(metrics: list[Tensor], loss_finite: Scalar, applied: Scalar) -> Scalar:
    """Whether the metrics keep a step that left them at those values. A mere overflow counts."""
    finite = ops.all(ops.stack([ops.all(ops.isfinite(value)) for value in metrics]))
    return loss_finite & (applied | scalars.read(finite))


class SavedMetrics:
    """The metrics as they are now."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        variables = model.metrics_variables
        self._values = dict(zip(map(id, variables), state.copy(variables), strict=True))

    def _old(self, variable: keras.Variable) -> Tensor:
        # On TensorFlow, metrics are built during the first step.
        old = self._values.get(id(variable))
        return ops.zeros(variable.shape, variable.dtype) if old is None else old

    def restore(self) -> None:
        """Put the saved values back."""
        variables = self._model.metrics_variables
        state.restore(variables, [self._old(v) for v in variables])

    def restore_unless(self, loss_finite: Scalar, applied: Scalar, logs: Logs) -> Logs:
        """Take a bad step out of the metrics, and return the logs as they then stand."""
        variables = self._model.metrics_variables
        keep = step_counts([v.value for v in variables], loss_finite, applied)
        for variable in variables:
            variable.assign(ops.where(keep, variable.value, self._old(variable)))
        corrected = dict(logs)
        for name, value in results(self._model).items():
            if name in logs:
                corrected[name] = ops.where(keep, logs[name], value)
        return corrected
