"""What a Transformers trainer logs: true losses, and each pass's own entries only once."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch

from halfstep._arrays import torch as arrays

HeldCalls: TypeAlias = list[Callable[[], object]]


class _MeanLoss:
    """Of the steps' finite losses, over all ranks. With none it is NaN, and not a perfect 0."""

    def __init__(self) -> None:
        self._total = 0.0
        self._count = 0

    def add(self, loss: float) -> None:
        if math.isfinite(loss):
            self._total += loss
            self._count += 1

    def result(self, device: torch.device) -> float:
        own = torch.tensor([self._total, self._count], device=device)
        total, count = arrays.sum_over_ranks(own)
        return (total / count).item()


class TrainerLogs:
    """The logs of one run."""

    def __init__(self) -> None:
        self._since_log = _MeanLoss()
        self._overall = _MeanLoss()
        self._holding: HeldCalls | None = None
        self._has_told_of_evaluation = False

    # The trainer's own entries

    def add_loss(self, loss: float) -> None:
        """Count an update's loss."""
        self._since_log.add(loss)
        self._overall.add(loss)

    def complete(self, logs: dict[str, float], own: dict[str, float], device: torch.device) -> None:
        """Put the true mean loss and halfstep's `own` numbers in an entry that has a loss."""
        if "loss" in logs:
            logs.update(own, loss=self._since_log.result(device))
            self._since_log = _MeanLoss()
        if "train_loss" in logs:
            logs.update(own, train_loss=self._overall.result(device))
        for name, value in logs.items():
            if name.startswith("eval_") and name.endswith("loss") and not math.isfinite(value):
                self._tell_of_evaluation(name, value)

    def _tell_of_evaluation(self, name: str, value: float) -> None:
        if not self._has_told_of_evaluation:
            self._has_told_of_evaluation = True
            warnings.warn(
                f"{name!r} is {value}. Evaluation runs in float16. `heal=True` heals the model's "
                "calls in it, but not arithmetic outside them. To see if float16 is the cause, run "
                "halfstep.diagnose(trainer, batch) on a batch of that data. This is said once.",
                RuntimeWarning,
                stacklevel=4,
            )

    # What `compute_loss` logs

    @contextlib.contextmanager
    def held(self, calls: HeldCalls | None) -> Iterator[None]:
        """A block whose calls replace those in the list. With `None`, they are made at once."""
        outer = self._holding
        if calls is not None:
            calls.clear()
        self._holding = calls
        try:
            yield
        finally:
            self._holding = outer

    def hold(self, call: Callable[[], object]) -> bool:
        """Keep the call for later, if this is inside such a block."""
        if self._holding is not None:
            self._holding.append(call)
        return self._holding is not None
