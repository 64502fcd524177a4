"""`autocast`, and the same with a plan."""

import difflib
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from halfstep._arrays.jax import PyTree
from halfstep.diagnosis.plan import Plan
from halfstep.jax import _operations
from halfstep.jax._casting import Caster
from halfstep.jax._tracing import Traced
from halfstep.jax._walker import Place, Value

Function = Callable[..., PyTree]


def autocast(fun: Function, *, dtype: Any = jnp.float16, float32: Collection[str] = ()) -> Function:
    """Run a float32 function in mixed precision.

    Products and convolutions run in `dtype`, in the backward pass too, and so do the cheap
    operations between them. Reductions, normalization, exponentials and losses stay float32, as
    does a product with `precision="highest"`. The results keep their dtypes.

    Args:
        fun: A function of any pytrees, or a module. Like `jax.jit`, `autocast` traces it; what is
            not an array is passed as it is.
        dtype: `jnp.float16` or `jnp.bfloat16`.
        float32: Layers or operations to keep in float32, named as a report names them.
    """
    if not callable(fun):
        raise TypeError(f"`fun` must be a function. Received: fun={fun!r}")
    if isinstance(float32, str) or not all(isinstance(name, str) for name in float32):
        raise TypeError(f"`float32` must be a list of names. Received: float32={float32!r}")
    return Mixing.in_dtype(jnp.dtype(dtype)).keeping(float32).of(fun)


def _dtype_to_try(traced: Traced) -> Any:
    """float16, or `None` for a function that was cast by hand, which is run as it is written."""
    products = filter(_operations.is_product, _operations.everywhere_in(traced.closed.jaxpr))
    by_hand = any(eqn.invars[0].aval.dtype == jnp.float16 for eqn in products)
    return None if by_hand else jnp.dtype("float16")


class Mixing(NamedTuple):
    """How to rewrite a function: the dtype of its products, and what stays in float32."""

    dtype: Callable[[Traced], Any]
    float32: tuple[str, ...] = ()

    @classmethod
    def in_dtype(cls, dtype: Any) -> "Mixing":
        """For `None`, the products stay as they are written."""
        if dtype is not None and jnp.dtype(dtype) not in _operations.HALVES:
            raise ValueError(
                f"`dtype` must be jnp.float16 or jnp.bfloat16. Received: dtype={dtype!r}"
            )
        return cls(lambda _: None if dtype is None else jnp.dtype(dtype))

    def keeping(self, names: Collection[str]) -> "Mixing":
        return self._replace(float32=tuple(dict.fromkeys((*self.float32, *names))))

    def of(self, fun: Function) -> Function:
        @functools.wraps(fun, updated=())
        def mixed(*args: PyTree, **kwargs: PyTree) -> PyTree:
            traced = Traced(fun, args, kwargs)
            results = evaluate(traced, caster := Caster(self.dtype(traced), self.float32))
            _check_names(self.float32, caster.met)
            return traced.finish([*map(jnp.asarray, results)])

        return mixed


TO_TRY = Mixing(_dtype_to_try)


def apply(fun: Function, plan: Plan) -> Function:
    if not callable(fun):
        raise TypeError(
            "In JAX, `repair` takes the loss function, and not its parameters: "
            f"loss_fn = halfstep.repair(loss_fn, report). Received: a {type(fun).__name__}"
        )
    return TO_TRY.keeping(plan.layers).of(fun)


def carried_plan(fun: Function) -> None:
    return None


def evaluate(traced: Traced, caster: Caster) -> list[jax.Array]:
    pairs = zip(traced.arrays, traced.weight_paths, strict=True)
    args = [Value(jnp.asarray(array), path, array.ndim) for array, path in pairs]
    results, jaxpr = caster.call(traced.closed, args, Place()), traced.closed.jaxpr
    return [
        # A repaired loss may not fit the half precision that it was written in.
        value.cast(caster.carried_dtype(v.aval.dtype) if not v.aval.shape else v.aval.dtype)
        if _operations.is_float(v)
        else value.array
        for value, v in zip(results, jaxpr.outvars, strict=True)
    ]


def _check_names(float32: tuple[str, ...], met: set[str]) -> None:
    if missing := [name for name in float32 if name not in met]:
        close = difflib.get_close_matches(missing[0], met)
        message = f"This function has no layer {missing[0]!r} to keep in float32." + (
            f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        )
        if len(missing) == len(float32):
            raise ValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)  # It may run only in training.
