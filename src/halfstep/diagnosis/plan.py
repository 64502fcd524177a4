"""Which layers are taken out of plain float16, and how each of them is treated."""

import dataclasses
import difflib
import enum
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from halfstep.core import formats

ROOT = "<model>"
"""The path of the outermost layer."""

Structure: TypeAlias = tuple[tuple[str, str], ...]
"""The path and class name of every layer in a model, parents first."""

_SEPARATORS = (".", "/")  # Between the parts of a path, in PyTorch and in Keras.
_PEFT_BASE_MODEL = "base_model.model"


class Treatment(enum.IntEnum):
    """How a layer computes, from the cheapest way to the most exact."""

    AS_IT_IS = 0
    """As autocast or its dtype policy says."""

    RESCALED = 1
    """Products in float16, each scaled by its own operands, and all other values in float32."""

    FLOAT32 = 2
    """Everything in float32."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """A value that can be compared, stored, merged, sent to other ranks and applied again.

    Attributes:
        layers: The paths of all the layers whose values are kept in float32.
        structure: That of the model it was made for, by which it finds its place in another.
        rescaled_layers: Those of `layers` whose products stay in float16.
    """

    layers: tuple[str, ...] = ()
    structure: Structure = ()
    rescaled_layers: tuple[str, ...] = ()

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
        ours = dict(self.structure)
        theirs = dict(structure)
        differs_only_in_names = theirs != ours and list(theirs.values()) == list(ours.values())
        if differs_only_in_names:
            renamed = dict(zip(ours, theirs, strict=True))
            return self.renamed(tuple(renamed[path] for path in self.layers), structure)

        def fits(our_path: str, their_path: str) -> bool:
            if their_path not in theirs:
                return False
            return our_path not in ours or ours[our_path] == theirs[their_path]

        for paths in (self.layers, *self._if_wrapped(theirs), *self._if_unwrapped(theirs)):
            if all(map(fits, self.layers, paths)):
                return self.renamed(paths, structure)
        missing = next(path for path in self.layers if not fits(path, path))
        raise ValueError(self._no_place_for(missing, theirs))

    def renamed(self, paths: tuple[str, ...], structure: Structure) -> "Plan":
        """The same treatments, for a model in which `layers` have those paths."""
        ours = self.treatments
        pairs = zip(self.layers, paths, strict=True)
        return Plan.of({new: ours[old] for old, new in pairs}, structure)

    def __or__(self, other: "Plan") -> "Plan":
        """The layers of both, each with the stronger of its treatments.

        They come in the model's order, so that ranks agree however they merge.
        """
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
    def from_dict(cls, stored: formats.Stored) -> "Plan":
        """Read what `to_dict` wrote, in this release or an earlier one."""
        content = formats.PLAN.read(stored)
        structure = tuple((path, kind) for path, kind in content["structure"])
        return cls(tuple(content["layers"]), structure, tuple(content["rescaled_layers"]))

    def _if_wrapped(self, theirs: dict[str, str]) -> Iterator[tuple[str, ...]]:
        """What the paths might be, if the model has since been put inside another, as by PEFT."""
        our_kind = dict(self.structure).get(ROOT)
        for place, kind in theirs.items():
            # A bare list of paths does not say what model it is for.
            is_pefts_base = not self.structure and place == _PEFT_BASE_MODEL
            if kind != our_kind and not is_pefts_base:
                continue
            for separator in _SEPARATORS:
                prefix = place + separator
                yield tuple(place if path == ROOT else prefix + path for path in self.layers)

    def _if_unwrapped(self, theirs: dict[str, str]) -> Iterator[tuple[str, ...]]:
        """What the paths might be, if their model was a part of ours, and was taken out."""
        for place, kind in self.structure:
            if kind == theirs.get(ROOT) and all(path.startswith(place) for path in self.layers):
                with_separator = len(place) + 1
                yield tuple(path[with_separator:] or ROOT for path in self.layers)

    def _no_place_for(self, path: str, theirs: dict[str, str]) -> str:
        """The message for a layer that the model lacks."""
        if self.structure:
            kind = dict(self.structure).get(path, "layer")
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
