"""The one place where a treated layer's operations are intercepted.

Inside `Widening`, code behaves as if it had only ever been given float32. A tensor that is stored
in half precision says that it is float32, and is widened for each operation that computes with it.
Casts to half precision give float32. Products go to their rescaled stand-ins, if that is asked for.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halfstep.torch import _compat
from halfstep.torch._rescaled import functions, matmul

HALVES = (torch.float16, torch.bfloat16)

# These compute nothing, so a weight that passes through them need not be copied.
_VIEWS = frozenset(
    {"__getitem__", "__iter__", "chunk", "contiguous", "detach", "expand", "expand_as", "flatten"}
    | {"gather", "index_select", "moveaxis", "movedim", "narrow", "permute", "reshape"}
    | {"reshape_as", "select", "split", "squeeze", "swapaxes", "t", "transpose", "unbind"}
    | {"unflatten", "unsqueeze", "view", "view_as"}
)
_QUERIES = frozenset(
    {"__get__", "__set__", "__hash__", "__len__", "__repr__", "backward", "dim", "element_size"}
    | {"get_device", "grad", "is_complex", "is_contiguous", "is_floating_point", "ndimension"}
    | {"nelement", "numel", "register_hook", "requires_grad_", "retain_grad", "size"}
    | {"storage_offset", "stride", "untyped_storage"}
)
_AS_THEY_ARE = _VIEWS | _QUERIES | {"copy_", "detach_", "record_stream"}
_ASSIGNMENTS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
)
_NORMS_WITH_STATISTICS = ("batch_norm", "instance_norm")

_is_quiet = contextvars.ContextVar("is_quiet", default=False)


def widened(x: Any) -> Any:
    """An operation's argument, with float32 for each tensor and dtype in half precision."""
    if isinstance(x, Tensor):
        return x.float() if x.dtype in HALVES else x
    if isinstance(x, torch.dtype):
        return torch.float32 if x in HALVES else x
    if type(x) is tuple:
        return tuple([widened(item) for item in x])
    if type(x) is list:
        return [widened(item) for item in x]
    if type(x) is dict:
        return {key: widened(item) for key, item in x.items()}
    return x


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A block whose passes are only trials, so that `tell` says nothing."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def tell(message: str) -> None:
    """Warn of something that a treatment cannot do. Python shows each message once."""
    if not (torch.compiler.is_compiling() or _is_quiet.get()):
        warnings.warn(message, RuntimeWarning, stacklevel=1)


