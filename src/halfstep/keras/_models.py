"""All the models that a step runs, as one tree of layers with one plan."""

import contextlib
from collections.abc import Iterator

import keras

from halfstep.diagnosis.plan import ROOT, Plan, Structure, Treatment
from halfstep.keras import _compat, _compiled, _layers, _policies, _precision, _treatments
from halfstep.step.repeatable import Undo


class Models:
    """A model, with those that its step runs and it does not hold, such as a network in its loss.

    Each of the others counts as a layer of the first. A repair of it belongs to itself.
    """

    def __init__(self, main: keras.Model) -> None:
        self.main = main
        self._others: dict[str, keras.Layer] = {}  # By path.

    @property
    def each(self) -> list[keras.Layer]:
        """The first, and then the others."""
        return [self.main, *self._others.values()]

    def all_layers(self) -> list[keras.Layer]:
        """Those of all the models."""
        return [layer for model in self.each for layer in _compat.all_layers(model)]

    def adopt(self, layer: keras.Layer) -> bool:
        """Add a layer that the step was seen to call, if it has weights and uses float16."""
        if not (layer.built and layer.weights and _policies.uses_float16(layer)):
            return False
        taken = {path for path, _, _ in self.walk()}
        path = layer.name
        while path in taken:
            path += "'"
        self._others[path] = layer
        return True

    def walk(self) -> Iterator[tuple[str, str | None, keras.Layer]]:
        """As `_layers.walk`. A layer that two models share goes by its path in the first."""
        seen = set()
        for path, parent, layer in _layers.walk(self.main):
            seen.add(id(layer))
            yield path, parent, layer
        for root, model in self._others.items():
            for path, parent, layer in _layers.walk(model):
                if id(layer) not in seen:
                    seen.add(id(layer))
                    yield _under(root, path), _under(root, parent) if parent else ROOT, layer

    def _structure(self) -> Structure:
        return tuple((path, type(layer).__name__) for path, _, layer in self.walk())

    def plan(self) -> Plan:
        """The layers that have a treatment now."""
        treatments = {path: _treatments.of(layer) for path, _, layer in self.walk()}
        return Plan.of(treatments, self._structure())

    def plan_with_full_range(self) -> Plan:
        """A layer's treatment does not reach those inside it, so this names them all."""
        treatments = {
            path: max(_treatments.of(layer), Treatment.RESCALED) for path, _, layer in self.walk()
        }
        return Plan.of(treatments, self._structure())

    def _parts_of(self, plan: Plan) -> Iterator[tuple[keras.Layer, dict[str, Treatment]]]:
        """Each model, with the treatments of its layers by their paths in it."""
        treatments = plan.treatments
        by_id = {
            id(layer): treatments[path] for path, _, layer in self.walk() if path in treatments
        }
        for model in self.each:
            paths = {path: id(layer) for path, _, layer in _layers.walk(model)}
            yield model, {path: by_id[paths[path]] for path in paths if paths[path] in by_id}

    def apply(self, plan: Plan) -> Undo:
        """Repair each model that the plan has a layer of. Return a function that undoes that."""
        with contextlib.ExitStack() as undo:
            for model, treatments in self._parts_of(plan):
                if not treatments:
                    continue
                if model is not self.main:  # The first one's functions were compiled with it too.
                    undo.callback(_compiled.renew_functions, self.main)
                part = Plan.of(treatments, _layers.structure(model))
                undo.callback(_precision.apply(model, part))
                if model is not self.main:
                    _compiled.renew_functions(self.main)
            return undo.pop_all().close

    @contextlib.contextmanager
    def in_precision(self, plan: Plan | None) -> Iterator[None]:
        """A block in float16 with the plan applied, or all in float32 if it is `None`."""
        with contextlib.ExitStack() as undo:
            if plan is None:
                for model in self.each:
                    undo.enter_context(_policies.in_float32(model))
            else:
                for model, treatments in self._parts_of(plan):
                    undo.enter_context(_policies.precision_kept(model))
                    _policies.use_float16(model, treatments)
            yield


def _under(root: str, path: str) -> str:
    return root if path == ROOT else f"{root}/{path}"
