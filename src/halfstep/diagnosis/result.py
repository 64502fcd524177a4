"""What a diagnosis found, as plain data."""

import dataclasses

from halfstep.diagnosis.findings import FIXES, TITLES, Finding
from halfstep.diagnosis.plan import Plan, Structure
from halfstep.diagnosis.ranges import Range

_IMPRECISE = 0.1


@dataclasses.dataclass(frozen=True)
class LayerRange:
    """The typical (root mean square) and largest size of a layer's output, and of its gradient."""

    path: str
    kind: str
    typical: float
    peak: float
    gradient_typical: float
    gradient_peak: float

    @classmethod
    def of(cls, path: str, kind: str, values: list[Range], gradients: list[Range]) -> "LayerRange":
        def span(ranges: list[Range]) -> tuple[float, float]:
            least = min((r.rms for r in ranges if r.rms), default=0.0)
            return least, max((r.peak for r in ranges), default=0.0)

        return cls(path, kind, *span(values), *span(gradients))


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The content of a `Report`, which documents the fields. Rendering reads only this."""

    findings: tuple[Finding, ...]
    float32_layers: list[str] = dataclasses.field(default_factory=list)
    scale_window: tuple[float, float] | None = None
    float32_loss: float | None = None
    float16_loss: float | None = None
    repaired_loss: float | None = None
    gradient_error: float | None = None
    layers: tuple[LayerRange, ...] = ()
    structure: Structure = ()
    notes: tuple[str, ...] = ()
    passes: int = 0
    float16_share: float | None = None
    output_error: float | None = None
    batches: int = 0
    modes: tuple[str, ...] = ()
    at_risk: bool = False

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.findings

    @property
    def culprits(self) -> list[str]:
        """The layers where trouble starts, in forward order; failing that, those near the limit."""
        failing = [f for f in self.findings if f.kind != "near_limit"] or self.findings
        return list(dict.fromkeys(f.layer for f in failing if f.layer is not None))

    @property
    def _error(self) -> float:
        return self.gradient_error or self.output_error or 0.0

    @property
    def verdict(self) -> str:
        """What is wrong, in one line."""
        if self.ok:
            if self.float16_share == 0:
                return "Nothing was found, but no product in this model runs in float16."
            if (error := self._error) > _IMPRECISE:
                what = "gradients" if self.gradient_error else "outputs"
                return (
                    f"No layer fails, but rounding adds up: {what} are {error:.0%} from float32's."
                )
            return "Healthy: this model fits float16 on this data."
        first = next((f for f in self.findings if f.kind != "near_limit"), self.findings[0])
        others = len(self.culprits) - 1
        place = f" in {first.layer}" if first.layer else ""
        more = f"{others} more layer{'s' * (others > 1)}"
        if self.at_risk:
            what = TITLES[first.kind].lower() + place + f" and {more}" * (others > 0)
            return f"At risk: float16 works on this data, but may not on other data ({what})."
        return f"{TITLES[first.kind]}{place}" + f", and trouble in {more}" * (others > 0) + "."

    @property
    def fix(self) -> str:
        """What to do about it."""
        if self.ok and self._error > _IMPRECISE:
            return (
                "No few layers are to blame: the model magnifies any rounding, as BatchNorm does "
                "on tiny batches. Diagnose with the batch size that you train with. If this stays, "
                "compare a short run with float32."
            )
        if self.ok:
            return "Nothing to repair." + " Train with a loss scaler." * (self.output_error is None)
        if self.float32_layers:
            count = len(self.float32_layers)
            keep = "To be safe, keep" if self.at_risk else "Keep"
            target = "model" if self.structure else "loss_fn"
            return (
                f"{keep} {count} layer{'s' * (count > 1)} in float32, which was run and works: "
                f"{target} = halfstep.repair({target}, report)"
            )
        for finding in self.findings:
            if finding.kind in FIXES:
                return FIXES[finding.kind]
        return (
            "No plan of float32 layers was found to work. Compute the place that is named in "
            "float32 by hand, or train in bfloat16."
        )

    def plan(self) -> Plan:
        """The plan to apply, which is empty for a healthy model."""
        if not self.ok and not self.float32_layers:
            raise ValueError(f"This report holds no repair plan. {self.verdict} {self.fix}")
        return Plan(tuple(self.float32_layers), self.structure)
