"""The public report: a result, with its forms as JSON, as a page and in a terminal."""

import dataclasses
import json
import math
from typing import Any

from rich.console import RenderableType

from halfstep.core import checks, formats
from halfstep.diagnosis import html, text
from halfstep.diagnosis.findings import Finding
from halfstep.diagnosis.result import LayerRange, Result  # Released pickles find LayerRange here.

# The fields that hold a number which may be missing, or not finite.
_FIGURES = (
    "float32_loss",
    "float16_loss",
    "repaired_loss",
    "gradient_error",
    "output_error",
    "float16_share",
)
_BYTE_ORDER_MARK = "\ufeff"


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Result):
    """What `halfstep.diagnose` found. Print it, or show it in a notebook.

    Attributes:
        findings: What is wrong, in forward order. Each has a `kind`, a `layer` and a `detail`.
        float32_layers: The verified repair plan: the layers whose values it keeps in float32.
            Empty if none is needed, or none works.
        rescaled_layers: Those of `float32_layers` whose products stay in float16.
        scale_window: The lowest and highest loss scale that work, with the plan applied.
        float32_loss: The loss in float32.
        float16_loss: The loss in float16, before any repair.
        repaired_loss: The loss in float16, with the plan applied.
        gradient_error: How far the gradients then are from float32's, estimated from samples.
        layers: Each layer's ranges in float32, in forward order.
        structure: The path and class of every layer, by which a plan finds its place.
        notes: Remarks that are not findings.
        passes: How many forward and backward passes the diagnosis took.
        float16_share: The share of the multiply-adds in products and convolutions that the plan
            leaves in float16.
        output_error: For a model with no loss, how far its outputs then are from float32's.
        batches: How many batches were tried.
        modes: In which of "training" and "evaluation" mode.
        at_risk: Whether float16 works on this data, and all that was found is a risk on other data.
    """

    def to_json(self) -> str:
        """The report as JSON. Figures that are not finite are the strings "nan" and "inf"."""
        summary = {
            "ok": self.ok,
            "verdict": self.verdict,
            "fix": self.fix,
            "culprits": self.culprits,
        }
        fields = dataclasses.asdict(self)
        for name in _FIGURES:
            if fields[name] is not None and not math.isfinite(fields[name]):
                fields[name] = str(fields[name])
        return json.dumps(formats.REPORT.write(summary | fields), indent=1, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Read what `to_json` wrote. Given bytes, it finds their encoding."""
        if isinstance(text, str):
            text = text.removeprefix(_BYTE_ORDER_MARK)
        try:
            return cls._from_stored(json.loads(text))
        except KeyError as error:
            raise ValueError(f"This is not a halfstep report: it has no {error} entry.") from error
        except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
            raise ValueError(f"This is not a halfstep report: {error}.") from error

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> "Report":
        if not isinstance(stored, dict):
            raise TypeError(f"it holds a {type(stored).__name__}, and not an object")
        if "version" not in stored:
            raise KeyError("version")
        data = formats.REPORT.read(stored)
        figures: dict[str, Any] = {name: _figure(data[name]) for name in _FIGURES}
        window = data["scale_window"]
        return cls(
            findings=tuple(Finding(**finding) for finding in data["findings"]),
            float32_layers=list(data["float32_layers"]),
            rescaled_layers=list(data["rescaled_layers"]),
            scale_window=_window(*window) if window else None,
            layers=tuple(LayerRange(**layer) for layer in data["layers"]),
            structure=tuple((path, kind) for path, kind in data["structure"]),
            notes=tuple(data["notes"]),
            passes=data["passes"],
            batches=data["batches"],
            at_risk=data["at_risk"],
            modes=tuple(data["modes"]),
            **figures,
        )

    def to_html(self) -> str:
        """The report as one self-contained page."""
        return html.render(self, whole_page=True)

    def _repr_html_(self) -> str:
        return html.render(self, whole_page=False)

    def __rich__(self) -> RenderableType:
        return text.renderable(self)

    def __repr__(self) -> str:
        return text.plain(self)


def _figure(stored: float | str | None) -> float | None:
    return None if stored is None else float(stored)


def _window(low: object, high: object) -> tuple[float, float]:
    return (
        checks.number("scale_window", low, 0, math.inf),
        checks.number("scale_window", high, 0, math.inf),
    )
