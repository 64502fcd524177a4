"""Where JAX's releases differ, and the details of jaxprs that it does not promise to keep.

tests/on_jax/test_compat.py fails when one of them moves. It also covers the names of primitives,
which are in `_operations`, and the names of their parameters.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import dispatch
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import ad, partial_eval

from halfstep._arrays.jax import PyTree

reshard = getattr(jax, "reshard", None) or jax.sharding.reshard

ERRORS_OF_CALLBACKS = (jax.errors.JaxRuntimeError, ValueError)
"""What JAX makes of any error in a callback. Which it is depends on when that is noticed."""

PRIMITIVE_NAMES = frozenset(
    member.name
    for module in (primitives, jax.lax)
    for member in vars(module).values()
    if isinstance(member, core.Primitive)
)


def bind(eqn: core.JaxprEqn, args: Sequence[jax.Array], **changes: object) -> list[jax.Array]:
    """Evaluate an equation, with those changes to its parameters."""
    params: Any = eqn.primitive.get_bind_params(eqn.params | changes)
    functions = ()
    if isinstance(params, tuple):  # As in JAX 0.7.
        functions, params = params
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *args, **params)
    return result if eqn.primitive.multiple_results else [result]


@contextlib.contextmanager
def forgetting_failed_effects() -> Iterator[None]:
    """JAX would raise the error of an ordered callback again from every later one, and at exit."""
    try:
        yield
    except ERRORS_OF_CALLBACKS:
        dispatch.runtime_tokens.clear()
        raise


def inputs_read(jaxpr: core.Jaxpr) -> list[bool]:
    """For each of its inputs, whether a result depends on it."""
    _, are_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return are_read[len(are_read) - len(jaxpr.invars) :]


def constants_in(closed: core.ClosedJaxpr | core.Jaxpr) -> list[object]:
    """The constants of a jaxpr, and of the calls in it."""
    constants = list(getattr(closed, "consts", ()))
    for eqn in closed.eqns:
        if "jaxpr" in eqn.params:
            constants += constants_in(eqn.params["jaxpr"])
    return constants


def jaxprs_in(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The bodies of an equation: those of a call, a loop, its branches and so on."""
    module: Any = core if hasattr(core, "jaxprs_in_params") else jax.core
    return list(module.jaxprs_in_params(eqn.params))


def scopes(eqn: core.JaxprEqn) -> list[str]:
    """The names of the scopes around an equation. Their class is private."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Scope"]


def scan_parts(eqn: Any) -> tuple[int, int]:
    """Where a scan's carry begins and ends among its operands. The parameters for that vary.

    The operands are constants, the carry and stacks, and the results are the carry and stacks.
    Only a stack has one more dimension than the body sees.
    """
    body = eqn.params["jaxpr"]
    stop = _count_unstacked(eqn.invars, body.in_avals)
    carry_size = _count_unstacked(eqn.outvars, body.out_avals)
    return stop - carry_size, stop


def marks_linear_operands(scan: core.JaxprEqn) -> bool:
    """JAX 0.7 marks the tangents among a scan's operands, and needs that to transpose it."""
    return any(scan.params.get("linear", ()))


def with_linear_operands_of(
    scan: core.JaxprEqn, new_scan: Callable[..., list[jax.Array]], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """Call `new_scan`, which stands for that equation, with the same operands marked."""
    closed = jax.make_jaxpr(new_scan)(*operands)
    marks = zip(closed.jaxpr.invars, scan.params["linear"], strict=True)
    linear_ids = {id(variable) for variable, is_linear in marks if is_linear}
    eqns = []
    for eqn in closed.jaxpr.eqns:
        linear = tuple(id(variable) in linear_ids for variable in eqn.invars)
        if any(linear):
            linear_ids.update(map(id, eqn.outvars))
        changes = {"linear": linear} if eqn.primitive.name == "scan" else {}
        eqns.append(eqn.replace(params=eqn.params | changes))
    return jax.core.eval_jaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts, *operands)


def _count_unstacked(variables: Sequence[Any], types_in_body: Sequence[Any]) -> int:
    pairs = zip(variables, types_in_body, strict=True)
    return sum(variable.aval.ndim == in_body.ndim for variable, in_body in pairs)


def shard_map_like(eqn: core.JaxprEqn, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Map `function` over the shards as that `shard_map` equation maps its own body."""
    params: Any = eqn.params
    return jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=list(params["out_specs"]),
        axis_names=params.get("newly_manual_axes", params.get("manual_axes")),
        check_vma=params["check_vma"],
    )


def pmap_like(eqn: core.JaxprEqn, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Map `function` as that `pmap` equation of JAX 0.7 does. Later, `pmap` is a `shard_map`."""
    params: Any = eqn.params
    return jax.pmap(
        function,
        params["axis_name"],
        in_axes=tuple(params["in_axes"]),
        out_axes=list(params["out_axes"]),
        devices=params["devices"],
        backend=params["backend"],
    )


def is_differentiated_in_reverse(array: object) -> bool:
    """Whether it comes straight from `grad` or `vjp`. Through `jit` that cannot be seen."""
    if type(array).__name__ != "LinearizeTracer":
        return False
    return not isinstance(getattr(array, "tangent", None), ad.Zero)


def is_written_by_jax(jaxpr: core.Jaxpr) -> bool:
    """Whether it is a function of JAX's own.

    Such a jaxpr comes from a cache, and its tracebacks are those of its first use.
    """
    source = jaxpr.debug_info.func_filename or ""
    return source.startswith(jax.__path__[0] + os.sep)


def is_part_of_a_scatter(eqn: core.JaxprEqn) -> bool:
    """Whether it was made by `x.at[...]`, or by a function such as `segment_max`."""
    file_of_scatters = jax.ops.segment_max.__code__.co_filename
    return any(file == file_of_scatters for file, _ in frames(eqn))


def frames(eqn: core.JaxprEqn) -> list[tuple[str, int]]:
    """The file and line of each call that led to the equation, the innermost first."""
    traceback = eqn.source_info.traceback
    if not traceback:
        return []
    return [(frame.file_name, frame.line_num) for frame in traceback.frames]


def may_be_checkpointed(array: object) -> bool:
    """Nothing is stored for an array that is not traced, and `jet` has no rule for a checkpoint."""
    return isinstance(array, jax.core.Tracer) and type(array).__module__ != "jax.experimental.jet"
