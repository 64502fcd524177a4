"""As a repaired PyTorch model is saved, stores its plan and tells what it takes to load it.

Every library that saves weights asks for a `state_dict`, and none that loads them knows of a plan.
Pickles of repaired modules name the two functions here that stand in for methods.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from halfstep import _patching
from halfstep.diagnosis import carrying
from halfstep.diagnosis.placing import ROOT
from halfstep.integrations import peft
from halfstep.torch import _layers, _plans, _repair

_is_told = contextvars.ContextVar("is_told", default=False)


def watch(model: nn.Module) -> None:
    """Watch the model, and each part that holds a repair and might be saved on its own."""
    for path, module in _layers.modules(model).items():
        is_whole_or_block = path == ROOT or not _layers.is_leaf(module)
        if is_whole_or_block and _repair.holds_a_repair(module):
            vars(module).setdefault("state_dict", functools.partial(_state_dict, module))
            _watch_save_pretrained(module)


def _watch_save_pretrained(module: nn.Module) -> None:
    if hasattr(type(module), "save_pretrained") and "save_pretrained" not in vars(module):
        _patching.wrap_method(module, "save_pretrained", _save_pretrained)


def _watch_new_peft_model(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT is wrapping a model, which may be repaired, or loading adapters that have a plan."""
    if child is None or not peft.wraps_in_its_model(parent, name):
        return
    if _plans.hand_to_base(child) or _repair.holds_a_repair(child):
        _watch_save_pretrained(parent)


nn.modules.module.register_module_module_registration_hook(_watch_new_peft_model)


def _save_pretrained(method: Any, /, *args: object, **kwargs: object) -> object:
    """Another model or a part of this one may have written to its config since the repair."""
    module = method.__self__
    _plans.record(module)
    with _plans.saved_with_adapters(module):
        return method(*args, **kwargs)


@contextlib.contextmanager
def already_told() -> Iterator[None]:
    """A block in which a `state_dict` gives no warning."""
    token = _is_told.set(True)
    try:
        yield
    finally:
        _is_told.reset(token)


def _state_dict(module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
    if not _is_told.get():
        _tell(module, kwargs.get("prefix", ""))
    with already_told():
        return type(module).state_dict(module, *args, **kwargs)


def _tell(module: nn.Module, prefix: str) -> None:
    """`prefix` is the module's place in a larger one that is being saved, and is not watched."""
    plan = _plans.current(module)
    if not plan.layers:
        return
    place = _layers.path_of(prefix.removesuffix("."))
    paths = tuple(_layers.joined(place, path) for path in plan.layers)
    by_hand = carrying.how_to_apply_again(plan.renamed(paths, structure=()))
    if _plans.is_all_in_configs(module):
        advice = (
            "`save_pretrained` keeps the plan in the config, but `from_pretrained` does not apply "
            "it, so call `model = halfstep.repair(model)` after loading, and before you merge any "
            f"adapter. If you save the weights in any other way, {by_hand}."
        )
    else:
        advice = f"If you save them, {by_hand}."
    kind = type(module).__name__
    if not prefix:
        advice += f" The model in that line is the {kind} itself."
    carrying.tell_of_saving(kind, advice)
