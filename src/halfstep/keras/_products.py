"""The one place where Keras's products are intercepted, to be rescaled and to be counted."""

import contextlib
import contextvars
import dataclasses
import functools
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from halfstep.core.state import Tensor
from halfstep.diagnosis.trace import Trace
from halfstep.keras import _calls, _compat, _widening
from halfstep.keras._backends import products
from halfstep.keras._calls import Operation

_RESCALABLE_DTYPES = {"float16", "bfloat16", "float32"}
_INTEGER_DTYPES = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}
_OPERAND_DTYPES = _RESCALABLE_DTYPES | _INTEGER_DTYPES
_FOREIGN_LAYERS = (keras.layers.JaxLayer, keras.layers.TorchModuleWrapper, keras.layers.TFSMLayer)


@dataclasses.dataclass(frozen=True)
class _Mode:
    """What happens to the products of one thread."""

    is_patched: bool = False
    layer: keras.Layer | None = None  # The rescaled layer whose own code is running.
    trace: Trace | None = None
    widens_late: bool = False  # Whether a half-precision weight is widened anew for each use.


_IDLE = _Mode()
_mode = contextvars.ContextVar("mode", default=_IDLE)


@contextlib.contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    token = _mode.set(dataclasses.replace(_mode.get(), **changes))
    try:
        yield
    finally:
        _mode.reset(token)


@contextlib.contextmanager
def _intercepted(**changes: Any) -> Iterator[None]:
    """A block in which products come here, under a changed mode."""
    with contextlib.ExitStack() as undo:
        if not _mode.get().is_patched:
            for name, patch in _compat.product_patches().items():
                undo.enter_context(patch.through(functools.partial(_product, name)))
            for tensor_class in products.tensor_classes():
                undo.enter_context(_compat.operator_patch(tensor_class).through(_operator))
                reflected = _compat.reflected_operator_patch(tensor_class)
                undo.enter_context(reflected.through(_reflected_operator))
            for patch in _compat.recurrence_patches():
                undo.enter_context(patch.through(_recurrence))
            for patch in products.recomputation_patches:
                undo.enter_context(patch.through(_recomputation))
            undo.enter_context(_compat.custom_gradient_patch().through(_custom_gradient))
        undo.enter_context(_changed(is_patched=True, **changes))
        yield


def counted(trace: Trace) -> contextlib.AbstractContextManager[None]:
    """A block in which every product is counted in `trace`."""
    return _intercepted(trace=trace)


def widened_late() -> contextlib.AbstractContextManager[None]:
    """A block in which no float32 product holds a copy of a weight for the backward pass."""
    return _intercepted(widens_late=True)


@contextlib.contextmanager
def rescaled(layer: keras.Layer) -> Iterator[None]:
    """A block for the code of a rescaled layer."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(_intercepted(layer=layer))
        if isinstance(layer, _FOREIGN_LAYERS):
            _tell("Products that are written for the backend, without `keras.ops`, run in float32.")
        _warn_if_it_trains_float16(layer)
        # A sublayer in half precision casts its inputs while this layer's code is still running.
        if all(part.compute_dtype == "float32" for part in _compat.computing_layers(layer)):
            undo.enter_context(_compat.casts_to_float32())
        yield


def as_written() -> contextlib.AbstractContextManager[None]:
    """A block for the code of a layer that is not rescaled, inside one that may be."""
    return _changed(layer=None)


def _unseen() -> contextlib.AbstractContextManager[None]:
    """One operation may be made of others, which must not be counted or rescaled again."""
    return _changed(layer=None, trace=None, widens_late=False)


@dataclasses.dataclass(frozen=True)
class _Plain:
    """The backend's operation of that name, whichever block it is called in."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with _unseen():
            return _compat.product(self.name)(*args, **kwargs)


def _product(name: str, operation: Operation, *args: Any, **kwargs: Any) -> Tensor:
    """The detour of every product."""
    mode = _mode.get()
    if mode.layer is None and mode.trace is None and not mode.widens_late:
        return operation(*args, **kwargs)
    call = _calls.parse(name, operation, *args, **kwargs)
    operands = None if mode.layer is None else _rescalable_operands(call)
    with _unseen():
        if operands is not None:
            result = call.rescaled(operands, _Plain)
        elif mode.widens_late and _widening.applies_to(call, args):
            result = _widening.product(call, _Plain(name), args, kwargs)
        else:
            result = operation(*args, **kwargs)
        if mode.trace is not None:
            is_half = _compat.dtype_of(result) == "float16"
            is_rescaled = operands is not None
            mode.trace.count_product(call.multiply_adds(result), is_half or is_rescaled)
    return result


def _operator(original: Operation, left: Tensor, right: object) -> Tensor:
    """The detour of `left @ right`."""
    if not _is_watched_operator(right):
        return original(left, right)
    return _product("matmul", operator.matmul, left, right)


def _reflected_operator(original: Operation, right: Tensor, left: object) -> Tensor:
    """The detour of `left @ right`, where only the right is a tensor of the backend's."""
    if not _is_watched_operator(left):
        return original(right, left)
    return _product("matmul", operator.matmul, left, right)


