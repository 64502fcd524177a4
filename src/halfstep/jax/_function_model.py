"""A loss function and an Optax optimizer, as the model of a compiled step."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import optax

from halfstep._arrays.jax import PyTree
from halfstep.jax import _transform
from halfstep.jax._model import Model
from halfstep.jax._precision import Mixing
from halfstep.jax._weights import Weights
from halfstep.step.engine import Batch, Logs


class FunctionModel(Model):
    """The arguments are those of `Trainer`. With no `dtype`, the function does its own casts."""

    def __init__(
        self,
        loss_fn: Callable[..., PyTree],
        params: PyTree,
        optimizer: optax.GradientTransformation,
        has_aux: bool,
        dtype: jax.typing.DTypeLike | None,
    ) -> None:
        self.loss_fn = loss_fn
        self.mixing = Mixing.in_dtype(dtype)
        self.optimizer = _transform.with_extra_args(optimizer)
        self.weights = Weights(params)
        self.autocasts = dtype is not None
        self._has_aux = has_aux

    @property
    def mixed_loss_fn(self) -> Callable[..., PyTree]:
        """The loss function under autocast, with any repairs."""
        is_rewritten = self.autocasts or self.mixing.plan.layers
        return self.mixing.of(self.loss_fn) if is_rewritten else self.loss_fn

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        before = self.mixing
        self.mixing = before.in_float32()
        try:
            yield
        finally:
            self.mixing = before

    def forward(
        self, params: PyTree, state: PyTree, batch: Batch, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree, Logs]:
        extra_arguments = {}
        if state is not None:
            extra_arguments["state"] = state
        if key is not None:
            extra_arguments["key"] = key
        result = self.mixed_loss_fn(self.weights.whole(params), batch, **extra_arguments)
        return self._unpacked(result, has_state=state is not None)

    def _unpacked(self, result: PyTree, has_state: bool) -> tuple[jax.Array, PyTree, Logs]:
        """The loss, the state and the logs, from what the function returned."""
        expected = ["loss"]
        if has_state:
            expected.append("state")
        if self._has_aux:
            expected.append("logs")
        values = result if isinstance(result, tuple) else (result,)
        if len(values) != len(expected):
            raise ValueError(
                f"`loss_fn` must return {', '.join(expected)}, given the trainer's `state` and "
                f"`has_aux`. Received: {len(values)} values"
            )
        named = dict(zip(expected, values, strict=True))
        logs = named.get("logs", {})
        if not isinstance(logs, dict):
            raise TypeError(
                f"With has_aux=True, `loss_fn` must return a dict last. Received: {logs}"
            )
        return named["loss"], named.get("state"), logs

    def update(
        self, grads: PyTree, slots: PyTree, params: PyTree, loss: jax.Array
    ) -> tuple[PyTree, PyTree]:
        updates, slots = self.optimizer.update(grads, slots, params, value=loss)
        return optax.apply_updates(params, updates), slots
