"""Reads the plan that a PyTorch model has, and keeps a copy in the configs that are saved with it.

The modules themselves hold the plan. A config's copy is only for a model that is loaded from it.
"""

from collections.abc import Callable, Iterator

from torch import nn

from halfstep.diagnosis import carrying
from halfstep.diagnosis.placing import ROOT
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.integrations import diffusers, peft, transformers
from halfstep.step.repeatable import Undo
from halfstep.torch import _layers, _repair

_IN_CONFIG = "halfstep_plan"


def current(model: nn.Module) -> Plan:
    """The layers that have a stronger treatment now than the layer around them."""
    modules = _layers.all_modules(model)
    treatments = {}
    for path, module in modules.items():
        treatment = _repair.treatment_of(module)
        holder = None if path == ROOT else modules.get(_layers.parent(path))
        if treatment > (Treatment.AS_IT_IS if holder is None else _repair.treatment_of(holder)):
            treatments[path] = treatment
    return Plan.of(treatments, _layers.structure(model))


def record(model: nn.Module) -> None:
    """Note the plan in the configs that Transformers, diffusers and PEFT save."""
    for module in _with_own_configs(model):
        stored = _to_store(module)
        if stored is not None:
            _write(module, stored)
    for _, module in _outermost(model, peft.has_adapters):
        stored = _to_store(_base_of(module)[1])
        if stored is not None:
            peft.keep_with_adapters(module, _IN_CONFIG, stored)


def bookmark_records(model: nn.Module) -> Undo:
    """Return a function that gives the configs back what they hold now."""
    before = [(module, _read(module)) for module in _with_own_configs(model)]

    def restore() -> None:
        for module, stored in before:
            _write(module, stored)
        for _, module in _outermost(model, peft.has_adapters):
            peft.keep_nothing_with_adapters(module)
        record(model)

    return restore


def is_all_in_configs(model: nn.Module) -> bool:
    """Whether `save_pretrained` keeps the treatment of every layer that has weights."""
    holders = [module for _, module in _outermost(model, _can_save)]
    covered = {id(part) for holder in holders if _read(holder) for part in holder.modules()}
    for module in model.modules():
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and _repair.is_treated(module) and id(module) not in covered:
            return False
    return bool(covered)


def in_configs(model: nn.Module, must_fit: bool) -> Plan | None:
    """The plan that came with the model's weights or with its adapters, if one did.

    Raises:
        ValueError: If it is malformed, or `must_fit` and has no layer that this model has.
    """
    sources = [(path, module, _read(module)) for path, module in _outermost(model, _read)]
    for outer, module in _outermost(model, peft.has_adapters):
        path, base = _base_of(module)
        for stored in filter(None, peft.kept_with_adapters(module, _IN_CONFIG)):
            sources.append((_layers.joined(outer, path), base, stored))
    if not sources:
        return None
    plan = Plan(structure=_layers.structure(model))
    for outer, module, stored in sources:
        own = carrying.where_it_fits(
            _parsed(stored), _layers.structure_with_parts(module), must_fit
        )
        plan |= own.renamed(tuple(_layers.joined(outer, path) for path in own.layers), ())
    return plan


def _parsed(stored: object) -> Plan:
    try:
        return Plan.from_dict(stored)
    except ValueError as error:
        raise ValueError(
            f"The entry `{_IN_CONFIG}` in the config of this model, or of its adapter, cannot be "
            f"used. {error}\nTake it out of that file, and run halfstep.diagnose on the model."
        ) from error


def _to_store(module: nn.Module) -> dict[str, object] | None:
    """Its plan, with only as much of the structure as it takes to find the layers again."""
    plan = current(module)
    if not plan.layers:
        return None
    needed = {ROOT}
    for path in plan.layers:
        while path not in needed:
            needed.add(path)
            path = _layers.parent(path)
    structure = tuple((path, kind) for path, kind in plan.structure if path in needed)
    return plan.renamed(plan.layers, structure).to_dict()


# Where the configs are


def _outermost(
    model: nn.Module, is_wanted: Callable[[nn.Module], object]
) -> Iterator[tuple[str, nn.Module]]:
    """The path and the module of each one that is wanted, and is inside no other such."""
    covered = set()
    for path, module in _layers.all_modules(model).items():
        if path != ROOT and _layers.parent(path) in covered:
            covered.add(path)
        elif is_wanted(module):
            covered.add(path)
            yield path, module


def _has_config(module: nn.Module) -> bool:
    return transformers.config_of(module) is not None or diffusers.has_config(module)


def _can_save(module: nn.Module) -> bool:
    return _has_config(module) and hasattr(type(module), "save_pretrained")


def _with_own_configs(model: nn.Module) -> list[nn.Module]:
    """Those that may be saved. Of several that share a config, only the outermost counts."""
    outermost = [module for _, module in _outermost(model, _has_config)]
    by_config: dict[int, nn.Module] = {}
    for module in (*outermost, *filter(_can_save, model.modules())):
        config = transformers.config_of(module)
        by_config.setdefault(id(module if config is None else config), module)
    return list(by_config.values())


def _base_of(with_adapters: nn.Module) -> tuple[str, nn.Module]:
    """The path and the module that an adapter's copy of the plan is for."""
    return next(_outermost(with_adapters, _has_config), (ROOT, with_adapters))


def _read(module: nn.Module) -> object:
    if diffusers.has_config(module):
        return diffusers.kept_in_config(module, _IN_CONFIG)
    return getattr(transformers.config_of(module), _IN_CONFIG, None)


def _write(module: nn.Module, stored: object) -> None:
    if diffusers.has_config(module):
        diffusers.keep_in_config(module, _IN_CONFIG, stored)
    elif stored is None:
        vars(transformers.config_of(module)).pop(_IN_CONFIG, None)
    else:
        setattr(transformers.config_of(module), _IN_CONFIG, stored)


def _hand_to_base_model(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT is loading an adapter. Merging will drop its config, so the base takes over the plan."""
    if child is None or not peft.is_tuner(name, child):
        return
    stored = next(filter(None, peft.kept_with_adapters(child, _IN_CONFIG)), None)
    _, base = _base_of(child)
    if stored is not None and _has_config(base) and _read(base) is None:
        _write(base, stored)


nn.modules.module.register_module_module_registration_hook(_hand_to_base_model)
