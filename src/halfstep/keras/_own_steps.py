"""Runs a model's own `train_step`, `test_step` or `predict_step` as a pass that changes nothing."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
from keras import ops

from halfstep import _patching
from halfstep.core.state import Scalar, Tensor
from halfstep.keras import _building, _compat, _layers, _others
from halfstep.keras._backends import FitAdapter, autodiff, control, gradients, replicas, state
from halfstep.keras._backends.base import Pairs
from halfstep.keras._computations import (
    Computation,
    Evaluation,
    GivenLoss,
    Loss,
    Prediction,
    Result,
    floats_in,
)
from halfstep.keras._metrics import SavedMetrics
from halfstep.step.engine import Batch

_OF_KERAS: dict[str, Callable[[keras.Model], Computation]]
_OF_KERAS = {"train": Loss, "test": Evaluation, "predict": Prediction}


def computation_of(model: keras.Model, step: str) -> Computation:
    """What the model's step of that name computes."""
    if not _layers.overrides(model, f"{step}_step"):
        return _OF_KERAS[step](model)
    # Ranks diagnose on their own, and a step may hold collectives.
    if not replicas.is_alone() and _layers.overrides(model, "call"):
        return _OF_KERAS[step](model)
    return OwnTrainStep(model) if step == "train" else OwnStep(model, step)


class OwnStep(Computation):
    """The step is a black box. Its logs, or its predictions, are the outputs."""

    def __init__(self, model: keras.Model, step: str) -> None:
        super().__init__(model)
        self._fit = FitAdapter(model, state, repeats_passes=True, step=step)

    def build(self, batch: Batch) -> None:
        """Only the step knows how to call the layers, and it builds them as it does."""

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(autodiff.kept(self.variables(), state))
            undo.callback(SavedMetrics(self.model).restore)  # Some are built by the step.
            yield

    def run(self, batch: Batch, training: bool, scale: Scalar) -> Result:
        with gradients.unrecorded():
            return Result(None, floats_in(self._run_step(batch)), [])

    def _run_step(self, batch: Batch) -> object:
        self.model.reset_metrics()  # So that the logs are those of this batch.
        return self._fit.run_step(batch)


class _FirstLoss(Exception):
    """Ends a step that was run only for its layers to be built."""


class OwnTrainStep(OwnStep):
    """The optimizers take no step. They only tell of the losses and the gradients that they get."""

    has_loss = True

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, "train")
        self.loss_code = getattr(model, "loss", None)
        self._has_tried_to_build = False

    def _optimizers(self) -> list[keras.Optimizer]:
        held = [self.model.optimizer, *(each.optimizer for each in _others.held_by(self.model))]
        return list({id(each): each for each in held if each is not None}.values())

    def variables(self) -> list[keras.Variable]:
        found = super().variables()
        for optimizer in self._optimizers():
            found += optimizer.variables
        return list({id(variable): variable for variable in found}.values())

    def build(self, batch: Batch) -> None:
        self.has_modes = _can_be_evaluated(self.model, batch)
        if self._has_tried_to_build:
            return
        _building.before_first_step(self.model, batch)
        layers = [layer for layer in _compat.all_layers(self.model) if layer is not self.model]
        if not all(layer.built for layer in layers):
            self._run_up_to_the_loss(keras.tree.map_structure(_building.as_tensor, batch))
        self._has_tried_to_build = True

    def _run_up_to_the_loss(self, batch: Batch) -> None:
        """New variables get their first values when the scope ends, whatever the step assigns."""

        def stop(*args: object, **kwargs: object) -> None:
            raise _FirstLoss

        rewind = state.bookmark_randomness([])
        with contextlib.ExitStack() as undo:
            undo.callback(rewind)
            undo.enter_context(contextlib.suppress(_FirstLoss))
            undo.enter_context(self._assigning_nothing())
            undo.enter_context(autodiff.same_draws())
            for optimizer in self._optimizers():
                for name in ("scale_loss", "apply", "stateless_apply"):
                    undo.enter_context(_patching.method_replaced(optimizer, name, stop))
            self._run_step(batch)

    def run(self, batch: Batch, training: bool, scale: Scalar) -> Result:
        if not training:
            return GivenLoss(self.model, None).run(batch, training, scale)
        listener = _Listener(self.model, ops.convert_to_tensor(scale, "float32"))
        with contextlib.ExitStack() as undo:
            for optimizer in self._optimizers():
                undo.enter_context(listener.in_place_of(optimizer))
            logs = self._run_step(batch)
        return Result(listener.loss(logs), [], listener.pairs)


def _can_be_evaluated(model: keras.Model, batch: Batch) -> bool:
    """Whether Keras's own `test_step` would take the batch."""
    has_targets = isinstance(batch, tuple | list) and len(batch) in (2, 3)
    has_loss = getattr(model, "loss", None) is not None
    return has_targets and has_loss and _layers.overrides(model, "call")


class _Listener:
    """Stands in for the methods of a step's optimizers, during one pass."""

    def __init__(self, model: keras.Model, scale: Tensor) -> None:
        self.pairs: Pairs = []
        self._model = model
        self._scale = scale
        self._losses: list[Tensor] = []
        self._have_scaled: set[int] = set()  # The optimizers whose `scale_loss` was called.

    @contextlib.contextmanager
    def in_place_of(self, optimizer: keras.Optimizer) -> Iterator[None]:
        """A block in which the optimizer reports here, and does nothing else."""
        methods: dict[str, _compat.Method] = {
            "scale_loss": self._scale_loss,
            "apply": self._apply,
            "stateless_apply": self._stateless_apply,
        }
        with contextlib.ExitStack() as undo:
            for name, method in methods.items():
                stand_in = functools.partial(method, optimizer)
                undo.enter_context(_patching.method_replaced(optimizer, name, stand_in))
            yield

    def _scale_loss(
        self, optimizer: keras.Optimizer, loss: Tensor, optimizer_variables: object = None
    ) -> Tensor:
        loss = ops.cast(loss, "float32")
        self._have_scaled.add(id(optimizer))
        self._losses.append(autodiff.detached(ops.sum(loss)))
        return loss * self._scale

    def _apply(
        self,
        optimizer: keras.Optimizer,
        grads: Sequence[Tensor],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        if trainable_variables is None:
            trainable_variables = self._trained_by(optimizer)
        # The product is also a copy, which a step that goes on to zero its gradients leaves alone.
        factor = 1.0 if id(optimizer) in self._have_scaled else self._scale
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            if gradient is not None:
                wide = ops.cast(gradients.dense(gradient), "float32")
                self.pairs.append((wide * factor, variable))

    def _stateless_apply(
        self,
        optimizer: keras.Optimizer,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        self._apply(optimizer, grads)
        return list(trainable_variables), list(optimizer_variables)

    def _trained_by(self, optimizer: keras.Optimizer) -> list[keras.Variable]:
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        return _compat.trained_variables(inner) if inner.built else self._model.trainable_variables

    def loss(self, logs: object) -> Tensor | None:
        """The sum of those that were scaled or, if they are out of reach, of those in the logs."""
        losses = [loss for loss in self._losses if control.reaches(loss, self._scale)]
        if not losses and isinstance(logs, dict):
            logged = floats_in([value for name, value in logs.items() if "loss" in name.lower()])
            losses = [ops.sum(ops.cast(loss, "float32")) for loss in logged]
        return ops.sum(ops.stack(losses)) if losses else None
