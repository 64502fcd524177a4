"""The policy of mixed precision: the dtype in which each operation of a jaxpr runs."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from halfstep.diagnosis.plan import ROOT, Treatment
from halfstep.jax import _compat, _fixed_bodies, _limits, _operations, _rescaled, _stretches
from halfstep.jax._operations import HALVES, Atom, Equation, is_float, is_half
from halfstep.jax._stretches import Stretch
from halfstep.jax._walker import Place, Value, Walker, arrays_of, values_of

_FLOAT32 = jnp.dtype("float32")

# What a constant most likely was before float16 rounded it to infinity, or to zero.
_GUESSED_MASK = 1e9
_GUESSED_EPSILON = 1e-12

_OPERATIONS_ON_MASKS = ("add", "sub", "mul")

_OPERATIONS_ON_STATISTICS = ("add", "broadcast_in_dim", "div", "mul", "reshape", "rsqrt", "sqrt")


def _dtype(value: Value) -> Any:
    return jnp.result_type(value.array)


def is_full_range(treatments: Mapping[str, Treatment]) -> bool:
    """Whether the whole function is to be rescaled."""
    return treatments.get(ROOT) == Treatment.RESCALED


class Caster(Walker):
    """Runs products in `dtype`, or as they are written if that is `None`.

    An operation's name is its layer and then its own, as in "encoder/dense/dot_general". It gets
    the strongest treatment that `treatments` has for that name, or for a part up to a slash. With
    any treatment it is "pinned": its values are float32, even if they were cast by hand.
    """

    def __init__(self, dtype: Any, treatments: Mapping[str, Treatment]) -> None:
        self._half = dtype
        self.treatments = treatments
        self.is_full_range = is_full_range(treatments)
        self._is_all_float32 = treatments.get(ROOT) == Treatment.FLOAT32
        self.names_met = {ROOT}  # Every name that was looked up in `treatments`.

    def treatment(self, eqn: Equation, args: list[Value], place: Place) -> Treatment:
        """The strongest of the operation's own, and those of the layers around it."""
        if not self.treatments:
            return Treatment.AS_IT_IS
        names = [ROOT, *_operations.enclosing_names(place.name(eqn, args))]
        if place.scopes:  # An einsum with a weight also answers to its subscripts.
            names += _operations.enclosing_names(place.scoped_name(eqn))
        self.names_met.update(names)
        return max(self.treatments.get(name, Treatment.AS_IT_IS) for name in names)

    def carried_dtype(self, dtype: Any) -> Any:
        return _FLOAT32 if self.treatments else dtype

    def stretches(self, jaxpr: core.Jaxpr) -> Iterable[Stretch]:
        return _stretches.with_activations(jaxpr)

    def checkpoint_policy(self, policy: Callable[..., Any] | None) -> Callable[..., Any] | None:
        if policy is None or Treatment.RESCALED not in self.treatments.values():
            return policy
        return _rescaled.seeing_plain_products(policy)

    def equation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """What a narrowed product gives is widened at once, so all its gradients add up wide."""
        if _is_frexp(eqn) and _has_widened_operand(eqn, args):
            return values_of(jnp.frexp(args[0].array))
        results = super().equation(eqn, args, place)
        if self.treatments and len(results) == 1 and _dtype(results[0]) == jnp.float16:
            unrounded = _unrounded(eqn, args)
            if unrounded is not None:
                return [dataclasses.replace(results[0], unrounded=unrounded)]
        if not _operations.is_product(eqn) or is_half(eqn.outvars[0]):
            return results
        [result] = results
        if _dtype(result) not in HALVES:
            return results
        return [Value(result.cast(_FLOAT32), narrow=result.array)]

    def product_dtype(self, eqn: Equation, treatment: Treatment) -> Any:
        """The dtype in which a product's operands are multiplied."""
        if _is_to_be_rescaled(eqn, treatment):
            return jnp.dtype("float16")
        if treatment != Treatment.AS_IT_IS:
            return _FLOAT32
        if self._half is None or _operations.asks_for_float32(eqn):
            return written_dtype(eqn)
        return self._half

    def custom(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        self.treatment(eqn, args, place)  # A plan may name it, even if it is not walked.
        may_be_widened = bool(self.treatments) and _operations.has_halves(eqn)
        if _operations.has_products(eqn) or may_be_widened:
            return super().custom(eqn, args, place)
        # It is a function such as ReLU, whose own rule can stay as it is.
        return _run_as_written(eqn, args)

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        """Only products are narrowed.

        Even a division or a sigmoid has a derivative that float16 gets wrong at ordinary sizes.
        """
        name = eqn.primitive.name
        treatment = self.treatment(eqn, args, place)
        pinned = treatment != Treatment.AS_IT_IS
        if _operations.is_product(eqn):
            return self._product(eqn, args, treatment)
        if name == "bitcast_convert_type":  # The bits of another dtype would mean something else.
            return _run_as_written(eqn, args)
        if _compat.jaxprs_in(eqn) or name in _operations.FOREIGN:
            return self._out_of_reach(eqn, args, treatment)
        if _limits.casts_a_limit(eqn, args):  # It stays a constant, so that it can be recognized.
            return [Value(np.float16(float(args[0].array)))]
        if pinned or _has_widened_operand(eqn, args):
            args = _limits.with_lifted_clamp(eqn, args)
            if place.caller is None:  # JAX's own functions mean the constants that they have.
                args = _limits.with_restored_epsilon(eqn, args)
        if ROOT in self.treatments:  # No cast to float16 follows, which would make a mask -inf.
            args = _limits.with_lifted_mask(eqn, args)
        if self.is_full_range:
            if place.caller is None:
                _limits.warn_of_lost_factor(eqn, args)
        elif pinned and _may_fill_a_mask(eqn, args):
            args = [Value(jnp.float32(-_GUESSED_MASK)), *args[1:]]
        keeps_stored_weights = treatment == Treatment.RESCALED or self._is_all_float32
        if keeps_stored_weights and _can_stay_half(eqn, args):
            return args if name == "convert_element_type" else _moved(eqn, args, pinned=False)
        if name in _operations.MOVES or name == "convert_element_type":
            return _moved(eqn, args, pinned)
        if pinned:
            return _run_in(_FLOAT32, eqn, args)
        if _has_widened_operand(eqn, args):
            # Arithmetic follows its widest operand, so a repaired layer's large values are kept.
            return _run_in(_FLOAT32, eqn, args)
        return _run_as_written(eqn, args)

    def _out_of_reach(self, eqn: Equation, args: list[Value], treatment: Treatment) -> list[Value]:
        """Run an operation whose inside the walker cannot enter."""
        pinned = treatment != Treatment.AS_IT_IS
        if _fixed_bodies.can_widen(eqn) and (pinned or _has_widened_operand(eqn, args)):
            in_float32 = Caster(None, {ROOT: Treatment.FLOAT32})
            return _run_in(_FLOAT32, eqn, args, **_fixed_bodies.widened(eqn, in_float32))
        if treatment == Treatment.RESCALED:
            _warn_of_body_not_rescaled(eqn)
        elif not pinned:
            self._warn_of_products_out_of_reach(eqn)
        return _run_as_written(eqn, args)

    def _product(self, eqn: Equation, args: list[Value], treatment: Treatment) -> list[Value]:
        dtype = self.product_dtype(eqn, treatment)
        args = _dequantized(eqn, args, dtype)
        left, right = args[:2]
        if _is_to_be_rescaled(eqn, treatment):
            with eqn.ctx.manager:
                return [Value(_rescaled.Product.of(eqn).rescaled(left.array, right.array))]
        if _operations.is_rescaled(eqn):
            operands = (left.cast(_FLOAT32), right.cast(_FLOAT32))
            with eqn.ctx.manager:
                return [Value(_rescaled.Product.of(eqn).in_float32(*operands))]
        if treatment == Treatment.RESCALED and not _operations.asks_for_float32(eqn):
            _warn_of_product_not_rescaled(eqn)

        accumulates_wide = is_half(eqn.invars[0]) and eqn.outvars[0].aval.dtype == _FLOAT32
        multiply = functools.partial(
            _run_in,
            dtype,
            eqn,
            preferred_element_type=_FLOAT32 if accumulates_wide else dtype,
            precision=_precision(eqn, treatment, dtype),
        )
        if self._is_all_float32 and any(_dtype(value) in HALVES for value in (left, right)):
            return _widening_just_in_time(multiply, args)
        return multiply(args)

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


def written_dtype(product: Equation) -> Any:
    """The dtype in which a product multiplies if it is left alone."""
    if _operations.is_rescaled(product):
        return jnp.dtype("float16")
    return jnp.result_type(*(each.aval.dtype for each in product.invars[:2] if is_float(each)))


def _precision(product: Equation, treatment: Treatment, dtype: Any) -> Any:
    """The precision of a product that is not rescaled, and multiplies in `dtype`."""
    if treatment != Treatment.AS_IT_IS:
        # This also tells an autocast around this one to leave the product alone.
        return _operations.HIGHEST_PRECISION
    if dtype == written_dtype(product):
        return product.params["precision"]
    return _operations.precision_for_any_half(product)


def _widening_just_in_time(
    multiply: Callable[[list[Value]], list[Value]], args: list[Value]
) -> list[Value]:
    """Run a float32 product of a weight that is stored in half precision, and keep no wide copy.

    The checkpoint makes the backward pass widen the weight again. The barrier keeps XLA from doing
    that before the other operand is there, or once and for all while it compiles.
    """

    @jax.checkpoint
    def run(*operands: jax.Array) -> list[jax.Array]:
        return arrays_of(multiply(values_of(jax.lax.optimization_barrier(operands))))

    return values_of(run(*arrays_of(args)))


def _dequantized(product: Equation, args: list[Value], dtype: Any) -> list[Value]:
    """The product's operands, with one that is quantized cast to `dtype`."""
    operands = list(args)
    for position, variable in enumerate(product.invars[:2]):
        if _operations.is_quantized(variable):
            operands[position] = args[position].like(args[position].cast(dtype))
    return operands


def _is_to_be_rescaled(product: Equation, treatment: Treatment) -> bool:
    """One that is rescaled already stays so, unless its layer is to be float32."""
    if _operations.is_rescaled(product):
        return treatment != Treatment.FLOAT32
    if treatment != Treatment.RESCALED or _operations.asks_for_float32(product):
        return False
    return _rescaled.can_rescale(product)


def _warn_of_product_not_rescaled(product: Equation) -> None:
    warnings.warn(
        f"halfstep cannot rescale JAX's `{product.primitive.name}`, so it runs in float32, which "
        "is correct but slower.",
        RuntimeWarning,
        stacklevel=2,
    )


def _warn_of_body_not_rescaled(eqn: Equation) -> None:
    products = list(_operations.products_inside(eqn))
    if _operations.has_halves(eqn) and not any(map(_operations.is_rescaled, products)):
        consequence = "what is half precision there keeps that range, and may overflow"
    elif any(map(_would_be_narrowed, products)):
        consequence = "the products there stay in float32, which is correct but slower"
    else:
        return
    if eqn.primitive.name in _operations.FOREIGN:
        advice = "Give it float32 operands, or write it in JAX's own operations."
    else:
        advice = "Apply halfstep.full_range to the function inside it."
    warnings.warn(
        f"halfstep cannot rescale the inside of JAX's `{eqn.primitive.name}`, so {consequence}. "
        f"{advice}",
        RuntimeWarning,
        stacklevel=2,
    )


def _would_be_narrowed(product: Equation) -> bool:
    return written_dtype(product) == _FLOAT32 and not _operations.asks_for_float32(product)


def _unrounded(eqn: Equation, args: list[Value]) -> jax.Array | None:
    """The result in float32, if it is a float32 vector that is cast, or comes only from such.

    A norm that casts its running statistics needs them whole beside a repaired layer's values.
    Where they meet no such value, this result is not used.
    """
    name = eqn.primitive.name
    if name == "convert_element_type":
        is_wide_vector = _dtype(args[0]) == _FLOAT32 and np.ndim(args[0].array) == 1
        return args[0].array if is_wide_vector else None
    arrays = [value for value in args if not value.is_constant]
    if name not in _OPERATIONS_ON_STATISTICS or not arrays:
        return None
    if any(value.unrounded is None for value in arrays):
        return None
    [result] = _run_in(_FLOAT32, eqn, args)
    return result.array


def _can_stay_half(eqn: Equation, args: list[Value]) -> bool:
    """Whether it only rearranges or casts an array that has arrived in half precision.

    That is exact, and lets a stored weight reach its product without a float32 copy.
    """
    if eqn.primitive.name == "convert_element_type":
        keeps_values = is_float(eqn.outvars[0])
    else:
        keeps_values = eqn.primitive.name in _operations.MOVES - _operations.REPEATING_MOVES
    if not (keeps_values and is_float(eqn.invars[0])):
        return False
    return _dtype(args[0]) in HALVES and not args[0].is_constant


def _is_frexp(eqn: Equation) -> bool:
    """`jnp.frexp`, which `jnp.ldexp` calls, reads the bits of the dtype that it was traced for."""
    if eqn.primitive.name not in _operations.JITS or eqn.params["name"] != "frexp":
        return False
    return _compat.is_written_by_jax(_operations.opened(_operations.body_of(eqn)))


def _may_fill_a_mask(eqn: Equation, args: list[Value]) -> bool:
    """Whether it moves a float16 -inf that may have been written as -1e9.

    A scatter's is a true one: `segment_max` gives it for an empty segment.
    """
    if eqn.primitive.name not in (*_operations.MOVES, "convert_element_type"):
        return False
    source = eqn.invars[0]
    if not (is_float(source) and source.aval.dtype == jnp.float16 and args[0].is_constant):
        return False
    return float(args[0].array) == -math.inf and not _compat.is_part_of_a_scatter(eqn)


def _moved(eqn: Equation, args: list[Value], pinned: bool) -> list[Value]:
    """The results of a move or a conversion, which are still the weight that its operand was."""
    return [args[0].like(array) for array in _move(eqn, args, pinned)]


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
        operand = args[0].cast(_FLOAT32)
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
    if value.is_constant and dtype == _FLOAT32 and variable.aval.dtype == jnp.float16:
        number = float(value.array)
        if math.isinf(number) and operation in _OPERATIONS_ON_MASKS:
            return jnp.float32(math.copysign(_GUESSED_MASK, number))
        if number == 0 and operation == "add":
            return jnp.float32(_GUESSED_EPSILON)
    return value.cast(dtype)
