"""Runs a layer's own code under its treatment, and other libraries' machinery outside it."""

import contextlib
import contextvars
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from halfstep._errors import is_out_of_memory
from halfstep.torch import _compat
from halfstep.torch._batches import map_arrays
from halfstep.torch._halves import widened
from halfstep.torch._rescaled import scales
from halfstep.torch._widening import Untreated, Widening

T = TypeVar("T")

_ABOUT_A_DTYPE = re.compile(r"half|fp16|b?float(16|32)|bf16|dtype|scalar.?type", re.IGNORECASE)
_ALREADY_HANDLED = "_halfstep_handled"

_is_as_written = contextvars.ContextVar("is_as_written", default=False)


def is_as_written() -> bool:
    """Whether the code that is running has to be left with the dtypes that it asks for."""
    return _is_as_written.get()


@contextlib.contextmanager
def _marked_as_written(is_so: bool) -> Iterator[None]:
    token = _is_as_written.set(is_so)
    try:
        yield
    finally:
        _is_as_written.reset(token)


def untreated(hook: Callable[..., T]) -> Callable[..., T]:
    """Decorate a hook that has to see true dtypes."""

    @functools.wraps(hook)
    def call(*args: object) -> T:
        with Untreated():
            return hook(*args)

    return call


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """A block in which half precision stays half precision, even in a float32 reference."""
    with Untreated(), _marked_as_written(True):
        yield


def run(code: Callable[..., object], rescaled: bool, /, *args: object, **kwargs: object) -> object:
    """Call the code under a treatment, in place of any that is in force."""
    outer = _compat.innermost_function_mode()
    with _compat.autocast_off("cpu"), _compat.autocast_off(_compat.ACCELERATOR):
        if not isinstance(outer, Widening):
            return _run_outermost(code, rescaled, args, kwargs)
        if outer.rescaled == rescaled:
            return code(*args, **kwargs)
        with Untreated(), Widening(rescaled):
            return code(*args, **kwargs)


def _run_outermost(
    code: Callable[..., object], rescaled: bool, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    follow_into_backward_passes()  # An unpickled layer has not been treated in this process.
    if torch.compiler.is_compiling():
        _compat.compile_backward_without_autocast()
        with Widening(rescaled):
            return code(*args, **kwargs)
    with _marked_as_written(False), scales.sharing(), Widening(rescaled):
        return code(*args, **kwargs)


@torch.compiler.assume_constant_result  # So it runs as plain Python, while a graph is traced.
def follow_into_backward_passes() -> bool:
    """Have code that is put off until the backward pass treated as its forward pass was.

    The patches stay, as a graph break or a second derivative needs them outside any block of ours.
    They change nothing where no treatment is in force.
    """
    _patch_once()
    return True


@functools.cache
def _patch_once() -> None:
    _compat.on_every_checkpoint(_under_this_treatment, untreated)
    _compat.on_every_custom_node(_treat_backward)


def _under_this_treatment(code: Callable[..., object]) -> Callable[..., object]:
    """The code, for a checkpoint to run again in the backward pass as it runs now."""
    mode = _compat.innermost_function_mode()
    return functools.partial(run, code, mode.rescaled) if isinstance(mode, Widening) else code


def _treat_backward(node: object) -> None:
    """A custom function's backward pass may use weights that are stored in half precision."""
    mode = _compat.innermost_function_mode()
    is_checkpoint = _compat.is_backward_of(node, torch.utils.checkpoint.CheckpointFunction)
    if isinstance(mode, Widening) and not is_checkpoint:
        _compat.run_backward_within(node, functools.partial(Widening, mode.rescaled))


def may_want_half_precision(error: Exception, module: nn.Module) -> bool:
    """Whether the error began in the module's own code, and reads as a refusal of float32."""
    if vars(error).get(_ALREADY_HANDLED):
        return False
    vars(error)[_ALREADY_HANDLED] = True  # The layers around this one will see it too.
    if _compat.is_pytorchs_own(module) or is_out_of_memory(error):
        return False
    return bool(_ABOUT_A_DTYPE.search(str(error)))


def can_run_twice(arguments: object) -> bool:
    """Whether a call is given only values, and nothing that it may have added to, as a cache."""
    if isinstance(arguments, dict):
        return can_run_twice(list(arguments.values()))
    if isinstance(arguments, tuple | list):
        return all(map(can_run_twice, arguments))
    return arguments is None or isinstance(arguments, Tensor | int | float | str | torch.dtype)


def run_in_float16(code: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call code that takes nothing else with float16 inputs, and widen its results."""

    def narrow(x: Any) -> Any:
        return x.half() if isinstance(x, Tensor) and x.dtype == torch.float32 else x

    with as_written():
        args, kwargs = map_arrays(narrow, (args, kwargs))
        return map_arrays(widened, code(*args, **kwargs))
