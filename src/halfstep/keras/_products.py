"""Counts the multiply-adds of a pass."""

import contextlib
import functools
import math
from collections.abc import Iterator

import keras

from halfstep.core.state import Tensor
from halfstep.diagnosis.trace import Trace
from halfstep.keras import _compat


def _size(shape: Tensor) -> int:
    return math.prod(dimension or 1 for dimension in shape)


def _multiply_adds(name: str, args: list[Tensor], result: Tensor) -> int:
    shapes = [tuple(x.shape) for x in args if hasattr(x, "shape")]
    outputs = _size(result.shape)
    if name == "einsum":
        operands, _, kept = args[0].replace(" ", "").partition("->")
        summed: dict[str, int] = {}
        for letters, shape in zip(operands.split(","), shapes, strict=False):
            head, _, tail = letters.partition("...")
            summed |= dict(zip(head, shape, strict=False)) | dict(
                zip(tail[::-1], shape[::-1], strict=False)
            )
        return outputs * _size(size for letter, size in summed.items() if letter not in kept)
    if name == "dot_product_attention":
        return 2 * outputs * shapes[1][1]
    if name == "separable_conv":
        return outputs // shapes[2][-1] * (_size(shapes[1]) + _size(shapes[2]))
    if name == "conv_transpose":
        return _size(shapes[0]) * _size(shapes[1][:-1])
    if name in ("conv", "depthwise_conv"):
        return outputs * _size(shapes[1][: -1 if name == "conv" else -2])
    return outputs * _size(shapes[0][-1:])


@contextlib.contextmanager
def counted(trace: Trace) -> Iterator[None]:
    def count(name: str, product: _compat.Method, *args: Tensor, **kwargs: Tensor) -> Tensor:
        result = product(*args, **kwargs)
        half = keras.backend.standardize_dtype(result.dtype) == "float16"
        trace.count_product(_multiply_adds(name, [*args, *kwargs.values()], result), half)
        return result

    with contextlib.ExitStack() as undo:
        for name, patch in _compat.PRODUCTS.items():
            undo.enter_context(patch.through(functools.partial(count, name)))
        yield
