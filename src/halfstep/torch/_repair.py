"""Gives one module its treatment, and keeps it so. Pickles of repaired modules name this file.

It overrides methods on the instance. Hooks will not do, as a caller may call `forward` itself, and
a wrapping module would rename the weights.
"""

import functools
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from halfstep.diagnosis.plan import Treatment
from halfstep.integrations import diffusers, offloading
from halfstep.torch import _compat, _treated, _widening
from halfstep.torch._forwards import (
    PINNED,
    Float32Forward,
    Forward,
    NeighbourForward,
    TreatedForward,
)
from halfstep.torch._forwards import (
    AutocastForward as AutocastForward,  # Released pickles find it here.
)
from halfstep.torch._halves import HALVES
from halfstep.torch._widening import Untreated

_RESCALED = "_halfstep_rescaled"
OVERRIDES = (
    "forward",
    "save_pretrained",
    "state_dict",
    _compat.CALL,
    _compat.CONVERT,
    _compat.REPLICATE,
    _compat.SCRIPT,
    _compat.WHOLE_CALL,
    PINNED,
    _RESCALED,
)
"""The attributes that a repair, or a watch over its calls, may set on a module."""


def _do_nothing(module: nn.Module, args: object) -> None:
    """A hook in pickles of the first release."""


def treatment_of(module: nn.Module) -> Treatment:
    """The one that it was given. In old pickles only its `forward` shows that."""
    attributes = vars(module)
    if PINNED in attributes or isinstance(attributes.get("forward"), Float32Forward):
        return Treatment.FLOAT32
    return Treatment.RESCALED if _RESCALED in attributes else Treatment.AS_IT_IS


def is_treated(module: nn.Module) -> bool:
    """Whether the module's values are kept in float32."""
    return treatment_of(module) != Treatment.AS_IT_IS


def holds_a_repair(module: nn.Module) -> bool:
    """Whether the module, or any inside it, is treated."""
    return any(map(is_treated, module.modules()))


def needs_half_precision(module: nn.Module) -> bool:
    """Whether the module is treated, and has been seen to refuse float32."""
    table, key = offloading.place_of_forward(module)
    forward = table.get(key)
    return isinstance(forward, TreatedForward) and forward.needs_half_precision


def set_forward(module: nn.Module, make: Callable[[nn.Module], Forward] | None) -> None:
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
    _treated.follow_into_backward_passes()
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
    attributes[PINNED if is_float32 else _RESCALED] = True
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
    if isinstance(attributes.get("forward"), Forward):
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
