"""`einsum` and `tensordot`, as rescaled matrix products."""

import math
import string
from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.torch._rescaled.matmul import matmul

_ELLIPSIS = "..."


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Stands in for `torch.einsum`. It contracts the operands from left to right."""
    terms, wanted = _spelled_out(equation, operands)
    term = terms[0]
    result = operands[0]
    for index in range(1, len(operands)):
        still_needed = wanted + "".join(terms[index + 1 :])
        term, result = _contract(term, result, terms[index], operands[index], still_needed)
    return torch.einsum(f"{term}->{wanted}", result.float())


def tensordot(a: Tensor, b: Tensor, dims: int | Tensor | Sequence[Sequence[int]] = 2) -> Tensor:
    """Stands in for `torch.tensordot`."""
    listed = dims.tolist() if isinstance(dims, Tensor) else dims
    of_a, of_b = (range(-listed, 0), range(listed)) if isinstance(listed, int) else listed
    left = string.ascii_lowercase[: a.ndim]
    right = list(string.ascii_uppercase[: b.ndim])
    for axis_of_a, axis_of_b in zip(of_a, of_b, strict=True):
        right[axis_of_b] = left[axis_of_a]
    letters = left + "".join(right)
    wanted = "".join([letter for letter in letters if letters.count(letter) == 1])
    return einsum(f"{left},{''.join(right)}->{wanted}", a, b).contiguous()


def _spelled_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of any ellipsis."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        once = [letter for letter in given if letter.isalpha() and given.count(letter) == 1]
        wanted = _ELLIPSIS + "".join(sorted(once))
    unused = "".join([letter for letter in string.ascii_letters if letter not in equation])
    terms = []
    longest = ""
    for term, operand in zip(given.split(","), operands, strict=True):
        count = operand.ndim - len(term.replace(_ELLIPSIS, "")) if _ELLIPSIS in term else 0
        letters = unused[len(unused) - count :]  # Ellipses line up at their ends.
        terms.append(term.replace(_ELLIPSIS, letters))
        if count > len(longest):
            longest = letters
    return terms, wanted.replace(_ELLIPSIS, longest)


def _contract(
    left_term: str, left: Tensor, right_term: str, right: Tensor, needed: str
) -> tuple[str, Tensor]:
    """One product of two operands, and the letters of its result."""
    in_both = _letters(left_term, among=right_term)
    batch = _letters(in_both, among=needed)
    summed = _letters(in_both, but_not=needed)
    rows = _letters(left_term, among=needed, but_not=in_both)
    columns = _letters(right_term, among=needed, but_not=in_both)
    left = _arranged(left_term, left, batch + rows + summed)
    right = _arranged(right_term, right, batch + summed + columns)

    start = len(batch)
    row_shape = left.shape[start : start + len(rows)]
    column_shape = right.shape[start + len(summed) :]
    summed_shape = torch.broadcast_shapes(
        left.shape[start + len(rows) :], right.shape[start : start + len(summed)]
    )
    terms = math.prod(summed_shape)
    left = left.expand((*left.shape[:start], *row_shape, *summed_shape))
    left = left.reshape(*left.shape[:start], math.prod(row_shape), terms)
    right = right.expand((*right.shape[:start], *summed_shape, *column_shape))
    right = right.reshape(*right.shape[:start], terms, math.prod(column_shape))
    result = matmul(left, right)
    return batch + rows + columns, result.reshape(
        (*result.shape[:start], *row_shape, *column_shape)
    )


def _letters(term: str, among: str | None = None, but_not: str = "") -> str:
    """Some of a term's letters, each once."""
    chosen = ""
    for letter in term:
        if (among is None or letter in among) and letter not in but_not + chosen:
            chosen += letter
    return chosen


def _arranged(term: str, operand: Tensor, wanted: str) -> Tensor:
    """With its dimensions in that order. Any others are summed, which needs float32."""
    if len(term) > len(wanted):
        operand = operand.float()
    return torch.einsum(f"{term}->{wanted}", operand)
