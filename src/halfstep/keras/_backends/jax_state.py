"""Keeps an exception or a signal from leaving a model on JAX without its weights.

Keras empties the variables, donates their values to each step, and refills the variables only on
success. Here each new state is noted where `jax_state_sync` looks for it before a signal can be
handled, and every loop ends in a sync.
"""

import functools

import keras

from halfstep import _interrupts
from halfstep._patching import wrap_method
from halfstep.keras import _compat
from halfstep.keras._compat import Method

_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")
_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


def keep_through_errors(model: keras.Model) -> None:
    """Wrap the methods of this one model that take its state, change it, and end a loop."""
    wrap_method(model, _compat.GET_JAX_STATE_METHOD, functools.partial(_take_state, model))
    for name in _STEP_FUNCTIONS:
        wrap_method(model, f"make_{name}", functools.partial(_make_step_function, model, name))
    for name in _LOOPS:
        wrap_method(model, name, functools.partial(_run_then_sync, model))


def _take_state(model: keras.Model, get_state: Method, **flags: bool) -> object:
    with _interrupts.deferred():
        state = get_state(**flags)
        groups = [group for group in _compat.JAX_STATE_GROUPS if flags.get(group)]
        _compat.set_jax_state(model, dict(zip(groups, state, strict=True)))
        if flags.get(_compat.JAX_PURGE_FLAG):
            _compat.mark_jax_variables_stale(model)
    return state


def _make_step_function(
    model: keras.Model, name: str, make: Method, *args: object, **kwargs: object
) -> object:
    """Call `make`, and wrap the function that it puts in the attribute `name`, if that is new."""
    old_function = getattr(model, name)
    result = make(*args, **kwargs)
    new_function = getattr(model, name)
    if new_function is not old_function:
        setattr(model, name, functools.partial(_step, model, new_function))
    return result


def _step(model: keras.Model, function: Method, state: object, data: object) -> object:
    with _interrupts.deferred():
        outputs, new_state = function(state, data)
        _compat.update_jax_state(model, new_state)
    return outputs, new_state


def _run_then_sync(model: keras.Model, loop: Method, *args: object, **kwargs: object) -> object:
    # A callback that names the model, and not `self.model`, begins a loop on emptied variables.
    model.jax_state_sync()
    try:
        return loop(*args, **kwargs)
    finally:
        with _interrupts.deferred():
            model.jax_state_sync()
