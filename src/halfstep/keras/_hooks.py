"""Installs the optimizer in a model, and hooks the step program into the model's own methods."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

from halfstep import _patching
from halfstep.core import alarms, machine, settings
from halfstep.core.rules import Rule
from halfstep.core.settings import StepOptions
from halfstep.keras import _checks, _compat, _inference, _logs, _others, _turns
from halfstep.keras._backends import replicas, state
from halfstep.keras._compat import Method
from halfstep.keras._engine import has_own_step
from halfstep.keras._scaler import KerasScaler
from halfstep.keras._step_names import names_in_step
from halfstep.keras._steps import TrainFunction
from halfstep.keras._usage import UNSCALED, refusal

Wrap: TypeAlias = Callable[[keras.Optimizer, Rule | None], keras.Optimizer]
"""Gives halfstep's optimizer for any other. It is passed in, since its class uses this module."""

_HOOKS_ATTRIBUTE = "_halfstep_hooks"


def protect(model: keras.Model, wrap: Wrap, rule: Rule | None = None, **changes: Any) -> None:
    """Wrap the model's optimizers and hook its methods, or bring both up to date.

    The settings that it had are kept, but for `rule` and for `changes` to its `StepOptions`.
    """
    _checks.check_keras(model)
    _require_optimizer(model)
    hooks: _Hooks | None = vars(model).get(_HOOKS_ATTRIBUTE)
    earlier_rule = hooks.scaler.rule if hooks else None
    earlier_options = hooks.scaler.options if hooks else None

    with replicas.variable_scope(model):
        optimizer = wrap(model.optimizer, rule or earlier_rule)
        scaler = optimizer.scaler
        options = dataclasses.replace(scaler.options or earlier_options or StepOptions(), **changes)
        _checks.check_options(model, options)
        if rule is not None:
            _change_rule(scaler, rule)
        others = _wrap_others(model, optimizer, wrap, options)

    scaler.options = options
    scaler.model = model
    scaler.monitor.advice = alarms.KERAS
    model.optimizer = optimizer
    if options.heal:  # The host has to see each step.
        model.steps_per_execution = 1
    if options.heal or (earlier_options and earlier_options.heal):
        _inference.drop_functions(model)
    _hook(model, wrap, scaler).others = others
    model.train_function = None


def resume(model: keras.Model, wrap: Wrap, optimizer: keras.Optimizer) -> None:
    """Give a loaded model the optimizer that it was saved with, and protect it as it was."""
    if not model.compiled:  # Its own `compile` is still to come, and keeps the settings.
        _checks.check_keras(model)
        _hook(model, wrap, optimizer.scaler)
        return
    model.optimizer = optimizer
    protect(model, wrap)
    if model.built and not optimizer.built:
        optimizer.build(model.trainable_variables)


def _require_optimizer(model: keras.Model) -> None:
    """A model that only holds other optimizers, as a GAN does, is given a placeholder."""
    if model.compiled and model.optimizer is None and _others.held_by(model):
        model.optimizer = keras.optimizers.SGD()  # It takes no step, and keeps the settings.
    if not model.compiled or model.optimizer is None:
        raise ValueError(
            "halfstep.keras.prepare needs a model with an optimizer. Call "
            "`model.compile(optimizer, loss)` first."
        )


def _change_rule(scaler: KerasScaler, rule: Rule) -> None:
    """A scaler that has seen a step keeps its state. One that has not starts over."""
    if settings.choose_rule(rule) == scaler.rule:
        return
    old = scaler.host_state()
    has_seen_steps = old.applied + old.skipped > 0
    scaler.adopt(old if has_seen_steps else machine.start(rule), rule)


def _wrap_others(
    model: keras.Model, main: keras.Optimizer, wrap: Wrap, options: StepOptions
) -> dict[str, keras.Optimizer]:
    """Give each other optimizer that the step may use a loss scale of its own. Return them."""
    if not has_own_step(model):
        return {}
    names = names_in_step(model)
    if "scale_loss" not in names and "train_step" not in names:  # The second may be Keras's own.
        raise refusal(UNSCALED)
    named = [held for held in _others.held_by(model) if held.attribute in names]
    wrapper_by_id = {id(alias): main for alias in (main, main.inner_optimizer, model.optimizer)}
    # A layer's own compiled optimizer is most often idle, as a teacher's is.
    surely_used = [
        held
        for held in named
        if id(held.optimizer) not in wrapper_by_id and held.attribute != "optimizer"
    ]
    _checks.check_other_optimizers(surely_used, options)

    runs_steps_again = options.retries or options.heal
    others = {}
    for held in named:
        if id(held.optimizer) not in wrapper_by_id:
            if runs_steps_again:
                continue
            wrapper = wrap(held.optimizer, main.rule)
            wrapper.scaler.monitor.advice = alarms.KERAS
            wrapper_by_id[id(held.optimizer)] = wrapper
            others[held.name] = wrapper
        if held.replace is not None:
            held.replace(wrapper_by_id[id(held.optimizer)])
    return others


