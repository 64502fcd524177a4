"""The record of repairs as an array, for checkpoints that hold nothing else."""

import json
import zlib

import numpy as np

from halfstep.core import formats
from halfstep.core.state import Tensor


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
        return json.loads(zlib.decompressobj().decompress(packed))
    except (zlib.error, ValueError) as error:
        raise ValueError("The checkpoint's record of repairs is damaged.") from error
