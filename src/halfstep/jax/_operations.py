"""The kinds of operation in a jaxpr, as mixed precision sees them."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from halfstep.jax import _compat

HALVES = (jnp.dtype("float16"), jnp.dtype("bfloat16"))

CALLS = {"jit", "pjit", "closed_call", "core_call"}
CHECKPOINTS = {"remat2", "checkpoint"}
CUSTOM = {"custom_jvp_call", "custom_vjp_call"}

PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}

MOVES = {
    *("broadcast_in_dim", "copy", "copy_p", "dynamic_slice", "gather", "name", "pvary", "reshape"),
    *("reshard", "rev", "sharding_constraint", "slice", "split", "squeeze", "stop_gradient"),
    *("transpose", "unstack", "all_gather", "all_to_all", "ppermute"),
}
"""These move one array's values about, and change none."""

CHEAP = MOVES | {
    *("abs", "add", "clamp", "concatenate", "convert_element_type", "div", "dynamic_update_slice"),
    *("erf", "erfc", "integer_pow", "logistic", "max", "min", "mul", "neg", "pad", "select_n"),
    *("reduce_window_max", "square", "stack", "sub", "tanh"),
}
"""Between two products these stay in half precision. Otherwise their residuals would double."""


def opened(closed: Any) -> Any:
    return getattr(closed, "jaxpr", closed)


def body_of(eqn: Any) -> Any:
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


def everywhere_in(jaxpr: core.Jaxpr) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in _compat.jaxprs_in(eqn):
            yield from everywhere_in(body)


def is_float(variable: Any) -> bool:
    """Whether its dtype is one that may be changed."""
    is_array = isinstance(variable.aval, jax.core.ShapedArray)
    return is_array and variable.aval.dtype in (jnp.float32, *HALVES)


def is_product(eqn: Any) -> bool:
    """An outer product is none: it is cheap, and often that of positions and frequencies."""
    name = eqn.primitive.name
    if name not in PRODUCTS or not all(map(is_float, eqn.invars[:2])):
        return False
    return name != "dot_general" or bool(eqn.params["dimension_numbers"][0][0])


def has_products(eqn: Any) -> bool:
    return any(is_product(e) for body in _compat.jaxprs_in(eqn) for e in everywhere_in(body))


def is_cheap(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name in CHEAP or (name in CUSTOM and not has_products(eqn))


def asks_for_float32(eqn: Any) -> bool:
    precision = eqn.params.get("precision")
    asked = precision if isinstance(precision, tuple) else (precision,)
    return any(p not in (None, jax.lax.Precision.DEFAULT, jax.lax.Precision.HIGH) for p in asked)


def is_modest(constant: Any) -> bool:
    """Whether float16 holds it, with room to spare. Masks and epsilons are not."""
    is_number = np.ndim(constant) == 0 and jnp.issubdtype(jnp.result_type(constant), jnp.floating)
    return bool(is_number and (float(constant) == 0 or 2**-10 <= abs(float(constant)) <= 2**7))


def multiply_adds(eqn: Any) -> int:
    left, right = (v.aval.shape for v in eqn.invars[:2])
    outputs, numbers = math.prod(eqn.outvars[0].aval.shape), eqn.params.get("dimension_numbers")
    if eqn.primitive.name == "conv_general_dilated":
        return outputs * math.prod(right) // right[numbers.rhs_spec[0]]
    return outputs * (math.prod(left[axis] for axis in numbers[0][0]) if numbers else left[-1])


class Feeding:
    """Which variables lead to a product through cheap operations alone.

    The rest lead only to reductions, exponentials and results: to a norm, a softmax or a loss.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, tuple[bool, ...]], set[Any]] = {}

    def of(self, jaxpr: Any, results: tuple[bool, ...]) -> set[Any]:
        """`results` says the same of the jaxpr's results. By default none does."""
        if (jaxpr, results) not in self._known:
            found = self._known[jaxpr, results] = _chosen(jaxpr.outvars, results)
            for eqn in reversed(jaxpr.eqns):
                found |= _chosen(
                    eqn.invars, self._operands(eqn, tuple(v in found for v in eqn.outvars))
                )
        return self._known[jaxpr, results]

    def _inputs(self, closed: Any, results: tuple[bool, ...]) -> tuple[bool, ...]:
        found = self.of(jaxpr := opened(closed), results)
        return tuple(v in found for v in jaxpr.invars)

    def _operands(self, eqn: Any, results: tuple[bool, ...]) -> tuple[bool, ...]:
        name = eqn.primitive.name
        if name in CALLS | CHECKPOINTS | {"shard_map"}:
            return self._inputs(body_of(eqn), results)
        if name == "scan":
            return self._inputs(body_of(eqn), self.around(eqn, results))
        feeds = (is_product(eqn) and not asks_for_float32(eqn)) or (any(results) and is_cheap(eqn))
        return (feeds,) * len(eqn.invars)

    def around(self, scan: Any, results: tuple[bool, ...]) -> tuple[bool, ...]:
        """The results of a scan's body: its carry also feeds the next step."""
        start, stop = _compat.scan_parts(scan)
        carry = self._inputs(body_of(scan), results)[start:stop]
        return (*map(max, carry, results), *results[len(carry) :])


def _chosen(variables: list[Any], flags: tuple[bool, ...]) -> set[Any]:
    return {
        v for v, flag in zip(variables, flags, strict=False) if flag and isinstance(v, core.Var)
    }
