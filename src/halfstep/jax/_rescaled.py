"""Products with float32's range, whose operands are float16.

A rescaled product is a primitive, for two reasons. Its derivatives of every order are rescaled
products too, each with scales of its own. And a walker around it sees one operation on the true
operands, which it can leave alone or turn into float32.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from halfstep.jax import _operations, _scales
from halfstep.jax._operations import Equation
from halfstep.jax._scales import LEFT, PEAK_EXPONENT, RIGHT, Narrowed
from halfstep.jax._walker import Place, Value, Walker, arrays_of, values_of

_FLOAT32 = jnp.dtype("float32")

_PLAIN = {each.name: each for each in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p)}

_Bilinear = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Product:
    """A `dot_general` or a convolution, without its operands.

    Attributes:
        name: That of JAX's primitive.
        params: That primitive's parameters, as pairs.
        shift: The result is multiplied by 2**shift.
    """

    name: str
    params: tuple[tuple[str, Any], ...]
    shift: int = 0

    @classmethod
    def of(cls, eqn: Equation) -> "Product":
        """That of an equation for which `can_rescale` holds."""
        params = eqn.params | {"preferred_element_type": _FLOAT32}
        params["precision"] = _operations.precision_for_any_half(eqn)
        shift = params.pop("shift", 0)
        return cls(_operations.name_of(eqn), tuple(sorted(params.items())), shift)

    def rescaled(self, left: jax.Array, right: jax.Array, *saved: jax.Array) -> jax.Array:
        """The float32 result of float16 operands. One that is float16 already is used as it is.

        In a derivative, one operand is a tangent. `saved` is then the other one, narrowed, which
        is all that the backward pass reads of it.
        """
        primitive = _PRIMITIVES[self.name]
        return primitive.bind(left, right, *saved, shift=self.shift, **dict(self.params))

    def in_float32(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """The result of float32 operands, which no walker around it will narrow."""
        params = dict(self.params) | {"precision": _operations.HIGHEST_PRECISION}
        result = _PLAIN[self.name].bind(left, right, **params)
        return result * 2.0**self.shift if self.shift else result

    def plain(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """JAX's own operation, without the shift."""
        return _PLAIN[self.name].bind(left, right, **dict(self.params))


def can_rescale(eqn: Equation) -> bool:
    """Whether it is a kind of product that has a rescaled form, or is that form."""
    return _operations.name_of(eqn) in _PLAIN


