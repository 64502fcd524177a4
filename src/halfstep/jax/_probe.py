"""Diagnoses a JAX loss function by running its jaxpr in float16 and float32 side by side."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from halfstep._arrays.jax import PyTree
from halfstep.core.state import Tensor
from halfstep.diagnosis import backward
from halfstep.diagnosis.backward import Window
from halfstep.diagnosis.findings import Finding
from halfstep.diagnosis.forward import NEAR_LIMIT
from halfstep.diagnosis.ranges import FLOAT16_MAX, Range, measure
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.result import LayerRange
from halfstep.diagnosis.screening import check_inputs, check_weights
from halfstep.diagnosis.trace import Batch
from halfstep.jax import _compat
from halfstep.jax._weights import Weights, named

_FILLS = ("broadcast_in_dim", "convert_element_type")
_PRODUCTS = ("dot_general", "conv_general_dilated")


class _Pair(NamedTuple):
    """A value as the function computes it, and as it would be with float32 for float16."""

    half: Tensor
    full: Tensor


def _is_float(x: Tensor) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def _widen(x: Tensor) -> Tensor:
    if isinstance(x, np.dtype):
        return np.dtype("float32") if x == np.float16 else x
    return jnp.asarray(x, jnp.float32) if getattr(x, "dtype", None) == np.float16 else x


def _pair(x: Tensor) -> _Pair:
    return _Pair(x, _widen(x))


def _numpy(x: Tensor) -> np.ndarray:
    array = np.asarray(x)
    return array if array.dtype.kind == "f" else array.astype(np.float32)


class _Site(NamedTuple):
    """Where an operation comes from."""

    scopes: tuple[str, ...] = ()
    line: str = ""
    is_backward: bool = False

    def inside(self, eqn: core.JaxprEqn) -> "_Site":
        scopes, transformations = _compat.name_stack(eqn)
        line = source_info_util.summarize(eqn.source_info).rpartition(":")[0] or self.line
        return _Site(
            (*self.scopes, *scopes), line, self.is_backward or "transpose" in transformations
        )


class _Interpreter:
    """Evaluates a jaxpr one operation at a time, keeping statistics of the float16 results."""

    def __init__(self) -> None:
        self.first: dict[str, Finding] = {}  # The first finding of each kind.
        self.windows: dict[str, Window] = {}
        self.ranges: dict[str, tuple[list[Range], list[Range]]] = {}

    def call(self, closed: Any, args: Sequence[_Pair], site: _Site) -> list[_Pair]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*map(_pair, consts), *args), strict=True)
        )
        last_use = {v: eqn for eqn in jaxpr.eqns for v in eqn.invars if isinstance(v, core.Var)}
        last_use |= {v: None for v in jaxpr.outvars if isinstance(v, core.Var)}

        def read(v: core.Var | core.Literal) -> _Pair:
            return (
                _pair(jnp.asarray(v.val, getattr(v.aval, "dtype", None)))
                if isinstance(v, core.Literal)
                else values[v]
            )

        for eqn in jaxpr.eqns:
            results = self._evaluate(eqn, list(map(read, eqn.invars)), site.inside(eqn))
            values.update(zip(eqn.outvars, results, strict=True))
            for v in eqn.invars:
                if isinstance(v, core.Var) and last_use[v] is eqn:
                    values.pop(v, None)
        return list(map(read, jaxpr.outvars))

    def _evaluate(self, eqn: core.JaxprEqn, args: list[_Pair], site: _Site) -> list[_Pair]:
        name, params = eqn.primitive.name, eqn.params
        if name == "scan":
            return self._scan(eqn, args, site)
        if name == "cond":
            return self.call(params["branches"][int(args[0].half)], args[1:], site)
        if name == "while":
            split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test, body, carry = args[: split[0]], args[split[0] : split[1]], args[split[1] :]
            while self.call(params["cond_jaxpr"], test + carry, site)[0].half:
                carry = self.call(params["body_jaxpr"], body + carry, site)
            return carry
        if name in (
            "jit",
            "closed_call",
            "remat2",
            "checkpoint",
            "custom_jvp_call",
            "custom_vjp_call",
        ):
            return self.call(params.get("jaxpr") or params["call_jaxpr"], args, site)
        half = _compat.bind(eqn, params, [a.half for a in args])
        if name == "bitcast_convert_type" or _compat.holds_jaxprs(eqn):
            # It cannot be retyped, so it gets the float32 run's values in its own dtypes.
            typed = [
                a.full if a.full.dtype == a.half.dtype else a.full.astype(a.half.dtype)
                for a in args
            ]
            full = list(map(_widen, _compat.bind(eqn, params, typed)))
        else:
            wide = {k: _widen(v) if isinstance(v, np.dtype) else v for k, v in params.items()}
            full = _compat.bind(eqn, wide, [a.full for a in args])
        results = list(map(_Pair, half, full))
        for result in results:
            if _is_float(result.half):
                self._observe(name, result, site)
        return results

    def _scan(self, eqn: Any, args: list[_Pair], site: _Site) -> list[_Pair]:
        # The operands are constants, the carry, and stacks, which have one more dimension than the
        # body sees. The parameters that say so differ between releases of JAX.
        params, body = eqn.params, eqn.params["jaxpr"]
        stop = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True))
        kept = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True))
        start = stop - kept
        consts, carry, xs = args[:start], args[start:stop], args[stop:]
        steps, outputs = range(params["length"]), {}
        for i in reversed(steps) if params["reverse"] else steps:
            row = [_Pair(x.half[i], x.full[i]) for x in xs]
            results = self.call(params["jaxpr"], consts + carry + row, site)
            carry, outputs[i] = results[: len(carry)], results[len(carry) :]
        columns = zip(*(outputs[i] for i in steps), strict=True)
        return carry + [_Pair(*map(jnp.stack, zip(*c, strict=True))) for c in columns]

    def _observe(self, operation: str, result: _Pair, site: _Site) -> None:
        scope = "/".join(site.scopes)
        path = f"{scope}/{operation}" if scope else operation
        array = _numpy(result.full)
        if (
            not site.is_backward
            and operation in _FILLS
            and array.size
            and array.min() == array.max() < 0
        ):
            return  # What a mask is about to be filled with.
        full = measure(array, masks=not site.is_backward)

        def found(kind: str, what: str) -> None:
            self.first.setdefault(
                kind, Finding(kind, path, f"`{operation}` at {site.line} {what}.")
            )

        if full.broken:
            found("float32_fails", "gives NaN or inf in float32 too")
        if result.half.dtype != np.float16:
            return
        self.ranges.setdefault(scope or site.line.rpartition("/")[2], ([], []))[
            site.is_backward
        ].append(full)
        if site.is_backward:
            # Sums of gradients can cancel to nothing, so only products say what is too small.
            window = Window.around(full.rms if operation in _PRODUCTS else 0.0, full.peak)
            self.windows[path] = Window.common([window, self.windows.get(path, Window())])
        elif not full.broken and measure(_numpy(result.half)).broken:
            fits = full.peak <= FLOAT16_MAX
            found(
                "overflow",
                "gives inf or NaN in float16 only"
                if fits
                else f"reaches {full.peak:.3g}; float16 ends at 65504",
            )
        elif NEAR_LIMIT < full.peak <= FLOAT16_MAX:
            found("near_limit", f"reaches {full.peak:.3g}")


def diagnose_function(
    params: PyTree, batches: list[Batch], loss_fn: Callable[..., PyTree]
) -> Report:
    split = Weights(params)
    weights = split.of(params)
    if found := list(check_weights((n, n, True, _numpy(w)) for n, w in named(weights))):
        return Report(tuple(found))
    interpreter, losses, gradients_finite = _Interpreter(), [], True
    for batch in batches:

        def loss(weights: PyTree, batch: Batch = batch) -> jax.Array:
            result = loss_fn(split.whole(weights), batch)
            return (result[0] if isinstance(result, tuple) else result).astype("float32")

        arrays = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, batch)
        closed = jax.make_jaxpr(jax.value_and_grad(lambda w, b=arrays: loss(w, b)))(weights)
        value, *grads = interpreter.call(
            closed, [_pair(jnp.asarray(w)) for w in jax.tree.leaves(weights)], _Site()
        )
        losses.append((float(value.half), float(value.full)))
        gradients_finite &= all(np.isfinite(_numpy(g.full)).all() for g in grads)

    half_loss, full_loss = map(float, np.mean(losses, axis=0))
    first, window = interpreter.first, Window.common(interpreter.windows.values())
    if not (math.isfinite(full_loss) and gradients_finite):
        inputs = [_numpy(x) for x in jax.tree.leaves(batches) if _is_float(x)]
        unplaced = Finding("float32_fails", None, f"The loss is {full_loss} in float32.")
        found = list(check_inputs(inputs)) or [first.get("float32_fails", unplaced)]
    else:
        found = [first[kind] for kind in ("overflow", "near_limit") if kind in first][:1]
        if not found and not math.isfinite(half_loss):
            found = [Finding("overflow", None, "Values overflow to -inf, and reach the loss.")]
        for path, kind in backward.misfits(interpreter.windows).items():
            found.append(Finding(kind, path, "No loss scale suits both it and the rest."))
    return Report(
        findings=tuple(found),
        scale_window=window.scales,
        float32_loss=full_loss,
        float16_loss=half_loss,
        layers=tuple(
            LayerRange.of(path, "scope", *both) for path, both in interpreter.ranges.items()
        ),
        passes=2 * len(batches),
    )
