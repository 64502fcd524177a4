"""Finds copies of a part of the model that a pass never runs, such as a moving average of it.

Such a copy is run later, to sample or to serve, and would then fail where its original did.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from halfstep.diagnosis.trace import Layer, Trace


def counterparts(layers: dict[str, Layer], traces: list[Trace]) -> dict[str, list[str]]:
    """For each layer that has any, the layers in the same place in idle copies."""
    children: dict[str, list[str]] = defaultdict(list)
    for path, layer in layers.items():
        if layer.parent is not None:
            children[layer.parent].append(path)

    ran = {event.path for trace in traces for event in trace.events}
    looks: dict[str, Hashable] = {}
    for path, layer in reversed(layers.items()):  # Those inside a layer come before it.
        looks[path] = (layer.kind, layer.shapes, tuple(looks[child] for child in children[path]))
        if path in ran and layer.parent is not None:
            ran.add(layer.parent)

    def within(path: str) -> Iterator[str]:
        yield path
        for child in children[path]:
            yield from within(child)

    originals: dict[Hashable, list[str]] = defaultdict(list)
    for path in ran & layers.keys():
        if children[path]:
            originals[looks[path]].append(path)

    found: dict[str, list[str]] = defaultdict(list)
    covered: set[str] = set()
    for path in layers:
        if path in ran or path in covered:
            continue
        for original in originals.get(looks[path], ()):
            for own, copy in zip(within(original), within(path), strict=True):
                found[own].append(copy)
                covered.add(copy)
    return found


def with_copies(paths: Collection[str], found: dict[str, list[str]]) -> set[str]:
    """The layers with their `counterparts`."""
    return {*paths, *(copy for path in paths for copy in found.get(path, ()))}
