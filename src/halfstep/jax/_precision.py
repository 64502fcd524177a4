"""`autocast`, the repair of a function, which is `autocast` with a plan, and `full_range`."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from halfstep._arrays.jax import PyTree
from halfstep.diagnosis.plan import ALL_RESCALED, ROOT, Plan, Treatment
from halfstep.jax import _compat, _operations, _shown_dtypes, _weight_names
from halfstep.jax._casting import Caster, is_full_range, written_dtype
from halfstep.jax._fitting import Fitted
from halfstep.jax._repaired import Function, Rewriting, Rewritten, RewrittenCall, plan_in
from halfstep.jax._tracing import Path, Split, Traced
from halfstep.jax._walker import Place, Value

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


def _is_plain_product(eqn: _operations.Equation) -> bool:
    return _operations.is_product(eqn) and not _operations.is_rescaled(eqn)


def _dtype_to_try(traced: Traced) -> Any:
    """float16, or `None` for a function that was cast by hand, which is run as it is written."""
    for eqn in _operations.everywhere_in(traced.closed.jaxpr):
        if _is_plain_product(eqn) and eqn.invars[0].aval.dtype == jnp.float16:
            return None
    return jnp.dtype("float16")


@dataclasses.dataclass(frozen=True)
class _Always:
    """Chooses the same dtype for any function."""

    dtype: np.dtype | None

    def __call__(self, traced: Traced) -> np.dtype | None:
        return self.dtype


class Mixing(NamedTuple):
    """How to rewrite a function.

    Attributes:
        dtype: Chooses the dtype of a traced function's products. `None` leaves them as written.
        plan: The layers and operations that are rescaled, or stay in float32.
        is_repair: Whether it is for `repair` or `full_range`, whose callers may store weights in
            float16, and a cache in float32.
        widens_results: Whether a result that the plan has widened is returned in float32.
        checks_names: Whether to object if the function lacks a layer of the plan.
    """

    dtype: Callable[[Traced], Any]
    plan: Plan = Plan()
    is_repair: bool = False
    widens_results: bool = False
    checks_names: bool = True

    @classmethod
    def in_dtype(cls, dtype: Any) -> "Mixing":
        """Run products in `dtype`. For `None`, they stay as they are written."""
        chosen = None if dtype is None else jnp.dtype(dtype)
        if chosen is not None and chosen not in _operations.HALVES:
            raise ValueError(
                f"`dtype` must be jnp.float16 or jnp.bfloat16. Received: dtype={dtype!r}"
            )
        return cls(_Always(chosen))

    def keeping(self, plan: Plan) -> "Mixing":
        """The same, with that plan as well. A layer that both name gets the stronger treatment."""
        return self._replace(plan=self.plan | Plan.of(plan.treatments))

    def in_float32(self) -> "Mixing":
        """The same, with nothing in half precision."""
        return self._replace(plan=Plan((ROOT,)))

    @property
    def name(self) -> Hashable:
        """Tells apart the mixings of one function, in whatever order their plans were merged."""
        return frozenset(self.plan.treatments.items())

    def of(self, fun: Function) -> Function:
        """The rewritten function. It traces `fun` each time that it is called."""
        return Rewritten(self, fun)

    def run(
        self,
        fun: Function,
        args: PyTree,
        kwargs: PyTree,
        new_caster: Callable[[np.dtype | None, Mapping[str, Treatment]], Caster] = Caster,
    ) -> PyTree:
        """Trace one call, and run it in this mixing. A diagnosis brings a caster that watches."""
        if self.is_repair and is_full_range(self.plan.treatments):
            _warn_of_float16_gradient((fun, args, kwargs))
        as_given = self._trace(fun, args, kwargs)
        widened = self._with_float32_weights(as_given, args, kwargs)
        traced = widened or as_given
        dtype = jnp.dtype("float16") if widened else self.dtype(traced)
        if dtype is not None:
            _warn_of_global_precision()
        fitted = Fitted(self.plan, traced)
        caster = new_caster(dtype, fitted.treatments)
        results = evaluate(traced, caster, keeps_width=self.widens_results)
        if self.checks_names:
            fitted.check(caster.names_met)
        if widened and not self.widens_results:
            results = _in_dtypes_of(as_given, results)
        return traced.finish([jnp.asarray(result) for result in results])

    def _trace(self, fun: Function, args: PyTree, kwargs: PyTree) -> Traced:
        if is_full_range(self.plan.treatments):
            return _shown_dtypes.trace(fun, args, kwargs)
        if self.widens_results:
            return _shown_dtypes.trace_with_any_cache(fun, args, kwargs)
        return Traced(fun, args, kwargs)

    def _with_float32_weights(self, traced: Traced, args: PyTree, kwargs: PyTree) -> Traced | None:
        """The call on float32 weights, if it is in float16 only because its weights are.

        A plan that was found under autocast counts on float32 between the products, and weights
        that were cast for serving would make float16 of all that.
        """
        if not self.is_repair or is_full_range(self.plan.treatments):
            return None
        weights = _float16_weights(traced, self.plan)
        if not weights:
            return None
        widened = _shown_dtypes.with_float32_weights(traced, weights, args, kwargs)
        if widened is None or len(widened.closed.out_avals) != len(traced.closed.out_avals):
            return None
        for eqn in _operations.everywhere_in(widened.closed.jaxpr):
            if _is_plain_product(eqn) and written_dtype(eqn) == jnp.float16:
                return None  # It casts by hand.
        return widened


def _in_dtypes_of(traced: Traced, results: list[jax.Array]) -> list[jax.Array]:
    """The results in the dtypes of that trace. A scalar, such as a repaired loss, stays wide."""
    narrowed = []
    for result, variable in zip(results, traced.closed.jaxpr.outvars, strict=True):
        is_half_array = _operations.is_half(variable) and variable.aval.shape
        narrowed.append(result.astype(variable.aval.dtype) if is_half_array else result)
    return narrowed


def _float16_weights(traced: Traced, plan: Plan) -> set[Path]:
    """The paths of the weights that are given in float16."""
    if not any(array.dtype == jnp.float16 for array in traced.arrays):
        return set()
    names = _weight_names.find(traced, plan.layers).of_inputs
    inputs = zip(traced.paths, traced.arrays, names, strict=True)
    return {path for path, array, name in inputs if name and array.dtype == jnp.float16}


TO_TRY = Mixing(_dtype_to_try)
"""The mixing for a diagnosis or a repair, where the user names no dtype."""


def apply(fun: Function, plan: Plan, widens_results: bool = False) -> Function:
    """The function in mixed precision, with the plan's layers rescaled or in float32."""
    if not callable(fun) and not _is_trainer(fun):
        raise TypeError(
            "In JAX, `repair` takes the loss function, and not its parameters: "
            f"loss_fn = halfstep.repair(loss_fn, report). Received: a {type(fun).__name__}"
        )
    return _repaired(fun, plan, "halfstep.repair(model.apply, plan)", widens_results)


