"""Which layers stay in float32."""

import dataclasses
import difflib
from collections.abc import Iterator
from typing import Any, TypeAlias

from halfstep.core import formats
from halfstep.diagnosis.trace import ROOT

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
        for paths in (self.layers, *self._moved(theirs, ours)):
            pairs = zip(self.layers, paths, strict=True)
            if all(
                new in theirs and ours.get(old, theirs[new]) == theirs[new] for old, new in pairs
            ):
                return Plan(paths, structure)
        path = next(
            p for p in self.layers if p not in theirs or ours.get(p, theirs[p]) != theirs[p]
        )
        if not ours:
            close = difflib.get_close_matches(path, theirs)
            hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise ValueError(f"This model has no layer {path!r}.{hint}")
        raise ValueError(
            f"The plan is for another model: this one has no {ours.get(path, 'layer')} at "
            f"{path!r}. Run halfstep.diagnose on this model."
        )

    def _moved(self, theirs: dict[str, str], ours: dict[str, str]) -> Iterator[tuple[str, ...]]:
        """The paths, if the model has since been wrapped in another, as by PEFT, or taken out."""
        for outer, kind in theirs.items():
            if kind == ours.get(ROOT) or (not ours and outer == "base_model.model"):
                for mark in "./":
                    yield tuple(outer if p == ROOT else outer + mark + p for p in self.layers)
        for outer, kind in ours.items():
            if kind == theirs.get(ROOT) and all(path.startswith(outer) for path in self.layers):
                yield tuple(path[len(outer) + 1 :] or ROOT for path in self.layers)

    def __or__(self, other: "Plan") -> "Plan":
        """The layers of both, in the model's order, so that ranks agree however they merge."""
        structure = self.structure or other.structure
        if self.structure and other.structure:
            other = other.located_in(structure)
        wanted = {*self.layers, *other.layers}
        order = {path: index for index, (path, _) in enumerate(structure)}
        return Plan(tuple(sorted(wanted, key=lambda path: (order.get(path, 0), path))), structure)

    def to_dict(self) -> dict[str, Any]:
        return formats.PLAN.write(dataclasses.asdict(self))

    @classmethod
    def from_dict(cls, stored: formats.Stored) -> "Plan":
        content = formats.PLAN.read(stored)
        return cls(tuple(content["layers"]), tuple(map(tuple, content["structure"])))
