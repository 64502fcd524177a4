"""The trainer for a Keras model. The one place where one front end reads another."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from halfstep import _extras
from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core import alarms, checks, formats, machine, settings
from halfstep.core.rules import Rule
from halfstep.core.state import Scalar
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe, Trace, Weight
from halfstep.jax import _stored
from halfstep.jax._compiled import Compiled
from halfstep.jax._layout import Layout
from halfstep.jax._model import Carry, Model
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._runner import Runner
from halfstep.step.calls import Answer, AnsweringCall
from halfstep.step.engine import Batch, Logs
from halfstep.step.masks import Masks
from halfstep.step.repeatable import Undo

with _extras.frameworks_for("jax.Trainer.from_keras"):
    import keras

    from halfstep.keras import (
        _compat,
        _compiled,
        _measuring,
        _metrics,
        _policies,
        _precision,
        _probe,
        _telling,
    )
    from halfstep.keras._answers import has_finite_scores
    from halfstep.keras._computations import Computation, Evaluation, GivenLoss, Outputs, floats_in
    from halfstep.keras._engine import has_own_step
    from halfstep.keras._extra_checks import ExtraChecks
    from halfstep.keras._inference import LoopHealer
    from halfstep.keras._masks import are_masks
    from halfstep.keras._models import Models
    from halfstep.keras._optimizer import LossScaleOptimizer, wrapped
    from halfstep.keras._repeatable import in_rows
    from halfstep.keras._scaler import is_overwritten
    from halfstep.keras._state import seeds_of


class _State(NamedTuple):
    """A Keras model's variables besides the trained ones, or their values."""

    weights: list[jax.Array]  # The non-trainable ones.
    seeds: list[jax.Array]
    metrics: list[jax.Array]


def _values(variables: PyTree) -> PyTree:
    return jax.tree.map(lambda v: v.value, variables, is_leaf=_is_variable)


def _is_variable(node: object) -> bool:
    return isinstance(node, keras.Variable)


def _pairs(variables: PyTree, values: PyTree) -> list[tuple[Any, Any]]:
    """Each variable with its value, from two trees of one shape."""
    flat = jax.tree.leaves(variables, is_leaf=_is_variable)
    return list(zip(flat, jax.tree.leaves(values), strict=True))


class _KerasModel(Model):
    """A Keras model and its inner optimizer, as pure functions of their variables' values."""

    def __init__(self, model: keras.Model, optimizer: keras.Optimizer) -> None:
        self._model = model
        self._optimizer = optimizer
        self.trainable = model.trainable_variables
        self.has_overwritten = any(map(is_overwritten, self.trainable))
        self.state = _State(model.non_trainable_weights, seeds_of(model), model.metrics_variables)

    def _scope(self, params: PyTree, state: _State) -> keras.StatelessScope:
        mapping = _pairs((self.trainable, self.state), (params, state))
        return keras.StatelessScope(mapping, collect_losses=True)

    def _loss(
        self, params: PyTree, state: _State, batch: Batch, training: bool
    ) -> tuple[jax.Array, _State]:
        """The loss, and the state with the batch in its metrics."""
        model = self._model
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        with self._scope(params, state):
            y_pred = model(x, training=training)
            loss = _compat.compute_loss(model, x, y, y_pred, weight, training)
            rows = len(jax.tree.leaves(x)[0])
            _compat.loss_tracker(model).update_state(loss, sample_weight=rows)
            model.compute_metrics(x, y, y_pred, weight)
            return loss, _values(self.state)

    def evaluate(
        self, params_and_state: tuple[PyTree, _State], batch: Batch
    ) -> tuple[jax.Array, _State]:
        """The loss in inference mode, and the state with the batch in its metrics."""
        return self._loss(*params_and_state, batch, training=False)

    def predict(self, params_and_state: tuple[PyTree, _State], x: PyTree) -> tuple[PyTree, _State]:
        """The outputs in inference mode, and the state after them."""
        with self._scope(*params_and_state):
            outputs = self._model(x, training=False)
            return outputs, _values(self.state)

    def forward(
        self, params: PyTree, state: _State, batch: Batch, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree, Logs]:
        loss, state = self._loss(params, state, batch, training=True)
        return loss, state, {}

    def update(
        self, grads: PyTree, slots: PyTree, params: PyTree, loss: jax.Array
    ) -> tuple[PyTree, PyTree]:
        return self._optimizer.stateless_apply(slots, grads, params)

    def commit(self, old: _State, new: _State, applied: Scalar, loss_finite: Scalar) -> _State:
        counts = _metrics.step_counts(new.metrics, loss_finite, applied)
        metrics = jax.tree.map(functools.partial(jnp.where, counts), new.metrics, old.metrics)
        weights = arrays.keep_finite_if(applied, old.weights, new.weights)
        return _State(weights, new.seeds, metrics)

    def seeds_in(self, state: _State) -> PyTree:
        return state.seeds

    def with_seeds(self, state: _State, seeds: PyTree) -> _State:
        return state._replace(seeds=seeds)

    def in_float32(self) -> contextlib.AbstractContextManager[object]:
        return _policies.in_float32(self._model)

    def logs(self, state: _State) -> Logs:
        with keras.StatelessScope(_pairs(self.state.metrics, state.metrics)):
            return _metrics.results(self._model)

    def differentiated(self, tree: PyTree) -> PyTree:
        pairs = zip(self.trainable, tree, strict=True)
        return [None if is_overwritten(variable) else leaf for variable, leaf in pairs]

    def merge(self, differentiated: PyTree, tree: PyTree) -> PyTree:
        pairs = zip(differentiated, tree, strict=True)
        return [fallback if leaf is None else leaf for leaf, fallback in pairs]


