"""Keras's private names, and the differences between its releases.

Each is here because Keras offers no public way. tests/on_keras/test_compat.py fails when one moves.
Nothing in `keras.src` is imported until it is needed, so that a move breaks only what uses it.
"""

import contextlib
import contextvars
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
from keras import Layer, Model, Variable, ops

from halfstep._patching import Patch, wrap_everywhere
from halfstep.core.formats import Stored
from halfstep.core.state import Tensor
from halfstep.step.engine import Batch

Method: TypeAlias = Callable[..., Any]


# Layers


def all_layers(model: Layer) -> list[Layer]:
    """The model and every layer in it, each once."""
    return model._flatten_layers()


def computing_layers(model: Layer) -> list[Layer]:
    """As `all_layers`, without the input layers, whose dtype policies mean nothing."""
    return [layer for layer in all_layers(model) if not isinstance(layer, keras.layers.InputLayer)]


def sublayers(layer: Layer) -> list[Layer]:
    """The layers that it holds itself."""
    return layer._flatten_layers(include_self=False, recursive=False)


def layer_state(model: Model) -> list[Variable]:
    """Variables that were made non-trainable, such as BatchNorm's, as opposed to frozen later."""
    return [variable for layer in all_layers(model) for variable in layer._non_trainable_variables]


def own_weights(layer: Layer) -> list[Variable]:
    """Its weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def stored_value(variable: Variable) -> Tensor:
    """Its value in its own dtype. Inside a layer, `value` has the layer's compute dtype."""
    from keras.src.backend.common import AutocastScope

    with AutocastScope(None):
        return variable.value


def stored_dtype(variable: Variable) -> str:
    """Its own dtype. Inside a layer, `dtype` is the layer's compute dtype."""
    return variable._dtype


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


def dtype_of(tensor: Tensor) -> str:
    """The name of its dtype, on any backend."""
    return keras.backend.standardize_dtype(tensor.dtype)


def own_policy(layer: Layer) -> keras.DTypePolicy:
    """The policy that the layer goes by, which may be one entry of a map."""
    policy = layer.dtype_policy
    is_map = isinstance(policy, keras.dtype_policies.DTypePolicyMap)
    return policy[layer.path] if is_map and layer.path else policy


def change_policy(
    policy: keras.DTypePolicy, name: str, compute_dtype: str, variable_dtype: str
) -> None:
    """Set what a policy takes from its name. Keras names no float32 layer with float16 weights."""
    policy._name = name
    policy._compute_dtype = compute_dtype
    policy._variable_dtype = variable_dtype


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

INPUT_CONVERSION = Patch(keras.DTypePolicy, "convert_input")
"""A layer casts all of its inputs or none."""

_NOISES = ("normal", "truncated_normal", "uniform")
_MATRIX_PRODUCTS = ("matmul", "dot", "inner", "tensordot", "einsum")
_LAYER_PRODUCTS = (
    "conv",
    "conv_transpose",
    "depthwise_conv",
    "separable_conv",
    "dot_product_attention",
)
_RECURRENCES = ("lstm", "gru", "bidirectional_lstm", "bidirectional_gru")
_FRAMEWORKS = ("keras", "jax", "tensorflow", "torch")

_patches: dict[tuple[int, str], Patch] = {}


def _patch(owner: object, name: str) -> Patch:
    """The one patch of that function. With two, threads could undo them in the wrong order."""
    return _patches.setdefault((id(owner), name), Patch(owner, name))


def _backend() -> Any:
    return importlib.import_module("keras.src.backend")


def _backend_operations() -> Any:
    backend = _backend()
    return getattr(backend, "ops", backend)  # They moved in Keras 3.16.


def _owner_of_product(name: str) -> object:
    operations = _backend_operations()
    return operations.numpy if name in _MATRIX_PRODUCTS else operations.nn


def product(name: str) -> Method:
    """The backend's function behind the product of that name in `keras.ops`."""
    return getattr(_owner_of_product(name), name)


