"""The passes that look at a failing batch outside the training step. They change nothing.

They run the user's model in ways that the step does not, so they can raise where the step would
not. That must not end a run, nor pass for a finding: each function here returns its errors.
"""

import functools
from typing import NamedTuple

from halfstep._errors import NotFloat16Error, is_out_of_memory
from halfstep._text import printable
from halfstep.diagnosis import screening
from halfstep.diagnosis.analysis import Analysis
from halfstep.diagnosis.batches import Batches
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.result import IMPRECISE
from halfstep.diagnosis.runs import ReferenceRun, Runs
from halfstep.diagnosis.trace import Batch, Probe
from halfstep.step import messages
from halfstep.step.messages import describe_error
from halfstep.step.repeatable import RepeatableCall, in_pieces

_FAILS_TOO = "It fails in float32 too."


class Float32Check(NamedTuple):
    """What one pass in float32 showed, over all ranks."""

    failure: str | None  # Why float32 fails on the batch too, if it does.
    pieces: int  # Of each micro-batch, for float32 to fit in memory.
    error: str | None = None  # What kept the check from being made.
    loss: float | None = None  # The size of the largest, if float32 did not fail.
    is_float16: bool = True


class Float16Error(NamedTuple):
    """What is known of an error that float32 does not raise."""

    pieces: int  # Of each micro-batch, for float32 to fit in memory.
    is_of_the_scale: bool  # Whether float16 works too, once the loss is not scaled.


class Diagnoses(NamedTuple):
    """What the diagnoses of all ranks found."""

    reports: list[Report]  # Only those that found something.
    error: str | None = None  # What kept one from being made.
    exception: Exception | None = None  # The same, if it was raised on this rank.
    residues: tuple[float | None, ...] = ()  # The error in each one that found nothing.
    is_float16: bool = True

    @property
    def are_comparable(self) -> bool:
        """Whether float16 and float32 could be given the same random numbers."""
        return None not in self.residues

    def is_wrong(self, measured: float) -> bool:
        """Whether more than ordinary rounding is behind an error that a check has measured."""
        if self.error:
            return measured > IMPRECISE
        has_fault = any(not report.at_risk for report in self.reports)
        return has_fault or any((residue or 0.0) > IMPRECISE for residue in self.residues)


def check_in_float32(call: RepeatableCall, pieces: int) -> Float32Check:
    """Find out whether float32 fails too. It watches no layer, so bad data costs little."""
    try:
        own, _ = in_pieces(functools.partial(_check_in_float32, call), pieces)
    except NotFloat16Error:
        own = Float32Check(None, pieces, is_float16=False)
    except Exception as error:  # The user's code may raise anything. The caller tells of it.
        own = Float32Check(None, pieces, describe_error(error))
    checks = call.gather(own)
    return Float32Check(
        failure=_first([check.failure for check in checks]),
        pieces=max(check.pieces for check in checks),
        error=_first([check.error for check in checks]),
        loss=max((check.loss for check in checks if check.loss is not None), default=None),
        is_float16=own.is_float16,
    )


def _check_in_float32(call: RepeatableCall, pieces: int) -> Float32Check:
    probe = call.probe()
    runs = call.together(functools.partial(_run_in_float32, probe, call.micro_batches(pieces)))
    failures = [run for run in runs if run.full.result_broken or run.full.gradients_broken]
    # Sharded weights can be read only by all ranks at once, so each step here is taken by all.
    if any(call.gather(bool(failures))):
        return Float32Check(_why_float32_fails(call, probe, failures), pieces)
    losses = [abs(run.full.loss) for run in runs if run.full.loss is not None]
    return Float32Check(None, pieces, loss=max(losses, default=None))


def _run_in_float32(probe: Probe, batches: list[Batch]) -> list[ReferenceRun]:
    """All are run whatever fails, since other ranks may be running theirs in step."""
    runs = Runs(probe)
    probe.build(batches[0])
    return [runs.reference(batch, probe.has_loss, watching=False) for batch in batches]