class _Probe(_probe.KerasProbe):
    """Reads the trainer's values, since the model keeps its old ones until `sync`."""

    follows_other_models = False  # The trainer's checkpoints hold the plan of one model.

    def __init__(
        self, computation: Computation, values: Callable[[], keras.StatelessScope]
    ) -> None:
        super().__init__(computation)
        self._values = values

    def weights(self) -> Iterator[Weight]:
        with self._values():
            return iter(list(super().weights()))

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        with self._values():
            super().run(batch, trace, plan)


class _Call(AnsweringCall):
    """An evaluation or a prediction. It is a pure function, so there is nothing to rewind."""

    def __init__(
        self,
        batch: Batch,
        run: Callable[[bool], tuple[PyTree, _State]],
        probe: Callable[[], Probe],
        models: Models,
        masks: Masks,
    ) -> None:
        self.batch = batch
        self._run = run
        self._probe = probe
        self._models = models
        self._masks = masks

    def attempt(self, float32: bool = False) -> Answer:
        outputs, state = self._run(float32)
        return Answer((outputs, state), self._are_finite(floats_in(outputs), float32))

    def _are_finite(self, outputs: list[jax.Array], float32: bool) -> bool:
        if not outputs:
            return float32 or has_finite_scores(self)
        if _measuring.are_finite(outputs):
            return True
        if float32:
            return _measuring.hold_only_masks(outputs)
        return are_masks(outputs, self._masks, lambda: floats_in(self._run(True)[0]))

    def rewind(self) -> None:
        pass

    def micro_batches(self, pieces: int) -> list[Batch]:
        return in_rows(self.batch, pieces)

    def probe(self) -> Probe:
        return self._probe()

    def plan(self) -> Plan:
        return self._models.plan()

    def plan_with_full_range(self) -> Plan:
        return self._models.plan_with_full_range()

    def repair(self, plan: Plan) -> Undo:
        return self._models.apply(plan)


class _EvaluationCall(_Call):
    """It has also failed if it breaks a metric that float32 leaves finite."""

    def __init__(
        self,
        batch: Batch,
        run: Callable[[bool], tuple[PyTree, _State]],
        probe: Callable[[], Probe],
        models: Models,
        metrics_before: list[jax.Array],
    ) -> None:
        super().__init__(batch, run, probe, models, Masks())
        self._metrics_before = metrics_before

    def attempt(self, float32: bool = False) -> Answer:
        answer = super().attempt(float32)
        if float32 or not answer.is_finite:
            return answer
        _, state = cast(tuple[PyTree, _State], answer.value)
        broken = _places_not_finite(state.metrics)
        if broken:
            broken -= _places_not_finite(self._metrics_before)
        if broken:
            broken -= _places_not_finite(self._run(True)[1].metrics)
        return answer._replace(is_finite=not broken)


