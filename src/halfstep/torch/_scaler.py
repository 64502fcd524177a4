"""The loss scale of every PyTorch front end: it scales losses, measures gradients, and moves."""

import math
from typing import Any

from torch import Tensor

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import Group
from halfstep.core import alarms, formats, machine, settings
from halfstep.core.rules import Backoff, Rule
from halfstep.core.state import Namespace, Observation, Scalar, State
from halfstep.core.status import Explain, StallMonitor
from halfstep.step.healing import Healer
from halfstep.torch._ranks import Joins
from halfstep.torch._state_store import Mode, StateStore


class Scaler:
    """One rule with its state, and the ranks that share it.

    Attributes:
        loss_check: Zero, or NaN if a loss that `scale_and_check` saw was not finite. `None` if it
            has seen none since its caller last cleared this.
        released_healer: The healer in a pickle of the second release, for the trainer to take.
    """

    released_healer: Healer | None = None

    def __init__(
        self, rule: Rule, group: Group = None, monitor: StallMonitor | None = None
    ) -> None:
        self.rule = rule
        self.group = group
        self.store = StateStore(machine.start(rule))
        self.monitor = monitor or StallMonitor()
        self.joins = Joins(self.store.read, self.replace)
        self.loss_check: Tensor | None = None
        self._had_gradients = False

    def __getstate__(self) -> dict[str, Any]:
        return {
            "rule": self.rule,
            "group": self.group,
            "state": self.store.read(),
            "_watch": self.monitor,
            "_had_gradients": self._had_gradients,
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        Scaler.__init__(self, stored["rule"], stored["group"], stored["_watch"])
        self.store.write(stored["state"])
        self._had_gradients = stored.get("_had_gradients", False)
        self.released_healer = stored.get("healer")

    @property
    def ranks(self) -> Group:
        """Those that decide on this step together."""
        return arrays.ALONE if self.joins.in_use() else self.group

    @property
    def scale(self) -> Tensor:
        """The scale that the latest loss met, on its device."""
        assert self.store.scale is not None
        return self.store.scale

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Multiply by the scale, in float32."""
        return arrays.widen(loss) * self.store.scale_on(loss.device)

    def scale_and_check(self, loss: Tensor) -> Tensor:
        """`scale_loss`, for a loop that hands its losses to nothing else of halfstep's."""
        scaled = self.scale_loss(loss)
        if loss.numel() == 1:
            check = arrays.local(loss.detach()).reshape(()).to(self.scale.device) * 0
            self.loss_check = check if self.loss_check is None else self.loss_check + check
        return scaled

    def measure(
        self, gradients: list[Tensor], loss_check: Tensor | None, only_if_overflowed: bool = False
    ) -> Tensor:
        """The sum of all ranks' `machine.summand`, in few kernels, one collective, and no wait.

        Args:
            gradients: This rank's scaled gradients.
            loss_check: Zero, or NaN if the loss was not finite.
            only_if_overflowed: Count a bad loss only on top of bad gradients.
        """
        self._had_gradients |= bool(gradients)
        group = self.ranks
        share = arrays.squares(gradients, self.scale.device, arrays.world_size(group))
        share = share.nan_to_num(nan=math.inf, posinf=math.inf)
        # Under `join` the ranks' gradients are the same, but their losses are not.
        if loss_check is not None and group is not arrays.ALONE:
            blamed = share + loss_check
            share = share.where(share < math.inf, blamed) if only_if_overflowed else blamed
        return arrays.sum_over_ranks(share, group)

    def advance(self, total: Scalar, like_stock: bool = False) -> None:
        """Move the state on by a step that `measure` gave `total` for.

        With `like_stock`, the classic rule lowers the scale for a bad loss too.
        """
        rule = self.rule
        as_stock = like_stock and isinstance(rule, Backoff)
        advance = machine.advance_as_stock if as_stock else machine.advance

        def by_the_rule(xp: Namespace, state: State, observation: Observation) -> State:
            return advance(xp, rule, state, observation)

        self.store.advance(total, by_the_rule)

    def replace(self, state: State, rule: Rule | None = None) -> None:
        """Go on from another state, and perhaps under another rule."""
        self.rule = rule or self.rule
        self.store.write(machine.adopt(self.rule, state))
        self.monitor.reset()

    def poll(self, explain: Explain) -> None:
        """Count a step, and if it is time to look, warn of trouble or raise `StallError`."""
        store = self.store
        if not self._had_gradients and arrays.world_size(self.group) == 1:
            self._had_gradients = True
            alarms.warn_of_no_gradients(self.monitor.advice)
        if store.mode is Mode.PINNED and arrays.is_capturing():
            return
        if store.mode is Mode.PENDING:
            # That step is waited for only if it could be the one that stalls the run.
            if store.latest.hopeless + 1 < (self.rule.stall_after or math.inf):
                self.monitor.after(1, self.rule, lambda: store.latest, explain)
                return
            self.monitor.reset()
        self.monitor.after(1, self.rule, store.read, explain)

    def state_dict(self, record: formats.Stored | None = None) -> dict[str, Any]:
        """The rule and the state, with the record of repairs if there is one."""
        content = {"rule": settings.rule_to_dict(self.rule), "state": self.store.read()._asdict()}
        if record is not None:
            content["healing"] = dict(record)
        return formats.TORCH_SCALER.write(content)


def parse(stored: formats.Stored) -> tuple[Rule, State]:
    """The rule and the state in what `Scaler.state_dict` gave."""
    content = formats.TORCH_SCALER.read(stored)
    return settings.rule_from_dict(content["rule"]), State(**content["state"])
