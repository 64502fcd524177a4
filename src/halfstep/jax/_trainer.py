"""The trainer: one compiled step for a loss function and an Optax optimizer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from halfstep import _front_ends
from halfstep._arrays.jax import PyTree
from halfstep.core import checks, settings
from halfstep.core.rules import Rule
from halfstep.core.sam import SAM
from halfstep.diagnosis import carrying
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.jax import _precision, _transform
from halfstep.jax._following import Follower, Training
from halfstep.jax._function_model import FunctionModel
from halfstep.jax._layout import Layout
from halfstep.jax._model import Carry, split_key
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._precision import TO_TRY, Mixing
from halfstep.jax._probe import ModelProbe
from halfstep.jax._programs import Programs
from halfstep.jax._repaired import Function, plan_in
from halfstep.jax._runner import Runner
from halfstep.jax._weights import check_weights
from halfstep.step.engine import Batch
from halfstep.step.repeatable import Undo

if TYPE_CHECKING:
    import keras

    from halfstep.jax._from_keras import KerasTrainer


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
        heal: Repair the function whenever float16 fails, or is wrong, where float32 is not.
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
        if dtype is not None and jnp.dtype(dtype) == jnp.float32:
            dtype = None
        model = FunctionModel(loss_fn, params, optimizer, has_aux, dtype)
        model.weight_fn = checks.function("weight_fn", weight_fn)
        super().__init__(settings.choose_rule(rule), options, shard_optimizer_state)
        self._function = model
        self._inner_plan = plan_in(loss_fn) | plan_in(params)  # These apply it themselves.
        self._plan = self._inner_plan
        self._plan_told_of = plan_in(params)  # The last that the user knows how to serve with.
        self._has_told_of_checkpoints = False
        self._programs = Programs()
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

        return KerasTrainer(model, **options)

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        """What `from_keras` returns counts as a `Trainer`. The two share their base."""
        if cls is Trainer and Runner in other.__bases__:
            return True
        return NotImplemented

    def _probe(self) -> ModelProbe:
        function = self._function
        key = self._run.carry.key
        if key is not None:
            key = split_key(key).for_this_step  # The step that failed has been rewound.
        probe = ModelProbe(
            self._whole_params(), function.loss_fn, function.mixing, state=self.state, key=key
        )
        probe.programs = self._programs
        probe.mesh = self._run.layout.mesh
        return probe

    def _halfstep_plan(self) -> Plan:
        return self._plan

    def _apply(self, plan: Plan) -> Undo:
        before = self._function.mixing
        inner = self._inner_plan.treatments
        added = {}
        for layer, treatment in plan.treatments.items():
            if treatment > inner.get(layer, Treatment.AS_IT_IS):
                added[layer] = treatment
        self._mix(before.keeping(Plan.of(added)))
        return lambda: self._mix(before)

    def _halfstep_follower(self, function: Function) -> Function:
        """What `repair(function, trainer)` returns."""
        if not callable(function) or _front_ends.name_for(function) != "jax":
            raise TypeError(
                "Only a JAX function or module can follow a trainer. For anything else, pass "
                f"halfstep.plan_of(trainer). Received: a {type(function).__name__}"
            )
        follower = Follower(self._training, self._options.heal)
        return _precision.rewritten(function, follower, "halfstep.repair(model.apply, trainer)")

    def _training(self) -> Training:
        mixing = self._function.mixing if self._function.autocasts else TO_TRY
        return Training(
            mixing=mixing.keeping(self._plan),
            carry=self._run.carry,
            updates=self._updates,
            seems_to_diverge=self._supervisor.healer.seems_to_diverge,
        )

    def _advise_on_serving(self) -> str:
        plan = self._halfstep_plan()
        self._plan_told_of = plan
        return (
            "To evaluate your own function on the trainer's params, call "
            "`predict = halfstep.repair(predict, trainer)`. A file of them does "
            "not hold the repair, so to serve from one, "
            f"{carrying.how_to_apply_again(plan, 'predict', owner='trainer')}."
        )

    def _mix(self, mixing: Mixing) -> None:
        self._function.mixing = mixing
        self._plan = self._inner_plan | mixing.plan

    def _halfstep_subject(self) -> tuple[PyTree, ...]:
        """What `diagnose` is to try."""
        return self._whole_params(), self._function.mixed_loss_fn, self.state, self._run.carry.key

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as a pytree of sharded arrays that Orbax can save."""
        stored = super().state_dict()
        # One more entry would keep Orbax from restoring such a trainer's earlier checkpoints.
        is_plan_left_out = bool(self._inner_plan.layers) and "healing" not in stored
        if is_plan_left_out and not self._has_told_of_checkpoints:
            self._has_told_of_checkpoints = True
            carrying.tell_of_saving(
                "trainer's loss function",
                "A trainer without heal=True leaves it out of its checkpoints. Resume with the "
                "same repaired function, or else "
                f"{carrying.how_to_apply_again(self._inner_plan, 'trainer')}.",
            )
        return stored

    def _whole_params(self) -> PyTree:
        return self._function.weights.whole(self._run.carry.params)

    @property
    def params(self) -> PyTree:
        """The current parameters. They hold no repair, and a warning says so once for each plan."""
        if self._halfstep_plan() != self._plan_told_of:
            carrying.tell_of_saving("trainer", self._advise_on_serving())
        return self._whole_params()

    @params.setter
    def params(self, params: PyTree) -> None:
        self._replace(params=self._function.weights.of(params))
        if self._check_budget.spend():  # A loop may project its weights after every step.
            self._supervisor.healer.check_next()
