"""The optimizers that a model holds besides the compiled one, for its own `train_step` to use."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from halfstep.keras import _compat


class HeldOptimizer(NamedTuple):
    """An optimizer in an attribute of a model or of one of its layers.

    Attributes:
        name: What logs and messages call it.
        optimizer: The optimizer.
        attribute: The attribute that holds it, or its list or dict.
        replace: Puts another optimizer in its place. It is `None` for an item of a tuple.
    """

    name: str
    optimizer: keras.Optimizer
    attribute: str
    replace: Callable[[keras.Optimizer], None] | None


def held_by(model: keras.Model) -> list[HeldOptimizer]:
    """Those of the model and of its layers, alone or in a list, a tuple or a dict."""
    held = []
    for layer in _compat.all_layers(model):
        prefix = "" if layer is model else f"{layer.name}_"
        for attribute, value in vars(layer).items():
            is_compiled_one = layer is model and attribute == "optimizer"
            if isinstance(value, keras.Optimizer) and not is_compiled_one:
                replace = functools.partial(setattr, layer, attribute)
                held.append(HeldOptimizer(prefix + attribute, value, attribute, replace))
            elif isinstance(value, dict | list | tuple):
                held.extend(_held_in(value, prefix, attribute))
    return held


def _held_in(container: Any, prefix: str, attribute: str) -> Iterator[HeldOptimizer]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, item in items:
        if not isinstance(item, keras.Optimizer):
            continue
        replace = None
        if not isinstance(container, tuple):
            replace = functools.partial(operator.setitem, container, key)
        yield HeldOptimizer(f"{prefix}{attribute}_{key}", item, attribute, replace)
