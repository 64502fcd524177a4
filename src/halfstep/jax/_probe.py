"""Runs a JAX loss function for the diagnosis: step by step to watch it, then under `jit`."""

import contextlib
import dataclasses
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.diagnosis import lines
from halfstep.diagnosis.ranges import Range, measure
from halfstep.diagnosis.trace import ROOT, Batch, Event, Layer, Probe, Site, Trace, Weight
from halfstep.jax import _compat, _operations, _precision
from halfstep.jax._casting import Caster
from halfstep.jax._precision import TO_TRY, Mixing
from halfstep.jax._tracing import Split, Traced, path_name
from halfstep.jax._walker import Equation, Place, Value


def _is_float(x: object) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def _numpy(x: jax.Array) -> np.ndarray:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:  # All processes see the same.
        x = multihost_utils.process_allgather(x, tiled=True)
    array = np.asarray(x)
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def _sweep(
    body: Callable[..., PyTree],
    carry: PyTree,
    stacks: PyTree,
    length: int,
    reverse: bool,
    **_: object,
) -> PyTree:
    rows = {}
    for step in reversed(range(length)) if reverse else range(length):
        carry, rows[step] = body(
            carry, [jax.lax.dynamic_index_in_dim(x, step, 0, False) for x in stacks], step
        )
    return carry, [
        jnp.stack(column) for column in zip(*map(rows.__getitem__, range(length)), strict=True)
    ]


def _repeat(test: Callable[..., PyTree], body: Callable[..., PyTree], carry: PyTree) -> PyTree:
    while test(carry):
        carry = body(carry)
    return carry


