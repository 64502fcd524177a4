"""Measures a backend's tensors on their devices. Only a few numbers and a sample reach the host."""

import math
from collections.abc import Iterable

import keras
import numpy as np
from keras import ops

from halfstep.core.state import Tensor
from halfstep.diagnosis.ranges import Range
from halfstep.keras._backends import autodiff, products
from halfstep.keras._backends.base import on_host

_FEW_VALUES = 4096  # It is quicker to fetch so many than to run two operations on them.


def is_float(x: Tensor) -> bool:
    """Whether it is a floating-point tensor, array or variable."""
    if isinstance(x, np.ndarray) and x.dtype.kind != "V":  # That is the kind of bfloat16.
        return x.dtype.kind == "f"  # Keras raises for the dtypes of strings and objects.
    is_array = ops.is_tensor(x) or isinstance(x, np.ndarray | keras.Variable)
    return is_array and keras.backend.is_float_dtype(x.dtype)


def measurable(x: Tensor) -> Tensor:
    """An array or a tensor as the meter takes it."""
    return ops.convert_to_tensor(x, sparse=False)


def range_of(x: Tensor, masks: bool = True) -> Range:
    """All that a diagnosis keeps of it."""
    return autodiff.meter.measure(measurable(x), masks)


def ends_of(variable: keras.Variable) -> np.ndarray:
    """The least and the greatest value, in its own dtype if NumPy has that."""
    value = measurable(variable.value)
    return autodiff.ends(value) if math.prod(variable.shape) else on_host(value)


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether none of them holds NaN or inf. It waits on the device."""
    return all(map(_is_finite, tensors))


def hold_only_masks(tensors: Iterable[Tensor]) -> bool:
    """Whether all that is not finite in them is a -inf that looks like a mask."""
    return not any(range_of(tensor).broken for tensor in tensors)


def count_not_finite(tensor: Tensor) -> int:
    """How many of its values are NaN or inf."""
    return autodiff.meter.count_not_finite(measurable(tensor))


def finite_peak(x: Tensor) -> float:
    """The largest magnitude. It is 0 for one that is sparse, ragged, empty or not all finite."""
    is_on_host = isinstance(x, np.ndarray)
    if not (is_on_host or products.is_dense(x)) or 0 in x.shape:
        return 0.0
    if is_on_host or _has_few_values(x):
        values = x if is_on_host else on_host(x)
        peak = max(float(values.max()), -float(values.min()))
    else:
        peak = float(on_host(ops.max(ops.abs(x))))
    return peak if math.isfinite(peak) else 0.0


def _has_few_values(tensor: Tensor) -> bool:
    return None not in tensor.shape and math.prod(tensor.shape) <= _FEW_VALUES


def _is_finite(tensor: Tensor) -> bool:
    if _has_few_values(tensor):
        return bool(np.isfinite(on_host(tensor)).all())
    return bool(ops.convert_to_numpy(ops.all(ops.isfinite(tensor))))
