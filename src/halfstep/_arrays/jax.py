"""Reductions and conditional updates on JAX arrays."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import sparse

from halfstep.core import machine
from halfstep.core.rules import Rule
from halfstep.core.sam import LIFT
from halfstep.core.state import FLOAT_FIELDS, Observation, Scalar, State, Tensor
from halfstep.step.engine import Logs

Listener: TypeAlias = Callable[[jax.Array], None]

PyTree: TypeAlias = Any
Reduce: TypeAlias = Callable[[Sequence[Tensor]], list[jax.Array]]

T = TypeVar("T")


def is_traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_sparse(x: object) -> bool:
    return isinstance(x, sparse.JAXSparse)


def is_frozen(scale: Scalar) -> bool:
    """Whether `scale` would be baked into a function that is being compiled.

    Under `jit`, even an operation on constants gives a tracer. Under a bare `grad` it does not.
    """
    return not is_traced(scale) and is_traced(jax.lax.add(0.0, 0.0))


def widen(x: Tensor) -> Tensor:
    """Cast to float32, unless `x` is at least that wide."""
    x = x if is_sparse(x) else jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def squares(tensors: Iterable[Tensor]) -> list[jax.Array]:
    """Each tensor's float32 sum of squares. Sums keep NaN; `jnp.max` drops it."""
    values = (widen(x.sum_duplicates(nse=x.nse).data if is_sparse(x) else x) for x in tensors)
    return [jnp.real(x * jnp.conj(x)).sum().astype(jnp.float32) for x in values]


def observe(
    gradients: Sequence[Tensor], loss: Scalar = None, axis_names: tuple[Hashable, ...] = ()
) -> Observation:
    """Reduce gradients to an observation that is the same on every device.

    Inside `shard_map` that takes one scalar `psum`, over `axis_names` and every axis along which
    a gradient or the loss is known to vary.
    """
    parts = squares(gradients)
    finite = True if loss is None else jnp.isfinite(loss).all()
    axes = _varying_axes([*parts, finite]) | set(axis_names)
    if not axes:
        return Observation(jnp.sqrt(sum(parts, jnp.float32(0))), finite)
    own = machine.summand(jnp, _share(parts, axes), finite)
    return machine.observation_from_sum(jax.lax.psum(own, tuple(sorted(axes, key=str))))


def _varying_axes(values: Iterable[Tensor]) -> set[Hashable]:
    types = map(jax.typeof, values)  # Older releases of JAX have `vma` in place of `mat`.
    return set().union(*(t.mat.varying if hasattr(t, "mat") else t.vma for t in types))


def _share(parts: Sequence[jax.Array], axes: set[Hashable]) -> jax.Array:
    """This device's share of the parts' total, which counts a replicated part once."""
    copies = (math.prod(map(jax.lax.axis_size, axes - _varying_axes([p]))) for p in parts)
    return sum((p / n for p, n in zip(parts, copies, strict=True)), jnp.float32(0))


def sum_over_shards(
    reduce: Reduce, tensors: Sequence[Tensor], shardings: Sequence[jax.NamedSharding | None]
) -> jax.Array:
    """Add up what `reduce` makes of the tensors, with at most one collective, not one for each."""
    split = [s for s in shardings if s is not None and not s.is_fully_replicated]
    if not split:
        return sum(reduce(tensors), jnp.float32(0))

    def add(*shards: jax.Array) -> jax.Array:
        parts = reduce(shards)
        axes = _varying_axes(parts)
        return jax.lax.psum(_share(parts, axes), tuple(sorted(axes, key=str)))

    specs = tuple(getattr(s, "spec", jax.P()) for s in shardings)
    return jax.shard_map(add, mesh=split[0].mesh, in_specs=specs, out_specs=jax.P())(*tensors)


def unscale(gradient: Tensor, scale: jax.Array) -> Tensor:
    return widen(gradient) * (1 / scale)


