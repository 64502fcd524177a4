"""Evaluates a jaxpr eagerly for the diagnosis, which sees each operation as a layer."""

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep._arrays.jax_meter import METER
from halfstep.diagnosis import blame, lines
from halfstep.diagnosis.plan import Treatment
from halfstep.diagnosis.ranges import Range
from halfstep.diagnosis.trace import ROOT, Event, Layer, Site, Trace
from halfstep.jax import _compat, _limits, _operations, _stretches
from halfstep.jax._casting import Caster, written_dtype
from halfstep.jax._operations import Atom
from halfstep.jax._stretches import Stretch
from halfstep.jax._walker import Equation, Place, Value, arrays_of, can_enter

_Arrays = list[jax.Array]


def is_float_array(x: object) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


class LayerTree:
    """The operations that have run so far, as leaves, and the name scopes around them.

    Attributes:
        layers: By path, each parent before its children.
        user_of_weight: For each weight's name, the path of the last operation that used it.
    """

    def __init__(self) -> None:
        self.layers = {ROOT: _scope_layer(ROOT, kind=ROOT, parent=None)}
        self.user_of_weight: dict[str, str] = {}

    def add(self, path: str, eqn: Equation, products: list[Equation], args: list[Value]) -> None:
        """Add an operation, which is or holds those products."""
        for value in args:
            if value.weight:
                self.user_of_weight[value.weight] = path

        parts = path.split("/")
        parent = ROOT
        for end in range(1, len(parts)):
            scope = "/".join(parts[:end])
            self.layers.setdefault(scope, _scope_layer(scope, _kind(parts[:end]), parent))
            parent = scope

        casts_down = eqn.params.get("new_dtype") == jnp.float16
        narrows = casts_down or not all(map(_keeps_range, products))
        known = self.layers.get(path)
        # Several operations can share a path. It casts its inputs down if any of them does.
        if known is None or (narrows and known.is_leaf):
            self.layers[path] = dataclasses.replace(
                _scope_layer(path, _kind(parts), parent),
                is_leaf=True,
                shapes=tuple(product.invars[1].aval.shape for product in products),
                casts_inputs=narrows,
            )


def _keeps_range(product: Equation) -> bool:
    """Whether its operands may have all of float32's range, whatever the plan."""
    return _operations.is_rescaled(product) or _operations.asks_for_float32(product)


def _scope_layer(path: str, kind: str, parent: str | None) -> Layer:
    """A name scope, which holds other layers and computes nothing itself."""
    return Layer(
        path=path,
        name="",
        kind=kind,
        parent=parent,
        is_leaf=False,
        is_list=False,
        shapes=(),
        casts_inputs=False,
        epsilon=None,
        code=None,
    )


def _kind(parts: list[str]) -> str:
    """Layers are of one kind if they differ only in the numbers of the blocks around them."""
    *blocks, name = parts
    unnumbered = [re.sub(r"\d+", "#", block) for block in blocks]
    return "/".join([*unnumbered, name])


def _scan_in_python(
    body: Callable[..., PyTree],
    carry: _Arrays,
    stacks: _Arrays,
    length: int,
    reverse: bool,
    unroll: object,
) -> tuple[_Arrays, _Arrays]:
    """`jax.lax.scan`, but `body` sees real values, and is also given the step."""
    results_by_step = {}
    steps = reversed(range(length)) if reverse else range(length)
    for step in steps:
        rows = [jax.lax.dynamic_index_in_dim(stack, step, keepdims=False) for stack in stacks]
        carry, results_by_step[step] = body(carry, rows, step)
    results = [results_by_step[step] for step in range(length)]
    return carry, [jnp.stack(column) for column in zip(*results, strict=True)]


def _while_in_python(
    test: Callable[[_Arrays], jax.Array], body: Callable[[_Arrays], _Arrays], carry: _Arrays
) -> _Arrays:
    while test(carry):
        carry = body(carry)
    return carry


def _switch_in_python(
    index: jax.Array, branches: list[Callable[..., _Arrays]], *operands: jax.Array
) -> _Arrays:
    return branches[int(index)](*operands)