def _places_not_finite(values: list[jax.Array]) -> set[int]:
    return {place for place, value in enumerate(values) if not _measuring.are_finite([value])}


def _check_model(model: keras.Model) -> None:
    """Refuse a model that the trainer cannot run."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: model={model!r}")
    if keras.backend.backend() != "jax":
        raise ValueError(
            f"Trainer.from_keras needs Keras on JAX, not on {keras.backend.backend()!r}. Set "
            "KERAS_BACKEND=jax, or use halfstep.keras.prepare."
        )
    if has_own_step(model):
        raise ValueError(
            "This model has its own train_step, which the trainer would not run. Move the "
            "custom loss into `compute_loss`, or use halfstep.keras.prepare and `fit`."
        )


class KerasTrainer(Runner):
    """What `Trainer.from_keras` returns. The model keeps its old values until `sync`."""

    def __init__(
        self,
        model: keras.Model,
        *,
        rule: Rule | None = None,
        weight_fn: Callable[[Batch], Scalar] | None = None,
        shard_optimizer_state: bool = False,
        **options: Any,
    ) -> None:
        _check_model(model)
        self._keras_model = model
        self._weight_fn = checks.function("weight_fn", weight_fn)
        self._distribution = keras.distribution.distribution()
        self._has_seen_batch = False
        self._wrapper: LossScaleOptimizer | None = None
        models_options = settings.StepOptions()
        if model.compiled and model.optimizer is not None:
            self._wrapper = wrapped(model.optimizer, rule)
            rule = rule or self._wrapper.rule
            models_options = self._wrapper.scaler.options or models_options
        super().__init__(
            settings.choose_rule(rule),
            dataclasses.replace(models_options, **options),
            shard_optimizer_state,
        )
        self._supervisor.monitor.advice = alarms.FROM_KERAS
        computations = {
            "train": GivenLoss(model, None),
            "test": Evaluation(model),
            "predict": Outputs(model),
        }
        self._probes = {
            step: _Probe(computation, self._present_values)
            for step, computation in computations.items()
        }
        self._masks = Masks()
        self._extra_checks = ExtraChecks()
        training_healer = self._supervisor.healer
        self._healers = {
            "test": LoopHealer("Evaluation", lambda: training_healer),
            "predict": LoopHealer("Prediction", lambda: training_healer),
        }
        _compiled.renew_with(model, self._forget_compiled)
        if model.built:
            self._read_model()

    def _forget_compiled(self) -> None:
        """The model's plan has changed."""
        if self._placed is not None:
            self._placed.steps = {}
            self._compile_inference()

    def _read_model(self, kept: Carry | None = None) -> None:
        """Take the state from the model's variables. With `kept`, take only the metrics there."""
        opt_state = self._read_optimizer()
        inner = self._wrapper.inner_optimizer if self._wrapper else None
        adapter = _KerasModel(self._keras_model, inner)
        adapter.weight_fn = self._weight_fn
        carry = Carry(_values(adapter.trainable), opt_state, _values(adapter.state), key=None)
        if kept is not None:
            carry = kept._replace(state=kept.state._replace(metrics=carry.state.metrics))
        layout = Layout(carry.params, self._batch_sharding())
        shardings = self._slot_shardings(layout, layout.of(opt_state), opt_state)
        self._adapter = adapter
        self._settle(adapter, layout, carry, shardings)
        self._compile_inference()

    def _read_optimizer(self) -> LossScaledState:
        """Its state. A scaler that has seen no step starts over if the rule is another."""
        wrapper = self._wrapper
        scaler = machine.start(self._rule)
        slots = []
        if wrapper is not None:
            wrapper.build(self._keras_model.trainable_variables)
            slots = _values(wrapper.inner_optimizer.variables)
            saved = wrapper.scaler.host_state()
            has_seen_steps = saved.applied + saved.skipped > 0
            if has_seen_steps or self._rule == wrapper.rule:
                scaler = machine.adopt(self._rule, saved)
        return LossScaledState(arrays.as_arrays(scaler), slots)

    def _batch_sharding(self) -> NamedSharding | None:
        if self._distribution is None:
            return None
        mesh = self._distribution.device_mesh.backend_mesh
        return NamedSharding(mesh, PartitionSpec(self._distribution.batch_dim_name))

    def _compile_inference(self) -> None:
        """Forget the functions. Each is made when it is first needed."""
        self._inference: dict[tuple[str, bool], Compiled] = {}

    def _inference_function(self, step: str, float32: bool) -> Compiled:
        """Each is of a new function. `jit` would reuse its traces of one that it has seen."""
        if (step, float32) not in self._inference:
            shardings = self._run.shardings.state
            method = _KerasModel.evaluate if step == "test" else _KerasModel.predict
            self._inference[step, float32] = Compiled(
                functools.partial(method, self._adapter),
                self._run.layout.mesh,
                warn=False,
                out_shardings=(None, shardings),
            )
        return self._inference[step, float32]

    def _infer(self, step: str, state: _State, batch: Batch) -> tuple[PyTree, _State]:
        """The outputs and the next state, for a batch that is healed if need be."""
        batch = self._run.layout.put_batch(batch)

        def run(float32: bool) -> tuple[PyTree, _State]:
            function = self._inference_function(step, float32)
            with self._adapter.in_float32() if float32 else contextlib.nullcontext():
                return function((self._run.carry.params, state), batch)

        if not self._options.heal:
            return run(float32=False)
        probe = functools.partial(self._checked_probe, step)
        models = self._probes[step].models
        if step == "test":
            call: _Call = _EvaluationCall(batch, run, probe, models, state.metrics)
        else:
            call = _Call(batch, run, probe, models, self._masks)
        return cast(tuple[PyTree, _State], self._healers[step].run(call))

    def _build(self, batch: Batch) -> None:
        """Create the metrics, and the model's weights if need be, for batches like this one."""
        if self._has_seen_batch:
            return
        if not self._keras_model.compiled:
            raise ValueError("The model has no loss. Call `model.compile` before `from_keras`.")
        with self._distribution.scope() if self._distribution else contextlib.nullcontext():
            _compat.build_for(self._keras_model, batch)
            self._read_model(self._placed.carry if self._placed else None)
        self._has_seen_batch = True

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """As `Trainer.step`. `loss` is this batch's; the metrics run on until `reset_metrics`."""
        self._build(batch)
        if not self._wrapper:
            raise ValueError("The model has no optimizer. Pass one to `model.compile`.")
        if self._options.heal and self._extra_checks.is_batch_due(batch):
            self._supervisor.healer.check_other_data()
        return super().step(batch)

    def evaluate(self, batches: Batch) -> dict[str, float]:
        """The loss and metrics over one batch, given as a tuple, or over an iterable of batches."""
        state = None
        for batch in _each(batches):
            self._build(batch)
            if state is None:
                state = self._with_new_metrics()
                if self._options.heal:
                    self._healers["test"].begin_loop(self._run.read_scaler().applied)
            _, state = self._infer("test", state, batch)
        if state is None:
            raise ValueError("`evaluate` received no batches.")
        return jax.tree.map(_to_python, self._adapter.logs(state))

    def predict(self, x: PyTree) -> PyTree:
        """The model's outputs for one batch of inputs, in inference mode."""
        if self._placed is None:
            self._keras_model.compute_output_spec(jax.tree.map(_symbolic, x))
            self._read_model()
        carry = self._run.carry
        y, state = self._infer("predict", carry.state, x)
        self._run.carry = carry._replace(state=carry.state._replace(seeds=state.seeds))
        return y

    @property
    def metrics(self) -> dict[str, float]:
        """The mean loss and the metrics over the steps since `reset_metrics`."""
        state = self._run.carry.state
        return jax.tree.map(_to_python, self._adapter.logs(state))

    def _with_new_metrics(self) -> _State:
        """The current state, with metrics that have seen nothing."""
        state = self._run.carry.state
        variables = self._adapter.state.metrics
        with keras.StatelessScope(_pairs(variables, state.metrics)):
            self._keras_model.reset_metrics()
            blank = _values(variables)
        metrics = self._run.layout.own(blank, self._run.shardings.state.metrics)
        return state._replace(metrics=metrics)

    def reset_metrics(self) -> None:
        """Start the running metrics afresh, as `fit` does at each epoch."""
        self._run.carry = self._run.carry._replace(state=self._with_new_metrics())

    @property
    def params(self) -> PyTree:
        """The values of the model's `trainable_variables`."""
        return self._run.carry.params

    @params.setter
    def params(self, params: PyTree) -> None:
        self._replace(params=list(params))

    def state_dict(self) -> dict[str, Any]:
        """As `Trainer.state_dict`, less the running metrics, which may not be built yet."""
        state = self._run.carry.state
        parts = super().state_dict()
        if "healing" not in parts:
            _telling.tell_of_values(self._keras_model)
        return {**parts, "state": {"weights": state.weights, "seeds": state.seeds}}

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Resume from `state_dict`. The running metrics stay as they are."""
        content = formats.JAX_TRAINER.read(state_dict)
        record = _stored.record_in(state_dict)
        state = self._run.carry.state._replace(**content.get("state", {}))
        opt_state = _stored.in_containers_of(self.opt_state, content.get("opt_state"))
        self._replace(params=content.get("params"), opt_state=opt_state, state=state)
        self._load_healing(record)

    def _probe(self) -> Probe:
        return self._checked_probe("train")

    def _checked_probe(self, step: str) -> Probe:
        _probe.require_float16(self._keras_model)
        return self._probes[step]

    def _present_values(self) -> keras.StatelessScope:
        """A block in which the model's variables have the trainer's values."""
        adapter = self._adapter
        carry = self._run.carry
        pairs = _pairs((adapter.trainable, adapter.state), (carry.params, carry.state))
        return keras.StatelessScope(pairs)

    def _plan_with_full_range(self) -> Plan:
        return self._probes["train"].models.plan_with_full_range()

    def _halfstep_plan(self) -> Plan:
        return _precision.current_plan(self._keras_model)

    def _apply(self, plan: Plan) -> Undo:
        return _precision.apply(self._keras_model, plan)

    def _halfstep_subject(self) -> tuple[PyTree, ...]:
        """What `diagnose` is to try."""
        self.sync()
        return self._keras_model, None, None, None

    def sync(self) -> None:
        """Write the weights, metrics and optimizer state back into the Keras model."""
        carry = self._run.carry
        adapter = self._adapter
        pairs = _pairs((adapter.trainable, adapter.state), (carry.params, carry.state))
        if self._wrapper is not None:
            pairs += _pairs(self._wrapper.inner_optimizer.variables, carry.opt_state.inner_state)
            scaler = self._run.read_scaler()
            self._wrapper.scaler.adopt(scaler, self._rule)
            compiled = self._keras_model.optimizer
            if hasattr(compiled, "dynamic_scale"):  # It may be the stock wrapper.
                compiled.dynamic_scale.assign(scaler.scale)
                compiled.step_counter.assign(scaler.calm)
        for variable, value in pairs:
            variable.assign(jax.device_put(jnp.copy(value), variable.value.sharding))


def _each(batches: Batch) -> Iterator[Any]:
    """A tuple is one batch. Anything else holds several."""
    if isinstance(batches, tuple):
        return iter([batches])
    if isinstance(batches, keras.utils.PyDataset):
        return (batches[i] for i in range(len(batches)))
    return iter(batches)


def _symbolic(x: jax.Array) -> keras.KerasTensor:
    return keras.KerasTensor(x.shape, x.dtype)


def _to_python(x: jax.Array) -> Any:
    return jax.device_get(x).tolist()
