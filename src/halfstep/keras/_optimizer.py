"""The loss-scaling optimizer."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import Variable, ops

from halfstep.core import alarms, checks, formats, machine, settings
from halfstep.core.rules import Backoff, Fixed, Rule
from halfstep.core.state import Tensor
from halfstep.core.status import StallError, Status
from halfstep.keras import _compat, _hooks, _state, _stock_layout, _stored
from halfstep.keras._backends import control, gradients
from halfstep.keras._saving import SavedState, Store
from halfstep.keras._scaler import KerasScaler, is_overwritten
from halfstep.step.engine import Pass

_STOCK_GROWTH_STEPS = 2000  # The stock wrapper's default for `dynamic_growth_steps`.

# Every optimizer has these attributes. The wrapper's own are removed, so they reach the inner one.
_INNER_SETTINGS = (
    "weight_decay",
    "clipnorm",
    "global_clipnorm",
    "clipvalue",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "gradient_accumulation_steps",
)

_STALE_SCALE_MESSAGE = (
    "The loss scale would go stale here: `{verb}` reads the optimizer's own variable, while "
    "`stateless_apply` uses and updates the state that you pass to it. Steps would then have the "
    "wrong size, or all be skipped. Pass the same state, as an argument of any jitted function:\n"
    "    optimizer.{verb}({argument}, optimizer_variables)"
)


@keras.saving.register_keras_serializable("halfstep")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Wraps an optimizer: scales the loss, unscales the gradients, and skips bad steps.

    A replacement for `keras.optimizers.LossScaleOptimizer`. Settings that are read or set on it,
    such as `learning_rate` or `clipnorm`, are the inner optimizer's.

    Args:
        inner_optimizer: The optimizer that takes the steps, or its name.
        initial_scale: The scale of the first step, in place of the rule's.
        dynamic_growth_steps: Selects `halfstep.Backoff`, with this growth interval.
        name: The optimizer's name.
        rule: How the scale moves; `halfstep.Adaptive()` by default.
    """

    built: bool

    def __init__(
        self,
        inner_optimizer: keras.Optimizer | str,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        name: str | None = None,
        *,
        rule: Rule | None = None,
        **kwargs: Any,
    ) -> None:
        if not kwargs.pop("dynamic", True):
            raise ValueError("For a scale that never moves, pass rule=halfstep.Fixed(scale).")
        if isinstance(inner_optimizer, str):
            inner_optimizer = keras.optimizers.get(inner_optimizer)
        if not isinstance(inner_optimizer, keras.Optimizer):
            raise TypeError(
                "`inner_optimizer` must be a Keras optimizer. "
                f"Received: inner_optimizer={inner_optimizer!r}"
            )
        if isinstance(inner_optimizer, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                "`inner_optimizer` is already a LossScaleOptimizer, so gradients would be unscaled "
                "twice. Pass its `.inner_optimizer`."
            )
        if dynamic_growth_steps is not None:
            checks.count("dynamic_growth_steps", dynamic_growth_steps, 1)
        rule = settings.choose_rule(rule, initial_scale, growth_interval=dynamic_growth_steps)
        super().__init__(inner_optimizer, name=name, **kwargs)
        for setting in (*_INNER_SETTINGS, "initial_scale", "dynamic_growth_steps"):
            del self.__dict__[setting]
        scaler = KerasScaler(rule, inner_optimizer, self.add_variable)
        self.__dict__.update(
            scaler=scaler,
            step_counter=scaler.variables.calm,
            dynamic_scale=scaler.variables.scale,
            halfstep_state=SavedState(scaler),
        )

    # Settings

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "scaler" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "initial_scale":
            return self.rule.initial_scale
        if name == "dynamic_growth_steps":
            return self.rule.growth_interval if isinstance(self.rule, Backoff) else None
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if "scaler" not in vars(self) or name.startswith("_"):
            super().__setattr__(name, value)
        elif name == "loss_scale_factor" and value is None:
            pass  # It is that already. `MultiOptimizer` sets it before it gives its own error.
        elif name in ("initial_scale", "dynamic_growth_steps", "loss_scale_factor"):
            raise AttributeError(
                f"`{name}` cannot be set: the rule decides the scale. Pass rule= to "
                "LossScaleOptimizer or to halfstep.keras.prepare."
            )
        elif name not in vars(self) and name in vars(self.inner_optimizer):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def rule(self) -> Rule:
        """The rule that moves the scale."""
        return self.scaler.rule

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """As on the inner optimizer."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    # Variables

    def build(self, var_list: Sequence[Variable]) -> None:
        """Create the inner optimizer's slots for `var_list`."""
        checks.no_float16_weights(
            _paths_with_dtype(var_list, "float16"),
            'use the "mixed_float16" dtype policy, not "float16"',
        )
        if not self.built:
            checks.warn_of_bfloat16_weights(
                _paths_with_dtype(var_list, "bfloat16"),
                'use the "mixed_float16" or "mixed_bfloat16" dtype policy, not "bfloat16"',
            )
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(var_list)
        self.built = True
        if self._has_lost_its_model():
            model = _compat.model_being_built()
            if model is not None and model.optimizer is self:
                _hooks.protect(model, wrapped)

    def _has_lost_its_model(self) -> bool:
        """Whether it was saved or cloned from a prepared model, and protects none now."""
        return self.scaler.options is not None and self.scaler.model is None

    @property
    def variables(self) -> list[Variable]:
        """The stock wrapper's variables, in its order, and then two of halfstep's."""
        return _stock_layout.in_file_order(super().variables)

    def get_weights(self) -> list[Tensor]:
        """The values of `variables`, as NumPy arrays."""
        return [v.numpy() for v in self.variables]

    def set_weights(self, weights: Sequence[Tensor]) -> None:
        """Set the state from that of a wrapper like this one, the stock one or the bare inner."""
        if not self.built:
            raise ValueError("Call `optimizer.build(variables)` before `set_weights`.")
        self._set_weights(weights)

    def _set_weights(self, weights: Sequence[Tensor]) -> None:
        """The number of weights tells which kind of optimizer they are from."""
        own = self.variables
        stock = _stock_layout.stock_part(own)
        inner = self.inner_optimizer.variables
        for variables in (own, stock, inner):
            if len(variables) == len(weights):
                break
        else:
            raise ValueError(
                f"Expected {len(own)} weights, or {len(stock)} from the stock wrapper, or "
                f"{len(inner)} from the bare optimizer. Received: {len(weights)} weights"
            )
        for variable, weight in zip(variables, weights, strict=True):
            if tuple(variable.shape) != tuple(weight.shape):
                raise ValueError(
                    f"Optimizer variable {variable.path!r} has shape {variable.shape}. "
                    f"Received: a weight of shape {weight.shape}"
                )
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight)
        state = self.scaler.host_state()
        if variables is stock:  # It has only a scale and a count of calm steps.
            state = machine.start(self.rule, state.scale)._replace(calm=state.calm)
        self.scaler.adopt(state)

    def save_own_variables(self, store: Store) -> None:
        """Save what the stock wrapper would. `halfstep_state` saves the rest."""
        for position, variable in enumerate(_stock_layout.stock_part(self.variables)):
            store[str(position)] = variable.numpy()

    def load_own_variables(self, store: Store) -> None:
        """Load what this class, the stock wrapper or the bare inner optimizer saved."""
        saved = [store[str(position)][()] for position in range(len(store.keys()))]
        model = self.scaler.model
        if not self.built and model is not None and model.built:
            self.build(model.trainable_variables)
        stock = _stock_layout.stock_part(self.variables)
        inner = self.inner_optimizer.variables
        leading = stock[: len(saved)]
        if _stock_layout.match(stock, saved) or _stock_layout.match(inner, saved):
            self._set_weights(saved)
        elif _stock_layout.was_saved_unbuilt(saved) and _stock_layout.match(leading, saved):
            slots = [variable.value for variable in stock[len(saved) :]]
            self._set_weights([*saved, *slots])
        elif saved:
            warnings.warn(
                f"Skipping the saved state of optimizer {self.name!r}: its {len(saved)} "
                f"variables do not match these {len(stock)}. If the optimizer is the same, call "
                "`optimizer.build(model.trainable_variables)` before loading.",
                stacklevel=2,
            )

    def _scaler_values(self, optimizer_variables: Sequence[Tensor] | None) -> _state.Variables:
        """The values of the scaler's variables, from `optimizer_variables` if those are given."""
        call = self.scaler.usage.call
        if call and call.values:
            return _state.Variables(*call.values)
        if optimizer_variables is None:
            return _state.Variables(*(variable.value for variable in self.scaler.variables))
        if len(optimizer_variables) != len(self.variables):
            raise ValueError(
                f"`optimizer_variables` must hold the {len(self.variables)} values of "
                f"`optimizer.variables`. Received: {len(optimizer_variables)} values"
            )
        values = _stock_layout.scaler_part(optimizer_variables)
        return _state.Variables(*map(ops.convert_to_tensor, values))

    def status(self, optimizer_variables: Sequence[Tensor] | None = None) -> Status:
        """The scaler's state, or that in `optimizer_variables`. Waits on the device."""
        state = _state.to_host(self._scaler_values(optimizer_variables))
        return self.scaler.supervisor.status(state)

    # Scaling

    def _live_scale(
        self, optimizer_variables: Sequence[Tensor] | None, verb: str, argument: str
    ) -> Tensor:
        """The scale, unless it would be frozen. The message shows the call `verb(argument)`."""
        scale = self._scaler_values(optimizer_variables).scale
        if control.is_frozen(scale) and not isinstance(self.rule, Fixed):
            raise ValueError(_STALE_SCALE_MESSAGE.format(verb=verb, argument=argument))
        return scale

    @control.opaque
    def scale_loss(
        self, loss: Tensor, optimizer_variables: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Multiply the loss by the scale, in float32. Inside `jax.jit`, pass the variables."""
        scale = self._live_scale(optimizer_variables, "scale_loss", "loss")
        usage = self.scaler.usage
        usage.ever_scaled = True
        is_threaded = optimizer_variables is not None or control.is_traced(scale) or usage.call
        may_go_stale = control.is_traced(loss) and not is_threaded
        usage.stale_scale = scale if may_go_stale else None
        loss = ops.convert_to_tensor(loss)
        if usage.call:
            usage.call.scaled = True
            usage.call.loss_finite = ops.all(ops.isfinite(loss))
        loss = ops.cast(loss, keras.backend.result_type(loss.dtype, "float32"))
        # An infinite loss can have finite gradients. This makes them NaN, on every replica.
        factor = ops.where(ops.isfinite(loss), scale, math.nan)
        return loss * ops.cast(factor, loss.dtype)

    def unscale(
        self, grads: Sequence[Tensor], optimizer_variables: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """The true gradients, in float32, to look at. `apply` still takes the scaled ones."""
        scale = self._live_scale(optimizer_variables, "unscale", "grads")
        variables = _compat.trained_variables(self.inner_optimizer)
        has_one_for_each_variable = len(grads) == len(variables)
        unscaled = []
        for position, gradient in enumerate(grads):
            is_new_value = has_one_for_each_variable and is_overwritten(variables[position])
            if gradient is None or is_new_value:
                unscaled.append(gradient)
            else:
                unscaled.append(gradients.unscale(gradient, scale))
        return unscaled

    def get_scaled_loss(self, loss: Tensor) -> Tensor:
        """Not in Keras 3: raises an error that says what to write instead."""
        raise AttributeError("`get_scaled_loss` is tf-keras. Write `optimizer.scale_loss(loss)`.")

    def get_unscaled_gradients(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """Not in Keras 3: raises an error that says what to write instead."""
        raise AttributeError(
            "`get_unscaled_gradients` is tf-keras. Delete the call: `optimizer.apply(grads, "
            "variables)` takes the scaled gradients and unscales them itself. To look at the true "
            "gradients, write `optimizer.unscale(grads)`, but do not apply the result."
        )

    # Steps

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, Variable]]) -> Variable:
        """`apply`, for (gradient, variable) pairs. Returns `iterations`."""
        grads, variables = zip(*grads_and_vars, strict=True)
        self.apply(grads, variables)
        return self.iterations

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`apply` as a pure function. Returns the new trainable and optimizer variables."""
        if not self.built:
            raise ValueError("Call `optimizer.build(variables)` before `stateless_apply`.")
        self._refuse_stale_scale(self._scaler_values(optimizer_variables).scale)
        trained = _compat.trained_variables(self.inner_optimizer)
        if len(trainable_variables) != len(trained):
            raise ValueError(
                f"The optimizer was built for {len(trained)} trainable variables. "
                f"Received: {len(trainable_variables)} values in `trainable_variables`"
            )
        own = self.variables
        call = self.scaler.usage.call
        if call and call.values and len(optimizer_variables) != len(own):
            own = self.inner_optimizer.variables  # The step was written for the bare optimizer.
        variables = [*trained, *own]
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            self.apply(grads)
            return [v.value for v in trained], [v.value for v in own]

    def _refuse_stale_scale(self, scale: Tensor) -> None:
        """Raise if the loss may have been multiplied by another scale than this one."""
        stale_scale = self.scaler.usage.stale_scale
        if stale_scale is None or isinstance(self.rule, Fixed):
            return
        if control.is_traced(scale) or scale != stale_scale:
            raise ValueError(_STALE_SCALE_MESSAGE.format(verb="scale_loss", argument="loss"))

    @control.opaque
    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Unscale the gradients and apply them, or skip the step. Then move the scale.

        On PyTorch this waits on the device, and unscales the weights' own `.grad` in place.
        """
        if trainable_variables is None:
            if not self.built:
                raise ValueError("Pass `trainable_variables`, or call `optimizer.build` first.")
            trainable_variables = _compat.trained_variables(self.inner_optimizer)
        grads = list(grads)
        variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"Expected a gradient, or None, for each of {len(variables)} variables. "
                f"Received: {len(grads)} gradients"
            )
        self._check_use()
        if not self.built:
            with keras.name_scope(self.name):
                self.build(variables)
        grads = [None if g is None else gradients.canonical(g) for g in grads]
        pairs = list(zip(grads, variables, strict=True))
        call = self.scaler.usage.call
        if all(g is None for g in grads):
            warnings.warn("No variable has a gradient, so no step was taken.", stacklevel=2)
        elif call and call.defers_update:
            call.gradients = pairs
        elif call and call.name:
            self.scaler.update_as_one_of_several(call, pairs)
        else:
            if call:
                call.variables += variables
            self.scaler.update(Pass(pairs, {}))

    def _check_use(self) -> None:
        """Raise or warn if the loop that calls `apply` is not doing its part."""
        usage = self.scaler.usage
        scale_is_always_one = self.rule.min_scale == 1 and self.rule.max_scale == 1
        usage.stale_scale = None
        if usage.call:
            usage.call.before_apply()
        elif self._has_lost_its_model():
            raise ValueError(
                "This optimizer was saved from a prepared model, and the model that it now "
                "belongs to is not protected. Call halfstep.keras.prepare(model) before training."
            )
        elif not usage.ever_scaled and not scale_is_always_one:
            usage.ever_scaled = True
            alarms.warn_of_unscaled_loss("optimizer.scale_loss(loss)")

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Swap in the EMA weights, if there are any. `fit` calls this at its end."""
        status = self.status()
        if self.scaler.model is None:
            # Without `prepare`, this is the one chance to report a stall.
            try:
                status.check()
            except StallError as stall:
                warnings.warn(str(stall), RuntimeWarning, stacklevel=2)
        elif status.stalled:
            return  # The error is on its way, and promises the last good weights.
        # Before the first update the averages are all zero.
        if self.built and ops.convert_to_numpy(self.iterations) > 0:
            self.inner_optimizer.finalize_variable_values(var_list)

    # Serialization

    def get_config(self) -> dict[str, Any]:
        """The stock wrapper's config, with the rule and the settings of `prepare`."""
        options = self.scaler.options
        config = {
            "name": self.name,
            "inner_optimizer": _compat.portable_config(self.inner_optimizer),
            "initial_scale": self.initial_scale,
            "dynamic_growth_steps": self.dynamic_growth_steps,
            "rule": settings.rule_to_dict(self.rule),
            "prepared": None if options is None else dataclasses.asdict(options),
        }
        return formats.KERAS_OPTIMIZER.write(config)

    @classmethod
    def from_config(
        cls, config: formats.Stored, custom_objects: dict[str, object] | None = None
    ) -> "LossScaleOptimizer":
        """Make a wrapper from its own config, or from the stock wrapper's."""
        config = formats.KERAS_OPTIMIZER.read({"version": 1, **config})  # The stock one has none.
        inner = keras.saving.deserialize_keras_object(config.pop("inner_optimizer"), custom_objects)
        rule, options = _stored.take_settings(config)
        optimizer = cls(inner, rule=rule, **config)
        optimizer.scaler.options = options
        return optimizer


def _paths_with_dtype(variables: Sequence[Variable], dtype: str) -> list[str]:
    return [
        getattr(variable, "path", variable.name)  # A `tf.Variable` has only a name.
        for variable in variables
        if keras.backend.standardize_dtype(variable.dtype) == dtype
    ]


def _restore_protection(model: keras.Model, config: formats.Stored) -> None:
    """Protect a model that is being loaded, if it was prepared when it was saved.

    Keras loads no optimizer for a class that overrides `compile`, as keras-hub's tasks do.
    """
    saved = config.get("optimizer")
    saved_config = saved.get("config") if isinstance(saved, dict) else None
    if not isinstance(saved_config, dict) or not saved_config.get("prepared"):
        return
    optimizer = model.optimizer if model.compiled else None
    if not (isinstance(optimizer, LossScaleOptimizer) and optimizer.scaler.options):
        optimizer = keras.saving.deserialize_keras_object(saved)
    _hooks.resume(model, wrapped, optimizer)


_compat.after_compile_from_config(_restore_protection)


def wrapped(optimizer: keras.Optimizer, rule: Rule | None) -> LossScaleOptimizer:
    """Wrap a bare optimizer, or take over from the stock wrapper with its settings and scale."""
    if isinstance(optimizer, LossScaleOptimizer):
        return optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        wrapper = _taken_over_from(optimizer, rule)
    else:
        wrapper = LossScaleOptimizer(optimizer, rule=rule, name="loss_scale_optimizer")
    if wrapper.inner_optimizer.built:
        wrapper.build(_compat.trained_variables(wrapper.inner_optimizer))
    return wrapper


def _taken_over_from(stock: keras.Optimizer, rule: Rule | None) -> LossScaleOptimizer:
    """A wrapper around the stock wrapper's inner optimizer, at the scale that it had reached."""
    if rule is None:
        growth_steps = stock.dynamic_growth_steps
        if growth_steps == _STOCK_GROWTH_STEPS:  # The user did not choose it.
            growth_steps = None
        rule = settings.choose_rule(None, stock.initial_scale, growth_interval=growth_steps)
    wrapper = LossScaleOptimizer(stock.inner_optimizer, rule=rule, name=stock.name)
    if stock.built:
        scale = float(stock.dynamic_scale)
        calm_steps = int(stock.step_counter)
        if scale != stock.initial_scale or calm_steps:
            wrapper.scaler.adopt(machine.start(rule, scale)._replace(calm=calm_steps))
    return wrapper
