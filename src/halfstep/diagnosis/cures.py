"""What to keep in float32 for a fault: the layer, then what feeds it, then what encloses it."""

import itertools
from collections.abc import Collection, Iterator

from halfstep.diagnosis.forward import Forward, Origin
from halfstep.diagnosis.trace import LOSS, ROOT, Probe


class Cures:
    def __init__(self, probe: Probe) -> None:
        self._layers, self._inherit = probe.layers, probe.pins_inherit

    def inside(self, paths: Collection[str]) -> set[str]:
        """These layers, with all those inside them."""
        found = set(paths)
        for path, layer in self._layers.items():
            if layer.parent in found:
                found.add(path)
        return found

    def reach(self, plan: Collection[str]) -> set[str]:
        """The layers that a plan keeps in float32."""
        return self.inside(plan) if self._inherit else set(plan)

    def shortest(self, plan: Collection[str]) -> set[str]:
        """The same plan, without the layers that it covers anyway."""
        covered = self.inside(plan) if self._inherit else set()
        return {path for path in plan if self._layers[path].parent not in covered}

    def next(self, forward: Forward, origin: Origin, failed: Collection[str]) -> set[str]:
        """The smallest cure that goes beyond the plan that failed, or nothing if there is none."""
        tried = self.reach(failed)
        return next((cure for cure in self.ladder(forward, origin) if not cure <= tried), set())

    def ladder(self, forward: Forward, origin: Origin) -> Iterator[set[str]]:
        yield from self.local(forward, origin)
        path: str | None = origin.path
        while path not in (ROOT, LOSS, None):
            yield self.inside({path := self._layers[path].parent or ROOT})
        yield self.inside({ROOT})

    def local(self, forward: Forward, origin: Origin) -> Iterator[set[str]]:
        yield set(origin.route)
        path, producers = origin.path, forward.producers(origin)
        if path in (ROOT, LOSS) and origin.between:
            own = {ROOT} if path == ROOT and self._layers[ROOT].casts_inputs else set()
            yield set(producers[:1])
            yield own | set(producers[:2])
            yield from map(own.union, self._back_to_weights(producers))
            return
        if origin.between and origin.kind != "raises":
            yield set(producers[:1])  # Arithmetic follows its operands' dtype.
        yield (own := self.inside({path}))
        yield from map(own.union, self._back_to_weights(forward.feeders(origin)))

    def _back_to_weights(self, leaves: list[str]) -> Iterator[set[str]]:
        """Runs of these leaves that end at the first with a product, and at the second."""
        ends = (
            i for i, p in enumerate(leaves, 1) if any(len(s) > 1 for s in self._layers[p].shapes)
        )
        for end in itertools.islice(itertools.chain(ends, [len(leaves)]), 2):
            yield set(leaves[:end])
