"""The settings and the state dict of `torch.amp.GradScaler`, which checkpoints hold."""

import dataclasses
from typing import Any

from halfstep.core import formats, machine, settings
from halfstep.core.rules import Backoff, Fixed, Rule
from halfstep.torch import _scaler
from halfstep.torch._scaler import Scaler

SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


def as_backoff(rule: Rule) -> Backoff:
    """The rule with the stock class's settings. Under another rule they are its defaults."""
    if isinstance(rule, Backoff):
        return rule
    if isinstance(rule, Fixed):
        return settings.admitting(Backoff(stall_after=rule.stall_after), rule.scale)
    return Backoff(**dataclasses.asdict(rule))


def state_dict(scaler: Scaler, record: formats.Stored | None = None) -> dict[str, Any]:
    """The stock class's five entries, and the rest of the state under "halfstep"."""
    ours = scaler.state_dict(record)
    backoff = as_backoff(scaler.rule)
    return {
        "scale": ours["state"]["scale"],
        **{name: getattr(backoff, name) for name in SETTINGS},
        "_growth_tracker": ours["state"]["calm"],
        "halfstep": ours,
    }


def load_state_dict(scaler: Scaler, stored: formats.Stored, keep_rule: bool) -> None:
    """Load what `state_dict` or the stock class gave, with its settings unless `keep_rule`."""
    if not stored:
        raise RuntimeError("The state dict is empty, as that of a disabled GradScaler is.")
    if "halfstep" in stored:
        rule, state = _scaler.parse(stored["halfstep"])
    else:
        rule = _with_settings(scaler.rule, {name: stored[name] for name in SETTINGS})
        state = machine.start(scaler.rule, stored["scale"])
    state = state._replace(scale=float(stored["scale"]), calm=stored["_growth_tracker"])
    scaler.replace(state, None if keep_rule else rule)


def _with_settings(rule: Rule, classic: dict[str, Any]) -> Rule:
    """The rule itself, unless the settings differ from those that it reads as."""
    backoff = as_backoff(rule)
    changed = dataclasses.replace(backoff, **classic)
    return rule if changed == backoff else changed