@functools.cache
def product_patches() -> dict[str, Patch]:
    """The operations that multiply and add up. Layers do not say which of them they use."""
    names = (*_MATRIX_PRODUCTS, *_LAYER_PRODUCTS)
    return {name: _patch(_owner_of_product(name), name) for name in names}


@functools.cache
def recurrence_patches() -> list[Patch]:
    """The fused recurrences. A layer uses its cell if they raise `NotImplementedError`."""
    backend = _backend()
    owner = backend if callable(backend.rnn) else backend.rnn  # They moved in Keras 3.16.
    return [_patch(owner, name) for name in _RECURRENCES if hasattr(owner, name)]


def operator_patch(tensor_class: type) -> Patch:
    """That of `@`, which goes to the backend's tensors without passing through Keras."""
    return _patch(tensor_class, "__matmul__")


def call_patch(callable_class: type) -> Patch:
    """That of calling an object of the class."""
    return _patch(callable_class, "__call__")


def reflected_operator_patch(tensor_class: type) -> Patch:
    """That of `@` with a NumPy array on its left."""
    return _patch(tensor_class, "__rmatmul__")


def is_vectorized_by_tensorflow() -> bool:
    """Whether `tf.vectorized_map` or a tape's Jacobian is tracing this call."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__") == "tensorflow.python.ops.parallel_for.control_flow_ops":
            return True
    return False


def is_vectorized_by_torch(tensor: Tensor) -> bool:
    """Whether it is a tensor inside `torch.vmap`, or inside another of those transformations."""
    from torch._C import _functorch

    return _functorch.is_functorch_wrapped_tensor(tensor)


def is_training() -> bool:
    """Whether the layers that are running got `training=True`, or are in a `train_step`.

    `fit` passes `training` only to a model whose `call` takes it.
    """
    from keras.src.backend.common import global_state

    context = global_state.get_global_attribute("current_call_ctx")
    if context is not None and context.get_value("training") is True:
        return True
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code.co_name.endswith("train_step") for frame, _ in frames)


def is_called_by_framework() -> bool:
    """Whether the nearest caller outside halfstep is Keras or one of its backends.

    A PyTorch module that asks the modules in it only passes on its own caller's request.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package != "halfstep" and module != "torch.nn.modules.module":
            return package in _FRAMEWORKS
    return False


def slice_update_patch() -> Patch:
    """That of the function behind `ops.slice_update`."""
    return _patch(_backend_operations().core, "slice_update")


def custom_gradient_patch() -> Patch:
    """That of the function behind `ops.custom_gradient`."""
    return _patch(_backend_operations().core, "custom_gradient")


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


@functools.cache
def _torch_convolution_skipper() -> type:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    aten = torch.ops.aten
    skipped = (aten.convolution.default, aten.mm.default, aten.bmm.default)

    class Skipper(TorchDispatchMode):
        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Tensor:
            if function not in skipped or types:  # A subclass may have more to do than multiply.
                return function(*args, **(kwargs or {}))
            first, second, *rest = args
            outline = function(first.to("meta"), second.to("meta"), *rest)
            return torch.empty_like(outline, device=first.device)

    return Skipper


def torch_convolutions_skipped() -> contextlib.AbstractContextManager[object]:
    """A block in which PyTorch records convolutions for their gradients, and computes none."""
    return _torch_convolution_skipper()()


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


def call_as_a_step_does(model: Model, x: Batch, training: bool) -> Batch:
    """Keras's steps pass `training` only to a model whose `call` takes it."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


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


def is_running(model: Model, method: str) -> bool:
    """Whether a call of that method of the model led to this one. Keras keeps no such flag."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == method and frame.f_locals.get("self") is model:
            return True
    return False


def uses_torch_compile(model: Model) -> bool:
    """Whether Keras would pass the model's steps to `torch.compile`."""
    if hasattr(model, "_use_torch_compile"):
        return model._use_torch_compile()
    return model._should_torch_compile()  # Up to Keras 3.15.


