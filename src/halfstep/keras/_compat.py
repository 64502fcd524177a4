"""Keras's private names, the differences between its releases, and halfstep's patches.

Each is here because Keras offers no public way. tests/on_keras/test_compat.py fails when one moves.
"""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
from keras import Layer, Model, Variable, ops
from keras.src import backend as private_backend
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.random.seed_generator import global_seed_generator

from halfstep import _interrupts
from halfstep._patching import Patch, wrap_method
from halfstep.core.formats import Stored
from halfstep.core.state import Tensor
from halfstep.step.engine import Batch

Method: TypeAlias = Callable[..., Any]

_JAX_GROUPS = [f"{x}_variables" for x in ("trainable", "non_trainable", "optimizer", "metrics")]

EPOCH_LOGS_METHOD = "_get_metrics_result_or_logs"
FLATTEN_LOGS_METHOD = "_flatten_metrics_in_order"

LAYER_CALL = Patch(Layer, "__call__")
"""Keras has no hooks, and only `Layer.__call__` sees a layer's inputs before they are cast."""

_NOISES = [Patch(private_backend.random, x) for x in ("normal", "truncated_normal", "uniform")]
_DROPOUT = Patch(private_backend.random, "dropout")


_OPS = getattr(private_backend, "ops", private_backend)  # They moved in Keras 3.16.
_CASTS = [Patch(_OPS, "cast"), Patch(_OPS.core, "cast")]

PRODUCTS = {
    **{name: Patch(_OPS.numpy, name) for name in ("matmul", "dot", "einsum")},
    **{
        name: Patch(_OPS.nn, name)
        for name in (
            "conv",
            "conv_transpose",
            "depthwise_conv",
            "separable_conv",
            "dot_product_attention",
        )
    },
}
"""The operations whose multiply-adds the diagnosis counts. Layers do not say what they compute."""


def all_layers(model: Layer) -> list[Layer]:
    """The model and every layer in it, each once."""
    return model._flatten_layers()