class _Watcher(Caster):
    """Records each operation as a layer. Inside `shard_map` values are hidden, so it is one."""

    def __init__(
        self, probe: "ModelProbe", trace: Trace, dtype: Any, float32: Collection[str]
    ) -> None:
        super().__init__(dtype, float32)
        self._probe, self._trace, self._plain = probe, trace, Caster(dtype, float32)
        self._cubes = weakref.WeakSet[Value]()

    sweep, repeat = staticmethod(_sweep), staticmethod(_repeat)
    switch = staticmethod(lambda index, branches, *arrays: branches[int(index)](*arrays))

    def checkpoint(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self.call(eqn.params["jaxpr"], args, place)

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        if eqn.primitive.name in _operations.MOVES or not any(
            map(_operations.is_float, eqn.outvars)
        ):
            return self._plain.operation(eqn, args, place)
        return self._watched(self._plain.operation, eqn, args, place)

    def while_loop(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        if eqn.params["cond_jaxpr"].out_avals[0].shape:  # Under `vmap`, members stop one by one.
            return self._plain.while_loop(eqn, args, place)
        return super().while_loop(eqn, args, place)

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self._watched(self._plain.custom, eqn, args, place)

    def shard_map(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self._watched(self._plain.shard_map, eqn, args, place)

    def _watched(
        self, run: Callable[..., list[Value]], eqn: Equation, args: list[Value], place: Place
    ) -> list[Value]:
        path, inner = place.name(eqn, args), _compat.jaxprs_in(eqn)
        everything = [eqn, *(e for body in inner for e in _operations.everywhere_in(body))]
        products = [*filter(_operations.is_product, everything)]
        self._probe.add_layer(path, eqn, products, args)
        site = Site(
            eqn.primitive.name,
            *lines.first_of_users(_compat.frames(place.caller or eqn)),
            place.steps,
        )
        results = run(eqn, self._tapped(self._trace.enter(path, site), args, bool(products)), place)
        # GELU's cube may overflow under autocast, and does no harm on its way to the tanh.
        is_cube = eqn.params.get("y") == 3 and self._half is not None
        if is_cube or (
            eqn.primitive.name in ("add", "mul") and any(x in self._cubes for x in args)
        ):
            self._cubes.update(results)
        for product in products:
            is_half = self.product_dtype(product, self.is_pinned(eqn, args, place)) == jnp.float16
            self._trace.count_product(_operations.multiply_adds(product), is_half)
        return self._tapped(self._trace.leave(path), results, bool(products))

    def _tapped(self, event: Event, values: list[Value], is_product: bool) -> list[Value]:
        def saw_value(x: jax.Array) -> None:
            array = _numpy(x)
            is_fill = array.size and array.min() == array.max() < 0 and np.isfinite(array).all()
            event.values.append(measure(array * 0 if is_fill else array))  # A fill is for a mask.

        def saw_gradient(index: int, gradient: jax.Array) -> None:
            # Sums of gradients can cancel to nothing, so only products say what is too small.
            found = measure(_numpy(gradient), masks=False)
            event.gradients[index] = found if is_product else dataclasses.replace(found, rms=0.0)

        def tap(value: Value) -> Value:
            if (
                not (isinstance(value.array, jax.Array) and _is_float(value.array))
                or value in self._cubes
            ):
                return value
            on_gradient = functools.partial(saw_gradient, len(event.values))
            return value.like(arrays.tap(value.array, saw_value, on_gradient))

        return [*map(tap, values)]


class ModelProbe(Probe):
    pins_inherit, has_modes, has_structure = True, False, False

    def __init__(
        self,
        params: PyTree,
        loss_fn: Callable[..., PyTree],
        mixing: Mixing = TO_TRY,
        **extras: PyTree,
    ) -> None:
        self._mixing, self.mesh = mixing, None
        self._params, self.loss_code = Split(params), loss_fn
        self._loss_fn, self._extras = loss_fn, _completed(loss_fn, extras)
        self._places = [i for i, x in enumerate(self._params.arrays) if _is_float(x)]
        self._names = [path_name(self._params.paths[i]) for i in self._places]
        self._users: dict[str, str] = {}  # The operation that uses each weight.
        self.jitted: dict[object, Callable[..., PyTree]] = {}  # A caller may keep it for the next.
        self.layers = {ROOT: Layer(ROOT, "", ROOT, None, False, False, (), False, None, None)}

    def add_layer(
        self, path: str, eqn: Equation, products: list[Equation], args: list[Value]
    ) -> None:
        self._users |= {value.weight: path for value in args if value.weight}
        parts, parent = path.split("/"), ROOT
        narrows = eqn.params.get("new_dtype") == jnp.float16 or not all(
            map(_operations.asks_for_float32, products)
        )
        shapes = tuple(product.invars[1].aval.shape for product in products)
        for end in range(1, len(parts) + 1):
            own, is_leaf = "/".join(parts[:end]), end == len(parts)
            # Layers are of one kind if they differ only in the numbers of the blocks around them.
            kind = "/".join(
                [*(re.sub(r"\d+", "#", part) for part in parts[: end - 1]), parts[end - 1]]
            )
            layer = Layer(
                path=own,
                name="",
                kind=kind,
                parent=parent,
                is_leaf=is_leaf,
                is_list=False,
                shapes=shapes if is_leaf else (),
                casts_inputs=narrows and is_leaf,
                epsilon=None,
                code=None,
            )
            if own not in self.layers or (layer.casts_inputs and self.layers[own].is_leaf):
                self.layers[own] = layer
            parent = own

    def weights(self) -> Iterator[Weight]:
        for name, index in zip(self._names, self._places, strict=True):
            yield Weight(name, name, True, False, _numpy(self._params.arrays[index]))

    def inputs(self, batch: Batch) -> list[np.ndarray]:
        return [_numpy(x) for x in jax.tree.leaves(batch) if _is_float(x)]

    def _value_and_grad(
        self, call: Callable[..., PyTree], others: PyTree, scale: float, fixed: PyTree
    ) -> PyTree:
        def scaled(weights: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            moved = dict(zip(self._places, weights, strict=True))
            params = self._params.join([moved.get(i, x) for i, x in enumerate(fixed)])
            result = call(params, others[0], **others[1])
            loss = result[0] if isinstance(result, tuple) else result
            if jnp.shape(loss) != ():
                raise ValueError(f"The loss must be a scalar. Received: shape {jnp.shape(loss)}")
            return arrays.widen(loss) * scale, loss

        return jax.grad(scaled, has_aux=True)([jnp.asarray(fixed[i]) for i in self._places])

    def run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        with jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            self._run(batch, trace, float32)

    def _run(self, batch: Batch, trace: Trace, float32: Collection[str] | None) -> None:
        def watched(*args: PyTree, **kwargs: PyTree) -> PyTree:
            traced = Traced(self._loss_fn, args, kwargs)
            pins = [ROOT] if float32 is None else [*self._mixing.float32, *float32]
            watcher = _Watcher(self, trace, self._mixing.dtype(traced), pins)
            return traced.finish(_precision.evaluate(traced, watcher))

        others = Split((batch, self._extras))
        if not trace.watching:
            self._note(trace, *self._as_it_will_run(others, trace.scale, [ROOT]))
            return
        self._note(
            trace,
            *self._value_and_grad(
                watched, others.join(others.arrays), trace.scale, self._params.arrays
            ),
        )
        if float32 is not None and not (trace.result_broken or trace.gradients_broken):
            self._note(trace, *self._as_it_will_run(others, trace.scale, float32))

    def _as_it_will_run(self, others: Split, scale: float, float32: Collection[str]) -> PyTree:
        """XLA fuses and reorders operations, and so can overflow where they would not."""
        repaired = self._mixing.keeping(float32).of(self._loss_fn)

        def step(given: PyTree, scale: float, fixed: PyTree) -> PyTree:
            return self._value_and_grad(repaired, others.join(given), scale, fixed)

        jitted = self.jitted.setdefault(
            (frozenset({*float32, *self._mixing.float32}), others.description), jax.jit(step)
        )
        return jitted(others.arrays, scale, self._params.arrays)

    def _note(self, trace: Trace, gradients: list[jax.Array], loss: jax.Array) -> None:
        trace.loss = float(loss)
        for name, gradient in zip(self._names, gradients, strict=True):
            trace.weight_gradients[self._users.get(name, ROOT), name] = measure(
                _numpy(gradient), False
            )

    def on_zeros(self, path: str, half: bool) -> Range | None:
        return None


def _completed(loss_fn: Callable[..., PyTree], extras: dict[str, PyTree]) -> dict[str, PyTree]:
    """What the trainer would pass besides the parameters and the batch. Any key will do."""
    given = {name: value for name, value in extras.items() if value is not None}
    parameters = [*inspect.signature(loss_fn).parameters.values()][2:]
    missing = {p.name for p in parameters if p.default is p.empty} - given.keys()
    if "state" in missing:
        raise TypeError(
            "`loss_fn` takes `state`. Pass it, as in halfstep.diagnose(params, batch, loss_fn, "
            "state=state), or call halfstep.diagnose(trainer, batch)."
        )
    return given | ({"key": jax.random.key(0)} if "key" in missing else {})
