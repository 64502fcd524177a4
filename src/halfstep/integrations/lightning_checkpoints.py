"""Takes a module's plan through Lightning's checkpoints, and back from the processes that it forks.

A plugin is asked for neither a checkpoint of weights alone nor `load_from_checkpoint`, and its
state stays in a forked process. So these hooks are on Lightning's own code. They do nothing to a
module or a checkpoint that has no plan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from halfstep import _patching
from halfstep.diagnosis import carrying
from halfstep.diagnosis.plan import Plan
from halfstep.integrations.lightning_packages import PACKAGES, is_module, part
from halfstep.torch import _precision, _saving

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

_Method = Callable[..., Any]

_PLAN = "halfstep_plan"
_PLUGIN = "halfstep_plugin"


@functools.cache
def install() -> None:
    """Put the hooks in place, for good."""
    for package in PACKAGES:
        connector = part(package, "trainer.connectors.checkpoint_connector")._CheckpointConnector
        launcher = part(package, "strategies.launchers.multiprocessing")._MultiProcessingLauncher
        _patching.wrap_everywhere(connector, "dump_checkpoint", _dump_checkpoint)
        _patching.wrap_everywhere(connector, "restore_model", _restore_model)
        _patching.wrap_everywhere(part(package, "core.saving"), "_load_state", _load_state)
        _patching.wrap_everywhere(launcher, "_collect_rank_zero_results", _quietly)
        _patching.wrap_everywhere(launcher, "get_extra_results", _send_results)
        _patching.wrap_everywhere(launcher, "update_main_process_results", _receive)


def _quietly(method: _Method, *args: object, **kwargs: object) -> Any:
    """For a method whose `state_dict` goes with the plan."""
    with _saving.already_told():
        return method(*args, **kwargs)


def _dump_checkpoint(
    dump: _Method, connector: _CheckpointConnector, *args: object, **kwargs: object
) -> dict[str, Any]:
    module = connector.trainer.lightning_module
    plan = _precision.current_plan(module)
    if not plan.layers:
        return dump(connector, *args, **kwargs)
    carrying.tell_of_saving(
        type(module).__name__,
        "This checkpoint holds the plan beside them, and loads repaired in a program that has run "
        "`import halfstep.lightning`.",
    )
    return _quietly(dump, connector, *args, **kwargs) | {_PLAN: plan.to_dict()}


def _restore_model(restore: _Method, connector: _CheckpointConnector) -> None:
    restore(connector)
    _repair_from(connector._loaded_checkpoint, connector.trainer.lightning_module)


def _load_state(
    load: _Method, cls: type, checkpoint: dict[str, Any], /, *args: object, **kwargs: object
) -> object:
    loaded = load(cls, checkpoint, *args, **kwargs)
    if is_module(loaded):
        _repair_from(checkpoint, loaded)
    return loaded


def _repair_from(checkpoint: Mapping[str, Any], module: LightningModule) -> None:
    stored = checkpoint.get(_PLAN) or _in_state_of_plugin(checkpoint)
    if stored is not None:
        _precision.apply_where_it_fits(module, Plan.from_dict(stored))


def _in_state_of_plugin(checkpoint: Mapping[str, Any]) -> object:
    """An earlier release kept the plan only there, under the name of the plugin's class."""
    for entry in checkpoint.values():
        for key in ("halfstep", "healing", "plan"):
            entry = entry.get(key) if isinstance(entry, dict) else None
        if entry is not None:
            return entry
    return None


def _send_results(collect: _Method, launcher: object, trainer: Trainer) -> dict[str, Any]:
    results = collect(launcher, trainer)
    plan = _precision.current_plan(trainer.lightning_module)
    if plan.layers:
        results[_PLAN] = plan.to_dict()
    if hasattr(trainer.precision_plugin, "_halfstep_resume"):
        results[_PLUGIN] = trainer.precision_plugin.state_dict()
    return results


def _receive(update: _Method, launcher: object, trainer: Any, extra: dict[str, Any]) -> None:
    update(launcher, trainer, extra)
    if _PLAN in extra:
        _precision.apply_where_it_fits(trainer.lightning_module, Plan.from_dict(extra[_PLAN]))
    if _PLUGIN in extra:
        trainer.precision_plugin._halfstep_resume(extra[_PLUGIN], trainer.lightning_module)
