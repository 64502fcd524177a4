"""Rebuilds a function that has its own derivative, so that the derivative is rewritten too."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from halfstep._arrays.jax import PyTree
from halfstep.jax import _compat, _operations
from halfstep.jax._operations import Closed, Equation

Walk: TypeAlias = Callable[[Closed, Sequence[jax.Array]], list[jax.Array]]
"""Evaluates a jaxpr, whose first arguments are the function's."""


def rebuilt(eqn: Equation, walk: Walk) -> Callable[..., list[jax.Array]]:
    """A `custom_jvp` or `custom_vjp` like that of the equation, with `walk` running every part."""
    rules = _WalkedRules(eqn, walk)
    if eqn.primitive.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(rules.primal)
        with_jvp.defjvp(rules.jvp)
        return with_jvp
    with_vjp = jax.custom_vjp(rules.primal)
    with_vjp.defvjp(rules.forward, rules.backward, symbolic_zeros=True)
    return with_vjp


class _WalkedRules:
    """Each rule traces the original one, in the dtypes that it was written for, and walks that."""

    def __init__(self, eqn: Equation, walk: Walk) -> None:
        self._eqn = eqn
        self._walk = walk
        self._operand_types = [variable.aval for variable in eqn.invars]
        # The arrays that a `custom_vjp` closes over come first, and its rule says nothing of them.
        is_vjp = eqn.primitive.name == "custom_vjp_call"
        self._closed_over = eqn.params["num_consts"] if is_vjp else 0
        self._float_positions = [
            position
            for position, variable in enumerate(eqn.invars)
            if _operations.is_float(variable) and position >= self._closed_over
        ]

    def primal(self, *operands: jax.Array) -> list[jax.Array]:
        return self._walk(_operations.body_of(self._eqn), operands)

    def jvp(self, operands: PyTree, tangents: PyTree) -> PyTree:
        def original_rule(operands: PyTree, float_tangents: PyTree) -> PyTree:
            return jax.jvp(self._original(operands), self._floats(operands), float_tangents)

        types = (self._operand_types, self._floats(self._operand_types))
        return self._trace_and_walk(original_rule, types, (operands, self._floats(tangents)))

    def forward(self, *primals: CustomVJPPrimal) -> tuple[list[jax.Array], PyTree]:
        """The residuals are just the operands."""
        if any(primal.perturbed for primal in primals[: self._closed_over]):
            raise TypeError(
                "A `jax.custom_vjp` function closes over a value that is being differentiated, "
                "and its rule gives no gradient for that. Pass the value as an argument."
            )
        operands = tuple(primal.value for primal in primals)
        return self.primal(*operands), operands

    def backward(self, operands: PyTree, cotangents: PyTree) -> PyTree:
        """It runs the forward rule again, which spares carrying its residuals in another dtype."""

        def original_rule(operands: PyTree, cotangents: PyTree) -> PyTree:
            _, pull_back = jax.vjp(self._original(operands), *self._floats(operands))
            return pull_back(cotangents)

        cotangent_types = [variable.aval.to_tangent_aval() for variable in self._eqn.outvars]
        types = (self._operand_types, cotangent_types)
        cotangents = [_instantiated(cotangent) for cotangent in cotangents]
        gradients = self._trace_and_walk(original_rule, types, (operands, cotangents))
        no_gradients = [None for _ in operands]
        return tuple(self._with_floats(no_gradients, gradients))

    def _floats(self, per_operand: Sequence[PyTree]) -> list[PyTree]:
        """The entries for the operands that are differentiated."""
        return [per_operand[position] for position in self._float_positions]

    def _with_floats(self, per_operand: Sequence[PyTree], floats: Sequence[PyTree]) -> list[PyTree]:
        """A copy, with new entries for the operands that are differentiated."""
        entries = list(per_operand)
        for position, entry in zip(self._float_positions, floats, strict=True):
            entries[position] = entry
        return entries

    def _original(self, operands: Sequence[jax.Array]) -> Callable[..., list[jax.Array]]:
        """The equation as a function of its floats, with the other operands fixed."""

        def of_floats(*floats: jax.Array) -> list[jax.Array]:
            return _compat.bind(self._eqn, self._with_floats(operands, floats))

        return of_floats

    def _trace_and_walk(self, rule: Callable[..., PyTree], types: PyTree, args: PyTree) -> PyTree:
        closed, result_shapes = jax.make_jaxpr(rule, return_shape=True)(*types)
        results = self._walk(closed, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def _instantiated(cotangent: jax.Array | SymbolicZero) -> jax.Array | np.ndarray:
    if isinstance(cotangent, SymbolicZero):
        return np.zeros(cotangent.shape, cotangent.dtype)
    return cotangent
