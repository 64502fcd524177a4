"""Applies a plan to a PyTorch module: keeps some of its parts in float32."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT
from halfstep.integrations import peft, transformers
from halfstep.step.repeatable import Undo
from halfstep.torch import _compat, _layers, _repair
from halfstep.torch._repair import HALVES, AutocastForward

_IN_CONFIG = "halfstep_plan"
_FUSED_PATH = ("activation_relu_or_gelu", "use_nested_tensor")


def apply(model: nn.Module, plan: Plan) -> None:
    """Keep the plan's layers in float32 from now on."""
    everything = _layers.all_modules(model)
    structure = _layers.structure(model)
    layers = dict(structure)
    # The parts of an adapter can be named too.
    parts = tuple(
        (path, type(everything[path]).__name__)
        for path in plan.layers
        if path in everything and path not in layers
    )
    _pin(model, [everything[path] for path in plan.located_in(structure + parts).layers])
    record(model)


def apply_undoably(model: nn.Module, plan: Plan) -> Undo:
    """`apply`, with a function that takes it back. Widening loses no bits, so nothing is kept."""
    restore_overrides = _bookmark_overrides(model)
    halves = [
        (table, name, tensor.dtype)
        for module in _with_tables(model)
        for table in _compat.tables(module)
        for name, tensor in table.items()
        if _repair.can_widen(tensor)
    ]

    def undo() -> None:
        restore_overrides()
        for table, name, dtype in halves:
            if isinstance(table[name], nn.Parameter):
                table[name].data = table[name].data.to(dtype)
            else:
                table[name] = table[name].to(dtype)
        _forget_record(model)
        record(model)

    with contextlib.ExitStack() as on_error:
        on_error.callback(undo)
        apply(model, plan)
        on_error.pop_all()
    return undo


def _with_tables(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]


def record(model: nn.Module) -> None:
    """Note the plan in the configs that Transformers and PEFT save."""
    pretrained = transformers.pretrained_model_in(model)
    if pretrained is None:
        return
    plan = current_plan(pretrained)
    if not plan.layers:
        return
    named = tuple((path, kind) for path, kind in plan.structure if path in (ROOT, *plan.layers))
    stored = Plan(plan.layers, named).to_dict()
    setattr(pretrained.config, _IN_CONFIG, stored)
    peft.keep_with_adapters(_layers.bare(model), _IN_CONFIG, stored)


def _forget_record(model: nn.Module) -> None:
    pretrained = transformers.pretrained_model_in(model)
    if pretrained is not None:
        vars(pretrained.config).pop(_IN_CONFIG, None)
        peft.keep_nothing_with_adapters(_layers.bare(model))


def current_plan(model: nn.Module) -> Plan:
    """The outermost layers that are kept in float32 now."""
    pinned = [path for path, module in _layers.modules(model).items() if _repair.is_pinned(module)]
    outermost = [path for path in pinned if path == ROOT or _layers.parent(path) not in pinned]
    return Plan(tuple(outermost), _layers.structure(model))


def is_applied(model: nn.Module, plan: Plan) -> bool:
    """Whether the model keeps all the plan's layers in float32."""
    try:
        located = plan.located_in(_layers.structure(model))
    except ValueError:  # It is for another model.
        return False
    modules = _layers.modules(model)
    return all(_repair.is_pinned(modules[path]) for path in located.layers)


def carried_plan(model: nn.Module) -> Plan | None:
    """The plan that `save_pretrained` kept, or else the one that is applied already."""
    candidates = peft.kept_with_adapters(_layers.bare(model), _IN_CONFIG)
    pretrained = transformers.pretrained_model_in(model)
    if pretrained is not None:
        candidates.append(getattr(pretrained.config, _IN_CONFIG, None))
    stored = next(filter(None, candidates), None)
    plan = current_plan(model) if stored is None else Plan.from_dict(stored)
    return plan if plan.layers else None


