"""The policy of mixed precision: the dtype in which each operation of a jaxpr runs."""

import math
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from halfstep.diagnosis.trace import ROOT
from halfstep.jax import _compat, _operations, _stretches
from halfstep.jax._operations import HALVES, Atom, Equation, is_float, is_half
from halfstep.jax._stretches import Stretch
from halfstep.jax._walker import Place, Value, Walker, arrays_of, values_of

_FLOAT32 = jnp.dtype("float32")
_HIGHEST_PRECISION = (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST)

# What a constant most likely was before float16 rounded it to infinity, or to zero.
_GUESSED_MASK = 1e9
_GUESSED_EPSILON = 1e-12

_MOVE = "move"  # Stands for the name of any operation that moves or converts values.
_OPERATIONS_ON_MASKS = ("add", "sub", "mul", _MOVE)


def _dtype(value: Value) -> Any:
    return jnp.result_type(value.array)


class Caster(Walker):
    """Runs products in `dtype`, or as they are written if that is `None`.

    An operation's name is its layer and then its own, as in "encoder/dense/dot_general". It is
    "pinned" when that or a part up to a slash is in `float32`. It then runs in float32, even if it
    was cast by hand.
    """

    def __init__(self, dtype: Any, float32: Collection[str] = ()) -> None:
        self._half = dtype
        self._float32 = set(float32)
        self.names_met: set[str] = set()  # Every name that was looked up in `float32`.

    def is_pinned(self, eqn: Equation, args: list[Value], place: Place) -> bool:
        """Whether the operation, or a layer around it, is to stay in float32."""
        if not self._float32:
            return False
        parts = place.name(eqn, args).split("/")
        names = {ROOT}
        for end in range(1, len(parts) + 1):
            names.add("/".join(parts[:end]))
        self.names_met |= names
        return not names.isdisjoint(self._float32)

    def carried_dtype(self, dtype: Any) -> Any:
        return _FLOAT32 if self._float32 else dtype

    def stretches(self, jaxpr: core.Jaxpr) -> Iterable[Stretch]:
        return _stretches.with_activations(jaxpr)

    def equation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """What a narrowed product gives is widened at once, so all its gradients add up wide."""
        results = super().equation(eqn, args, place)
        if not _operations.is_product(eqn) or is_half(eqn.outvars[0]):
            return results
        [result] = results
        if _dtype(result) not in HALVES:
            return results
        return [Value(result.cast(_FLOAT32), narrow=result.array)]

    def product_dtype(self, eqn: Equation, pinned: bool) -> Any:
        """The dtype that a product's operands are cast to."""
        if pinned:
            return _FLOAT32
        if self._half is None or _operations.asks_for_float32(eqn):
            left, right = eqn.invars[:2]
            return jnp.result_type(left.aval.dtype, right.aval.dtype)
        return self._half

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        may_be_widened = bool(self._float32) and any(map(is_half, eqn.invars))
        if _operations.has_products(eqn) or may_be_widened:
            return super().custom(eqn, args, place)
        # It is a function such as ReLU, whose own rule can stay as it is.
        return _run_as_written(eqn, args)

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Only products are narrowed.

        Even a division or a sigmoid has a derivative that float16 gets wrong at ordinary sizes.
        """
        name = eqn.primitive.name
        pinned = self.is_pinned(eqn, args, place)
        if _operations.is_product(eqn):
            return self._product(eqn, args, pinned)
        if name == "bitcast_convert_type":  # The bits of another dtype would mean something else.
            return _run_as_written(eqn, args)
        if _compat.jaxprs_in(eqn):  # The walker cannot enter this body, so its dtypes are fixed.
            if not pinned:
                self._warn_of_products_out_of_reach(eqn)
            return _run_as_written(eqn, args)
        if name in _operations.MOVES or name == "convert_element_type":
            return [args[0].like(array) for array in _move(eqn, args, pinned)]
        if pinned:
            return _run_in(_FLOAT32, eqn, args)
        if _has_widened_operand(eqn, args):
            # Arithmetic follows its widest operand, so a repaired layer's large values are kept.
            return _run_in(_FLOAT32, eqn, args)
        return _run_as_written(eqn, args)

    def _product(self, eqn: Equation, args: list[Value], pinned: bool) -> list[Value]:
        dtype = self.product_dtype(eqn, pinned)
        accumulates_wide = is_half(eqn.invars[0]) and eqn.outvars[0].aval.dtype == _FLOAT32
        return _run_in(
            dtype,
            eqn,
            args,
            preferred_element_type=_FLOAT32 if accumulates_wide else dtype,
            # The precision also tells an autocast around this one to leave a pinned product alone.
            precision=_HIGHEST_PRECISION if pinned else eqn.params["precision"],
        )

    def _warn_of_products_out_of_reach(self, eqn: Equation) -> None:
        """Primitives are known by name, so one that is new or renamed must not pass in silence."""
        if self._half is None or eqn.primitive.name in _operations.LEFT_AS_WRITTEN:
            return
        products = _operations.products_inside(eqn)
        if any(_would_be_narrowed(product) for product in products):
            warnings.warn(
                f"autocast cannot rewrite the inside of JAX's `{eqn.primitive.name}`, so the "
                "products there stay in float32, which is correct but slower. Apply autocast to "
                "the function inside it, or cast those operands by hand.",
                RuntimeWarning,
                stacklevel=2,
            )


def _would_be_narrowed(product: Equation) -> bool:
    return not is_half(product.invars[0]) and not _operations.asks_for_float32(product)


def _has_widened_operand(eqn: Equation, args: list[Value]) -> bool:
    """Whether an operand that was written in half precision has arrived in float32."""
    pairs = zip(args, eqn.invars, strict=True)
    return any(is_half(variable) and _dtype(value) == _FLOAT32 for value, variable in pairs)


def _move(eqn: Equation, args: list[Value], pinned: bool) -> list[jax.Array]:
    """Run a move or a conversion on its operand as that arrives, or in float32 if it is pinned."""
    source = eqn.invars[0]
    target_dtype = eqn.params.get("new_dtype")
    operand = args[0].array
    if pinned and is_float(source):
        operand = _cast_operand(args[0], source, _FLOAT32, _MOVE)
    if target_dtype is None:
        return _compat.bind(eqn, [operand, *arrays_of(args[1:])])
    if pinned and target_dtype in HALVES:
        return _compat.bind(eqn, [operand], new_dtype=_FLOAT32)
    only_drops_weak_type = is_float(source) and target_dtype == source.aval.dtype
    if only_drops_weak_type and _dtype(args[0]) != target_dtype:
        return [args[0].array]  # To run it would be to undo the operand's new dtype.
    return _compat.bind(eqn, [args[0].array])


def _run_as_written(eqn: Equation, args: list[Value]) -> list[Value]:
    """Run it on operands of the dtypes that it was written for."""
    return values_of(_compat.bind(eqn, _operands(eqn, args, None)))


def _run_in(dtype: Any, eqn: Equation, args: list[Value], **changes: object) -> list[Value]:
    """Run it on operands of that dtype, with those changes to its parameters."""
    if dtype == _FLOAT32:
        for name, param in eqn.params.items():
            if isinstance(param, np.dtype) and param in HALVES:
                changes.setdefault(name, _FLOAT32)
    return values_of(_compat.bind(eqn, _operands(eqn, args, dtype), **changes))


def _operands(eqn: Equation, args: list[Value], dtype: Any) -> list[jax.Array]:
    """The arrays of `args`, with the floats in `dtype`, or as written if that is `None`."""
    arrays = []
    for value, variable in zip(args, eqn.invars, strict=True):
        if is_float(variable):
            wanted = variable.aval.dtype if dtype is None else dtype
            arrays.append(_cast_operand(value, variable, wanted, eqn.primitive.name))
        else:
            arrays.append(value.array)
    return arrays


def _cast_operand(value: Value, variable: Atom, dtype: Any, operation: str) -> jax.Array:
    """Cast it. Constants in float16 code were rounded when traced, so some have to be guessed."""
    is_constant = not isinstance(value.array, jax.Array) and np.ndim(value.array) == 0
    if is_constant and dtype == _FLOAT32 and variable.aval.dtype == jnp.float16:
        number = float(value.array)
        if math.isinf(number) and operation in _OPERATIONS_ON_MASKS:
            return jnp.float32(math.copysign(_GUESSED_MASK, number))
        if number == 0 and operation == "add":
            return jnp.float32(_GUESSED_EPSILON)
    return value.cast(dtype)
