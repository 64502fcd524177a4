"""A Keras model as a tree of layers with paths."""

from collections.abc import Iterator

import keras

from halfstep.diagnosis.plan import Structure
from halfstep.diagnosis.trace import ROOT
from halfstep.keras import _compat


def is_graph(layer: keras.Layer) -> bool:
    """Whether it is a functional or sequential model, whose config describes its layers."""
    return isinstance(layer, keras.Function | keras.Sequential)


def has_own_operations(layer: keras.Layer) -> bool:
    """Whether it is a functional model that computes anything between its layers."""
    operations = layer.operations if isinstance(layer, keras.Function) else ()
    return not all(isinstance(each, keras.Layer) for each in operations)


def is_custom(layer: keras.Layer) -> bool:
    """Whether its class is not one of Keras's own."""
    return not type(layer).__module__.startswith("keras.")


def overrides(model: keras.Model, method: str) -> bool:
    """Whether that method of it is any other than Keras's."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def is_leaf(layer: keras.Layer) -> bool:
    """Whether a plan treats it as one layer.

    Keras's own layers count as one, whatever they hold: a file keeps one dtype for them.
    """
    if is_graph(layer):
        return False
    return not is_custom(layer) or not _compat.sublayers(layer)


def walk(model: keras.Layer) -> Iterator[tuple[str, str | None, keras.Layer]]:
    """Each layer's path, its parent's path, and the layer; parents first."""
    seen = {id(model)}
    paths = {ROOT}

    def visit(
        layer: keras.Layer, path: str, parent: str | None
    ) -> Iterator[tuple[str, str | None, keras.Layer]]:
        yield path, parent, layer
        if is_leaf(layer):
            return
        for child in _compat.sublayers(layer):
            if id(child) in seen or isinstance(child, keras.layers.InputLayer):
                continue
            child_path = child.name if path == ROOT else f"{path}/{child.name}"
            while child_path in paths:  # Only a graph insists on distinct names.
                child_path += "'"
            seen.add(id(child))
            paths.add(child_path)
            yield from visit(child, child_path, path)

    return visit(model, ROOT, None)


def structure(model: keras.Layer) -> Structure:
    """Each layer's path and class name, by which a plan is matched to a model."""
    return tuple((path, type(layer).__name__) for path, _, layer in walk(model))


def recurrent_state(model: keras.Layer) -> list[keras.Variable]:
    """What stateful RNNs carry from batch to batch. Keras lists it among no layer's variables."""
    variables = []
    for layer in _compat.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and layer.states is not None:
            variables += keras.tree.flatten(layer.states)
    return variables
