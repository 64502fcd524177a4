"""Where JAX's releases differ, and the details of jaxprs that it does not promise to keep."""

import os
from collections.abc import Callable, Sequence

import jax
from jax.extend import core

from halfstep._arrays.jax import PyTree

reshard = getattr(jax, "reshard", None) or jax.sharding.reshard


def bind(eqn: core.JaxprEqn, args: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    """Evaluate an equation, with those changes to its parameters."""
    bound: PyTree = eqn.primitive.get_bind_params(eqn.params | changes)
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)  # A tuple in JAX 0.7.
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *args, **bound)
    return result if eqn.primitive.multiple_results else [result]


def jaxprs_in(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    module: PyTree = core if hasattr(core, "jaxprs_in_params") else jax.core
    return [*module.jaxprs_in_params(eqn.params)]


def scopes(eqn: core.JaxprEqn) -> list[str]:
    """The names of the scopes around an equation. Their class is private."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Scope"]


def scan_parts(eqn: PyTree) -> tuple[int, int]:
    """Where a scan's carry begins and ends among its operands. The parameters for that vary.

    The operands that follow are stacks, which have one more dimension than the body sees.
    """
    body = eqn.params["jaxpr"]
    stop = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True))
    kept = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True))
    return stop - kept, stop


def shard_map_like(eqn: core.JaxprEqn, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    params: PyTree = eqn.params
    return jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=list(params["out_specs"]),
        axis_names=params.get("newly_manual_axes", params.get("manual_axes")),
        check_vma=params["check_vma"],
    )


def is_written_by_jax(jaxpr: core.Jaxpr) -> bool:
    """If so, it comes from a cache, and its tracebacks are those of its first use."""
    source = jaxpr.debug_info.func_filename or ""
    return source.startswith(jax.__path__[0] + os.sep)


def frames(eqn: core.JaxprEqn) -> list[tuple[str, int]]:
    """The file and line of each call that led to the equation, the innermost first."""
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []
