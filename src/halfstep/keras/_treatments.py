"""How a layer carries its treatment: as a mark on its dtype policy, which Keras itself ignores."""

import copy
import functools
from typing import Any

import keras

from halfstep import _patching
from halfstep.core import formats
from halfstep.diagnosis.plan import Treatment
from halfstep.keras import _compat, _layers, _products, _stored
from halfstep.keras._backends import control
from halfstep.keras._compat import Method

_CONFIG_KEY = "halfstep"
_HOOKED = "_halfstep_is_hooked"
_QUANTIZE_HOOKED = "_halfstep_quantize_is_hooked"
_HOOKED_METHODS = ("call", "quantized_call", "rematerialized_call", "quantize")


class _MarkedName(str):
    """The name of a treated policy. Of a policy, `Layer.from_config` passes on only the name."""

    treatment: Treatment
    variable_dtype: str


def marked(
    policy: keras.DTypePolicy, treatment: Treatment, variable_dtype: str
) -> keras.DTypePolicy:
    """A policy of the same name that computes in float32, and says why."""
    name = _MarkedName(policy.name)
    name.treatment = treatment
    name.variable_dtype = variable_dtype
    result = copy.copy(policy)
    _compat.change_policy(result, name, "float32", variable_dtype)
    return result


def of(layer: keras.Layer) -> Treatment:
    """The layer's treatment. Assigning it another dtype policy ends that."""
    name = _compat.own_policy(layer).name
    return name.treatment if isinstance(name, _MarkedName) else Treatment.AS_IT_IS


def is_all_rescaled(graph: keras.Layer) -> bool:
    """Whether it holds layers, and all are rescaled. Such a graph is rescaled when it is made."""
    layers = [layer for layer in _compat.computing_layers(graph) if not _layers.is_graph(layer)]
    return bool(layers) and all(of(layer) == Treatment.RESCALED for layer in layers)


# The hooks through which a layer's products follow its mark


def hook(model: keras.Layer) -> None:
    """Hook a layer, and those inside it, which must not take on its treatment."""
    for layer in _compat.computing_layers(model):
        if not is_hooked(layer):
            _hook(layer)


def _hook(layer: keras.Layer) -> None:
    # Rematerialization wraps these two methods, and so runs the hook again.
    call = control.opaque(functools.partial(_call, layer))
    _patching.wrap_method(layer, "call", call)
    _patching.wrap_method(layer, "quantized_call", call)
    _patching.wrap_method(layer, "rematerialized_call", _rematerialized_call)
    keep_through_quantizing(layer)
    vars(layer)[_HOOKED] = True


def keep_through_quantizing(layer: keras.Layer) -> None:
    """The one hook that a layer in float32 needs."""
    if _QUANTIZE_HOOKED not in vars(layer):
        _patching.wrap_method(layer, "quantize", functools.partial(_quantize, layer))
        vars(layer)[_QUANTIZE_HOOKED] = True


def is_hooked(layer: keras.Layer) -> bool:
    """Whether `hook` has seen to it."""
    return _HOOKED in vars(layer)


def hooks_of(layer: keras.Layer) -> dict[str, object]:
    """The instance's own entries that `hook` sets, for `restore_hooks`."""
    own = vars(layer)
    names = (_HOOKED, _QUANTIZE_HOOKED, *_HOOKED_METHODS)
    return {name: own[name] for name in names if name in own}


def restore_hooks(layer: keras.Layer, hooks: dict[str, object]) -> None:
    """Put back what `hooks_of` gave."""
    for name in hooks_of(layer):
        del vars(layer)[name]
    vars(layer).update(hooks)


def _call(layer: keras.Layer, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    is_rescaled = of(layer) == Treatment.RESCALED
    with _products.rescaled(layer) if is_rescaled else _products.as_written():
        return method(*args, **kwargs)


def _rematerialized_call(method: Method, call: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Give Keras a new function each time, as a bound method is.

    JAX would reuse its trace of one that it had seen, with the weights and dtypes of that time.
    """

    @functools.wraps(call)
    def new_call(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return method(new_call, *args, **kwargs)


def _quantize(layer: keras.Layer, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Keep the treatment. Keras makes the quantized policy anew, from the old one's name."""
    treatment = of(layer)
    variable_dtype = layer.variable_dtype
    result = method(*args, **kwargs)
    if of(layer) != treatment:
        layer.dtype_policy = marked(_compat.own_policy(layer), treatment, variable_dtype)
    return result


# Saving, loading and cloning


def _write_mark(policy: keras.DTypePolicy, config: dict[str, Any]) -> None:
    """Add an entry beside the policy's own config, where Keras looks for none."""
    name = getattr(policy, "name", None)
    if not isinstance(name, _MarkedName):
        return
    if "name" in config["config"]:
        config["config"]["name"] = str(name)
    content = {"treatment": name.treatment.name.lower(), "variable_dtype": name.variable_dtype}
    config[_CONFIG_KEY] = formats.KERAS_TREATMENT.write(content)


def _read_mark(policy: keras.DTypePolicy, config: object) -> keras.DTypePolicy:
    if not isinstance(config, dict) or _CONFIG_KEY not in config:
        return policy
    treatment, variable_dtype = _stored.mark(config[_CONFIG_KEY])
    return marked(policy, treatment, variable_dtype)


def _treat_new_layer(layer: keras.Layer) -> None:
    """A layer that is made with a marked policy, or with the name of one, has that treatment."""
    name = layer.dtype_policy.name
    if isinstance(name, _MarkedName):
        layer.dtype_policy = marked(layer.dtype_policy, name.treatment, name.variable_dtype)
        if not is_hooked(layer):
            _hook(layer)


def _treat_new_graph(model: keras.Model) -> None:
    """The config of a graph holds no dtype, so a graph goes by its layers."""
    if isinstance(model, keras.Sequential):
        if model.layers and of(model.layers[0]) != Treatment.AS_IT_IS:
            model.autocast = False  # It would narrow what its first layer takes in float32.
    elif _layers.is_graph(model) and of(model) == Treatment.AS_IT_IS and is_all_rescaled(model):
        model.dtype_policy = marked(keras.DTypePolicy("float32"), Treatment.RESCALED, "float32")
        hook(model)


def _save_loss_scaling(model: keras.Model) -> None:
    """Have a treated model's file say whether its optimizer is wrapped.

    Loading would go by the name of the model's policy, which a treatment changes. With another
    wrapping than it was saved with, the optimizer would lose its slots.
    """
    if all(of(layer) == Treatment.AS_IT_IS for layer in _compat.all_layers(model)):
        return
    if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        _compat.save_with(model, model.optimizer)
    elif not _layers.is_custom(model):  # A `compile` of its own may not take the argument.
        _compat.save_without_loss_scale(model)


_compat.around_policy_serialization(_write_mark, _read_mark)
_compat.after_layer_init(_treat_new_layer)
_compat.after_model_build(_treat_new_graph)
_compat.before_get_compile_config(_save_loss_scaling)
