"""Gives a model its variables before it is run, where Keras would make them during a step."""

import contextlib

import keras
import numpy as np
from keras import ops, tree

from halfstep.core.state import Tensor
from halfstep.keras import _compat, _layers
from halfstep.step.engine import Batch


def is_built(model: keras.Layer) -> bool:
    """Keras never marks a model as built if only its own `train_step` calls its layers."""
    if model.built or not isinstance(model, keras.Model):
        return model.built
    return _layers.overrides(model, "train_step") and bool(model.weights)


def has_unbuilt_layers(model: keras.Layer) -> bool:
    """Whether it, or a layer in it, has not been built."""
    return not all(layer.built for layer in _compat.all_layers(model))


def for_inputs(model: keras.Layer, inputs: Batch) -> None:
    """Build the layers that `call` runs, without running them."""
    if has_unbuilt_layers(model):
        model(tree.map_structure(_symbolic, inputs))


def before_first_step(model: keras.Model, batch: Batch) -> None:
    """Build what can be built without the model's `train_step`, which is left to do the rest."""
    if not has_unbuilt_layers(model) or not _layers.overrides(model, "call"):
        return
    if not _layers.overrides(model, "train_step"):
        _compat.build_for(model, batch)
        return
    # Its own step may read the batch in a way that neither `call` nor the compiled loss takes.
    with contextlib.suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        _compat.build_for(model, batch)


def as_tensor(x: Tensor) -> Tensor:
    """A part of a batch as a tensor. NumPy's float64 becomes float32, as in `fit`."""
    if x is None or ops.is_tensor(x):
        return x
    if isinstance(x, keras.Variable):
        return x.value
    x = np.asarray(x)
    return ops.convert_to_tensor(x, "float32" if x.dtype == np.float64 else None)


def _symbolic(x: Tensor) -> keras.KerasTensor | None:
    """A placeholder of the same shape and dtype."""
    tensor = as_tensor(x)
    return None if tensor is None else keras.KerasTensor(tensor.shape, tensor.dtype)
