"""The state of `loss_scaled`, which also records whether a loss was scaled with it."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import optax

from halfstep._arrays.jax import PyTree
from halfstep.core import alarms
from halfstep.core.state import State
from halfstep.core.status import StallMonitor


def _new_monitor() -> StallMonitor:
    return StallMonitor(alarms.OPTAX)


@dataclasses.dataclass(eq=False)
class Usage:
    """What the host knows of one `loss_scaled` run. It travels as the pytree's static data.

    All instances are equal, so that two states always have the same structure, as `scan`,
    `jax.tree.map` and checkpoints require.

    Attributes:
        scaled: Whether `scale_loss` has seen this state. It decides only whether `update` warns.
        watch: Remembers what `status(...).check()` has already reported.
    """

    scaled: bool
    watch: StallMonitor = dataclasses.field(default_factory=_new_monitor)

    def __eq__(self, other: object) -> bool:
        """True for any `Usage`. As a side effect, if either counts as scaled, both then do.

        When `jit` reuses a function that it compiled for another state, `scale_loss` does not run
        in Python. Comparing the two cache keys is all that does, so only here can the new state
        learn that the function scales its loss. Otherwise each later run of a sweep would be told,
        wrongly, that its loss was never scaled.
        """
        if not isinstance(other, Usage):
            return False
        if self.scaled or other.scaled:
            self.scaled = True
            other.scaled = True
        return True

    def __hash__(self) -> int:
        return 0


class _Fields(NamedTuple):
    scaler: State
    inner_state: optax.OptState


class LossScaledState(_Fields):
    """State of `loss_scaled`. Read `scaler` through `halfstep.jax.status`."""

    usage: Usage | None = None  # A state that was put together by hand, or loaded, has none.

    def __getstate__(self) -> None:
        """A pickle holds the two fields, and not `usage`."""
        return None

    def with_usage(self, usage: Usage | None) -> "LossScaledState":
        """Attach `usage` to this very state, and return it."""
        self.usage = usage
        return self


def _flatten(state: LossScaledState) -> tuple[list[tuple[object, PyTree]], Usage]:
    children: list[tuple[object, PyTree]] = [
        (jax.tree_util.GetAttrKey("scaler"), state.scaler),
        (jax.tree_util.GetAttrKey("inner_state"), state.inner_state),
    ]
    # Nothing is known of a state with no usage, so it gets no warning.
    return children, state.usage or Usage(scaled=True)


def _unflatten(usage: Usage, children: Iterable[PyTree]) -> LossScaledState:
    return LossScaledState(*children).with_usage(usage)


jax.tree_util.register_pytree_with_keys(LossScaledState, _flatten, _unflatten)
