"""Reductions and in-place scaling on PyTorch tensors, dense, sparse or sharded.

PyTorch's batched kernels and lazy copies have private names. All in use are in this file.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep import _randomness
from halfstep._patching import Shared
from halfstep.core import sam as sam_math
from halfstep.core.state import Scalar

if TYPE_CHECKING or dist.is_available():
    from torch.distributed.tensor import DTensor, Replicate
else:  # PyTorch can be built without, and then no tensor is one.
    DTensor = type("DTensor", (), {})

T = TypeVar("T")

Group: TypeAlias = "dist.ProcessGroup | None"
"""The ranks that decide together; `None` for all."""

_marking = threading.Lock()  # PyTorch has none around a lazy clone.
_notes_by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, Tensor]]()

ALONE: Any = object()
"""In place of a group: this rank decides for itself."""

# On CPU a call costs as much as copying this many values, so smaller tensors are joined first,
# into chunks that stay in the cache.
_SMALL = 2**14
_CHUNK = 2**20


def world_size(group: Group = None) -> int:
    """How many ranks the group has."""
    several = group is not ALONE and dist.is_available() and dist.is_initialized()
    return dist.get_world_size(group) if several else 1


def local(tensor: Tensor) -> Tensor:
    """This rank's part of the tensor, sharing its memory."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All ranks' parts of the tensor. Each of them has to ask."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def summed(tensor: Tensor) -> Tensor:
    """Finish a sum across ranks that is still pending: finite parts can add up to inf."""
    if not isinstance(tensor, DTensor):
        return tensor
    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.redistribute(placements=placements)


def read_if_on_host(scalar: Tensor) -> Scalar:
    """A Python float if the value is in the host's memory, where reading it is no wait."""
    return float(scalar.numpy()) if scalar.is_cpu else scalar


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether none is sharded, sparse or of any other special kind."""
    if not set(map(type, tensors)) <= {Tensor}:
        return False
    return not any(tensor.is_sparse for tensor in tensors)


def _alike(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors in lists that share a device and a dtype."""
    keys = [(t.dtype, t.get_device()) for t in tensors]
    for wanted in dict.fromkeys(keys):
        yield [t for t, key in zip(tensors, keys, strict=True) if key == wanted]


def squares(tensors: Sequence[Tensor], device: torch.device, ranks: int = 1) -> Tensor:
    """This rank's share of the float32 sum of squares, on `device`. Waits on no device.

    Each value is divided by the number of ranks that hold it, so the shares add up to the total.
    """
    by_shards = {1: list(tensors)} if _are_plain(tensors) else _by_shards(tensors)
    total = None
    for shards, own in by_shards.items():
        for group in _alike(own):
            part = _squares_of_like(group).to(device, torch.float32)
            part = part if shards == ranks else part * (shards / ranks)
            total = part if total is None else total + part
    return torch.zeros((), dtype=torch.float32, device=device) if total is None else total


def _by_shards(tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    """This rank's dense values, by the number of parts that their tensor is split into."""
    groups = defaultdict(list)
    for tensor in map(summed, tensors):
        shards = 1
        if isinstance(tensor, DTensor):
            sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
            shards = math.prod(size for size, placed in sizes if not placed.is_replicate())
        groups[shards].append(tensor.coalesce().values() if tensor.is_sparse else local(tensor))
    return groups


def _squares_of_like(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if first.is_complex():
        return _squares_of_like([torch.view_as_real(t.resolve_conj()) for t in tensors])
    if not first.is_cpu or first.itemsize < 4:
        return _squares_in_batches(tensors)
    # BLAS runs at the speed of memory; `norm` does not.
    return functools.reduce(torch.add, [torch.dot(v, v) for v in _vectors(tensors)])


def _squares_in_batches(tensors: list[Tensor]) -> Tensor:
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype)).square().sum()


def _vectors(tensors: list[Tensor]) -> Iterator[Tensor]:
    """All their values, in few vectors."""
    by_shape = defaultdict(list)
    for tensor in tensors:
        by_shape[tensor.shape].append(tensor)
    for shape, group in by_shape.items():
        if shape.numel() > _SMALL:
            yield from map(_in_memory_order, group)
            continue
        join = torch.cat if shape else torch.stack
        count = _CHUNK // max(shape.numel(), 1)
        for start in range(0, len(group), count):
            yield _in_memory_order(join(group[start : start + count]))


