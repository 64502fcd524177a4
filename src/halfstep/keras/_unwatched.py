"""The passes of a check. Each is compiled once, and hands the host only a summary."""

import contextlib
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops, tree

from halfstep.core.state import Tensor
from halfstep.diagnosis import ranges
from halfstep.diagnosis.ranges import Outline
from halfstep.keras import _compat, _policies
from halfstep.keras._backends import autodiff, control, gradients, products
from halfstep.keras._backends.base import Function
from halfstep.keras._computations import Computation
from halfstep.keras._measuring import is_float
from halfstep.step.engine import Batch

Setting: TypeAlias = Callable[[Function], contextlib.AbstractContextManager[object]]
"""Gives the layers their precision for a block, and sends their calls through that detour."""


class Summary(NamedTuple):
    """What is kept of a pass."""

    loss: float | None
    outputs: list[Tensor]
    gradients: list[tuple[Outline, keras.Variable]]
    float16_peak: float


class _OnDevice(NamedTuple):
    """The same, as a compiled function returns it."""

    losses: list[Tensor]  # One, or none.
    outputs: list[Tensor]
    outlines: dict[int, Tensor]  # By the place of the variable.
    peak: Tensor


class UnwatchedPasses:
    """Keeps the compiled passes of one computation, for as long as its variables are the same."""

    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._variables: list[keras.Variable] = []
        self._stamp: list[tuple[int, bool]] | None = None
        self._functions: dict[Hashable, Callable[[Batch, Tensor], _OnDevice]] = {}

    def run(
        self, batch: Batch, training: bool, scale: float, key: Hashable, setting: Setting
    ) -> Summary:
        """Make a pass.

        Args:
            batch: In tensors.
            training: Whether it is in training mode.
            scale: The loss scale.
            key: Equal for passes whose layers have the same precision.
            setting: It is entered only while the pass is traced, if it is compiled.
        """
        self._forget_if_variables_changed()
        if (training, key) not in self._functions:
            self._functions[training, key] = self._compile(training, setting)
        found = self._functions[training, key](batch, ops.convert_to_tensor(scale, "float32"))

        on_device = (found.peak, *found.losses, *found.outlines.values())
        fetched = iter(autodiff.meter.to_host(on_device))
        peak = float(next(fetched))
        loss = float(next(fetched)) if found.losses else None
        outlines = [
            (_unpacked(packed), self._variables[place])
            for place, packed in zip(found.outlines, fetched, strict=True)
        ]
        return Summary(loss, found.outputs, outlines, peak)

    def _forget_if_variables_changed(self) -> None:
        variables = self._computation.model.variables
        stamp = [(id(variable), variable.trainable) for variable in variables]
        if stamp != self._stamp:
            self._variables = self._computation.variables()
            self._stamp = stamp
            self._functions = {}

    def _compile(self, training: bool, setting: Setting) -> Callable[[Batch, Tensor], _OnDevice]:
        places = {id(variable): place for place, variable in enumerate(self._variables)}

        def summarize(batch: Batch, scale: Tensor) -> _OnDevice:
            watcher = _PeakWatcher()
            with setting(watcher.call):
                result = self._computation.run(batch, training, scale)
            outlines = {}
            for gradient, variable in result.gradients:
                if gradient is not None and id(variable) in places and 0 not in variable.shape:
                    whole = _with_shape(gradients.dense(gradient), variable)
                    outlines[places[id(variable)]] = _packed_outline(whole)
            # Those from inside a loop or a rematerialized layer have no value out here.
            peaks = [peak for peak in watcher.peaks if control.reaches(peak, scale)]
            peak = ops.max(ops.stack([ops.zeros_like(scale), *peaks]))
            losses = [] if result.loss is None else [result.loss]
            outputs = result.outputs
            if not losses and not outputs:
                outputs = [x for x in watcher.latest_outputs if control.reaches(x, scale)]
            return _OnDevice(losses, outputs, outlines, peak)

        return autodiff.compiled(summarize, self._computation.model, self._variables)


def _packed_outline(gradient: Tensor) -> Tensor:
    """`ranges.outline` in one vector, since the host pays for each array that it fetches."""
    meter = autodiff.meter
    low, high, squares, nonzero, sample = ranges.outline(meter.xp, meter.flat(gradient))
    totals = ops.stack([low, high, squares, ops.cast(nonzero, _compat.dtype_of(sample))])
    return ops.concatenate([totals, sample])


def _unpacked(packed: np.ndarray) -> Outline:
    return Outline.of([*packed[:4], packed[4:]])


def _with_shape(gradient: Tensor, variable: keras.Variable) -> Tensor:
    """A graph may not know the shape of a gradient."""
    return gradient if gradient.shape == variable.shape else ops.reshape(gradient, variable.shape)


class _PeakWatcher:
    """Lists the peak of each value that float16 holds on its way into a layer, or out of one.

    Attributes:
        latest_outputs: The last floats that a layer gave. They stand in for outputs such as ids.
    """

    def __init__(self) -> None:
        self.peaks: list[Tensor] = []
        self.latest_outputs: list[Tensor] = []
        self._latest: list[Tensor] = []  # Most layers are given what the one before has returned.

    def call(
        self, call: Function, layer: keras.Layer, /, *args: object, **kwargs: object
    ) -> object:
        """The detour of a layer's call."""
        self._note((args, kwargs), _policies.narrows_its_inputs(layer))
        outputs = call(layer, *args, **kwargs)
        self._note(outputs, are_narrowed=False)
        floats = [x for x in tree.flatten(outputs) if ops.is_tensor(x) and is_float(x)]
        self.latest_outputs = floats or self.latest_outputs
        return outputs

    def _note(self, values: object, are_narrowed: bool) -> None:
        meter = autodiff.meter
        tensors = [x for x in tree.flatten(values) if ops.is_tensor(x) and is_float(x)]
        halves = [x for x in tensors if are_narrowed or meter.is_float16(x)]
        for tensor in halves:
            is_new = not any(tensor is noted for noted in self._latest)
            if is_new and products.is_dense(tensor) and 0 not in tensor.shape:
                [peak] = ranges.peak(meter.xp, meter.flat(autodiff.detached(tensor)))
                self.peaks.append(ops.cast(autodiff.detached(peak), "float32"))
        self._latest = halves
