"""Saving the dtypes inside a layer whose config says nothing of them."""

import warnings
from typing import Any

import keras

from halfstep.core import formats
from halfstep.keras import _compat, _layers, _policies

# Keras marks objects that it has met before by their `id`, which short-lived views share by chance.
_SHARED = "shared_object_id"

_register = keras.saving.register_keras_serializable("halfstep", "Repaired")


@_register
class Repaired:
    """Saves and restores the dtypes inside a layer that creates its own sublayers.

    Such a layer is given a subclass of the same name. In a file, its config wraps the original one.
    """

    def get_config(self: keras.Layer) -> dict[str, Any]:
        plain = _compat.view_as(self, type(self).__bases__[0])
        if not _compat.is_called_to_serialize():
            return plain.get_config()
        config = keras.saving.serialize_keras_object(plain)
        config.pop("compile_config", None)  # The outer config has it.
        config.pop(_SHARED, None)
        precision = [list(entry) for entry in _policies.get_precision(self)]
        content = {"name": self.name, "layer": config, "precision": precision}
        return formats.KERAS_REPAIRED_LAYER.write(content)

    @classmethod
    def from_config(
        cls, config: formats.Stored, custom_objects: dict[str, object] | None = None
    ) -> keras.Layer:
        if not {"layer", "precision"} <= config.keys():
            return _from_plain_config(cls, config)
        config = formats.KERAS_REPAIRED_LAYER.read(config)
        own = {key: value for key, value in config["layer"].items() if key != _SHARED}
        layer = keras.saving.deserialize_keras_object(own, custom_objects)
        return _restored(layer, config["layer"].get("build_config"), config["precision"])


def _from_plain_config(repaired: Any, config: formats.Stored) -> keras.Layer:
    """As `clone_model` asks. The class remembers the repair of the layer that it was made for."""
    layer, (build_config, precision) = (
        repaired.__bases__[0].from_config(config),
        repaired.halfstep_repair,
    )
    _create_sublayers(layer, build_config, len(precision))
    if len(_layers.structure(layer)) == len(precision):
        return _restored(layer, build_config, precision)
    warnings.warn(f"{layer.name!r} has other layers now, so it is not repaired.", stacklevel=3)
    return layer


def _restored(
    layer: keras.Layer, build_config: formats.Stored | None, precision: Any
) -> keras.Layer:
    _create_sublayers(layer, build_config, len(precision))
    _policies.set_precision(layer, precision)
    if _policies.uses_float16(layer):
        _policies.scale_loss_as_compile_would(layer)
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
    type(layer).halfstep_repair = layer.get_build_config(), _policies.get_precision(layer)
