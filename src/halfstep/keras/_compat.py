"""Keras's private names, and the differences between its releases.

Each is here because Keras offers no public way. tests/on_keras/test_compat.py fails when one moves.
Nothing in `keras.src` is imported until it is needed, so that a move breaks only what uses it.
"""

import contextlib
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
from keras import Layer, Model, Variable, ops

from halfstep._patching import Patch
from halfstep.core.formats import Stored
from halfstep.core.state import Tensor
from halfstep.step.engine import Batch

Method: TypeAlias = Callable[..., Any]


# Layers


def all_layers(model: Layer) -> list[Layer]:
    """The model and every layer in it, each once."""
    return model._flatten_layers()


def sublayers(layer: Layer) -> list[Layer]:
    """The layers that it holds itself."""
    return layer._flatten_layers(include_self=False, recursive=False)


def layer_state(model: Model) -> list[Variable]:
    """Variables that were made non-trainable, such as BatchNorm's, as opposed to frozen later."""
    return [variable for layer in all_layers(model) for variable in layer._non_trainable_variables]


def own_weights(layer: Layer) -> list[Variable]:
    """Its weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def sharding(variable: Variable) -> Any:
    """A JAX variable's sharding, or `None`. Its value cannot tell while a step is traced."""
    layout = variable._layout
    return getattr(layout, "backend_layout", layout)


def copy_mask(source: Tensor, target: Tensor) -> Tensor:
    """Give `target` the Keras mask of `source`, if that has one, and return it."""
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

    mask = get_keras_mask(source)
    if mask is not None:
        set_keras_mask(target, mask)
    return target


def global_seed() -> Variable:
    """The variable behind `keras.random` calls that are given no seed."""
    from keras.src.random.seed_generator import global_seed_generator

    return global_seed_generator().state


# Dtypes


def policy(name: str, variable_dtype: str) -> keras.DTypePolicy:
    """The named policy, for weights that are stored in another dtype. Keras names no such pair."""
    chosen = keras.DTypePolicy(name)
    chosen._variable_dtype = variable_dtype
    return chosen


def input_layers(graph: Layer) -> list[keras.layers.InputLayer]:
    """A graph converts its inputs to their dtypes. `Sequential` takes that from its first layer."""
    return [layer for layer in sublayers(graph) if isinstance(layer, keras.layers.InputLayer)]


def set_input_dtype(layer: keras.layers.InputLayer, dtype: str) -> None:
    """Change the dtype to which a graph converts that input."""
    layer._dtype = dtype
    layer.output._dtype = dtype


def recompute_normalization(layer: Layer) -> None:
    """Make a `Normalization` layer's constants anew: in float16 the variance may have been inf."""
    if layer.input_mean is None:
        layer.finalize_state()
    else:
        layer.build(layer._build_input_shape)


# Patches of the backend's operations. Each lasts for a block, and only for the thread in it.

LAYER_CALL = Patch(Layer, "__call__")
"""Keras has no hooks, and only `Layer.__call__` sees a layer's inputs before they are cast."""

_NOISES = ("normal", "truncated_normal", "uniform")
_MATRIX_PRODUCTS = ("matmul", "dot", "einsum")
_LAYER_PRODUCTS = (
    "conv",
    "conv_transpose",
    "depthwise_conv",
    "separable_conv",
    "dot_product_attention",
)

_patches: dict[tuple[int, str], Patch] = {}


def _patch(owner: object, name: str) -> Patch:
    """The one patch of that function. With two, threads could undo them in the wrong order."""
    return _patches.setdefault((id(owner), name), Patch(owner, name))


def _backend() -> Any:
    return importlib.import_module("keras.src.backend")


def _backend_operations() -> Any:
    backend = _backend()
    return getattr(backend, "ops", backend)  # They moved in Keras 3.16.


def product_patches() -> dict[str, Patch]:
    """The operations whose multiply-adds the diagnosis counts. Layers do not say what they do."""
    operations = _backend_operations()
    patches = {name: _patch(operations.numpy, name) for name in _MATRIX_PRODUCTS}
    for name in _LAYER_PRODUCTS:
        patches[name] = _patch(operations.nn, name)
    return patches


