"""Saving the dtypes inside a layer whose config says nothing of them."""

from typing import Any

import keras

from halfstep.core import formats
from halfstep.keras import _compat, _layers, _policies

_register = keras.saving.register_keras_serializable("halfstep", "Repaired")


@_register
class Repaired:
    """Saves and restores the dtypes inside a layer that creates its own sublayers.

    Such a layer is given a subclass, of the same name, whose config wraps the original one.
    """

    def get_config(self: keras.Layer) -> dict[str, Any]:
        config = keras.saving.serialize_keras_object(_compat.view_as(self, type(self).__bases__[0]))
        config.pop("compile_config", None)  # The outer config has it.
        precision = [list(entry) for entry in _policies.get_precision(self)]
        content = {"name": self.name, "layer": config, "precision": precision}
        return formats.KERAS_REPAIRED_LAYER.write(content)

    @classmethod
    def from_config(
        cls, config: formats.Stored, custom_objects: dict[str, object] | None = None
    ) -> keras.Layer:
        config = formats.KERAS_REPAIRED_LAYER.read(config)
        layer = keras.saving.deserialize_keras_object(config["layer"], custom_objects)
        _create_sublayers(layer, config["layer"].get("build_config"), len(config["precision"]))
        _policies.set_precision(layer, config["precision"])
        remember_precision(layer)
        return layer


def _create_sublayers(layer: keras.Layer, build_config: formats.Stored | None, count: int) -> None:
    """Keras may put off building, and some layers make their sublayers only when first called."""
    if not build_config:
        return
    config = keras.saving.deserialize_keras_object(build_config)
    if not layer.built:
        layer.build_from_config(config)
    if len(_layers.structure(layer)) < count:
        shapes = list(config.get("shapes_dict", config).values())
        inputs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, layer.input_dtype), shapes
        )
        layer.compute_output_spec(*inputs)


def remember_precision(layer: keras.Layer) -> None:
    original = type(layer)
    if original.get_config is not Repaired.get_config:
        members = {name: vars(Repaired)[name] for name in ("get_config", "from_config")}
        subclass = type(
            original.__name__, (original,), members | {"__module__": original.__module__}
        )
        _compat.set_class(layer, _register(subclass))
