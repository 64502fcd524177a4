"""Reading and changing the dtype policies of a model's layers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras

from halfstep.core.state import Tensor
from halfstep.diagnosis.plan import ROOT, Treatment
from halfstep.keras import _compat, _products, _treatments, _widening
from halfstep.keras._backends import control
from halfstep.keras._layers import is_graph, is_leaf, walk
from halfstep.step.repeatable import Undo

_UNQUANTIZED_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16")


class LayerPrecision(NamedTuple):
    """The name of a layer's dtype policy, whether the layer casts its inputs, and its treatment."""

    policy: str
    autocast: bool
    treatment: str


def precision_of(layer: keras.Layer) -> LayerPrecision:
    """That of this one layer."""
    policy = str(_compat.own_policy(layer).name)
    return LayerPrecision(policy, layer.autocast, _treatments.of(layer).name.lower())


def get_precision(model: keras.Layer) -> list[LayerPrecision]:
    """The precision of each layer that `walk` gives."""
    return [precision_of(layer) for _, _, layer in walk(model)]


def set_precision(model: keras.Layer, precision: Sequence[tuple[str, bool, str]]) -> None:
    """The inverse of `get_precision`."""
    for (_, _, layer), entry in zip(walk(model), precision, strict=True):
        policy, autocast, treatment_name = entry
        treatment = Treatment[treatment_name.upper()]
        is_treated = treatment != Treatment.AS_IT_IS
        if is_treated or precision_of(layer) != (policy, layer.autocast, treatment_name):
            for part in _parts(layer):
                _set_policy(part, policy.rpartition("_from_")[2], treatment)
        layer.autocast = autocast
        if is_graph(layer) and (policy == "float32" or not autocast):
            _widen_inputs(layer)


