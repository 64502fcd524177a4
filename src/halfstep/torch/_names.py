"""Naming weights and optimizers in a message, as their user knows them."""

import weakref
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.core.state import Scalar
from halfstep.core.status import Status, steps_so_far
from halfstep.torch import _compat, _optimizers


def named(optimizer: Optimizer, weights: list[Tensor]) -> dict[str, Tensor]:
    """By their paths in the outermost module that holds them, or else in the optimizer."""
    if not weights:
        return {}
    names = _places_in(optimizer) | _paths_in_models() | _names_given_to(optimizer)
    return {names[id(weight)]: weight for weight in weights}


def _places_in(optimizer: Optimizer) -> dict[int, str]:
    places = {}
    for number, group in enumerate(optimizer.param_groups):
        for index, weight in enumerate(group["params"]):
            places[id(weight)] = f"param_groups[{number}]['params'][{index}]"
    return places


def _paths_in_models() -> dict[int, str]:
    """Of the weights of every model in the process. It is slow, and only for a message."""
    modules = [module for module in _compat.instances_of(nn.Module) if "training" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    paths: dict[int, str] = {}
    for module in modules:
        if id(module) not in inner:
            paths |= {id(weight): path for path, weight in nn.Module.named_parameters(module)}
    return paths


def _names_given_to(optimizer: Optimizer) -> dict[int, str]:
    """An optimizer that was made from `named_parameters()` keeps the names."""
    names = {}
    for group in optimizer.param_groups:
        for weight, name in zip(group["params"], group.get("param_names", ()), strict=False):
            names[id(weight)] = name
    return names


class _Steps(NamedTuple):
    """The count of one optimizer's steps."""

    applied: Scalar
    was_last_applied: Scalar


class OptimizerHistory:
    """What became of the steps of each optimizer that shares a scaler."""

    def __init__(self) -> None:
        self._steps = weakref.WeakKeyDictionary[Optimizer, _Steps]()

    def note(self, optimizer: Optimizer, accepted: Scalar) -> None:
        """Count a step."""
        earlier = self._steps.get(optimizer)
        applied = 0 if earlier is None else earlier.applied
        # With one optimizer the state has the count, and a tensor is spared the addition.
        is_only_one = earlier is not None and len(self._steps) == 1
        if isinstance(accepted, bool) or not is_only_one:
            applied = applied + accepted
        self._steps[optimizer] = _Steps(applied, accepted)

    def explain(self, status: Status) -> str:
        """Say which optimizer is at fault in a stall."""
        if len(self._steps) < 2:
            return steps_so_far(status)
        sentences = []
        for number, (optimizer, (applied, accepted)) in enumerate(self._steps.items(), 1):
            [first] = named(optimizer, _optimizers.parameters(optimizer)[:1])
            sentences.append(
                f"Optimizer {number} ({type(optimizer).__name__}, whose first weight is {first!r}) "
                f"{'is still training' if accepted else 'is at fault'}, and has taken "
                f"{int(applied)} steps."
            )
        return " ".join(sentences)
