"""Reads the plan that a PyTorch model has, and keeps a copy in the configs that are saved with it.

The modules themselves hold the plan. A config's copy is only for a model that is loaded from it.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from halfstep.diagnosis import carrying
from halfstep.diagnosis.placing import ROOT
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.integrations import diffusers, peft, transformers
from halfstep.step.repeatable import Undo
from halfstep.torch import _layers, _repair

IN_CONFIG = "halfstep_plan"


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


# Writing


def record(model: nn.Module) -> None:
    """Note the plan in the configs that Transformers and diffusers save."""
    for module in _with_own_configs(model):
        _record_in_config(module, of_adapters=[])


def _record_in_config(module: nn.Module, of_adapters: list[object]) -> None:
    """A plan that came from a file stays in the config, although it may not be applied yet."""
    from_files = list(filter(_is_from_a_file, [_read(module), *of_adapters]))
    stored = _to_store(module, from_files)
    if stored is not None:
        _write(module, stored if from_files else collections.OrderedDict(stored))


def _is_from_a_file(entry: object) -> bool:
    """Models may share a config. What one of them notes there is marked by being ordered."""
    return entry is not None and not isinstance(entry, collections.OrderedDict)


def saved_with_adapters(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """A block in which the configs of the model's adapters are saved with its plan."""
    if not peft.has_adapters(model):
        return contextlib.nullcontext()
    _, base = base_of(model)
    entries = [_read(base), *peft.kept_with_adapters(model, IN_CONFIG)]
    stored = _to_store(base, list(filter(_is_from_a_file, entries)))
    if stored is None:
        return contextlib.nullcontext()
    return peft.saved_with_adapters(model, IN_CONFIG, stored)


def hand_to_base(tuner: nn.Module) -> bool:
    """Merging drops the adapters' configs, so their base takes over any plans. Say if it did."""
    entries = peft.kept_with_adapters(tuner, IN_CONFIG) if peft.has_adapters(tuner) else []
    from_files = list(filter(_is_from_a_file, entries))
    _, base = base_of(tuner)
    if from_files and _has_config(base):
        _record_in_config(base, from_files)
    return bool(from_files)


def bookmark_records(model: nn.Module) -> Undo:
    """Return a function that gives the configs back what they hold now."""
    before = [(module, _read(module)) for module in _with_own_configs(model)]

    def restore() -> None:
        for module, stored in before:
            _write(module, stored)

    return restore


def _to_store(module: nn.Module, from_files: list[object]) -> dict[str, object] | None:
    """Its plan and those, with as much of the structure as it takes to find the layers again."""
    plan = current(module)
    for entry in from_files:
        try:
            carried = Plan.from_dict(entry)
        except ValueError:  # It is refused when it is to be applied. There is nothing to keep.
            continue
        placed, _ = carrying.placed(carried, plan.structure)
        plan |= Plan.of(placed.treatments)
    if not plan.layers:
        return None
    needed = {ROOT}
    for path in plan.layers:
        while path not in needed:
            needed.add(path)
            path = _layers.parent(path)
    structure = tuple((path, kind) for path, kind in plan.structure if path in needed)
    return plan.renamed(plan.layers, structure).to_dict()


# Reading


def is_all_in_configs(model: nn.Module) -> bool:
    """Whether `save_pretrained` keeps the treatment of every layer that has weights."""
    holders = [module for _, module in _outermost(model, _can_save)]
    covered = {id(part) for holder in holders for part in holder.modules()}
    for module in model.modules():
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and _repair.is_treated(module) and id(module) not in covered:
            return False
    return bool(covered)


def in_configs(model: nn.Module, asked_for: bool) -> Plan | None:
    """The plan that came with the model's weights or with its adapters, if one did.

    Args:
        model: It may hold several pretrained models.
        asked_for: Whether the user did. Then a plan counts that another model has noted in a config
            that the two share, and a plan with no layer of this model is an error.

    Raises:
        ValueError: If it is malformed.
    """

    def has_plan(module: nn.Module) -> bool:
        entry = _read(module)
        return entry is not None and (asked_for or _is_from_a_file(entry))

    sources = [(path, module, _read(module)) for path, module in _outermost(model, has_plan)]
    for outer, module in _outermost(model, peft.has_adapters):
        path, base = base_of(module)
        for stored in filter(_is_from_a_file, peft.kept_with_adapters(module, IN_CONFIG)):
            sources.append((_layers.joined(outer, path), base, stored))
    if not sources:
        return None
    plan = Plan(structure=_layers.structure(model))
    for outer, module, stored in sources:
        structure = _layers.structure_with_parts(module)
        own = carrying.where_it_fits(parsed(stored), structure, must_fit=asked_for)
        plan |= own.renamed(tuple(_layers.joined(outer, path) for path in own.layers), ())
    return plan


def parsed(stored: object) -> Plan:
    """The plan in a config's entry."""
    try:
        return Plan.from_dict(stored)
    except ValueError as error:
        raise ValueError(
            f"The entry `{IN_CONFIG}` in the config of this model, or of its adapter, cannot be "
            f"used. {error}\nTake it out of that file, and run halfstep.diagnose on the model."
        ) from error


# Where the configs are


def base_of(model: nn.Module) -> tuple[str, nn.Module]:
    """The path and the module that the plan in its config, or in its adapters', is for."""
    return next(_outermost(model, _has_config), (ROOT, model))


def _outermost(
    model: nn.Module, is_wanted: Callable[[nn.Module], bool]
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
    if transformers.config_of(module) is not None:
        return not transformers.is_part_of_a_model(module)
    return diffusers.has_config(module)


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


def _read(module: nn.Module) -> object:
    if not _has_config(module):
        return None
    if diffusers.has_config(module):
        return diffusers.kept_in_config(module, IN_CONFIG)
    return getattr(transformers.config_of(module), IN_CONFIG, None)


def _write(module: nn.Module, stored: object) -> None:
    if diffusers.has_config(module):
        diffusers.keep_in_config(module, IN_CONFIG, stored)
    elif stored is None:
        vars(transformers.config_of(module)).pop(IN_CONFIG, None)
    else:
        setattr(transformers.config_of(module), IN_CONFIG, stored)
