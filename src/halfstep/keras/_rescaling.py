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
_LEAST_BALANCE = 2.0**-64  # It leaves the other half of float32's exponents to the operands.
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
        """The step's target, in the dtype of the operands."""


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
        operands = [known[source] for source in step.sources]
        if products.can_define_gradients():
            gradient = products.differentiable(step, *operands)
        else:
            gradient = self.product.multiply(step, *(products.cast(x, "float32") for x in operands))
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
    if step.target == RIGHT:
        first, second = _balanced(first, first_letters, second, second_letters, kept)
    bits = _peak_bits(second, second_letters, kept)

    peaks = _largest(ops.abs(first), first_letters, kept)
    norms = ops.abs(second)
    if axes := _summed_axes(second_letters, kept):
        norms = ops.sum(norms, axes)
    is_beyond_range = ops.any(norms >= 2 * _GREATEST_NORM)
    peaks = ops.where(is_beyond_range, peaks * _HEADROOM, peaks)
    rows = products.floor_to_power_of_two(ops.clip(peaks, _LEAST_SCALE, _GREATEST_PEAK))
    columns = products.floor_to_power_of_two(ops.clip(norms, _LEAST_SCALE, _GREATEST_NORM))

    row_letters = [letter for letter in first_letters if letter in kept]
    column_letters = [letter for letter in second_letters if letter in kept]
    first_scales = _aligned(rows * 2.0 ** (1 - bits), row_letters, first_letters)
    second_scales = _aligned(columns * 2.0 ** (bits - 14), column_letters, second_letters)
    first = products.kept_apart(first) / first_scales
    second = products.kept_apart(second) / second_scales
    half = step.product.multiply(
        step, products.cast(first, "float16"), products.cast(second, "float16")
    )
    # In this order, the first factor leaves each value below its row's peak, and so in range.
    result = products.cast(half, "float32") * _aligned(rows * 2.0**-14, row_letters, kept)
    return result * _aligned(columns * 2.0, column_letters, kept)


_compiled_value = products.compiled(_value)


def _balanced(
    inputs: Tensor, input_letters: str, upstream: Tensor, upstream_letters: str, kept: str
) -> tuple[Tensor, Tensor]:
    """The operands of a kernel's gradient, with each token's scale moved into its input.

    That gradient is a sum over tokens. Before a norm layer, a huge token has a tiny gradient and
    counts as much as any other. Unbalanced, it would push the others out of float16's span in the
    inputs, and fall out of it in the upstream gradient.
    """
    magnitudes = ops.abs(upstream)
    peaks = ops.clip(_largest(magnitudes, upstream_letters, kept), _LEAST_SCALE, _GREATEST_NORM)
    column_letters = [letter for letter in upstream_letters if letter in kept]
    # Beside its own column, an outlier leaves its token's other entries their share of the span.
    shares = magnitudes / _aligned(peaks, column_letters, upstream_letters)
    shares = _largest(shares, upstream_letters, input_letters)
    shares = ops.where(shares < 1, ops.maximum(shares, _LEAST_BALANCE), 1.0)  # NaN becomes 1.
    # XLA would merge a division with an earlier one, into a divisor that can underflow.
    down = products.floor_to_power_of_two(shares)
    up = products.floor_to_power_of_two(1.5 / down)  # Division need not be exact.

    token_letters = [letter for letter in upstream_letters if letter in input_letters]
    inputs = inputs * _aligned(down, token_letters, input_letters)
    return inputs, upstream * _aligned(up, token_letters, upstream_letters)


def _largest(magnitudes: Tensor, letters: str, kept: str) -> Tensor:
    """The maximum over the axes that are not kept."""
    axes = _summed_axes(letters, kept)
    return ops.max(magnitudes, axes) if axes else magnitudes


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
