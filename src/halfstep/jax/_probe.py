"""Runs a JAX loss function for the diagnosis: step by step to watch it, then under `jit`."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep._arrays.jax_meter import METER
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.ranges import Range
from halfstep.diagnosis.trace import ROOT, Batch, Probe, Trace, Weight
from halfstep.jax import _compat, _operations, _precision
from halfstep.jax._casting import is_full_range
from halfstep.jax._gauges import Float16Peak
from halfstep.jax._precision import TO_TRY, Mixing
from halfstep.jax._programs import Program, Programs
from halfstep.jax._tracing import Split, Traced, path_name
from halfstep.jax._watcher import LayerTree, Watcher, is_float_array


class _Pass(NamedTuple):
    """What a forward and a backward pass give."""

    loss: jax.Array
    scaled_gradients: list[jax.Array]  # One for each floating-point parameter.
    float16_peak: jax.Array | None


class _Arguments(NamedTuple):
    """All that a pass takes."""

    param_arrays: list[jax.Array]
    batch: Batch
    extras: dict[str, PyTree]
    scale: np.float32


class FunctionProbe(Probe):
    """What the probes of JAX functions share. Their layers become known as they run.

    Args:
        mixing: How the function is rewritten for float16, with any repairs that it has already.

    Attributes:
        programs: The compiled passes. A caller may hand those of one probe on to the next.
    """

    pins_inherit = True
    has_modes = False
    has_structure = False
    meter = METER

    def __init__(self, mixing: Mixing) -> None:
        self._mixing = mixing
        self._tree = LayerTree()
        self.layers = self._tree.layers
        self.has_full_range = is_full_range(mixing.plan.treatments)
        self.float32_is_slow = jax.default_backend() != "cpu"
        self.programs = Programs()

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        mixing = self._mixing.in_float32() if plan is None else self._mixing.keeping(plan)
        # A pass that fails has to run to its end, to show where it does.
        with jax.debug_nans(False), jax.debug_infs(False), _compat.forgetting_failed_effects():
            if not trace.watching:
                self._run_compiled(batch, trace, mixing)
                return
            self._run_watched(batch, trace, mixing)
            is_finite = not (trace.result_broken or trace.gradients_broken)
            if plan is not None and is_finite:
                # XLA fuses and reorders operations, and so can overflow where they would not.
                self._run_compiled(batch, trace, mixing)

    def on_zeros(self, path: str, half: bool) -> Range | None:
        return None

    @abc.abstractmethod
    def _run_watched(self, batch: Batch, trace: Trace, mixing: Mixing) -> None:
        """Run one operation at a time, and record each in the trace."""

    @abc.abstractmethod
    def _run_compiled(self, batch: Batch, trace: Trace, mixing: Mixing) -> None:
        """Run it as its user would, under `jit`, and record the result."""


class ModelProbe(FunctionProbe):
    """The probe of a JAX loss function.

    Args:
        params: The loss function's first argument.
        loss_fn: `loss_fn(params, batch)`, which may also take `state` and `key`.
        mixing: How the function is rewritten for float16, with any repairs that it has already.
        extras: The `state` and the `key`.

    Attributes:
        mesh: The mesh to run under. A caller may set it.
    """

    def __init__(
        self,
        params: PyTree,
        loss_fn: Callable[..., PyTree],
        mixing: Mixing = TO_TRY,
        **extras: PyTree,
    ) -> None:
        super().__init__(mixing)
        self._params = Split(params)
        self._loss_fn = loss_fn
        self._extras = _completed(loss_fn, extras)
        # Those of the floating-point parameters, by their index among all the arrays.
        self._weight_names = {
            index: path_name(self._params.paths[index])
            for index, array in enumerate(self._params.arrays)
            if is_float_array(array)
        }
        self.loss_code = loss_fn
        self.mesh: jax.sharding.Mesh | None = None

    def weights(self) -> Iterator[Weight]:
        for index, name in self._weight_names.items():
            values = METER.ends(self._params.arrays[index])
            yield Weight(path=name, name=name, trainable=True, is_statistic=False, values=values)

    def inputs(self, batch: Batch) -> list[jax.Array]:
        return [x for x in jax.tree.leaves(batch) if is_float_array(x)]

    def computes_in_float16(self, batch: Batch) -> bool:
        with self._on_mesh():
            return self._program(Split(self._arguments(batch, 1.0)), self._mixing).has_float16

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        with self._on_mesh():
            super().run(batch, trace, plan)

    def _on_mesh(self) -> contextlib.AbstractContextManager[object]:
        return jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext()

    def _arguments(self, batch: Batch, scale: float) -> _Arguments:
        return _Arguments(self._params.arrays, batch, self._extras, np.float32(scale))

    def _run_watched(self, batch: Batch, trace: Trace, mixing: Mixing) -> None:
        def watched_loss_fn(args: PyTree, kwargs: PyTree) -> tuple[PyTree, None]:
            traced = Traced(self._loss_fn, args, kwargs)
            self.has_full_range |= _operations.are_all_rescaled(traced.closed.jaxpr)
            watcher = Watcher(self._tree, trace, mixing.dtype(traced), mixing.plan.treatments)
            return traced.finish(_precision.evaluate(traced, watcher)), None

        given = Split(self._arguments(batch, trace.scale))
        copies = given.join(given.arrays)  # The function may assign to NNX variables.
        self._record(trace, self._differentiate(watched_loss_fn, copies))

    def _run_compiled(self, batch: Batch, trace: Trace, mixing: Mixing) -> None:
        given = Split(self._arguments(batch, trace.scale))
        self._record(trace, self._program(given, mixing).run(given))

    def _program(self, given: Split, mixing: Mixing) -> Program:
        def gauged_loss_fn(args: PyTree, kwargs: PyTree) -> tuple[PyTree, jax.Array]:
            return Float16Peak().run(mixing.of(self._loss_fn), args, kwargs)

        both_passes = functools.partial(self._differentiate, gauged_loss_fn)
        return self.programs.get(mixing.name, both_passes, given)

    def _differentiate(
        self, run: Callable[[PyTree, PyTree], tuple[PyTree, jax.Array | None]], given: _Arguments
    ) -> _Pass:
        """Differentiate the scaled loss by the floating-point arrays among the parameters.

        Args:
            run: Takes the loss function's `args` and `kwargs`. Returns its result and its peak.
            given: What the pass takes.
        """

        def scaled_loss(weights: list[jax.Array]) -> tuple[jax.Array, PyTree]:
            all_arrays = list(given.param_arrays)
            for index, weight in zip(self._weight_names, weights, strict=True):
                all_arrays[index] = weight
            result, peak = run((self._params.join(all_arrays), given.batch), given.extras)
            loss = result[0] if isinstance(result, tuple) else result
            if jnp.shape(loss) != ():
                raise ValueError(f"The loss must be a scalar. Received: shape {jnp.shape(loss)}")
            return arrays.widen(loss) * given.scale, (loss, peak)

        weights = [jnp.asarray(given.param_arrays[index]) for index in self._weight_names]
        gradients, (loss, peak) = jax.grad(scaled_loss, has_aux=True)(weights)
        return _Pass(loss, gradients, peak)

    def _record(self, trace: Trace, result: _Pass) -> None:
        trace.loss = float(result.loss)
        if result.float16_peak is not None:
            trace.float16_peak = float(result.float16_peak)
        names = self._weight_names.values()
        for name, gradient in zip(names, result.scaled_gradients, strict=True):
            path = self._tree.user_of_weight.get(name, ROOT)
            trace.weight_gradients[path, name] = METER.measure(gradient, masks=False)


def _completed(loss_fn: Callable[..., PyTree], extras: dict[str, PyTree]) -> dict[str, PyTree]:
    """What the trainer would pass besides the parameters and the batch. Any key will do."""
    given = {name: value for name, value in extras.items() if value is not None}
    after_the_batch = list(inspect.signature(loss_fn).parameters.values())[2:]
    required = {each.name for each in after_the_batch if each.default is each.empty}
    missing = required - given.keys()
    if "state" in missing:
        raise TypeError(
            "`loss_fn` takes `state`. Pass it, as in halfstep.diagnose(params, batch, loss_fn, "
            "state=state), or call halfstep.diagnose(trainer, batch)."
        )
    if "key" in missing:
        given["key"] = jax.random.key(0)
    return given
