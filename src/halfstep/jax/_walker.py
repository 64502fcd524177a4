"""Evaluates a jaxpr one operation at a time, through its control flow and custom derivatives.

What becomes of each operation is up to a subclass, and so is the dtype in which values cross
a loop or a branch. Autocast, the diagnosis and the gating of updates all run on this.
"""

import dataclasses
import functools
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from halfstep._arrays.jax import PyTree
from halfstep.jax import _compat, _custom, _operations, _stretches
from halfstep.jax._operations import Atom, Closed, Equation
from halfstep.jax._stretches import Stretch

# A parameter with one of these names belongs to the layer that the rest of its path names.
_NAMES_WITHIN_A_LAYER = ("kernel", "bias", "weight", "w", "b", "scale", "embedding")

_EQUINOX_SCOPE_PREFIX = "eqx."  # Equinox names its scopes for classes, and not for layers.

# `jnp.einsum` opens a scope that is named for its subscripts, which many layers share.
SUBSCRIPTS = re.compile(r"[A-Za-z. ]*,[A-Za-z., ]*(->[A-Za-z. ]*)?")


@dataclasses.dataclass(eq=False)
class Value:
    """An array, whose dtype may not be the one that the jaxpr has for it.

    Attributes:
        array: The array.
        weight: The path of the parameter that it is, even if reshaped or cast.
        narrow: The result of a product in half precision, if `array` was widened from that.
        unrounded: The same in float32, if `array` is half precision and comes only from float32
            vectors, such as a norm's statistics.
    """

    array: Any
    weight: str | None = None
    narrow: Any = None
    unrounded: jax.Array | None = None

    @property
    def is_constant(self) -> bool:
        """Whether it is a number that was written in the code."""
        return not isinstance(self.array, jax.Array) and np.ndim(self.array) == 0

    @property
    def narrowest(self) -> Any:
        """The values, in the least memory."""
        return self.array if self.narrow is None else self.narrow

    def cast(self, dtype: Any) -> Any:
        """The array in that dtype."""
        if jnp.result_type(self.array) == dtype:
            return self.array
        if dtype == jnp.float32:
            return self._widened if self.unrounded is None else self.unrounded
        return jax.lax.convert_element_type(self.array, dtype)

    @functools.cached_property
    def _widened(self) -> Any:
        """Made once, so that the gradients of all its uses are added up in float32."""
        return jax.lax.convert_element_type(self.array, jnp.float32)

    def like(self, array: Any) -> "Value":
        """The value for `array`, which is this one inside another trace, or one row of it."""
        return Value(array, self.weight)


def arrays_of(values: Iterable[Value]) -> list[jax.Array]:
    """The arrays, in the dtypes that they have now."""
    return [value.array for value in values]


def values_of(arrays: Iterable[jax.Array]) -> list[Value]:
    """Values for arrays whose origin is not known."""
    return [Value(array) for array in arrays]


def _values_like(originals: Sequence[Value], arrays: Sequence[jax.Array]) -> list[Value]:
    return [value.like(array) for value, array in zip(originals, arrays, strict=True)]


def _fresh(values: Sequence[Value]) -> list[Value]:
    """Copies for use inside a loop. A cast that is cached there must not outlive its trace."""
    return [value.like(value.array) for value in values]


class Place(NamedTuple):
    """Where a jaxpr or an equation is."""

    scopes: tuple[str, ...] = ()
    caller: Equation = None  # The user's call, inside a function of JAX's own.
    steps: tuple[int, ...] = ()  # Of the loops around it, where those are run step by step.
    closed_over: Mapping[int, str] = types.MappingProxyType({})  # Weights' paths, by their `id`.

    def name(self, eqn: Equation, args: Sequence[Value]) -> str:
        """The operation's name scope or else the path of its parameters, and then its own name."""
        has_own_scope = not all(map(SUBSCRIPTS.fullmatch, self.scopes))
        layer = "" if has_own_scope else _layer_of_weights(args)
        return f"{layer}/{_operations.name_of(eqn)}" if layer else self.scoped_name(eqn)

    def scoped_name(self, eqn: Equation) -> str:
        """The operation's name scope, and then its own name."""
        parts = (*self.scopes, _operations.name_of(eqn))
        return "/".join(part for part in parts if part)

    def within(self, eqn: Equation, args: Sequence[Value]) -> "Place":
        """The place for a body that the diagnosis and a plan treat as one operation."""
        return self._replace(scopes=(self.name(eqn, args),))


