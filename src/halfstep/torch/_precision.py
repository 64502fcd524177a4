"""Applies a plan to a PyTorch module: keeps some of its parts in float32."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT
from halfstep.torch import _compat, _layers, _repair
from halfstep.torch._repair import HALVES, AutocastForward

_IN_CONFIG = "halfstep_plan"
_FUSED_PATH = ("activation_relu_or_gelu", "use_nested_tensor")


def apply(model: nn.Module, plan: Plan) -> None:
    everything, structure = _layers.all_modules(model), _layers.structure(model)
    # The parts of an adapter can be named too.
    parts = tuple(
        (path, type(everything[path]).__name__)
        for path in plan.layers
        if path in everything.keys() - dict(structure).keys()
    )
    _pin(model, [everything[path] for path in plan.located_in(structure + parts).layers])
    record(model)


def record(model: nn.Module) -> None:
    """Note the plan in the configs that Transformers and PEFT save."""
    if (pretrained := _with_config(model)) is None or not (own := current_plan(pretrained)).layers:
        return
    stored = Plan(
        own.layers, tuple(e for e in own.structure if e[0] in (ROOT, *own.layers))
    ).to_dict()
    setattr(pretrained.config, _IN_CONFIG, stored)
    for config in _adapter_configs(model):
        _compat.save_with_adapter(config, {_IN_CONFIG: stored})


def _adapter_configs(model: nn.Module) -> list[Any]:
    return [*getattr(_layers.bare(model), "peft_config", {}).values()]


def current_plan(model: nn.Module) -> Plan:
    pinned = [path for path, module in _layers.modules(model).items() if _repair.is_pinned(module)]
    outermost = (p for p in pinned if p == ROOT or (p.rpartition(".")[0] or ROOT) not in pinned)
    return Plan(tuple(outermost), _layers.structure(model))


def carried_plan(model: nn.Module) -> Plan | None:
    """The plan that `save_pretrained` kept, or else the one that is applied already."""
    stored = [(config.auto_mapping or {}).get(_IN_CONFIG) for config in _adapter_configs(model)]
    stored.append(getattr(getattr(_with_config(model), "config", None), _IN_CONFIG, None))
    plan = next(map(Plan.from_dict, filter(None, stored)), None) or current_plan(model)
    return plan if plan.layers else None


def _with_config(model: nn.Module) -> nn.Module | None:
    """The outermost Transformers model."""
    return next(
        (m for m in model.modules() if hasattr(vars(m).get("config"), "to_json_string")), None
    )


def _pin(model: nn.Module, chosen: list[nn.Module]) -> None:
    for module in chosen:
        _repair.pin(module)
    root = _layers.all_modules(model)[ROOT]
    if chosen and not _repair.is_pinned(root):
        vars(root)[_compat.CONVERT] = functools.partial(_convert_and_blend, root)
        vars(root)[_compat.SCRIPT] = functools.partial(_repair.for_torchscript, root)
        _blend(root)


def _convert_and_blend(
    root: nn.Module, convert: Callable[[Tensor], Tensor], *args: bool, **kwargs: bool
) -> nn.Module:
    _compat.apply_to_tensors(root, convert, *args, **kwargs)
    _blend(root)
    return root


def _blend(module: nn.Module) -> Tensor | None:
    """Let the parts with half-precision weights take float32 too. Return one of those weights."""
    if _repair.is_pinned(module) or isinstance(module, torch.jit.ScriptModule):
        return None
    if any(map(_repair.is_pinned, module.modules())):
        _compat.leave_fused_path(module)
    is_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    if _compat.is_pytorchs_own(module) and not (is_lookup or _layers.has_products(module)):
        _repair.widen_storage(module)  # Autocast leaves the weights of norms as they are.
    weights = [*module.parameters(recurse=False), *map(_blend, module.children())]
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

    with _overrides_restored(model), _stand_ins(model, may_change):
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
        modules = (
            m for m in model.modules() if views and not isinstance(m, torch.jit.ScriptModule)
        )
        for table in (table for module in modules for table in _compat.tables(module)):
            own = {name: tensor for name, tensor in table.items() if id(tensor) in views}
            undo.callback(table.update, own)
            table |= {name: views[id(tensor)] for name, tensor in own.items()}
        yield views.values()


@contextlib.contextmanager
def _overrides_restored(model: nn.Module) -> Iterator[None]:
    names = (*_repair.OVERRIDES, *_FUSED_PATH)
    saved = [
        (vars(m), {name: vars(m)[name] for name in names if name in vars(m)})
        for m in model.modules()
    ]
    try:
        yield
    finally:
        for attributes, own in saved:
            for name in names:
                attributes.pop(name, None)
            attributes |= own
