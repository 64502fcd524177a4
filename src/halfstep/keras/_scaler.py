"""One Keras optimizer's loss scale, as the step program drives it."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import keras

from halfstep.core import alarms, machine
from halfstep.core.rules import Fixed, Rule
from halfstep.core.settings import StepOptions
from halfstep.core.state import HOST, Observation, Scalar, State, Tensor, select
from halfstep.core.status import StallMonitor
from halfstep.keras import _compat, _state
from halfstep.keras._backends import control, gradients, replicas, scalars
from halfstep.keras._backends import state as model_state
from halfstep.keras._backends.base import Pairs
from halfstep.keras._extra_checks import ExtraChecks
from halfstep.keras._usage import StepCall, UsageTracker
from halfstep.step.engine import Pass, Updater
from halfstep.step.supervisor import Supervisor


def is_overwritten(variable: keras.Variable) -> bool:
    """Whether the "gradient" is really the variable's next value, as in float8 layers."""
    return getattr(variable, "overwrite_with_gradient", False)


def scaled_only(pairs: Pairs) -> Pairs:
    """The pairs that hold a true gradient, which the loss scale has multiplied."""
    return [(g, v) for g, v in pairs if g is not None and not is_overwritten(v)]


class _HostCopy(NamedTuple):
    """The state that was last assigned. To read it back would be to wait on the device."""

    state: State
    mark: object  # Tells whether anyone has assigned to the variables since.


class KerasScaler(Updater):
    """All that halfstep adds to an optimizer. A plain object, so that Keras does not track it."""

    xp = scalars.xp

    def __init__(
        self, rule: Rule, inner: keras.Optimizer, add_variable: Callable[..., keras.Variable]
    ) -> None:
        self.rule = rule
        self.variables = _state.create(add_variable)
        self.usage = UsageTracker()
        self.monitor = StallMonitor(alarms.KERAS_LOOP)
        self.supervisor = Supervisor(self.monitor)
        self.extra_checks = ExtraChecks()
        self.options: StepOptions | None = None  # Set by `prepare`, and saved with the optimizer.
        self.model: keras.Model | None = None
        self._inner = inner
        self._host_copy: _HostCopy | None = None
        self.state = machine.start(rule)

    # State

    def _values(self) -> list[Tensor]:
        return [variable.value for variable in self.variables]

    @property
    def state(self) -> State:
        """The state, in the form that the backend runs the rule on."""
        values = self._values()
        copy = self._host_copy
        if copy is not None and scalars.are_unchanged(values, copy.mark):
            return copy.state
        return _state.unpack([scalars.read(value) for value in values])

    @state.setter
    def state(self, state: State) -> None:
        replicas.once(lambda state: _state.assign(self.variables, state), state)
        if self.xp is HOST:
            self._host_copy = _HostCopy(machine.in_float32(state), scalars.mark(self._values()))

    def host_state(self) -> State:
        """The state, as Python numbers. Waits on the device."""
        return _state.to_host(self._values())

    def adopt(self, state: State, rule: Rule | None = None) -> None:
        """Go on from a stored state, and under another rule if one is given."""
        self.rule = rule or self.rule
        self.state = machine.adopt(self.rule, state)
        self.monitor.reset()

    # Updates

    def observe(self, result: Pass) -> Observation:
        overwritten = [(g, v) for g, v in result.gradients if g is not None and is_overwritten(v)]
        with gradients.unrecorded():
            norm = gradients.norm(scaled_only(result.gradients))
            if overwritten:  # They must be finite, but their size says nothing.
                norm += 0 * gradients.norm(overwritten)
        uses_sam = self.options is not None and self.options.sam is not None
        if result.loss_finite is True and not uses_sam:
            return Observation(norm)
        # The loss may be a running mean, so it counts only against gradients that are not finite.
        finite = norm < math.inf
        needed = self.xp.logical_not(finite)
        return Observation(norm, finite | replicas.all_hold(result.loss_finite, needed))

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        pairs = result.gradients
        scale = self.state.scale

        def update() -> None:
            unscaled = iter(gradients.unscale_to_apply(scaled_only(pairs), scale))
            grads = []
            for gradient, variable in pairs:
                is_scaled = gradient is not None and not is_overwritten(variable)
                grads.append(next(unscaled) if is_scaled else gradient)
            self._inner.apply(grads, [variable for _, variable in pairs])

        touched = [*_compat.trained_variables(self._inner), *self._inner.variables]
        with gradients.unrecorded():
            control.run_if(accepted, update, touched)

    def advance(self, state: State, observation: Observation) -> State:
        return scalars.advance(self.rule, state, observation)

    def update_as_one_of_several(self, call: StepCall, pairs: Pairs) -> None:
        """`update`, for an optimizer other than the compiled one. Its loss need not be scaled."""
        call.variables += [variable for _, variable in pairs]
        if call.values:
            model_state.restore(self.variables, call.values)
        if not call.scaled:
            self._stop_scaling(call)
        self.update(Pass(pairs, {}, self.seen_loss_finite(call)))
        if call.values:
            call.values = self._values()

    def _stop_scaling(self, call: StepCall) -> None:
        """Hold the scale at 1, and say so the first time."""
        unscaled = Fixed(1, self.rule.stall_after)
        if self.rule != unscaled:
            self.rule = unscaled
            warnings.warn(
                f"train_step does not call `{call.name}.scale_loss(loss)`, so its gradients are "
                "taken to be unscaled. Its bad steps are skipped, but small gradients may "
                "underflow.",
                RuntimeWarning,
                stacklevel=4,
            )
        state = self.state
        one = state.scale * 0 + 1  # A number or a tensor, as the scale is.
        self.state = state._replace(scale=one)

    # The loss

    def seen_loss_finite(self, call: StepCall) -> Scalar:
        """Whether the loss that `scale_loss` saw was finite, or `True` if that is unknown.

        A value that was made inside a loop or a `grad` cannot be used outside.
        """
        seen = call.loss_finite
        if seen is None or not control.reaches(seen, self.variables.scale.value):
            return True
        return scalars.read(seen)

    def blame_loss(self, before: State, loss_finite: Scalar) -> Scalar:
        """The optimizer saw only gradients. If a bad loss caused its skip, spare the scale.

        Args:
            before: The state before the update.
            loss_finite: Whether this replica's loss was finite.

        Returns:
            After a skip, whether every replica's loss was finite. Otherwise `loss_finite`.
        """
        xp = self.xp
        after = self.state
        skipped = xp.logical_not(machine.was_applied(after))
        loss_finite = replicas.all_hold(loss_finite, needed=skipped)
        loss_is_to_blame = skipped & xp.logical_not(loss_finite)
        if control.may_hold(loss_is_to_blame):
            spared = machine.after_bad_loss(xp, self.rule, before)
            self.state = select(xp, loss_is_to_blame, spared, after)
        return loss_finite
