"""Evaluates a jaxpr one operation at a time, through its control flow and custom derivatives.

What becomes of each operation is up to a subclass, and so is the dtype in which values cross
a loop or a branch. Autocast and the diagnosis both run on this.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from halfstep._arrays.jax import PyTree
from halfstep.jax import _compat, _custom, _operations

Equation: TypeAlias = Any
Closed: TypeAlias = Any  # A jaxpr, with or without constants.

_OF_A_LAYER = ("kernel", "bias", "weight", "w", "b", "scale", "embedding")


@dataclasses.dataclass(eq=False)
class Value:
    """An array, whose dtype may not be the one that the jaxpr has for it."""

    array: Any
    weight: str | None = None  # The path of the parameter that it is, reshaped or cast.
    rank: int | None = None  # If it is an argument or a modest constant: before broadcasting.

    def cast(self, dtype: Any) -> Any:
        if jnp.result_type(self.array) == dtype:
            return self.array
        return (
            self._widened
            if dtype == jnp.float32
            else jax.lax.convert_element_type(self.array, dtype)
        )

    @functools.cached_property
    def _widened(self) -> Any:
        """Made once, so that the gradients of all its uses are added up in float32."""
        return jax.lax.convert_element_type(self.array, jnp.float32)

    def like(self, array: Any) -> "Value":
        """The same inside a loop or another trace, or one row of it."""
        return Value(
            array, self.weight, None if self.rank is None else min(self.rank, jnp.ndim(array))
        )


class Place(NamedTuple):
    """Where a jaxpr or an equation is."""

    scopes: tuple[str, ...] = ()
    caller: Equation = None  # The user's call, inside a function of JAX's own.
    feeds: tuple[bool, ...] = ()  # For each result, whether cheap operations lead it to a product.
    steps: tuple[int, ...] = ()  # Of the loops around it, where those are run step by step.

    def name(self, eqn: Equation, args: Sequence[Value]) -> str:
        """Its name scope or, where there is none, the path of its parameters; and then its own."""
        path = next((value.weight for value in args if value.weight), "")
        owner, _, last = path.rpartition("/")
        layer = self.scopes or [owner if owner and last in _OF_A_LAYER else path]
        return "/".join(filter(None, (*layer, eqn.primitive.name)))

    def within(self, eqn: Equation, args: Sequence[Value]) -> "Place":
        """For a body that the diagnosis sees as one operation, and that a plan names so."""
        return self._replace(scopes=(self.name(eqn, args),))


class Walker(abc.ABC):
    def __init__(self) -> None:
        self._feeding = _operations.Feeding()

    @abc.abstractmethod
    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]: ...

    @abc.abstractmethod
    def carried_dtype(self, dtype: Any) -> Any:
        """The dtype in which a value of that one crosses a loop, a branch or a custom rule."""

    def call(self, closed: Closed, args: Sequence[Value], place: Place) -> list[Value]:
        jaxpr, constants = _operations.opened(closed), getattr(closed, "consts", ())
        given = (*(Value(x, rank=jnp.ndim(x)) for x in constants), *args)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))
        feeding = self._feeding.of(jaxpr, place.feeds)
        last_use = {v: eqn for eqn in jaxpr.eqns for v in eqn.invars if isinstance(v, core.Var)}
        last_use |= {v: None for v in jaxpr.outvars if isinstance(v, core.Var)}

        def read(v: Any) -> Value:
            if not isinstance(v, core.Literal):
                return values[v]
            return Value(v.val, rank=0 if _operations.is_modest(v.val) else None)

        for eqn in jaxpr.eqns:
            named = (name for name in _compat.scopes(eqn) if not name.startswith("eqx."))
            feeds = tuple(v in feeding for v in eqn.outvars)
            here = place._replace(scopes=(*place.scopes, *named), feeds=feeds)
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            traceback = (place.caller or eqn).source_info.traceback
            with source_info_util.user_context(traceback, name_stack=names):
                results = self._evaluate(eqn, [*map(read, eqn.invars)], here)
            values.update(zip(eqn.outvars, results, strict=True))
            for v in eqn.invars:  # Outside `jit`, these hold memory.
                if isinstance(v, core.Var) and last_use[v] is eqn:
                    values.pop(v, None)
        return [*map(read, jaxpr.outvars)]

    def _evaluate(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        name, bodies = eqn.primitive.name, _compat.jaxprs_in(eqn)
        if not bodies:
            return self.operation(eqn, args, place)
        is_jaxs_own = name in _operations.CALLS and _compat.is_written_by_jax(bodies[0])
        if is_jaxs_own and place.caller is None:
            place = place._replace(caller=eqn)
        handlers = {
            **dict.fromkeys(_operations.CALLS, self._inline),
            **dict.fromkeys(_operations.CHECKPOINTS, self.checkpoint),
            **dict.fromkeys(_operations.CUSTOM, self.custom),
            "scan": self.scan,
            "while": self.while_loop,
            "cond": self.cond,
            "shard_map": self.shard_map,
        }
        return handlers.get(name, self.operation)(eqn, args, place)

    def _inline(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        results = self.call(_operations.body_of(eqn), args, place)
        for index, sharding in enumerate(eqn.params.get("out_shardings", ())):
            if isinstance(sharding, jax.NamedSharding):
                results[index] = Value(
                    jax.lax.with_sharding_constraint(results[index].array, sharding)
                )
        return results

    def carried(self, values: Sequence[Value], variables: Sequence[Any]) -> list[Any]:
        pairs = zip(values, variables, strict=True)
        return [
            value.cast(self.carried_dtype(v.aval.dtype)) if _operations.is_float(v) else value.array
            for value, v in pairs
        ]

    def _function(
        self, body: Closed, args: Sequence[Value], place: Place
    ) -> Callable[..., list[Value]]:
        """The body as a function of arrays that stand for `args`."""
        return lambda *arrays: self.call(body, [*map(Value.like, args, arrays)], place)

    def checkpoint(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        body, params = self._function(eqn.params["jaxpr"], args, place), eqn.params
        checkpointed = jax.checkpoint(
            lambda *arrays: _arrays(body(*arrays)),
            prevent_cse=params["prevent_cse"] is not False,
            policy=params["policy"],
        )
        return [*map(Value, checkpointed(*_arrays(args)))]

    def shard_map(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        body = self._function(eqn.params["jaxpr"], args, place.within(eqn, args))
        mapped = _compat.shard_map_like(eqn, lambda *arrays: _arrays(body(*arrays)))
        return [*map(Value, mapped(*_arrays(args)))]

    def cond(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        def branch(body: Closed, *arrays: jax.Array) -> list[jax.Array]:
            return self.carried(self._function(body, args[1:], place)(*arrays), eqn.outvars)

        branches = [functools.partial(branch, body) for body in eqn.params["branches"]]
        if eqn.params.get("branches_platforms"):  # Only the lowering can choose among these.
            return self.operation(eqn, args, place)
        return [*map(Value, self.switch(args[0].array, branches, *_arrays(args[1:])))]

    def while_loop(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        params, inside = eqn.params, place._replace(feeds=())
        split = params["cond_nconsts"]
        start = split + params["body_nconsts"]

        def run(name: str, constants: list[Value], carry: list[jax.Array]) -> list[Value]:
            given = [*(value.like(value.array) for value in constants), *map(Value, carry)]
            return self.call(params[name], given, inside)

        carry = self.repeat(
            lambda carry: run("cond_jaxpr", args[:split], carry)[0].array,
            lambda carry: self.carried(run("body_jaxpr", args[split:start], carry), eqn.outvars),
            self.carried(args[start:], eqn.outvars),
        )
        return [*map(Value, carry)]

    def scan(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        (start, stop), params = _compat.scan_parts(eqn), eqn.params
        carries = eqn.invars[start:stop]
        inside = place._replace(feeds=self._feeding.around(eqn, place.feeds))

        def body(carry: list[jax.Array], row: list[jax.Array], *step: int) -> PyTree:
            constants = (value.like(value.array) for value in args[:start])
            given = [*constants, *map(Value, carry), *map(Value.like, args[stop:], row)]
            results = self.call(params["jaxpr"], given, inside._replace(steps=place.steps + step))
            return self.carried(results[: len(carry)], carries), _arrays(results[len(carry) :])

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacks = self.sweep(
            body, self.carried(args[start:stop], carries), _arrays(args[stop:]), **options
        )
        return [*map(Value, (*carry, *stacks))]

    # The diagnosis replaces these three with Python's own control flow.
    switch: Callable[..., PyTree] = staticmethod(jax.lax.switch)
    repeat: Callable[..., PyTree] = staticmethod(jax.lax.while_loop)
    sweep: Callable[..., PyTree] = staticmethod(jax.lax.scan)

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """A function with its own derivative. That is traced when it is needed, and walked too."""
        layer = place.within(eqn, args)._replace(feeds=())

        def walk(closed: Closed, arrays: Sequence[jax.Array]) -> list[jax.Array]:
            values = [*map(Value.like, args, arrays), *map(Value, arrays[len(args) :])]
            return self.carried(
                self.call(closed, values, layer), _operations.opened(closed).outvars
            )

        return [*map(Value, _custom.rebuilt(eqn, walk)(*self.carried(args, eqn.invars)))]


def _arrays(values: Sequence[Value]) -> list[jax.Array]:
    return [value.array for value in values]
