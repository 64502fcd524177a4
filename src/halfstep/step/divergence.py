"""Tells a run that is blowing up from a model that has outgrown float16."""

import math

from halfstep.step.repeatable import RepeatableCall

# Large data makes only the loss grow, and a long run only the weights. A diverging run does both.
_LOSS_GROWTH = 100.0
_WEIGHT_GROWTH = 8.0


class Divergence:
    """Remembers how a run began."""

    def __init__(self) -> None:
        self._first_loss: float | None = None
        self._first_weight = 0.0
        self.is_suspected = False

    def note_start(self, call: RepeatableCall, loss: float | None) -> None:
        """Give the size of float32's loss at a check. Only the first counts."""
        if self._first_loss is None and loss is not None:
            self._first_loss = loss
            self._first_weight = _largest_weight(call)

    def note_loss(self, call: RepeatableCall, loss: float) -> None:
        """Give the size of a step's loss. That of a bad batch says nothing."""
        if math.isfinite(loss):
            self.is_suspected = self.evidence(call, loss) is not None

    def evidence(self, call: RepeatableCall, loss: float | None) -> str | None:
        """What shows that the run is diverging, if it is. All ranks give the same `loss`."""
        if self._first_loss is None or loss is None:
            return None
        if loss < _LOSS_GROWTH * max(self._first_loss, 1.0):
            return None
        weight = _largest_weight(call)
        if not self._first_weight or weight < _WEIGHT_GROWTH * self._first_weight:
            return None
        return (
            f"In float32 too, the loss has grown from {self._first_loss:.3g} to {loss:.3g}, and "
            f"the largest weight from {self._first_weight:.3g} to {weight:.3g}."
        )


def _largest_weight(call: RepeatableCall) -> float:
    """Of those that are trained."""
    probe = call.probe()
    probe.build(call.micro_batches(1)[0])
    peaks = [abs(weight.values).max(initial=0) for weight in probe.weights() if weight.trainable]
    return max(call.gather(float(max(peaks, default=0.0))))
