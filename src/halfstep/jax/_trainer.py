"""The trainer: one compiled step for a loss function and an Optax optimizer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from halfstep._arrays.jax import PyTree
from halfstep.core import checks, settings
from halfstep.core.rules import Rule
from halfstep.core.sam import SAM
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT
from halfstep.jax import _transform
from halfstep.jax._engine import Carry, Model
from halfstep.jax._layout import Layout
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._precision import Mixing
from halfstep.jax._probe import ModelProbe
from halfstep.jax._runner import Runner
from halfstep.jax._weights import Weights, check_weights
from halfstep.step.engine import Batch, Logs
from halfstep.step.repeatable import Undo

if TYPE_CHECKING:
    import keras

    from halfstep.jax._from_keras import KerasTrainer


class _Function(Model):
    """A loss function and an Optax optimizer."""

    def __init__(
        self,
        loss_fn: Callable[..., PyTree],
        params: PyTree,
        optimizer: optax.GradientTransformation,
        has_aux: bool,
        dtype: jax.typing.DTypeLike | None,
    ) -> None:
        self.mixing, self._autocasts = Mixing.in_dtype(dtype), dtype is not None
        self.loss_fn, self._has_aux = loss_fn, has_aux
        self.optimizer = _transform.with_extra_args(optimizer)
        self.weights = Weights(params)

    @property
    def mixed_loss_fn(self) -> Callable[..., PyTree]:
        is_rewritten = self._autocasts or self.mixing.float32
        return self.mixing.of(self.loss_fn) if is_rewritten else self.loss_fn

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        mixing, self.mixing = self.mixing, self.mixing._replace(float32=(ROOT,))
        try:
            yield
        finally:
            self.mixing = mixing

    def forward(
        self, params: PyTree, state: PyTree, batch: Batch, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree, Logs]:
        given = {name: x for name, x in (("state", state), ("key", key)) if x is not None}
        result = self.mixed_loss_fn(self.weights.whole(params), batch, **given)
        expected = ["loss", *["state"] * (state is not None), *["logs"] * self._has_aux]
        values = result if isinstance(result, tuple) else (result,)
        if len(values) != len(expected):
            raise ValueError(
                f"`loss_fn` must return {', '.join(expected)}, given the trainer's `state` and "
                f"`has_aux`. Received: {len(values)} values"
            )
        named = dict(zip(expected, values, strict=True))
        if not isinstance(logs := named.get("logs", {}), dict):
            raise TypeError(
                f"With has_aux=True, `loss_fn` must return a dict last. Received: {logs}"
            )
        return named["loss"], named.get("state"), logs

    def update(
        self, grads: PyTree, slots: PyTree, params: PyTree, loss: jax.Array
    ) -> tuple[PyTree, PyTree]:
        updates, slots = self.optimizer.update(grads, slots, params, value=loss)
        return optax.apply_updates(params, updates), slots


class Trainer(Runner):
    """One compiled, loss-scaled training step. The loop around it is yours.

    The trainer copies the arrays that it is given, and donates its own to each step. Arrays read
    from it are valid until the next step: copy those that you keep.

    Args:
        loss_fn: `loss_fn(params, batch) -> loss`, the mean over the batch. Without `dtype` it does
            its own casts. With `state` it takes `state=` and returns `(loss, state)`. With `key` it
            takes `key=`. With `has_aux` it returns a dict to log, last.
        params: A pytree. Its floating-point arrays are trained, and keep their shardings.
        optimizer: A plain Optax transformation, with any clipping chained in.
        state: Mutable model state, such as BatchNorm statistics. A skipped step leaves it alone.
        key: A random key, split at each step. Retries and both SAM passes get the same one.
        has_aux: Whether `loss_fn` returns a dict to log.
        rule: How the scale moves; `halfstep.Adaptive()` by default.
        sam: Train with sharpness-aware minimization.
        retries: How often to run a batch again, at a lower scale, if it overflows.
        heal: Repair the function whenever float16 fails on a batch that float32 can train on.
        accumulation_steps: Split each batch into this many micro-batches.
        weight_fn: `weight_fn(micro_batch)` counts what its loss is a mean over, such as its
            tokens. The update is then that of the whole batch. By default, rows.
        dtype: `jnp.float16` or `jnp.bfloat16` runs a float32 `loss_fn` under `autocast`.
        batch_sharding: How to split batches across devices. By default, along the axis of the
            parameters' mesh that is called "data" or "batch", or else along its first.
        shard_optimizer_state: Split the optimizer's slots across the data-parallel devices.
    """

    def __init__(
        self,
        loss_fn: Callable[..., PyTree],
        params: PyTree,
        optimizer: optax.GradientTransformation,
        *,
        state: PyTree = None,
        key: jax.Array | None = None,
        has_aux: bool = False,
        rule: Rule | None = None,
        sam: SAM | None = None,
        retries: int = 0,
        heal: bool = False,
        accumulation_steps: int = 1,
        weight_fn: Callable[[Batch], jax.Array | float] | None = None,
        dtype: jax.typing.DTypeLike | None = None,
        batch_sharding: NamedSharding | None = None,
        shard_optimizer_state: bool = False,
    ) -> None:
        options = settings.StepOptions(sam, retries, accumulation_steps, heal)
        dtype = None if dtype is None or jnp.dtype(dtype) == jnp.float32 else dtype
        model = self._function = _Function(loss_fn, params, optimizer, has_aux, dtype)
        self._compiled_probes: dict[object, Callable[..., PyTree]] = {}
        model.weight_fn = checks.function("weight_fn", weight_fn)
        super().__init__(settings.choose_rule(rule), options, shard_optimizer_state)
        if state is not None:
            monitor = self._supervisor.monitor
            monitor.advice = monitor.advice._replace(diagnose="halfstep.diagnose(trainer, batch)")
        weights = model.weights.of(params)
        if not jax.tree.leaves(weights):
            raise ValueError(
                f"`params` holds no floating-point array to train. Received: {params!r}"
            )
        check_weights(weights)

        def init(weights: PyTree) -> LossScaledState:
            return _transform.start(self._rule, model.optimizer.init(weights))

        layout = Layout(weights, batch_sharding)
        weights = layout.own(weights, layout.params)
        shapes = jax.eval_shape(init, weights)
        slots = self._slot_shardings(layout, layout.like_params(shapes, weights), shapes)
        opt_state = jax.jit(init, out_shardings=slots)(weights)
        self._settle(model, layout, Carry(weights, opt_state, state, key), slots)

    @staticmethod
    def from_keras(model: "keras.Model", **options: Any) -> "KerasTrainer":
        """A trainer for a Keras model on the JAX backend: its loss, metrics, optimizer and state.

        A batch is `(x, y)` or `(x, y, sample_weight)`. The options are `rule`, `sam`, `retries`,
        `heal`, `accumulation_steps`, `weight_fn` and `shard_optimizer_state`. The first four
        default to the model's.
        """
        from halfstep.jax._from_keras import KerasTrainer

        Trainer.register(KerasTrainer)  # It is a Trainer in all but how it is made.
        return KerasTrainer(model, **options)

    def _probe(self) -> ModelProbe:
        function, key = self._function, self._run.carry.key
        key = None if key is None else jax.random.split(key)[1]  # That of the step that failed.
        probe = ModelProbe(
            self.params, function.loss_fn, function.mixing, state=self.state, key=key
        )
        probe.jitted, probe.mesh = self._compiled_probes, self._run.layout.mesh
        return probe

    def _apply(self, plan: Plan) -> Undo:
        before = self._function.mixing
        self._mix(before.keeping(plan.layers))
        return lambda: self._mix(before)

    def _mix(self, mixing: Mixing) -> None:
        self._function.mixing = mixing
        self._compiled_probes.clear()

    def _halfstep_subject(self) -> tuple[PyTree, ...]:
        """What `diagnose` is to try."""
        return self.params, self._function.mixed_loss_fn, self.state, self._run.carry.key

    @property
    def params(self) -> PyTree:
        """The current parameters."""
        return self._function.weights.whole(self._run.carry.params)

    @params.setter
    def params(self, params: PyTree) -> None:
        self._replace(params=self._function.weights.of(params))
