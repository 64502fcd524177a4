"""Installs the optimizer in a model, and hooks the step program into the model's own methods."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
from keras import ops

from halfstep import _patching
from halfstep.core import alarms, machine, settings
from halfstep.core.rules import Rule
from halfstep.core.settings import StepOptions
from halfstep.keras import _compat, _others
from halfstep.keras._backends import FitAdapter, replicas, state
from halfstep.keras._compat import Method
from halfstep.keras._engine import has_own_step
from halfstep.keras._scaler import Scaler
from halfstep.keras._steps import TrainFunction
from halfstep.keras._usage import refusal
from halfstep.step.engine import SCALER_LOGS, Logs
from halfstep.step.healing import HEALED_STEPS

Wrap: TypeAlias = Callable[[keras.Optimizer, Rule | None], keras.Optimizer]
"""Gives halfstep's optimizer for any other. It is passed in, since its class uses this module."""

_HOOKS = "_halfstep_hooks"


def protect(model: keras.Model, wrap: Wrap, rule: Rule | None = None, **changes: Any) -> None:
    if model.compiled and model.optimizer is None and any(_others.held_by(model)):
        model.optimizer = keras.optimizers.SGD()  # It takes no step, and keeps the settings.
    if not model.compiled or model.optimizer is None:
        raise ValueError(
            "halfstep.keras.prepare needs a model with an optimizer. Call "
            "`model.compile(optimizer, loss)` first."
        )
    hooks = vars(model).get(_HOOKS)
    with replicas.variable_scope(model):
        optimizer = wrap(model.optimizer, rule or (hooks and hooks.scaler.rule))
        scaler = optimizer.scaler
        options = scaler.options or (hooks and hooks.scaler.options) or StepOptions()
        _check(model, options := dataclasses.replace(options, **changes))
        if rule is not None and settings.choose_rule(rule) != scaler.rule:
            old = scaler.host_state()
            scaler.adopt(old if old.applied + old.skipped else machine.start(rule), rule)
        others = _guard_others(model, optimizer, wrap, options)
    scaler.options, scaler.model, model.optimizer = options, model, optimizer
    scaler.watch.advice = alarms.KERAS
    if options.heal and model.steps_per_execution > 1:  # The host has to see each step.
        model.steps_per_execution, model.test_function, model.predict_function = 1, None, None
    hooks = hooks or _Hooks(model, wrap)
    hooks.scaler, hooks.others = scaler, others
    model.train_function = None


def _guard_others(
    model: keras.Model, main: keras.Optimizer, wrap: Wrap, options: StepOptions
) -> dict[str, keras.Optimizer]:
    """Give each of the other optimizers that its step may use a loss scale of its own."""
    if not has_own_step(model):
        return {}
    names = _others.names_in_step(model)
    if not names & {"scale_loss", "train_step"}:
        raise refusal("applies gradients without calling `self.optimizer.scale_loss(loss)`")
    held = [each for each in _others.held_by(model) if each.attribute in names]
    wrappers = {id(x): main for x in (main, main.inner_optimizer, model.optimizer)}
    # A layer's own compiled optimizer is most often idle, as a teacher's is.
    used = [x for x in held if id(x.optimizer) not in wrappers and x.attribute != "optimizer"]
    reruns = options.retries or options.heal
    if used and reruns:
        raise ValueError(
            f"`retries` and `heal` run the step again, so `{used[0].name}` would step twice on one "
            "batch. With several optimizers, leave them out."
        )
    if used and FitAdapter.is_stateless and keras.distribution.distribution():
        raise ValueError("Under keras.distribution, `fit` on JAX has room for only one optimizer.")
    if fixed := [each for each in used if each.replace is None]:
        raise ValueError(
            f"Keep `{fixed[0].attribute}` in a list, where prepare can wrap its items."
        )
    others = {}
    for each in held:
        if id(each.optimizer) not in wrappers and not reruns:
            wrappers[id(each.optimizer)] = others[each.name] = wrap(each.optimizer, main.rule)
            others[each.name].scaler.watch.advice = alarms.KERAS
        if each.replace and id(each.optimizer) in wrappers:
            each.replace(wrappers[id(each.optimizer)])
    return others


def resume(model: keras.Model, wrap: Wrap, optimizer: keras.Optimizer) -> None:
    """Give a loaded model the optimizer that it was saved with, and protect it as it was."""
    if not model.compiled:  # Its own `compile` is still to come, and keeps the settings.
        (vars(model).get(_HOOKS) or _Hooks(model, wrap)).scaler = optimizer.scaler
        return
    model.optimizer = optimizer
    protect(model, wrap)
    if model.built and not optimizer.built:
        optimizer.build(model.trainable_variables)


