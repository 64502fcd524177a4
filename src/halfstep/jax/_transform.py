"""Loss scaling as an Optax transformation, and the functions that read its state."""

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

_HOW_TO_SCALE = "halfstep.jax.scale_loss(loss, opt_state)"

_WRAPPERS_THAT_HIDE_OVERFLOWS = {
    optax.MultiStepsState: "MultiSteps",
    optax.ApplyIfFiniteState: "apply_if_finite",
}


class _LossScaled(optax.GradientTransformationExtraArgs):
    """An Optax transformation that also has `step`."""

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
    scaling = _LossScaling(
        rule=settings.choose_rule(rule),
        inner=with_extra_args(inner),
        axis_names=axis_name if isinstance(axis_name, tuple) else (axis_name,),
    )
    transformation = _LossScaled(scaling.init, scaling.update)
    transformation.step = scaling.step
    return transformation


class _LossScaling:
    """The three functions of one `loss_scaled` transformation."""

    def __init__(
        self,
        rule: Rule,
        inner: optax.GradientTransformationExtraArgs,
        axis_names: tuple[Hashable, ...],
    ) -> None:
        self._rule = rule
        self._inner = inner
        self._axis_names = axis_names
        scale_is_always_one = rule.min_scale == 1 and rule.max_scale == 1
        self._warns_of_unscaled_loss = not scale_is_always_one

    def init(self, params: optax.Params) -> LossScaledState:
        """The state before the first step."""
        check_weights(params)
        state = start(self._rule, self._inner.init(params))
        return state.with_usage(Usage(scaled=False))

    def update(
        self,
        grads: optax.Updates,
        state: LossScaledState,
        params: optax.Params | None = None,
        **extra_args: PyTree,
    ) -> tuple[optax.Updates, LossScaledState]:
        """The updates and the new state. The updates of a skipped step change nothing."""
        if self._is_first_unscaled_step(state):
            alarms.warn_of_unscaled_loss(_HOW_TO_SCALE)
        return self._guarded(grads, state, params, extra_args, returns_params=False)

    def step(
        self,
        grads: optax.Updates,
        state: LossScaledState,
        params: optax.Params | None = None,
        **extra_args: PyTree,
    ) -> tuple[optax.Params, LossScaledState]:
        """The new parameters and the new state."""
        if self._is_first_unscaled_step(state):
            alarms.warn_of_unscaled_loss(_HOW_TO_SCALE)
        return self._guarded(grads, state, params, extra_args, returns_params=True)

    def _is_first_unscaled_step(self, state: LossScaledState) -> bool:
        """Whether no loss was scaled with `state`. It is true at most once."""
        if not self._warns_of_unscaled_loss or state.usage is None or state.usage.scaled:
            return False
        self._warns_of_unscaled_loss = False
        return True

    def _guarded(
        self,
        grads: optax.Updates,
        state: LossScaledState,
        params: optax.Params | None,
        extra_args: dict[str, PyTree],
        returns_params: bool,
    ) -> tuple[PyTree, LossScaledState]:
        """Take the step or skip it, and move the scale."""
        scale = state.scaler.scale
        loss = extra_args.get("loss")
        observation = arrays.observe(gradient_leaves(grads), loss, self._axis_names)
        result_types = None  # `take` notes them, so that `skip` need not trace it a second time.

        def take(inner_state: optax.OptState) -> tuple[PyTree, optax.OptState]:
            nonlocal result_types
            true_grads = unscale_tree(grads, scale)
            updates, inner_state = self._inner.update(true_grads, inner_state, params, **extra_args)
            output = optax.apply_updates(params, updates) if returns_params else updates
            result_types = jax.eval_shape(tuple, (output, inner_state))
            return output, inner_state

        def skip(inner_state: optax.OptState) -> tuple[PyTree, optax.OptState]:
            types = result_types or jax.eval_shape(take, inner_state)
            output_types, _ = types
            output = params if returns_params else jax.tree.map(_negative_zeros, output_types)
            return arrays.cast_like((output, inner_state), types)

        accepted = machine.accepts(scale, observation)
        update_if = arrays.update_if if returns_params else _gating.update_if
        output, inner_state = update_if(accepted, take, skip, state.inner_state)
        scaler = arrays.advance(self._rule, state.scaler, observation)
        return output, LossScaledState(scaler, inner_state).with_usage(state.usage)


