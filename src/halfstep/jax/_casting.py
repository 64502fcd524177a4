"""The policy of mixed precision: the dtype in which each operation of a jaxpr runs."""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halfstep.diagnosis.trace import ROOT
from halfstep.jax import _compat, _operations
from halfstep.jax._operations import HALVES, is_float
from halfstep.jax._walker import Equation, Place, Value, Walker

_FLOAT32 = jnp.dtype("float32")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _power(x: jax.Array, exponent: int) -> jax.Array:
    """GELU's cube overflows where its tanh is flat. So the gradient, 0, must meet only `x`."""
    return x**exponent


@_power.defjvp
def _power_jvp(exponent: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    factors = [*primals * (exponent - 1), exponent]
    return _power(*primals, exponent), functools.reduce(jnp.multiply, factors, *tangents)


def _dtype(value: Value) -> Any:
    return jnp.result_type(value.array)


class Caster(Walker):
    """Runs products in `dtype`, or as they are written if that is `None`.

    An operation's name is its layer and then its own, as in "encoder/dense/dot_general". It stays
    in float32, even if it was cast by hand, when that or a part up to a slash is in `float32`.
    """

    def __init__(self, dtype: Any, float32: Collection[str] = ()) -> None:
        super().__init__()
        self._half, self._float32 = dtype, {*float32}
        self.met: set[str] = set()  # Every name that was looked up.

    def is_pinned(self, eqn: Equation, args: list[Value], place: Place) -> bool:
        if not self._float32:
            return False
        parts = place.name(eqn, args).split("/")
        names = {ROOT, *("/".join(parts[:end]) for end in range(1, len(parts) + 1))}
        self.met |= names
        return not names.isdisjoint(self._float32)

    def carried_dtype(self, dtype: Any) -> Any:
        return _FLOAT32 if self._float32 else dtype

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        is_half = any(is_float(v) and v.aval.dtype in HALVES for v in eqn.invars)
        if _operations.has_products(eqn) or (is_half and self._float32):
            return super().custom(eqn, args, place)
        results = self._in(None, eqn, args)  # Such as ReLU, whose own rule can stay as it is.
        if self._stays_half(eqn, args, place) and not self.is_pinned(eqn, args, place):
            pairs = zip(results, eqn.outvars, strict=True)
            return [Value(x.cast(self._half)) if is_float(v) else x for x, v in pairs]
        return results

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        name, pinned = eqn.primitive.name, self.is_pinned(eqn, args, place)
        if _operations.is_product(eqn):
            return self._product(eqn, args, pinned)
        if name == "bitcast_convert_type" or _compat.jaxprs_in(eqn):  # These cannot be retyped.
            return self._in(None, eqn, args)
        if name in _operations.MOVES or name == "convert_element_type":
            return [args[0].like(x) for x in self._moved(eqn, args, pinned)]
        if name == "concatenate" and all(x.rank == 1 and _dtype(x) == _FLOAT32 for x in args):
            # Biases that are joined still count as a bias.
            return [args[0].like(x.array) for x in self._in(_FLOAT32, eqn, args)]
        if not pinned and self._stays_half(eqn, args, place):
            if name == "integer_pow" and eqn.params["y"] > 2:
                return [Value(_power(args[0].array, eqn.params["y"]))]
            return self._in(self._half, eqn, args)
        # Arithmetic follows its widest operand, so a repaired layer's large values are kept.
        pairs = zip(args, eqn.invars, strict=True)
        widened = any(
            is_float(v) and v.aval.dtype in HALVES and _dtype(x) == _FLOAT32 for x, v in pairs
        )
        return self._in(_FLOAT32 if pinned or widened else None, eqn, args)

    def _stays_half(self, eqn: Equation, args: list[Value], place: Place) -> bool:
        """Whether it is on the way from one product to the next, with at most a bias to narrow."""
        if self._half is None or not (any(place.feeds) and _operations.is_cheap(eqn)):
            return False
        floats = [x for x, v in zip(args, eqn.invars, strict=True) if is_float(v)]
        others = [x for x in floats if _dtype(x) != self._half]
        return len(others) < len(floats) and all(x.rank in (0, 1) for x in others)

    def _moved(self, eqn: Equation, args: list[Value], pinned: bool) -> list[jax.Array]:
        source, target = eqn.invars[0], eqn.params.get("new_dtype")
        first = (
            self._cast(args[0], source, _FLOAT32, "")
            if pinned and is_float(source)
            else args[0].array
        )
        if target is None:
            return _compat.bind(eqn, [first, *(x.array for x in args[1:])])
        if pinned and target in HALVES:
            return _compat.bind(eqn, [first], new_dtype=_FLOAT32)
        if is_float(source) and target == source.aval.dtype != _dtype(args[0]):
            return [args[0].array]  # It would only have dropped a weak type.
        return _compat.bind(eqn, [args[0].array])

    def product_dtype(self, eqn: Equation, pinned: bool) -> Any:
        if pinned:
            return _FLOAT32
        as_written = self._half is None or _operations.asks_for_float32(eqn)
        return (
            jnp.result_type(*(v.aval.dtype for v in eqn.invars[:2])) if as_written else self._half
        )

    def _product(self, eqn: Equation, args: list[Value], pinned: bool) -> list[Value]:
        dtype, result = self.product_dtype(eqn, pinned), eqn.outvars[0].aval.dtype
        accumulates_wide = eqn.invars[0].aval.dtype in HALVES and result == _FLOAT32
        # The precision also tells an autocast around this one to leave a pinned product alone.
        return self._in(
            dtype,
            eqn,
            args,
            preferred_element_type=result if accumulates_wide else dtype,
            precision=(jax.lax.Precision.HIGHEST,) * 2 if pinned else eqn.params["precision"],
        )

    def _in(self, dtype: Any, eqn: Equation, args: list[Value], **changes: object) -> list[Value]:
        """Run it on operands of that dtype, or of those that it was written for."""
        arrays = [
            self._cast(x, v, dtype or v.aval.dtype, eqn.primitive.name) if is_float(v) else x.array
            for x, v in zip(args, eqn.invars, strict=True)
        ]
        if dtype == _FLOAT32:
            named = (k for k, v in eqn.params.items() if isinstance(v, np.dtype) and v in HALVES)
            changes = dict.fromkeys(named, _FLOAT32) | changes
        return [*map(Value, _compat.bind(eqn, arrays, **changes))]

    @staticmethod
    def _cast(value: Value, variable: Any, dtype: Any, operation: str) -> jax.Array:
        """Constants in float16 code were rounded when traced, so masks and epsilons are guessed."""
        is_constant = not isinstance(value.array, jax.Array) and np.ndim(value.array) == 0
        if is_constant and dtype == _FLOAT32 and variable.aval.dtype == jnp.float16:
            if math.isinf(number := float(value.array)) and operation in ("add", "sub", "mul", ""):
                return jnp.float32(math.copysign(1e9, number))
            if number == 0 and operation == "add":
                return jnp.float32(1e-12)
        return value.cast(dtype)
