"""The state of `loss_scaled`, which also carries word of whether a loss was scaled with it."""

import dataclasses
from typing import NamedTuple

import jax
import optax

from halfstep.core import alarms
from halfstep.core.state import State
from halfstep.core.status import StallMonitor


@dataclasses.dataclass(eq=False)
class Usage:
    """Lets `update` know whether `scale_loss` has seen this state, in this trace or in another.

    It rides along as the pytree's static data, and all are equal, so that it never changes a
    state's structure. JAX compares two of them when it reuses a function that it compiled for the
    other. `scale_loss` then does not run in Python, so the comparison passes the word on.
    """

    scaled: bool
    watch: StallMonitor = dataclasses.field(
        default_factory=lambda: StallMonitor(alarms.OPTAX)
    )  # For `check`.

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Usage):
            self.scaled = other.scaled = self.scaled or other.scaled
        return isinstance(other, Usage)

    def __hash__(self) -> int:
        return 0


class _Fields(NamedTuple):
    scaler: State
    inner_state: optax.OptState


class LossScaledState(_Fields):
    """State of `loss_scaled`. Read `scaler` through `halfstep.jax.status`."""

    usage: Usage | None = None  # A state that was put together by hand, or loaded, has none.

    def __getstate__(self) -> None:
        return None

    def with_usage(self, usage: Usage | None) -> "LossScaledState":
        self.usage = usage
        return self


jax.tree_util.register_pytree_with_keys(
    LossScaledState,
    lambda state: (
        zip(map(jax.tree_util.GetAttrKey, state._fields), state, strict=True),
        state.usage or Usage(scaled=True),
    ),
    lambda usage, children: LossScaledState(*children).with_usage(usage),
)
