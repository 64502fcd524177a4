"""Applies a plan to a PyTorch module: gives some of its parts their treatments."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.diagnosis import carrying
from halfstep.diagnosis.plan import ALL_RESCALED, Plan, Treatment
from halfstep.diagnosis.trace import ROOT
from halfstep.integrations import bitsandbytes, offloading
from halfstep.step.repeatable import Undo
from halfstep.torch import _compat, _layers, _plans, _repair, _saving
from halfstep.torch._forwards import AutocastForward, NormForward
from halfstep.torch._halves import HALVES, is_half

_FUSED_PATH = ("activation_relu_or_gelu", "use_nested_tensor")


def apply(model: nn.Module, plan: Plan) -> None:
    """Give the plan's layers their treatments from now on."""
    everything = _layers.all_modules(model)
    structure = _layers.structure(model)
    layers = dict(structure)
    # The parts of an adapter can be named too.
    parts = tuple(
        (path, type(everything[path]).__name__)
        for path in plan.layers
        if path in everything and path not in layers
    )
    treatments = plan.located_in(structure + parts).treatments
    _treat(model, {everything[path]: treatment for path, treatment in treatments.items()})
    _plans.record(model)
    _saving.watch(model)


def full_range(model: nn.Module) -> nn.Module:
    """Rescale all of it."""
    apply(model, ALL_RESCALED)
    return model


def apply_undoably(model: nn.Module, plan: Plan) -> Undo:
    """`apply`, with a function that takes it back."""
    with contextlib.ExitStack() as undo:
        undo.callback(_plans.bookmark_records(model))
        undo.callback(_bookmark_overrides(model))
        apply(model, plan)
        return undo.pop_all().close


def apply_where_it_fits(model: nn.Module, plan: Plan) -> None:
    """For a plan that came with the weights, which a part of their model may have loaded."""
    located = carrying.where_it_fits(plan, _layers.structure_with_parts(model))
    apply(model, Plan.of(located.treatments))


def apply_carried(model: nn.Module) -> None:
    """Apply any plan that came with the model's weights."""
    plan = _plans.in_configs(model, asked_for=False)
    if plan is not None and plan.layers:
        apply(model, plan)
    _saving.watch(model)  # A pickle of an earlier release is not watched yet.


def current_plan(model: nn.Module) -> Plan:
    """The plan that is in force."""
    return _plans.current(model)


def carried_plan(model: nn.Module) -> Plan | None:
    """The plan that came with the weights, or else the one that is in force already."""
    plan = _plans.in_configs(model, asked_for=True) or current_plan(model)
    return plan if plan.layers else None


def _with_tables(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]


def _treat(model: nn.Module, chosen: Mapping[nn.Module, Treatment]) -> None:
    """Treat those modules, and let the rest of the model take their outputs."""
    for module, treatment in chosen.items():
        _repair.treat(module, treatment)
    root = _layers.all_modules(model)[ROOT]
    if chosen and not _repair.is_treated(root):
        # Any of these may become a model of its own, as the base does when adapters are merged.
        for holder in filter(_is_around_a_repair, _with_tables(root)):
            vars(holder)[_compat.CONVERT] = functools.partial(_convert_and_blend, holder)
            vars(holder)[_compat.SCRIPT] = functools.partial(_repair.for_torchscript, holder)
        _autocast_unrepaired(root)


def _is_around_a_repair(module: nn.Module) -> bool:
    return not _repair.is_treated(module) and _repair.holds_a_repair(module)


