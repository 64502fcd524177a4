"""Reading and changing the dtype policies of a model's layers."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import keras

from halfstep.core.state import Tensor
from halfstep.diagnosis.trace import ROOT
from halfstep.keras import _compat
from halfstep.keras._backends import control
from halfstep.keras._layers import is_graph, is_leaf, walk
from halfstep.step.repeatable import Undo

_UNQUANTIZED_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16")


class LayerPrecision(NamedTuple):
    """The name of a layer's dtype policy, and whether the layer casts its inputs."""

    policy: str
    autocast: bool


def _precision_of(layer: keras.Layer) -> LayerPrecision:
    return LayerPrecision(layer.dtype_policy.name, layer.autocast)


def get_precision(model: keras.Layer) -> list[LayerPrecision]:
    """The precision of each layer that `walk` gives."""
    return [_precision_of(layer) for _, _, layer in walk(model)]


def set_precision(model: keras.Layer, precision: Sequence[tuple[str, bool]]) -> None:
    """The inverse of `get_precision`."""
    for (_, _, layer), (policy, autocast) in zip(walk(model), precision, strict=True):
        if layer.dtype_policy.name != policy:
            parts = _compat.all_layers(layer) if is_leaf(layer) else [layer]
            for part in parts:
                _set_policy(part, policy)
        layer.autocast = autocast
        if is_graph(layer) and (policy == "float32" or not autocast):
            _widen_inputs(layer)


def _widen_inputs(graph: keras.Layer) -> None:
    """Keep a graph from converting its inputs to half precision."""
    for layer in _compat.input_layers(graph):
        if layer.dtype in ("float16", "bfloat16"):
            _compat.set_input_dtype(layer, "float32")


def bookmark(model: keras.Layer) -> Undo:
    """Return a function that undoes whatever the functions here do to the model from now on."""
    layers = _compat.all_layers(model)
    saved = [(layer, _precision_of(layer), _constants(layer)) for layer in layers]
    input_dtypes = [(x, x.dtype) for x in layers if isinstance(x, keras.layers.InputLayer)]

    def undo() -> None:
        for layer, precision, constants in saved:
            _set_policy(layer, precision.policy)
            layer.autocast = precision.autocast
            vars(layer).update(constants)
        for layer, dtype in input_dtypes:
            _compat.set_input_dtype(layer, dtype)

    return undo


@contextlib.contextmanager
def precision_kept(model: keras.Layer) -> Iterator[None]:
    """Undo, on leaving, whatever the functions here did to the model."""
    undo = bookmark(model)
    try:
        yield
    finally:
        undo()


def _set_policy(layer: keras.Layer, name: str) -> None:
    """Change a layer's compute dtype, unless it is quantized. Its weights stay as they are."""
    old_name = layer.dtype_policy.name
    if old_name == name or old_name not in _UNQUANTIZED_POLICIES:
        return
    policy = _compat.policy(name, layer.variable_dtype)
    constants = _recast_constants(layer, policy.compute_dtype)  # If it raises, nothing has changed.
    layer.dtype_policy = policy
    vars(layer).update(constants)
    if isinstance(layer, keras.layers.Normalization) and layer.built:
        _compat.recompute_normalization(layer)


def _recast_constants(layer: keras.Layer, dtype: str) -> dict[str, Tensor]:
    """The constants that the layer made in its compute dtype, cast to another."""
    recast = {}
    for attribute, tensor in _constants(layer).items():
        if control.is_symbolic(tensor):  # It is left over from a finished trace, and has no value.
            continue
        if keras.backend.standardize_dtype(tensor.dtype) == layer.compute_dtype:
            recast[attribute] = keras.ops.cast(tensor, dtype)
    return recast


def _constants(layer: keras.Layer) -> dict[str, Tensor]:
    """The layer's attributes that are plain tensors."""
    return {
        attribute: value
        for attribute, value in vars(layer).items()
        if not isinstance(value, keras.Variable) and keras.ops.is_tensor(value)
    }


def use_float32(model: keras.Layer) -> None:
    """Have the model and every layer in it compute in float32."""
    for layer in _compat.all_layers(model):
        _set_policy(layer, "float32")
        _widen_inputs(layer)


@contextlib.contextmanager
def in_float32(model: keras.Layer) -> Iterator[None]:
    """A block in which nothing in the model computes in half precision."""
    with precision_kept(model), _compat.casts_to_float32():
        use_float32(model)
        yield


def uses_float16(model: keras.Layer) -> bool:
    """Whether any layer computes in float16."""
    return any(layer.compute_dtype == "float16" for layer in _compat.all_layers(model))


def use_float16(model: keras.Layer, float32: Collection[str]) -> None:
    """Keep the layers at those paths in float32. If no layer is float16 yet, the rest become so."""
    if not uses_float16(model):
        for layer in _compat.all_layers(model):
            _set_policy(layer, "mixed_float16")
    for path, _, layer in walk(model):
        if path not in float32:
            continue
        _widen_inputs(layer)
        if is_leaf(layer):
            use_float32(layer)
        elif path == ROOT:
            layer.autocast = False  # Its policy stays, as `compile` scales the loss by that.
        else:
            _set_policy(layer, "float32")


def scale_loss_as_compile_would(model: keras.Layer) -> None:
    """Wrap the optimizer of a model that has become float16 since it was compiled."""
    optimizer = model.optimizer if getattr(model, "compiled", False) else None
    if optimizer is None or isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return
    model.optimizer = keras.optimizers.LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
    _compat.save_with(model, model.optimizer)
    if optimizer.built:
        model.optimizer.build(_compat.trained_variables(optimizer))
