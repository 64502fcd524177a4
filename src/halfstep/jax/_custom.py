"""Rebuilds a function that has its own derivative, so that the derivative is rewritten too."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from halfstep._arrays.jax import PyTree
from halfstep.jax import _compat, _operations

Walk = Callable[[Any, Sequence[jax.Array]], list[jax.Array]]
"""Evaluates a jaxpr, whose first arguments are the function's."""


def rebuilt(eqn: Any, walk: Walk) -> Callable[..., list[jax.Array]]:
    types = [v.aval for v in eqn.invars]
    floats = [index for index, v in enumerate(eqn.invars) if _operations.is_float(v)]

    def primal(*arrays: jax.Array) -> list[jax.Array]:
        return walk(_operations.body_of(eqn), arrays)

    def moving(arrays: Sequence[PyTree]) -> list[PyTree]:
        return [arrays[index] for index in floats]

    def original(arrays: Sequence[jax.Array]) -> Callable[..., list[jax.Array]]:
        def of_floats(*moved: jax.Array) -> list[jax.Array]:
            changed = dict(zip(floats, moved, strict=True))
            return _compat.bind(eqn, [changed.get(index, x) for index, x in enumerate(arrays)])

        return of_floats

    def walked(rule: Callable[..., PyTree], given: PyTree, typed: PyTree) -> PyTree:
        closed, shapes = jax.make_jaxpr(rule, return_shape=True)(*typed)
        return jax.tree.unflatten(jax.tree.structure(shapes), walk(closed, jax.tree.leaves(given)))

    def jvp(arrays: PyTree, tangents: PyTree) -> PyTree:
        def rule(arrays: PyTree, tangents: PyTree) -> PyTree:
            return jax.jvp(original(arrays), moving(arrays), tangents)

        return walked(rule, (arrays, moving(tangents)), (types, moving(types)))

    def backward(arrays: PyTree, cotangents: PyTree) -> PyTree:
        """It runs the forward rule again, which spares carrying its residuals in another dtype."""

        def rule(arrays: PyTree, cotangents: PyTree) -> PyTree:
            return jax.vjp(original(arrays), *moving(arrays))[1](cotangents)

        typed = types, [v.aval.to_tangent_aval() for v in eqn.outvars]
        found = dict(zip(floats, walked(rule, (arrays, cotangents), typed), strict=True))
        return tuple(map(found.get, range(len(types))))

    if "jvp" in eqn.primitive.name:
        (with_jvp := jax.custom_jvp(primal)).defjvp(jvp)
        return with_jvp
    (with_vjp := jax.custom_vjp(primal)).defvjp(lambda *arrays: (primal(*arrays), arrays), backward)
    return with_vjp
