"""Lets a tensor that is stored in half precision take part in operations as if it were float32.

An operation that computes is given a float32 copy, and what it writes to that is stored back. One
that only looks at the tensor, or makes a view of it, is given the tensor itself.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep._arrays import torch as arrays
from halfstep.integrations import bitsandbytes
from halfstep.torch import _compat

HALVES = (torch.float16, torch.bfloat16)

# A view that is not listed is noticed too, at the cost of a copy.
_VIEWS = frozenset(
    {"__iter__", "as_strided", "chunk", "detach", "expand", "expand_as", "moveaxis", "movedim"}
    | {"narrow", "permute", "select", "split", "squeeze", "swapaxes", "t", "transpose", "unbind"}
    | {"unflatten", "unsqueeze", "view", "view_as"}
)
_QUERIES = frozenset(
    {"__get__", "__hash__", "__len__", "__repr__", "backward", "dim", "get_device", "grad"}
    | {"is_complex", "is_contiguous", "is_floating_point", "ndimension", "nelement", "numel"}
    | {"register_hook", "size", "storage_offset", "stride", "untyped_storage"}
)
_CHANGES_OF_LAYOUT = frozenset(
    {"as_strided_", "detach_", "record_stream", "requires_grad_", "resize_", "resize_as_"}
    | {"retain_grad", "share_memory_", "squeeze_", "swapaxes_", "t_", "transpose_", "unsqueeze_"}
)
_AS_THEY_ARE = _VIEWS | _QUERIES | _CHANGES_OF_LAYOUT | {"copy_"}

# These compute nothing, so only what they pick out is widened.
_LOOKUPS = frozenset({"embedding", "gather", "index_select"})
_VIEWS_OR_COPIES = frozenset({"__getitem__", "contiguous", "flatten", "reshape", "reshape_as"})

_ASSIGNMENTS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
)
_NORMS_WITH_STATISTICS = frozenset({"batch_norm", "instance_norm", "native_batch_norm"})

_MOST_COPIES_FOR_KERNELS = 16  # More than one kernel takes.


def is_half(x: object) -> bool:
    """Whether it is a tensor in half precision."""
    return isinstance(x, Tensor) and x.dtype in HALVES


def widened(x: Any) -> Any:
    """An operation's argument, with float32 for each tensor and dtype in half precision."""
    return Copies().of(x)


