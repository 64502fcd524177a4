"""Reading and changing the dtype policies of a model's layers."""

import contextlib
from collections.abc import Collection, Iterator

import keras

from halfstep.core.state import Tensor
from halfstep.diagnosis.trace import ROOT
from halfstep.keras import _compat
from halfstep.keras._layers import is_graph, is_leaf, walk

_PLAIN_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16")


def get_precision(model: keras.Layer) -> list[tuple[str, bool]]:
    """The policy's name and the autocast flag of each layer that `walk` gives."""
    return [(layer.dtype_policy.name, layer.autocast) for _, _, layer in walk(model)]


def set_precision(model: keras.Layer, precision: list[tuple[str, bool]]) -> None:
    for (_, _, layer), (name, autocast) in zip(walk(model), precision, strict=True):
        if layer.dtype_policy.name != name:
            for part in _compat.all_layers(layer) if is_leaf(layer) else [layer]:
                _set_policy(part, name)
        layer.autocast = autocast
        if is_graph(layer) and (name == "float32" or not autocast):
            _widen_inputs(layer)


def _widen_inputs(graph: keras.Layer) -> None:
    for layer in _compat.input_layers(graph):
        if layer.dtype in ("float16", "bfloat16"):
            _compat.set_input_dtype(layer, "float32")


@contextlib.contextmanager
def precision_kept(model: keras.Layer) -> Iterator[None]:
    """Undo, on leaving, whatever the functions here did to the model."""
    layers = _compat.all_layers(model)
    saved = [(layer.dtype_policy.name, layer.autocast, constants(layer)) for layer in layers]
    inputs = [(x, x.dtype) for x in layers if isinstance(x, keras.layers.InputLayer)]
    try:
        yield
    finally:
        for layer, (name, autocast, tensors) in zip(layers, saved, strict=True):
            _set_policy(layer, name)
            layer.autocast = autocast
            vars(layer).update(tensors)
        for layer, dtype in inputs:
            _compat.set_input_dtype(layer, dtype)


def _set_policy(layer: keras.Layer, name: str) -> None:
    """Change a layer's compute dtype, unless it is quantized. Its weights stay as they are."""
    if layer.dtype_policy.name != name and layer.dtype_policy.name in _PLAIN_POLICIES:
        old = layer.compute_dtype
        layer.dtype_policy = _compat.policy(name, layer.variable_dtype)
        # A layer may have made constants in its compute dtype when it was built.
        for key, value in constants(layer).items():
            if keras.backend.standardize_dtype(value.dtype) == old:
                with contextlib.suppress(Exception):  # It may be left over from a finished trace.
                    vars(layer)[key] = keras.ops.cast(value, layer.compute_dtype)
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            _compat.recompute_normalization(layer)


def constants(layer: keras.Layer) -> dict[str, Tensor]:
    """The layer's attributes that are plain tensors."""
    attributes = ((k, x) for k, x in vars(layer).items() if not isinstance(x, keras.Variable))
    return {key: value for key, value in attributes if keras.ops.is_tensor(value)}


def use_float32(model: keras.Layer) -> None:
    for layer in _compat.all_layers(model):
        _set_policy(layer, "float32")
        _widen_inputs(layer)


@contextlib.contextmanager
def in_float32(model: keras.Layer) -> Iterator[None]:
    with precision_kept(model), _compat.casts_to_float32():
        use_float32(model)
        yield


def uses_float16(model: keras.Layer) -> bool:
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
