"""A compiled function that says when it compiles."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from halfstep._arrays.jax import PyTree
from halfstep.jax import _operations
from halfstep.step.engine import Batch


class _ArrayKind(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    sharding: jax.sharding.Sharding


class _BatchKind(NamedTuple):
    """All about a batch that an executable depends on."""

    structure: Any
    arrays: tuple[_ArrayKind, ...]

    @classmethod
    def of(cls, batch: Batch) -> "_BatchKind":
        leaves, structure = jax.tree.flatten(batch)
        arrays = [_ArrayKind(x.shape, x.dtype, jax.typeof(x).weak_type, x.sharding) for x in leaves]
        return cls(structure, tuple(arrays))

    def __str__(self) -> str:
        return ", ".join(f"{array.dtype}{list(array.shape)}" for array in self.arrays)


class Compiled:
    """Compiles `function(state, batch)` ahead of time, once for each kind of batch.

    An executable refuses state whose sharding has drifted, where `jit` would quietly compile again.

    Args:
        function: The function to compile.
        mesh: The mesh to compile it under, if any.
        warn: Whether to warn of each compilation after the first.
        survives_errors: Whether to donate nothing to a function that can raise while it runs.
        **options: For `jax.jit`.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        mesh: jax.sharding.Mesh | None,
        warn: bool,
        survives_errors: bool = False,
        **options: Any,
    ) -> None:
        self._jitted = jax.jit(function, **options)
        options.pop("donate_argnums", None)
        self._keeping_its_state = jax.jit(function, **options)
        self._survives_errors = survives_errors
        self._mesh = mesh
        self._warn = warn
        self.executables: dict[_BatchKind, jax.stages.Compiled] = {}

    def __call__(self, state: PyTree, batch: Batch) -> PyTree:
        executable = self.executable_for(state, batch)
        return executable(state, batch)

    def executable_for(self, state: PyTree, batch: Batch) -> jax.stages.Compiled:
        """The executable for batches like this one, which is compiled now if there is none."""
        kind = _BatchKind.of(batch)
        executable = self.executables.get(kind)
        if executable is not None:
            return executable
        with jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext():
            traced = self._jitted.trace(state, batch)
            if self._survives_errors and _can_raise(traced):
                traced = self._keeping_its_state.trace(state, batch)
            executable = traced.lower().compile()
        if self.executables and self._warn:
            previous_kind = list(self.executables)[-1]
            warnings.warn(
                f"The step was recompiled, for a batch of {kind} after one of {previous_kind}. "
                "Give all batches the same structure, shapes and dtypes: pad them, or drop the "
                "last.",
                stacklevel=3,
            )
        self.executables[kind] = executable
        return executable


def _can_raise(traced: jax.stages.Traced) -> bool:
    """Whether its values can make it raise."""
    if jax.config.values["jax_debug_nans"] or jax.config.values["jax_debug_infs"]:
        return True
    return any(map(_operations.calls_back, traced.jaxpr.eqns))