@contextlib.contextmanager
def random_in_float32() -> Iterator[None]:
    """Draw float16 noise and masks in float32: what a seed gives can depend on the dtype."""

    def noise(original: Method, *args: object, **kwargs: object) -> Tensor:
        dtype = kwargs.get("dtype")
        if dtype is None or keras.backend.standardize_dtype(dtype) != "float16":
            return original(*args, **kwargs)
        kwargs["dtype"] = "float32"
        return ops.cast(original(*args, **kwargs), dtype)

    def dropout(original: Method, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
        outputs = original(ops.cast(inputs, "float32"), *args, **kwargs)
        return ops.cast(outputs, inputs.dtype)

    random = _backend().random
    with contextlib.ExitStack() as undo:
        undo.enter_context(_patch(random, "dropout").through(dropout))
        for name in _NOISES:
            undo.enter_context(_patch(random, name).through(noise))
        yield


@contextlib.contextmanager
def casts_to_float32() -> Iterator[None]:
    """Have a cast to half precision give float32. A layer may name a dtype against its policy."""

    def cast(original: Method, x: Tensor, dtype: object) -> Tensor:
        is_half = keras.backend.standardize_dtype(dtype) in ("float16", "bfloat16")
        return original(x, "float32" if is_half else dtype)

    operations = _backend_operations()
    with _patch(operations, "cast").through(cast), _patch(operations.core, "cast").through(cast):
        yield


# Training

EPOCH_LOGS_METHOD = "_get_metrics_result_or_logs"
FLATTEN_LOGS_METHOD = "_flatten_metrics_in_order"

NEEDED_OF_A_MODEL = (EPOCH_LOGS_METHOD, FLATTEN_LOGS_METHOD)
"""The private attributes of a model that `prepare` replaces, on every backend."""


def require(model: Model, names: Sequence[str]) -> None:
    """Refuse a model that lacks one of those private attributes."""
    missing = [name for name in names if not hasattr(model, name)]
    if missing:
        raise RuntimeError(
            f"halfstep.keras.prepare cannot protect a model under Keras {keras.__version__}: it "
            f"relies on `Model.{missing[0]}`, which this model does not have. The model was left "
            "as it was. Upgrade halfstep, or install an earlier Keras, from 3.13 on."
        )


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
    if isinstance(loss, keras.Loss):
        return loss
    from keras.src.losses.losses import LossFunctionWrapper

    return LossFunctionWrapper(loss, dtype="float32")


def loss_tracker(model: Model) -> keras.Metric:
    """The metric that is logged as `loss`."""
    return model._loss_tracker


def trained_variables(optimizer: keras.Optimizer) -> list[Variable]:
    """The variables that the optimizer was built for."""
    return optimizer._trainable_variables


def model_being_built() -> Model | None:
    """The nearest model whose method led to this call, or `None`.

    Keras builds a model's optimizer without handing it the model, and offers no later hook.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        owner = frame.f_locals.get("self")
        if isinstance(owner, Model):
            return owner
    return None


def uses_torch_compile(model: Model) -> bool:
    """Whether Keras would pass the model's steps to `torch.compile`."""
    if hasattr(model, "_use_torch_compile"):
        return model._use_torch_compile()
    return model._should_torch_compile()  # Up to Keras 3.15.


# Training on JAX, where Keras takes the values out of the variables while a loop runs

GET_JAX_STATE_METHOD = "_get_jax_state"
"""It takes one flag for each of `JAX_STATE_GROUPS`, and returns the values of those groups."""

JAX_STATE_GROUPS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)
JAX_PURGE_FLAG = "purge_model_variables"

NEEDED_OF_A_MODEL_ON_JAX = (GET_JAX_STATE_METHOD, "jax_state_sync", "_jax_state_synced")


def set_jax_state(model: Model, values_by_group: dict[str, object]) -> None:
    """Set the values that `jax_state_sync` will give to the variables."""
    model._jax_state = values_by_group


def update_jax_state(model: Model, state: Sequence[object]) -> None:
    """As `set_jax_state`, with newer values for the same groups."""
    groups = getattr(model, "_jax_state", None) or ()
    model._jax_state = dict(zip(groups, state, strict=False))


def mark_jax_variables_stale(model: Model) -> None:
    """Otherwise `jax_state_sync` does nothing."""
    model._jax_state_synced = False


def are_of_one_trace(a: Tensor, b: Tensor) -> bool:
    """Whether `a` can be used with `b`. JAX has no public way to ask if a trace has ended."""
    return not hasattr(a, "_trace") or a._trace is getattr(b, "_trace", None)


# Saving and loading


def portable_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Serialize under the public class: PyTorch's own subclasses run on no other backend."""
    config = keras.saving.serialize_keras_object(optimizer)
    if config["module"].startswith("keras.src.backend.torch."):
        config.update(module="keras.optimizers", registered_name=None)
    return config


def save_with(model: Model, optimizer: keras.Optimizer) -> None:
    """Have files name this optimizer. They would name the one that `compile` was given."""
    model._compile_config.config["optimizer"] = optimizer


def is_being_serialized(layer: Layer) -> bool:
    """Whether a call of `keras.saving.serialize_keras_object(layer)` is under way, at any depth.

    The serializer has no method of its own to call. It calls `get_config`, as users do.
    """
    serializer = inspect.unwrap(keras.saving.serialize_keras_object).__code__
    first_parameter = serializer.co_varnames[0]
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is serializer and frame.f_locals.get(first_parameter) is layer:
            return True
    return False


def after_compile_from_config(listener: Callable[[Model, Stored], None]) -> None:
    """Patch every model, for good: one that is being loaded runs no other code of halfstep's."""
    original = Model.compile_from_config

    @functools.wraps(original)
    def compile_from_config(model: Model, config: Stored) -> None:
        original(model, config)
        listener(model, config)

    Model.compile_from_config = compile_from_config


def set_class(layer: Layer, subclass: type) -> None:
    """Change a layer's class. Only a class is asked to load a layer, and can restore a repair."""
    layer.__class__ = subclass


def view_as(layer: Layer, base: type) -> Layer:
    """A stand-in of a base class, sharing the layer's attributes, for Keras to serialize."""
    view: Layer = object.__new__(base)
    vars(view).update(vars(layer))
    return view
