"""Saving the dtypes inside a layer whose config says nothing of them."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from halfstep.core import formats
from halfstep.keras import _compat, _layers, _policies, _stored

# Keras marks objects that it has met before by their `id`, which short-lived views share by chance.
_SHARED_ID = "shared_object_id"

_register = keras.saving.register_keras_serializable("halfstep", "Repaired")


class _Repair(NamedTuple):
    """What it takes to repair a new instance of a layer."""

    build_config: formats.Stored | None
    precision: list[Any]  # As `_policies.get_precision` gives it.


@_register
class Repaired:
    """Saves and restores the dtypes inside a layer that creates its own sublayers.

    Such a layer is given a subclass of the same name. In a file, its config wraps the original one.
    """

    def get_config(self: keras.Layer) -> dict[str, Any]:
        """The original config. For Keras's serializer, it is wrapped together with the dtypes."""
        plain = _compat.view_as(self, _original_class(type(self)))
        if not _compat.is_being_serialized(self):
            return plain.get_config()
        config = keras.saving.serialize_keras_object(plain)
        config.pop("compile_config", None)  # The outer config has it.
        config.pop(_SHARED_ID, None)
        precision = [list(entry) for entry in _policies.get_precision(self)]
        content = {"name": self.name, "layer": config, "precision": precision}
        return formats.KERAS_REPAIRED_LAYER.write(content)

    @classmethod
    def from_config(
        cls, config: formats.Stored, custom_objects: dict[str, object] | None = None
    ) -> keras.Layer:
        """A repaired layer, from either kind of config that `get_config` gives."""
        is_wrapped = "layer" in config and "precision" in config
        if cls is not Repaired and not is_wrapped:
            return _from_plain_config(cls, config)
        content = _stored.repaired_layer(config)
        own = {key: value for key, value in content["layer"].items() if key != _SHARED_ID}
        layer = keras.saving.deserialize_keras_object(own, custom_objects)
        _stored.check_is_layer(layer)
        precision = content["precision"]
        if config["version"] == 1:
            precision = _with_treatments(precision, layer)
        return _restored(layer, _Repair(own.get("build_config"), precision))


def _with_treatments(precision: list[Any], new_layer: keras.Layer) -> list[Any]:
    """Version 1 shows a repair only as a float32 policy, or as a model that casts no inputs."""
    entries = []
    for index, (policy, autocast, treatment) in enumerate(precision):
        has_stopped_casting = index == 0 and new_layer.autocast and not autocast
        is_repaired = policy.endswith("float32") or has_stopped_casting
        entries.append([policy, autocast, "float32" if is_repaired else treatment])
    return entries


def _original_class(repaired_class: type) -> Any:
    [original] = repaired_class.__bases__
    return original


def _from_plain_config(repaired_class: Any, config: formats.Stored) -> keras.Layer:
    """As `clone_model` asks. The class remembers the repair of the layer that it was made for."""
    layer = _original_class(repaired_class).from_config(config)
    repair = repaired_class.halfstep_repair
    _create_sublayers(layer, repair)
    if "dtype" in config and _has_left_float16(layer):
        return layer
    if len(_layers.structure(layer)) == len(repair.precision):
        return _restored(layer, repair)
    warnings.warn(f"{layer.name!r} has other layers now, so it is not repaired.", stacklevel=3)
    return layer


def _has_left_float16(layer: keras.Layer) -> bool:
    """As when a config is given another dtype, to make a float32 reference."""
    return not _policies.is_float16_or_treated(layer) and not _policies.weights_use_float16(layer)


def _restored(layer: keras.Layer, repair: _Repair) -> keras.Layer:
    """Apply the repair to a new layer, and return that."""
    _create_sublayers(layer, repair)
    _stored.check_layer_count(repair.precision, len(_layers.structure(layer)))
    _policies.set_precision(layer, repair.precision)
    if _policies.computes_in_float16(layer):
        _policies.scale_loss_as_compile_would(layer)
    remember_precision(layer)
    return layer


def _create_sublayers(layer: keras.Layer, repair: _Repair) -> None:
    """Keras may put off building, and some layers make their sublayers only when first called."""
    if not repair.build_config:
        return
    config = keras.saving.deserialize_keras_object(repair.build_config)
    if not layer.built:
        layer.build_from_config(config)
    if len(_layers.structure(layer)) < len(repair.precision):
        shapes = list(config.get("shapes_dict", config).values())
        inputs = keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor(shape, layer.input_dtype), shapes
        )
        layer.compute_output_spec(*inputs)


def remember_precision(layer: keras.Layer) -> None:
    """Have the dtypes that are in the layer now survive saving, copying and cloning."""
    original = _original_class(type(layer)) if has_repaired_class(layer) else type(layer)
    # Always a new class, since `type(layer)(...)` makes other layers of the one that it has.
    _compat.set_class(layer, _repaired_subclass(original))
    type(layer).halfstep_repair = _Repair(layer.get_build_config(), _policies.get_precision(layer))


def has_repaired_class(layer: keras.Layer) -> bool:
    """Whether its config in a file names `Repaired`, and so needs halfstep."""
    return type(layer).get_config is Repaired.get_config


@contextlib.contextmanager
def original_classes(model: keras.Layer) -> Iterator[None]:
    """A block in which the model's config is that of its own classes."""
    with contextlib.ExitStack() as undo:
        for layer in filter(has_repaired_class, _compat.all_layers(model)):
            undo.callback(_compat.set_class, layer, type(layer))
            _compat.set_class(layer, _original_class(type(layer)))
        yield


def _reduce(layer: keras.Layer) -> tuple[Any, ...]:
    """As Keras pickles a layer, but through the original class, which pickle can find by name."""
    original = _original_class(type(layer))
    load, arguments = original.__reduce__(layer)
    return getattr(original, load.__name__), arguments


def _repaired_subclass(original: type) -> type:
    """A new class for one layer. It has the name of the original, and saves as `Repaired` does."""
    members = {
        "get_config": vars(Repaired)["get_config"],
        "from_config": vars(Repaired)["from_config"],
        "__reduce__": _reduce,
        "__module__": original.__module__,
    }
    subclass = _register(type(original.__name__, (original,), members))
    _register(Repaired)  # keras-hub picks a preset's task from the classes that the names lead to.
    return subclass
