"""A Keras model as a tree of layers with paths."""

from collections.abc import Iterator

import keras

from halfstep.diagnosis.plan import Structure
from halfstep.diagnosis.trace import ROOT
from halfstep.keras import _compat


def is_graph(layer: keras.Layer) -> bool:
    """Whether it is a functional or sequential model, whose config describes its layers."""
    return isinstance(layer, keras.Function | keras.Sequential)


def is_custom(layer: keras.Layer) -> bool:
    return not type(layer).__module__.startswith("keras.")


def is_leaf(layer: keras.Layer) -> bool:
    """Keras's own layers count as one, whatever they hold: a file keeps one dtype for them."""
    return not (is_graph(layer) or (is_custom(layer) and _compat.sublayers(layer)))


def walk(model: keras.Layer) -> Iterator[tuple[str, str | None, keras.Layer]]:
    """Each layer's path, its parent's path, and the layer; parents first."""
    seen, paths = {id(model)}, {ROOT}

    def visit(
        layer: keras.Layer, path: str, parent: str | None
    ) -> Iterator[tuple[str, str | None, keras.Layer]]:
        yield path, parent, layer
        for child in [] if is_leaf(layer) else _compat.sublayers(layer):
            if id(child) in seen or isinstance(child, keras.layers.InputLayer):
                continue
            own = child.name if path == ROOT else f"{path}/{child.name}"
            while own in paths:  # Only a graph insists on distinct names.
                own += "'"
            seen.add(id(child))
            paths.add(own)
            yield from visit(child, own, path)

    return visit(model, ROOT, None)


def structure(model: keras.Layer) -> Structure:
    return tuple((path, type(layer).__name__) for path, _, layer in walk(model))
