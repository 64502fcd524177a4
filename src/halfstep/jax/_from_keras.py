"""The trainer for a Keras model. The one place where one front end reads another."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
from halfstep.diagnosis.trace import Probe
from halfstep.jax._compiled import Compiled
from halfstep.jax._engine import Carry, Model
from halfstep.jax._layout import Layout
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._runner import Runner
from halfstep.step.engine import Batch, Logs
from halfstep.step.repeatable import Undo

with _extras.frameworks_for("jax.Trainer.from_keras"):
    import keras

    from halfstep.keras import _compat, _metrics, _policies, _precision, _probe
    from halfstep.keras._engine import has_own_step
    from halfstep.keras._optimizer import wrapped
    from halfstep.keras._scaler import is_overwritten
    from halfstep.keras._state import seeds_of


class _State(NamedTuple):
    weights: list[jax.Array]  # The non-trainable ones.
    seeds: list[jax.Array]
    metrics: list[jax.Array]


def _values(variables: PyTree) -> PyTree:
    return jax.tree.map(lambda v: v.value, variables, is_leaf=_is_variable)


def _is_variable(node: object) -> bool:
    return isinstance(node, keras.Variable)


def _pairs(variables: PyTree, values: PyTree) -> list[tuple[Any, Any]]:
    flat = jax.tree.leaves(variables, is_leaf=_is_variable)
    return list(zip(flat, jax.tree.leaves(values), strict=True))


class _KerasModel(Model):
    """A Keras model and its inner optimizer, as pure functions of their variables' values."""

    def __init__(self, model: keras.Model, optimizer: keras.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self.trainable = model.trainable_variables
        self.has_overwritten = any(map(is_overwritten, self.trainable))
        self.state = _State(model.non_trainable_weights, seeds_of(model), model.metrics_variables)

    def _scope(self, params: PyTree, state: _State) -> PyTree:
        mapping = _pairs((self.trainable, self.state), (params, state))
        return keras.StatelessScope(mapping, collect_losses=True)

    def run(
        self, params: PyTree, state: _State, batch: Batch, training: bool
    ) -> tuple[PyTree, _State]:
        model = self._model
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        with self._scope(params, state):
            y_pred = model(x, training=training)
            loss = _compat.compute_loss(model, x, y, y_pred, weight, training)
            size = len(jax.tree.leaves(x)[0])
            _compat.loss_tracker(model).update_state(loss, sample_weight=size)
            model.compute_metrics(x, y, y_pred, weight)
            return loss, _values(self.state)

    def predict(self, params: PyTree, state: _State, x: PyTree) -> tuple[PyTree, _State]:
        with self._scope(params, state):
            return self._model(x, training=False), _values(self.state)

    def forward(
        self, params: PyTree, state: _State, batch: Batch, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree, Logs]:
        return *self.run(params, state, batch, training=True), {}

    def update(
        self, grads: PyTree, slots: PyTree, params: PyTree, loss: jax.Array
    ) -> tuple[PyTree, PyTree]:
        return self._optimizer.stateless_apply(slots, grads, params)

    def commit(self, old: _State, new: _State, applied: Scalar, loss_finite: Scalar) -> _State:
        counts = _metrics.step_counts(new.metrics, loss_finite, applied)
        metrics = jax.tree.map(functools.partial(jnp.where, counts), new.metrics, old.metrics)
        return _State(arrays.keep_finite_if(applied, old.weights, new.weights), new.seeds, metrics)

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
        return [None if is_overwritten(v) else x for v, x in zip(self.trainable, tree, strict=True)]

    def merge(self, differentiated: PyTree, tree: PyTree) -> PyTree:
        return [y if x is None else x for x, y in zip(differentiated, tree, strict=True)]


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
        self._keras_model, self._weight_fn = model, checks.function("weight_fn", weight_fn)
        self._distribution = keras.distribution.distribution()
        optimizer = model.optimizer if model.compiled else None
        self._wrapper = optimizer and wrapped(optimizer, rule)
        saved = self._wrapper and self._wrapper.scaler.options
        super().__init__(
            settings.choose_rule(rule or (self._wrapper and self._wrapper.rule)),
            dataclasses.replace(saved or settings.StepOptions(), **options),
            shard_optimizer_state,
        )
        self._complete = False
        self._supervisor.monitor.advice = alarms.FROM_KERAS
        if model.built:
            self._read_model()

    def _read_model(self, kept: Carry | None = None) -> None:
        """Take the state from the model's variables, or from `kept` where that has it."""
        model, wrapper = self._keras_model, self._wrapper
        scaler, inner, slots = machine.start(self._rule), None, []
        if wrapper:
            wrapper.build(model.trainable_variables)
            inner, saved = wrapper.inner_optimizer, wrapper.scaler.host_state()
            slots = _values(inner.variables)
            if self._rule == wrapper.rule or saved.applied + saved.skipped:
                scaler = machine.adopt(self._rule, saved)
        adapter = self._adapter = _KerasModel(model, inner)
        adapter.weight_fn = self._weight_fn
        opt_state = LossScaledState(arrays.as_arrays(scaler), slots)
        carry = Carry(_values(adapter.trainable), opt_state, _values(adapter.state), None)
        if kept is not None:
            carry = kept._replace(state=kept.state._replace(metrics=carry.state.metrics))
        batch_sharding = self._distribution and NamedSharding(
            self._distribution.device_mesh.backend_mesh,
            PartitionSpec(self._distribution.batch_dim_name),
        )
        layout = Layout(carry.params, batch_sharding)
        shardings = self._slot_shardings(layout, layout.of(opt_state), opt_state)
        self._settle(adapter, layout, carry, shardings)
        self._compile_inference()

    def _compile_inference(self) -> None:
        adapter, layout = self._adapter, self._run.layout
        self._evaluate = Compiled(
            lambda c, batch: adapter.run(c[0], c[1], batch, training=False)[1],
            layout.mesh,
            warn=False,
            out_shardings=self._run.shardings.state,
        )
        self._predict = Compiled(
            lambda c, x: adapter.predict(c[0], c[1], x),
            layout.mesh,
            warn=False,
            out_shardings=(None, self._run.shardings.state),
        )

    def _build(self, batch: Batch) -> None:
        """Create the metrics, and the model's weights if need be, for batches like this one."""
        if self._complete:
            return
        if not self._keras_model.compiled:
            raise ValueError("The model has no loss. Call `model.compile` before `from_keras`.")
        with self._distribution.scope() if self._distribution else contextlib.nullcontext():
            _compat.build_for(self._keras_model, batch)
            self._read_model(self._placed.carry if self._placed else None)
        self._complete = True

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """As `Trainer.step`. `loss` is this batch's; the metrics run on until `reset_metrics`."""
        self._build(batch)
        if not self._wrapper:
            raise ValueError("The model has no optimizer. Pass one to `model.compile`.")
        return super().step(batch)

    def evaluate(self, batches: Batch) -> dict[str, float]:
        """The loss and metrics over one batch, given as a tuple, or over an iterable of batches."""
        state = None
        for batch in _each(batches):
            self._build(batch)
            state = state or self._with_new_metrics()
            state = self._evaluate(
                (self._run.carry.params, state), self._run.layout.put_batch(batch)
            )
        if state is None:
            raise ValueError("`evaluate` received no batches.")
        return jax.tree.map(_to_python, self._adapter.logs(state))

    def predict(self, x: PyTree) -> PyTree:
        """The model's outputs for one batch of inputs, in inference mode."""
        if self._placed is None:
            self._keras_model.compute_output_spec(jax.tree.map(_symbolic, x))
            self._read_model()
        carry = self._run.carry
        y, state = self._predict((carry.params, carry.state), self._run.layout.put_batch(x))
        self._run.carry = carry._replace(state=carry.state._replace(seeds=state.seeds))
        return y

    @property
    def metrics(self) -> dict[str, float]:
        """The mean loss and the metrics over the steps since `reset_metrics`."""
        return jax.tree.map(_to_python, self._adapter.logs(self._run.carry.state))

    def _with_new_metrics(self) -> _State:
        variables, state = self._adapter.state.metrics, self._run.carry.state
        with keras.StatelessScope(_pairs(variables, state.metrics)):
            self._keras_model.reset_metrics()
            blank = _values(variables)
        return state._replace(
            metrics=self._run.layout.own(blank, self._run.shardings.state.metrics)
        )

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
        return {**super().state_dict(), "state": {"weights": state.weights, "seeds": state.seeds}}

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Resume from `state_dict`. The running metrics stay as they are."""
        content = formats.JAX_TRAINER.read(state_dict)
        state = self._run.carry.state._replace(**content.get("state", {}))
        self._replace(params=content.get("params"), opt_state=content.get("opt_state"), state=state)
        self._load_healing(content)

    def _probe(self) -> Probe:
        self.sync()
        return _probe.of_float16_model(self._keras_model)

    def _apply(self, plan: Plan) -> Undo:
        undo_plan = _precision.apply(self._keras_model, plan)
        self._compile_inference()

        def undo() -> None:
            undo_plan()
            self._compile_inference()

        return undo

    def _halfstep_subject(self) -> tuple[PyTree, ...]:
        """What `diagnose` is to try."""
        self.sync()
        return self._keras_model, None, None, None

    def sync(self) -> None:
        """Write the weights, metrics and optimizer state back into the Keras model."""
        adapter, carry, wrapper = self._adapter, self._run.carry, self._wrapper
        pairs = _pairs((adapter.trainable, adapter.state), (carry.params, carry.state))
        if wrapper:
            pairs += _pairs(wrapper.inner_optimizer.variables, carry.opt_state.inner_state)
            scaler = self._run.read_scaler()
            wrapper.scaler.adopt(scaler, self._rule)
            if hasattr(stock := self._keras_model.optimizer, "dynamic_scale"):
                stock.dynamic_scale.assign(scaler.scale)
                stock.step_counter.assign(scaler.calm)
        for variable, value in pairs:
            variable.assign(jax.device_put(jnp.copy(value), variable.value.sharding))


def _each(batches: Batch) -> Iterator[Any]:
    if isinstance(batches, tuple):
        return iter([batches])
    if isinstance(batches, keras.utils.PyDataset):
        return (batches[i] for i in range(len(batches)))
    return iter(batches)


def _symbolic(x: PyTree) -> PyTree:
    return keras.KerasTensor(x.shape, x.dtype)


def _to_python(x: PyTree) -> PyTree:
    return jax.device_get(x).tolist()
