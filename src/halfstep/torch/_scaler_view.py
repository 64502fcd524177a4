"""What a loop's own code and its user's find where they look for a `torch.amp.GradScaler`."""

import abc
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep.core.formats import Stored
from halfstep.core.status import Status
from halfstep.torch import _stock
from halfstep.torch._guard import Guard


class ScalerView(abc.ABC):
    """The stock scaler's methods, answered by a guard."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    @abc.abstractmethod
    def load_state_dict(self, state_dict: Stored) -> None:
        """Load what `state_dict` or the stock scaler gave."""

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply a loss by the scale."""
        return self.guard.scale(loss)

    def unscale_(self, optimizer: Optimizer) -> None:  # noqa: B027
        """Do nothing: by the time that a loop clips or steps, its gradients are the true ones."""

    def is_enabled(self) -> bool:
        """It always is."""
        return True

    def get_scale(self) -> float:
        """The present scale."""
        return self.guard.scaler.store.read().scale

    def get_growth_factor(self) -> float:
        """As in `halfstep.torch.GradScaler`."""
        return _stock.as_backoff(self.guard.scaler.rule).growth_factor

    def get_backoff_factor(self) -> float:
        """As in `halfstep.torch.GradScaler`."""
        return _stock.as_backoff(self.guard.scaler.rule).backoff_factor

    def get_growth_interval(self) -> int:
        """As in `halfstep.torch.GradScaler`."""
        return _stock.as_backoff(self.guard.scaler.rule).growth_interval

    def status(self) -> Status:
        """The scaler's state."""
        return self.guard.status()

    def state_dict(self) -> dict[str, Any]:
        """The state and the repairs, in a form that the stock scaler loads too."""
        return self.guard.state_dict()
