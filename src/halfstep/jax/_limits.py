"""Finds float16's largest number in code that was cast by hand, and puts float32's in its place.

Such code clamps to `jnp.finfo(dtype).max` and masks with `jnp.finfo(dtype).min`. Once its values
have float32's range, that clamp would cut them off, and that mask would no longer hide them. A
factor beyond float16's limits cannot be put right, because tracing has rounded it, so that is told.
A floor that it has rounded to zero is read from the source, if it is written there.
"""

import math
import warnings
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from halfstep.diagnosis import hints, lines
from halfstep.jax import _compat
from halfstep.jax._operations import Equation, is_float
from halfstep.jax._walker import Value

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LOWEST_CLAMP = 64000  # Some models stay 1,000 below the limit.

_CLAMPS = ("clamp", "max", "min")
_GUARDS = ("add", "max")
_MASKS = ("add", "broadcast_in_dim", "mul", "select_n")

# A product with -inf is left out, since that is how some masks are made.
_LOST_FACTORS = {"div": (0.0, math.inf, -math.inf), "mul": (0.0, math.inf)}


def casts_a_limit(eqn: Equation, args: list[Value]) -> bool:
    """Whether it only casts such a constant to float16, for an operation that follows."""
    if eqn.params.get("new_dtype") != jnp.float16 or not args[0].is_constant:
        return False
    return _is_near_the_limit(float(args[0].array))


def with_lifted_clamp(eqn: Equation, args: list[Value]) -> list[Value]:
    """The operands, with float32's limits where a clamp has float16's."""
    return _lifted(eqn, args, _is_near_the_limit) if eqn.primitive.name in _CLAMPS else args


def with_lifted_mask(eqn: Equation, args: list[Value]) -> list[Value]:
    """The operands, with float32's least number where a mask has float16's."""
    return _lifted(eqn, args, _is_least) if eqn.primitive.name in _MASKS else args


def _lifted(eqn: Equation, args: list[Value], is_limit: Callable[[float], bool]) -> list[Value]:
    operands = list(args)
    for position, number in _float16_constants(eqn, args).items():
        if is_limit(number):
            operands[position] = Value(np.float32(math.copysign(_FLOAT32_MAX, number)))
    return operands


def with_restored_epsilon(eqn: Equation, args: list[Value]) -> list[Value]:
    """The operands, with a floor or an epsilon that tracing made 0 read from the user's line."""
    operands = list(args)
    for position in _rounded_zeros(eqn, args):
        written = hints.tiny_numbers_in(lines.first_of_users(_compat.frames(eqn)).code)
        if len(set(map(float, written))) == 1:
            operands[position] = Value(np.float32(written[0]))
    return operands


def has_lost_floor(eqn: Equation, args: list[Value]) -> bool:
    """Whether it is a maximum with a float16 0, whose line does not show what that was."""
    return eqn.primitive.name == "max" and bool(
        _rounded_zeros(eqn, with_restored_epsilon(eqn, args))
    )


def _rounded_zeros(eqn: Equation, args: list[Value]) -> list[int]:
    """The positions of the operands that may have been a floor or an epsilon."""
    if eqn.primitive.name not in _GUARDS:
        return []
    return [position for position, number in _float16_constants(eqn, args).items() if number == 0]


def warn_of_lost_factor(eqn: Equation, args: list[Value]) -> None:
    """Warn if it multiplies or divides by a constant that float16 may have made 0 or inf."""
    for number in _float16_constants(eqn, args).values():
        if number not in _LOST_FACTORS.get(eqn.primitive.name, ()):
            continue
        line = lines.first_of_users(_compat.frames(eqn))
        warnings.warn(
            f"The constant of the `{eqn.primitive.name}` at {line.place} is {number} in float16. "
            "If it was written as another number, JAX has rounded it, and the result is wrong "
            "even with full_range. Cast the other operand to float32 first.",
            RuntimeWarning,
            stacklevel=2,
        )


def _float16_constants(eqn: Equation, args: list[Value]) -> dict[int, float]:
    """The numbers that were written in float16 code, by their position among the operands."""
    constants = {}
    for position, variable in enumerate(eqn.invars):
        is_float16 = is_float(variable) and variable.aval.dtype == jnp.float16
        if is_float16 and args[position].is_constant:
            constants[position] = float(args[position].array)
    return constants


def _is_least(number: float) -> bool:
    return number == -_FLOAT16_MAX


def _is_near_the_limit(number: float) -> bool:
    return _LOWEST_CLAMP <= abs(number) <= _FLOAT16_MAX