class Widening(TorchFunctionMode):
    """Computes in float32, but for products if they are `rescaled`."""

    def __init__(self, rescaled: bool) -> None:
        super().__init__()
        self.rescaled = rescaled

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        name = _name_of(func)
        if torch.compiler.is_dynamo_compiling():
            _treat_graph_only_once()
            if name == "unflatten":  # The compiler cannot trace the method of that name.
                func = torch.unflatten
        if name in _AS_THEY_ARE:
            result = func(*args, **kwargs)
            return widened(result) if isinstance(result, torch.dtype) else result
        if name in functions.STAND_INS:
            return self._product(name, func, args, kwargs)
        if name == "multi_head_attention_forward":
            with Widening(self.rescaled):  # It is written in Python, and its parts come back here.
                return _compat.multi_head_attention(*args, **kwargs)
        if name in functions.WITHOUT_STAND_IN and self.rescaled:
            _tell_of_float32(f"`{name}`")
        return _in_float32(name, func, args, kwargs)

    def _product(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
        # The model's own code may have turned autocast on again.
        with _compat.autocast_off("cpu"), _compat.autocast_off(_compat.ACCELERATOR):
            if self.rescaled and _can_rescale(name, args, kwargs):
                given = {key: value for key, value in kwargs.items() if key != "out"}
                return functions.STAND_INS[name](*args, **given)
            if name == "linear" and _has_frozen_half_weight(args):
                return _linear_without_copy(*args, **kwargs)
            return _in_float32(name, func, args, kwargs)


class Untreated:
    """A block outside the treatment of the layer that is running, if there is one."""

    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            _treat_graph_only_once()
        self._mode = _compat.innermost_function_mode()
        if isinstance(self._mode, Widening):
            _compat.leave_function_mode()

    def __exit__(self, *_: object) -> None:
        if isinstance(self._mode, Widening):
            _compat.resume_function_mode(self._mode)


@torch.compiler.assume_constant_result  # So it runs as plain Python, while a graph is traced.
def _treat_graph_only_once() -> bool:
    """For code that is compiled inside a treated layer, whose graph holds the treatment."""
    _compat.run_traced_graph_within(Untreated)
    return True


@torch.compiler.assume_constant_result  # The compiler cannot read the name of every function.
def _name_of(func: Callable[..., object]) -> str:
    return func.__name__


def _is_half(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype in HALVES


def _in_float32(name: str, func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
    """Any operation but a rescaled product."""
    first = args[0] if args else None
    if name in ("half", "bfloat16"):
        return args[0].float()
    if name == "embedding":  # Only the rows that are looked up are widened.
        return widened(func(*args, **kwargs))
    if name == "data_ptr" and _is_half(first):  # Its kernel was told that the tensor is float32.
        raise TypeError("A kernel of its own reads the memory of a half-precision weight.")
    writes_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    if writes_in_place and _is_half(first):
        return _write_through(func, args, kwargs)
    if _is_half(kwargs.get("out")):
        others = {key: value for key, value in kwargs.items() if key != "out"}
        return kwargs["out"].copy_(func(*widened(args), **widened(others)))
    wide_args = widened(args)
    result = func(*wide_args, **widened(kwargs))
    if name in _NORMS_WITH_STATISTICS:
        _store_statistics(args[1:3], wide_args[1:3], kwargs)
    return result


def _write_through(func: Any, args: tuple[Any, ...], kwargs: Any) -> object:
    """Change a float32 copy, and store that in the half-precision tensor."""
    wide_args = widened(args)
    result = func(*wide_args, **widened(kwargs))
    args[0].copy_(wide_args[0])
    return None if result is None else args[0]


def _store_statistics(stored: tuple[Any, ...], updated: tuple[Any, ...], kwargs: Any) -> None:
    """A norm updates its statistics in place, and was given copies of those in half precision."""
    if not (kwargs.get("training") or kwargs.get("use_input_stats")):
        return
    for old, new in zip(stored, updated, strict=True):
        if old is not new:
            old.data.copy_(new)


def _tell_of_float32(what: str) -> None:
    tell(
        f"halfstep cannot rescale {what}, so those products run in float32. The result is right, "
        "but they are slower than in float16."
    )


def can_rescale_now() -> bool:
    """Tracers and transforms cannot follow a product with a backward pass of its own."""
    if torch.compiler.is_compiling():
        return True
    if torch.jit.is_tracing() or _compat.is_transforming():
        _tell_of_float32("under torch.func, forward-mode derivatives or torch.jit.trace")
        return False
    return True


def _can_rescale(name: str, args: tuple[Any, ...], kwargs: Any) -> bool:
    """Whether this call is of the kind that the function's stand-in is written for."""
    operands = _tensors_in([*args, *kwargs.values()])
    floats = [tensor for tensor in operands if tensor.is_floating_point()]
    if len(floats) < 2 or any([tensor.is_complex() for tensor in operands]):
        return False
    if any([tensor.dtype not in (torch.float32, *HALVES) for tensor in floats]):
        return False
    if name in functions.GROUPED:
        is_usual = floats[0].ndim == 2 and floats[1].ndim == 3 and len(floats) == 2
    else:
        is_usual = kwargs.get("out") is None and "out_dtype" not in kwargs
    if not (is_usual and all([_compat.is_dense(tensor) for tensor in floats])):
        _tell_of_float32(f"`{name}` with these arguments")
        return False
    if any([tensor.numel() == 0 for tensor in floats]):
        return False
    return can_rescale_now()


def _tensors_in(values: list[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        items = value if isinstance(value, list | tuple) else [value]
        tensors += [item for item in items if isinstance(item, Tensor)]
    return tensors


def _has_frozen_half_weight(args: tuple[Any, ...]) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _compat.is_transforming():
        return False
    weight = args[1] if len(args) > 1 else None
    if not isinstance(weight, Tensor) or weight.dtype not in HALVES:
        return False
    return weight.ndim == 2 and not weight.requires_grad and _compat.is_dense(weight)


def _linear_without_copy(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float32. Autograd would keep the widened weight until the backward pass."""
    return linear_by_constant(input, lambda: weight, bias, rescaled=False)


def linear_by_constant(
    input: Tensor, make_weight: Callable[[], Tensor], bias: Tensor | None, rescaled: bool
) -> Tensor:
    """A linear layer whose frozen weight is made anew for each pass."""
    rows = input[None] if input.ndim == 1 else input
    result = matmul.by_constant(rows, lambda: make_weight().mT, rescaled)
    if input.ndim == 1:
        result = result[0]
    return result if bias is None else result + bias
