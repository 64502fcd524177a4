"""Tells the user, as a repaired PyTorch model is saved, what it takes to load it repaired.

Every library that saves weights asks for a `state_dict`, and none that loads them knows of a plan.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

from torch import nn

from halfstep.diagnosis import carrying
from halfstep.diagnosis.placing import ROOT
from halfstep.integrations import peft
from halfstep.torch import _layers, _plans, _repair

_is_told = contextvars.ContextVar("is_told", default=False)


def watch(model: nn.Module) -> None:
    """Watch the model, and each part that holds a repair and might be saved on its own."""
    for path, module in _layers.modules(model).items():
        is_whole_or_block = path == ROOT or not _layers.is_leaf(module)
        if is_whole_or_block and any(map(_repair.is_treated, module.modules())):
            vars(module).setdefault("state_dict", functools.partial(_state_dict, module))


@contextlib.contextmanager
def already_told() -> Iterator[None]:
    """A block in which a `state_dict` gives no warning."""
    token = _is_told.set(True)
    try:
        yield
    finally:
        _is_told.reset(token)


def _state_dict(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Stands in for the method. Pickles of repaired modules name it."""
    if not _is_told.get():
        _plans.record(module)  # Adapters may have been added since the repair.
        _tell(module)
    with already_told():
        return type(module).state_dict(module, *args, **kwargs)  # type: ignore[call-overload]


def _tell(module: nn.Module) -> None:
    plan = _plans.current(module)
    if not plan.layers:
        return
    by_hand = carrying.how_to_apply_again(plan)
    if _plans.is_all_in_configs(module):
        when = "after loading, and before any merging" if peft.has_adapters(module) else "after it"
        advice = (
            "`save_pretrained` keeps the plan in the config, but `from_pretrained` does not apply "
            f"it, so call `model = halfstep.repair(model)` {when}. If you save the weights in any "
            f"other way, {by_hand}."
        )
    else:
        advice = f"If you save them, {by_hand}."
    carrying.tell_of_saving(type(module).__name__, advice)