def _in_memory_order(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():  # Channels-last, say: a permutation spares `reshape` a copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def sum_over_ranks(share: Tensor, group: Group = None) -> Tensor:
    """Add up every rank's scalar, in place: the one collective of a gradient pass."""
    if world_size(group) > 1:
        dist.all_reduce(share, group=group)
    return share


def gather(value: T, group: Group = None, device: torch.device | None = None) -> list[T]:
    """Every rank's Python value.

    NCCL sends it through the current device. Unless the user has set that, it is the first one on
    every rank, so callers give the `device` of this rank's model.
    """
    values = [value] * world_size(group)
    if len(values) > 1:
        with made_current(device):
            dist.all_gather_object(values, value, group)
    return values


def made_current(device: torch.device | None) -> contextlib.AbstractContextManager[object]:
    """A block in which the device is the current one of its type."""
    if device is None or device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.device(device)


def sam_squares(
    directions: Iterable[Tensor], device: torch.device, group: Group = None
) -> tuple[Tensor, Tensor]:
    """The two global sums that `core.sam.stride` takes."""
    ranks = world_size(group)
    tensors = list(directions)
    plain = squares(tensors, device, ranks)
    if tensors and _are_plain(tensors):  # SAM's copy of the weights is not made yet, so this fits.
        widened = [widen(tensor) for tensor in tensors]
        lifted = squares(torch._foreach_mul(widened, sam_math.LIFT), device, ranks)
    else:
        parts = (squares([widen(tensor) * sam_math.LIFT], device, ranks) for tensor in tensors)
        lifted = sum(parts, torch.zeros_like(plain))
    if ranks == 1:
        return plain, lifted
    # float64 has the range of both sums, so they travel as one scalar.
    share = torch.where(plain < sam_math.TINY, lifted.double() / sam_math.LIFT**2, plain.double())
    total = sum_over_ranks(share, group)
    return total.float(), (total * sam_math.LIFT**2).float()


def are_batchable(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> bool:
    """Whether the two functions below take them: dense float32 on one device, laid out alike."""
    if not _are_plain(gradients) or len({gradient.device for gradient in gradients}) != 1:
        return False
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient.dtype != torch.float32 or weight.stride() != gradient.stride():
            return False
    return gradients[0].is_cpu or gradients[0].is_cuda


def sam_directions(
    sam: sam_math.SAM, weights: list[Tensor], gradients: list[Tensor]
) -> list[Tensor]:
    """`core.sam.direction` for all tensors at once."""
    if not sam.adaptive:
        return gradients
    sizes = list(torch._foreach_abs(weights))
    torch._foreach_add_(sizes, sam.eta)
    torch._foreach_mul_(sizes, gradients)
    return sizes


def add_unless_(weights: list[Tensor], steps: list[Tensor], overflowed: Tensor) -> None:
    """Only an optimizer's kernel can leave all tensors alone without the host knowing."""
    plain = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0)
    flags = {"nesterov": False, "maximize": True, "is_first_step": False}
    fused_sgd: Callable[..., None] = torch._fused_sgd_
    fused_sgd(weights, steps, [], lr=1.0, found_inf=overflowed.float(), **plain, **flags)


def is_capturing() -> bool:
    """Whether operations are being recorded in a CUDA graph, to be run later without Python."""
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # There is no CUDA.
        return False


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 has float16's ten bits.

    From PyTorch 2.9 there are two sets of switches. The older ones, which libraries still read,
    raise an error whenever the newer disagree with them. So both sets are moved.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    newer = []
    if hasattr(backends, "fp32_precision"):
        newer = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]
    with contextlib.ExitStack() as undo:
        for switch in newer:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for switch in newer:
            switch.fp32_precision = "ieee"
        yield


TRUE_FLOAT32 = Shared(_without_tf32)
"""A block in which float32 products keep all their bits."""


