"""Which layers are taken out of plain float16, and how each of them is treated."""

import dataclasses
import difflib
import enum
import json
from collections.abc import Mapping
from typing import Any

from halfstep._text import printable
from halfstep.core import formats
from halfstep.diagnosis import placing, plan_checks
from halfstep.diagnosis.placing import ROOT, Structure


class Treatment(enum.IntEnum):
    """How a layer computes, from the cheapest way to the most exact."""

    AS_IT_IS = 0
    """As autocast or its dtype policy says."""

    RESCALED = 1
    """Products in float16, each scaled by its own operands, and all other values in float32."""

    FLOAT32 = 2
    """Everything in float32."""


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Which of a model's layers are repaired, and how. `halfstep.repair` applies it.

    It is a value, which can be compared, stored, merged with `|` and applied again.

    Attributes:
        layers: The paths of all the layers whose values are kept in float32.
        structure: That of the model it was made for, by which it finds its place in another.
        rescaled_layers: Those of `layers` whose products stay in float16.
    """

    layers: tuple[str, ...] = ()
    structure: Structure = ()
    rescaled_layers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        layers = plan_checks.names("layers", self.layers)
        rescaled = plan_checks.names("rescaled_layers", self.rescaled_layers)
        strays = sorted(set(rescaled) - set(layers))
        if strays:
            raise plan_checks.malformed("each of `rescaled_layers` must be in `layers`", strays)
        structure = plan_checks.structure(self.structure)
        vars(self).update(layers=layers, rescaled_layers=rescaled, structure=structure)

    def __repr__(self) -> str:
        return f"Plan(layers={self.layers!r}, rescaled_layers={self.rescaled_layers!r})"

    def to_json(self) -> str:
        """The plan as JSON."""
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Read what `to_json` wrote. Given bytes, it finds their encoding.

        Raises:
            ValueError: If it is malformed, or over the limits on a plan's size.
        """
        return cls.from_dict(plan_checks.parsed(text, "a halfstep plan"))

    @classmethod
    def of(cls, treatments: Mapping[str, Treatment], structure: Structure = ()) -> "Plan":
        """The plan that gives each of those paths its treatment."""
        layers = [path for path in treatments if treatments[path] != Treatment.AS_IT_IS]
        rescaled = [path for path in layers if treatments[path] == Treatment.RESCALED]
        return cls(tuple(layers), structure, tuple(rescaled))

    @property
    def treatments(self) -> dict[str, Treatment]:
        """The treatment of each of `layers`."""
        treatments = dict.fromkeys(self.layers, Treatment.FLOAT32)
        return treatments | dict.fromkeys(self.rescaled_layers, Treatment.RESCALED)

    def located_in(self, structure: Structure) -> "Plan":
        """The plan for a model with that structure, whose automatic names may differ.

        Raises:
            ValueError: If that model has no place for one of the layers.
        """
        paths = []
        places = placing.places(self.layers, self.structure, structure)
        for path, place in zip(self.layers, places, strict=True):
            fits_any_model = path == ROOT and path in self.rescaled_layers
            if place is None and not fits_any_model:
                raise ValueError(self._no_place_for(path, dict(structure)))
            paths.append(place or ROOT)
        return self.renamed(tuple(paths), structure)

    def renamed(self, paths: tuple[str, ...], structure: Structure) -> "Plan":
        """The same treatments, for a model in which `layers` have those paths."""
        treatments: dict[str, Treatment] = {}
        for path, treatment in zip(paths, self.treatments.values(), strict=True):
            treatments[path] = max(treatment, treatments.get(path, Treatment.AS_IT_IS))
        return Plan.of(treatments, structure)

    def __or__(self, other: "Plan") -> "Plan":
        """The layers of both, each with the stronger of its treatments.

        They come in the model's order, so that ranks agree however they merge.
        """
        if not isinstance(other, Plan):
            return NotImplemented
        structure = self.structure or other.structure
        if self.structure and other.structure:
            other = other.located_in(structure)
        wanted = self.treatments
        for path, treatment in other.treatments.items():
            wanted[path] = max(treatment, wanted.get(path, Treatment.AS_IT_IS))
        order = {path: index for index, (path, _) in enumerate(structure)}
        layers = sorted(wanted, key=lambda path: (order.get(path, 0), path))
        return Plan.of({path: wanted[path] for path in layers}, structure)

    def to_dict(self) -> dict[str, Any]:
        """The plan in its stored format, which JSON can hold."""
        if not self.rescaled_layers:  # Then earlier releases can read it too.
            return {"version": 1, "layers": self.layers, "structure": self.structure}
        return formats.PLAN.write(dataclasses.asdict(self))

    @classmethod
    def from_dict(cls, stored: object) -> "Plan":
        """Read what `to_dict` wrote, in this release or an earlier one."""
        if not isinstance(stored, Mapping):
            raise plan_checks.malformed("it must be an object with `layers`", stored)
        if "findings" in stored:
            raise ValueError("This is a report, and no plan. Read it with Report.from_json.")
        content = formats.PLAN.read(stored)
        for entry in ("layers", "structure", "rescaled_layers"):
            if entry not in content:
                raise plan_checks.malformed(f"it must have `{entry}`", list(stored))
        return cls(content["layers"], content["structure"], content["rescaled_layers"])

    def _no_place_for(self, path: str, theirs: dict[str, str]) -> str:
        """The message for a layer that the model lacks."""
        if self.structure:
            kind = printable(dict(self.structure).get(path, "layer"))
            return (
                f"The plan is for another model: this one has no {kind} at {path!r}. Run "
                "halfstep.diagnose on this model."
            )
        message = f"This model has no layer {path!r}."
        close = difflib.get_close_matches(path, theirs)
        if close:
            message += f" Did you mean {' or '.join(map(repr, close))}?"
        return message


ALL_RESCALED = Plan.of({ROOT: Treatment.RESCALED})
"""What `full_range` applies, where a layer's treatment reaches the layers inside it."""
