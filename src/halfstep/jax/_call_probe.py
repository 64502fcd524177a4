"""Runs a JAX function that has no loss to differentiate, such as one that predicts or samples."""

import functools
from collections.abc import Iterator

import jax

from halfstep._arrays.jax import PyTree
from halfstep._arrays.jax_meter import METER
from halfstep.diagnosis.trace import Batch, Trace, Weight
from halfstep.jax import _weight_names
from halfstep.jax._gauges import Float16Peak
from halfstep.jax._precision import Mixing
from halfstep.jax._probe import FunctionProbe
from halfstep.jax._programs import Program
from halfstep.jax._tracing import Split
from halfstep.jax._watcher import Watcher, is_float_array


class CallProbe(FunctionProbe):
    """The probe of one call. Its batch is a `Split` of `(function, args, kwargs)`.

    Each pass runs on a copy of that tree, so an NNX module in it stays as it is.
    """

    has_loss = False

    def __init__(self, given: Split, mixing: Mixing) -> None:
        super().__init__(mixing)
        self._given = given
        self._function, _, kwargs = given.join(given.arrays)
        self._keywords = list(kwargs)
        self.loss_code = self._function

    @functools.cached_property
    def _weight_names(self) -> dict[int, str]:
        return _weight_names.in_usual_place(self._function, self._keywords, self._given.paths)

    def weights(self) -> Iterator[Weight]:
        for index, name in self._weight_names.items():
            array = self._given.arrays[index]
            if is_float_array(array):
                values = METER.ends(array)
                yield Weight(name, name, trainable=False, is_statistic=False, values=values)

    def inputs(self, batch: Batch) -> list[jax.Array]:
        others = [x for index, x in enumerate(batch.arrays) if index not in self._weight_names]
        return list(filter(is_float_array, others))

    def computes_in_float16(self, batch: Batch) -> bool:
        return self._program(batch, self._mixing).has_float16

    def _run_watched(self, batch: Batch, trace: Trace, mixing: Mixing) -> None:
        function, args, kwargs = batch.join(batch.arrays)
        new_watcher = functools.partial(Watcher, self._tree, trace)
        _record_outputs(trace, mixing.run(function, args, kwargs, new_watcher))

    def _run_compiled(self, batch: Batch, trace: Trace, mixing: Mixing) -> None:
        result, peak = self._program(batch, mixing).run(batch)
        _record_outputs(trace, result)
        trace.float16_peak = float(peak)

    def _program(self, given: Split, mixing: Mixing) -> Program:
        def gauged(call: PyTree) -> tuple[PyTree, jax.Array]:
            return Float16Peak().run(mixing.run, call, {})

        return self.programs.get(("check", mixing.name), gauged, given)


def _record_outputs(trace: Trace, result: PyTree) -> None:
    outputs = filter(is_float_array, jax.tree.leaves(result))
    trace.outputs = [METER.measure(output) for output in outputs]
