"""The kinds of operation in a jaxpr, as mixed precision sees them."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from halfstep.jax import _compat

Equation: TypeAlias = Any
Closed: TypeAlias = Any  # A jaxpr, with or without constants.
Atom: TypeAlias = Any  # An operand or a result of an equation: a variable or a literal.

HALVES = (jnp.dtype("float16"), jnp.dtype("bfloat16"))

QUANTIZED = tuple(map(jnp.dtype, (jnp.int4, jnp.uint4, jnp.int8, jnp.uint8, jnp.float8_e4m3fn)))
"""Dtypes in which weights are stored. Both halves hold all their values exactly."""

JITS = {"jit", "pjit"}
CALLS = JITS | {"closed_call", "core_call"}
CHECKPOINTS = {"remat2", "checkpoint"}
OVER_DEVICES = {"shard_map", "xla_pmap"}
CUSTOM = {"custom_jvp_call", "custom_vjp_call"}

LEFT_AS_WRITTEN = {"cond", "custom_linear_solve", "pallas_call"}
"""Bodies that keep their dtypes on purpose: a choice of platform, a solver and a kernel."""

FOREIGN = {
    "buffer_callback",
    "dot_product_attention_bwd_wrapper",
    "dot_product_attention_fwd_wrapper",
    "ffi_call",
    "io_callback",
    "pure_callback",
}
"""These hand their operands to code outside JAX, such as cuDNN's, which expects certain dtypes."""

CALLBACKS = {"buffer_callback", "debug_callback", "io_callback", "pure_callback"}
"""These run the user's Python in the middle of a compiled function, so they can raise."""

PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}

RESCALED_PREFIX = "rescaled_"
"""Before the name of a product, it names the primitive that `_rescaled` defines for it."""

HIGHEST_PRECISION = (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGHEST)

MOVES = {
    "all_gather",
    "all_to_all",
    "broadcast_in_dim",
    "copy",
    "copy_p",
    "dynamic_slice",
    "gather",
    "name",
    "ppermute",
    "pvary",
    "reshape",
    "reshard",
    "rev",
    "sharding_constraint",
    "slice",
    "split",
    "squeeze",
    "stop_gradient",
    "transpose",
    "unstack",
}
"""These move one array's values about, and change none."""

REPEATING_MOVES = {"all_gather", "broadcast_in_dim", "gather", "pvary"}
"""The moves that can repeat a value, so that their gradients are sums."""

CHEAP = {
    "abs",
    "add",
    "broadcast_in_dim",
    "clamp",
    "convert_element_type",
    "div",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "gt",
    "integer_pow",
    "logistic",
    "max",
    "min",
    "mul",
    "neg",
    "reshape",
    "select_n",
    "slice",
    "split",
    "square",
    "sub",
    "tanh",
}
"""What biases, activations and gates are made of. To run these twice costs next to nothing."""

# `jax.nn.dot_product_attention` asks for one of these whenever it is given half precision.
_HALF_ALGORITHMS = (
    jax.lax.DotAlgorithmPreset.BF16_BF16_BF16,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32,
    jax.lax.DotAlgorithmPreset.F16_F16_F16,
    jax.lax.DotAlgorithmPreset.F16_F16_F32,
)

_PRECISIONS_THAT_ALLOW_HALF = (
    None,
    jax.lax.Precision.DEFAULT,
    jax.lax.Precision.HIGH,
    *_HALF_ALGORITHMS,
)


def name_of(eqn: Equation) -> str:
    """The operation's name, which a product keeps when it is rescaled."""
    return eqn.primitive.name.removeprefix(RESCALED_PREFIX)


def is_rescaled(eqn: Equation) -> bool:
    """Whether it is a product that a repair or `full_range` has rescaled."""
    return eqn.primitive.name.startswith(RESCALED_PREFIX)


def are_all_rescaled(jaxpr: core.Jaxpr) -> bool:
    """Whether the program has products, and each one that may be float16 is rescaled."""
    products = [eqn for eqn in everywhere_in(jaxpr) if is_product(eqn)]
    plain = [eqn for eqn in products if not is_rescaled(eqn)]
    return len(plain) < len(products) and all(map(asks_for_float32, plain))


def enclosing_names(name: str) -> list[str]:
    """The name of a layer or an operation, and each part of it up to a slash."""
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def opened(closed: Closed) -> Any:
    """The jaxpr alone, without any constants."""
    return getattr(closed, "jaxpr", closed)


