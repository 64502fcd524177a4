"""Finds the values in a jaxpr that are on their way to a product."""

from collections.abc import Sequence
from typing import TypeAlias

from jax.extend import core

from halfstep.jax import _compat, _operations
from halfstep.jax._operations import Atom, Closed, Equation

Flags: TypeAlias = tuple[bool, ...]
"""For each operand or result, whether it feeds a product. Those past the end do not."""

_RUN_THEIR_BODY_ONCE = _operations.CALLS | _operations.CHECKPOINTS | {"shard_map"}


class Feeding:
    """A variable feeds a product if it leads to one through cheap operations alone.

    The rest lead only to reductions, exponentials and results: to a norm, a softmax or a loss.
    """

    def __init__(self) -> None:
        self._cache: dict[tuple[core.Jaxpr, Flags], set[Atom]] = {}

    def variables(self, jaxpr: core.Jaxpr, results: Flags) -> set[Atom]:
        """The jaxpr's variables that feed a product, given which of its results do."""
        if (jaxpr, results) not in self._cache:
            feeding = _flagged(jaxpr.outvars, results)
            for eqn in reversed(jaxpr.eqns):
                own_results = tuple(variable in feeding for variable in eqn.outvars)
                feeding |= _flagged(eqn.invars, self._operands(eqn, own_results))
            self._cache[jaxpr, results] = feeding
        return self._cache[jaxpr, results]

    def results_of_scan_body(self, scan: Equation, results: Flags) -> Flags:
        """The flags for the results of a scan's body, whose carry also feeds the next step."""
        start, stop = _compat.scan_parts(scan)
        feeds_next_step = self._inputs(_operations.body_of(scan), results)[start:stop]
        pairs = zip(feeds_next_step, results, strict=False)
        carry = [inside or afterwards for inside, afterwards in pairs]
        return (*carry, *results[len(carry) :])

    def _inputs(self, body: Closed, results: Flags) -> Flags:
        jaxpr = _operations.opened(body)
        feeding = self.variables(jaxpr, results)
        return tuple(variable in feeding for variable in jaxpr.invars)

    def _operands(self, eqn: Equation, results: Flags) -> Flags:
        if eqn.primitive.name in _RUN_THEIR_BODY_ONCE:
            return self._inputs(_operations.body_of(eqn), results)
        if eqn.primitive.name == "scan":
            return self._inputs(_operations.body_of(eqn), self.results_of_scan_body(eqn, results))
        is_half_product = _operations.is_product(eqn) and not _operations.asks_for_float32(eqn)
        feeds = is_half_product or (any(results) and _operations.is_cheap(eqn))
        return tuple(feeds for _ in eqn.invars)


def _flagged(atoms: Sequence[Atom], flags: Flags) -> set[Atom]:
    pairs = zip(atoms, flags, strict=False)
    return {atom for atom, flag in pairs if flag and isinstance(atom, core.Var)}
