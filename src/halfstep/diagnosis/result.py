"""What a diagnosis found, as plain data."""

import dataclasses
from collections.abc import Sequence

from halfstep.diagnosis.findings import FIXES, TITLES, Finding
from halfstep.diagnosis.plan import Plan, Structure

IMPRECISE = 0.1  # A model in which nothing fails is not called healthy from this error on.


@dataclasses.dataclass(frozen=True)
class LayerRange:
    """The typical (root mean square) and largest size of a layer's output, and of its gradient."""

    path: str
    kind: str
    typical: float
    peak: float
    gradient_typical: float
    gradient_peak: float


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
    rescaled_layers: list[str] = dataclasses.field(default_factory=list)

    def __setstate__(self, stored: dict[str, object]) -> None:
        """Read a pickle, which may be from before layers could be rescaled."""
        vars(self).update({"rescaled_layers": [], **stored})

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.findings

    @property
    def culprits(self) -> list[str]:
        """The layers where trouble starts, in forward order; failing that, those near the limit."""
        layers = [finding.layer for finding in self._main_findings if finding.layer is not None]
        return list(dict.fromkeys(layers))

    @property
    def verdict(self) -> str:
        """What is wrong, in one line."""
        if self.ok:
            return self._verdict_without_findings()
        first = self._main_findings[0]
        if any(finding.kind == "needs_digits" for finding in self.findings):
            first = dataclasses.replace(first, kind="needs_digits")
        title = TITLES[first.kind]
        place = f" in {first.layer}" if first.layer else ""
        others = len(self.culprits) - 1
        if self.at_risk:
            risk = title.lower() + place
            if others > 0:
                risk += f" and {others} more {_layer_or_layers(others)}"
            return f"At risk: float16 works on this data, but may not on other data ({risk})."
        if others > 0:
            return f"{title}{place}, and trouble in {others} more {_layer_or_layers(others)}."
        return f"{title}{place}."

    @property
    def fix(self) -> str:
        """What to do about it."""
        if self.ok:
            return self._fix_without_findings()
        if self.float32_layers:
            remedy = self._remedy()
            opening = f"To be safe, {remedy}" if self.at_risk else remedy.capitalize()
            target = "model" if self.structure else "loss_fn"
            return (
                f"{opening}, which was run and works: {target} = halfstep.repair({target}, report)"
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
        return Plan(tuple(self.float32_layers), self.structure, tuple(self.rescaled_layers))

    def plan_for(self, structure: Sequence[tuple[str, str]]) -> list[str]:
        """The plan's paths in a model with that structure, whose automatic names may differ."""
        return list(self.plan().located_in(tuple(structure)).layers)

    def _remedy(self) -> str:
        rescaled = len(self.rescaled_layers)
        wide = len(self.float32_layers) - rescaled
        actions = []
        if rescaled:
            actions.append(f"rescale {rescaled} {_layer_or_layers(rescaled)}")
        if wide:
            actions.append(f"keep {wide} {_layer_or_layers(wide)} in float32")
        return " and ".join(actions)

    @property
    def _main_findings(self) -> list[Finding]:
        """Being near the limit counts only if nothing else was found."""
        others = [finding for finding in self.findings if finding.kind != "near_limit"]
        return others or list(self.findings)

    @property
    def _error(self) -> float:
        return self.gradient_error or self.output_error or 0.0

    def _verdict_without_findings(self) -> str:
        if self.float16_share == 0:
            return "Nothing was found, but no product in this model runs in float16."
        if self._error > IMPRECISE:
            what = "gradients" if self.gradient_error else "outputs"
            return (
                f"No layer fails, but rounding adds up: {what} are {self._error:.0%} from "
                "float32's."
            )
        return "Healthy: this model fits float16 on this data."

    def _fix_without_findings(self) -> str:
        if self._error > IMPRECISE:
            return (
                "The error builds up across the model, and no small set of float32 layers was "
                "found that removes it. The model magnifies any rounding, as BatchNorm does on "
                "tiny batches. Diagnose with the batch size that you train with. If the error "
                "stays, compare a short run with float32."
            )
        if self.output_error is not None:  # It has no loss.
            return "Nothing to repair."
        return "Nothing to repair. Train with a loss scaler, unless the model has full_range."


def _layer_or_layers(count: int) -> str:
    return "layer" if count == 1 else "layers"
