"""Renews the functions that were compiled from layers whose precision has changed."""

import functools
import gc
import types
import weakref
from collections.abc import Callable

import keras

from halfstep.keras import _compat, _hub

# Each of Keras's functions, and the loop that looks it up for every batch.
_LOOPS = {"train_function": "fit", "test_function": "evaluate", "predict_function": "predict"}

_models: weakref.WeakValueDictionary[int, keras.Model] = weakref.WeakValueDictionary()

# Whatever else compiles a model, with that model and the method that renews it.
_owners: weakref.WeakKeyDictionary[object, tuple[keras.Model, Callable[[object], None]]]
_owners = weakref.WeakKeyDictionary()


def renew_with(model: keras.Model, renew: Callable[[], None]) -> None:
    """For as long as its object lives, call the method `renew` when a layer of `model` changes."""
    assert isinstance(renew, types.MethodType)
    _owners[renew.__self__] = (model, renew.__func__)  # The bound method would keep it alive.


def _note(layer: keras.Layer) -> None:
    if issubclass(type(layer), keras.Model):  # `isinstance` would run the code of any proxy.
        _models[id(layer)] = layer


@functools.cache
def _note_models_from_before_the_import() -> None:
    for candidate in gc.get_objects():
        _note(candidate)


def all_models() -> list[keras.Model]:
    """Those of the whole process. A layer does not know which models hold it."""
    _note_models_from_before_the_import()
    models = [reference() for reference in _models.valuerefs()]
    return [model for model in models if model is not None]


def watch(model: keras.Model) -> Callable[[], None]:
    """Return a function that renews whatever was compiled from layers that change from now on."""
    _note(model)
    before = [(layer, _compat.own_policy(layer)) for layer in _compat.all_layers(model)]

    def renew() -> None:
        changed = {id(layer) for layer, policy in before if _compat.own_policy(layer) is not policy}

        def has_changed(other: keras.Model) -> bool:
            return not changed.isdisjoint(map(id, _compat.all_layers(other)))

        for other in all_models():
            if _has_functions(other) and has_changed(other):
                renew_functions(other)
        for owner, (other, renew_owner) in list(_owners.items()):
            if has_changed(other):
                renew_owner(owner)

    return renew


def _has_functions(model: keras.Model) -> bool:
    return any(vars(model).get(name) is not None for name in (*_LOOPS, _hub.GENERATE_FUNCTION))


def renew_functions(model: keras.Model) -> None:
    """Drop the model's compiled functions, and make anew any that a running loop needs."""
    for name, loop in _LOOPS.items():
        was_made = getattr(model, name, None) is not None
        setattr(model, name, None)
        if was_made and _compat.is_running(model, loop):  # As when a callback loads weights.
            getattr(model, f"make_{name}")()
    if hasattr(model, _hub.GENERATE_FUNCTION):
        setattr(model, _hub.GENERATE_FUNCTION, None)


_compat.after_layer_init(_note)
