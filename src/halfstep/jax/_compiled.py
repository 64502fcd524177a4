"""A compiled function that says when it compiles."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import jax

from halfstep._arrays.jax import PyTree
from halfstep.step.engine import Batch


class Compiled:
    """Compiles `function(state, batch)` ahead of time, once for each kind of batch.

    An executable refuses state whose sharding has drifted, where `jit` would quietly compile again.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        mesh: jax.sharding.Mesh | None,
        warn: bool,
        **options: Any,
    ) -> None:
        self._jitted, self._mesh, self._warn = jax.jit(function, **options), mesh, warn
        self.executables: dict[Any, Any] = {}

    def __call__(self, state: PyTree, batch: Batch) -> PyTree:
        return self.executable_for(state, batch)(state, batch)

    def executable_for(self, state: PyTree, batch: Batch) -> jax.stages.Compiled:
        leaves, structure = jax.tree.flatten(batch)
        kind = (
            structure,
            *((x.shape, x.dtype, jax.typeof(x).weak_type, x.sharding) for x in leaves),
        )
        if kind not in self.executables:
            with jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext():
                executable = self._jitted.lower(state, batch).compile()
            if self.executables and self._warn:
                warnings.warn(
                    f"The step was recompiled, for a batch of {_describe(kind)} after one of "
                    f"{_describe(next(reversed(self.executables)))}. Give all batches the same "
                    "structure, shapes and dtypes: pad them, or drop the last.",
                    stacklevel=3,
                )
            self.executables[kind] = executable
        return self.executables[kind]


def _describe(kind: PyTree) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for shape, dtype, *_ in kind[1:])
