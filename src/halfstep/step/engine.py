"""What the step program asks of a framework.

An engine holds the model's state and changes it, so the program reads like eager code. Where a
framework compiles, the program runs once, while the step is traced.
"""

import abc
import itertools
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
        return machine.advance(self.xp, self.rule, state, observation)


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

    @abc.abstractmethod
    def revoke_unless(self, applied: Scalar, before: Snapshot) -> None:
        """After `commit`: put back the random state and metrics too, for the batch to run again."""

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
    return next(logs for again, logs in map(attempt, itertools.count()) if not again)
