"""From the arguments that front ends take to a rule, and from a rule to plain data and back."""

import dataclasses
from typing import Any, TypeVar

from halfstep.core import checks
from halfstep.core.formats import Stored
from halfstep.core.rules import Adaptive, Backoff, Fixed, Rule
from halfstep.core.sam import SAM

Bounded = TypeVar("Bounded", bound=Adaptive | Backoff)

# Under `heal`, these many retries span what a scale is likely to be off by.
_ADAPTIVE_HEALING_RETRIES = 4
_CLASSIC_HEALING_RETRIES = 16

_RULES: dict[str, type[Rule]] = {rule.__name__: rule for rule in (Adaptive, Backoff, Fixed)}


def choose_rule(rule: Rule | None, initial_scale: float | None = None, **classic: Any) -> Rule:
    """Combine `rule=` with a stock scaler's arguments, where `None` means not given."""
    classic = {name: value for name, value in classic.items() if value is not None}
    if rule is None:
        rule = Backoff(**classic) if classic else Adaptive()
        return rule if initial_scale is None else admitting(rule, initial_scale)
    if not isinstance(rule, Rule):
        raise TypeError(
            "`rule` must be an instance of halfstep.Adaptive, Backoff or Fixed, such as "
            f"halfstep.Backoff(). Received: rule={rule!r}"
        )
    if classic:
        raise ValueError(
            f"Received both rule={rule!r} and the classic settings {classic}. Pass one or the "
            "other, or move the settings into halfstep.Backoff(...)."
        )
    if initial_scale is None or initial_scale == rule.initial_scale:
        return rule
    if isinstance(rule, Fixed):
        raise ValueError(
            f"Received both rule={rule!r} and an initial scale of {initial_scale!r}. Pass only "
            "the rule."
        )
    return dataclasses.replace(rule, initial_scale=initial_scale)


def admitting(rule: Bounded, initial_scale: float) -> Bounded:
    """Start `rule` at `initial_scale`, widening its bounds if need be: stock scalers have none."""
    scale = checks.number("initial_scale", initial_scale, 0, float("inf"))
    low = min(rule.min_scale, scale)
    high = max(rule.max_scale, scale)
    return dataclasses.replace(rule, initial_scale=scale, min_scale=low, max_scale=high)


def rule_to_dict(rule: Rule) -> dict[str, Any]:
    """The rule as plain data."""
    return {"name": type(rule).__name__, **dataclasses.asdict(rule)}


def rule_from_dict(config: Stored) -> Rule:
    """The rule that `rule_to_dict` gave that for."""
    fields = dict(config)
    cls = _RULES[fields.pop("name")]
    return cls(**fields)


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """What `prepare` and the trainers do in one step, beyond scaling."""

    sam: SAM | None = None
    retries: int = 0
    accumulation_steps: int = 1
    heal: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.sam, SAM | None):
            raise TypeError(f"`sam` must be halfstep.SAM(...) or None. Received: sam={self.sam!r}")
        if not isinstance(self.heal, bool):
            raise TypeError(f"`heal` must be True or False. Received: heal={self.heal!r}")
        for name, least in (("retries", 0), ("accumulation_steps", 1)):
            object.__setattr__(self, name, checks.count(name, getattr(self, name), least))

    @property
    def repeats_passes(self) -> bool:
        """Whether a step may run the model on the same batch more than once."""
        return self.retries > 0 or self.heal or self.sam is not None

    def most_retries(self, rule: Rule) -> int:
        """How often a step may run its batch again at a lower scale."""
        if not self.heal:
            return self.retries
        if isinstance(rule, Adaptive):
            return max(self.retries, _ADAPTIVE_HEALING_RETRIES)
        return max(self.retries, _CLASSIC_HEALING_RETRIES)

    @classmethod
    def from_dict(cls, config: Stored) -> "StepOptions":
        """The options that `dataclasses.asdict` gave that for."""
        fields = dict(config)
        if fields["sam"]:
            fields["sam"] = SAM(**fields["sam"])
        return cls(**fields)
