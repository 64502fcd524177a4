"""Takes one reading of all the values inside a compiled function, with no trip to the host."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp

from halfstep._arrays.jax import PyTree
from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.jax import _compat, _operations
from halfstep.jax._operations import Equation
from halfstep.jax._tracing import Traced
from halfstep.jax._walker import Place, Value, Walker, arrays_of, values_of

_Arrays = list[jax.Array]

# These give nothing larger than they were given, but for a constant such as a mask.
_NOT_GROWING = _operations.MOVES | {
    "clamp",
    "concatenate",
    "dynamic_update_slice",
    "erf",
    "logistic",
    "max",
    "min",
    "neg",
    "pad",
    "reduce_max",
    "reduce_min",
    "select_n",
    "tanh",
}


class Gauge(Walker, abc.ABC):
    """Runs a function as it is written, and carries the highest reading through its control flow.

    As in a diagnosis, `shard_map` and a function with its own derivative count as one operation.
    """

    def __init__(self) -> None:
        self._highest = jnp.float32(0)

    @abc.abstractmethod
    def readings(self, eqn: Equation, args: list[Value], results: list[Value]) -> _Arrays:
        """What one operation gives, each in the shape of the reading. NaN is ignored."""

    def run(
        self, function: Callable[..., PyTree], args: PyTree, kwargs: PyTree
    ) -> tuple[PyTree, jax.Array]:
        """The function's result, and the highest reading."""
        traced = Traced(function, args, kwargs)
        results = self.call(traced.closed, values_of(traced.arrays), Place())
        return traced.finish([jnp.asarray(value.array) for value in results]), self._highest

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        results = super().operation(eqn, args, place)
        for reading in self.readings(eqn, args, results):
            self._highest = jnp.fmax(self._highest, reading.astype(jnp.float32))
        return results

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self.operation(eqn, args, place)

    def shard_map(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        return self.operation(eqn, args, place)

    def scan(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        if _compat.marks_linear_operands(eqn):  # A longer carry would not match the marks.
            return self.operation(eqn, args, place)
        return super().scan(eqn, args, place)

    def while_loop(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        [goes_on] = eqn.params["cond_jaxpr"].out_avals
        if goes_on.shape:  # Under `vmap`, members stop one by one.
            return self.operation(eqn, args, place)
        return super().while_loop(eqn, args, place)

    def checkpoint(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        checkpointed = jax.checkpoint(
            self._passing_on(self._as_function(eqn.params["jaxpr"], args, place)),
            prevent_cse=eqn.params["prevent_cse"] is not False,
            policy=eqn.params["policy"],
        )
        self._highest, results = checkpointed(self._highest, *arrays_of(args))
        return values_of(results)

    def switch(
        self, index: jax.Array, branches: list[Callable[..., _Arrays]], *operands: jax.Array
    ) -> _Arrays:
        branches = [self._passing_on(branch) for branch in branches]
        self._highest, results = jax.lax.switch(index, branches, self._highest, *operands)
        return results

    def repeat(
        self,
        test: Callable[[_Arrays], jax.Array],
        body: Callable[[_Arrays], _Arrays],
        carry: _Arrays,
    ) -> _Arrays:
        def longer_test(both: tuple[jax.Array, _Arrays]) -> jax.Array:
            _, goes_on = self._passing_on(test)(*both)
            return goes_on

        def longer_body(both: tuple[jax.Array, _Arrays]) -> tuple[jax.Array, _Arrays]:
            return self._passing_on(body)(*both)

        self._highest, carry = jax.lax.while_loop(longer_test, longer_body, (self._highest, carry))
        return carry

    def sweep(
        self, body: Callable[..., PyTree], carry: _Arrays, stacks: _Arrays, **options: PyTree
    ) -> tuple[_Arrays, _Arrays]:
        def longer_body(both: tuple[jax.Array, _Arrays], rows: _Arrays) -> PyTree:
            highest, (new_carry, results) = self._passing_on(body)(*both, rows)
            return (highest, new_carry), results

        last, new_stacks = jax.lax.scan(longer_body, (self._highest, carry), stacks, **options)
        self._highest, last_carry = last
        return last_carry, new_stacks

    def _passing_on(self, body: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """The body, which now takes and returns the highest reading first."""

        def longer_body(highest: jax.Array, *args: PyTree) -> tuple[jax.Array, PyTree]:
            self._highest = highest
            results = body(*args)
            return self._highest, results

        return longer_body


class Float16Peak(Gauge):
    """The largest value that float16 has to hold. One that overflows counts as its limit.

    A product holds no mask, so both signs count in it. Elsewhere only positive values do.
    """

    def readings(self, eqn: Equation, args: list[Value], results: list[Value]) -> _Arrays:
        if _operations.is_product(eqn):
            operands = [] if _operations.is_rescaled(eqn) else args
            return [_largest(jnp.abs(array)) for array in _in_float16([*operands, *results])]
        if not _may_grow(eqn, args):
            return []
        return [_largest(array) for array in _in_float16(results)]


class HiddenFailures(Gauge):
    """Finds what an `argmax`, a clamp or a norm would hide from the result.

    The reading is a pair of 0 or 1: whether a product gave NaN or inf, and whether a float16 value
    overflowed. Outside products a -inf may be a mask, and does not count.
    """

    def __init__(self) -> None:
        self._highest = jnp.zeros(2, jnp.float32)

    def readings(self, eqn: Equation, args: list[Value], results: list[Value]) -> _Arrays:
        are_broken = []
        if _operations.is_product(eqn) or _operations.has_products(eqn):
            for value, variable in zip(results, eqn.outvars, strict=True):
                if _operations.is_float(variable):
                    are_broken.append(~jnp.isfinite(value.array).all())
        have_overflowed = []
        if _operations.is_product(eqn):
            have_overflowed = [jnp.isinf(array).any() for array in _in_float16(results)]
        elif _may_grow(eqn, args):
            have_overflowed = [(array == jnp.inf).any() for array in _in_float16(results)]
        return [
            *(jnp.array([is_broken, False]) for is_broken in are_broken),
            *(jnp.array([False, has_overflowed]) for has_overflowed in have_overflowed),
        ]


def _may_grow(eqn: Equation, args: list[Value]) -> bool:
    is_constant = all(value.is_constant for value in args)
    return eqn.primitive.name not in _NOT_GROWING and not is_constant


def _in_float16(values: list[Value]) -> _Arrays:
    arrays = [value.array for value in values if not value.is_constant]
    return [jax.lax.stop_gradient(array) for array in arrays if array.dtype == jnp.float16]


def _largest(array: jax.Array) -> jax.Array:
    return jnp.minimum(jnp.max(array, initial=0), FLOAT16_MAX)
