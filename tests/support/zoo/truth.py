"""What an entry of the zoo is, and how it is judged. The judging does not use halfstep."""

import abc
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import halfstep

SEEN, UNSEEN = (0, 1), (100, 101)  # Seeds of batches.
BROKEN, REPAIRED = 0.1, 0.02
_SCALES = [2.0**bits for bits in (10, 2, 18, -6, 26, -14)]


class Entry(abc.ABC):
    """A model with its data. Each `build` gives the same weights."""

    def __init__(self, name: str, build: Callable[[], Any], batch: Callable[[int], Any]) -> None:
        self.name, self.build, self.batch = name, build, batch

    loss_fn: Callable[..., Any] | None = None

    @abc.abstractmethod
    def reference(self) -> Any:
        """The model, with nothing in half precision."""

    @abc.abstractmethod
    def gradient(self, model: Any, batch: Any, scale: float | None) -> np.ndarray:
        """The whole true gradient: in float16 at that loss scale, or in float32 for `None`."""

    def diagnose(self, model: Any, batches: Any) -> halfstep.Report:
        return halfstep.diagnose(model, batches, self.loss_fn)

    def repair(self, model: Any, report: halfstep.Report) -> Any:
        return halfstep.repair(model, report)

    def full_range(self, model: Any) -> Any:
        return halfstep.full_range(model)

    def float16_share(self, model: Any) -> float | None:
        """Of the multiply-adds in both passes, if the entry can count them without halfstep."""
        return None

    def unscaled_error(self, model: Any, wanted: list[np.ndarray]) -> float:
        """Its largest distance from float32 on the unseen batches, with no loss scale."""
        pairs = zip(map(self.batch, UNSEEN), wanted, strict=True)
        return max(self._error(model, batch, expected, [1.0]) for batch, expected in pairs)

    def outputs_are_finite(self, model: Any, batch: Any) -> bool:
        """In float16, in evaluation mode."""
        return True

    def error(self, model: Any, wanted: list[np.ndarray]) -> float:
        """Its largest distance from float32 on the unseen batches, each at the best scale."""
        pairs = zip(map(self.batch, UNSEEN), wanted, strict=True)
        return max(self._error(model, batch, expected, _SCALES) for batch, expected in pairs)

    def _error(self, model: Any, batch: Any, expected: np.ndarray, scales: list[float]) -> float:
        best = math.inf
        try:
            for scale in scales if self.outputs_are_finite(model, batch) else ():
                difference = self.gradient(model, batch, scale).astype(np.float64) - expected
                best = np.fmin(best, np.linalg.norm(difference) / np.linalg.norm(expected))
                if best < REPAIRED:
                    break
        except (RuntimeError, TypeError, ValueError):  # One of the ways in which float16 fails.
            return math.inf
        return float(best)

    def wanted(self) -> list[np.ndarray]:
        model = self.reference()
        return [self.gradient(model, self.batch(s), None).astype(np.float64) for s in UNSEEN]
