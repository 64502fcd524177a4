"""The diagnosis of a model made of layers: screen it, compare its passes, search, and report."""

import contextlib
import itertools
from collections.abc import Iterator

from halfstep._errors import is_out_of_memory
from halfstep.diagnosis import backward, blame, screening
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.batches import Batches
from halfstep.diagnosis.cures import Cures
from halfstep.diagnosis.findings import RISKS, Findings
from halfstep.diagnosis.forward import Forward
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.result import LayerRange
from halfstep.diagnosis.runs import Case, Progress, Runs
from halfstep.diagnosis.search import Search, Trial
from halfstep.diagnosis.trace import LOSS, Batch, Event, Probe, Trace

_KEPT = 8  # A plan is verified on so many batches, and on as many more of those that failed.


class Analysis:
    """One diagnosis. Unless `thorough`, it asks only what is wrong with these training steps."""

    def __init__(
        self, probe: Probe, progress: Progress | None = None, thorough: bool = True
    ) -> None:
        self._thorough = thorough
        self._probe, self._runs = probe, Runs(probe, progress or (lambda *_: None))
        self._findings, self._notes = Findings(probe), list(probe.notes)
        self._modes = [probe.has_loss]  # Whether training.
        if probe.has_loss and thorough and probe.has_modes:
            self._modes.append(False)
        self._cases: list[Case] = []
        self._first: list[Forward] = []  # Each case in float16, with the model as it is.
        self._batches = 0

    def report(self, readings: list[Batches]) -> Report:
        with contextlib.ExitStack() as undo:
            undo.callback(self._runs.bookmark())
            self._screen(readings)
            if self._findings:
                return self._report()
            search = Search(
                self._runs, self._cases, Trial(frozenset(), self._first), self._findings
            )
            trial = search.best(
                self._vanishing_epsilons(search.halves) if self._thorough else set()
            )
        if trial is None:
            self._findings.point_out_casts()
        self._own_up(trial)
        return self._report(trial, trial and search.window(trial.plan))

    def _screen(self, readings: list[Batches]) -> None:
        """Run every batch in float32 and in float16, and find what no plan could cure."""
        reading, first, rest = self._begin(readings)
        self._findings.extend(screening.check_weights(self._probe.weights()))
        others = (self._runs.reference(batch, self._modes[0]) for batch in rest)
        for case in itertools.chain([first], others) if not self._findings else ():
            self._batches += 1
            if self._fails_in_float32(case):
                self._cases.append(case)
                return
            self._compare([case, *self._in_evaluation(case.batch)])
        self._notes += filter(None, [reading.remark(self._batches)])
        gradients = (r for case in self._cases for r in case.full.weight_gradients.values())
        if self._cases and self._probe.has_loss and not any(r.peak for r in gradients):
            if any(weight.trainable for weight in self._probe.weights()):
                self._findings.add(
                    "no_gradient", None, "All gradients are missing or zero in float32."
                )
            else:
                self._notes.append("No weight is trainable, so no backward pass was tried.")

    def _begin(self, readings: list[Batches]) -> tuple[Batches, Case, Iterator[Batch]]:
        """The first way to read the batches that the model accepts."""
        errors: list[Exception] = []
        for reading in readings:
            batches = reading()
            try:
                for batch in batches:
                    self._probe.build(batch)
                    return reading, self._runs.reference(batch, self._modes[0]), batches
                raise ValueError("`diagnose` needs at least one batch. Received: none")
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                errors.append(error)
                self._runs.passes = 0
        raise errors[0]

    def _in_evaluation(self, batch: Batch) -> Iterator[Case]:
        if len(self._modes) < 2:
            return
        try:
            case = self._runs.reference(batch, training=False)
            reason = "the loss is not finite" if case.full.result_broken else None
        except Exception as error:  # Some models give no loss in evaluation mode.
            if not blame.is_models_fault(error):
                raise
            reason = f"the loss function raises {type(error).__name__}"
        if reason is None:
            yield case
        else:
            self._notes.append(f"Evaluation mode was left out: there {reason} in float32 too.")
            self._modes.pop()

    def _fails_in_float32(self, case: Case) -> bool:
        trace = case.full
        if not (trace.result_broken or trace.gradients_broken):
            return False
        self._findings.extend(screening.check_inputs(self._probe.inputs(case.batch)))
        if self._findings:
            return True
        if trace.narrow_at:
            self._findings.add("no_reference", trace.narrow_at, _NARROW)
        elif trace.result_broken:
            scope = next((event.scope for event in trace.events if event.broken), None)
            what = "The output is not finite" if trace.loss is None else f"The loss is {trace.loss}"
            detail = f"{what} in float32, and NaN or inf first appears here"
            detail += f": in {scope.site}." if scope and scope.site else "."
            self._findings.add("float32_fails", scope.path if scope else LOSS, detail)
        else:
            path = Forward(self._probe.layers, trace, trace).broken_gradient().path
            self._findings.add("float32_fails", path, "The loss is finite, but gradients are not.")
        return True

    def _compare(self, cases: list[Case]) -> None:
        windows = backward.layer_windows(self._probe.layers, [cases[0].full])
        forwards = [self._runs.compare(c, (), Window.common(windows.values()).scale) for c in cases]
        trial = Trial(frozenset(), forwards)
        if (
            self._batches == 1
            and trial.error > 0.02
            and not self._runs_alike(cases[0], forwards[0])
        ):
            self._runs.repeatable = False
            for forward in forwards:
                forward.drift.comparable = False
        notable = not trial.works or trial.error > 0.05 or forwards[0].predicted()
        if self._batches <= _KEPT or (notable and len(self._cases) < 2 * _KEPT * len(cases)):
            self._cases += cases
            self._first += forwards

    def _runs_alike(self, case: Case, forward: Forward) -> bool:
        half = forward.half
        if half.raised or half.result_broken or half.gradients_broken:
            return True  # That needs no comparison of values.
        return self._runs.is_repeatable(case)

    def _vanishing_epsilons(self, halves: set[str]) -> set[str]:
        check = screening.check_epsilons(self._probe, halves)
        self._findings.extend(check.findings)
        self._notes.extend(check.notes())
        return {finding.layer for finding in check.findings if finding.layer}

    def _own_up(self, trial: Trial | None) -> None:
        """Say what the verdict does not rest on."""
        narrow = next(filter(None, (case.full.narrow_at for case in self._cases)), None)
        if narrow and not self._findings:
            self._findings.add("no_reference", narrow, _NARROW)
        elif narrow:
            self._notes.append(f"{narrow}: {_NARROW}")
        if trial and not all(forward.drift.comparable for forward in trial.forwards):
            self._notes.append(
                "The model draws random numbers that could not be replayed, so float16's values "
                "were checked for inf and NaN, but not compared with float32's."
            )

    def _report(self, trial: Trial | None = None, window: Window | None = None) -> Report:
        """`trial` is that of the plan, if one was verified."""
        layers, main = self._probe.layers, self._modes[0]
        full = [case.full for case in self._cases if case.full.training == main]
        order = dict.fromkeys(
            [*(e.path for t in full for e in t.events if not e.entering), *layers]
        )
        rank = {path: index for index, path in enumerate(order)}
        plan = Cures(self._probe).shortest(trial.plan) if trial else set()
        repaired = [f for f in trial.forwards if f.full.training == main] if trial else []
        drifts = [forward.drift for forward in repaired if forward.drift.comparable]
        errors = [d.gradient_error for d in drifts if d.gradient_error is not None]
        kinds = {finding.kind for finding in self._findings}
        return Report(
            findings=tuple(
                sorted(self._findings, key=lambda f: rank.get(f.layer or "", len(rank)))
            ),
            float32_layers=[path for path in order if path in plan],
            scale_window=window.scales if window and self._probe.has_loss else None,
            float32_loss=_mean_loss(full),
            float16_loss=_mean_loss([f.half for f in self._first if f.half.training == main]),
            repaired_loss=_mean_loss([f.half for f in repaired]) if plan else None,
            gradient_error=max(errors, default=None),
            layers=tuple(self._ranges(full)),
            structure=tuple(
                (path, layer.kind) for path, layer in layers.items() if self._probe.has_structure
            ),
            notes=tuple(dict.fromkeys(self._notes)),
            passes=self._runs.passes,
            float16_share=trial.float16_share if trial else None,
            output_error=None if main else max((d.result_error for d in drifts), default=None),
            at_risk=bool(kinds) and kinds <= {*RISKS} and Trial(frozenset(), self._first).works,
            batches=self._batches,
            modes=tuple(
                "training" if training else "evaluation"
                for training in dict.fromkeys(case.full.training for case in self._cases)
            ),
        )

    def _ranges(self, traces: list[Trace]) -> Iterator[LayerRange]:
        layers, exits = self._probe.layers, dict[str, list[Event]]()
        for event in (event for trace in traces for event in trace.events):
            if not event.entering and event.values and layers[event.path].is_leaf:
                exits.setdefault(event.path, []).append(event)
        for path, events in exits.items():
            values = [r for event in events for r in event.values]
            gradients = [r for event in events for r in event.gradients.values()]
            yield LayerRange.of(path, layers[path].kind, values, gradients)


_NARROW = "It computes in half precision whatever it is given, so the reference is not float32."


def _mean_loss(traces: list[Trace]) -> float | None:
    losses = [trace.loss for trace in traces if trace.loss is not None]
    return sum(losses) / len(losses) if losses else None
