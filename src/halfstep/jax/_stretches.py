"""Finds the activations in a jaxpr, which are computed in float32 but must not be stored so.

To store them would double a model's memory. So the cheap operations that follow a product run again
in the backward pass, which keeps only the product's result, in half precision.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend import core

from halfstep.jax import _operations
from halfstep.jax._operations import Equation

_END = 0  # Among the `id`s of a variable's readers, this stands for the jaxpr's results.


class Stretch(NamedTuple):
    """Equations that follow each other.

    Attributes:
        eqns: The equations.
        products: The results of products that these alone read. Another reader's gradient would
            be added to theirs in half precision, and the two may nearly cancel.
        operands: All else that they read from outside.
        results: What they make, and others read.
    """

    eqns: Sequence[Equation]
    products: Sequence[core.Var] = ()
    operands: Sequence[core.Var] = ()
    results: Sequence[core.Var] = ()


def one_by_one(eqns: Sequence[Equation]) -> list[Stretch]:
    """A stretch for each equation, with nothing to run again."""
    return [Stretch([eqn]) for eqn in eqns]


def with_activations(jaxpr: core.Jaxpr) -> Iterator[Stretch]:
    """All equations, in order. Those of an activation share a stretch, which has `products`."""
    readers: dict[core.Var, set[int]] = defaultdict(set)
    for eqn in jaxpr.eqns:
        for variable in _variables(eqn.invars):
            readers[variable].add(id(eqn))
    for variable in _variables(jaxpr.outvars):
        readers[variable].add(_END)
    of_products = {eqn.outvars[0] for eqn in jaxpr.eqns if _operations.is_product(eqn)}

    for is_cheap, run in itertools.groupby(jaxpr.eqns, _operations.is_cheap):
        eqns = list(run)
        inside = set(map(id, eqns))
        made = dict.fromkeys(variable for eqn in eqns for variable in eqn.outvars)
        read = dict.fromkeys(variable for eqn in eqns for variable in _variables(eqn.invars))
        products = [each for each in read if each in of_products and readers[each] <= inside]
        if is_cheap and products:
            operands = [each for each in read if each not in made and each not in products]
            results = [each for each in made if not readers[each] <= inside]
            yield Stretch(eqns, products, operands, results)
        else:
            yield from one_by_one(eqns)


def _variables(atoms: Sequence[object]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]
