"""Which layers stay in float32."""

import dataclasses
from typing import Any, TypeAlias

from halfstep.core import formats

Structure: TypeAlias = tuple[tuple[str, str], ...]
"""The path and class name of every layer in a model, parents first."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """A value that can be compared, stored, merged, sent to other ranks and applied again.

    Attributes:
        layers: The paths of the layers to keep in float32.
        structure: That of the model it was made for, by which it finds its place in another.
    """

    layers: tuple[str, ...] = ()
    structure: Structure = ()

    def located_in(self, structure: Structure) -> "Plan":
        """The plan for a model with that structure, whose automatic names may differ."""
        theirs, ours = dict(structure), dict(self.structure)
        if theirs != ours and list(theirs.values()) == list(ours.values()):
            renamed = dict(zip(ours, theirs, strict=True))
            return Plan(tuple(renamed[path] for path in self.layers), structure)
        for path in self.layers:
            if path not in theirs or theirs[path] != ours.get(path, theirs[path]):
                raise ValueError(
                    f"The plan is for another model: this one has no {ours.get(path, 'layer')} at "
                    f"{path!r}. Run halfstep.diagnose on this model."
                )
        return Plan(self.layers, structure)

    def __or__(self, other: "Plan") -> "Plan":
        """The layers of both, in the model's order, so that ranks agree however they merge."""
        structure = self.structure or other.structure
        wanted = {*self.layers, *(other.located_in(structure) if structure else other).layers}
        order = {path: index for index, (path, _) in enumerate(structure)}
        return Plan(tuple(sorted(wanted, key=lambda path: (order.get(path, 0), path))), structure)

    def to_dict(self) -> dict[str, Any]:
        return formats.PLAN.write(dataclasses.asdict(self))

    @classmethod
    def from_dict(cls, stored: formats.Stored) -> "Plan":
        content = formats.PLAN.read(stored)
        return cls(tuple(content["layers"]), tuple(map(tuple, content["structure"])))
