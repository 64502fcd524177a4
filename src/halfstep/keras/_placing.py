"""Finds a plan's layers in a Keras model, whose automatic names differ from process to process."""

import collections
import re

import keras

from halfstep.diagnosis import placing
from halfstep.diagnosis.plan import ROOT, Plan, Structure, Treatment
from halfstep.keras import _layers


def located(plan: Plan, model: keras.Model) -> Plan:
    """The plan, with this model's paths. One that a user wrote has no structure to go by."""
    structure = _layers.structure(model)
    if plan.structure:
        return with_names_of(structure, plan).located_in(structure)
    named = plan.renamed(_as_paths(plan.layers, structure), structure=())
    treatments = named.located_in(structure).treatments
    for path, parent, _ in _layers.walk(model):
        if parent in treatments:  # Whoever names a block means all of it.
            treatments[path] = max(treatments[parent], treatments.get(path, Treatment.AS_IT_IS))
    return Plan.of(treatments, structure)


def with_names_of(theirs: Structure, plan: Plan) -> Plan:
    """If either model is a part of the other, give that part's layers the names in `theirs`."""
    ours = plan.structure
    if not ours or len(ours) == len(theirs):
        return plan
    if len(ours) < len(theirs):
        wrapped = _only_part_like(ours, theirs)
        if wrapped is None:
            return plan
        names = dict(zip(dict(ours), dict(wrapped), strict=False))
        return plan.renamed(tuple(names.get(path, path) for path in plan.layers), theirs)
    taken_out = _only_part_like(theirs, ours)
    if taken_out is None:
        return plan
    names = dict(zip(dict(taken_out), dict(theirs), strict=False))
    # The layers around the part were left behind.
    kept = Plan.of({path: kind for path, kind in plan.treatments.items() if path in names})
    return kept.renamed(tuple(names[path] for path in kept.layers), theirs)


def _only_part_like(whole: Structure, larger: Structure) -> Structure | None:
    """The layer of `larger`, with all inside it, that has the same classes in the same order."""
    kinds = [kind for _, kind in whole]
    found = []
    for start, (outer, kind) in enumerate(larger):
        if outer == ROOT or kind != kinds[0]:
            continue
        part = larger[start : start + len(whole) + 1]
        part = tuple(entry for entry in part if placing.is_within(entry[0], outer))
        if [kind for _, kind in part] == kinds:
            found.append(part)
    return found[0] if len(found) == 1 else None


def _as_paths(names: tuple[str, ...], structure: Structure) -> tuple[str, ...]:
    """A layer can also go by its name alone or by the end of its path, if no other has that."""
    paths_by_ending = collections.defaultdict(list)
    for path, _ in structure:
        parts = path.split("/")
        for start in range(len(parts)):
            paths_by_ending["/".join(parts[start:])].append(path)
    paths = []
    for name in names:
        matches = paths_by_ending[name]
        paths.append(matches[0] if len(matches) == 1 else name)
    return tuple(paths)


def is_given_by_names(plan: Plan, model: keras.Model) -> bool:
    """Whether the paths of its layers alone would give this plan to a model that is made anew."""
    treatments = plan.treatments
    named_automatically = set()
    for path, parent, layer in _layers.walk(model):
        if parent is None:
            continue
        if parent in named_automatically or _has_automatic_name(layer):
            named_automatically.add(path)
        if treatments.get(parent, Treatment.AS_IT_IS) > treatments.get(path, Treatment.AS_IT_IS):
            return False  # The name of the block would stand for this layer too.
    return named_automatically.isdisjoint(treatments)


def _has_automatic_name(layer: keras.Layer) -> bool:
    """Such as "dense" or "dense_3", which depends on how many were made before it."""
    stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    return stem == type(layer).__name__.lower().replace("_", "")
