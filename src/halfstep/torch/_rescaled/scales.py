"""The powers of two that bring a product's operands into float16, and keep its result there.

No entry of `left @ right` exceeds the largest entry of its row times the 1-norm of its column.
Unlike a 2-norm, which squares its terms, neither of those leaves float32's range. Scales stay on
the device, and NaN or inf in an operand makes its scale inf, and so the result NaN.

The constants of this package are integers. With dynamic shapes the compiler makes a symbol of a
global float, and then fails on it inside an autograd function.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halfstep._arrays import torch as arrays

T = TypeVar("T")

RESULT_BITS = 15
"""Results stay below 2**15, which leaves room for the rounding of the operands."""

_EXPONENT_MASK = 0x7F800000
_LOWEST_EXPONENT = -126  # Devices may flush what is smaller to zero.

_shared = contextvars.ContextVar[WeakIdKeyDictionary | None]("shared", default=None)


class Narrowed(NamedTuple):
    """A tensor as float16 `values`, to be multiplied by float32 `scales`."""

    values: Tensor
    scales: Tensor


def left_bits(terms: int) -> int:
    """Of `RESULT_BITS`, the left operand's share in a product that sums so many terms.

    The right one's share is spread over all the terms, so in a long sum it needs more.
    """
    for bits in range(9, 0, -1):  # Comparisons, which a compiler can make on a symbolic size.
        if terms <= 2 ** (19 - bits):
            return bits
    return 0


def peaks(tensor: Tensor, dims: int | Sequence[int]) -> Tensor:
    """The largest magnitudes along those dimensions, in float32."""
    return torch.linalg.vector_norm(tensor, math.inf, dims, keepdim=True, dtype=torch.float32)


def sums(tensor: Tensor, dims: int | Sequence[int]) -> Tensor:
    """The sums of the magnitudes along those dimensions, in float32."""
    return torch.linalg.vector_norm(tensor, 1, dims, keepdim=True, dtype=torch.float32)


def rounded_down(sizes: Tensor) -> Tensor:
    """To a power of two. `exp2` and `log2` would not be exact."""
    return (sizes.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)


def scales_for(sizes: Tensor, bits: int) -> Tensor:
    """The powers of two that bring those sizes to just under `2**bits`."""
    return times(rounded_down(sizes), 2.0 ** (1 - bits))


def times(scales: Tensor, factor: Tensor | float) -> Tensor:
    """A product of scales that can still be divided by."""
    return (scales * factor).clamp_min(2.0**_LOWEST_EXPONENT)


def narrow(tensor: Tensor, scales: Tensor) -> Narrowed:
    """Divide in float32 and round to float16, with no float32 tensor in between."""
    if torch.compiler.is_compiling():  # The compiler joins the two steps itself.
        return Narrowed((tensor / scales).half(), scales)
    values = torch.empty_like(tensor, dtype=torch.float16)
    return Narrowed(torch.div(tensor, scales, out=values), scales)


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """A block in which the products that take the same input measure and narrow it once."""
    token = _shared.set(WeakIdKeyDictionary())
    try:
        yield
    finally:
        _shared.reset(token)


def shared(tensor: Tensor, name: str, make: Callable[[Tensor], T]) -> T:
    """`make(tensor)`, or what that gave before in this block of `sharing`."""
    if torch.compiler.is_compiling():
        return make(tensor)
    table = _shared.get()
    if table is None or tensor.is_inference():  # Such a tensor does not count its writes.
        return make(tensor)
    known = table.setdefault(tensor, {})
    key = (name, arrays.version(tensor))
    if key not in known:
        known[key] = make(tensor)
    return known[key]


def forget_shared() -> None:
    """For a write that a tensor's version may miss, as one through `.data` or by a kernel."""
    table = _shared.get()
    if table:
        table.clear()


def kept(weight: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
    """`make(weight)`, which is kept from pass to pass until the weight is written to."""
    notes = None if torch.compiler.is_compiling() else arrays.notes_until_written(weight)
    if notes is None:
        return make(weight)
    key = (make, weight.dtype, weight.storage_offset(), weight.shape, weight.stride())
    if key not in notes:
        notes[key] = make(weight)
    return notes[key]


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_zeros((), dtype=torch.float32).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def link_to(tensor: Tensor) -> Tensor | None:
    """Zeros that take no memory, and pass their gradient on to the tensor.

    A backward pass keeps only an operand's float16 values. With this beside them, a second
    derivative still reaches the operand.
    """
    if torch.compiler.is_compiling() or not (tensor.requires_grad and torch.is_grad_enabled()):
        return None
    return _Link.apply(tensor)


def restored(narrowed: Narrowed, link: Tensor | None) -> Tensor:
    """The operand in float32 again, and in its place in the graph."""
    wide = narrowed.values * narrowed.scales
    return wide if link is None else wide + link