def widen(tensor: Tensor) -> Tensor:
    """Cast to float32, unless the tensor is at least that wide."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def multiply_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply in place by a 0-d tensor, with one batched kernel for each device and dtype."""
    if not _are_plain(tensors):
        tensors = [t._values() if t.is_sparse else local(t) for t in tensors]
    for group in _alike(tensors):
        torch._foreach_mul_(group, factor.to(group[0].device))


def clone(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of this rank's parts, for `restore_`."""
    parts = [local(tensor.detach()) for tensor in tensors]
    copies = [torch.empty_like(part) for part in parts]
    restore_(copies, parts)
    return copies


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A copy that shares the tensor's memory until either is written to, if one can be had."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or (tensor.is_cpu and tensor.is_shared()):
        return None
    if not tensor.untyped_storage().resizable():  # NumPy or a mapped file has the memory too.
        return None
    if not (tensor.is_cpu or tensor.is_cuda):
        return None
    if not _is_copy_on_write(tensor):  # Cloning is about to hide that it was written to.
        _notes_by_storage.pop(tensor.untyped_storage(), None)
    return torch._lazy_clone(tensor.detach())


def _is_copy_on_write(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def notes_until_written(tensor: Tensor) -> dict[object, Tensor] | None:
    """A table that is emptied by any write to the tensor's memory, if that can be watched.

    A tensor's version misses a write through `.data`, by which adapters are merged. The mark that
    a lazy clone leaves on the memory does not. The clone is dropped, so a write copies nothing.
    """
    if isinstance(tensor, DTensor):
        return None
    storage = tensor.untyped_storage()
    if storage.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None  # A graph is replayed on whatever the weights are by then.
    if dist.is_available() and dist.is_initialized():
        return None  # FSDP resizes a weight's memory, which PyTorch cannot do once it is marked.
    with _marking:
        is_watched = storage.device.type == "meta" or _is_copy_on_write(tensor)
        if not is_watched and lazy_clone(tensor) is None:
            return None
        return _notes_by_storage.setdefault(storage, {})


def cheapest_copy(tensor: Tensor) -> Tensor:
    """A lazy clone of a large tensor that is not being trained, and otherwise a real one."""
    lazy = None if tensor.requires_grad or tensor.numel() <= _SMALL else lazy_clone(tensor)
    return local(tensor.detach()).clone() if lazy is None else lazy


def is_untouched(tensor: Tensor, copy: Tensor) -> bool:
    """Whether `copy` is a lazy clone, and no one has asked to write to the tensor since."""
    if not (_is_copy_on_write(copy) and _is_copy_on_write(tensor)):
        return False
    # After a write, another lazy clone may have marked the tensor again.
    return torch._C._data_address(copy) == torch._C._data_address(tensor)  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """Counts the writes to the tensor, other than through `.data`."""
    return tensor._version


def is_finite(scalar: Tensor) -> Tensor:
    """`isfinite` in two kernels. PyTorch's own takes four."""
    return scalar.abs() < math.inf


def are_finite(tensors: Sequence[Tensor], group: Group = None) -> bool:
    """Whether no rank holds NaN or inf in them. Waits on the device."""
    if not tensors:
        return True
    flags = [local(t.detach()).isfinite().all().to(tensors[0].device) for t in tensors]
    broken = torch.stack(flags).logical_not().sum().float()
    return not sum_over_ranks(broken, group)


def restore_(tensors: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    """Copy the saved values into this rank's parts of the tensors."""
    if tensors:
        torch._foreach_copy_([local(tensor.detach()) for tensor in tensors], list(saved))


def random_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The states of the default generators of the CPU and of `devices`."""
    others = {d: torch.get_device_module(d).get_rng_state(d) for d in devices if d.type != "cpu"}
    return {torch.device("cpu"): torch.get_rng_state(), **others}


def bookmark_randomness(
    devices: Iterable[torch.device], generators: Iterable[object] = ()
) -> Callable[[], None]:
    """Return a function that rewinds the default generators, and `generators`, to now."""
    states = random_states(devices)
    rewind_others = _randomness.bookmark(generators)

    def rewind() -> None:
        rewind_others()
        for device, state in states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    return rewind