def _is_watched_operator(other: object) -> bool:
    """Whether a tensor's `@` with that operand is the user's, in a block that watches products.

    A framework's own use of it, as in a solver, may need every digit, and its trace may be cached.
    """
    mode = _mode.get()
    is_watched = mode.layer is not None or mode.trace is not None
    is_operand = keras.ops.is_tensor(other) or isinstance(other, keras.Variable | np.ndarray)
    return is_watched and is_operand and not _compat.is_called_by_framework()


def _rescalable_operands(call: _calls.ProductCall) -> list[Tensor] | None:
    """The operands as tensors, or `None` if the call has to run as it is written."""
    operands = [_as_stored(operand) for operand in call.operands]
    dtypes = {_compat.dtype_of(operand) for operand in operands}
    if not all(map(products.is_dense, operands)):
        _tell("Products of tensors that are sparse, ragged or of unknown rank run in float32.")
        return None
    if dtypes == {"int8"}:
        _tell("Its int8 products stay in int8, with float32 around them.")
    is_empty = any(size == 0 for operand in operands for size in operand.shape)
    if is_empty or not dtypes & _RESCALABLE_DTYPES or not dtypes <= _OPERAND_DTYPES:
        return None
    if call.is_ambiguous():
        _tell("This `einsum` runs in float32. Name its result after `->` to have it rescaled.")
        return None
    if not call.suits_rescaling():
        return None
    if not products.can_define_gradients():
        _tell("On TensorFlow, products inside `vectorized_map` run in float32.")
        return None
    return [_as_float(operand) for operand in operands]


def _as_float(operand: Tensor) -> Tensor:
    """Counts, one-hot rows and masks are promoted, as Keras does it beside a float."""
    if _compat.dtype_of(operand) in _RESCALABLE_DTYPES:
        return operand
    return products.cast(operand, "float32")


def _as_stored(operand: Tensor) -> Tensor:
    """A float32 copy of a narrower weight would be held until the backward pass."""
    if isinstance(operand, keras.Variable):
        return _compat.stored_value(operand)
    return operand


def _recurrence(operation: Operation, *args: Any, **kwargs: Any) -> Any:
    """The detour of a fused LSTM or GRU.

    On a GPU, cuDNN in float32 is faster than a loop of rescaled products. Elsewhere the layer is
    sent to its cell, in the way that a backend declines.
    """
    mode = _mode.get()
    is_required = getattr(mode.layer, "use_cudnn", None) is True
    if mode.layer is not None and not is_required and not products.has_gpu():
        raise NotImplementedError
    with _unseen():
        results = operation(*args, **kwargs)
    if mode.layer is not None:
        _tell("Its fused recurrence runs in float32. `use_cudnn=False` has it rescaled.")
    if mode.trace is not None:
        is_half = _compat.dtype_of(keras.tree.flatten(results)[0]) == "float16"
        cost = _calls.recurrence_multiply_adds(operation, *args, **kwargs)
        mode.trace.count_product(cost, is_half)
    return results


def _recomputation(original: Operation, function: Operation, *args: Any, **kwargs: Any) -> Any:
    """The detour of `keras.remat`, which runs the function again after the layer has returned."""
    return original(_resumable(function), *args, **kwargs)


def _custom_gradient(original: Operation, function: Operation) -> Operation:
    """The detour of `ops.custom_gradient`, with which quantized layers multiply in both passes."""
    if _mode.get().layer is None:
        return original(function)

    @functools.wraps(function)
    def with_resumable_gradient(*args: Any, **kwargs: Any) -> Any:
        outputs = function(*args, **kwargs)
        if not isinstance(outputs, tuple | list):  # PyTorch lets a function have no gradient.
            return outputs
        value, gradient = outputs
        return value, _resumable(gradient)

    return original(_resumable(with_resumable_gradient))


def _resumable(function: Operation) -> Operation:
    """The function, with its products rescaled whenever it runs, if they would be now."""
    layer = _mode.get().layer
    if layer is None:
        return function

    @functools.wraps(function, updated=())
    def resumed(*args: Any, **kwargs: Any) -> Any:
        with rescaled(layer):
            return function(*args, **kwargs)

    return resumed


_FLOAT16_WEIGHTS = (
    "Its gradient is stored in float16 too, where it can vanish or overflow, and so are any moving "
    "statistics. Build the layers that you train under the `mixed_float16` policy, which stores "
    "their weights in float32, and freeze the others with `trainable = False`."
)

_told: set[str] = set()


def _tell(what: str) -> None:
    """Warn once of each thing that cannot be rescaled. A diagnosis has it in its share."""
    mode = _mode.get()
    if mode.trace is None and mode.layer is not None and what not in _told:
        _told.add(what)
        message = f"halfstep cannot rescale all of {mode.layer.name!r}, or layers like it. {what}"
        warnings.warn(message, stacklevel=2)


def _warn_if_it_trains_float16(layer: keras.Layer) -> None:
    """A gradient is cast to the dtype of its weight, and no scale outlives that."""
    if _mode.get().trace is not None or _FLOAT16_WEIGHTS in _told or not layer.trainable:
        return
    weights = _compat.own_weights(layer)
    has_float16 = any(w.trainable and _compat.stored_dtype(w) == "float16" for w in weights)
    if has_float16 and _compat.is_training():
        _told.add(_FLOAT16_WEIGHTS)
        message = f"The rescaled layer {layer.name!r} trains a float16 weight. {_FLOAT16_WEIGHTS}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