def _check(model: keras.Model, options: StepOptions) -> None:
    if (options.sam or options.retries or options.heal) and replicas.threads(model) > 1:
        raise ValueError(
            "`sam`, `retries` and `heal` do not work under a tf.distribute strategy with several "
            "replicas: its threads cannot meet inside a loop, and it adds up gradients only "
            "in the update. Leave them out, or use keras.distribution on JAX or PyTorch."
        )
    if options.sam is None:
        return
    if has_own_step(model):
        raise ValueError(
            "SAM cannot run a model's own train_step: it would run twice, and whatever it does "
            "besides taking gradients would happen at the perturbed weights. Move the custom loss "
            "into `compute_loss`, and remove `train_step`."
        )
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if inner.gradient_accumulation_steps and not options.sam.per_micro_batch:
        raise ValueError(
            "With gradient_accumulation_steps, Keras sees one micro-batch at a time, so SAM cannot "
            "step uphill for the whole batch. Pass halfstep.SAM(per_micro_batch=True), or use "
            "halfstep.jax.Trainer.from_keras(model, accumulation_steps=...)."
        )


class _Hooks:
    """Wraps methods of one model instance, so that the model keeps its class."""

    scaler: Scaler
    others: dict[str, keras.Optimizer]

    def __init__(self, model: keras.Model, wrap: Wrap) -> None:
        self.others = {}
        self._model, self._protect = model, functools.partial(protect, model, wrap)
        vars(model)[_HOOKS] = self
        hooks: dict[str, Method] = {
            "compile": self._compile,
            "get_compile_config": self._get_compile_config,
            "fit": self._fit,
            "make_train_function": self._make_train_function,
            "train_on_batch": self._train_on_batch,
            _compat.EPOCH_LOGS_METHOD: self._epoch_logs,
            _compat.FLATTEN_LOGS_METHOD: self._flatten_logs,
        }
        for name, hook in hooks.items():
            _patching.wrap_method(model, name, hook)
        state.keep_through_errors(model)

    def _compile(self, method: Method, *args: object, **kwargs: object) -> object:
        result = method(*args, **kwargs)
        if self._model.optimizer is not None or self.others:
            self._protect()
        return result

    def _get_compile_config(self, method: Method) -> object:
        config = method()
        if config and "optimizer" in config:
            config["optimizer"] = keras.saving.serialize_keras_object(self._model.optimizer)
        return config

    def _fit(self, method: Method, *args: object, **kwargs: object) -> object:
        callbacks = inspect.signature(method).bind(*args, **kwargs).arguments.get("callbacks")
        callbacks = callbacks or kwargs.get("callbacks")  # An override may take `**kwargs`.
        with contextlib.ExitStack() as undo:
            for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
                if isinstance(callback, keras.callbacks.TerminateOnNaN):
                    spared = _unless_skipped(
                        callback.on_batch_end, self.scaler.host_state().skipped
                    )
                    undo.enter_context(_patching.method_replaced(callback, "on_batch_end", spared))
            return method(*args, **kwargs)

    def _make_train_function(self, method: Method, force: bool = False) -> object:
        model = self._model
        if getattr(model.optimizer, "scaler", None) is not self.scaler:
            self._protect()
        if model.train_function is not None and not force:
            return method()
        assert self.scaler.options is not None
        _check(model, self.scaler.options)
        model.train_function = TrainFunction(
            model, self.scaler, self.scaler.options, self.others, method
        )
        return None

    def _train_on_batch(self, method: Method, *args: object, **kwargs: object) -> object:
        """Return what the model would without halfstep: its metrics alone."""
        result = method(*args, **kwargs)
        return _metrics_in(result) if isinstance(result, dict) else result

    def _flatten_logs(self, method: Method, logs: Logs) -> object:
        return method(_metrics_in(logs))

    def _epoch_logs(self, method: Method, logs: Logs) -> object:
        """Keras recomputes an epoch's logs, across replicas, only if they hold just metrics."""
        if (metrics := _metrics_in(logs)).keys() == logs.keys():
            return method(logs)
        losses = (value for name, value in metrics.items() if name.endswith("loss"))
        if any(math.isnan(ops.convert_to_numpy(ops.mean(loss))) for loss in losses):
            return logs
        return {**logs, **method(metrics)}


def _unless_skipped(on_batch_end: Method, skipped: int) -> Method:
    """The logged loss is NaN until an epoch has had a finite one. That is no reason to stop."""

    def spared(batch: int, logs: Logs) -> None:
        nonlocal skipped
        before = skipped
        skipped = sum(x for name, x in logs.items() if name.endswith(SCALER_LOGS[1]))
        on_batch_end(
            batch, logs={k: v for k, v in logs.items() if k != "loss" or skipped == before}
        )

    return spared


def _metrics_in(logs: Logs) -> Logs:
    return {
        name: value
        for name, value in logs.items()
        if not name.endswith((*SCALER_LOGS, HEALED_STEPS))
    }