def _layer_of_weights(args: Sequence[Value]) -> str:
    """The layer that owns the first weight among `args`, or "" if there is none."""
    return layer_of(next((value.weight for value in args if value.weight), ""))


def layer_of(path: str) -> str:
    """The layer that owns the weight with that path."""
    owner, _, last = path.rpartition("/")
    return owner if owner and last in _NAMES_WITHIN_A_LAYER else path


class Walker:
    """Evaluates a jaxpr as it is written, unless a subclass says otherwise."""

    # The diagnosis replaces these three with Python's own control flow.
    switch: Callable[..., PyTree] = staticmethod(jax.lax.switch)
    repeat: Callable[..., PyTree] = staticmethod(jax.lax.while_loop)
    sweep: Callable[..., PyTree] = staticmethod(jax.lax.scan)

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Evaluate an equation that has no body, or whose body is not walked."""
        return values_of(_compat.bind(eqn, arrays_of(args)))

    def carried_dtype(self, dtype: Any) -> Any:
        """The dtype in which a value of that one crosses a loop, a branch or a custom rule."""
        return dtype

    def carried(self, values: Sequence[Value], variables: Sequence[Atom]) -> list[Any]:
        """The arrays of `values`, in the dtypes in which `variables` are carried."""
        arrays = []
        for value, variable in zip(values, variables, strict=True):
            if _operations.is_float(variable):
                arrays.append(value.cast(self.carried_dtype(variable.aval.dtype)))
            else:
                arrays.append(value.array)
        return arrays

    def call(self, closed: Closed, args: Sequence[Value], place: Place) -> list[Value]:
        """Evaluate a jaxpr, with its own constants."""
        constants = []
        for array in getattr(closed, "consts", ()):
            constants.append(Value(array, weight=place.closed_over.get(id(array))))
        return self.walk(_operations.opened(closed), [*constants, *args], place)

    def walk(self, jaxpr: Any, inputs: Sequence[Value], place: Place) -> list[Value]:
        """Evaluate a jaxpr, given its constants and then its arguments."""
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))
        last_use = _last_uses(jaxpr)
        for stretch in self.stretches(jaxpr):
            if any(_compat.may_be_checkpointed(values[atom].narrow) for atom in stretch.products):
                self._evaluate_twice(stretch, values, place)
            else:
                for eqn in stretch.eqns:
                    self._evaluate(eqn, values, place)
            for eqn in stretch.eqns:
                for atom in eqn.invars:  # Outside `jit`, these hold memory.
                    if isinstance(atom, core.Var) and last_use[atom] is eqn:
                        values.pop(atom, None)
        return [_read(atom, values) for atom in jaxpr.outvars]

    def stretches(self, jaxpr: core.Jaxpr) -> Iterable[Stretch]:
        """The jaxpr's equations, in the groups in which they are evaluated."""
        return _stretches.one_by_one(jaxpr.eqns)

    def _evaluate(self, eqn: Equation, values: dict[Atom, Value], place: Place) -> None:
        """Add the equation's results to `values`."""
        here = place._replace(scopes=(*place.scopes, *layer_scopes(eqn)))
        name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        traceback = (place.caller or eqn).source_info.traceback
        with source_info_util.user_context(traceback, name_stack=name_stack):
            results = self.equation(eqn, [_read(atom, values) for atom in eqn.invars], here)
        values.update(zip(eqn.outvars, results, strict=True))

    def _evaluate_twice(self, stretch: Stretch, values: dict[Atom, Value], place: Place) -> None:
        """Evaluate the stretch in a checkpoint, to which its products' results are given narrow."""
        weights: dict[Atom, str | None] = {}

        def run(products: list[jax.Array], operands: list[jax.Array]) -> list[jax.Array]:
            inner: dict[Atom, Value] = {}
            for atom, array in zip(stretch.products, products, strict=True):
                inner[atom] = Value(array.astype(values[atom].array.dtype))
            for atom, array in zip(stretch.operands, operands, strict=True):
                inner[atom] = values[atom].like(array)
            for eqn in stretch.eqns:
                self._evaluate(eqn, inner, place)
            weights.update({atom: inner[atom].weight for atom in stretch.results})
            return [inner[atom].array for atom in stretch.results]

        products = [values[atom].narrowest for atom in stretch.products]
        operands = [values[atom].array for atom in stretch.operands]
        results = jax.checkpoint(run)(products, operands)
        for atom, array in zip(stretch.results, results, strict=True):
            values[atom] = Value(array, weights[atom])

    def equation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Hand the equation to the method for its kind."""
        name = eqn.primitive.name
        if not (_compat.jaxprs_in(eqn) and can_enter(eqn)):
            return self.operation(eqn, args, place)
        if name in _operations.CALLS:
            return self._inline(eqn, args, place)
        if name in _operations.CHECKPOINTS:
            return self.checkpoint(eqn, args, place)
        if name in _operations.CUSTOM:
            return self.custom(eqn, args, place)
        if name == "scan":
            return self.scan(eqn, args, place)
        if name == "while":
            return self.while_loop(eqn, args, place)
        if name == "cond":
            return self.cond(eqn, args, place)
        return self.shard_map(eqn, args, place)

    def _inline(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Walk the body of a call in its place, and keep the shardings that it gives."""
        body = _operations.body_of(eqn)
        if place.caller is None and _compat.is_written_by_jax(_operations.opened(body)):
            place = place._replace(caller=eqn)
        results = self.call(body, args, place)
        for index, sharding in enumerate(eqn.params.get("out_shardings", ())):
            if isinstance(sharding, jax.NamedSharding):
                placed = jax.lax.with_sharding_constraint(results[index].array, sharding)
                results[index] = Value(placed)
        return results

    def _as_function(
        self, body: Closed, args: Sequence[Value], place: Place
    ) -> Callable[..., list[jax.Array]]:
        """The body as a function of arrays that stand for `args`."""

        def function(*arrays: jax.Array) -> list[jax.Array]:
            return arrays_of(self.call(body, _values_like(args, arrays), place))

        return function

    def checkpoint(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Walk the body of a `jax.checkpoint`, inside a new one."""
        checkpointed = jax.checkpoint(
            self._as_function(eqn.params["jaxpr"], args, place),
            prevent_cse=eqn.params["prevent_cse"] is not False,
            policy=self.checkpoint_policy(eqn.params["policy"]),
        )
        return values_of(checkpointed(*arrays_of(args)))

    def checkpoint_policy(self, policy: Callable[..., Any] | None) -> Callable[..., Any] | None:
        """The policy for a checkpoint that was written with that one."""
        return policy

    def shard_map(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Walk the body of a `jax.shard_map` or a `jax.pmap`, inside a new one."""
        body = self._as_function(_operations.body_of(eqn), args, place.within(eqn, args))
        is_pmap = eqn.primitive.name == "xla_pmap"
        mapped = _compat.pmap_like(eqn, body) if is_pmap else _compat.shard_map_like(eqn, body)
        return values_of(mapped(*arrays_of(args)))

    def cond(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Walk the branches of a `cond` or a `switch`."""
        index, *operands = args

        def branch(body: Closed, *arrays: jax.Array) -> list[jax.Array]:
            results = self.call(body, _values_like(operands, arrays), place)
            return self.carried(results, eqn.outvars)

        branches = [functools.partial(branch, body) for body in eqn.params["branches"]]
        return values_of(self.switch(index.array, branches, *arrays_of(operands)))

    def while_loop(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Walk a `while_loop`. Its operands are the test's constants, the body's, and the carry."""
        body_start = eqn.params["cond_nconsts"]
        carry_start = body_start + eqn.params["body_nconsts"]

        def test(carry: list[jax.Array]) -> jax.Array:
            given = [*_fresh(args[:body_start]), *values_of(carry)]
            [goes_on] = self.call(eqn.params["cond_jaxpr"], given, place)
            return goes_on.array

        def body(carry: list[jax.Array]) -> list[jax.Array]:
            given = [*_fresh(args[body_start:carry_start]), *values_of(carry)]
            results = self.call(eqn.params["body_jaxpr"], given, place)
            return self.carried(results, eqn.outvars)

        first_carry = self.carried(args[carry_start:], eqn.outvars)
        return values_of(self.repeat(test, body, first_carry))

    def scan(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Walk a `scan`."""
        if self.sweep is not jax.lax.scan or not _compat.marks_linear_operands(eqn):
            return self._new_scan(eqn, args, place)

        def new_scan(*arrays: jax.Array) -> list[jax.Array]:
            return arrays_of(self._new_scan(eqn, _values_like(args, arrays), place))

        return values_of(_compat.with_linear_operands_of(eqn, new_scan, arrays_of(args)))

    def _new_scan(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """The operands are constants, the carry, and stacks of rows."""
        start, stop = _compat.scan_parts(eqn)
        constants = args[:start]
        stacks = args[stop:]
        carry_variables = eqn.invars[start:stop]

        def body(carry: list[jax.Array], rows: list[jax.Array], *step: int) -> PyTree:
            given = [*_fresh(constants), *values_of(carry), *_values_like(stacks, rows)]
            inside = place._replace(steps=place.steps + step)
            results = self.call(eqn.params["jaxpr"], given, inside)
            new_carry = self.carried(results[: len(carry)], carry_variables)
            return new_carry, arrays_of(results[len(carry) :])

        first_carry = self.carried(args[start:stop], carry_variables)
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        last_carry, new_stacks = self.sweep(body, first_carry, arrays_of(stacks), **options)
        return values_of([*last_carry, *new_stacks])

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Walk a function with its own derivative. That is walked too, once it is needed."""
        inside = place.within(eqn, args)

        def walk(closed: Closed, arrays: Sequence[jax.Array]) -> list[jax.Array]:
            primals = _values_like(args, arrays[: len(args)])
            derivatives = values_of(arrays[len(args) :])
            results = self.call(closed, [*primals, *derivatives], inside)
            return self.carried(results, _operations.opened(closed).outvars)

        function = _custom.rebuilt(eqn, walk)
        return values_of(function(*self.carried(args, eqn.invars)))


def can_enter(eqn: Equation) -> bool:
    """Whether a walker goes into the equation's bodies."""
    name = eqn.primitive.name
    if name == "cond":
        return not eqn.params.get("branches_platforms")  # Only the lowering can choose among these.
    calls = (*_operations.CALLS, *_operations.CHECKPOINTS, *_operations.CUSTOM)
    return name in (*calls, *_operations.OVER_DEVICES, "scan", "while")


def _read(atom: Atom, values: dict[Atom, Value]) -> Value:
    return Value(atom.val) if isinstance(atom, core.Literal) else values[atom]


def _last_uses(jaxpr: core.Jaxpr) -> dict[Atom, Equation]:
    """The last equation that reads each variable. For the jaxpr's results it is `None`."""
    last_use: dict[Atom, Equation] = {}
    for eqn in jaxpr.eqns:
        for atom in eqn.invars:
            if isinstance(atom, core.Var):
                last_use[atom] = eqn
    for atom in jaxpr.outvars:
        if isinstance(atom, core.Var):
            last_use[atom] = None
    return last_use


def layer_scopes(eqn: Equation) -> list[str]:
    """The scopes around the equation that name layers."""
    return [name for name in _compat.scopes(eqn) if not name.startswith(_EQUINOX_SCOPE_PREFIX)]
