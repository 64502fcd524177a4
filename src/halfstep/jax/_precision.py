"""`autocast`, the repair of a function, which is `autocast` with a plan, and `full_range`."""

import difflib
import functools
import inspect
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from halfstep._arrays.jax import PyTree
from halfstep.diagnosis.plan import ALL_RESCALED, Plan
from halfstep.jax import _compat, _operations, _shown_dtypes, _weight_names
from halfstep.jax._casting import Caster, is_full_range
from halfstep.jax._tracing import Split, Traced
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
    return Mixing.in_dtype(jnp.dtype(dtype)).keeping(Plan(tuple(float32))).of(fun)


def _dtype_to_try(traced: Traced) -> Any:
    """float16, or `None` for a function that was cast by hand, which is run as it is written."""
    for eqn in _operations.everywhere_in(traced.closed.jaxpr):
        is_plain_product = _operations.is_product(eqn) and not _operations.is_rescaled(eqn)
        if is_plain_product and eqn.invars[0].aval.dtype == jnp.float16:
            return None
    return jnp.dtype("float16")


class Mixing(NamedTuple):
    """How to rewrite a function.

    Attributes:
        dtype: Chooses the dtype of a traced function's products. `None` leaves them as written.
        plan: The layers and operations that are rescaled, or stay in float32.
    """

    dtype: Callable[[Traced], Any]
    plan: Plan = Plan()

    @classmethod
    def in_dtype(cls, dtype: Any) -> "Mixing":
        """Run products in `dtype`. For `None`, they stay as they are written."""
        chosen = None if dtype is None else jnp.dtype(dtype)
        if chosen is not None and chosen not in _operations.HALVES:
            raise ValueError(
                f"`dtype` must be jnp.float16 or jnp.bfloat16. Received: dtype={dtype!r}"
            )
        return cls(lambda _: chosen)

    def keeping(self, plan: Plan) -> "Mixing":
        """The same, with that plan as well. A layer that both name gets the stronger treatment."""
        return self._replace(plan=self.plan | Plan.of(plan.treatments))

    def of(self, fun: Function) -> Function:
        """The rewritten function. It traces `fun` each time that it is called."""
        treatments = self.plan.treatments
        trace = _shown_dtypes.trace if is_full_range(treatments) else Traced

        @functools.wraps(fun, updated=())
        def mixed(*args: PyTree, **kwargs: PyTree) -> PyTree:
            traced = trace(fun, args, kwargs)
            dtype = self.dtype(traced)
            if dtype is not None:
                _warn_of_global_precision()
            caster = Caster(dtype, treatments)
            results = evaluate(traced, caster)
            _check_names(self.plan.layers, caster.names_met)
            return traced.finish([jnp.asarray(result) for result in results])

        return mixed


TO_TRY = Mixing(_dtype_to_try)
"""The mixing for a diagnosis or a repair, where the user names no dtype."""


def apply(fun: Function, plan: Plan) -> Function:
    """The function in mixed precision, with the plan's layers rescaled or in float32."""
    if not callable(fun):
        raise TypeError(
            "In JAX, `repair` takes the loss function, and not its parameters: "
            f"loss_fn = halfstep.repair(loss_fn, report). Received: a {type(fun).__name__}"
        )
    return TO_TRY.keeping(plan).of(fun)


def full_range(fun: Function) -> Function:
    """The function with every product rescaled, and all other values and its results in float32."""
    if not callable(fun):
        raise TypeError(
            "`full_range` takes a PyTorch module, a diffusers pipeline, a Keras model or a JAX "
            "function. In JAX, pass the function and not its parameters: "
            f"loss_fn = halfstep.full_range(loss_fn). Received: a {type(fun).__name__}"
        )
    if _is_unbound_linen_module(fun):
        raise TypeError(
            "A Flax Linen module is not a function of its weights. Pass its `apply`, or the loss "
            f"function: apply = halfstep.full_range(model.apply). Received: a {type(fun).__name__}"
        )
    if inspect.ismethod(fun) and Split(fun.__self__).arrays:
        return jax.tree_util.Partial(_rescaled_method(fun.__func__), fun.__self__)
    if Split(fun).arrays:
        # A closure would hide the module's weights from `grad`, and make them constants of `jit`.
        return jax.tree_util.Partial(_call_with_full_range, fun)
    return _with_full_range(fun)