class Copies:
    """The float32 copies that one call is given, each with the tensor that it stands for."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []
        self._versions: list[int] = []

    def of(self, x: Any) -> Any:
        """The argument, with float32 for each tensor and dtype in half precision."""
        if isinstance(x, Tensor):
            return self._copy(x) if x.dtype in HALVES else x
        if isinstance(x, torch.dtype):
            return torch.float32 if x in HALVES else x
        if type(x) is tuple:
            return tuple([self.of(item) for item in x])
        if type(x) is list:
            return [self.of(item) for item in x]
        if type(x) is dict:
            return {key: self.of(item) for key, item in x.items()}
        return x

    def of_argument(self, x: Any) -> Any:
        """For code that may compute in place on its input. It may change a container as well."""
        if not is_half(x):
            return x
        copy = self._copy(x)
        if not torch.compiler.is_compiling():
            vars(copy).update(vars(x) if type(x) is Tensor else {})
        return copy

    def _copy(self, stored: Tensor) -> Tensor:
        for known, copy in self.pairs:
            if known is stored:
                return copy
        if torch.compiler.is_compiling():
            copy = stored.float()
        else:
            copy = lasting_copy(stored)
            self._versions.append(arrays.version(copy))
            _watch_gradient(stored, copy)
        self.pairs.append((stored, copy))
        return copy

    def store_changes(self, written: list[Any]) -> None:
        """Store the copies of those tensors, and any others that are seen to have changed."""
        for index, (stored, copy) in enumerate(self.pairs):
            is_named = any([stored is tensor for tensor in written])
            if is_named or self._has_changed(index):
                _store(stored, copy)

    def _has_changed(self, index: int) -> bool:
        if torch.compiler.is_compiling():
            return False
        return arrays.version(self.pairs[index][1]) != self._versions[index]

    def original_of(self, result: Any) -> Any:
        """The result, unless it is one of the copies."""
        for stored, copy in self.pairs:
            if result is copy:
                return stored
        return result

    def are_viewed_by(self, result: object) -> bool:
        """Whether the result is a view of one of the copies, or several such."""
        if torch.compiler.is_compiling():
            return False
        first = result[0] if type(result) is tuple and result else result
        base = _compat.base_of(first) if isinstance(first, Tensor) else None
        return any(base is copy for _, copy in self.pairs)


def lasting_copy(stored: Tensor) -> Tensor:
    """In float32. One made in inference mode would count no writes, and could not be trained on."""
    if not torch.is_inference_mode_enabled():
        return stored.float()
    with torch.inference_mode(False), torch.no_grad():
        return stored.float()


def _watch_gradient(stored: object, result: Tensor) -> None:
    """If it is a weight that is trained in float16, say so once a gradient reaches the result."""
    if isinstance(stored, nn.Parameter) and stored.requires_grad and result.requires_grad:
        result.register_hook(lambda _: warn_of_float16_gradient(stored))


def warn_of_float16_gradient(weight: Tensor) -> None:
    """Autograd casts a gradient to the dtype of its weight, and no scale of ours outlives that."""
    if weight.dtype == torch.float16 and not torch.compiler.is_compiling():
        warnings.warn(
            "A repaired layer trains a float16 weight. Its gradient is stored in float16 too, "
            "where it can vanish or overflow. Store the weights that you train in float32, and "
            "freeze the others with requires_grad_(False).",
            RuntimeWarning,
            stacklevel=1,
        )


def _store(stored: Tensor, copy: Tensor) -> None:
    if stored.shape != copy.shape:  # As `out=` and `set_` can change it.
        stored.resize_(copy.shape)
    is_weight = stored.is_leaf and stored.requires_grad
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_weight):
        stored.copy_(copy)


def call(
    name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Run one of PyTorch's functions with the result that it has on float32 tensors."""
    if writes_in_place(name) and name not in _CHANGES_OF_LAYOUT and args:
        widen_state(args[0])
    if name == "view" and isinstance([*args, *kwargs.values()][-1], torch.dtype):
        return _reinterpreted(*args, **kwargs)
    if name in _AS_THEY_ARE:
        result = func(*args, **kwargs)
        return widened(result) if isinstance(result, torch.dtype) else result
    if (name in _LOOKUPS or bitsandbytes.dequantizes(name)) and "out" not in kwargs:
        return _looked_up(func(*args, **kwargs), args)
    if name in _VIEWS_OR_COPIES:
        return _widened_unless_view(func(*args, **kwargs), [*args, *kwargs.values()])
    if name == "__set__":
        return func(args[0], _to_assign(*args))
    if name == "float" or _casts_to_half(name, args):
        return args[0].float()
    if name == "element_size" and is_half(args[0]):
        return torch.float32.itemsize
    return _on_copies(name, func, args, kwargs)


def _looked_up(rows: Any, operands: Sequence[Any]) -> object:
    if not is_half(rows):
        return rows
    wide = rows.float()
    for operand in () if torch.compiler.is_compiling() else operands:
        _watch_gradient(operand, wide)
    return wide


def widen_state(target: Any) -> None:
    """A cache or a buffer is about to take values that may not fit. Widen it for good, if we can.

    A weight must not grow, and a tensor that shares its memory would be parted from the others.
    """
    if torch.compiler.is_compiling() or not is_half(target):
        return
    if type(target) is Tensor and not target.requires_grad and _compat.owns_its_memory(target):
        target.data = target.float() if target.is_inference() else lasting_copy(target)