def sublayers(layer: Layer) -> list[Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def layer_state(model: Model) -> list[Variable]:
    """Variables that were made non-trainable, such as BatchNorm's, as opposed to frozen later."""
    return [v for layer in all_layers(model) for v in layer._non_trainable_variables]


def own_weights(layer: Layer) -> list[Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def recompute_normalization(layer: Layer) -> None:
    """Make a `Normalization` layer's constants anew: in float16 the variance may have been inf."""
    if layer.input_mean is None:
        layer.finalize_state()
    else:
        layer.build(layer._build_input_shape)


@contextlib.contextmanager
def random_in_float32() -> Iterator[None]:
    """Draw float16 noise and masks in float32: what a seed gives can depend on the dtype."""

    def noise(draw: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        dtype = kwargs.get("dtype")
        if dtype is None or keras.backend.standardize_dtype(dtype) != "float16":
            return draw(*args, **kwargs)
        return ops.cast(draw(*args, **kwargs | {"dtype": "float32"}), dtype)

    def dropout(
        drop: Callable[..., Tensor], inputs: Tensor, *args: object, **kwargs: object
    ) -> Tensor:
        return ops.cast(drop(ops.cast(inputs, "float32"), *args, **kwargs), inputs.dtype)

    with _DROPOUT.through(dropout), contextlib.ExitStack() as undo:
        for patch in _NOISES:
            undo.enter_context(patch.through(noise))
        yield


@contextlib.contextmanager
def casts_to_float32() -> Iterator[None]:
    """Have a cast to half precision give float32. A layer may name a dtype against its policy."""

    def cast(original: Method, x: Tensor, dtype: object) -> Tensor:
        half = keras.backend.standardize_dtype(dtype) in ("float16", "bfloat16")
        return original(x, "float32" if half else dtype)

    with _CASTS[0].through(cast), _CASTS[1].through(cast):
        yield


def policy(name: str, variable_dtype: str) -> keras.DTypePolicy:
    """The named policy, for weights that are stored in another dtype. Keras names no such pair."""
    chosen = keras.DTypePolicy(name)
    chosen._variable_dtype = variable_dtype
    return chosen


def input_layers(graph: Layer) -> list[keras.layers.InputLayer]:
    """A graph converts its inputs to their dtypes. `Sequential` takes that from its first layer."""
    return [x for x in sublayers(graph) if isinstance(x, keras.layers.InputLayer)]


def set_input_dtype(layer: keras.layers.InputLayer, dtype: str) -> None:
    layer._dtype = layer.output._dtype = dtype


def save_with(model: Model, optimizer: keras.Optimizer) -> None:
    """A file names the optimizer that `compile` was given, and not the one that the model has."""
    model._compile_config.config["optimizer"] = optimizer


def is_called_to_serialize() -> bool:
    """Whether Keras's serializer called our caller. It has no method of its own to call."""
    return sys._getframe(2).f_globals["__name__"].startswith("keras.src.saving.")


def widened_attention(attention: Callable[..., Tensor], *args: Tensor, **kwargs: object) -> Tensor:
    """A detour for JAX's fused attention, which XLA cannot differentiate in float16 on CPU.

    Keras calls it with no way to opt out. It takes its scores in float32 anyway.
    """
    wide = [ops.cast(x, "float32") if x.dtype == "float16" else x for x in args[:3]]
    return ops.cast(attention(*wide, *args[3:], **kwargs), args[0].dtype)


def global_seed() -> Variable:
    """The variable behind `keras.random` calls that are given no seed."""
    return global_seed_generator().state


def sharding(variable: Variable) -> Any:
    """A JAX variable's sharding, or `None`. Its value cannot tell while a step is traced."""
    layout = variable._layout
    return getattr(layout, "backend_layout", layout)


def trained_variables(optimizer: keras.Optimizer) -> list[Variable]:
    return optimizer._trainable_variables


def portable_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Serialize under the public class: PyTorch's own subclasses run on no other backend."""
    config = keras.saving.serialize_keras_object(optimizer)
    if config["module"].startswith("keras.src.backend.torch."):
        config.update(module="keras.optimizers", registered_name=None)
    return config


def copy_mask(source: Tensor, target: Tensor) -> Tensor:
    if (mask := get_keras_mask(source)) is not None:
        set_keras_mask(target, mask)
    return target


def build_for(model: Model, batch: Batch) -> None:
    """Create the variables of the model, its loss, metrics and optimizer without running it."""
    model._symbolic_build(data_batch=batch)


def compute_loss(
    model: Model, x: Batch, y: Batch, y_pred: Batch, weight: Batch, training: bool
) -> Tensor:
    """`model.compute_loss`, which subclasses may define without a `training` argument."""
    return model._compute_loss(x, y, y_pred, sample_weight=weight, training=training)


def loss_object(identifier: object) -> keras.Loss:
    """A `keras.Loss` for whatever `compile` takes as one loss."""
    loss = keras.losses.get(identifier)
    return loss if isinstance(loss, keras.Loss) else LossFunctionWrapper(loss, dtype="float32")


def loss_tracker(model: Model) -> keras.Metric:
    return model._loss_tracker


def model_being_built() -> Model | None:
    """The nearest model whose method led to this call, or `None`.

    Keras builds a model's optimizer without handing it the model, and offers no later hook.
    """
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((owner for owner in owners if isinstance(owner, Model)), None)


def after_compile_from_config(listener: Callable[[Model, Stored], None]) -> None:
    """Patch every model, for good: one that is being loaded runs no other code of halfstep's."""
    original = Model.compile_from_config

    @functools.wraps(original)
    def compile_from_config(model: Model, config: Stored) -> None:
        original(model, config)
        listener(model, config)

    Model.compile_from_config = compile_from_config


def are_of_one_trace(a: Tensor, b: Tensor) -> bool:
    """JAX has no public way to ask whether a traced value has outlived its trace."""
    return not hasattr(a, "_trace") or a._trace is getattr(b, "_trace", None)


def note_jax_state(model: Model, state: Sequence[object]) -> None:
    """Replace the groups of values that `jax_state_sync` will give to the variables."""
    model._jax_state = dict(zip(model._jax_state or (), state, strict=False))


def keep_jax_state(model: Model) -> None:
    """On JAX, Keras empties the variables, donates their values, and refills them on success only.

    Note each state where `jax_state_sync` looks for it before a signal is handled, and sync always.
    """

    def taking(method: Method, **groups: bool) -> object:
        with _interrupts.deferred():
            state = method(**groups)
            model._jax_state = dict(zip(filter(groups.get, _JAX_GROUPS), state, strict=True))
            if groups.get("purge_model_variables"):
                model._jax_state_synced = False
        return state

    def stepping(function: Method, state: object, data: object) -> object:
        with _interrupts.deferred():
            result = function(state, data)
            note_jax_state(model, result[1])
        return result

    def making(name: str, method: Method, *args: object, **kwargs: object) -> object:
        old, result = getattr(model, name), method(*args, **kwargs)
        if (new := getattr(model, name)) is not old:
            setattr(model, name, functools.partial(stepping, new))
        return result

    def syncing(method: Method, *args: object, **kwargs: object) -> object:
        try:
            return method(*args, **kwargs)
        finally:
            with _interrupts.deferred():
                model.jax_state_sync()

    vars(model).setdefault("_jax_state", None)
    wrap_method(model, "_get_jax_state", taking)
    for verb, loop in (("train", "fit"), ("test", "evaluate"), ("predict", "predict")):
        wrap_method(model, f"make_{verb}_function", functools.partial(making, f"{verb}_function"))
        wrap_method(model, f"{verb}_on_batch", syncing)
        wrap_method(model, loop, syncing)


def uses_torch_compile(model: Model) -> bool:
    return (getattr(model, "_use_torch_compile", None) or model._should_torch_compile)()  # To 3.15.


def set_class(layer: Layer, subclass: type) -> None:
    """Only a layer's class is asked to load it, so only a class can restore more than a config."""
    layer.__class__ = subclass


def view_as(layer: Layer, base: type) -> Layer:
    """A stand-in of a base class, sharing the layer's attributes, for Keras to serialize."""
    view: Layer = object.__new__(base)
    vars(view).update(vars(layer))
    return view