def _hook(model: keras.Model, wrap: Wrap, scaler: KerasScaler) -> "_Hooks":
    """Hook the model's methods, unless they are hooked already, and point them at `scaler`."""
    hooks = vars(model).get(_HOOKS_ATTRIBUTE)
    if hooks is None:
        hooks = _Hooks(model, wrap, scaler)
        hooks.install()
    hooks.scaler = scaler
    return hooks


class _Hooks:
    """Wraps methods of one model instance, so that the model keeps its class.

    Attributes:
        scaler: That of the optimizer that was protected last. It has the model's settings.
        others: The model's other wrapped optimizers, by name.
    """

    def __init__(self, model: keras.Model, wrap: Wrap, scaler: KerasScaler) -> None:
        self._model = model
        self._wrap = wrap
        self.scaler = scaler
        self.others: dict[str, keras.Optimizer] = {}

    def install(self) -> None:
        """Wrap the methods. Each hook is given the original method first."""
        hooks: dict[str, Method] = {
            "compile": self._compile,
            "get_compile_config": self._get_compile_config,
            "fit": self._fit,
            "make_train_function": self._make_train_function,
            "train_on_batch": _logs.train_on_batch,
            _compat.EPOCH_LOGS_METHOD: _logs.at_end_of_epoch,
            _compat.FLATTEN_LOGS_METHOD: _logs.flatten,
        }
        vars(self._model)[_HOOKS_ATTRIBUTE] = self
        for name, hook in hooks.items():
            _patching.wrap_method(self._model, name, hook)
        healing_hooks = _inference.Hooks(self._model, lambda: self.scaler)
        healing_hooks.install()
        state.keep_through_errors(self._model)
        _turns.install(self._model, healing_hooks.heals)

    def _compile(self, method: Method, *args: object, **kwargs: object) -> object:
        """Protect the new optimizer too."""
        result = method(*args, **kwargs)
        if self._model.optimizer is not None or self.others:
            protect(self._model, self._wrap)
        return result

    def _get_compile_config(self, method: Method) -> object:
        """Save the optimizer that the model has, and not the one that `compile` was given."""
        config = method()
        if config and "optimizer" in config:
            config["optimizer"] = keras.saving.serialize_keras_object(self._model.optimizer)
        return config

    def _fit(self, method: Method, *args: object, **kwargs: object) -> object:
        """Keep `TerminateOnNaN` from stopping for a batch that was skipped."""
        with contextlib.ExitStack() as undo:
            for callback in _callbacks_given(method, args, kwargs):
                if isinstance(callback, keras.callbacks.TerminateOnNaN):
                    skipped = self.scaler.host_state().skipped
                    hook = _logs.hiding_skipped_losses(callback.on_batch_end, skipped)
                    undo.enter_context(_patching.method_replaced(callback, "on_batch_end", hook))
            return method(*args, **kwargs)

    def _make_train_function(self, method: Method, force: bool = False) -> object:
        """Make a guarded function in place of Keras's."""
        model = self._model
        if getattr(model.optimizer, "scaler", None) is not self.scaler:  # Another was assigned.
            protect(model, self._wrap)
        if model.train_function is not None and not force:
            return method()
        options = self.scaler.options
        assert options is not None
        _checks.check_options(model, options)
        model.train_function = TrainFunction(model, self.scaler, options, self.others, method)
        return None


def _callbacks_given(fit: Method, args: tuple[object, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The callbacks in a call of `fit`, as a flat list."""
    callbacks = inspect.signature(fit).bind(*args, **kwargs).arguments.get("callbacks")
    if not callbacks:  # An override of `fit` may take them among its `**kwargs`.
        callbacks = kwargs.get("callbacks")
    return keras.tree.flatten(getattr(callbacks, "callbacks", callbacks))  # Or a `CallbackList`.
