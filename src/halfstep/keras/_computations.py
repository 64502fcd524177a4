"""What one pass over a Keras model computes: a loss and its gradients, or outputs."""

import abc
import contextlib
import inspect
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _building, _compat, _layers
from halfstep.keras._backends import autodiff, gradients
from halfstep.keras._backends.base import Pairs, scope_of
from halfstep.keras._measuring import is_float
from halfstep.step.engine import Batch


class Result(NamedTuple):
    """What came of a pass."""

    loss: Tensor | None
    outputs: list[Tensor]
    gradients: Pairs  # Of the scaled loss.


class Computation(abc.ABC):
    """One way to run a model on a batch. The attributes are those of `Probe`."""

    has_loss = False
    has_modes = False
    loss_code: object = None

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def build(self, batch: Batch) -> None:
        """Create any variables that are missing."""
        _building.for_inputs(self.model, keras.utils.unpack_x_y_sample_weight(batch)[0])

    def variables(self) -> list[keras.Variable]:
        """All that a pass reads."""
        model = self.model
        found = [*model.variables, *model.metrics_variables, *_layers.recurrent_state(model)]
        return list({id(variable): variable for variable in found}.values())

    def leaving_no_trace(self) -> contextlib.AbstractContextManager[object]:
        """A block around `run`, outside any compilation, that undoes what it assigns."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def run(self, batch: Batch, training: bool, scale: Scalar) -> Result:
        """Make the pass. It may be traced."""

    def _assigning_nothing(self) -> keras.StatelessScope:
        variables = self.variables()
        return scope_of(variables, [variable.value for variable in variables])


class Outputs(Computation):
    """The outputs in evaluation mode, for a batch that is just the inputs."""

    def build(self, batch: Batch) -> None:
        _building.for_inputs(self.model, self._inputs(batch))

    def run(self, batch: Batch, training: bool, scale: Scalar) -> Result:
        with self._assigning_nothing():
            outputs = self.model(self._inputs(batch), training=False)
        return Result(None, floats_in(outputs), [])

    def _inputs(self, batch: Batch) -> Batch:
        return batch


class Prediction(Outputs):
    """What Keras's own `predict_step` computes."""

    def run(self, batch: Batch, training: bool, scale: Scalar) -> Result:
        with gradients.unrecorded():
            return super().run(batch, training, scale)

    def _inputs(self, batch: Batch) -> Batch:
        return keras.utils.unpack_x_y_sample_weight(batch)[0]


class Evaluation(Computation):
    """What Keras's own `test_step` computes. The loss counts as one more output."""

    def run(self, batch: Batch, training: bool, scale: Scalar) -> Result:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        with self._assigning_nothing(), gradients.unrecorded():
            y_pred = _compat.call_as_a_step_does(self.model, x, training=False)
            loss = _compat.compute_loss(self.model, x, y, y_pred, sample_weight, training=False)
        return Result(None, floats_in([y_pred, loss]), [])


class Loss(Computation):
    """The compiled loss, as Keras's own `train_step` computes it."""

    has_loss = True
    has_modes = True

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self.loss_code = getattr(model, "loss", None)

    def run(self, batch: Batch, training: bool, scale: Scalar) -> Result:
        variables = self.model.trainable_variables if training else []
        differentiated = set(map(id, variables))
        others = [each for each in self.variables() if id(each) not in differentiated]
        losses = []

        def scaled_loss() -> Tensor:
            loss = ops.cast(ops.sum(self._loss(batch, training)), "float32")
            losses.append(autodiff.detached(loss))
            return loss * scale

        grads = autodiff.gradients(scaled_loss, variables, others)
        return Result(losses[-1], [], list(zip(grads, variables, strict=True)))

    def _loss(self, batch: Batch, training: bool) -> Tensor:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = _compat.call_as_a_step_does(self.model, x, training)
        return _compat.compute_loss(self.model, x, y, y_pred, sample_weight, training)


class GivenLoss(Loss):
    """The loss that `diagnose` was given, or else the compiled one, in a loop of any kind.

    Args:
        model: The model.
        loss_fn: A loss as `compile` takes it, or `loss_fn(model, batch)`, or `None`.
    """

    def __init__(self, model: keras.Model, loss_fn: object) -> None:
        super().__init__(model)
        self.loss_code = loss_fn or self.loss_code
        self._of_model_and_batch: Any = None
        self._of_targets: Any = None
        if _takes_model_and_batch(loss_fn):
            self._of_model_and_batch = loss_fn
            self.has_modes = False  # The function calls the model, and so chooses the mode.
        elif loss_fn:
            self._of_targets = _compat.loss_object(loss_fn)

    def build(self, batch: Batch) -> None:
        if _layers.overrides(self.model, "call"):
            super().build(batch)

    def _loss(self, batch: Batch, training: bool) -> Tensor:
        model = self.model
        if self._of_model_and_batch is not None:
            return self._of_model_and_batch(model, batch)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        y_pred = model(x, training=training)
        if self._of_targets is None:
            return _compat.compute_loss(model, x, y, y_pred, sample_weight, training)
        loss = self._of_targets(y, y_pred, sample_weight)
        for penalty in model.losses:
            loss = loss + ops.sum(penalty)
        return loss


def floats_in(values: Batch) -> list[Tensor]:
    """The floating-point values in a nest, as tensors. An eager step may log Python's own."""
    tensors = []
    for value in tree.flatten(values):
        if isinstance(value, float | np.floating):
            tensors.append(ops.convert_to_tensor(value, "float32"))
        elif is_float(value):
            tensors.append(autodiff.detached(_building.as_tensor(value)))
    return tensors


def _takes_model_and_batch(loss_fn: object) -> bool:
    """Only the names of its arguments tell it from `loss_fn(y_true, y_pred)`."""
    if not inspect.isfunction(loss_fn):
        return False
    names = inspect.signature(loss_fn).parameters
    return "model" in names or "batch" in names
