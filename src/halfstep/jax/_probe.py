"""Runs a JAX loss function for the diagnosis: step by step to watch it, then under `jit`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep._arrays.jax_meter import METER
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.ranges import Range
from halfstep.diagnosis.trace import ROOT, Batch, Probe, Trace, Weight
from halfstep.jax import _operations, _precision
from halfstep.jax._precision import TO_TRY, Mixing
from halfstep.jax._tracing import Split, Traced, path_name
from halfstep.jax._watcher import LayerTree, Watcher, is_float_array

_ALL_FLOAT32 = Plan((ROOT,))


class _Pass(NamedTuple):
    """What a forward and a backward pass give."""

    loss: jax.Array
    scaled_gradients: list[jax.Array]  # One for each floating-point parameter.


class ModelProbe(Probe):
    """The probe of a JAX loss function. Its layers become known as they run.

    Args:
        params: The loss function's first argument.
        loss_fn: `loss_fn(params, batch)`, which may also take `state` and `key`.
        mixing: How the function is rewritten for float16, with any repairs that it has already.
        extras: The `state` and the `key`.

    Attributes:
        jitted: The compiled passes. A caller may hand those of one probe on to the next.
        mesh: The mesh to run under. A caller may set it.
    """

    pins_inherit = True
    has_modes = False
    has_structure = False
    meter = METER

    def __init__(
        self,
        params: PyTree,
        loss_fn: Callable[..., PyTree],
        mixing: Mixing = TO_TRY,
        **extras: PyTree,
    ) -> None:
        self._params = Split(params)
        self._loss_fn = loss_fn
        self._mixing = mixing
        self._extras = _completed(loss_fn, extras)
        self._tree = LayerTree()
        # Those of the floating-point parameters, by their index among all the arrays.
        self._weight_names = {
            index: path_name(self._params.paths[index])
            for index, array in enumerate(self._params.arrays)
            if is_float_array(array)
        }
        self.layers = self._tree.layers
        self.loss_code = loss_fn
        self.jitted: dict[object, Callable[..., _Pass]] = {}
        self.mesh: jax.sharding.Mesh | None = None

    def weights(self) -> Iterator[Weight]:
        for index, name in self._weight_names.items():
            values = METER.ends(self._params.arrays[index])
            yield Weight(path=name, name=name, trainable=True, is_statistic=False, values=values)

    def inputs(self, batch: Batch) -> list[jax.Array]:
        return [x for x in jax.tree.leaves(batch) if is_float_array(x)]

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        mixing = self._mixing.keeping(_ALL_FLOAT32 if plan is None else plan)
        arguments = Split((batch, self._extras))
        with jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            if not trace.watching:
                in_float32 = self._mixing.keeping(_ALL_FLOAT32)
                self._record(trace, self._run_compiled(arguments, trace.scale, in_float32))
                return
            self._record(trace, self._run_watched(arguments, trace, mixing))
            is_finite = not (trace.result_broken or trace.gradients_broken)
            if plan is not None and is_finite:
                # XLA fuses and reorders operations, and so can overflow where they would not.
                self._record(trace, self._run_compiled(arguments, trace.scale, mixing))

    def on_zeros(self, path: str, half: bool) -> Range | None:
        return None

    def _run_watched(self, arguments: Split, trace: Trace, mixing: Mixing) -> _Pass:
        """Run one operation at a time, and record each in the trace."""

        def watched_loss_fn(*args: PyTree, **kwargs: PyTree) -> PyTree:
            traced = Traced(self._loss_fn, args, kwargs)
            self.has_full_range = _operations.are_all_rescaled(traced.closed.jaxpr)
            watcher = Watcher(self._tree, trace, mixing.dtype(traced), mixing.plan.treatments)
            return traced.finish(_precision.evaluate(traced, watcher))

        batch, extras = arguments.join(arguments.arrays)
        return self._differentiate(watched_loss_fn, self._params.arrays, batch, extras, trace.scale)

    def _run_compiled(self, arguments: Split, scale: float, mixing: Mixing) -> _Pass:
        """Run it as training would: repaired, and under `jit`."""
        repaired = mixing.of(self._loss_fn)

        def run(
            param_arrays: list[jax.Array], argument_arrays: list[jax.Array], scale: float
        ) -> _Pass:
            batch, extras = arguments.join(argument_arrays)
            return self._differentiate(repaired, param_arrays, batch, extras, scale)

        key = (mixing.plan, arguments.description)
        if key not in self.jitted:
            self.jitted[key] = jax.jit(run)
        return self.jitted[key](self._params.arrays, arguments.arrays, scale)

    def _differentiate(
        self,
        loss_fn: Callable[..., PyTree],
        param_arrays: list[jax.Array],
        batch: Batch,
        extras: dict[str, PyTree],
        scale: float,
    ) -> _Pass:
        """Differentiate the scaled loss by the floating-point arrays among the parameters."""

        def scaled_loss(weights: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            all_arrays = list(param_arrays)
            for index, weight in zip(self._weight_names, weights, strict=True):
                all_arrays[index] = weight
            result = loss_fn(self._params.join(all_arrays), batch, **extras)
            loss = result[0] if isinstance(result, tuple) else result
            if jnp.shape(loss) != ():
                raise ValueError(f"The loss must be a scalar. Received: shape {jnp.shape(loss)}")
            return arrays.widen(loss) * scale, loss

        weights = [jnp.asarray(param_arrays[index]) for index in self._weight_names]
        gradients, loss = jax.grad(scaled_loss, has_aux=True)(weights)
        return _Pass(loss, gradients)

    def _record(self, trace: Trace, result: _Pass) -> None:
        trace.loss = float(result.loss)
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