def tensorflow_predictions_patch() -> Patch:
    """That of the function with which `predict` joins the batches of one output."""
    trainer = importlib.import_module("keras.src.backend.tensorflow.trainer")
    return _patch(trainer, "potentially_ragged_concat")


def adds_up_metrics_over_ranks(model: Model) -> bool:
    """Whether each of its test steps holds a collective, as on PyTorch from Keras 3.16 on."""
    return hasattr(model, "ddp_model")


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


def jax_primal(tensor: Tensor) -> Tensor:
    """The value inside a tracer of `jax.grad`. A function that is not ours cannot return it."""
    while hasattr(tensor, "primal"):
        tensor = tensor.primal
    return tensor


# Saving and loading

# They follow the object that is saved or loaded. An Orbax checkpoint has no store of weights.
_STATE_PARAMETERS = ("weights_store", "assets_store", "inner_path")


def portable_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Serialize under the public class: PyTorch's own subclasses run on no other backend."""
    config = keras.saving.serialize_keras_object(optimizer)
    if config["module"].startswith("keras.src.backend.torch."):
        config.update(module="keras.optimizers", registered_name=None)
    return config


def save_with(model: Model, optimizer: keras.Optimizer) -> None:
    """Have files name this optimizer. They would name the one that `compile` was given."""
    model._compile_config.config["optimizer"] = optimizer


def save_without_loss_scale(model: Model) -> None:
    """Have files keep `compile` from wrapping the optimizer."""
    model._compile_config.config["auto_scale_loss"] = False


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


def is_called_from(module: str) -> bool:
    """Whether code of that module led to this call. A copy is made by saving, as a pickle is."""
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals.get("__name__") == module for frame, _ in frames)


def _saving_lib() -> Any:
    return importlib.import_module("keras.src.saving.saving_lib")


Places: TypeAlias = dict[int, str]
"""Where in a weights file each object is written or read, by the object's `id`."""


@contextlib.contextmanager
def _places_of_file(current: contextvars.ContextVar[Places], path: str) -> Iterator[Places]:
    """Keras's recursion shares one table, which begins at the file's outermost object."""
    places = current.get({}) if path else {}
    token = current.set(places)
    try:
        yield places
    finally:
        current.reset(token)


def after_saving_weights(listener: Callable[[Model, Any, bool, Places], None]) -> None:
    """Patch the writing of all weights files, for good, those in `.keras` files included.

    The listener gets the outermost model, the open file, whether a config is saved too, and the
    places of what was written.
    """
    current = contextvars.ContextVar[Places]("saved_places")

    def save(original: Method, saveable: object, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_STATE_PARAMETERS, args, strict=False)) | kwargs
        file = given["weights_store"]
        path = given["inner_path"]
        with _places_of_file(current, path) as places:
            if id(saveable) not in (kwargs.get("visited_saveables") or ()):
                places[id(saveable)] = path
            original(saveable, *args, **kwargs)
        if isinstance(saveable, Model) and file is not None and path == "":
            listener(saveable, file, given["assets_store"] is not None, places)

    wrap_everywhere(_saving_lib(), "_save_state", save)


def after_loading_weights(listener: Callable[[Model, Any, str, Places], None]) -> None:
    """Patch the reading of all weights files, for good.

    The listener gets each model that was loaded, the open file, the model's path in it, and the
    places of what has been read.
    """
    current = contextvars.ContextVar[Places]("loaded_places")

    def load(original: Method, saveable: object, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_STATE_PARAMETERS, args, strict=False)) | kwargs
        file = given["weights_store"]
        path = given["inner_path"]
        is_new = id(saveable) not in (kwargs.get("visited_saveables") or ())
        with _places_of_file(current, path) as places:
            original(saveable, *args, **kwargs)
        # Keras tries an object that failed again, under each other attribute that holds it.
        has_loaded = id(saveable) in (kwargs.get("visited_saveables") or ())
        if is_new and (has_loaded or id(saveable) not in places):
            places[id(saveable)] = path
        will_raise = kwargs.get("failed_saveables") and not kwargs.get("skip_mismatch")
        if isinstance(saveable, Model) and file is not None and is_new and not will_raise:
            listener(saveable, file, path, places)

    wrap_everywhere(_saving_lib(), "_load_state", load)


