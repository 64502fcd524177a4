"""Keras's matrix products, `einsum` and attention, each written as rescaled products of two."""

import dataclasses
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from halfstep.core.state import Tensor
from halfstep.keras import _rescaling
from halfstep.keras._backends import products

_MASKED = -0.7 * float(np.finfo(np.float32).max)  # As Keras's own attention has it.
_UNKNOWN_SIZE = 64  # It only decides the order in which several operands are multiplied.


class Equation(NamedTuple):
    """An `einsum` with a letter for every axis, and no ellipsis."""

    operands: tuple[str, ...]
    result: str


class _Term(NamedTuple):
    letters: str
    tensor: Tensor

    def size(self, letter: str) -> int | None:
        return self.tensor.shape[self.letters.index(letter)]


@dataclasses.dataclass(frozen=True)
class _Contraction(_rescaling.Product):
    """An `einsum` in which every letter is in at least two of the three tensors."""

    left: str
    right: str
    result: str

    @property
    def letters(self) -> tuple[str, str, str]:
        return self.left, self.right, self.result

    def multiply(self, step: _rescaling.Step, first: Tensor, second: Tensor) -> Tensor:
        operands = ",".join(self.letters[source] for source in step.sources)
        return products.einsum(f"{operands}->{self.letters[step.target]}", first, second)


# The equation of each operation, from the ranks of its operands


