"""Keras's private names, the differences between its releases, and halfstep's patches.

Each is here because Keras offers no public way. tests/on_keras/test_compat.py fails when one moves.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import Layer, Model, Variable, ops
from keras.src import backend as private_backend
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.random.seed_generator import global_seed_generator

from halfstep._patching import Patch
from halfstep.core.state import Tensor
from halfstep.step.engine import Batch

EPOCH_LOGS_METHOD = "_get_metrics_result_or_logs"
FLATTEN_LOGS_METHOD = "_flatten_metrics_in_order"

LAYER_CALL = Patch(Layer, "__call__")
"""Keras has no hooks, and only `Layer.__call__` sees a layer's inputs before they are cast."""

_NOISES = [Patch(private_backend.random, x) for x in ("normal", "truncated_normal", "uniform")]
_DROPOUT = Patch(private_backend.random, "dropout")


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


def draws_random_numbers(layer: Layer) -> bool:
    return bool(layer._seed_generators)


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
    """The model whose method called our caller, or `None`.

    Keras loads a model's optimizer without handing it the model, and offers no later hook.
    """
    owner = sys._getframe(2).f_locals.get("self")
    return owner if isinstance(owner, Model) else None


def hand_back(model: Model, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
    """Give JAX variables their values: `fit` empties them, and refills them only on success."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value
    model._jax_state_synced = True


def uses_torch_compile(model: Model) -> bool:
    return (getattr(model, "_use_torch_compile", None) or model._should_torch_compile)()  # To 3.15.


def set_method(model: Model, name: str, method: Callable[..., object]) -> None:
    """Override a method of this one model. `fit` has no hook that can wrap a training step."""
    vars(model)[name] = method


@contextlib.contextmanager
def train_step_replaced(model: Model, step: Callable[..., object]) -> Iterator[None]:
    """Keras takes the step when it makes `train_function`; up to 3.15, in PyTorch, on each call."""
    own = vars(model).get("train_step")
    set_method(model, "train_step", step)
    try:
        yield
    finally:
        del vars(model)["train_step"]
        if own is not None:
            set_method(model, "train_step", own)


def set_class(layer: Layer, subclass: type) -> None:
    """Only a layer's class is asked to load it, so only a class can restore more than a config."""
    layer.__class__ = subclass


def view_as(layer: Layer, base: type) -> Layer:
    """A stand-in of a base class, sharing the layer's attributes, for Keras to serialize."""
    view: Layer = object.__new__(base)
    vars(view).update(vars(layer))
    return view
