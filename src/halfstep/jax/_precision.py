"""`autocast`, and the repair of a function, which is `autocast` with a plan."""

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

_FULL_PRECISIONS = ("highest", "float32", "F32_F32_F32")


def autocast(fun: Function, *, dtype: Any = jnp.float16, float32: Collection[str] = ()) -> Function:
    """Run a float32 function in mixed precision.

    Products and convolutions run in `dtype`, in the backward pass too. All other arithmetic stays
    float32, as does a product with `precision="highest"`. The results keep their dtypes.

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
    for eqn in _operations.everywhere_in(traced.closed.jaxpr):
        if _operations.is_product(eqn) and eqn.invars[0].aval.dtype == jnp.float16:
            return None
    return jnp.dtype("float16")


class Mixing(NamedTuple):
    """How to rewrite a function.

    Attributes:
        dtype: Chooses the dtype of a traced function's products. `None` leaves them as written.
        float32: The layers and operations that stay in float32.
    """

    dtype: Callable[[Traced], Any]
    float32: tuple[str, ...] = ()

    @classmethod
    def in_dtype(cls, dtype: Any) -> "Mixing":
        """Run products in `dtype`. For `None`, they stay as they are written."""
        chosen = None if dtype is None else jnp.dtype(dtype)
        if chosen is not None and chosen not in _operations.HALVES:
            raise ValueError(
                f"`dtype` must be jnp.float16 or jnp.bfloat16. Received: dtype={dtype!r}"
            )
        return cls(lambda _: chosen)

    def keeping(self, names: Collection[str]) -> "Mixing":
        """The same, with those layers in float32 as well."""
        without_repeats = dict.fromkeys((*self.float32, *names))
        return self._replace(float32=tuple(without_repeats))

    def of(self, fun: Function) -> Function:
        """The rewritten function. It traces `fun` each time that it is called."""

        @functools.wraps(fun, updated=())
        def mixed(*args: PyTree, **kwargs: PyTree) -> PyTree:
            traced = Traced(fun, args, kwargs)
            dtype = self.dtype(traced)
            if dtype is not None:
                _warn_of_global_precision()
            caster = Caster(dtype, self.float32)
            results = evaluate(traced, caster)
            _check_names(self.float32, caster.names_met)
            return traced.finish([jnp.asarray(result) for result in results])

        return mixed


TO_TRY = Mixing(_dtype_to_try)
"""The mixing for a diagnosis or a repair, where the user names no dtype."""


def apply(fun: Function, plan: Plan) -> Function:
    """The function in mixed precision, with the plan's layers in float32."""
    if not callable(fun):
        raise TypeError(
            "In JAX, `repair` takes the loss function, and not its parameters: "
            f"loss_fn = halfstep.repair(loss_fn, report). Received: a {type(fun).__name__}"
        )
    return TO_TRY.keeping(plan.layers).of(fun)


def carried_plan(fun: Function) -> None:
    """A function has no file or config to carry a plan in."""
    return None


def evaluate(traced: Traced, caster: Caster) -> list[jax.Array]:
    """Run a traced function under `caster`, and cast its results back to their own dtypes."""
    args = [
        Value(jnp.asarray(array), weight=path)
        for array, path in zip(traced.arrays, traced.weight_paths, strict=True)
    ]
    values = caster.call(traced.closed, args, Place())
    results = []
    for value, variable in zip(values, traced.closed.jaxpr.outvars, strict=True):
        if not _operations.is_float(variable):
            results.append(value.array)
        elif variable.aval.shape:
            results.append(value.cast(variable.aval.dtype))
        else:  # A repaired loss may not fit the half precision that it was written in.
            results.append(value.cast(caster.carried_dtype(variable.aval.dtype)))
    return results


def _warn_of_global_precision() -> None:
    precision = jax.config.values["jax_default_matmul_precision"]
    if precision in _FULL_PRECISIONS:
        warnings.warn(
            f"jax_default_matmul_precision is {precision!r}, so every product asks for float32, "
            "and autocast leaves it there. To compute in half precision, remove that setting, and "
            'give `precision="highest"` to only the products that need it.',
            RuntimeWarning,
            stacklevel=3,
        )


def _check_names(float32: tuple[str, ...], names_met: set[str]) -> None:
    """Raise if none of the names in `float32` was met, and warn if only some were."""
    missing = [name for name in float32 if name not in names_met]
    if not missing:
        return
    message = f"This function has no layer {missing[0]!r} to keep in float32."
    similar = difflib.get_close_matches(missing[0], names_met)
    if similar:
        message += f" Did you mean {' or '.join(map(repr, similar))}?"
    if len(missing) == len(float32):
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)  # The layer may run only in training.