def after_tensorflow_checkpoint(listener: Callable[[list[Model]], None]) -> None:
    """Patch the writing of a `tf.train.Checkpoint`, for good. The listener gets its models.

    A `CheckpointManager` calls none of the checkpoint's public methods.
    """
    import tensorflow as tf

    def write(original: Method, checkpoint: object, *args: Any, **kwargs: Any) -> object:
        result = original(checkpoint, *args, **kwargs)
        held = tf.train.TrackableView(checkpoint).descendants()
        listener([each for each in held if isinstance(each, Model)])
        return result

    wrap_everywhere(tf.train.Checkpoint, "_write", write)


def around_saving_legacy_file(hook: Method) -> None:
    """Patch the writing of whole models to `.h5` files, for good."""
    module = importlib.import_module("keras.src.legacy.saving.legacy_h5_format")
    wrap_everywhere(module, "save_model_to_hdf5", hook)


def after_compile_from_config(listener: Callable[[Model, Stored], None]) -> None:
    """Patch every model, for good: one that is being loaded runs no other code of halfstep's."""
    original = Model.compile_from_config

    @functools.wraps(original)
    def compile_from_config(model: Model, config: Stored) -> None:
        original(model, config)
        listener(model, config)

    Model.compile_from_config = compile_from_config


def before_get_compile_config(listener: Callable[[Model], None]) -> None:
    """Patch every model, for good: one that is made of treated layers has no hooks of its own."""
    original = Model.get_compile_config

    @functools.wraps(original)
    def get_compile_config(model: Model) -> Stored:
        if model.compiled and hasattr(model, "_compile_config"):
            listener(model)
        return original(model)

    Model.get_compile_config = get_compile_config


def around_policy_serialization(
    on_write: Callable[[keras.DTypePolicy, dict[str, Any]], None],
    on_read: Callable[[keras.DTypePolicy, object], keras.DTypePolicy],
) -> None:
    """Patch how layers store their dtype policies, for good.

    A policy of a class of halfstep's would need halfstep to load.
    """
    module: Any = sys.modules[keras.dtype_policies.serialize.__module__]
    original_serialize = module.serialize
    original_deserialize = module.deserialize

    @functools.wraps(original_serialize)
    def serialize(dtype_policy: keras.DTypePolicy) -> dict[str, Any]:
        config = original_serialize(dtype_policy)
        on_write(dtype_policy, config)
        return config

    @functools.wraps(original_deserialize)
    def deserialize(config: object, custom_objects: object = None) -> keras.DTypePolicy:
        return on_read(original_deserialize(config, custom_objects), config)

    module.serialize = serialize
    module.deserialize = deserialize


def after_layer_init(listener: Callable[[Layer], None]) -> None:
    """Patch every layer, for good: one of Keras's own that is loaded runs no code of halfstep's."""
    original = Layer.__init__

    @functools.wraps(original)
    def init(layer: Layer, /, *args: object, **kwargs: object) -> None:
        original(layer, *args, **kwargs)
        listener(layer)

    # Keras reads the signature with `getfullargspec`, which does not look through a wrapper.
    vars(init)["__signature__"] = inspect.signature(original)
    Layer.__init__ = init


def after_model_build(listener: Callable[[Model], None]) -> None:
    """Patch every model, for good. A graph is built as soon as it has its layers."""
    original = Model._post_build

    def post_build(model: Model) -> None:
        original(model)
        listener(model)

    Model._post_build = post_build


def set_class(layer: Layer, subclass: type) -> None:
    """Change a layer's class. Only a class is asked to load a layer, and can restore a repair."""
    layer.__class__ = subclass


def view_as(layer: Layer, base: type) -> Layer:
    """A stand-in of a base class, sharing the layer's attributes, for Keras to serialize."""
    view: Layer = object.__new__(base)
    vars(view).update(vars(layer))
    return view
