"""What to keep in float32 for a fault: the layer, then what feeds it, then what encloses it."""

from collections.abc import Collection, Iterator

from halfstep.diagnosis.comparison import Origin, TraceComparison
from halfstep.diagnosis.trace import LOSS, ROOT, Probe

_MOST_PRODUCTS_BACK = 2  # How far a cure follows what feeds a layer, counted in products.


class Cures:
    """The sets of layers that might cure a fault, and how a set spreads over the model's tree."""

    def __init__(self, probe: Probe) -> None:
        self._layers = probe.layers
        self._pins_inherit = probe.pins_inherit

    def with_contents(self, paths: Collection[str]) -> set[str]:
        """These layers, with all those inside them."""
        found = set(paths)
        for path, layer in self._layers.items():
            if layer.parent in found:
                found.add(path)
        return found

    def covered_by(self, plan: Collection[str]) -> set[str]:
        """The layers that a plan keeps in float32."""
        return self.with_contents(plan) if self._pins_inherit else set(plan)

    def shortest(self, plan: Collection[str]) -> set[str]:
        """The same plan, without the layers that it covers anyway."""
        if not self._pins_inherit:
            return set(plan)
        covered = self.with_contents(plan)
        return {path for path in plan if self._layers[path].parent not in covered}

    def smallest_beyond(
        self, failed: Collection[str], comparison: TraceComparison, origin: Origin
    ) -> set[str]:
        """The smallest cure that goes beyond the plan that failed, or nothing if there is none."""
        tried = self.covered_by(failed)
        for cure in self._all(comparison, origin):
            if not cure <= tried:
                return cure
        return set()

    def nearby(self, comparison: TraceComparison, origin: Origin) -> Iterator[set[str]]:
        """The cures that take in no enclosing layer, the smallest first. Some may be empty."""
        yield set(origin.route)
        producers = comparison.producers(origin)
        if origin.between and origin.path in (ROOT, LOSS):
            yield from self._for_outermost_arithmetic(origin, producers)
            return
        if origin.between and origin.kind != "raises":
            yield set(producers[:1])  # Arithmetic follows its operands' dtype.
        layer = self.with_contents({origin.path})
        yield layer
        for feeders in self._back_to_products(comparison.feeders(origin)):
            yield layer | feeders

    def _all(self, comparison: TraceComparison, origin: Origin) -> Iterator[set[str]]:
        """The nearby cures, then each enclosing layer, and last the whole model."""
        yield from self.nearby(comparison, origin)
        path = origin.path
        while path not in (ROOT, LOSS):
            path = self._layers[path].parent or ROOT
            yield self.with_contents({path})
        yield self.with_contents({ROOT})

    def _for_outermost_arithmetic(self, origin: Origin, producers: list[str]) -> Iterator[set[str]]:
        """The layer would be the whole model, so these widen one operand, then both, then more."""
        casts_down = origin.path == ROOT and self._layers[ROOT].casts_inputs
        root = {ROOT} if casts_down else set()
        yield set(producers[:1])
        yield root | set(producers[:2])
        for leaves in self._back_to_products(producers):
            yield root | leaves

    def _back_to_products(self, leaves: list[str]) -> list[set[str]]:
        """The leaves up to the first with a product, and up to the second; failing that, all."""
        runs = []
        for count, path in enumerate(leaves, start=1):
            if any(len(shape) > 1 for shape in self._layers[path].shapes):
                runs.append(set(leaves[:count]))
            if len(runs) == _MOST_PRODUCTS_BACK:
                return runs
        return [*runs, set(leaves)]
