"""Reductions and conditional updates on JAX arrays."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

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
    """Whether it stands for an array inside `jit`, `grad` or another transformation."""
    return isinstance(x, jax.core.Tracer)


def is_sparse(x: object) -> bool:
    """Whether it is one of JAX's sparse arrays, which are pytrees of their own."""
    return isinstance(x, sparse.JAXSparse)


def is_frozen(scale: Scalar) -> bool:
    """Whether `scale` would be baked into a function that is being compiled.

    Under `jit`, even an operation on constants gives a tracer. Under a bare `grad` it does not.
    """
    return not is_traced(scale) and is_traced(jax.lax.add(0.0, 0.0))


def widen(x: Tensor) -> Tensor:
    """Cast to float32, unless `x` is at least that wide."""
    if not is_sparse(x):
        x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def squares(tensors: Iterable[Tensor]) -> list[jax.Array]:
    """Each tensor's float32 sum of squares. Sums keep NaN; `jnp.max` drops it."""
    return [_sum_of_squares(tensor) for tensor in tensors]


def _sum_of_squares(tensor: Tensor) -> jax.Array:
    if is_sparse(tensor):
        tensor = tensor.sum_duplicates(nse=tensor.nse).data
    values = widen(tensor)
    return jnp.real(values * jnp.conj(values)).sum().astype(jnp.float32)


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
    return machine.observation_from_sum(_sum_across(own, axes))


def _sum_across(value: jax.Array, axes: set[Hashable]) -> jax.Array:
    """`psum`, with the axes in an order that is the same in every process."""
    return jax.lax.psum(value, tuple(sorted(axes, key=str)))


def _varying_axes(values: Iterable[Tensor]) -> set[Hashable]:
    """The axes of a surrounding `shard_map` along which any of the values may differ."""
    axes: set[Hashable] = set()
    for value in values:
        array_type = jax.typeof(value)
        if hasattr(array_type, "mat"):
            axes |= array_type.mat.varying
        else:  # As in older releases of JAX.
            axes |= array_type.vma
    return axes


def varying_alike(values: Sequence[jax.Array]) -> list[jax.Array]:
    """The values, marked as varying along the same axes of a surrounding `shard_map`.

    JAX does this itself for its own operations, and adds up the gradient of a replicated operand.
    """
    axes = _varying_axes(values)
    marked = []
    for value in values:
        missing = tuple(axes - _varying_axes([value]))
        if not missing:
            marked.append(value)
        elif hasattr(jax.lax, "pcast"):
            marked.append(jax.lax.pcast(value, missing, to="varying"))
        else:  # As in older releases of JAX.
            marked.append(jax.lax.pvary(value, missing))  # type: ignore[attr-defined]
    return marked


def _share(parts: Sequence[jax.Array], axes: set[Hashable]) -> jax.Array:
    """This device's share of the parts' total, which counts a replicated part once."""
    share = jnp.float32(0)
    for part in parts:
        replicated_along = axes - _varying_axes([part])
        copies = math.prod(jax.lax.axis_size(axis) for axis in replicated_along)
        share += part / copies
    return share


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
        return _sum_across(_share(parts, axes), axes)

    specs = tuple(getattr(s, "spec", jax.P()) for s in shardings)
    add_on_each_device = jax.shard_map(add, mesh=split[0].mesh, in_specs=specs, out_specs=jax.P())
    return add_on_each_device(*tensors)


def unscale(gradient: Tensor, scale: jax.Array) -> Tensor:
    """Divide by the scale, in at least float32."""
    return widen(gradient) * (1 / scale)


def as_arrays(state: State) -> State:
    """Give each field its dtype, never a weak one, so that a step's output matches its input."""
    fields = {}
    for name, value in zip(State._fields, state, strict=True):
        dtype = jnp.float32 if name in FLOAT_FIELDS else jnp.int32
        fields[name] = jnp.asarray(value, dtype)
    return State(**fields)


