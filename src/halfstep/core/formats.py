"""Every stored format, with the upgrades that bring its earlier versions to the present one."""

import dataclasses
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Stored: TypeAlias = Mapping[str, Any]
"""A state dict, a config or a parsed file, with a "version" entry."""


@dataclasses.dataclass(frozen=True)
class Format:
    """To change a format, append an upgrade from its last version, and keep a file of that one."""

    title: str
    upgrades: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = ()

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.upgrades) + 1

    def write(self, content: Stored) -> dict[str, Any]:
        """The content, marked with its version."""
        return {"version": self.version, **content}

    def read(self, stored: Stored) -> dict[str, Any]:
        """The content, without its version, as this release would have written it."""
        content = dict(stored)
        found = content.pop("version", None)
        found = found.item() if hasattr(found, "item") else found  # Checkpoints hold 0-d arrays.
        if found not in range(1, self.version + 1):
            is_later = isinstance(found, numbers.Real) and not found <= self.version
            why = "A later release wrote it: upgrade halfstep." if is_later else "It is damaged."
            raise ValueError(
                f"{self.title} has format version {reprlib.repr(found)}, and this halfstep reads "
                f"up to version {self.version}. {why}"
            )
        for upgrade in self.upgrades[int(found) - 1 :]:
            content = upgrade(content)
        return content


def _with_empty_tallies(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 counts recent skips in bits of the state that version 1 left at zero."""
    return content


def _with_no_sign_of_a_plan(content: dict[str, Any]) -> dict[str, Any]:
    """Version 3 has the same entries, and is written only if one of them holds a plan."""
    return content


def _with_stock_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 repeats two of the rule's settings under the stock class's names."""
    return {"initial_scale": None, "dynamic_growth_steps": None, **content}


def _with_unknown_coverage(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 says what was tried, and what the plan costs."""
    figures = {"float16_share": None, "output_error": None}
    return {**figures, "batches": 0, "modes": [], "at_risk": False, **content}


def _with_nothing_rescaled(content: dict[str, Any]) -> dict[str, Any]:
    """Until layers could be rescaled, all of a plan's products were float32."""
    return {"rescaled_layers": [], **content}


def _with_no_treatments(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 adds each layer's treatment to its policy and its casting of inputs."""
    return {**content, "precision": [[*entry, "as_it_is"] for entry in content["precision"]]}


TORCH_SCALER = Format("The saved loss scaler", (_with_empty_tallies,))
KERAS_SCALER = Format("The saved loss scaler", (_with_empty_tallies,))
KERAS_OPTIMIZER = Format("The optimizer's config", (_with_stock_settings,))
KERAS_REPAIRED_LAYER = Format("The repaired layer", (_with_no_treatments,))
KERAS_TREATMENT = Format("The layer's treatment")
KERAS_PLACES = Format("The table of the layers' places")
JAX_TRAINER = Format("The trainer's state", (_with_empty_tallies, _with_no_sign_of_a_plan))
HEALING = Format("The record of repairs")
PLAN = Format("The plan", (_with_nothing_rescaled,))
REPORT = Format("The report", (_with_unknown_coverage, _with_nothing_rescaled))