def einsum_equation(subscripts: str, ranks: Sequence[int]) -> Equation:
    """Spell out the ellipses, and the result if it is implicit."""
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")
    written = inputs.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    counts = [
        rank - len(term.replace("...", "")) for term, rank in zip(written, ranks, strict=True)
    ]
    batch = spare[: max(counts)]
    operands = [
        term.replace("...", batch[len(batch) - count :])
        for term, count in zip(written, counts, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(letters_used_once(inputs)))
    return Equation(tuple(operands), result.replace("...", batch))


def letters_used_once(inputs: str) -> list[str]:
    """Those that an `einsum` with no arrow keeps."""
    return [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]


def matmul_equation(left: int, right: int) -> Equation:
    """A vector has neither rows nor columns."""
    rows = "m" if left > 1 else ""
    columns = "n" if right > 1 else ""
    return einsum_equation(f"...{rows}k,...k{columns}->...{rows}{columns}", (left, right))


def tensordot_equation(left: int, right: int, axes: int | Sequence[object] = 2) -> Equation:
    """`axes` is a count, or the axes of each operand."""
    if isinstance(axes, int):
        axes = (range(left - axes, left), range(axes))
    left_letters = string.ascii_lowercase[:left]
    right_letters = list(string.ascii_uppercase[:right])
    left_axes, right_axes = (np.atleast_1d(np.array(each, int)) for each in axes)
    for left_axis, right_axis in zip(left_axes, right_axes, strict=True):
        right_letters[right_axis] = left_letters[left_axis]
    both = left_letters + "".join(right_letters)
    result = "".join(letter for letter in both if both.count(letter) == 1)
    return Equation((left_letters, "".join(right_letters)), result)


def dot_equation(left: int, right: int) -> Equation:
    """The last axis of the left, with the last but one of the right."""
    if left == 0 or right == 0:
        return tensordot_equation(left, right, 0)
    return tensordot_equation(left, right, (-1, max(right - 2, 0)))


def inner_equation(left: int, right: int) -> Equation:
    """The last axis of each."""
    return tensordot_equation(left, right, (-1, -1) if left and right else 0)


def sizes_of(equation: Equation, operands: Sequence[Tensor], unknown: int) -> dict[str, int]:
    """The size of each letter, after broadcasting."""
    sizes: dict[str, int] = {}
    for letters, operand in zip(equation.operands, operands, strict=True):
        for letter, size in zip(letters, operand.shape, strict=True):
            if sizes.get(letter, 1) == 1:
                sizes[letter] = size if isinstance(size, int) else unknown
    return sizes


# Rescaled operations


def contract(equation: Equation, operands: Sequence[Tensor]) -> Tensor:
    """The `einsum` of two or more operands, in float32."""
    terms = [_Term(*pair) for pair in zip(equation.operands, operands, strict=True)]
    for indices in _order(equation, operands):
        chosen = [terms[index] for index in sorted(indices)]
        terms = [term for index, term in enumerate(terms) if index not in indices]
        product = chosen.pop(0)
        while chosen:
            factor = chosen.pop(0)
            needed = equation.result + "".join(term.letters for term in (*terms, *chosen))
            product = _multiplied(product, factor, needed)
        terms.append(product)
    [last] = terms
    return _reduced(last, equation.result).tensor


def _order(equation: Equation, operands: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Which of the remaining operands to multiply at each turn. The product goes last."""
    if len(operands) == 2:
        return [(0, 1)]
    sizes = sizes_of(equation, operands, _UNKNOWN_SIZE)
    shapes = [[sizes[letter] for letter in letters] for letters in equation.operands]
    stand_ins = [np.broadcast_to(0.0, shape) for shape in shapes]
    path, _ = np.einsum_path(f"{','.join(equation.operands)}->{equation.result}", *stand_ins)
    return path[1:]


def _multiplied(left: _Term, right: _Term, needed: str) -> _Term:
    """The product of two terms, summed over the letters that are not needed."""
    left = _reduced(left, _unique(left.letters))
    right = _reduced(right, _unique(right.letters))
    left, right = _without_broadcast(left, right), _without_broadcast(right, left)
    left = _reduced(left, _among(left.letters, needed + right.letters))
    right = _reduced(right, _among(right.letters, needed + left.letters))
    result = _among(_unique(needed), left.letters + right.letters)
    product = _Contraction(left.letters, right.letters, result)
    return _Term(result, _rescaling.rescaled(product, left.tensor, right.tensor))


def _unique(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


def _among(letters: str, others: str) -> str:
    return "".join(letter for letter in letters if letter in others)


def _reduced(term: _Term, letters: str) -> _Term:
    """The term with just those axes, by sums, diagonals and transposes in float32."""
    if letters == term.letters:
        return term
    wide = products.cast(term.tensor, "float32")
    return _Term(letters, products.einsum(f"{term.letters}->{letters}", wide))


def _without_broadcast(term: _Term, other: _Term) -> _Term:
    """Drop the axes of size 1 that are longer in the other. Their gradient is then a sum."""
    letters = term.letters
    tensor = term.tensor
    for letter in _among(term.letters, other.letters):
        axis = letters.index(letter)
        if term.size(letter) == 1 and other.size(letter) != 1:
            tensor = ops.squeeze(tensor, axis)
            letters = letters.replace(letter, "")
        elif term.size(letter) is None and other.size(letter) != 1:  # Only the run will tell.
            shape = list(ops.shape(tensor))
            other_size = ops.shape(other.tensor)[other.letters.index(letter)]
            shape[axis] = ops.where(ops.equal(shape[axis], 1), other_size, shape[axis])
            tensor = ops.broadcast_to(tensor, shape)
    return _Term(letters, tensor)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor = None,
    mask: Tensor = None,
    scale: float | None = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """`ops.dot_product_attention`, unfused: a fused backward pass has no room for scales."""
    heads = query.shape[2]
    key_heads = key.shape[2]
    if heads and key_heads and 1 < key_heads < heads:
        key = ops.repeat(key, heads // key_heads, axis=2)
        value = ops.repeat(value, heads // key_heads, axis=2)
    if scale is None:
        scale = ops.rsqrt(ops.cast(ops.shape(key)[-1], "float32"))

    query = ops.multiply(products.cast(query, "float32"), ops.cast(scale, "float32"))
    logits = contract(Equation(("btnh", "bsnh"), "bnts"), (query, key))
    if attn_logits_soft_cap is not None:
        logits = ops.tanh(logits / attn_logits_soft_cap) * attn_logits_soft_cap
    if bias is not None:
        logits = logits + ops.cast(bias, "float32")
    if mask is not None:
        logits = ops.where(ops.cast(mask, "bool"), logits, _MASKED)
    if is_causal:
        *_, queries, keys = ops.shape(logits)
        logits = ops.where(ops.arange(keys) <= ops.arange(queries)[:, None], logits, _MASKED)
    return contract(Equation(("bnts", "bsnh"), "btnh"), (ops.softmax(logits), value))
