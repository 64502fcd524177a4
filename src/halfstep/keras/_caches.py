"""Lets a repaired keras-hub model generate, though its cache of keys and values is float16.

Training and diagnosis pass no cache, so a plan does not allow for one. A treated layer's float32
values would not fit in it, or be narrowed again by each layer that hands it on.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from halfstep.core.state import Tensor
from halfstep.diagnosis.plan import Treatment
from halfstep.keras import _compat, _hub, _treatments
from halfstep.keras._compat import Method


def _generate(method: Method, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    with widened_where_treated(model):
        return method(model, *args, **kwargs)


@contextlib.contextmanager
def widened_where_treated(model: keras.Model) -> Iterator[None]:
    """A block in which the model generates."""
    with contextlib.ExitStack() as undo:
        if _holds_a_treatment(model):
            undo.enter_context(_caches_not_narrowed())
            undo.enter_context(_compat.slice_update_patch().through(_update_in_wider_dtype))
            undo.enter_context(_compat.product_patches()["einsum"].through(_einsum_in_wider_dtype))
        yield


def _holds_a_treatment(layer: keras.Layer) -> bool:
    return any(_treatments.of(part) != Treatment.AS_IT_IS for part in _compat.all_layers(layer))


def _update_in_wider_dtype(original: Method, inputs: Any, start: Any, updates: Any) -> Tensor:
    inputs = ops.convert_to_tensor(inputs)
    updates = ops.convert_to_tensor(updates)
    if {_compat.dtype_of(inputs), _compat.dtype_of(updates)} == {"float16", "float32"}:
        return original(ops.cast(inputs, "float32"), start, ops.cast(updates, "float32"))
    return original(inputs, start, updates)


def _einsum_in_wider_dtype(original: Method, subscripts: str, *operands: Any, **kwargs: Any) -> Any:
    """A widened cache meets float16 queries, and on PyTorch Keras's `einsum` does not promote."""
    tensors = [ops.convert_to_tensor(operand) for operand in operands]
    if {_compat.dtype_of(tensor) for tensor in tensors} == {"float16", "float32"}:
        return original(subscripts, *(ops.cast(x, "float32") for x in tensors), **kwargs)
    return original(subscripts, *operands, **kwargs)


@contextlib.contextmanager
def _caches_not_narrowed() -> Iterator[None]:
    """A block in which a float16 layer that holds a treated one takes its cache as it comes."""
    spared: list[list[object]] = [[]]  # The caches of each call that is under way.

    def call(original: Method, layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
        caches = _hub.caches_among(kwargs)
        would_narrow = caches and layer.compute_dtype == "float16"
        spared.append(caches if would_narrow and _holds_a_treatment(layer) else [])
        try:
            return original(layer, *args, **kwargs)
        finally:
            spared.pop()

    def convert(original: Method, policy: object, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(x is cache for cache in spared[-1]):
            return x
        return original(policy, x, *args, **kwargs)

    with _compat.LAYER_CALL.through(call), _compat.INPUT_CONVERSION.through(convert):
        yield


_hub.hook_methods({"generate": _generate})
