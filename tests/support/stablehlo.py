"""Counts the multiply-adds in the program that JAX hands to XLA, without any help from halfstep."""

import collections
import math
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

_TYPES = r"\(tensor<([\dx]*)(\w+)>, tensor<([\dx]*)(\w+)>\) -> tensor<([\dx]*)\w+>"


def _shape(text: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", text)]


def multiply_adds(function: Callable[..., Any], *args: Any) -> collections.Counter[str]:
    """By the operands' type, such as "f16". The body of a loop or a call counts once."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    lowered = jax.jit(lambda arrays: function(*eqx.combine(arrays, rest))).lower(arrays)
    counts = collections.Counter[str]()
    for line in lowered.as_text().splitlines():
        if not re.search(r"stablehlo\.(dot_general|convolution)", line):
            continue
        [(left, left_type, right, right_type, result)] = re.findall(_TYPES, line)
        if "convolution" in line:
            [kernel_axes] = re.findall(r"\]x\[(.*?)\]->", line)
            sizes = zip(kernel_axes.split(", "), _shape(right), strict=True)
            terms = math.prod(size for axis, size in sizes if axis != "o")
        else:
            axes = "".join(re.findall(r"contracting_dims = \[(.*?)\]", line))
            terms = math.prod(_shape(left)[axis] for axis in _shape(axes))
        kind = left_type if left_type == right_type else "mixed"
        counts[kind] += terms * math.prod(_shape(result))
    return counts


def float16_share(function: Callable[..., Any], *args: Any) -> float:
    """Of the multiply-adds, those whose operands are both float16."""
    counts = multiply_adds(function, *args)
    return counts["f16"] / counts.total()
