"""The passes that look at a failing batch outside the training step. They change nothing.

They run the user's model in ways that the step does not, so they can raise where the step would
not. That must not end a run, nor pass for a finding: each function here returns its errors.
"""

import functools
from typing import NamedTuple

from halfstep._errors import NotFloat16Error
from halfstep._text import printable
from halfstep.diagnosis import screening
from halfstep.diagnosis.analysis import Analysis
from halfstep.diagnosis.batches import Batches
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.runs import Runs
from halfstep.diagnosis.trace import Batch, Probe, Trace
from halfstep.step.repeatable import RepeatableCall, in_pieces

_FAILS_TOO = "It fails in float32 too."


class Float32Check(NamedTuple):
    """What one pass in float32 showed, over all ranks."""

    failure: str | None  # Why float32 fails on the batch too, if it does.
    pieces: int  # Of each micro-batch, for float32 to fit in memory.
    error: str | None = None  # What kept the check from being made.


class Diagnoses(NamedTuple):
    """What the diagnoses of all ranks found."""

    reports: list[Report]  # Only those that found something.
    error: str | None = None  # What kept one from being made.
    exception: Exception | None = None  # The same, if it was raised on this rank.


def check_in_float32(call: RepeatableCall, pieces: int) -> Float32Check:
    """Find out whether float32 fails too. It watches no layer, so bad data costs little."""
    try:
        failure, pieces = in_pieces(functools.partial(_why_float32_fails, call), pieces)
        own = Float32Check(failure, pieces)
    except NotFloat16Error:
        own = Float32Check(None, pieces)
    except Exception as error:  # The user's code may raise anything. The caller tells of it.
        own = Float32Check(None, pieces, _describe(error))
    checks = call.gather(own)
    return Float32Check(
        failure=_first([check.failure for check in checks]),
        pieces=max(check.pieces for check in checks),
        error=_first([check.error for check in checks]),
    )


def _why_float32_fails(call: RepeatableCall, pieces: int) -> str | None:
    """What is wrong with the inputs, the weights or the loss, if this rank has that to tell."""
    probe = call.probe()
    batches = call.micro_batches(pieces)
    failures = call.together(functools.partial(_run_in_float32, probe, batches))
    # Sharded weights can be read only by all ranks at once, so each step here is taken by all.
    if not any(call.gather(bool(failures))):
        return None
    bad_inputs = [
        finding for batch, _ in failures for finding in screening.check_inputs(probe.inputs(batch))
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
    _, trace = failures[0]
    what = f"loss is {trace.loss}" if trace.result_broken else "gradients are not finite"
    return (
        f"{_FAILS_TOO} The batch is finite, and the {what}: the data is bad, or the run has "
        "diverged."
    )


def _run_in_float32(probe: Probe, batches: list[Batch]) -> list[tuple[Batch, Trace]]:
    """The micro-batches that fail. All are run, since other ranks may be running theirs in step."""
    runs = Runs(probe, lambda *_: None)
    probe.build(batches[0])
    failures = []
    for batch in batches:
        _, trace, _ = runs.reference(batch, training=True, watching=False)
        if trace.result_broken or trace.gradients_broken:
            failures.append((batch, trace))
    return failures


def diagnose(call: RepeatableCall, pieces: int = 1) -> Diagnoses:
    """Diagnose the batch, and search for a plan."""
    reports = []
    exception = None
    for each in call.each_to_diagnose():
        try:
            report, _ = in_pieces(functools.partial(_report_on, each), pieces)
        except NotFloat16Error:
            continue
        except Exception as error:  # The user's code may raise anything. The caller tells of it.
            exception = exception or error
        else:
            reports.append(report)
    own_error = None if exception is None else _describe(exception)
    of_ranks = call.gather((reports, own_error))
    return Diagnoses(
        reports=[report for reports, _ in of_ranks for report in reports if not report.ok],
        error=_first([error for _, error in of_ranks]),
        exception=exception,
    )


def _report_on(call: RepeatableCall, pieces: int) -> Report:
    analysis = Analysis(call.probe(), thorough=False)
    batches = Batches(call.micro_batches(pieces))
    return call.together(lambda: analysis.report([batches]))


def in_a_line(report: Report) -> str:
    """The verdict with the gravest finding."""
    findings = sorted(report.findings, key=lambda finding: finding.kind == "near_limit")
    return printable(f"{report.verdict} {findings[0].detail}")


def _describe(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}")


def _first(texts: list[str | None]) -> str | None:
    return next((text for text in texts if text), None)
