"""Gives one module its treatment, and keeps it so. Pickles of repaired modules name this file.

It overrides methods on the instance. Hooks will not do, as a caller may call `forward` itself, and
a wrapping module would rename the weights.
"""

import copy
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.diagnosis.plan import Treatment
from halfstep.integrations import bitsandbytes, diffusers, offloading
from halfstep.torch import _compat, _treated, _widening
from halfstep.torch._batches import arrays_in
from halfstep.torch._halves import HALVES, Copies, is_half, lasting_copy
from halfstep.torch._widening import Untreated, Widening

_PINNED = "_halfstep_float32"
_RESCALED = "_halfstep_rescaled"
OVERRIDES = (
    "forward",
    "save_pretrained",
    "state_dict",
    _compat.CALL,
    _compat.CONVERT,
    _compat.REPLICATE,
    _compat.SCRIPT,
    _PINNED,
    _RESCALED,
)
"""The attributes that a repair may set on a module."""

_REFUSALS = (AssertionError, RuntimeError, TypeError, ValueError)


def _widened_result(result: Any) -> Any:
    """A weight, or a view of one, would show its true dtype to the caller."""
    if type(result) is tuple:
        return tuple([_widened_result(item) for item in result])
    return result.float() if is_half(result) else result


class _Forward:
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

    def bound_to(self, module: nn.Module) -> "_Forward":
        """The same, for a shallow copy of the module."""
        if module is self.module:
            return self
        forward = copy.copy(self)
        forward.module = module
        if inspect.ismethod(self.replaced) or isinstance(self.replaced, _Forward):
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
    """A `_Forward` that takes its module as the first argument."""

    __name__ = "forward"

    def __init__(self, forward: _Forward) -> None:
        self.forward = forward

    def __call__(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return self.forward.bound_to(module)(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.forward.module).forward)


class TreatedForward(_Forward):
    """Runs the module as its treatment says, whatever its inputs, its weights and autocast say."""

    is_quantized = False
    needs_half_precision = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.is_quantized = self.replaced is None and bitsandbytes.has_stock_forward(module)

    def _is_rescaled(self) -> bool:
        return _PINNED not in self.module.__dict__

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


class NeighbourForward(_Forward):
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


def _do_nothing(module: nn.Module, args: object) -> None:
    """A hook in pickles of the first release."""


def treatment_of(module: nn.Module) -> Treatment:
    """The one that it was given. In old pickles only its `forward` shows that."""
    attributes = vars(module)
    if _PINNED in attributes or isinstance(attributes.get("forward"), Float32Forward):
        return Treatment.FLOAT32
    return Treatment.RESCALED if _RESCALED in attributes else Treatment.AS_IT_IS


def is_treated(module: nn.Module) -> bool:
    """Whether the module's values are kept in float32."""
    return treatment_of(module) != Treatment.AS_IT_IS


def needs_half_precision(module: nn.Module) -> bool:
    """Whether the module is treated, and has been seen to refuse float32."""
    table, key = offloading.place_of_forward(module)
    forward = table.get(key)
    return isinstance(forward, TreatedForward) and forward.needs_half_precision


def set_forward(module: nn.Module, make: Callable[[nn.Module], _Forward] | None) -> None:
    """Take off any `NeighbourForward`, and then override `forward` with what `make` returns."""
    table, key = offloading.place_of_forward(module)
    current = table.get(key)
    if isinstance(current, NeighbourForward):
        if current.replaced is None and table is vars(module) and key == "forward":
            del table[key]
        else:
            table[key] = current.__wrapped__
    if make is not None:
        table[key] = make(module)
        vars(module)[_compat.REPLICATE] = functools.partial(_replica, module)


def treat(module: nn.Module, treatment: Treatment) -> None:
    """Give at least that treatment to the module, and to each one inside it.

    Those may be called on their own: by a checkpoint, in another thread, or by a method such as a
    VAE's `decode`.
    """
    for part in module.modules():
        if not isinstance(part, torch.jit.ScriptModule):
            _treat_alone(part, treatment)
        else:
            vars(part)[_compat.CALL] = functools.partial(_call_scripted, part)