def body_of(eqn: Equation) -> Closed:
    """The one body of a call, a checkpoint, a scan or a function with its own derivative."""
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]


def everywhere_in(jaxpr: core.Jaxpr) -> Iterator[Equation]:
    """Its equations, and those in their bodies, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in _compat.jaxprs_in(eqn):
            yield from everywhere_in(body)


def is_float(variable: Atom) -> bool:
    """Whether its dtype is one that may be changed."""
    is_array = isinstance(variable.aval, jax.core.ShapedArray)
    return is_array and variable.aval.dtype in (jnp.float32, *HALVES)


def is_half(variable: Atom) -> bool:
    """Whether it was written in half precision."""
    return is_float(variable) and variable.aval.dtype in HALVES


def is_quantized(variable: Atom) -> bool:
    """Whether its dtype is one of `QUANTIZED`."""
    return variable.aval.dtype in QUANTIZED


def _terms_of_each_sum(dot_general: Equation) -> int:
    contracting_axes, _batch_axes = dot_general.params["dimension_numbers"]
    left_axes, _right_axes = contracting_axes
    left_shape = dot_general.invars[0].aval.shape
    return math.prod(left_shape[axis] for axis in left_axes)


def is_product(eqn: Equation) -> bool:
    """Whether it is a matrix product or a convolution of floats, of which one may be quantized.

    An outer product does not count, however it is spelled: it is cheap, and often that of
    positions and frequencies.
    """
    if is_rescaled(eqn):
        return True
    name = eqn.primitive.name
    if name not in PRODUCTS:
        return False
    not_quantized = [operand for operand in eqn.invars[:2] if not is_quantized(operand)]
    if not not_quantized or not all(map(is_float, not_quantized)):
        return False
    return name != "dot_general" or _terms_of_each_sum(eqn) != 1


def products_inside(eqn: Equation) -> Iterator[Equation]:
    """The products in the equation's bodies, at any depth."""
    for body in _compat.jaxprs_in(eqn):
        yield from filter(is_product, everywhere_in(body))


def has_products(eqn: Equation) -> bool:
    """Whether there is a product in any of its bodies."""
    return next(products_inside(eqn), None) is not None


def calls_back(eqn: Equation) -> bool:
    """Whether it is one of `CALLBACKS`, or has one in its bodies."""
    inner = [each for body in _compat.jaxprs_in(eqn) for each in body.eqns]
    return eqn.primitive.name in CALLBACKS or any(map(calls_back, inner))


def has_halves(eqn: Equation) -> bool:
    """Whether an operand, or any value in its bodies, was written in half precision."""
    variables = list(eqn.invars)
    for body in _compat.jaxprs_in(eqn):
        for inner in everywhere_in(body):
            variables.extend(inner.outvars)
    return any(map(is_half, variables))


def is_cheap(eqn: Equation) -> bool:
    """Whether it is in `CHEAP`, or is a call of a function that is, such as ReLU."""
    if eqn.effects:
        return False
    # A `custom_vjp` is not one: its forward rule is not in sight, and may have effects.
    if eqn.primitive.name in (*CALLS, "custom_jvp_call"):
        return all(map(is_cheap, opened(body_of(eqn)).eqns))
    return eqn.primitive.name in CHEAP


def asks_for_float32(eqn: Equation) -> bool:
    """Whether a product was given `precision="highest"`, or an algorithm with more digits."""
    precision = eqn.params.get("precision")
    precisions = precision if isinstance(precision, tuple) else (precision,)
    return any(each not in _PRECISIONS_THAT_ALLOW_HALF for each in precisions)


def precision_for_any_half(product: Equation) -> Any:
    """Its precision, unless that is an algorithm which would cast the operands to its own half."""
    precision = product.params["precision"]
    return None if precision in _HALF_ALGORITHMS else precision


def multiply_adds(product: Equation) -> int:
    """The cost of a product."""
    left_shape = product.invars[0].aval.shape
    right_shape = product.invars[1].aval.shape
    outputs = math.prod(product.outvars[0].aval.shape)
    if name_of(product) == "conv_general_dilated":
        output_channel_axis = product.params["dimension_numbers"].rhs_spec[0]
        return outputs * math.prod(right_shape) // right_shape[output_channel_axis]
    if name_of(product) == "dot_general":
        return outputs * _terms_of_each_sum(product)
    return outputs * left_shape[-1]
