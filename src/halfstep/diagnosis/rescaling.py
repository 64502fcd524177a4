"""Gives a plan's products back to float16, wherever rescaling them is enough."""

import collections
from collections.abc import Callable, Collection

from halfstep.diagnosis import roles
from halfstep.diagnosis.comparison import TraceComparison
from halfstep.diagnosis.cures import Cures
from halfstep.diagnosis.plan_result import CLOSE, PlanResult
from halfstep.diagnosis.trace import Probe

_MOST_TRIES = 8
_ERROR_GROWTH = 1.25  # What rescaling may do to an error that is not `CLOSE` in any case.


def with_products(probe: Probe, result: PlanResult, plan: Collection[str]) -> set[str]:
    """The plan's outermost layers that hold a product, and so have something to rescale."""
    cures = Cures(probe)
    traces = [comparison.full for comparison in result.comparisons]
    multiplying = {path for trace in traces for path, _ in trace.multiply_adds}
    called = {event.path for trace in traces for event in trace.events}
    for path, layer in probe.layers.items():
        has_matrix = any(len(shape) > 1 for shape in layer.shapes)
        if has_matrix and path not in called:  # Such as an expert that no token went to.
            multiplying.add(path)
    return {path for path in cures.shortest(plan) if cures.covered_by({path}) & multiplying}


def in_effect(
    probe: Probe, comparisons: list[TraceComparison], rescaled: Collection[str]
) -> frozenset[str]:
    """Without the layers whose products all stayed float32, as a fused recurrence's do."""
    cures = Cures(probe)
    counted = [key for comparison in comparisons for key in comparison.half.multiply_adds]
    in_float16 = {path for path, is_half in counted if is_half}
    in_float32 = {path for path, is_half in counted if not is_half}
    kept = set()
    for path in rescaled:
        covered = cures.covered_by({path})
        if covered & in_float16 or not covered & in_float32:
            kept.add(path)
    return frozenset(kept)


def most_rescaled(
    probe: Probe,
    run: Callable[[Collection[str], Collection[str]], PlanResult],
    in_float32: PlanResult,
) -> PlanResult:
    """Bisect a plan that works, for the layers that do about as well when they are rescaled.

    Args:
        probe: That of the model.
        run: Runs every batch under a plan, given its layers and those of them to rescale.
        in_float32: The plan, with all its products in float32.
    """
    largest_error = max(_ERROR_GROWTH * in_float32.error, CLOSE)
    candidates = with_products(probe, in_float32, in_float32.plan)
    pending = collections.deque([roles.grouped(probe.layers, candidates)] if candidates else [])
    best = in_float32
    for _ in range(_MOST_TRIES):
        if not pending:
            break
        groups = pending.popleft()
        result = run(in_float32.plan, best.rescaled.union(*groups))
        if result.works and result.error <= largest_error:
            best = result
        elif len(groups) > 1:
            middle = len(groups) // 2
            pending.extend([groups[:middle], groups[middle:]])
    return best


def with_promoted(
    probe: Probe,
    run: Callable[[Collection[str], Collection[str]], PlanResult],
    unrepaired: PlanResult,
    result: PlanResult,
) -> PlanResult:
    """Also rescale the layers outside the plan whose products it has turned into float32.

    A layer that does not cast its inputs multiplies in float32 if a treated layer feeds it.
    """
    promoted = _multiplying(unrepaired, half=True) & _multiplying(result, half=False)
    promoted &= probe.layers.keys() - Cures(probe).covered_by(result.plan)
    if probe.pins_inherit or not result.plan or not promoted:
        return result
    wider = run(result.plan | promoted, result.rescaled | promoted)
    is_as_good = wider.works and wider.error <= max(_ERROR_GROWTH * result.error, CLOSE)
    return wider if is_as_good and wider.float16_share > result.float16_share else result


def _multiplying(result: PlanResult, half: bool) -> set[str]:
    """The layers that had a product in float16, or else one that was not."""
    traces = [comparison.half for comparison in result.comparisons]
    return {path for trace in traces for path, is_half in trace.multiply_adds if is_half == half}
