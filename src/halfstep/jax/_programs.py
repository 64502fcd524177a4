"""Compiles the passes of checks and diagnoses, and keeps them for the next time."""

import collections
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp

from halfstep._arrays.jax import PyTree
from halfstep.jax import _compat, _operations
from halfstep.jax._tracing import Split

_MOST_KEPT = 64


class Program:
    """A function of a pytree. It is traced at once, and compiled when it is first run.

    `jit` would copy the arrays that the function closes over, such as a frozen base, into each
    executable. Here they are passed to it, so all programs share one copy.

    Attributes:
        has_float16: Whether any value or product in it is float16.
        constants: The arrays that the function closes over.
    """

    def __init__(self, function: Callable[[PyTree], PyTree], given: Split) -> None:
        def of_arrays(*arrays: jax.Array) -> list[jax.Array]:
            self._returned = Split(function(given.join(arrays)))
            return self._returned.release()

        closed = jax.make_jaxpr(of_arrays)(*given.arrays)
        self.constants = closed.consts
        devices = _devices_of(given.arrays)
        self._passed = {
            position: constant
            for position, constant in enumerate(closed.consts)
            if isinstance(constant, jax.Array) and _can_be_passed(constant, devices)
        }

        def run(passed: dict[int, jax.Array], arrays: list[jax.Array]) -> list[jax.Array]:
            constants = [passed.get(position, each) for position, each in enumerate(closed.consts)]
            return jax.core.eval_jaxpr(closed.jaxpr, constants, *arrays)

        self._jitted = jax.jit(run)
        self.has_float16 = any(map(_gives_float16, _operations.everywhere_in(closed.jaxpr)))

    def run(self, given: Split) -> PyTree:
        """Run it on a tree like the first, and wait, so that an error of its own is raised here."""
        with _compat.forgetting_failed_effects():
            results = jax.block_until_ready(self._jitted(self._passed, given.arrays))
        return self._returned.join(results)


class Programs:
    """Those of one model. The one that was used longest ago makes room for a new one."""

    def __init__(self) -> None:
        self._kept = collections.OrderedDict[Hashable, Program]()

    def get(self, name: Hashable, function: Callable[[PyTree], PyTree], given: Split) -> Program:
        """The program of that name for trees like this one. Equal names mean equal functions."""
        key = (name, given.signature)
        if key not in self._kept:
            self._kept[key] = Program(function, given)
        self._kept.move_to_end(key)
        if len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return self._kept[key]

    def close_over_any(self, tree: PyTree) -> bool:
        """Whether any of them holds one of the tree's arrays as a constant."""
        held = {id(each) for program in self._kept.values() for each in program.constants}
        return bool(held) and not held.isdisjoint(map(id, jax.tree.leaves(tree)))


def _devices_of(arrays: Sequence[jax.Array]) -> set[jax.Device]:
    """Those to which the arrays are committed."""
    committed = [array for array in arrays if isinstance(array, jax.Array) and array.committed]
    return {device for array in committed for device in array.sharding.device_set}


def _can_be_passed(constant: jax.Array, devices: set[jax.Device]) -> bool:
    """`jit` refuses arguments that are committed to different devices."""
    return not (constant.committed and devices) or constant.sharding.device_set == devices


def _gives_float16(eqn: _operations.Equation) -> bool:
    floats = filter(_operations.is_float, eqn.outvars)
    return _operations.is_rescaled(eqn) or any(each.aval.dtype == jnp.float16 for each in floats)
