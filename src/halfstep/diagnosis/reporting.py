"""Gathers the passes and findings of a diagnosis into a `Report`."""

from collections import defaultdict
from collections.abc import Iterator

from halfstep.diagnosis import copies
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.comparison import TraceComparison
from halfstep.diagnosis.cures import Cures
from halfstep.diagnosis.findings import RISKS, Finding
from halfstep.diagnosis.plan import Structure
from halfstep.diagnosis.plan_result import PlanResult
from halfstep.diagnosis.ranges import Range
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.result import LayerRange
from halfstep.diagnosis.trace import Event, Layer, Probe, Trace


def make_report(
    probe: Probe,
    *,
    findings: list[Finding],
    notes: list[str],
    references: list[Trace],
    unrepaired: PlanResult,
    repaired: PlanResult | None,
    window: Window | None,
    passes: int,
    batches: int,
) -> Report:
    """The report, whose figures are those of the main mode: training, unless there is no loss.

    Args:
        probe: That of the model.
        findings: In any order.
        notes: They may repeat.
        references: The float32 traces that were kept, in all modes.
        unrepaired: How those went in float16, with the model as it is.
        repaired: How they went under the plan, if one works. A healthy model's plan is empty.
        window: The loss scales that work under that plan.
        passes: How many passes the diagnosis took.
        batches: How many batches it tried.
    """
    in_float32 = [trace for trace in references if trace.training == probe.has_loss]
    before = _in_main_mode(probe, unrepaired)
    after = _in_main_mode(probe, repaired)
    idle = copies.counterparts(probe.layers, references) if probe.has_structure else {}
    plan = Cures(probe).shortest(copies.with_copies(repaired.plan if repaired else (), idle))
    rescaled = copies.with_copies(repaired.rescaled if repaired else (), idle) & plan
    order = _forward_order(probe.layers, in_float32)

    drifts = [comparison.drift for comparison in after if comparison.drift.comparable]
    gradient_errors = [drift.gradient_error for drift in drifts if drift.gradient_error is not None]
    output_errors = [] if probe.has_loss else [drift.result_error for drift in drifts]
    only_risks = bool(findings) and all(finding.kind in RISKS for finding in findings)
    modes = ["training" if trace.training else "evaluation" for trace in references]
    return Report(
        findings=_sorted(findings, order),
        float32_layers=[path for path in order if path in plan],
        rescaled_layers=[path for path in order if path in rescaled],
        scale_window=window.scales if window and probe.has_loss else None,
        float32_loss=_mean_loss(in_float32),
        float16_loss=_mean_loss([comparison.half for comparison in before]),
        repaired_loss=_mean_loss([comparison.half for comparison in after]) if plan else None,
        gradient_error=max(gradient_errors, default=None),
        layers=tuple(_layer_ranges(probe.layers, in_float32)),
        structure=_structure(probe),
        notes=tuple(dict.fromkeys(notes)),
        passes=passes,
        float16_share=repaired.float16_share if repaired else None,
        output_error=max(output_errors, default=None),
        at_risk=only_risks and unrepaired.works,
        batches=batches,
        modes=tuple(dict.fromkeys(modes)),
    )


def _in_main_mode(probe: Probe, result: PlanResult | None) -> list[TraceComparison]:
    if result is None:
        return []
    return [each for each in result.comparisons if each.full.training == probe.has_loss]


def _forward_order(layers: dict[str, Layer], traces: list[Trace]) -> list[str]:
    """The layers in the order in which they first returned, and then those that never ran."""
    returned = [event.path for trace in traces for event in trace.events if not event.entering]
    return list(dict.fromkeys([*returned, *layers]))


def _sorted(findings: list[Finding], order: list[str]) -> tuple[Finding, ...]:
    """In the order of their layers. Those that are in no layer come last."""
    ranks: dict[str | None, int] = {path: rank for rank, path in enumerate(order)}
    return tuple(sorted(findings, key=lambda finding: ranks.get(finding.layer, len(order))))


def _structure(probe: Probe) -> Structure:
    if not probe.has_structure:
        return ()
    return tuple((path, layer.kind) for path, layer in probe.layers.items())


def _mean_loss(traces: list[Trace]) -> float | None:
    losses = [trace.loss for trace in traces if trace.loss is not None]
    return sum(losses) / len(losses) if losses else None


def _layer_ranges(layers: dict[str, Layer], traces: list[Trace]) -> Iterator[LayerRange]:
    """The span of each leaf's outputs and of their gradients, over all its calls."""
    exits: dict[str, list[Event]] = defaultdict(list)
    for trace in traces:
        for event in trace.events:
            if not event.entering and event.values and layers[event.path].is_leaf:
                exits[event.path].append(event)
    for path, events in exits.items():
        values = [value for event in events for value in event.values]
        gradients = [gradient for event in events for gradient in event.gradients.values()]
        yield LayerRange(
            path=path,
            kind=layers[path].kind,
            typical=_least_rms(values),
            peak=_highest_peak(values),
            gradient_typical=_least_rms(gradients),
            gradient_peak=_highest_peak(gradients),
        )


def _least_rms(ranges: list[Range]) -> float:
    """Leaving out tensors that are all zero."""
    return min((each.rms for each in ranges if each.rms), default=0.0)


def _highest_peak(ranges: list[Range]) -> float:
    return max((each.peak for each in ranges), default=0.0)