def full_range(fun: Function) -> Function:
    """The function with every product rescaled, and all other values and its results in float32."""
    if not callable(fun) and not _is_trainer(fun):
        raise TypeError(
            "`full_range` takes a PyTorch module, a diffusers pipeline, a Keras model or a JAX "
            "function. In JAX, pass the function and not its parameters: "
            f"loss_fn = halfstep.full_range(loss_fn). Received: a {type(fun).__name__}"
        )
    return _repaired(fun, ALL_RESCALED, "halfstep.full_range(model.apply)", widens_results=True)


def _repaired(fun: Function, plan: Plan, call_for_linen: str, widens_results: bool) -> Function:
    """A trainer is changed in place. For a function or a module, a new one is returned."""
    if _is_trainer(fun):
        fun._halfstep_repair(plan)  # type: ignore[attr-defined]
        return fun
    mixing = TO_TRY.keeping(plan)._replace(is_repair=True, widens_results=widens_results)
    return rewritten(fun, mixing, call_for_linen)


def rewritten(fun: Function, mixing: Rewriting, call_for_linen: str) -> Function:
    """The function, the module or the method, with `mixing` running its calls."""
    if _is_unbound_linen_module(fun):
        raise TypeError(
            "A Flax Linen module is not a function of its weights. Pass its `apply`, or the loss "
            f"function: apply = {call_for_linen}. Received: a {type(fun).__name__}"
        )
    # A closure would hide a module's weights from `grad`, and make them constants of `jit`.
    if inspect.ismethod(fun) and Split(fun.__self__).arrays:
        return jax.tree_util.Partial(RewrittenCall(mixing, fun.__func__), fun.__self__)
    if Split(fun).arrays:
        return jax.tree_util.Partial(RewrittenCall(mixing), fun)
    return Rewritten(mixing, fun)


def _is_trainer(subject: object) -> bool:
    return hasattr(type(subject), "_halfstep_repair")


def _warn_of_float16_gradient(arguments: PyTree) -> None:
    for leaf in jax.tree.leaves(arguments):
        if _compat.is_differentiated_in_reverse(leaf) and leaf.dtype == jnp.float16:
            warnings.warn(
                f"A float16 array of shape {leaf.shape} is being differentiated. Its gradient is "
                "float16 too, so it can vanish or overflow even with full_range. Keep the weights "
                "that you train in float32.",
                RuntimeWarning,
                stacklevel=4,
            )
            return


def _is_unbound_linen_module(fun: Function) -> bool:
    is_linen = any(cls.__module__ == "flax.linen.module" for cls in type(fun).__mro__)
    return is_linen and getattr(fun, "scope", None) is None


def current_plan(fun: Function) -> Plan:
    """The plan of a function, with those of the functions that it wraps."""
    if not callable(fun):
        raise TypeError(
            "`plan_of` takes a model, a trainer or a JAX function. Parameters hold no plan. "
            f"Received: a {type(fun).__name__}"
        )
    return plan_in(fun)


def carried_plan(fun: Function) -> None:
    """A function has no file or config to carry a plan in."""
    return None


def evaluate(traced: Traced, caster: Caster, keeps_width: bool = False) -> list[jax.Array]:
    """Run a traced function under `caster`, and cast its results to the dtypes that they need.

    With `keeps_width`, a result that arrives in float32 is not narrowed.
    """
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
        elif keeps_width and jnp.result_type(value.array) == jnp.float32:
            results.append(value.cast(jnp.float32))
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
            stacklevel=4,
        )