def _why_float32_fails(
    call: RepeatableCall, probe: Probe, failures: list[ReferenceRun]
) -> str | None:
    """What is wrong with the inputs, the weights or the loss, if this rank has that to tell."""
    bad_inputs = [
        finding for run in failures for finding in screening.check_inputs(probe, run.batch)
    ]
    findings = bad_inputs
    if not any(call.gather(bool(bad_inputs))):
        findings = list(screening.check_weights(probe.weights()))
    elif not bad_inputs:
        return None  # Another rank tells why.
    if findings:
        words = (findings[0].layer, findings[0].detail)
        failure = printable(" ".join(word for word in words if word))
        if bad_inputs and call.doubt_of_inputs:
            return f"{failure} {call.doubt_of_inputs}"
        return f"{_FAILS_TOO} {failure}"
    if not failures:
        return None
    trace = failures[0].full
    what = "gradients are not finite"
    if trace.result_broken:
        what = "output is not" if trace.loss is None else f"loss is {trace.loss}"
    return (
        f"{_FAILS_TOO} The batch is finite, and the {what}: the data is bad, or the run has "
        "diverged."
    )


def could_be_healed(error: Exception, is_alone: bool) -> bool:
    """Whether it is safe, and of any use, to run a call again that has raised this."""
    if is_out_of_memory(error) or isinstance(error, Warning):
        return False
    if not is_alone:  # The others may be waiting in the middle of their pass.
        messages.announce(
            "An error is not healed on several ranks. If float16 is its cause, apply "
            "halfstep.full_range to the model before the run."
        )
    return is_alone


def cause_of_error(call: RepeatableCall, scale: float = 1.0) -> Float16Error | None:
    """After an error: whether float32 works, and float16 fails again at the run's loss scale.

    An error that does not come back was not float16's.
    """
    check = check_in_float32(call, pieces=1)
    if check.failure or check.error or not check.is_float16:
        return None
    if _fails_in_float16(call, check.pieces, 1.0):
        return Float16Error(check.pieces, is_of_the_scale=False)
    if scale > 1 and _fails_in_float16(call, check.pieces, scale):
        return Float16Error(check.pieces, is_of_the_scale=True)
    return None


def _fails_in_float16(call: RepeatableCall, pieces: int, scale: float) -> bool:
    probe = call.probe()
    batches = call.micro_batches(pieces)
    runs = Runs(probe)
    try:
        probe.build(batches[0])
        traces = [runs.alone(batch, scale) for batch in batches]
    except Exception as error:  # The user's code may raise anything.
        return not is_out_of_memory(error)
    return any(trace.result_broken or trace.gradients_broken for trace in traces)


def diagnose(call: RepeatableCall, pieces: int = 1) -> Diagnoses:
    """Diagnose the batch, and search for a plan."""
    own_reports = []
    exception = None
    is_float16 = True
    for each in call.each_to_diagnose():
        try:
            report, _ = in_pieces(functools.partial(_report_on, each), pieces)
        except NotFloat16Error:
            is_float16 = False
        except Exception as error:  # The user's code may raise anything. The caller tells of it.
            exception = exception or error
        else:
            own_reports.append(report)
    own_error = None if exception is None else describe_error(exception)
    of_ranks = call.gather((own_reports, own_error))
    reports = [report for reports, _ in of_ranks for report in reports]
    return Diagnoses(
        reports=[report for report in reports if not report.ok],
        error=_first([error for _, error in of_ranks]),
        exception=exception,
        residues=tuple(_error_in(report) for report in reports if report.ok),
        is_float16=is_float16,
    )


def _error_in(report: Report) -> float | None:
    return report.output_error if report.gradient_error is None else report.gradient_error


def _report_on(call: RepeatableCall, pieces: int) -> Report:
    analysis = Analysis(call.probe(), thorough=False)
    batches = Batches(call.micro_batches(pieces))
    return call.together(lambda: analysis.report([batches]))


def in_a_line(report: Report) -> str:
    """The verdict with the gravest finding."""
    findings = sorted(report.findings, key=lambda finding: finding.kind == "near_limit")
    return printable(f"{report.verdict} {findings[0].detail}")


def _first(texts: list[str | None]) -> str | None:
    return next((text for text in texts if text), None)