def _on_copies(
    name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    copies = Copies()
    result = func(*copies.of(args), **copies.of(kwargs))
    if not copies.pairs:
        return result
    if copies.are_viewed_by(result):
        return func(*args, **kwargs)
    if not torch.compiler.is_compiling() and is_collective(func):
        if hasattr(result, "wait"):
            result.wait()
        copies.store_changes([stored for stored, _ in copies.pairs])
        return result
    copies.store_changes(_written_by(name, args, kwargs))
    if name in _NORMS_WITH_STATISTICS:
        _store_statistics(copies, kwargs)
    return copies.original_of(result)


def call_without_keeping_copies(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Run a product. Its backward pass widens frozen operands anew, so no copy of them is kept."""
    copies = Copies()

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        for stored, copy in copies.pairs:
            if not stored.requires_grad and _compat.share_memory(saved, copy):
                layout = (saved.shape, saved.stride(), int(saved.storage_offset()))
                return functools.partial(_widened_view, stored, *layout)
        return saved.detach().detach

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, operator.call):
            return func(*copies.of(args), **copies.of(kwargs))
    finally:
        copies.pairs.clear()  # The graph keeps `pack`.


def _widened_view(
    stored: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int
) -> Tensor:
    return stored.float().as_strided(shape, stride, offset)


def is_collective(func: object) -> bool:
    """Such a function writes to its arguments without counting that."""
    return getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"


def writes_in_place(name: str) -> bool:
    """Whether PyTorch's function of that name changes its first argument."""
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def _written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a function of that name changes. The compiler can notice no others."""
    target = args[0] if writes_in_place(name) and args else kwargs.get("out")
    return list(target) if isinstance(target, (list, tuple)) else [target]


def _store_statistics(copies: Copies, kwargs: dict[str, Any]) -> None:
    """A norm updates its statistics without counting that as a write."""
    if not kwargs.get("training", kwargs.get("use_input_stats", True)):
        return
    for stored, copy in copies.pairs:
        if stored.ndim == 1 and not (stored.requires_grad or isinstance(stored, nn.Parameter)):
            stored.data.copy_(copy)


def _widened_unless_view(result: Any, operands: list[Any]) -> object:
    """A tensor of its own may be added to in place, beyond what half precision holds."""
    if not is_half(result):
        return result
    if torch.compiler.is_compiling():
        is_view = not any([isinstance(operand, (Tensor, list)) for operand in operands[1:]])
    else:
        is_view = _compat.share_memory(result, operands[0])
    return result if is_view else _looked_up(result, operands)


def _casts_to_half(name: str, args: tuple[Any, ...]) -> bool:
    if name == "type" and len(args) > 1:  # It may be given a class of tensors, or the name of one.
        return "HalfTensor" in str(args[1]) or "BFloat16Tensor" in str(args[1])
    return name in ("half", "bfloat16")


def _to_assign(owner: Tensor, value: Any) -> Any:
    """What is assigned to a weight's `data` or `grad` has to take the dtype that is stored."""
    is_float32 = isinstance(value, Tensor) and value.dtype == torch.float32
    is_half_weight = isinstance(owner, nn.Parameter) and owner.dtype in HALVES
    return value.to(owner.dtype) if is_float32 and is_half_weight else value


def _reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of a tensor that passes for float32 are those of float32."""
    tensor = widened(tensor)
    if tensor.dtype == torch.float32 and dtype.itemsize == torch.float16.itemsize:
        raise TypeError("It reads the bits of a tensor that it takes to be in half precision.")
    return tensor.view(dtype)


def address_of_copy(stored: Tensor, kept: dict[object, Tensor]) -> int:
    """For `data_ptr`, since a kernel that is given the address was told that it holds float32.

    Args:
        stored: A tensor in half precision.
        kept: The latest copies. Tied tensors share one, as code compares addresses to find those.
    """
    key = (stored.device, stored.data_ptr(), stored.shape, stored.stride())
    copy = kept.pop(key, None)
    if copy is None:
        copy = lasting_copy(stored.detach())
    else:
        copy.copy_(stored.detach())
    if copy.stride() != stored.stride():
        raise TypeError("It reads the memory of a half-precision tensor that has gaps.")
    kept[key] = copy
    if len(kept) > _MOST_COPIES_FOR_KERNELS:
        del kept[next(iter(kept))]
    return copy.data_ptr()
