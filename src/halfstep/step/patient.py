"""What healing asks of a front end, and the passes that it makes outside the training step."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from halfstep._errors import is_out_of_memory
from halfstep._text import printable
from halfstep.core.state import State
from halfstep.core.status import StallError
from halfstep.diagnosis import screening
from halfstep.diagnosis.analysis import Analysis
from halfstep.diagnosis.batches import Batches
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.runs import Runs
from halfstep.diagnosis.trace import Batch, Probe
from halfstep.step.engine import Logs

T = TypeVar("T")

MOST_PIECES = 256


class Patient(abc.ABC):
    """A model in training, with the batch of the present step."""

    batch: Batch
    state: State
    """The scaler's, as Python numbers. Reading it waits on the device."""

    can_split = False
    """Whether `attempt` can run in more pieces than its usual micro-batches."""

    is_alone = True
    """If not, other ranks would wait for ever on one that ran out of memory and tried again."""

    @abc.abstractmethod
    def attempt(self, float32: bool = False, pieces: int = 1) -> Logs:
        """Run the step program on the batch, with each micro-batch in so many pieces."""

    @abc.abstractmethod
    def micro_batches(self, pieces: int) -> list[Batch]: ...

    @abc.abstractmethod
    def probe(self) -> Probe:
        """Raises `NotImplementedError` if the model does not run in float16."""

    @abc.abstractmethod
    def repair(self, plan: Plan) -> None:
        """Keep those layers in float32 from now on. The plan holds all the earlier ones."""

    def gather(self, value: T) -> list[T]:
        """Every rank's value. The calls on all ranks pair up."""
        return [value]

    def each_to_diagnose(self) -> Iterator["Patient"]:
        """Itself, unless ranks can run the model only together, and so must share their batches."""
        yield self


def in_pieces(run: Callable[[int], T], pieces: int = 1, most: int = MOST_PIECES) -> tuple[T, int]:
    """Halve the pieces until they fit in memory. Return the result, and how many it took."""
    while True:
        try:
            return run(pieces), pieces
        except Exception as error:
            if pieces >= most or not is_out_of_memory(error):
                raise
        pieces *= 2


def why_float32_fails(patient: Patient, pieces: int) -> str | None:
    """One pass that watches no layer, so that bad data costs little."""
    probe = patient.probe()
    runs, batches = Runs(probe, lambda *_: None), patient.micro_batches(pieces)
    probe.build(batches[0])
    # All are run, whatever the first gives, since other ranks may be running theirs in step.
    for batch, trace, _ in [runs.reference(b, training=True, watching=False) for b in batches]:
        if trace.result_broken or trace.gradients_broken:
            found = [*screening.check_inputs(probe.inputs(batch))]
            if found := found or [*screening.check_weights(probe.weights())]:
                return printable(" ".join(filter(None, (found[0].layer, found[0].detail))))
            what = f"loss is {trace.loss}" if trace.result_broken else "gradients are not finite"
            return f"The batch is finite, and the {what}: the data is bad, or the run has diverged."
    return None


def diagnoses(patient: Patient, pieces: int = 1) -> list[Report]:
    """Those of all ranks that found anything. One that cannot be made finds nothing."""
    reports = []
    for each in patient.each_to_diagnose():

        def diagnose(count: int, each: Patient = each) -> Report:
            return Analysis(each.probe(), thorough=False).report(
                [Batches(each.micro_batches(count))]
            )

        with contextlib.suppress(Exception):  # The step itself may run what a probe cannot.
            reports.append(in_pieces(diagnose, pieces)[0])
    return [report for own in patient.gather(reports) for report in own if not report.ok]


def in_a_line(report: Report) -> str:
    findings = sorted(report.findings, key=lambda finding: finding.kind == "near_limit")
    return printable(f"{report.verdict} {findings[0].detail}")


@contextlib.contextmanager
def examining_stalls(patient: Callable[[], Patient | None]) -> Iterator[None]:
    """Give a `StallError` the batch that has just failed, and its diagnosis."""
    try:
        yield
    except StallError as stall:
        if (stalled := patient()) is not None:
            stall.batch, stall.report = stalled.batch, next(iter(diagnoses(stalled)), None)
        if stall.report is not None:
            found = f"The last batch, `error.batch`, was diagnosed: {in_a_line(stall.report)}"
            stall.args = (f"{stall}\n{found} The rest is in `error.report`.",)
        raise
