"""What stands in for the `forward` of a treated module, and of its half-precision neighbours."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.integrations import bitsandbytes, offloading
from halfstep.torch import _compat, _treated, _widening
from halfstep.torch._batches import arrays_in
from halfstep.torch._halves import HALVES, Copies, is_half, lasting_copy
from halfstep.torch._widening import Untreated, Widening

PINNED = "_halfstep_float32"
"""The attribute that marks a module whose products are float32 too."""

_REFUSALS = (AssertionError, RuntimeError, TypeError, ValueError)


def _widened_result(result: Any) -> Any:
    """A weight, or a view of one, would show its true dtype to the caller."""
    if type(result) is tuple:
        return tuple([_widened_result(item) for item in result])
    return result.float() if is_half(result) else result


class Forward:
    """Stands in for one module's `forward`. A class, so that it is copied and pickled with it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # Another library may have set `forward` on the instance before.
        table, key = offloading.place_of_forward(module)
        self.replaced: Callable[..., object] | None = table.get(key)

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise NotImplementedError

    def _original(self, *args: object, **kwargs: object) -> object:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def bound_to(self, module: nn.Module) -> "Forward":
        """The same, for a shallow copy of the module."""
        if module is self.module:
            return self
        forward = copy.copy(self)
        forward.module = module
        if inspect.ismethod(self.replaced) or isinstance(self.replaced, Forward):
            forward.replaced = functools.partial(self.replaced.__func__, module)
        return forward

    # These make it look like the method, whose signature Transformers reads, and whose function
    # Accelerate wraps and later binds again.
    __name__ = "forward"

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> CodeType:
        return type(self.module).forward.__code__

    @property
    def __func__(self) -> Callable[..., object]:
        return _Unbound(self)


class _Unbound:
    """A `Forward` that takes its module as the first argument."""

    __name__ = "forward"

    def __init__(self, forward: Forward) -> None:
        self.forward = forward

    def __call__(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return self.forward.bound_to(module)(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.forward.module).forward)


class TreatedForward(Forward):
    """Runs the module as its treatment says, whatever its inputs, its weights and autocast say."""

    is_quantized = False
    needs_half_precision = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.is_quantized = self.replaced is None and bitsandbytes.has_stock_forward(module)

    def _is_rescaled(self) -> bool:
        return PINNED not in self.module.__dict__

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.needs_half_precision:
            return _treated.run_in_float16(self._original, *args, **kwargs)
        if torch.compiler.is_compiling():
            _compat.allow_deep_tracing()
            return self._treated(args, kwargs)
        try:
            return self._treated(args, kwargs)
        except _REFUSALS as error:
            if not _treated.may_want_half_precision(error, self.module):
                raise
            return self._in_half_precision(error, args, kwargs)

    def _treated(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        copies = Copies()
        is_nested = isinstance(_compat.innermost_function_mode(), Widening)
        with Untreated():
            if not is_nested:
                args = tuple([copies.of_argument(x) for x in args])
                kwargs = {name: copies.of_argument(x) for name, x in kwargs.items()}
            _widen_statistics(self.module)
        code = self._dequantizing if self.is_quantized else self._original
        result = _treated.run(code, self._is_rescaled(), *args, **kwargs)
        with Untreated():
            copies.store_changes(written=[])
            return _widened_result(result)

    @torch.compiler.disable  # The compiler cannot trace bitsandbytes' classes of weights.
    def _dequantizing(self, x: Tensor) -> Tensor:
        """The layer's own kernel would narrow its input, and overflow in its output."""
        layer: Any = self.module
        with _treated.as_written():
            make_weight = bitsandbytes.weight_maker(layer)
        if make_weight is None:
            return nn.functional.linear(x, layer.weight, layer.bias)
        with Untreated():
            return _widening.linear_by_constant(x, make_weight, layer.bias, self._is_rescaled())

    def _in_half_precision(
        self, refusal: Exception, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Run a layer that refuses float32, as some fused kernels do, in float16."""
        kind = type(self.module).__name__
        if not _treated.can_run_twice((args, kwargs)):
            refusal.add_note(
                f"halfstep runs this {kind} on float32 values. If its kernel takes only half "
                'precision, choose another one, such as attn_implementation="sdpa".'
            )
            raise refusal
        try:
            result = _treated.run_in_float16(self._original, *args, **kwargs)
        except _REFUSALS:
            raise refusal from refusal.__cause__  # So the dtype was not what it objected to.
        self.needs_half_precision = True
        _widening.tell(
            f"halfstep could not widen a {kind}, which refuses float32 ({refusal}). It runs in "
            "float16, so its inputs and results have to stay below 65504."
        )
        return result


class Float32Forward(TreatedForward):
    """The forward in pickles from before layers could be rescaled."""

    def _is_rescaled(self) -> bool:
        return False


class NeighbourForward(Forward):
    """For a module with half-precision weights, which a treated neighbour now hands float32."""


class AutocastForward(NeighbourForward):
    """Lets autocast narrow the inputs of its products."""

    def __init__(self, module: nn.Module, device: str, dtype: torch.dtype) -> None:
        super().__init__(module)
        self.device = device
        self.dtype = dtype

    def __call__(self, *args: object, **kwargs: object) -> object:
        device = self.device
        if device == "meta":  # The weights are offloaded, and come to where the inputs are.
            tensors = [x for x in arrays_in((args, kwargs)) if isinstance(x, Tensor)]
            device = tensors[0].device.type if tensors else _compat.ACCELERATOR
        if device == "meta" or torch.is_autocast_enabled(device):
            return self._original(*args, **kwargs)
        with torch.autocast(device, self.dtype):
            return self._original(*args, **kwargs)


class NormForward(NeighbourForward):
    """Widens the weights as they are used, since autocast leaves those of norms as they are."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        inputs = args[0] if args else None
        if not isinstance(inputs, Tensor):
            return self._original(*args, **kwargs)
        if inputs.dtype == torch.float32:
            _widen_statistics(self.module)
        own = [*self.module.parameters(), *self.module.buffers()]
        if all([tensor.dtype == inputs.dtype for tensor in own if tensor.is_floating_point()]):
            return self._original(*args, **kwargs)
        result = _treated.run(self._original, False, *args, **kwargs)
        return result.to(inputs.dtype) if isinstance(result, Tensor) else result


def _widen_statistics(module: nn.Module) -> None:
    """A variance that is about to be updated has to hold the square of a value that was large."""
    if not (module.training and isinstance(module, _compat.NORM_WITH_STATISTICS)):
        return
    if module.running_mean is None or module.running_var is None:
        return
    if module.running_var.dtype in HALVES:
        widen = Tensor.float if torch.compiler.is_compiling() else lasting_copy
        module.running_mean = widen(module.running_mean)
        module.running_var = widen(module.running_var)
