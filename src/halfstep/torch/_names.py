"""Naming weights and optimizers in a message, as their user knows them."""

import weakref

from torch import Tensor, nn
from torch.optim import Optimizer

from halfstep.core.state import Scalar
from halfstep.core.status import Status, steps_so_far
from halfstep.torch import _compat, _optimizers


def named(optimizer: Optimizer, weights: list[Tensor]) -> dict[str, Tensor]:
    """By their paths in the outermost module that holds them, or else in the optimizer."""
    if not weights:
        return {}
    names: dict[int, str] = {}
    for i, group in enumerate(optimizer.param_groups):
        names |= {id(p): f"param_groups[{i}]['params'][{j}]" for j, p in enumerate(group["params"])}
    modules = [m for m in _compat.instances_of(nn.Module) if "training" in vars(m)]
    inner = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in inner:
            names |= {id(p): name for name, p in nn.Module.named_parameters(module)}
    for group in optimizer.param_groups:
        names.update(zip(map(id, group["params"]), group.get("param_names", ()), strict=False))
    return {names[id(p)]: p for p in weights}


class Optimizers:
    """What became of the steps of each optimizer that shares a scaler."""

    def __init__(self) -> None:
        self._steps = weakref.WeakKeyDictionary[Optimizer, tuple[Scalar, Scalar]]()

    def note(self, optimizer: Optimizer, accepted: Scalar) -> None:
        # With one optimizer the state has the count, and a tensor is spared the addition.
        applied = self._steps.get(optimizer, (0, None))[0]
        counts = isinstance(accepted, bool) or len(self._steps) != 1 or optimizer not in self._steps
        self._steps[optimizer] = applied + accepted if counts else applied, accepted

    def explain(self, status: Status) -> str:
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