def seeing_plain_products(policy: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint policy that treats a rescaled product as `policy` treats JAX's own."""

    def new_policy(primitive: core.Primitive, *types: Any, **params: Any) -> Any:
        if primitive not in _PRIMITIVES.values():
            return policy(primitive, *types, **params)
        del params["shift"]
        plain = _PLAIN[primitive.name.removeprefix(_operations.RESCALED_PREFIX)]
        return policy(plain, *types[:2], **params)

    return new_policy


class _Rescaler(Walker):
    """Runs a jaxpr that moves two arrays about and multiplies them, with the product rescaled."""

    def __init__(self, shift: int) -> None:
        self._shift = shift

    def operation(self, eqn: Equation, args: list[Value], place: Place) -> list[Value]:
        if not can_rescale(eqn):
            return super().operation(eqn, args, place)
        product = dataclasses.replace(Product.of(eqn), shift=self._shift)
        return [Value(product.rescaled(*arrays_of(args)))]


def _run_rescaled(function: _Bilinear, shift: int, *operands: jax.Array) -> jax.Array:
    """Run what JAX makes of a plain product, when it transposes or maps one, as a rescaled one."""
    types = [_as_float32(jax.typeof(operand)) for operand in operands]
    closed = jax.make_jaxpr(function)(*types)
    [result] = _Rescaler(shift).call(closed, values_of(operands), Place())
    return result.array


def _as_float32(array_type: Any) -> Any:
    return array_type.update(dtype=_FLOAT32, weak_type=False)


def _result_type(product: Product, left: Any, right: Any, *saved: Any) -> Any:
    types = (_as_float32(left), _as_float32(right))
    result_type, _effects = _PLAIN[product.name].abstract_eval(*types, **dict(product.params))
    return result_type


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _narrowed(
    product: Product, operand: jax.Array, side: int, result_shape: tuple[int, ...]
) -> Narrowed:
    operand = jax.lax.stop_gradient(operand)
    return _scales.narrowed(operand, side, result_shape, dict(product.params))


def _compute(product: Product, left: jax.Array, right: jax.Array, *saved: jax.Array) -> jax.Array:
    result_shape = _result_type(product, jax.typeof(left), jax.typeof(right)).shape
    operands = [left, right]
    exponents = []
    for side in (LEFT, RIGHT):
        if operands[side].dtype != jnp.float16:
            narrowed = _narrowed(product, operands[side], side, result_shape)
            operands[side] = narrowed.values
            exponents.append(narrowed.exponents)
    return _scales.times_powers_of_two(product.plain(*operands), product.shift, *exponents)


def _jvp(
    product: Product, primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> tuple[jax.Array, Any]:
    left, right = primals[:2]
    result = product.rescaled(left, right)

    def saved(operand: jax.Array, side: int) -> Sequence[jax.Array]:
        """XLA finds that the forward pass has computed this already."""
        if operand.dtype == jnp.float16:
            return ()
        return _narrowed(product, operand, side, result.shape)

    terms = []
    if not isinstance(tangents[LEFT], ad.Zero):
        terms.append(product.rescaled(tangents[LEFT], right, *saved(right, RIGHT)))
    if not isinstance(tangents[RIGHT], ad.Zero):
        terms.append(product.rescaled(left, tangents[RIGHT], *saved(left, LEFT)))
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(jnp.add, terms)


def _transpose(product: Product, cotangent: Any, *operands: Any) -> list[jax.Array | None]:
    gradients: list[jax.Array | None] = [None for _ in operands]
    if isinstance(cotangent, ad.Zero):
        return gradients
    left, right, *saved = operands
    side = LEFT if ad.is_undefined_primal(left) else RIGHT
    wanted_type = operands[side].aval

    def plain_gradient(known: jax.Array, cotangent: jax.Array) -> jax.Array:
        def linear(unknown: jax.Array) -> jax.Array:
            return product.plain(unknown, known) if side == LEFT else product.plain(known, unknown)

        [gradient] = jax.linear_transpose(linear, _as_float32(wanted_type))(cotangent)
        return gradient

    known = right if side == LEFT else left
    if saved:
        gradient = _from_saved(plain_gradient, product.shift, known, cotangent, Narrowed(*saved))
    else:
        gradient = _run_rescaled(plain_gradient, product.shift, known, cotangent)
    gradients[side] = gradient.astype(wanted_type.dtype)
    return gradients


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _from_saved(
    plain_gradient: _Bilinear, shift: int, known: jax.Array, cotangent: jax.Array, saved: Narrowed
) -> jax.Array:
    """The gradient, from the narrowed copy of `known`. Only a higher derivative reads `known`.

    The copy's scales differ along an axis that is now summed over, so they go to the cotangent.
    That also evens out a huge token whose gradient is tiny, as it is before a norm.
    """
    weighted = _weighted(cotangent, saved.exponents)
    return _run_rescaled(plain_gradient, shift - PEAK_EXPONENT, saved.values, weighted)


@jax.jit
def _weighted(cotangent: jax.Array, exponents: jax.Array) -> jax.Array:
    """Times the operand's peaks, so that it fits float32 whenever the gradient does."""
    return _scales.times_powers_of_two(cotangent, exponents, PEAK_EXPONENT)


@_from_saved.defjvp
def _from_saved_jvp(
    plain_gradient: _Bilinear, shift: int, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    known, cotangent, _ = primals
    known_tangent, cotangent_tangent, _ = tangents
    by_known = _run_rescaled(plain_gradient, shift, known_tangent, cotangent)
    by_cotangent = _run_rescaled(plain_gradient, shift, known, cotangent_tangent)
    return _from_saved(plain_gradient, shift, *primals), by_known + by_cotangent


def _batch(
    product: Product, operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[jax.Array, int]:
    mapped = jax.vmap(product.plain, in_axes=tuple(axes[:2]))
    return _run_rescaled(mapped, product.shift, *operands[:2]), 0


def _define(name: str) -> core.Primitive:
    """The rescaled form of that primitive. It has the same parameters, and `shift`."""

    def given_product(rule: Callable[..., Any]) -> Callable[..., Any]:
        def with_params(*args: Any, shift: int, **params: Any) -> Any:
            return rule(Product(name, tuple(sorted(params.items())), shift), *args)

        return with_params

    primitive = core.Primitive(_operations.RESCALED_PREFIX + name)
    primitive.def_impl(given_product(jax.jit(_compute, static_argnums=0)))
    primitive.def_abstract_eval(given_product(_result_type))
    lowering = mlir.lower_fun(given_product(_compute), multiple_results=False)
    mlir.register_lowering(primitive, lowering)
    ad.primitive_jvps[primitive] = given_product(_jvp)
    ad.primitive_transposes[primitive] = given_product(_transpose)
    batching.primitive_batchers[primitive] = given_product(_batch)
    return primitive


_PRIMITIVES = {name: _define(name) for name in _PLAIN}
