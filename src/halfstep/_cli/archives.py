"""Reads a batch from an .npz archive, however large that is."""

import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

# The likeliest first. `np.savez` calls arrays that have no name "arr_0", "arr_1" and so on.
_INPUTS = ("x", "x_train", "arr_0")
_TARGETS = ("y", "y_train", "arr_1")
_SAMPLE_WEIGHTS = ("sample_weight", "sample_weights", "arr_2")

_NUMERIC_KINDS = "biuf"  # Booleans, signed and unsigned integers, and floats.


class Names(NamedTuple):
    """Which of an archive's arrays plays each part in a batch, if any does."""

    inputs: str | None
    targets: str | None
    sample_weights: str | None


class Rows(NamedTuple):
    """The first rows of an array, and how many it has in all."""

    array: np.ndarray
    total: int


def names_in(path: Path) -> list[str]:
    """The names of the archive's arrays."""
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def usual_names(held: list[str]) -> Names:
    """Pick the arrays by convention. Inputs and targets whose names match go before others."""
    if "arr_3" in held:
        raise ValueError(
            "it holds four or more unnamed arrays, so which is which is unclear; save it as "
            "np.savez(file, x=..., y=...)"
        )
    sample_weights = _first_held(_SAMPLE_WEIGHTS, held)
    for inputs_name, targets_name in zip(_INPUTS, _TARGETS, strict=True):
        inputs = _first_held([inputs_name], held)
        targets = _first_held([targets_name], held)
        if inputs and targets:
            return Names(inputs, targets, sample_weights)
    return Names(_first_held(_INPUTS, held), _first_held(_TARGETS, held), sample_weights)


def first_rows(path: Path, name: str, rows: int) -> Rows:
    """Read at most so many rows of an array. The rest is never held in memory."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        shape, is_by_column, dtype = _read_header(file)
        if dtype.hasobject:
            raise ValueError(f"{name} holds Python objects, which need allow_pickle; save numbers")
        if dtype.kind not in _NUMERIC_KINDS or not shape or not math.prod(shape):
            raise ValueError(f"{name} must hold numbers, with a row for each example")
        total, *row_shape = shape
        rows = min(rows, total)
        row_size = math.prod(row_shape)
        if is_by_column:
            # A copy, since a slice would keep the whole column alive.
            columns = [_read(file, total, dtype)[:rows].copy() for _ in range(row_size)]
            array = np.concatenate(columns).reshape((rows, *row_shape), order="F")
        else:
            array = _read(file, rows * row_size, dtype).reshape(rows, *row_shape)
    native_dtype = dtype.newbyteorder("=")
    return Rows(array.astype(native_dtype, order="C"), total)


def _first_held(wanted: Iterable[str], held: list[str]) -> str | None:
    """The first of the wanted names that the archive holds, spelt as it is there."""
    for name in wanted:
        if name in held:
            return name
        for other_case in held:
            if other_case.lower() == name:
                return other_case
    return None


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, whether it is stored by column, and its dtype."""
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _read(file: IO[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
