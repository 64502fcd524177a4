"""The ways to save, load, copy, convert or serve a model, each a row of the table in the manual.

A module of this package has `WAYS`. It does not import halfstep at its top, since a new process
imports it to show that its files load without halfstep.
"""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

COLUMNS = ("float32", "rescaled", "full_range")


class Subject(abc.ABC):
    """A model that fails in float16 unless its `layers` are repaired."""

    layers: tuple[str, ...]
    name = "model"  # What a warning's line calls it.

    @abc.abstractmethod
    def build(self) -> Any:
        """The model, not repaired. Each call gives the same weights."""

    @abc.abstractmethod
    def output(self, model: Any) -> np.ndarray:
        """Its result in float16, on an input that is always the same."""

    @abc.abstractmethod
    def expected(self) -> np.ndarray:
        """That result in float32, computed without halfstep."""

    def repaired(self, column: str) -> Any:
        import halfstep

        if column == "full_range":
            return halfstep.full_range(self.build())
        rescaled = self.layers if column == "rescaled" else ()
        return halfstep.repair(self.build(), halfstep.Plan(self.layers, rescaled_layers=rescaled))


class Way(NamedTuple):
    """One row.

    Attributes:
        title: Its first cell in the manual.
        subject: The model that it is tried on.
        save: `save(model, folder)`. If there is no `load`, it returns the model to go on with.
        load: `load(folder)`, which returns the model. It is run in a new process.
        line: `None` if the repair stays. Otherwise the user is told, and this is the index of the
            line that applies, among those in the warning that give a model back or import halfstep.
        needs_halfstep: Whether the file cannot be loaded without it.
        expected: For a way that changes the result in float32 too, as quantizing does. It is given
            the folder, and run in this process.
    """

    title: str
    subject: Subject
    save: Callable[[Any, Path], Any]
    load: Callable[[Path], Any] | None = None
    line: int | None = None
    needs_halfstep: bool = False
    expected: Callable[[Path], np.ndarray] | None = None
