"""The diagnosis of a model made of layers: measure, find, plan, and verify the plan."""

import math
from collections.abc import Callable, Collection, Iterator

from halfstep.diagnosis import backward, findings, roles, screening
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.findings import Finding
from halfstep.diagnosis.forward import Forward, Origin
from halfstep.diagnosis.ranges import relative_error
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.result import LayerRange
from halfstep.diagnosis.trace import LOSS, ROOT, Batch, Event, Probe, Trace

_MOST_PLANS = 5

Progress = Callable[[str, float | None], None]
"""Takes a description of the pass that is running, and how much of it is done, if known."""


class Analysis:
    """One diagnosis. The number of passes does not grow with the depth of the model."""

    def __init__(self, probe: Probe, batches: list[Batch], progress: Progress) -> None:
        self._probe, self._layers, self._batches = probe, probe.layers, batches
        self._progress, self._passes = progress, 0
        self._full: list[Trace] = []
        self._first: list[Trace] = []  # The float16 traces of the model as it is.
        self._found: dict[tuple[str, str | None], Finding] = {}
        self._notes: list[str] = []
        self._tries: dict[str, int] = {}  # How many cures have failed, by the path of the fault.
        self._windows: dict[str, Window] = {}
        self._ceiling = Window()  # Lowered if a backward pass overflows within the others.
        self._halves: set[str] = set()  # The layers that compute in float16.

    def report(self) -> Report:
        self._add(screening.check_weights(self._probe.weights()))
        if not self._found:
            self._full = self._run("float32", None, 1.0)
            self._add(self._float32_failures())
        if self._found:
            return self._report()
        self._windows = backward.layer_windows(self._layers, self._full)
        self._first = self._run("float16", (), Window.common(self._windows.values()).scale)
        self._halves = {e.path for t in self._first for e in t.events if e.half and not e.entering}
        self._halves |= {path for path, layer in self._layers.items() if layer.casts_inputs}
        return self._search(self._foreseen())

    def _add(self, found: Collection[Finding] | Iterator[Finding]) -> None:
        for finding in found:
            self._found.setdefault((finding.kind, finding.layer), finding)

    def _run(self, name: str, float32: Collection[str] | None, scale: float) -> list[Trace]:
        traces: list[Trace] = []
        for batch in self._batches:
            self._passes += 1
            expected = len(self._full[0].events) if self._full else 0

            def on_event(
                title: str = f"Pass {self._passes}: {name}", total: int = expected
            ) -> None:
                self._progress(title, len(traces[-1].events) / total if total else None)

            traces.append(Trace(scale, on_event))
            self._probe.run(batch, traces[-1], float32)
        return traces

    def _float32_failures(self) -> Iterator[Finding]:
        for batch, trace in zip(self._batches, self._full, strict=True):
            if math.isfinite(trace.loss) and not trace.gradients_broken:
                continue
            if bad_inputs := list(screening.check_inputs(self._probe.inputs(batch))):
                yield from bad_inputs
            elif math.isfinite(trace.loss):
                path = backward.where_gradients_break(trace, self._layers)
                yield Finding("float32_fails", path, "The loss is finite, but gradients are not.")
            else:
                scope = next((event.scope for event in trace.events if event.broken), None)
                detail = f"The loss is {trace.loss} in float32, and NaN or inf first appears here."
                yield Finding("float32_fails", scope.path if scope else LOSS, detail)

    def _forwards(self, traces: list[Trace]) -> list[Forward]:
        return [Forward(self._layers, *pair) for pair in zip(self._full, traces, strict=True)]

    def _window(self, plan: Collection[str]) -> Window:
        return Window.common([self._ceiling, *self._half_windows(plan).values()])

    def _half_windows(self, plan: Collection[str]) -> dict[str, Window]:
        halves = self._halves - self._inside(plan)
        return {path: window for path, window in self._windows.items() if path in halves}

    def _foreseen(self) -> set[str]:
        """The layers that the float32 ranges and the epsilons call for, all in one go."""
        vanishing, harmless = screening.check_epsilons(self._probe, self._halves)
        self._add(vanishing)
        if harmless:
            self._notes.append(
                f"{len(harmless)} layer(s), from {harmless[0]} on, have an epsilon that would be "
                "zero in float16, but were not harmed by it."
            )
        plan = {finding.layer for finding in vanishing if finding.layer}
        for forward in self._forwards(self._first):
            for origin in forward.predicted():
                self._add([findings.of_origin(origin)])
                plan |= self._cure(forward, origin, 0)
            carriers = set(forward.carriers())
            plan |= carriers
            if carriers and not self._found and not forward.failures():
                first = next(forward.carriers())
                self._add(
                    [Finding("near_limit", first, "Its input is over 25% of float16's limit.")]
                )
        for path, kind in backward.misfits(self._half_windows(plan)).items():
            low, high = self._windows[path]
            bound = f"2**{high} or less" if kind == "gradient_overflow" else f"2**{low} or more"
            detail = f"Its gradients need a loss scale of {bound}, which does not suit the rest."
            self._add([Finding(kind, path, detail)])
            plan.add(path)
        return plan

    def _cure(self, forward: Forward, origin: Origin, tries: int) -> set[str]:
        """What to keep in float32 for this origin, after so many cures for it have failed."""
        if not origin.between:
            return {origin.path}
        # Arithmetic follows its operands' dtype, so first try the layer that fed it.
        producers, own = forward.producers(origin), set()
        if (
            origin.path != LOSS
            and self._layers[origin.path].casts_inputs
            and (tries or not producers)
        ):
            own = {origin.path}
        if origin.path in (ROOT, LOSS):
            return own | set(producers[: 1 + tries])
        return set(producers[:1]) if producers and not tries else self._inside({origin.path}, True)

    def _inside(self, paths: Collection[str], regardless: bool = False) -> set[str]:
        """These layers, with those inside them if pins reach that far, or `regardless`."""
        found = set(paths)
        if regardless or self._probe.pins_inherit:
            for path, layer in self._layers.items():
                if layer.parent in found:
                    found.add(path)
        return found

    def _search(self, plan: set[str]) -> Report:
        """Widen the plan by what is seen to fail, until a pass with it is clean."""
        traces, tested = self._first, set[str]()
        for plans_left in reversed(range(_MOST_PLANS + 1)):
            ceiling, cures = self._ceiling, self._forward_cures(traces)
            if cures is None and plan <= tested:
                cures = self._backward_cures(traces, tested)
                if cures is None:
                    return self._report(tested, traces, self._window(tested))
            plan |= cures or set()
            plan |= roles.with_twins(self._layers, plan) & self._halves
            if not plans_left or (plan == tested and ceiling == self._ceiling):
                break
            try:
                traces = self._run("verifying the repair", plan, self._window(plan).scale)
                tested = set(plan)
            except Exception as error:  # The model's own code may refuse to mix dtypes.
                self._notes.append(f"With one plan the model raised {type(error).__name__}.")
        return self._report()

    def _backward_cures(self, traces: list[Trace], plan: set[str]) -> set[str] | None:
        """What the backward failures in these traces call for, or `None` if there are none."""
        broken = next((trace for trace in traces if trace.gradients_broken), None)
        if broken is None:
            return None
        # Gradients inside a layer, which no tap sees, can be larger than those at its ends.
        window = self._window(plan)
        if self._ceiling == Window() and window.high - 10 >= window.low:
            self._ceiling = Window(high=window.high - 10)
            return set()
        path = backward.where_gradients_break(broken, self._half_windows(plan))
        detail = "Gradients are inf or NaN in float16, even at a low loss scale."
        self._add([Finding("gradient_overflow", path, detail)])
        return {path} if path else set()

    def _forward_cures(self, traces: list[Trace]) -> set[str] | None:
        """What the forward failures in these traces call for, or `None` if there are none."""
        pairs = [(f, origin) for f in self._forwards(traces) for origin in f.failures()]
        cures: set[str] = set()
        for forward, origin in pairs:
            # A layer that is handed large values by a repaired one is not where they start.
            carried = traces is not self._first and origin.input_peak > findings.FLOAT16_MAX
            explained = ("epsilon", origin.path) in self._found
            if not (carried or explained):
                self._add([findings.of_origin(origin)])
            cures |= self._cure(forward, origin, self._tries.get(origin.path, 0))
        for path in {origin.path for _, origin in pairs}:
            self._tries[path] = self._tries.get(path, 0) + 1
        return cures if pairs else None

    def _report(
        self,
        plan: Collection[str] = (),
        traces: list[Trace] | None = None,
        window: Window | None = None,
    ) -> Report:
        """The report. `traces` are those of the plan, if one was verified."""
        events = [event for trace in self._full for event in trace.events]
        order = dict.fromkeys([*(e.path for e in events if not e.entering), *self._layers])
        rank = {path: index for index, path in enumerate(order)}
        failing = {layer for kind, layer in self._found if kind == "overflow"}
        found = [
            f for f in self._found.values() if f.kind != "near_limit" or f.layer not in failing
        ]
        covered = {
            p
            for p in plan
            if self._probe.pins_inherit and self._layers[p].parent in self._inside(plan)
        }
        error = None
        if traces:
            error = max(
                relative_error(
                    (
                        (a, b)
                        for (_, a), (_, b) in zip(
                            half.weight_gradients, full.weight_gradients, strict=False
                        )
                    ),
                    half.scale,
                )
                for half, full in zip(traces, self._full, strict=True)
            )
        return Report(
            findings=tuple(sorted(found, key=lambda f: rank.get(f.layer or "", len(rank)))),
            float32_layers=[path for path in order if path in plan and path not in covered],
            scale_window=window.scales if window else None,
            float32_loss=_mean_loss(self._full),
            float16_loss=_mean_loss(self._first),
            repaired_loss=_mean_loss(traces or []) if plan else None,
            gradient_error=error,
            layers=tuple(self._ranges()),
            structure=tuple((path, layer.kind) for path, layer in self._layers.items()),
            notes=tuple(dict.fromkeys(self._notes)),
            passes=self._passes,
        )

    def _ranges(self) -> Iterator[LayerRange]:
        exits: dict[str, list[Event]] = {}
        for event in (event for trace in self._full for event in trace.events):
            if not event.entering and event.values and self._layers[event.path].is_leaf:
                exits.setdefault(event.path, []).append(event)
        for path, events in exits.items():
            values = [r for event in events for r in event.values]
            yield LayerRange.of(
                path, self._layers[path].kind, values, [r for e in events for r in e.gradients]
            )


def _mean_loss(traces: list[Trace]) -> float | None:
    return sum(trace.loss for trace in traces) / len(traces) if traces else None