@functools.partial(jax.jit, static_argnums=0)
def advance(rule: Rule, state: State, observation: Observation) -> State:
    """`machine.advance`, compiled once for each rule."""
    observation = jax.lax.stop_gradient(observation)

    @jax.jit
    def step(state: State) -> State:
        return as_arrays(machine.advance(jnp, rule, state, observation))

    # For a CPU, XLA compiles each field on its own, but a small loop as one kernel, in a third of
    # the time. This one runs once, as no norm is negative. On a GPU, it would make the host wait.
    def step_in_one_kernel(state: State) -> State:
        def is_pending(loop: tuple[Scalar, State]) -> Scalar:
            pending, _ = loop
            return pending

        def body(loop: tuple[Scalar, State]) -> tuple[Scalar, State]:
            pending, state = loop
            return ~pending, step(state)

        always_true = jnp.logical_not(observation.norm < 0)
        _, state = jax.lax.while_loop(is_pending, body, (always_true, state))
        return state

    return jax.lax.platform_dependent(as_arrays(state), cpu=step_in_one_kernel, default=step)


def update_if(condition: Scalar, update: Callable[[T], T], keep: Callable[[T], T], operand: T) -> T:
    """`lax.cond`, less the compilation that it costs on every call outside a trace."""
    if is_traced(condition):
        return jax.lax.cond(condition, update, keep, operand)
    return update(operand) if condition else keep(operand)


def zeros_like_result(function: Callable[..., T], *args: PyTree) -> T:
    """Zeros in the shapes that `function(*args)` would return. It is traced, and not run."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))


class _Attempts(NamedTuple):
    """What the loop in `repeat` carries."""

    made: Scalar
    values: PyTree
    again: Scalar
    logs: Logs


def repeat(attempt: Callable[[T, Scalar], tuple[T, Scalar, Logs]], values: T) -> tuple[T, Logs]:
    """`Engine.loop` as one `while_loop`, for an attempt that takes and returns all it changes."""

    def body(loop: _Attempts) -> _Attempts:
        made = loop.made + 1
        values, again, logs = attempt(loop.values, loop.made)
        return _Attempts(made, values, again, logs)

    _, _, blank_logs = zeros_like_result(attempt, values, jnp.int32(0))
    start = _Attempts(made=jnp.int32(0), values=values, again=True, logs=blank_logs)
    end = jax.lax.while_loop(lambda loop: loop.again, body, start)
    return end.values, end.logs


def cast_like(tree: T, shapes: PyTree) -> T:
    """Give each leaf the dtype of its counterpart, as both branches of a `cond` must."""

    def cast(leaf: Tensor, like: Tensor) -> Tensor:
        if jax.typeof(leaf).dtype == like.dtype:
            return leaf
        return jnp.asarray(leaf, like.dtype)

    return jax.tree.map(cast, tree, shapes)


def scale_loss(loss: Scalar, scale: jax.Array) -> jax.Array:
    """Multiply by the scale, in at least float32."""
    # An infinite loss can have finite gradients. This makes them NaN, on every replica.
    return widen(loss) * jnp.where(jnp.isfinite(loss), scale, jnp.nan)


def sam_squares(directions: Sequence[Tensor]) -> list[jax.Array]:
    """Pairs that add up to the two sums that `core.sam.stride` takes."""
    lifted = squares(jnp.minimum(widen(d) * LIFT, LIFT) for d in directions)
    return [jnp.stack(pair) for pair in zip(squares(directions), lifted, strict=True)]


def tap(tensor: jax.Array, on_value: Listener, on_gradient: Listener) -> jax.Array:
    """The array, reporting its value now and its gradient later, unless they are being traced."""

    def report(listener: Listener, x: jax.Array) -> jax.Array:
        if not is_traced(x):
            listener(x)
        return x

    def forward(x: jax.Array) -> tuple[jax.Array, None]:
        return report(on_value, x), None

    def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
        return (report(on_gradient, gradient),)

    @jax.custom_vjp
    def identity(x: jax.Array) -> jax.Array:
        return report(on_value, x)

    identity.defvjp(forward, backward)
    return identity(tensor)


def keep_finite_if(condition: Scalar, old: PyTree, new: PyTree) -> PyTree:
    """The new values if `condition` holds, but for NaN and +inf. A mask may hold -inf."""

    def choose(before: jax.Array, after: jax.Array) -> jax.Array:
        if after is before:
            return before
        if jnp.issubdtype(after.dtype, jnp.floating):
            return jnp.where(condition & (after < math.inf), after, before)
        return jnp.where(condition, after, before)

    return jax.tree.map(choose, old, new)
