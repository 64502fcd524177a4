"""A `test_function` or a `predict_function` that heals."""

import keras

from halfstep.core.state import Tensor
from halfstep.diagnosis.runs import Runs
from halfstep.keras import _compat, _layers, _measuring, _own_steps, _turns
from halfstep.keras._backends import FitAdapter, replicas, state
from halfstep.keras._backends.base import Function, FunctionCall
from halfstep.keras._computations import floats_in
from halfstep.keras._functions import Functions
from halfstep.keras._masks import are_masks
from halfstep.keras._repeatable import KerasCall
from halfstep.step.calls import Answer, AnsweringCall, CallHealer
from halfstep.step.engine import Logs
from halfstep.step.masks import Masks


class AnsweringFunction:
    """What a loop calls in place of Keras's function.

    Args:
        model: The prepared model.
        step: "test" or "predict".
        make: Keras's own method that makes the function.
        healer: That of this kind of call.
    """

    def __init__(
        self, model: keras.Model, step: str, make: _compat.Method, healer: CallHealer
    ) -> None:
        has_own_step = _layers.overrides(model, f"{step}_step")
        self._fit = FitAdapter(model, state, repeats_passes=has_own_step, step=step)
        self._healer = healer
        self._masks = Masks()
        # JAX would take two functions of one bound method for the same, and share their traces.
        new_step = self._new_step if has_own_step or self._fit.is_stateless else None
        computation = _own_steps.computation_of(model, step)
        self._functions = Functions(computation, step, make, new_step)

    def _new_step(self) -> Function:
        """The model's step, on a copy of the batch."""
        step = getattr(self._fit.model, f"{self._fit.step}_step")

        def on_a_copy(*arguments: object) -> object:
            *state, batch = arguments
            return step(*state, self._fit.copy_of(batch))

        return on_a_copy

    def __call__(self, *arguments: object) -> object:
        call = self._fit.begin_call(*arguments)
        try:
            with _turns.of(self._fit.model):
                result = self._healer.run(self._repeatable(call))
        except BaseException:
            call.abandon()
            raise
        return call.result(result)

    def _repeatable(self, call: FunctionCall) -> AnsweringCall:
        if self._fit.step == "test":
            return _Evaluation(self._functions, call)
        return _Prediction(self._functions, call, self._masks)


class InferenceCall(KerasCall, AnsweringCall):
    """A call that updates nothing. Each rank makes its own, unless Keras has them run together."""

    def __init__(self, functions: Functions, call: FunctionCall) -> None:
        super().__init__(functions, call)
        self._rewind = self._bookmark_all()

    @property
    def is_alone(self) -> bool:
        return replicas.is_alone() or not replicas.run_together(self._model, self._call.fit.step)

    def rewind(self) -> None:
        if self._call.has_its_variables():
            self._rewind()

    def _repeat_in_float32(self) -> Logs:
        """What the attempt that was just made would have given. Only that attempt counts."""
        return_to_present = self._bookmark_all()
        self.rewind()
        try:
            return self._run(float32=True)
        finally:
            return_to_present()


class _Evaluation(InferenceCall):
    """Its logs are running means. It has failed if a loss, or a metric in float16 alone, breaks."""

    def attempt(self, float32: bool = False) -> Answer:
        logs = self._run(float32)
        broken = _names_not_finite(logs)
        if broken:
            broken -= self._spoilt_by_earlier_batches()
        losses = {name for name in logs if "loss" in name.lower()} or set(logs)
        is_finite = broken.isdisjoint(losses)
        if broken and is_finite and not float32 and self.is_alone:
            is_finite = broken <= _names_not_finite(self._repeat_in_float32())
        return Answer(logs, all(self.gather(is_finite)))

    def _spoilt_by_earlier_batches(self) -> set[str]:
        """The names of the metrics that were not finite before this batch."""
        return_to_present = self._bookmark_all()
        self.rewind()
        spoilt = set()
        for metric in self._model.metrics:
            if not _measuring.are_finite(floats_in([each.value for each in metric.variables])):
                spoilt.add(metric.name)
                result = metric.result()
                if isinstance(result, dict):  # As is that of the compiled metrics.
                    spoilt |= _names_not_finite(result)
        return_to_present()
        return spoilt


def _names_not_finite(logs: Logs) -> set[str]:
    return {name for name in logs if not _measuring.are_finite(floats_in(logs[name]))}


class _Prediction(InferenceCall):
    """A -inf among its outputs is an overflow, unless float32 gives such masks too."""

    def __init__(self, functions: Functions, call: FunctionCall, masks: Masks) -> None:
        super().__init__(functions, call)
        self._masks = masks

    def attempt(self, float32: bool = False) -> Answer:
        outputs = self._run(float32)
        tensors = floats_in(outputs)
        if tensors:
            is_finite = _measuring.are_finite(tensors) or self._hold_only_masks(tensors, float32)
        else:
            is_finite = float32 or not self.is_alone or has_finite_scores(self)
        return Answer(outputs, all(self.gather(is_finite)))

    def _hold_only_masks(self, tensors: list[Tensor], float32: bool) -> bool:
        if float32 or not self.is_alone:
            return _measuring.hold_only_masks(tensors)
        return are_masks(tensors, self._masks, lambda: floats_in(self._repeat_in_float32()))


def has_finite_scores(call: AnsweringCall) -> bool:
    """Class ids do not show the NaN that they were picked from, so this takes another pass."""
    try:
        probe = call.probe()
        probe.build(call.batch)
        return not Runs(probe).alone(call.batch, scale=1.0).result_broken
    except Exception:  # The user's code may raise anything outside its step. A check tells of that.
        return True
