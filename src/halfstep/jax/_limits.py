"""Finds float16's largest number in code that was cast by hand, and puts float32's in its place.

Such code clamps to `jnp.finfo(dtype).max` and masks with `jnp.finfo(dtype).min`. Once its values
have float32's range, that clamp would cut them off, and that mask would no longer hide them.
"""

import math

import jax.numpy as jnp
import numpy as np

from halfstep.jax._operations import Equation, is_float
from halfstep.jax._walker import Value

_FLOAT16_MAX = float(np.finfo(np.float16).max)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LOWEST_CLAMP = 64000  # Some models stay 1,000 below the limit.

_CLAMPS = ("clamp", "max", "min")
_MASKS = ("add", "broadcast_in_dim", "mul", "select_n")


def casts_a_limit(eqn: Equation, args: list[Value]) -> bool:
    """Whether it only casts such a constant to float16, for an operation that follows."""
    if eqn.params.get("new_dtype") != jnp.float16 or not args[0].is_constant:
        return False
    return _is_near_the_limit(float(args[0].array))


def lifted(eqn: Equation, args: list[Value]) -> list[Value]:
    """The operands, with float32's limits where a clamp or a mask has float16's."""
    operands = list(args)
    for position, variable in enumerate(eqn.invars):
        is_float16 = is_float(variable) and variable.aval.dtype == jnp.float16
        if not (is_float16 and args[position].is_constant):
            continue
        number = float(args[position].array)
        is_clamp = eqn.primitive.name in _CLAMPS and _is_near_the_limit(number)
        is_mask = eqn.primitive.name in _MASKS and number == -_FLOAT16_MAX
        if is_clamp or is_mask:
            operands[position] = Value(np.float32(math.copysign(_FLOAT32_MAX, number)))
    return operands


def _is_near_the_limit(number: float) -> bool:
    return _LOWEST_CLAMP <= abs(number) <= _FLOAT16_MAX
