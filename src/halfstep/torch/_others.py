"""The models that a step runs besides the one that it trains: a teacher, a reference, a VAE."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from halfstep._arrays import torch as arrays
from halfstep.diagnosis.plan import Plan, Treatment
from halfstep.diagnosis.trace import LOSS, ROOT
from halfstep.integrations import torchmetrics
from halfstep.step.repeatable import Undo
from halfstep.torch import _compat, _layers, _precision, _reach, _repair


class OtherModels:
    """Those that a run's passes were seen to call. It keeps none of them alive."""

    def __init__(self) -> None:
        self._seen = weakref.WeakKeyDictionary[nn.Module, None]()  # As a set, but in order.

    def note(self, module: nn.Module) -> None:
        """A pass has called this module, which is no part of the model."""
        if _is_a_model(module):
            self._seen[module] = None

    def seen(self) -> list[nn.Module]:
        """In the order of their first calls."""
        return list(self._seen)


class Models:
    """A model with the others, as one tree of layers.

    The model's layers have their usual paths. Those of another begin with its name in angle
    brackets, as "<ref_model>.lm_head" does, and a treatment of the root reaches them too.

    Attributes:
        members: By its path, each model, beginning with the main one.
        whole: A module that holds them all.
    """

    def __init__(self, model: nn.Module, owners: Sequence[object] = ()) -> None:
        """`owners` are other modules, and objects such as a trainer that may hold some."""
        self.members = {ROOT: model}
        names = _attribute_names(owners)
        held = [module for owner in owners for module in _reach.modules_held_by(owner)]
        for other in _outermost(_apart_from(model, held)):
            name = names.get(id(other)) or _compat.users_class(other).__name__
            self.members[_unused_path(name, self.members)] = other
        self.whole = model if len(self.members) == 1 else _layers.SideBySide(self.members)

    @property
    def have_full_range(self) -> bool:
        """Whether the root of each is treated."""
        layers = _layers.all_modules(self.whole)
        return all(_repair.is_treated(layers[path]) for path in self.members)

    def plan(self) -> Plan:
        """The one that they have now."""
        treatments = {}
        for outer, member in self.members.items():
            for path, treatment in _precision.current_plan(member).treatments.items():
                treatments[_layers.joined(outer, path)] = treatment
        return Plan.of(treatments, _layers.structure(self.whole))

    def plan_with_full_range(self) -> Plan:
        """The one that they would have after `full_range` on each."""
        return self.plan() | Plan.of(dict.fromkeys(self.members, Treatment.RESCALED))

    def repair(self, plan: Plan) -> Undo:
        """Give each model its part of the plan, and return a function that takes that back."""
        if len(self.members) == 1:
            return _precision.apply_undoably(self.whole, plan)
        current = self.plan().treatments
        located = plan.located_in(_layers.structure(self.whole)).treatments
        changes = {path: new for path, new in located.items() if new != current.get(path)}
        with contextlib.ExitStack() as undo:
            for outer, own in self.divided(changes).items():
                undo.callback(_precision.apply_undoably(self.members[outer], Plan.of(own)))
            return undo.pop_all().close

    def share_plans(self, ranks: arrays.Group, device: torch.device) -> bool:
        """Give every rank the repairs of all. Return whether any rank lacked one."""
        own = {outer: _precision.current_plan(member) for outer, member in self.members.items()}
        of_ranks = arrays.gather(own, ranks, device)
        for outer, member in self.members.items():
            plans = [of_rank[outer] for of_rank in of_ranks if outer in of_rank]
            merged = functools.reduce(operator.or_, plans)
            if merged.treatments != own[outer].treatments:
                _precision.apply(member, merged)
        return any(of_rank != of_ranks[0] for of_rank in of_ranks)

    def divided(self, treatments: dict[str, Treatment]) -> dict[str, dict[str, Treatment]]:
        """For each model that has any, its treatments, by its own paths."""
        parts: dict[str, dict[str, Treatment]] = {}
        if ROOT in treatments:
            parts = {outer: {ROOT: treatments[ROOT]} for outer in self.members}
        for path, treatment in treatments.items():
            outer, _, inner = path.partition(".")
            if outer not in self.members:
                outer = ROOT
                inner = path
            own = parts.setdefault(outer, {})
            own[inner or ROOT] = max(treatment, own.get(inner or ROOT, Treatment.AS_IT_IS))
        return parts


def _is_a_model(module: nn.Module) -> bool:
    """A metric is none, and nor is a criterion or an activation that has no weights."""
    if torchmetrics.is_metric(module):
        return False
    has_weights = next(module.parameters(), None) is not None
    return has_weights or any(buffer.ndim > 1 for buffer in module.buffers())


def _attribute_names(owners: Iterable[object]) -> dict[int, str]:
    """By `id`, the names under which the owners hold modules."""
    tables = [getattr(owner, "__dict__", {}) for owner in owners]
    items = [item for table in tables for item in table.items()]
    return {id(value): name for name, value in items if isinstance(value, nn.Module)}


def _apart_from(model: nn.Module, candidates: list[nn.Module]) -> Iterator[nn.Module]:
    """The models among the candidates, or beside the model in one that wraps it."""
    own = set(model.modules())
    root = _layers.root(model)
    for candidate in map(_layers.bare, candidates):
        if candidate in own or not _is_a_model(candidate):
            continue
        if any(inner is root for inner in candidate.modules()):
            yield from _apart_from(model, list(candidate.children()))
        else:
            yield candidate


def _outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Each once, unless it is inside another."""
    distinct = list(dict.fromkeys(modules))
    inner = {part for module in distinct for part in module.modules() if part is not module}
    return [module for module in distinct if module not in inner]


def _unused_path(name: str, used: dict[str, nn.Module]) -> str:
    path = f"<{name}>"
    number = 1
    while path in used or path == LOSS:
        number += 1
        path = f"<{name} {number}>"
    return path
