"""Loss scaling as an Optax transformation, and the functions that read its state."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core import alarms, machine, settings
from halfstep.core.rules import Rule
from halfstep.core.state import Scalar, State, Tensor
from halfstep.core.status import Status
from halfstep.jax import _gating
from halfstep.jax._opt_state import LossScaledState, Usage
from halfstep.jax._weights import Weights, check_weights, holds_more_than_weights

T = TypeVar("T")

_SWALLOW_OVERFLOW = {
    optax.MultiStepsState: "MultiSteps",
    optax.ApplyIfFiniteState: "apply_if_finite",
}


class _LossScaled(optax.GradientTransformationExtraArgs):
    step: Callable[..., tuple[optax.Params, LossScaledState]]


def loss_scaled(
    inner: optax.GradientTransformation,
    rule: Rule | None = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...] = (),
) -> _LossScaled:
    """Unscale gradients for `inner`, skip steps that overflowed, and move the loss scale.

    Make this the outermost transformation: whatever is chained ahead of it sees scaled gradients.

    Args:
        inner: Any transformation. Extra arguments of `update` are passed on to it.
        rule: How the scale moves; `halfstep.Adaptive()` by default.
        axis_name: Mapped axes whose members must agree. Needed only where JAX does not track what
            varies: under `pmap`, or `shard_map` with `check_vma=False`.

    Returns:
        A transformation whose `update(grads, state, params=None, *, loss=None, **extra_args)`
        takes scaled gradients. Given the true `loss`, a non-finite one leaves the scale alone.
        Its `step`, with the same arguments, returns `(params, state)`: it is `update` and
        `optax.apply_updates` in one, which never needs a copy of the parameters.
    """
    chosen = settings.choose_rule(rule)
    inner = with_extra_args(inner)
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    warned = chosen.min_scale == chosen.max_scale == 1

    def init(params: optax.Params) -> LossScaledState:
        check_weights(params)
        return start(chosen, inner.init(params)).with_usage(Usage(scaled=False))

    def guarded(
        applies: bool,
        grads: optax.Updates,
        state: LossScaledState,
        params: optax.Params | None = None,
        **extra_args: PyTree,
    ) -> tuple[PyTree, LossScaledState]:
        nonlocal warned
        if not warned and state.usage and not state.usage.scaled:
            warned = True
            alarms.warn_of_unscaled_loss("halfstep.jax.scale_loss(loss, opt_state)")
        observation = arrays.observe(gradient_leaves(grads), extra_args.get("loss"), axes)
        scale = state.scaler.scale

        result_types = []

        def take(inner_state: optax.OptState) -> tuple[PyTree, optax.OptState]:
            true_grads = unscale_tree(grads, scale)
            updates, inner_state = inner.update(true_grads, inner_state, params, **extra_args)
            result = optax.apply_updates(params, updates) if applies else updates, inner_state
            result_types.append(jax.eval_shape(tuple, result))
            return result

        def skip(inner_state: optax.OptState) -> tuple[PyTree, optax.OptState]:
            types = result_types[0] if result_types else jax.eval_shape(take, inner_state)
            # Adding +0.0 would turn a weight of -0.0 into +0.0. Adding -0.0 changes nothing.
            out = params if applies else jax.tree.map(_negative_zeros, types[0])
            return arrays.cast_like((out, inner_state), types)

        accepted = machine.accepts(scale, observation)
        update_if = arrays.update_if if applies else _gating.update_if
        out, inner_state = update_if(accepted, take, skip, state.inner_state)
        scaler = arrays.advance(chosen, state.scaler, observation)
        return out, LossScaledState(scaler, inner_state).with_usage(state.usage)

    transformation = _LossScaled(init, functools.partial(guarded, False))
    transformation.step = functools.partial(guarded, True)
    return transformation


def _negative_zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.full_like(like, -0.0)


def with_extra_args(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"Expected an Optax transformation, such as optax.adamw(1e-3). Received: {optimizer!r}"
        )
    return optax.with_extra_args_support(optimizer)


def start(rule: Rule, inner_state: optax.OptState) -> LossScaledState:
    if _nodes_in(inner_state, State):
        raise ValueError(
            "The optimizer already holds a `loss_scaled`, so gradients would be unscaled twice. "
            "Pass the plain optimizer, with any clipping chained into it."
        )
    return LossScaledState(arrays.as_arrays(machine.start(rule)), inner_state)


def _is_gradient(leaf: Tensor) -> bool:
    return jnp.issubdtype(
        jnp.result_type(leaf.dtype if arrays.is_sparse(leaf) else leaf), jnp.inexact
    )


def gradient_leaves(grads: optax.Updates) -> list[Tensor]:
    return list(filter(_is_gradient, jax.tree.leaves(grads, is_leaf=arrays.is_sparse)))


def unscale_tree(grads: optax.Updates, scale: jax.Array) -> optax.Updates:
    """Unscale in float32. bfloat16 holds the result, and goes with bfloat16 slots, so it stays."""

    def unscale_leaf(leaf: Tensor) -> Tensor:
        if not _is_gradient(leaf):
            return leaf
        true = arrays.unscale(leaf, scale)
        return true.astype(jnp.bfloat16) if getattr(leaf, "dtype", None) == jnp.bfloat16 else true

    return jax.tree.map(unscale_leaf, grads, is_leaf=arrays.is_sparse)


def _nodes_in(opt_state: optax.OptState, kind: type[T]) -> list[T]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _scaler(opt_state: optax.OptState) -> State:
    found = _nodes_in(opt_state, State)
    if len(found) != 1:
        raise ValueError(
            "Expected the state of an optimizer that is wrapped in halfstep.jax.loss_scaled once. "
            f"Received: a {type(opt_state).__name__} that holds {len(found)} loss scalers"
        )
    return State(*jax.tree.leaves(found[0]))  # Flax NNX boxes each leaf.


def _live_scale(opt_state: optax.OptState) -> jax.Array:
    scale = _scaler(opt_state).scale
    if arrays.is_frozen(scale):
        raise ValueError(
            "The loss scale would be frozen at its present value, because `opt_state` is a "
            "constant of the function being traced. Make it an argument of the jitted function."
        )
    return scale


def _refuse_outer_wrappers(opt_state: optax.OptState) -> None:
    """These keep `loss_scaled` from seeing an overflow, or from acting on it."""
    for kind, name in _SWALLOW_OVERFLOW.items():
        if any(_nodes_in(wrapper, State) for wrapper in _nodes_in(opt_state, kind)):
            raise ValueError(
                f"`loss_scaled` is inside `optax.{name}`, so the first overflow would stop "
                "training for good. Put it outermost: "
                f"halfstep.jax.loss_scaled(optax.{name}(...))."
            )


def scale_loss(loss: Scalar, opt_state: optax.OptState) -> jax.Array:
    """Multiply the loss by the current scale, in float32."""
    scale = _live_scale(opt_state)
    _refuse_outer_wrappers(opt_state)
    for state in _nodes_in(opt_state, LossScaledState):
        if state.usage:
            state.usage.scaled = True
    return arrays.scale_loss(loss, scale)


def unscale(grads: optax.Updates, opt_state: optax.OptState) -> optax.Updates:
    """The true gradients, to look at. `update` still takes the scaled ones."""
    return unscale_tree(grads, _live_scale(opt_state))


def value_and_grad(fun: Callable[..., PyTree], *, has_aux: bool = False) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, with the true loss and scaled gradients.

    The function that is returned takes `opt_state`, and then the arguments of `fun`. It
    differentiates with respect to the first of those. Leaves that are not weights, as in an Equinox
    module, get `None`.
    """

    def evaluate(opt_state: PyTree, params: PyTree, /, *args: object, **kwargs: object) -> PyTree:
        def scaled(weights: PyTree) -> PyTree:
            value = fun(split.whole(weights) if split else weights, *args, **kwargs)
            return scale_loss(value[0] if has_aux else value, opt_state), value

        split = Weights(params) if holds_more_than_weights(params) else None
        grads, value = jax.grad(scaled, has_aux=True)(split.of(params) if split else params)
        return value, grads

    return evaluate


def if_applied(opt_state: optax.OptState, new: PyTree, old: PyTree) -> PyTree:
    """`new` if the step that gave `opt_state` was applied, and else `old`."""
    return arrays.keep_finite_if(machine.was_applied(_scaler(opt_state)), old, new)


def status(opt_state: optax.OptState) -> Status:
    """The scaler's state, as Python values. Waits on the device."""
    scaler = _scaler(opt_state)
    if arrays.is_traced(scaler.scale) or jnp.ndim(scaler.scale):
        raise ValueError(
            "`status` reads one scaler on the host. Call it outside `jit`, and after `vmap` or "
            "`pmap` on one member: `status(jax.tree.map(lambda x: x[0], opt_state))`."
        )
    usages = (state.usage for state in _nodes_in(opt_state, LossScaledState))
    return (next(usages, None) or Usage(scaled=True)).watch.status(jax.device_get(scaler))
