"""Notices how a training loop uses an optimizer, so that wrong use gets a message."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

from keras import Variable

from halfstep.core.state import Tensor
from halfstep.keras._backends.base import Pairs

UNSCALED = "applies gradients without calling `self.optimizer.scale_loss(loss)`"


@dataclasses.dataclass(eq=False)
class StepCall:
    """One call of a guarded `train_step`."""

    defers_update: bool  # If so, `apply` only leaves its arguments in `gradients`.
    gradients: Pairs | None = None
    scaled: bool = False
    applied: bool = False
    name: str | None = None  # Of an optimizer other than the compiled one. It may step freely.
    loss_finite: Tensor = None  # As `scale_loss` saw it.
    variables: list[Variable] = dataclasses.field(default_factory=list)  # Those that it trained.
    values: list[Tensor] | None = None  # Its scaler's state, which a JAX step does not thread.

    def before_apply(self) -> None:
        """Note that gradients have arrived. Raise if the compiled optimizer may not take them."""
        if self.name:
            self.applied = True
            return
        if not self.scaled:
            raise refusal(UNSCALED)
        if self.applied:
            raise refusal("applies gradients more than once")
        self.applied = True


class UsageTracker:
    """What one optimizer has seen of the loop that uses it."""

    def __init__(self) -> None:
        self.ever_scaled = False
        self.stale_scale: Tensor = None  # What JAX scaled a loss by, if not by a threaded state.
        self._thread = threading.local()  # Each replica of a tf.distribute strategy has its own.

    @property
    def call(self) -> StepCall | None:
        """The guarded `train_step` that is running, if any."""
        return getattr(self._thread, "call", None)

    @contextlib.contextmanager
    def during(self, call: StepCall) -> Iterator[StepCall]:
        """A block in which the optimizer reports to `call`."""
        self._thread.call = call
        try:
            yield call
        finally:
            self._thread.call = None


def check_finished_step(logs: object, applied: bool) -> None:
    """Refuse a `train_step` that gave no optimizer its gradients, or that returned no logs."""
    if not applied:
        raise refusal("never applies gradients")
    if not isinstance(logs, dict):
        raise refusal("returns no dict")


def refusal(fault: str) -> ValueError:
    """The error for a `train_step` that cannot be guarded."""
    return ValueError(
        f"This model's train_step {fault}. After halfstep.keras.prepare, a train_step must take "
        "the gradients of `optimizer.scale_loss(loss)`, apply them with the same optimizer (once, "
        "if it is `self.optimizer`), and return a dict of logs. To change only the loss, override "
        "`compute_loss` instead."
    )