def _pin(model: nn.Module, chosen: list[nn.Module]) -> None:
    """Keep those modules in float32, and let the rest of the model take their outputs."""
    for module in chosen:
        _repair.pin(module)
    root = _layers.all_modules(model)[ROOT]
    if chosen and not _repair.is_pinned(root):
        vars(root)[_compat.CONVERT] = functools.partial(_convert_and_blend, root)
        vars(root)[_compat.SCRIPT] = functools.partial(_repair.for_torchscript, root)
        _autocast_unrepaired(root)


def _convert_and_blend(
    root: nn.Module, convert: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    """Stands in for `.half()` and `.to()` on a repaired model. Released pickles name it so."""
    _compat.apply_to_tensors(root, convert, *args, **kwargs)
    _autocast_unrepaired(root)
    return root


def _autocast_unrepaired(module: nn.Module) -> Tensor | None:
    """Let the parts with half-precision weights take float32 too. Return one of those weights."""
    if _repair.is_pinned(module) or isinstance(module, torch.jit.ScriptModule):
        return None
    if any(map(_repair.is_pinned, module.modules())):
        _compat.leave_fused_path(module)
    is_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    if _compat.is_pytorchs_own(module) and not (is_lookup or _layers.has_products(module)):
        _repair.widen_storage(module)  # Autocast leaves the weights of norms as they are.
    weights = [*module.parameters(recurse=False), *map(_autocast_unrepaired, module.children())]
    half = next((w for w in weights if w is not None and w.dtype in HALVES), None)
    if half is None or half.is_meta:
        _repair.set_forward(module, None)
    else:
        _repair.set_forward(module, lambda m: AutocastForward(m, half.device.type, half.dtype))
    return half


@contextlib.contextmanager
def tried(model: nn.Module, chosen: Collection[nn.Module], halved: bool) -> Iterator[None]:
    """The model as `repair` would leave it and, if `halved`, after `.half()`. All is undone."""

    def may_change(tensor: Tensor) -> bool:
        return halved or (bool(chosen) and _repair.can_widen(tensor))

    with contextlib.ExitStack() as undo:
        undo.callback(_bookmark_overrides(model))
        undo.enter_context(_stand_ins(model, may_change))
        _pin(model, [*chosen])
        if halved:
            model.half()
        yield


@contextlib.contextmanager
def as_reference(model: nn.Module, frozen_only: bool = False) -> Iterator[None]:
    """Widen biases and recurrent layers, whose dtype is checked before any operation is run."""
    recurrent = {
        id(w) for m in model.modules() if isinstance(m, nn.RNNBase) for w in m.parameters()
    }

    def is_checked(weight: Tensor) -> bool:
        if not isinstance(weight, nn.Parameter) or (frozen_only and weight.requires_grad):
            return False
        return weight.dtype in HALVES and (weight.ndim < 2 or id(weight) in recurrent)

    with _stand_ins(model, is_checked) as stand_ins:
        for weight in stand_ins:
            weight.data = weight.data.float()
        yield


@contextlib.contextmanager
def _stand_ins(
    model: nn.Module, may_change: Callable[[Tensor], bool]
) -> Iterator[Collection[Tensor]]:
    """Replace those weights and buffers with views, which can be converted without harm."""
    chosen = (
        t for t in (*model.parameters(), *model.buffers()) if type(t) in (Tensor, nn.Parameter)
    )
    views = {
        id(t): nn.Parameter(t.data, t.requires_grad) if isinstance(t, nn.Parameter) else t.data
        for t in chosen
        if may_change(t)
    }
    with contextlib.ExitStack() as undo:
        modules = _with_tables(model) if views else []
        for table in (table for module in modules for table in _compat.tables(module)):
            own = {name: tensor for name, tensor in table.items() if id(tensor) in views}
            undo.callback(table.update, own)
            table |= {name: views[id(tensor)] for name, tensor in own.items()}
        yield views.values()


def _bookmark_overrides(model: nn.Module) -> Undo:
    """Return a function that puts back the attributes that a repair sets."""
    names = (*_repair.OVERRIDES, *_FUSED_PATH)
    saved = []
    for module in model.modules():
        attributes = vars(module)
        saved.append((attributes, {name: attributes[name] for name in names if name in attributes}))

    def restore() -> None:
        for attributes, own in saved:
            for name in names:
                attributes.pop(name, None)
            attributes.update(own)

    return restore
