"""Where JAX's releases differ, and the details of jaxprs that it does not promise to keep."""

import jax
from jax.extend import core

from halfstep._arrays.jax import PyTree

reshard = getattr(jax, "reshard", None) or jax.sharding.reshard


def bind(eqn: core.JaxprEqn, params: dict[str, object], args: list[jax.Array]) -> list[jax.Array]:
    """Evaluate an equation with those parameters."""
    bound: PyTree = eqn.primitive.get_bind_params(params)
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)  # A tuple in JAX 0.7.
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *args, **bound)
    return result if eqn.primitive.multiple_results else [result]


def holds_jaxprs(eqn: core.JaxprEqn) -> bool:
    module: PyTree = core if hasattr(core, "jaxprs_in_params") else jax.core
    return any(module.jaxprs_in_params(eqn.params))


def name_stack(eqn: core.JaxprEqn) -> tuple[list[str], list[str]]:
    """The names of the scopes around an equation, and of the transformations that made it."""
    stack = eqn.source_info.name_stack.stack
    is_scope = [type(entry).__name__ == "Scope" for entry in stack]  # The class is private.
    names = list(zip((entry.name for entry in stack), is_scope, strict=True))
    return [name for name, scope in names if scope], [name for name, scope in names if not scope]
