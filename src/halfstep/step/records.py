"""The record of repairs as an array, for checkpoints that hold nothing else."""

import json
import zlib

import numpy as np

from halfstep.core import formats
from halfstep.core.state import Tensor
from halfstep.diagnosis import plan_checks

_DAMAGED = "The checkpoint's record of repairs is damaged."


def to_bytes(stored: formats.Stored, size: int = 0) -> np.ndarray:
    """Pack the record. If `size` is given, pad it to so many bytes."""
    packed = zlib.compress(json.dumps(stored).encode())
    if 0 < size < len(packed):
        raise ValueError(
            f"The plan takes {len(packed)} bytes, and a checkpoint has room for {size}."
        )
    return np.frombuffer(packed.ljust(size, b"\0"), np.uint8).copy()


def from_bytes(array: Tensor) -> formats.Stored:
    """Unpack what `to_bytes` made."""
    packed = np.asarray(array, np.uint8).tobytes()
    try:
        # What is longer is cut off, and so is no JSON.
        stored = json.loads(zlib.decompressobj().decompress(packed, plan_checks.MOST_BYTES))
    except (zlib.error, ValueError, RecursionError) as error:
        raise ValueError(_DAMAGED) from error
    if not isinstance(stored, dict):
        raise ValueError(_DAMAGED)
    return stored
