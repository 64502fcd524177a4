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
    """If the two models share a part, such as a backbone, the plan with its paths in `theirs`."""
    ours = plan.structure
    if not ours or not plan.layers or _kinds(ours) == _kinds(theirs):
        return plan
    wrapped = _only_part_like(ours, theirs)
    if wrapped is not None:
        return _moved(plan, ours, wrapped, theirs)
    taken_out = _only_part_like(theirs, ours)
    if taken_out is not None:
        return _moved(plan, taken_out, theirs, theirs)
    outer = plan.layers[0].partition("/")[0]
    part = tuple(entry for entry in ours if placing.is_within(entry[0], outer))
    is_all_in_one_block = len(part) > 1 and dict(part).keys() >= set(plan.layers)
    shared = _only_part_like(part, theirs) if is_all_in_one_block else None
    return plan if shared is None else _moved(plan, part, shared, theirs)


def _kinds(structure: Structure) -> list[str]:
    return [kind for _, kind in structure]


def _moved(plan: Plan, source: Structure, target: Structure, whole: Structure) -> Plan:
    """Give `target`, a part of `whole`, the treatments of `source`. Other layers stay behind."""
    treatments = plan.treatments
    pairs = zip(source, target, strict=True)
    return Plan.of(
        {new: treatments[old] for (old, _), (new, _) in pairs if old in treatments}, whole
    )


def _only_part_like(whole: Structure, larger: Structure) -> Structure | None:
    """The layer of `larger`, with all inside it, that has the same classes in the same order."""
    kinds = _kinds(whole)
    found = []
    for start in range(len(larger) - len(whole) + 1):
        outer, kind = larger[start]
        if outer == ROOT or kind != kinds[0]:
            continue
        part = larger[start : start + len(whole) + 1]
        part = tuple(entry for entry in part if placing.is_within(entry[0], outer))
        if _kinds(part) == kinds:
            found.append(part)
    return found[0] if len(found) == 1 else None


def _as_paths(names: tuple[str, ...], structure: Structure) -> tuple[str, ...]:
    """A layer can also go by its name alone or by the end of its path, if no other has that."""
    paths_by_ending = collections.defaultdict(list)
    for path, _ in structure:
        parts = path.rstrip("'").split("/")  # Namesakes in one block differ only by that.
        for start in range(len(parts)):
            paths_by_ending["/".join(parts[start:])].append(path)
    paths = []
    for name in names:
        matches = paths_by_ending[name]
        paths.append(matches[0] if len(matches) == 1 else name)
    return tuple(paths)


def in_lasting_names(plan: Plan, model: keras.Model) -> Plan | None:
    """The model's plan as a user would write it, or `None` if no such one is the same.

    It names a block in place of its layers, and uses no name that another process would change.
    """
    treatments = plan.treatments
    endings: dict[str | None, str] = {}  # Of each path, after the last automatic name in it.
    named = {}
    for path, parent, layer in _layers.walk(model):
        if parent is None:
            endings[path] = ROOT
        elif _has_automatic_name(layer):
            endings[path] = ""
        elif parent == ROOT or not endings[parent]:
            endings[path] = path.rpartition("/")[2]
        else:
            endings[path] = f"{endings[parent]}/{path.rpartition('/')[2]}"
        if path in treatments and treatments[path] != treatments.get(parent or ""):
            named[endings[path]] = treatments[path]
    short = Plan.of(named)
    if not set(_as_paths(short.layers, plan.structure)) <= set(treatments):
        return None
    return short if located(short, model).treatments == treatments else None


def _has_automatic_name(layer: keras.Layer) -> bool:
    """Such as "dense" or "dense_3", which depends on how many were made before it."""
    stem = re.sub(r"_\d+$", "", layer.name).replace("_", "")
    return stem == type(layer).__name__.lower().replace("_", "")