class Watcher(Caster):
    """Casts as autocast does, and records each operation in the trace and in the tree.

    Values are hidden inside `shard_map` and inside a function with its own derivative, so each of
    those counts as one operation.
    """

    sweep = staticmethod(_scan_in_python)
    repeat = staticmethod(_while_in_python)
    switch = staticmethod(_switch_in_python)

    def __init__(
        self,
        tree: LayerTree,
        trace: Trace,
        dtype: DTypeLike | None,
        treatments: Mapping[str, Treatment],
    ) -> None:
        super().__init__(dtype, treatments)
        self._tree = tree
        self._trace = trace
        self._unwatched = Caster(dtype, treatments)
        self._measurements = _Measurements()
        self._floored: dict[
            Atom, str
        ] = {}  # The results of maxima with lost floors, and their paths.

    def stretches(self, jaxpr: core.Jaxpr) -> Iterable[Stretch]:
        """A checkpoint would hide the values."""
        return _stretches.one_by_one(jaxpr.eqns)

    def equation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """A callback's error has none of the user's frames, and would come later if not awaited."""
        if not _operations.calls_back(eqn):
            return super().equation(eqn, args, place)
        with blame.on_the_model(*_compat.ERRORS_OF_CALLBACKS):
            results = super().equation(eqn, args, place)
            jax.block_until_ready(arrays_of(results))
        return results

    def checkpoint(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self.call(eqn.params["jaxpr"], args, place)

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        only_moves = eqn.primitive.name in _operations.MOVES
        gives_floats = any(map(_operations.is_float, eqn.outvars))
        if only_moves or not gives_floats:
            return self._unwatched.operation(eqn, args, place)
        return self._watched(self._unwatched.operation, eqn, args, place)

    def while_loop(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        [goes_on] = eqn.params["cond_jaxpr"].out_avals
        if goes_on.shape:  # Under `vmap`, members stop one by one.
            return self._unwatched.while_loop(eqn, args, place)
        return super().while_loop(eqn, args, place)

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self._watched(self._unwatched.custom, eqn, args, place)

    def shard_map(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self._watched(self._unwatched.shard_map, eqn, args, place)

    def _watched(
        self, run: Callable[..., list[Value]], eqn: Equation, args: list[Value], place: Place
    ) -> list[Value]:
        """Call `run`, and record what goes into the equation and what comes out."""
        path = place.name(eqn, args)
        products = list(_operations.products_inside(eqn))
        if _operations.is_product(eqn):
            products.append(eqn)
        self._tree.add(path, eqn, products, args)

        line = lines.first_of_users(_compat.frames(place.caller or eqn))
        site = Site(_operations.name_of(eqn), line.place, line.code, place.steps)
        entry = self._trace.enter(path, site)
        tapped_args = [self._tapped(entry, value, bool(products)) for value in args]
        results = run(eqn, tapped_args, place)

        self._count_products(eqn, self.treatment(eqn, args, place))
        leaving = self._trace.leave(path)
        tapped_results = [self._tapped(leaving, value, bool(products)) for value in results]
        self._look_for_lost_floor(eqn, args, leaving)
        return tapped_results

    def _look_for_lost_floor(self, eqn: Equation, args: list[Value], leaving: Event) -> None:
        """A pass that fails for want of a floor which tracing has rounded is no reference."""
        if self.treatments.get(ROOT) != Treatment.FLOAT32:
            return
        if _limits.has_lost_floor(eqn, args):
            self._floored[eqn.outvars[0]] = leaving.path
        elif leaving.broken or leaving.masked_inf:
            for operand in eqn.invars:
                if isinstance(operand, core.Var) and operand in self._floored:
                    self._trace.narrow_at = self._floored[operand]

    def _count_products(
        self, eqn: Equation, treatment: Treatment, reached: bool = True, repeats: int = 1
    ) -> None:
        """Count the equation or the products in it. Those not `reached` run as written."""
        if _operations.is_product(eqn):
            dtype = self.product_dtype(eqn, treatment) if reached else written_dtype(eqn)
            count = repeats * _operations.multiply_adds(eqn)
            self._trace.count_product(count, dtype == jnp.float16)
        if eqn.primitive.name == "scan":
            repeats *= eqn.params["length"]
        for body in _compat.jaxprs_in(eqn):
            for inner in body.eqns:
                self._count_products(inner, treatment, reached and can_enter(eqn), repeats)

    def _tapped(self, event: Event, value: Value, of_product: bool) -> Value:
        """The same value, which now adds its range and that of its gradient to the event."""
        is_float = isinstance(value.array, jax.Array) and is_float_array(value.array)
        if not is_float:
            return value
        on_value = functools.partial(self._record_value, event)
        on_gradient = functools.partial(self._record_gradient, event, len(event.values), of_product)
        return value.like(arrays.tap(value.array, on_value, on_gradient))

    def _record_value(self, event: Event, value: jax.Array) -> None:
        event.values.append(self._measurements.of(value, _measure_value))

    def _record_gradient(
        self, event: Event, index: int, of_product: bool, gradient: jax.Array
    ) -> None:
        measured = self._measurements.of(gradient, _measure_gradient)
        if not of_product:
            # Sums of gradients can cancel to nothing, so only products say what is too small.
            measured = dataclasses.replace(measured, rms=0.0)
        event.gradients[index] = measured


class _Measurements:
    """What leaves one operation enters others, and is measured only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, object], tuple[weakref.ref[jax.Array], Range]] = {}

    def of(self, array: jax.Array, measure: Callable[[jax.Array], Range]) -> Range:
        key = (id(array), measure)
        if key in self._known:
            reference, measured = self._known[key]
            if reference() is array:  # An `id` is used again once its array is gone.
                return measured
        measured = measure(array)
        self._known[key] = (weakref.ref(array), measured)
        return measured


def _measure_gradient(gradient: jax.Array) -> Range:
    return METER.measure(gradient, masks=False)


def _measure_value(value: jax.Array) -> Range:
    measured = METER.measure(value)
    if _is_fill_of_a_mask(value, measured):
        zeros = np.zeros_like(measured.sample)
        measured = dataclasses.replace(measured, peak=0.0, rms=0.0, sample=zeros, whole=False)
    return measured


def _is_fill_of_a_mask(array: jax.Array, measured: Range) -> bool:
    """Whether it is one finite, negative number throughout. The sample rules out most arrays."""
    if measured.broken or measured.peak == 0 or (measured.sample != -measured.peak).any():
        return False
    least, greatest = METER.ends(array)
    return bool(least == greatest)
