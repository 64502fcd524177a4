"""What the step program asks of a framework.

An engine holds the model's state and changes it, so the program reads like eager code. Where a
framework compiles, the program runs once, while the step is traced.
"""

import abc
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

from halfstep.core import machine
from halfstep.core.rules import Rule
from halfstep.core.sam import SAM, Stride
from halfstep.core.state import Namespace, Observation, Scalar, State

# The program hands these back to the engine that made them, and never looks inside.
Batch: TypeAlias = Any
Gradients: TypeAlias = Any
Snapshot: TypeAlias = Any

Logs: TypeAlias = dict[str, Any]

LOSS_SCALE = "loss_scale"
SKIPPED_STEPS = "skipped_steps"
SCALER_LOGS = (LOSS_SCALE, SKIPPED_STEPS)


def scaler_logs(state: State) -> Logs:
    """What every step logs about the scaler."""
    return {LOSS_SCALE: state.scale, SKIPPED_STEPS: state.skipped}


class Pass(NamedTuple):
    """What came of differentiating the scaled loss over a batch or a micro-batch."""

    gradients: Gradients  # `None` if the user's own step has given them to the optimizer already.
    logs: Logs
    loss_finite: Scalar = True
    overflowed: Scalar = False  # In an earlier pass that these gradients depend on.

    def plus(self, other: "Pass", gradients: Gradients, logs: Logs) -> "Pass":
        """One pass for the two, with those gradients and logs. A fault in either is its fault."""
        finite = self.loss_finite & other.loss_finite
        return Pass(gradients, logs, finite, self.overflowed | other.overflowed)


class StepResult(NamedTuple):
    """What came of a step."""

    applied: Scalar  # Whether the batch reached the optimizer.
    logs: Logs


Differentiate: TypeAlias = Callable[[Batch], Pass]

Attempt: TypeAlias = Callable[[Scalar], tuple[Scalar, Logs]]
"""Takes the number of attempts so far. Returns whether to make another, and its logs."""


class Updater(abc.ABC):
    """One optimizer with its loss scale. It needs no engine, so anyone's loop can drive it."""

    xp: Namespace
    rule: Rule
    state: State

    @abc.abstractmethod
    def observe(self, result: Pass) -> Observation:
        """Measure the scaled gradients, with the same answer on every rank."""

    @abc.abstractmethod
    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        """If `accepted`, unscale the gradients and give them to the optimizer."""

    def advance(self, state: State, observation: Observation) -> State:
        """The state after the step that was observed."""
        return machine.advance(self.xp, self.rule, state, observation)

    def update(self, result: Pass) -> None:
        """Apply or skip the gradients of a pass, and move the scale."""
        observation = self.observe(result)
        state = self.state
        if result.overflowed is not False:
            norm = self.xp.where(result.overflowed, math.inf, observation.norm)
            observation = observation._replace(norm=norm)
        self.apply(result, observation, machine.accepts(state.scale, observation))
        self.state = self.advance(state, observation)

    def was_applied(self) -> Scalar:
        """Whether the latest update reached the optimizer."""
        return machine.was_applied(self.state)

    def logs(self) -> Logs:
        """What a step logs about the scaler."""
        return scaler_logs(self.state)


class Engine(abc.ABC):
    """One model with its loss."""

    xp: Namespace

    def begin_attempt(self) -> None:  # noqa: B027
        """Forget the gradients of earlier attempts and steps, where they outlive them."""

    @abc.abstractmethod
    def gradients(self, batch: Batch) -> Pass:
        """Run the model forward and backward, on the scaled loss."""

    def accumulate(self, differentiate: Differentiate, steps: int, batch: Batch) -> Pass:
        """Add up the passes over `steps` micro-batches, each weighted by its share of the batch."""
        raise NotImplementedError(f"{type(self).__name__} is given one micro-batch at a time.")

    # What a pass changes besides the gradients

    @abc.abstractmethod
    def snapshot(self) -> Snapshot:
        """The statistics, metrics and random state as they are now."""

    @abc.abstractmethod
    def restore(self, snapshot: Snapshot) -> None:
        """Put all of that back, so that the next pass repeats the last."""

    def recover(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Restore after an exception. A step that was only being traced has changed nothing."""

    @abc.abstractmethod
    def commit(self, before: Snapshot, result: Pass, applied: Scalar) -> Logs:
        """Keep the new statistics only if `applied`, and return the logs. Random state moves on."""

    # SAM

    def look_ahead(self, differentiate: Differentiate, batch: Batch) -> Pass:
        """A pass whose gradients stay apart from any that are being accumulated."""
        return differentiate(batch)

    @abc.abstractmethod
    def sam_squares(self, sam: SAM, gradients: Gradients) -> tuple[Scalar, Scalar]:
        """The two sums that `core.sam.stride` takes, over all ranks."""

    @abc.abstractmethod
    def uphill(
        self, sam: SAM, gradients: Gradients, stride: Stride, finite: Scalar
    ) -> AbstractContextManager[None]:
        """Move the weights, if `finite`, and give them back bit for bit however the block ends.

        The gradients are used up, so that their memory is free for the second pass.
        """

    # Control flow

    def loop(self, attempt: Attempt) -> Logs:
        """Make attempts until one asks for no more, and return its logs."""
        return repeat_eagerly(attempt)


def repeat_eagerly(attempt: Attempt) -> Logs:
    """`Engine.loop` as a Python loop."""
    count = 0
    while True:
        again, logs = attempt(count)
        if not again:
            return logs
        count += 1