def _parts(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that take on this one's treatment."""
    return _compat.all_layers(layer) if is_leaf(layer) else [layer]


def _widen_inputs(graph: keras.Layer) -> None:
    """Keep a graph from converting its inputs to half precision."""
    for layer in _compat.input_layers(graph):
        if layer.dtype in ("float16", "bfloat16"):
            _compat.set_input_dtype(layer, "float32")


def bookmark(model: keras.Layer) -> Undo:
    """Return a function that undoes whatever the functions here do to the model from now on."""
    layers = _compat.all_layers(model)
    policies = [(layer, _compat.own_policy(layer), layer.autocast) for layer in layers]
    attributes = [(layer, _constants(layer), _treatments.hooks_of(layer)) for layer in layers]
    input_dtypes = [(x, x.dtype) for x in layers if isinstance(x, keras.layers.InputLayer)]

    def undo() -> None:
        for layer, policy, autocast in policies:
            if _compat.own_policy(layer) is not policy:
                _assign_policy(layer, policy)
            layer.autocast = autocast
        for layer, constants, hooks in attributes:
            vars(layer).update(constants)
            _treatments.restore_hooks(layer, hooks)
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


def _set_policy(layer: keras.Layer, name: str, treatment: Treatment = Treatment.AS_IT_IS) -> None:
    """Change a layer's compute dtype and its treatment. Its weights stay as they are."""
    old = _compat.own_policy(layer)
    old_name = old.name.rpartition("_from_")[2]  # A quantized policy is named after another.
    if old_name not in _UNQUANTIZED_POLICIES:
        return
    if (old_name, _treatments.of(layer)) != (name, treatment):
        _assign_policy(layer, _policy_like(old, name, treatment))
    if treatment == Treatment.RESCALED:
        _treatments.hook(layer)
    elif treatment == Treatment.FLOAT32:
        _treatments.keep_through_quantizing(layer)


def _policy_like(old: keras.DTypePolicy, name: str, treatment: Treatment) -> keras.DTypePolicy:
    """The named policy, for weights that are stored and quantized as under the old one."""
    if old.quantization_mode is None:
        policy = keras.DTypePolicy(name)
    else:
        policy = type(old).from_config({**old.get_config(), "source_name": name})
    if treatment != Treatment.AS_IT_IS:
        return _treatments.marked(policy, treatment, old.variable_dtype)
    _compat.change_policy(policy, policy.name, policy.compute_dtype, old.variable_dtype)
    return policy


def _assign_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    constants = _recast_constants(layer, policy.compute_dtype)  # If it raises, nothing has changed.
    layer.dtype_policy = policy
    vars(layer).update(constants)
    if isinstance(layer, keras.layers.Normalization) and layer.built:
        _compat.recompute_normalization(layer)


def _recast_constants(layer: keras.Layer, dtype: str) -> dict[str, Tensor]:
    """The constants that the layer made in its compute dtype, cast to another."""
    recast: dict[str, Tensor] = {}
    if not keras.backend.is_float_dtype(layer.compute_dtype):  # A lookup gives that of its keys.
        return recast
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
    with contextlib.ExitStack() as undo:
        undo.enter_context(precision_kept(model))
        undo.enter_context(_compat.casts_to_float32())
        if any(map(_widening.is_stored_in_half, model.weights)):
            undo.enter_context(_products.widened_late())
        use_float32(model)
        yield


def computes_in_float16(model: keras.Layer) -> bool:
    """Whether any layer's values are float16, so that the loss has to be scaled."""
    return any(layer.compute_dtype == "float16" for layer in _compat.computing_layers(model))


def narrows_its_inputs(layer: keras.Layer) -> bool:
    """Whether this one layer casts what it is given to float16. A graph leaves that to others."""
    autocasts = layer.autocast and not isinstance(layer, keras.Function)
    return autocasts and layer.compute_dtype == "float16"


def uses_float16(model: keras.Layer) -> bool:
    """Whether any layer computes in float16, or did until it was given a treatment."""
    return any(map(is_float16_or_treated, _compat.all_layers(model)))


def weights_use_float16(model: keras.Layer) -> bool:
    """As `uses_float16`, of the layers that have weights.

    A model that is asked for another dtype often leaves its other layers to the global policy.
    """
    layers = filter(_compat.own_weights, _compat.all_layers(model))
    return any(map(is_float16_or_treated, layers))


def is_float16_or_treated(layer: keras.Layer) -> bool:
    """Whether this one layer computes in float16, or did until it was given a treatment."""
    return layer.compute_dtype == "float16" or _treatments.of(layer) != Treatment.AS_IT_IS


def use_float16(model: keras.Layer, treatments: Mapping[str, Treatment]) -> None:
    """Treat the layers at those paths. If no layer is float16 yet, the rest become so.

    A layer that has a stronger treatment keeps it.
    """
    if not uses_float16(model):
        for path, _, layer in walk(model):
            if path in treatments:
                continue
            for part in _parts(layer):
                if part.quantization_mode is None:  # Keras refuses int8 with float16.
                    _set_policy(part, "mixed_float16")
    for path, _, layer in walk(model):
        if path in treatments:
            _treat(layer, treatments[path])
    if ROOT in treatments:
        _name_for_compile(model)


def treat_outermost(model: keras.Layer, treatment: Treatment) -> None:
    """Treat a model, and not the layers in it. If it has a stronger treatment, it keeps that."""
    if treatment > _treatments.of(model):
        _treat(model, treatment)
        _name_for_compile(model)


def _name_for_compile(model: keras.Layer) -> None:
    """A treated model computes in float32, but `compile` scales the loss by its policy's name."""
    if not is_leaf(model) and computes_in_float16(model):
        _set_policy(model, "mixed_float16", _treatments.of(model))
        model.autocast = False  # For a reader that sees only the name.


def _treat(layer: keras.Layer, treatment: Treatment) -> None:
    treatment = max(treatment, _treatments.of(layer))
    for part in _parts(layer):
        _set_policy(part, "float32", treatment)
        _widen_inputs(part)


def scale_loss_as_compile_would(model: keras.Layer) -> None:
    """Wrap the optimizer of a model that has become float16 since it was compiled."""
    optimizer = model.optimizer if getattr(model, "compiled", False) else None
    if optimizer is None or isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return
    model.optimizer = keras.optimizers.LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
    _compat.save_with(model, model.optimizer)
    if optimizer.built:
        model.optimizer.build(_compat.trained_variables(optimizer))
