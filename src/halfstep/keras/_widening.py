"""Float32 products of weights that are stored in half precision, with no lasting copy of them.

Keras widens such a weight where it is used, and the backward pass would keep each of those copies.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import keras
from keras import ops

from halfstep.core.state import Tensor
from halfstep.keras import _compat
from halfstep.keras._backends import products
from halfstep.keras._calls import Operation, ProductCall


def is_stored_in_half(operand: object) -> bool:
    """Whether it is a variable in float16 or bfloat16."""
    is_variable = isinstance(operand, keras.Variable)
    return is_variable and _compat.stored_dtype(operand) in ("float16", "bfloat16")


def applies_to(call: ProductCall, args: Sequence[object]) -> bool:
    """Whether the call multiplies a float32 tensor by such a weight, both given by position."""
    if len(call.operands) != 2 or len(args) < _first_operand(call) + 2:
        return False
    inputs, weight = call.operands
    if not is_stored_in_half(weight) or isinstance(inputs, keras.Variable):
        return False
    is_plain = products.is_dense(inputs) and products.can_define_gradients()
    return is_plain and _compat.dtype_of(inputs) == "float32"


def product(
    call: ProductCall, operation: Operation, args: Sequence[object], kwargs: Mapping[str, object]
) -> Tensor:
    """The result of a call that this applies to."""
    inputs, weight = call.operands
    start = _first_operand(call)
    widened = _Widened(operation, args[:start], args[start + 2 :], kwargs)
    return products.differentiable(widened, inputs, _compat.stored_value(weight))


def _first_operand(call: ProductCall) -> int:
    return 1 if call.name == "einsum" else 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Widened:
    """An operation with all its arguments but the two operands. It widens the weight each time."""

    operation: Operation
    before: Sequence[object]
    after: Sequence[object]
    kwargs: Mapping[str, object]

    def _multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        wide = products.cast(weight, "float32")
        return self.operation(*self.before, inputs, wide, *self.after, **self.kwargs)

    def value(self, first: Tensor, second: Tensor) -> Tensor:
        return self._multiply(*products.tied(first, second))

    def gradient(self, index: int, first: Tensor, second: Tensor, upstream: Tensor) -> Tensor:
        if index == 0:
            upstream, second = products.tied(upstream, second)
            shape = ops.shape(first)
            return products.transposed(lambda x: self._multiply(x, second), shape, upstream)
        wide = products.transposed(lambda x: self._multiply(first, x), second.shape, upstream)
        return products.cast(wide, _compat.dtype_of(second))
