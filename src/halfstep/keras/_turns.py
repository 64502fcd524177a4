"""Has threads take turns with a model that heals, since a check changes its layers for a while."""

import contextlib
import threading
import weakref
from collections.abc import Callable

import keras

from halfstep import _patching
from halfstep.keras._compat import Method

_METHODS = ("evaluate", "predict", "generate", "test_on_batch", "predict_on_batch")

_Turn = contextlib.AbstractContextManager[object]
_TURNS = weakref.WeakKeyDictionary[keras.Model, _Turn]()


def of(model: keras.Model) -> _Turn:
    """A block in which no other thread runs a batch through the model."""
    return _TURNS.setdefault(model, threading.RLock())


def install(model: keras.Model, heals: Callable[[], bool]) -> None:
    """Make a whole call one turn. A repair replaces functions that Keras reads between batches."""

    def in_turn(method: Method, /, *args: object, **kwargs: object) -> object:
        data = args[0] if args else kwargs.get("x", kwargs.get("inputs"))
        if not heals() or not _is_in_memory(data):
            return method(*args, **kwargs)
        with of(model):
            return method(*args, **kwargs)

    for name in _METHODS:
        if hasattr(model, name):
            _patching.wrap_method(model, name, in_turn)


def _is_in_memory(data: object) -> bool:
    """A dataset's workers may call the model, so its loop takes a turn only for each batch."""
    leaves = keras.tree.flatten(data)
    return all(hasattr(leaf, "shape") or isinstance(leaf, str | int | float) for leaf in leaves)