def as_arrays(state: State) -> State:
    """Give each field its dtype, never a weak one, so that a step's output matches its input."""
    dtypes = (jnp.float32 if name in FLOAT_FIELDS else jnp.int32 for name in State._fields)
    return State(*(jnp.asarray(x, dtype) for x, dtype in zip(state, dtypes, strict=True)))


@functools.partial(jax.jit, static_argnums=0)
def advance(rule: Rule, state: State, observation: Observation) -> State:
    observation = jax.lax.stop_gradient(observation)
    step = jax.jit(lambda state: as_arrays(machine.advance(jnp, rule, state, observation)))

    # For a CPU, XLA compiles each field on its own, but a small loop as one kernel, in a third of
    # the time. This one runs once, as no norm is negative. On a GPU, it would make the host wait.
    def in_one_kernel(state: State) -> State:
        start = jnp.logical_not(observation.norm < 0), state
        return jax.lax.while_loop(lambda x: x[0], lambda x: (~x[0], step(x[1])), start)[1]

    return jax.lax.platform_dependent(as_arrays(state), cpu=in_one_kernel, default=step)


def update_if(condition: Scalar, update: Callable[[T], T], keep: Callable[[T], T], operand: T) -> T:
    """`lax.cond`, less the compilation that it costs on every call outside a trace."""
    if is_traced(condition):
        return jax.lax.cond(condition, update, keep, operand)
    return update(operand) if condition else keep(operand)


def zeros_like_result(function: Callable[..., T], *args: PyTree) -> T:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))


def repeat(attempt: Callable[[T, Scalar], tuple[T, Scalar, Logs]], values: T) -> tuple[T, Logs]:
    """`Engine.loop` as one `while_loop`, for an attempt that takes and returns all it changes."""

    def body(loop: PyTree) -> PyTree:
        count, (values, _, _) = loop
        return count + 1, attempt(values, count)

    start = values, True, zeros_like_result(attempt, values, jnp.int32(0))[2]
    _, (values, _, logs) = jax.lax.while_loop(lambda loop: loop[1][1], body, (jnp.int32(0), start))
    return values, logs


def cast_like(tree: T, shapes: PyTree) -> T:
    """Give each leaf the dtype of its counterpart, as both branches of a `cond` must."""
    return jax.tree.map(
        lambda x, like: x if jax.typeof(x).dtype == like.dtype else jnp.asarray(x, like.dtype),
        tree,
        shapes,
    )


def scale_loss(loss: Scalar, scale: jax.Array) -> jax.Array:
    # An infinite loss can have finite gradients. This makes them NaN, on every replica.
    return widen(loss) * jnp.where(jnp.isfinite(loss), scale, jnp.nan)


def sam_squares(directions: Sequence[Tensor]) -> list[jax.Array]:
    """Pairs that add up to the two sums that `core.sam.stride` takes."""
    lifted = squares(jnp.minimum(widen(d) * LIFT, LIFT) for d in directions)
    return [jnp.stack(pair) for pair in zip(squares(directions), lifted, strict=True)]


def tap(tensor: jax.Array, on_value: Listener, on_gradient: Listener) -> jax.Array:
    """The array, reporting its value now and its gradient later, unless they are being traced."""

    def telling(listener: Listener, x: jax.Array) -> jax.Array:
        if not is_traced(x):
            listener(x)
        return x

    identity = jax.custom_vjp(lambda x: telling(on_value, x))
    identity.defvjp(lambda x: (telling(on_value, x), None), lambda _, g: (telling(on_gradient, g),))
    return identity(tensor)


def keep_finite_if(condition: Scalar, old: PyTree, new: PyTree) -> PyTree:
    """The new values if `condition` holds, but for NaN and +inf. A mask may hold -inf."""

    def choose(before: jax.Array, after: jax.Array) -> jax.Array:
        if after is before:
            return before
        floats = jnp.issubdtype(after.dtype, jnp.floating)
        return jnp.where(condition & (after < math.inf) if floats else condition, after, before)

    return jax.tree.map(choose, old, new)
