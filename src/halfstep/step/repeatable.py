"""What healing asks of a front end: a model that can be run on its batch again."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

from halfstep._errors import IndivisibleBatchError, is_out_of_memory
from halfstep.core.rules import Adaptive, Rule
from halfstep.core.settings import StepOptions
from halfstep.core.state import State
from halfstep.core.status import StallMonitor, explain_with_weights
from halfstep.diagnosis.plan import ALL_RESCALED, Plan
from halfstep.diagnosis.trace import Batch, Probe
from halfstep.step.engine import StepResult

T = TypeVar("T")

Undo: TypeAlias = Callable[[], None]

MOST_PIECES = 256
"""Into how many pieces a micro-batch is split at most, to make it fit in memory."""

# So many retries lower the scale by about ten bits.
_DEEP_ADAPTIVE_RETRIES = 2
_DEEP_CLASSIC_RETRIES = 10


class RepeatableCall(abc.ABC):
    """A model with one batch, on which it can be examined and repaired. It needs no optimizer."""

    batch: Batch

    doubt_of_inputs = ""
    """Why NaN in the micro-batches may be float16's doing, and not the data's."""

    @abc.abstractmethod
    def micro_batches(self, pieces: int) -> list[Batch]:
        """The batch as the model sees it, with each micro-batch in so many pieces."""

    @abc.abstractmethod
    def probe(self) -> Probe:
        """A probe of the model.

        Raises:
            NotFloat16Error: If the model does not compute in float16.
        """

    @abc.abstractmethod
    def plan(self) -> Plan:
        """The one that the model has now."""

    @abc.abstractmethod
    def repair(self, plan: Plan) -> Undo:
        """Apply the plan, and return a function that takes that back.

        The plan holds the layers of all earlier repairs too.
        """

    def plan_with_full_range(self) -> Plan:
        """The one that the model would have after `full_range`."""
        return self.plan() | ALL_RESCALED

    def why_unrepeatable(self) -> str | None:
        """A sentence, if a pass is known to use up something that cannot be put back."""
        return None

    def advice_on_repair(self) -> str:
        """What the user has to do for the present plan to reach evaluation, if anything."""
        return ""

    def restore_batch(self) -> None:  # noqa: B027
        """Give the batch back any keys that a pass has popped or assigned."""

    @property
    def is_alone(self) -> bool:
        """Whether there are no other ranks, whose passes would have to pair up with this one's."""
        return True

    def gather(self, value: T) -> list[T]:
        """Every rank's value. The calls on all ranks pair up."""
        return [value]

    def together(self, run: Callable[[], T]) -> T:
        """Run passes that may hold collectives. If one rank runs out of memory, all raise."""
        return run()

    def each_to_diagnose(self) -> Iterator["RepeatableCall"]:
        """Itself, unless ranks can run the model only together, and so must share their batches."""
        yield self


class RepeatableStep(RepeatableCall):
    """One training step, which gives the same update however often it is attempted."""

    rule: Rule
    options: StepOptions

    can_split = False
    """Whether `attempt` can run in more pieces than its usual micro-batches."""

    count = 1
    """How many updates one attempt makes. Keras can compile several into one call."""

    was_retried_deeply = False
    """Whether the last attempt went far below its scale."""

    def note_retries(self, count: int) -> None:
        """Give those of an attempt, if the step can be examined after it has been applied."""
        deep = _DEEP_ADAPTIVE_RETRIES if isinstance(self.rule, Adaptive) else _DEEP_CLASSIC_RETRIES
        self.was_retried_deeply = count >= deep

    @abc.abstractmethod
    def attempt(self, float32: bool = False, pieces: int = 1) -> StepResult:
        """Run the step program on the batch, with each micro-batch in so many pieces."""

    def at_start(self) -> contextlib.AbstractContextManager[None]:
        """A block in which to examine the step before `attempt`, if a loop has begun it."""
        return contextlib.nullcontext()

    def share_repairs(self) -> bool:
        """Give all ranks what any has repaired on its own. All return whether there was any."""
        return False

    def start_over(self) -> None:
        """Before `attempt`, drop whatever such a loop has done, as the model is to be repaired."""

    def can_go_on_after(self, error: Exception) -> bool:
        """Whether an attempt that raised this has left the weights and the optimizer whole."""
        return True

    @abc.abstractmethod
    def rewind(self) -> None:
        """After an attempt that was skipped or has raised, go back to the start of the step.

        It is called only if `options.heal` is set, and again after each examination.
        """

    @abc.abstractmethod
    def bookmark(self) -> Undo:
        """Return a function that undoes `rewind`, by coming back to the present."""

    @abc.abstractmethod
    def read_state(self) -> State:
        """The scaler's state, as Python numbers. Waits on the device."""

    @abc.abstractmethod
    def write_state(self, state: State) -> None:
        """Replace the scaler's state."""

    @abc.abstractmethod
    def weights_are_finite(self) -> bool:
        """Whether no weight holds NaN or inf. All ranks call it on the same step."""

    def look_for_trouble(self, monitor: StallMonitor) -> None:
        """Let the monitor count the step, and warn or raise if it is time to."""
        explain = explain_with_weights(self.weights_are_finite)
        monitor.after(self.count, self.rule, self.read_state, explain)


def in_pieces(run: Callable[[int], T], pieces: int = 1, most: int = MOST_PIECES) -> tuple[T, int]:
    """Halve the pieces until they fit in memory. Return the result, and how many it took."""
    fewest = pieces
    while True:
        try:
            return run(pieces), pieces
        except IndivisibleBatchError:
            if pieces == fewest:
                raise
            raise MemoryError("The batch does not fit in memory, and cannot be split.") from None
        except Exception as error:  # Frameworks share no class for running out of memory.
            if pieces >= most or not is_out_of_memory(error):
                raise
        pieces *= 2
