"""Finds a layer's twins: the layers that play the same role in other blocks.

What overflows in one block on this batch may overflow in the next block on another. A role is a key
such as "the second Linear in an MLP". A layer can have several, and twins share at least one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from halfstep.diagnosis.trace import Layer

# A run is a layer and so many neighbours on one side. It has to hold so many kinds of layer.
_NEIGHBOURS = 3
_LEAST_KINDS = 3


class _NumberedName(NamedTuple):
    """A name such as "block1_in", taken apart into "block#_in" and "1"."""

    template: str
    number: str


def with_twins(layers: dict[str, Layer], paths: Iterable[str]) -> set[str]:
    """These layers, and all that share a role with one of them."""
    roles = _roles_by_path(layers)
    given = set(paths)
    wanted = {role for path in given for role in roles.get(path, ())}
    return given | {path for path, own in roles.items() if own & wanted}


def grouped(layers: dict[str, Layer], paths: set[str]) -> list[set[str]]:
    """These layers in sets of twins, in the model's order."""
    groups: list[set[str]] = []
    for path in layers:
        if path in paths and not any(path in group for group in groups):
            groups.append(with_twins(layers, {path}) & paths)
    return groups


def _roles_by_path(layers: dict[str, Layer]) -> dict[str, set[Hashable]]:
    children: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers.values():
        if layer.parent is not None:
            children[layer.parent].append(layer)
    roles: dict[str, set[Hashable]] = defaultdict(set)
    for parent, siblings in children.items():
        for find_roles in (_roles_by_slot, _roles_by_name, _roles_by_neighbours):
            for path, role in find_roles(layers[parent], siblings):
                roles[path].add(role)
    return roles


def _roles_by_slot(parent: Layer, siblings: list[Layer]) -> Iterator[tuple[str, Hashable]]:
    """Such as the second `Linear` in blocks of one class, or in lists of the same kinds."""
    block = tuple(layer.kind for layer in siblings) if parent.is_list else parent.kind
    seen = Counter[str]()
    for layer in siblings:
        yield layer.path, (block, layer.kind, seen[layer.kind])
        seen[layer.kind] += 1


def _roles_by_name(parent: Layer, siblings: list[Layer]) -> Iterator[tuple[str, Hashable]]:
    """For blocks laid out flat, and told by their names: "block1_in", "block1_out", "block2_in"."""
    names = [_numbered_name(layer) for layer in siblings]
    templates_by_number = defaultdict(set)
    for name in names:
        if name is not None:
            templates_by_number[name.number].add(name.template)
    for layer, name in zip(siblings, names, strict=True):
        # A number stands for a block only if several layers share it.
        if name is not None and len(templates_by_number[name.number]) > 1:
            yield layer.path, (parent.path, layer.kind, name.template)


def _roles_by_neighbours(parent: Layer, siblings: list[Layer]) -> Iterator[tuple[str, Hashable]]:
    """For blocks laid out flat in a list, and told by a varied run of layers that recurs."""
    if not parent.is_list:
        return
    looks = [(layer.kind, layer.shapes) for layer in siblings]
    for index, layer in enumerate(siblings):
        for side, start in (("before", index - _NEIGHBOURS), ("after", index)):
            if start < 0:
                continue
            run = tuple(looks[start : start + _NEIGHBOURS + 1])
            if len({kind for kind, _ in run}) >= _LEAST_KINDS:
                yield layer.path, (parent.path, side, run)


def _numbered_name(layer: Layer) -> _NumberedName | None:
    """The layer's name taken apart at its first number, if the user chose one that has a number."""
    match = re.fullmatch(r"(\D*)(\d+)(.*)", layer.name)
    is_automatic = re.sub(r"_\d+$|_", "", layer.name).lower() == layer.kind.lower()
    if not match or is_automatic or layer.name.isdigit():
        return None
    before, number, after = match.groups()
    return _NumberedName(f"{before}#{after}", number)
