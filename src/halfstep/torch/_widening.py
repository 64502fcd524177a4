"""The one place where a treated layer's operations are intercepted.

Inside `Widening`, code behaves as if it had only ever been given float32. A tensor that is stored
in half precision says that it is float32, and is widened for each operation that computes with it.
Casts to half precision give float32. Products go to their rescaled stand-ins, if that is asked for.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from halfstep.torch import _compat, _halves
from halfstep.torch._halves import HALVES
from halfstep.torch._rescaled import functions, matmul, scales

_GIVE_AWAY_MEMORY = ("data_ptr", "numpy", "__array__", "__dlpack__")

_is_quiet = contextvars.ContextVar("is_quiet", default=False)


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
        self._copies_for_kernels: dict[object, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Any = None,
    ) -> object:
        kwargs = kwargs or {}
        name = _name_of(func)
        if torch.compiler.is_dynamo_compiling():
            _treat_graph_only_once()
            if name == "unflatten":  # The compiler cannot trace the method of that name.
                func = torch.unflatten
        if name in functions.STAND_INS:
            return self._product(name, func, args, kwargs)
        if name == "multi_head_attention_forward":
            with Widening(self.rescaled):  # It is written in Python, and its parts come back here.
                return _compat.multi_head_attention(*args, **kwargs)
        if name in functions.WITHOUT_STAND_IN and self.rescaled:
            _tell_of_float32(f"`{name}`")
        if name == "register_hook":
            return func(args[0], functools.partial(_call_hook, *args[1:], *kwargs.values()))
        if torch.compiler.is_compiling():
            return _halves.call(name, func, args, kwargs)
        return self._eagerly(name, func, args, kwargs)

    def _eagerly(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """Any operation but a product, with the care that only eager code needs."""
        writes_unseen = name in _GIVE_AWAY_MEMORY or _halves.is_collective(func)
        if writes_unseen or name == "__set__" or _halves.writes_in_place(name):
            scales.forget_shared()
        if name == "data_ptr":
            _halves.widen_state(args[0])
        if name == "data_ptr" and _halves.is_half(args[0]):
            return _halves.address_of_copy(args[0], self._copies_for_kernels)
        if not _compat.is_autocast_on():
            return _halves.call(name, func, args, kwargs)
        # The model's own code has turned it on again.
        with _compat.autocast_off("cpu"), _compat.autocast_off(_compat.ACCELERATOR):
            return _halves.call(name, func, args, kwargs)

    def _product(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        with _compat.autocast_off("cpu"), _compat.autocast_off(_compat.ACCELERATOR):
            if self.rescaled and _can_rescale(name, args, kwargs):
                return _rescaled(name, args, kwargs)
            if name == "linear" and _has_frozen_half_weight(args):
                return _linear_without_copy(*args, **kwargs)
            is_usual = _is_plain_autograd() and not (
                _halves.writes_in_place(name) or "out" in kwargs
            )
            if is_usual and torch.is_grad_enabled() and any(map(_is_frozen_half_weight, args)):
                return _halves.call_without_keeping_copies(func, args, kwargs)
            return _halves.call(name, func, args, kwargs)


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
    """With its library's, unless it is PyTorch's own. Another's `linear` may do anything."""
    module = getattr(func, "__module__", None) or "torch"
    library = module.removeprefix("torch._ops.").partition(".")[0]
    return func.__name__ if library in ("torch", "aten") else f"{library}::{func.__name__}"


def _rescaled(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    given = {key: value for key, value in kwargs.items() if key not in ("out", "out_dtype")}
    result = functions.STAND_INS[name](*args, **given)
    out = kwargs.get("out")
    if not torch.compiler.is_compiling() and (out is not None or _halves.writes_in_place(name)):
        scales.forget_shared()
    return result if out is None else out.resize_(result.shape).copy_(result)


def _call_hook(hook: Callable[[Tensor], object], gradient: Tensor) -> object:
    """It runs in the backward pass, and may use weights that are stored in half precision."""
    if gradient is None or gradient.dtype != torch.float32:
        return hook(gradient)
    with Widening(rescaled=False):
        return hook(gradient)


def _tell_of_float32(what: str) -> None:
    tell(
        f"halfstep cannot rescale {what}, so those products run in float32. The result is right, "
        "but they are slower than in float16."
    )


def can_rescale_now() -> bool:
    """Tracers and transforms cannot follow a product with a backward pass of its own."""
    if torch.compiler.is_compiling():
        return not _compat.is_exporting_to_onnx()  # It cannot read the bits of a float.
    if torch.jit.is_tracing() or _compat.is_transforming():
        _tell_of_float32("under torch.func, forward-mode derivatives or torch.jit.trace")
        return False
    return True


def _can_rescale(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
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
        is_usual = not any([isinstance(arg, torch.dtype) for arg in args])
    if not (is_usual and all([_compat.is_dense(tensor) for tensor in floats])):
        _tell_of_float32(f"`{name}` with these arguments")
        return False
    if any([tensor.numel() == 0 for tensor in floats]):
        return False
    return can_rescale_now()


def _tensors_in(values: list[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        items = value if isinstance(value, (list, tuple)) else [value]
        tensors += [item for item in items if isinstance(item, Tensor)]
    return tensors


def _is_plain_autograd() -> bool:
    return not (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or _compat.is_transforming()
    )


def _is_frozen_half_weight(x: object) -> bool:
    """Or a view of one, such as its transpose."""
    if not isinstance(x, Tensor) or x.dtype not in HALVES or x.requires_grad:
        return False
    return isinstance(x, nn.Parameter) or isinstance(_compat.base_of(x), nn.Parameter)


def _has_frozen_half_weight(args: tuple[Any, ...]) -> bool:
    if not _is_plain_autograd():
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