def _with_full_range(fun: Function) -> Function:
    rescaled = apply(fun, ALL_RESCALED)

    @functools.wraps(fun, updated=())
    def checked(*args: PyTree, **kwargs: PyTree) -> PyTree:
        _warn_of_float16_gradient((fun, args, kwargs))
        return rescaled(*args, **kwargs)

    return checked


def _call_with_full_range(module: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    return _with_full_range(module)(*args, **kwargs)


@functools.lru_cache
def _rescaled_method(method: Function) -> Function:
    """Made once, since `jit` compiles anew for a `Partial` of another function."""
    return _with_full_range(method)


def _warn_of_float16_gradient(arguments: PyTree) -> None:
    for leaf in jax.tree.leaves(arguments):
        if _compat.is_differentiated_in_reverse(leaf) and leaf.dtype == jnp.float16:
            warnings.warn(
                f"A float16 array of shape {leaf.shape} is being differentiated. Its gradient is "
                "float16 too, so it can vanish or overflow even with full_range. Keep the weights "
                "that you train in float32.",
                RuntimeWarning,
                stacklevel=3,
            )
            return


def _is_unbound_linen_module(fun: Function) -> bool:
    is_linen = any(cls.__module__ == "flax.linen.module" for cls in type(fun).__mro__)
    return is_linen and getattr(fun, "scope", None) is None


def carried_plan(fun: Function) -> None:
    """A function has no file or config to carry a plan in."""
    return None


def evaluate(traced: Traced, caster: Caster) -> list[jax.Array]:
    """Run a traced function under `caster`, and cast its results to the dtypes that they need."""
    names = _weight_names.find(traced, caster.treatments)
    args = [
        Value(jnp.asarray(array), weight=path)
        for array, path in zip(traced.arrays, names.of_inputs, strict=True)
    ]
    values = caster.call(traced.closed, args, Place(closed_over=names.of_constants))
    inputs = set(map(id, traced.closed.jaxpr.invars))
    results = []
    for value, variable in zip(values, traced.closed.jaxpr.outvars, strict=True):
        if id(variable) in inputs or not _operations.is_float(variable):
            results.append(value.array)
        elif variable.aval.shape and not caster.is_full_range:
            results.append(value.cast(variable.aval.dtype))
        else:  # It may not fit the half precision that it was written in, as a repaired loss.
            results.append(value.cast(caster.carried_dtype(variable.aval.dtype)))
    return results


def _warn_of_global_precision() -> None:
    precision = jax.config.values["jax_default_matmul_precision"]
    if precision in _FULL_PRECISIONS:
        warnings.warn(
            f"jax_default_matmul_precision is {precision!r}, so every product asks for float32, "
            "and halfstep leaves it there. To compute in half precision, remove that setting, and "
            'give `precision="highest"` to only the products that need it.',
            RuntimeWarning,
            stacklevel=3,
        )


def _check_names(layers: tuple[str, ...], names_met: set[str]) -> None:
    """Raise if none of the names in `layers` was met, and warn if only some were."""
    missing = [name for name in layers if name not in names_met]
    if not missing:
        return
    message = f"This function has no layer {missing[0]!r} to keep in float32."
    similar = difflib.get_close_matches(missing[0], names_met)
    if similar:
        message += f" Did you mean {' or '.join(map(repr, similar))}?"
    if len(missing) == len(layers):
        raise ValueError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=3)  # The layer may run only in training.