def _negative_zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    """An update that changes nothing. Adding +0.0 would turn a weight of -0.0 into +0.0."""
    return jnp.full_like(like, -0.0)


def with_extra_args(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Check that it is a transformation, and let its `update` take any keyword arguments."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"Expected an Optax transformation, such as optax.adamw(1e-3). Received: {optimizer!r}"
        )
    return optax.with_extra_args_support(optimizer)


def start(rule: Rule, inner_state: optax.OptState) -> LossScaledState:
    """A new scaler beside the inner optimizer's state."""
    if _nodes_in(inner_state, State):
        raise ValueError(
            "The optimizer already holds a `loss_scaled`, so gradients would be unscaled twice. "
            "Pass the plain optimizer, with any clipping chained into it."
        )
    return LossScaledState(arrays.as_arrays(machine.start(rule)), inner_state)


def _is_gradient(leaf: Tensor) -> bool:
    dtype = leaf.dtype if arrays.is_sparse(leaf) else jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.inexact)


def gradient_leaves(grads: optax.Updates) -> list[Tensor]:
    """The floating-point leaves, with a sparse array counting as one."""
    leaves = jax.tree.leaves(grads, is_leaf=arrays.is_sparse)
    return [leaf for leaf in leaves if _is_gradient(leaf)]


def unscale_tree(grads: optax.Updates, scale: jax.Array) -> optax.Updates:
    """Unscale in float32. bfloat16 holds the result, and goes with bfloat16 slots, so it stays."""

    def unscale_leaf(leaf: Tensor) -> Tensor:
        if not _is_gradient(leaf):
            return leaf
        unscaled = arrays.unscale(leaf, scale)
        if getattr(leaf, "dtype", None) == jnp.bfloat16:
            return unscaled.astype(jnp.bfloat16)
        return unscaled

    return jax.tree.map(unscale_leaf, grads, is_leaf=arrays.is_sparse)


def _nodes_in(opt_state: optax.OptState, kind: type[T]) -> list[T]:
    """The outermost nodes of that class."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _scaler(opt_state: optax.OptState) -> State:
    """The state of the one scaler, wherever in the tree it is."""
    found = _nodes_in(opt_state, State)
    if len(found) != 1:
        raise ValueError(
            "Expected the state of an optimizer that is wrapped in halfstep.jax.loss_scaled once. "
            f"Received: a {type(opt_state).__name__} that holds {len(found)} loss scalers"
        )
    return State(*jax.tree.leaves(found[0]))  # Flax NNX boxes each leaf.


def _live_scale(opt_state: optax.OptState) -> jax.Array:
    """The scale, unless it would become a constant of a compiled function."""
    scale = _scaler(opt_state).scale
    if arrays.is_frozen(scale):
        raise ValueError(
            "The loss scale would be frozen at its present value, because `opt_state` is a "
            "constant of the function being traced. Make it an argument of the jitted function."
        )
    return scale


def _refuse_outer_wrappers(opt_state: optax.OptState) -> None:
    """These keep `loss_scaled` from seeing an overflow, or from acting on it."""
    for kind, name in _WRAPPERS_THAT_HIDE_OVERFLOWS.items():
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
        split = Weights(params) if holds_more_than_weights(params) else None

        def scaled(weights: PyTree) -> PyTree:
            whole = split.whole(weights) if split else weights
            value = fun(whole, *args, **kwargs)
            loss = value[0] if has_aux else value
            return scale_loss(loss, opt_state), value

        weights = split.of(params) if split else params
        grads, value = jax.grad(scaled, has_aux=True)(weights)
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
    states = _nodes_in(opt_state, LossScaledState)
    usage = states[0].usage if states else None
    if usage is None:
        usage = Usage(scaled=True)
    return usage.watch.status(jax.device_get(scaler))
