"""Counts the multiply-adds of a pass."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import keras

from halfstep.core.state import Tensor
from halfstep.diagnosis.trace import Trace
from halfstep.keras import _compat

Shape: TypeAlias = tuple[int, ...]


def _size(shape: Iterable[int | None]) -> int:
    """The number of entries. A dimension that is not known counts as 1."""
    return math.prod(dimension or 1 for dimension in shape)


def _einsum_terms(subscripts: str, shapes: list[Shape]) -> int:
    """How many terms are added up for each entry of the result."""
    operands, _, kept_letters = subscripts.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, shape in zip(operands.split(","), shapes, strict=False):
        leading, _, trailing = letters.partition("...")
        sizes.update(zip(leading, shape, strict=False))
        sizes.update(zip(reversed(trailing), reversed(shape), strict=False))
    return _size(size for letter, size in sizes.items() if letter not in kept_letters)


def _multiply_adds(name: str, args: list[Tensor], result: Tensor) -> int:
    """The cost of one call of the operation of that name."""
    shapes = [tuple(x.shape) for x in args if hasattr(x, "shape")]
    outputs = _size(result.shape)
    if name == "einsum":
        return outputs * _einsum_terms(args[0], shapes)
    if name == "dot_product_attention":  # One product gives the scores, and one applies them.
        _batch, key_count, *_ = shapes[1]
        return 2 * outputs * key_count
    if name == "separable_conv":
        _inputs, depthwise_kernel, pointwise_kernel, *_ = shapes
        positions = outputs // pointwise_kernel[-1]
        return positions * (_size(depthwise_kernel) + _size(pointwise_kernel))
    if name == "conv_transpose":
        *window, output_channels, _input_channels = shapes[1]
        return _size(shapes[0]) * _size(window) * output_channels
    if name == "conv":
        *window, input_channels, _output_channels = shapes[1]
        return outputs * _size(window) * input_channels
    if name == "depthwise_conv":
        *window, _input_channels, _multiplier = shapes[1]
        return outputs * _size(window)
    return outputs * _size(shapes[0][-1:])


@contextlib.contextmanager
def counted(trace: Trace) -> Iterator[None]:
    """A block in which every product is counted in `trace`."""

    def count(name: str, product: _compat.Method, *args: Tensor, **kwargs: Tensor) -> Tensor:
        result = product(*args, **kwargs)
        is_half = keras.backend.standardize_dtype(result.dtype) == "float16"
        trace.count_product(_multiply_adds(name, [*args, *kwargs.values()], result), is_half)
        return result

    with contextlib.ExitStack() as undo:
        for name, patch in _compat.product_patches().items():
            undo.enter_context(patch.through(functools.partial(count, name)))
        yield