def _call_scripted(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """No mode sees into TorchScript, so its float16 weights need float16 inputs."""
    with Untreated():
        is_float16 = any(weight.dtype == torch.float16 for weight in module.parameters())
    if not is_float16:
        return _compat.call(module, *args, **kwargs)
    _widening.tell(
        "halfstep could not widen a scripted module, whose weights are float16. Its inputs and "
        "results have to stay below 65504, unless you call `.float()` on it."
    )
    return _treated.run_in_float16(_compat.call, module, *args, **kwargs)


def _treat_alone(module: nn.Module, treatment: Treatment) -> None:
    attributes = vars(module)
    is_float32 = max(treatment, treatment_of(module)) == Treatment.FLOAT32
    attributes[_PINNED if is_float32 else _RESCALED] = True
    attributes[_compat.CALL] = functools.partial(_call, module)
    attributes[_compat.REPLICATE] = functools.partial(_replica, module)
    if _compat.is_wrapper(module):
        return
    table, key = offloading.place_of_forward(module)
    if not isinstance(table.get(key), TreatedForward):
        set_forward(module, TreatedForward)
    attributes[_compat.CONVERT] = functools.partial(_convert_but_keep_wide, module)
    attributes[_compat.SCRIPT] = functools.partial(for_torchscript, module)
    _compat.leave_fused_path(module)


def _call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Stands in for what runs the hooks and `forward`. Moving weights needs true dtypes."""
    if torch.compiler.is_compiling():
        return _compat.call(module, *args, **kwargs)
    if _moves_weights(module):
        with _treated.as_written():
            return _compat.call(module, *args, **kwargs)
    if isinstance(vars(module).get("forward"), TreatedForward):
        return _compat.call(module, *args, **kwargs)
    # Another library has since replaced `forward`, as TRL does, and may never call ours.
    is_rescaled = treatment_of(module) == Treatment.RESCALED
    return _treated.run(_compat.call, is_rescaled, module, *args, **kwargs)


def _moves_weights(module: nn.Module) -> bool:
    is_distributed = _compat.is_fully_sharded(module) or _compat.is_wrapper(module)
    return is_distributed or offloading.is_hooked(module)


def _convert_but_keep_wide(
    module: nn.Module, convert: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    """Stands in for what `.half()` and `.to()` call. Tensors move, but may not be narrowed.

    A float32 layer keeps all of them wide. A rescaled one keeps its buffers, which may be
    frequencies or variances, and any weight that would overflow.
    """
    is_float32 = treatment_of(module) == Treatment.FLOAT32
    kept_wide = {id(buffer) for buffer in module.buffers(recurse=False)}

    def convert_unless_narrowing(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        narrowed = converted.dtype in HALVES and tensor.dtype == torch.float32
        if narrowed and (is_float32 or id(tensor) in kept_wide or _overflows(tensor, converted)):
            if isinstance(tensor, nn.Parameter):
                kept_wide.add(id(tensor.grad))  # It is converted next, and has to match.
            return tensor.to(converted.device)
        return converted

    return _compat.apply_to_tensors(module, convert_unless_narrowing, *args, **kwargs)


def _overflows(weight: Tensor, narrowed: Tensor) -> bool:
    if not isinstance(weight, nn.Parameter) or nn.parameter.is_lazy(weight) or narrowed.is_meta:
        return False
    return bool(narrowed.isinf().any())


class _WeaklyBound:
    """A method that makes no cycle, so that a replica's weights are freed with its step."""

    def __init__(self, function: Callable[..., object], module: nn.Module) -> None:
        self._function = function
        self._module = weakref.ref(module)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._function(self._module(), *args, **kwargs)


def _replica(module: nn.Module) -> nn.Module:
    """The copy for `DataParallel`, whose overrides would otherwise still run the original."""
    replica = _compat.replicate(module)
    attributes = vars(replica)
    if isinstance(attributes.get("forward"), _Forward):
        attributes["forward"] = _WeaklyBound(attributes["forward"].__func__, replica)
    if _compat.CALL in attributes:
        attributes[_compat.CALL] = _WeaklyBound(_call, replica)
    return replica


def for_torchscript(module: nn.Module) -> nn.Module:
    """What `torch.jit.script` gets in place of the module, since it cannot compile an override."""
    warnings.warn(
        "torch.jit.script compiles the modules' own code, so the scripted copy is not repaired. "
        "torch.export keeps halfstep's repair, and so does a trace: "
        "`model = torch.jit.trace(model, inputs)`.",
        RuntimeWarning,
        stacklevel=1,
    )
    return _without_overrides(module)


def _without_overrides(module: nn.Module) -> nn.Module:
    """A copy that shares the weights, and has none of the repair's attributes."""
    children = {
        name: None if child is None else _without_overrides(child)
        for name, child in _compat.children(module).items()
    }
    attributes = {name: value for name, value in vars(module).items() if name not in OVERRIDES}
    attributes[_compat.CHILDREN] = children
    plain = object.__new__(type(module))
    vars(plain).update(attributes)
    return plain


def _pass_on_treatment(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module that is added to a treated one, or replaces one as adapters do, is treated too."""
    if child is None:
        return
    children = _compat.children(parent)
    earlier = [children.get(old) for old in (name, *diffusers.FUSED_FROM.get(name, ()))]
    treatment = max(treatment_of(module) for module in (parent, *earlier) if module is not None)
    if treatment != Treatment.AS_IT_IS:
        treat(child, treatment)


nn.modules.module.register_module_module_registration_hook(_pass_on_treatment)
