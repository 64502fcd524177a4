"""Reads a batch from an .npz archive, however large that is."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

_INPUTS, _TARGETS = ("x", "x_train", "arr_0"), ("y", "y_train", "arr_1")
_WEIGHTS = ("sample_weight", "sample_weights", "arr_2")


def names_in(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def usual_names(held: list[str]) -> tuple[str | None, str | None, str | None]:
    """Those of the inputs, the targets and the sample weights. The first two are of one family."""
    if "arr_3" in held:
        raise ValueError(
            "it holds four or more unnamed arrays, so which is which is unclear; save it as "
            "np.savez(file, x=..., y=...)"
        )

    def find(wanted: str) -> str | None:
        return wanted if wanted in held else next((n for n in held if n.lower() == wanted), None)

    pairs = [(find(x), find(y)) for x, y in zip(_INPUTS, _TARGETS, strict=True)]
    lone = tuple(next(filter(None, column), None) for column in zip(*pairs, strict=True))
    x, y = next(filter(all, pairs), lone)
    return x, y, next(filter(None, map(find, _WEIGHTS)), None)


def first_rows(path: Path, name: str, rows: int) -> tuple[np.ndarray, int]:
    """The array's first rows, and how many it has in all. The rest is never held in memory."""
    with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        first = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, by_column, dtype = header(file)
        if dtype.hasobject:
            raise ValueError(f"{name} holds Python objects, which need allow_pickle; save numbers")
        if dtype.kind not in "biuf" or not shape or not math.prod(shape):
            raise ValueError(f"{name} must hold numbers, with a row for each example")
        total, rows, width = shape[0], min(rows, shape[0]), math.prod(shape[1:])
        if by_column:
            columns = [_read(file, total, dtype)[:rows].copy() for _ in range(width)]
            array = np.concatenate(columns).reshape((rows, *shape[1:]), order="F")
        else:
            array = _read(file, rows * width, dtype).reshape(rows, *shape[1:])
    return array.astype(dtype.newbyteorder("="), order="C"), total


def _read(file: IO[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
