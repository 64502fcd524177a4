"""Counts PyTorch's multiply-adds by dtype, in both passes. It does not use halfstep."""

import collections
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def multiply_adds(name, args, result):
    """Those of one operation, and the operand whose dtype they are in."""
    if name in ("mm", "bmm", "mv", "_grouped_mm", "gemm_4bit"):
        return result.numel() * args[0].shape[-1], args[0]
    if name in ("addmm", "addmm_", "baddbmm", "addmv"):
        return result.numel() * args[1].shape[-1], args[1]
    if name == "convolution":
        positions = args[0] if args[6] else result
        return positions.numel() * math.prod(args[1].shape[1:]), args[0]
    if name == "convolution_backward":
        positions = args[1] if args[7] else args[0]
        return sum(args[10][:2]) * positions.numel() * math.prod(args[2].shape[1:]), args[0]
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")
        query, key = args[1:3] if is_backward else args[:2]
        return (5 if is_backward else 2) * query.numel() * key.shape[-2], query
    if name.startswith("mkldnn_rnn_layer"):
        steps = math.prod(args[0].shape[:-1])
        return steps * (args[1].numel() + args[2].numel()), args[0]
    return 0, None


class Products(TorchDispatchMode):
    """Watches a block's operations.

    Attributes:
        by_dtype: The multiply-adds.
        names: How often each operation was called.
    """

    def __init__(self):
        super().__init__()
        self.by_dtype = collections.Counter()
        self.names = collections.Counter()
        self._wide_and_batched = 0  # On a device that a plugin has added.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.names[name] += 1
        count, operand = multiply_adds(name, args, result)
        if count:
            self.by_dtype[operand.dtype] += count
            is_on_plugin = operand.device.type not in ("cpu", "cuda", "meta")
            if is_on_plugin and name == "bmm" and operand.dtype == torch.float32:
                self._wide_and_batched += count
        return result

    @property
    def float16_share(self):
        """A device with no fused attention widens that on its own, which counts as float16."""
        widened = self._wide_and_batched if self.names["_safe_softmax"] else 0
        return (self.by_dtype[torch.float16] + widened) / self.by_dtype.total()

    @property
    def host_reads(self):
        return self.names["_local_scalar_dense"]
