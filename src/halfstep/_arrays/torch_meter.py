"""Measures PyTorch tensors on their devices, for the diagnosis."""

import numpy as np
import torch
from torch import Tensor

from halfstep._arrays.torch import whole
from halfstep.core.state import Namespace
from halfstep.diagnosis.ranges import Meter


class _Namespace:
    """PyTorch's functions, as NumPy has them."""

    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)

    def take(self, values: Tensor, positions: np.ndarray) -> Tensor:
        return values[torch.from_numpy(positions).to(values.device)]


class TorchMeter(Meter):
    """Of a sparse tensor, it measures the values that are stored."""

    xp: Namespace = _Namespace()

    def is_float16(self, array: Tensor) -> bool:
        return array.dtype == torch.float16

    def flat(self, array: Tensor) -> Tensor:
        tensor = whole(array.detach())
        if tensor.is_sparse:
            tensor = tensor.coalesce().values()
        if tensor.is_nested:
            tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
        if tensor.itemsize < torch.float32.itemsize:
            tensor = tensor.float()
        return tensor.reshape(-1)

    def to_host(self, arrays: tuple[Tensor, ...]) -> list[np.ndarray]:
        """In one copy, since each makes the host wait."""
        joined = torch.cat([whole(array).reshape(-1) for array in arrays]).cpu().numpy()
        ends = np.cumsum([array.numel() for array in arrays])
        parts = np.split(joined, ends[:-1])
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]


METER = TorchMeter()