def _convert_and_blend(
    root: nn.Module, convert: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    """Stands in for `.half()` and `.to()` on a repaired model. Released pickles name it so."""
    _compat.apply_to_tensors(root, convert, *args, **kwargs)
    _autocast_unrepaired(root)
    return root


def _autocast_unrepaired(module: nn.Module) -> Tensor | None:
    """Let the parts with half-precision weights take float32 too. Return one of those weights."""
    if _repair.is_treated(module) or isinstance(module, torch.jit.ScriptModule):
        return None
    if _casts_for_treated_child(module):
        _repair.treat(module, Treatment.RESCALED)
        return None
    if _repair.holds_a_repair(module):
        _compat.leave_fused_path(module)
    if _is_like_a_norm(module):
        own = [*module.parameters(), *module.buffers()]
        has_halves = any(tensor.dtype in HALVES for tensor in own)
        _repair.set_forward(module, NormForward if has_halves else None)
        return None
    weights = [*module.parameters(recurse=False), *map(_autocast_unrepaired, module.children())]
    half = next((w for w in weights if w is not None and w.dtype in HALVES), None)
    if half is None:
        _repair.set_forward(module, None)
    else:
        _repair.set_forward(module, lambda m: AutocastForward(m, half.device.type, half.dtype))
    return half


def _casts_for_treated_child(module: nn.Module) -> bool:
    """Whether its code seems to cast to the dtype of a treated layer's half-precision weight.

    T5's feed-forward block does, and so would narrow a large value on its way into that layer.
    """
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = set(getattr(code, "co_names", ()))
    if "weight" not in names or not names & {"dtype", "type_as"}:
        return False
    named = [child for name, child in module.named_children() if name in names]
    weights = [getattr(child, "weight", None) for child in named if _repair.is_treated(child)]
    return any(map(is_half, weights))


def _is_like_a_norm(module: nn.Module) -> bool:
    """Whether it is a layer of PyTorch's whose weights are neither multiplied nor looked up."""
    if not _compat.is_pytorchs_own(module) or _compat.children(module):
        return False
    return not (isinstance(module, nn.Embedding | nn.EmbeddingBag) or _layers.has_products(module))


@contextlib.contextmanager
def tried(model: nn.Module, chosen: Mapping[nn.Module, Treatment], halved: bool) -> Iterator[None]:
    """The model as `repair` would leave it and, if `halved`, after `.half()`. All is undone."""
    with contextlib.ExitStack() as undo:
        undo.callback(_bookmark_overrides(model))
        _treat(model, chosen)
        if halved:
            undo.enter_context(_stand_ins(model))
            _halve(model)
        yield


def _halve(model: nn.Module) -> None:
    """Transformers refuses `.half()` on a quantized model, whose packed weights it would spoil."""
    if not any(map(bitsandbytes.is_linear, model.modules())):
        model.half()
        return

    def narrow(tensor: Tensor) -> Tensor:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point()
        return tensor.half() if is_plain else tensor

    getattr(model, _compat.CONVERT)(narrow)


@contextlib.contextmanager
def as_reference(
    model: nn.Module, meet: Callable[[nn.Module], None] | None = None
) -> Iterator[None]:
    """A block in which the model is in float32, and so is any other that this thread calls.

    `meet` is given each of those others, before its first call.
    """
    with contextlib.ExitStack() as undo:

        def widen(module: nn.Module) -> None:
            undo.callback(_bookmark_overrides(module))
            _repair.treat(module, Treatment.FLOAT32)

        def call(
            original: Callable[..., object], module: nn.Module, /, *args: Any, **kwargs: Any
        ) -> object:
            is_wide = _repair.treatment_of(module) == Treatment.FLOAT32
            if is_wide or isinstance(module, torch.jit.ScriptModule):
                return original(module, *args, **kwargs)
            if meet is not None:
                meet(module)
            widen(module)
            return vars(module)[_compat.CALL](*args, **kwargs)

        widen(model)
        undo.enter_context(_compat.MODULE_CALL.through(call))
        yield


def left_in_half_precision(modules: dict[str, nn.Module]) -> str | None:
    """The path of one of these layers in which something has refused float32."""
    for path, layer in reversed(modules.items()):  # Those inside a layer come before it.
        if any(map(_repair.needs_half_precision, layer.modules())):
            return path
    return None


@contextlib.contextmanager
def _stand_ins(model: nn.Module) -> Iterator[None]:
    """Replace the weights and buffers with views, which can be converted without harm."""
    views = {
        id(t): nn.Parameter(t.data, t.requires_grad) if isinstance(t, nn.Parameter) else t.data
        for t in (*model.parameters(), *model.buffers())
        if type(t) in (Tensor, nn.Parameter)
    }
    with contextlib.ExitStack() as undo:
        for table in (table for module in _with_tables(model) for table in _compat.tables(module)):
            own = {name: tensor for name, tensor in table.items() if id(tensor) in views}
            undo.callback(table.update, own)
            table |= {name: views[id(tensor)] for name, tensor in own.items()}
        yield


def _bookmark_overrides(model: nn.Module) -> Undo:
    """Return a function that puts back the attributes that a repair sets."""
    saved: list[tuple[dict[str, object], tuple[str, ...], dict[str, object]]] = []
    for module in model.modules():
        table, key = offloading.place_of_forward(module)
        saved.append((table, (key,), dict(table)))
        saved.append((vars(module), (*_repair.OVERRIDES, *_FUSED_PATH), dict(vars(module))))

    def restore() -> None:
        for table, names, before in saved:
            for name in names:
                if name in before:
                    table[name] = before[name]
                else:
                    table.pop(name, None)

    return restore
