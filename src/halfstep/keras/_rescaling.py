"""A product with float16 operands and float32's range, in every pass."""

import abc
import dataclasses
import math

from keras import ops

from halfstep.core.state import Tensor
from halfstep.keras import _compat
from halfstep.keras._backends import products

LEFT, RIGHT, RESULT = range(3)

# Each scale is a power of two between these, so that it and its multiples are normal numbers.
_LEAST_SCALE = 2.0**-111
_GREATEST_PEAK = 2.0**127
_GREATEST_NORM = 2.0**126

_HEADROOM = 2.0**12  # For a sum of magnitudes that is beyond float32, although its terms are not.
_UNKNOWN_SIZE = 64  # It only decides how two operands share float16's range.


class Product(abc.ABC):
    """A function of two tensors that is linear in each.

    It relates three tensors: `LEFT`, `RIGHT` and `RESULT`. The gradient of either operand is a
    product of the other one and the result's gradient. So any two give the third, and derivatives
    of every order are products of the same family.
    """

    @property
    @abc.abstractmethod
    def letters(self) -> tuple[str, str, str]:
        """The names of each tensor's axes. One that two tensors share is the same axis in both."""

    @abc.abstractmethod
    def multiply(self, step: "Step", first: Tensor, second: Tensor) -> Tensor:
        """The step's target, from float16 operands and in float16."""


@dataclasses.dataclass(frozen=True)
class Step:
    """One of a product's three tensors, as a function of the other two.

    Attributes:
        product: The family.
        target: Which tensor is computed.
        shape: That of the target. The result's own is not needed.
    """

    product: Product
    target: int
    shape: tuple[int | Tensor, ...] = ()

    @property
    def sources(self) -> tuple[int, int]:
        """Which tensors its two operands are."""
        return {RESULT: (LEFT, RIGHT), LEFT: (RESULT, RIGHT), RIGHT: (LEFT, RESULT)}[self.target]

    def value(self, first: Tensor, second: Tensor) -> Tensor:
        """The target, in float32."""
        return _compiled_value(self, first, second)

    def gradient(self, index: int, first: Tensor, second: Tensor, upstream: Tensor) -> Tensor:
        """The gradient of the first or the second operand, with scales of its own."""
        known = dict(zip(self.sources, (first, second), strict=True))
        known[self.target] = upstream
        wanted = self.sources[index]
        step = Step(self.product, wanted, tuple(ops.shape(known[wanted])))
        gradient = products.differentiable(step, *(known[source] for source in step.sources))
        return products.cast(gradient, _compat.dtype_of(known[wanted]))


def rescaled(product: Product, left: Tensor, right: Tensor) -> Tensor:
    """The product in float32. The operands may be of any floating-point dtype up to float32."""
    return products.differentiable(Step(product, RESULT), left, right)


def _value(step: Step, first: Tensor, second: Tensor) -> Tensor:
    """Scale each row of `first` and each column of `second`, multiply, and scale the result back.

    A row's peak times a column's sum of magnitudes bounds their product. Here the peaks are below
    2**bits and the sums below 2**(15 - bits), so no result reaches float16's limit.
    """
    letters = step.product.letters
    first_letters, second_letters = (letters[source] for source in step.sources)
    kept = letters[step.target]
    first = products.cast(first, "float32")
    second = products.cast(second, "float32")
    bits = _peak_bits(second, second_letters, kept)

    peaks = ops.abs(first)
    if axes := _summed_axes(first_letters, kept):
        peaks = ops.max(peaks, axes)
    norms = ops.abs(second)
    if axes := _summed_axes(second_letters, kept):
        norms = ops.sum(norms, axes)
    is_beyond_range = ops.any(norms >= 2 * _GREATEST_NORM)
    peaks = ops.where(is_beyond_range, peaks * _HEADROOM, peaks)
    rows = products.floor_to_power_of_two(ops.clip(peaks, _LEAST_SCALE, _GREATEST_PEAK))
    columns = products.floor_to_power_of_two(ops.clip(norms, _LEAST_SCALE, _GREATEST_NORM))

    row_letters = [letter for letter in first_letters if letter in kept]
    column_letters = [letter for letter in second_letters if letter in kept]
    first = first / _aligned(rows * 2.0 ** (1 - bits), row_letters, first_letters)
    second = second / _aligned(columns * 2.0 ** (bits - 14), column_letters, second_letters)
    half = step.product.multiply(
        step, products.cast(first, "float16"), products.cast(second, "float16")
    )
    # In this order, the first factor leaves each value below its row's peak, and so in range.
    result = products.cast(half, "float32") * _aligned(rows * 2.0**-14, row_letters, kept)
    return result * _aligned(columns * 2.0, column_letters, kept)


_compiled_value = products.compiled(_value)


def _summed_axes(letters: str, kept: str) -> tuple[int, ...]:
    return tuple(axis for axis, letter in enumerate(letters) if letter not in kept)


def _peak_bits(second: Tensor, letters: str, kept: str) -> int:
    """The longer a column, the more of the range it needs to keep its entries normal numbers."""
    sizes = [second.shape[axis] for axis in _summed_axes(letters, kept)]
    terms = math.prod(size if isinstance(size, int) else _UNKNOWN_SIZE for size in sizes)
    return min(max(19 - terms.bit_length(), 2), 9)


def _aligned(scales: Tensor, letters: list[str], target: str) -> Tensor:
    """The scales, with their axes where they broadcast against a tensor with the target's."""
    if not letters:
        return scales
    order = [letters.index(letter) for letter in target if letter in letters]
    if order != sorted(order):
        scales = ops.transpose(scales, order)
    return scales[tuple(slice(None) if letter in letters else None for letter in target)]
