"""`heal=True`: what the host does, between steps, with a batch that float16 fails on."""

import functools
import json
import operator
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from halfstep._errors import is_out_of_memory
from halfstep._text import printable
from halfstep.core import formats, machine
from halfstep.core.rules import Adaptive, Rule
from halfstep.core.state import HOST, State, Tensor
from halfstep.core.status import StallMonitor
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.report import Report
from halfstep.step import patient as patients
from halfstep.step.engine import Logs
from halfstep.step.patient import MOST_PIECES, Patient, in_pieces
from halfstep.step.program import APPLIED, SCALER_LOGS

HEALED = "healed_steps"

_RETRIES, _CLASSIC_RETRIES = 4, 16  # Each spans what a scale is likely to be off by.
_MANY_UNPLANNED = 5
_LAYERS_TOLD = 4


class Healer:
    """One run's healing, and all that it remembers."""

    def __init__(self, watch: StallMonitor) -> None:
        self._watch, self.plan = watch, Plan()
        self._unplanned = 0  # Steps that were applied in float32 since the last repair.
        self._pieces = 1  # Of each micro-batch, for the repaired model to fit in memory.
        self._told: set[str] = set()

    def step(self, patient: Patient, rule: Rule, retries: int) -> Logs:
        """Train on the patient's batch, unless float32 cannot either."""
        self._watch.advice = self._watch.advice._replace(heals=True)
        logs = self._attempt(patient)
        if not logs.pop(APPLIED):
            retries = max(retries, _RETRIES if isinstance(rule, Adaptive) else _CLASSIC_RETRIES)
            news: list[str] = []
            logs = self._treat(patient, rule, retries, news) or logs
            state = patient.state
            logs |= zip(SCALER_LOGS, (state.scale, state.skipped), strict=True)
            for message in news:  # Only now, in case warnings are errors.
                step = state.applied + state.skipped
                warnings.warn(f"Step {step:,}: {message}", RuntimeWarning, stacklevel=3)
        return logs | {HEALED: self._watch.healed_steps}

    def _attempt(self, patient: Patient) -> Logs:
        most = MOST_PIECES if self.plan.layers and patient.can_split and patient.is_alone else 1
        logs, self._pieces = in_pieces(lambda n: patient.attempt(pieces=n), self._pieces, most)
        return logs

    def _retried(self, patient: Patient, rule: Rule, retries: int) -> Logs | None:
        for _ in range(retries):
            if not machine.can_retry(state := patient.state):
                break
            patient.state = machine.begin_retry(HOST, rule, state)
            if (logs := self._attempt(patient)).pop(APPLIED):
                return logs
        return None

    def _treat(self, patient: Patient, rule: Rule, retries: int, news: list[str]) -> Logs | None:
        """The logs of the attempt that was applied, if any was."""
        skipped = patient.state
        if logs := self._retried(patient, rule, retries):
            return logs
        # The scale was not at fault, so it goes back to where one skip leaves it.
        patient.state = skipped = skipped._replace(retried=patient.state.retried)
        reasons, counts = zip(*patient.gather(self._check(patient)), strict=True)
        if reason := next(filter(None, reasons), None):
            self._once(news, "the batch was skipped, because it fails in float32 too.", reason)
            return None
        before, pieces = machine.without_last_skip(HOST, skipped), max(counts)
        if report := self._repaired(patient, pieces, news):
            high = report.scale_window[1] / 2 if report.scale_window else before.scale
            patient.state = machine.adopt(rule, before._replace(scale=min(before.scale, high)))
            logs = self._attempt(patient)
            logs = logs if logs.pop(APPLIED) else self._retried(patient, rule, retries)
        if logs := logs or self._in_float32(patient, before, pieces, news):
            self._watch.healed_steps += 1
        else:
            patient.state = skipped
        return logs

    def _once(self, news: list[str], message: str, detail: str = "") -> None:
        if message not in self._told:
            self._told.add(message)
            news.append(f"{message} {detail} No layer was changed for it. This is said once.")

    def _check(self, patient: Patient) -> tuple[str | None, int]:
        """Why float32 fails too, and in how many pieces it fits. In doubt, its step will tell."""
        try:
            return in_pieces(functools.partial(patients.why_float32_fails, patient), self._pieces)
        except Exception:
            return None, self._pieces

    def _repaired(self, patient: Patient, pieces: int, news: list[str]) -> Report | None:
        # After searches that came to nothing, the next ones come ever more seldom.
        if self._unplanned not in (0, *(4**power for power in range(16))):
            return None
        reports = [r for r in patients.diagnoses(patient, pieces) if r.float32_layers]
        plan = functools.reduce(operator.or_, (report.plan() for report in reports), self.plan)
        if not (added := [path for path in plan.layers if path not in self.plan.layers]):
            return None
        patient.repair(plan)
        self.plan, self._unplanned = plan, 0
        rest = len(added) - _LAYERS_TOLD
        layers = printable(", ".join(added[:_LAYERS_TOLD])) + f" and {rest} more" * (rest > 0)
        share = min(report.float16_share or 0.0 for report in reports)
        news.append(
            f"halfstep repaired the model. {patients.in_a_line(reports[0])} Kept in float32 from "
            f"now on: {layers}. {share:.0%} of the multiply-adds are still in float16."
        )
        return reports[0]

    def _in_float32(
        self, patient: Patient, before: State, pieces: int, news: list[str]
    ) -> Logs | None:
        def attempt(count: int) -> Logs:
            patient.state = before._replace(scale=1.0)
            return patient.attempt(float32=True, pieces=count)

        try:
            logs = in_pieces(
                attempt, pieces, MOST_PIECES if patient.can_split and patient.is_alone else 1
            )[0]
        except Exception as error:
            if not is_out_of_memory(error) or not patient.is_alone:
                raise
            self._once(news, "the batch was skipped, because float32 runs out of memory on it.")
            return None
        if not logs.pop(APPLIED):
            self._once(news, "the batch was skipped, because it fails in float32 too.")
            return None
        patient.state = machine.after_float32_step(HOST, before)
        self._unplanned += 1
        if self._unplanned == _MANY_UNPLANNED:
            news.append(
                f"float16 has failed on {_MANY_UNPLANNED} batches for which no plan of float32 "
                "layers was found. They were applied in float32, so none is lost, but each takes "
                f"several steps' time. Run {self._watch.advice.diagnose} on one to see why."
            )
        return logs

    def state_dict(self) -> dict[str, Any]:
        counts = {HEALED: self._watch.healed_steps, "unplanned": self._unplanned}
        return formats.HEALING.write(
            {"plan": self.plan.to_dict(), "pieces": self._pieces, **counts}
        )

    def load_state_dict(
        self, stored: formats.Stored | None, repair: Callable[[Plan], object]
    ) -> None:
        """Repairs that were made after the checkpoint stay. With none, the counts start over."""
        content = formats.HEALING.read(stored or Healer(StallMonitor()).state_dict())
        plan = Plan.from_dict(content["plan"]) | self.plan
        if {*plan.layers} != {*self.plan.layers}:
            repair(plan)
        self._watch.healed_steps, self._unplanned = content[HEALED], content["unplanned"]
        self.plan, self._pieces = plan, max(self._pieces, content["pieces"])


def to_bytes(stored: formats.Stored, size: int = 0) -> np.ndarray:
    """For a checkpoint that holds only arrays, and perhaps only ones of a fixed size."""
    packed = zlib.compress(json.dumps(stored).encode())
    if 0 < size < len(packed):
        raise ValueError(
            f"The plan takes {len(packed)} bytes, and a checkpoint has room for {size}."
        )
    return np.frombuffer(packed.ljust(size, b"\0"), np.uint8).copy()


def from_bytes(array: Tensor) -> formats.Stored:
    try:
        return json.loads(zlib.decompressobj().decompress(np.asarray(array, np.uint8).tobytes()))
    except (zlib.error, ValueError) as error:
        raise ValueError("The checkpoint's record of repairs is damaged.") from error
