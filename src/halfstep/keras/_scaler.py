"""One Keras optimizer's loss scale, as the step program drives it."""

import math
import warnings
from collections.abc import Callable

import keras

from halfstep.core import alarms, machine
from halfstep.core.rules import Fixed, Rule
from halfstep.core.settings import StepOptions
from halfstep.core.state import HOST, Observation, Scalar, State
from halfstep.core.status import StallMonitor
from halfstep.keras import _compat, _state
from halfstep.keras._backends import control, gradients, replicas, scalars
from halfstep.keras._backends import state as model_state
from halfstep.keras._backends.base import Pairs
from halfstep.keras._usage import StepCall, Usage
from halfstep.step.engine import Pass, Updater
from halfstep.step.supervisor import Supervisor


def is_overwritten(variable: keras.Variable) -> bool:
    """Whether the "gradient" is really the variable's next value, as in float8 layers."""
    return getattr(variable, "overwrite_with_gradient", False)


def scaled_only(pairs: Pairs) -> Pairs:
    return [(g, v) for g, v in pairs if g is not None and not is_overwritten(v)]


class Scaler(Updater):
    """All that halfstep adds to an optimizer. A plain object, so that Keras does not track it."""

    xp = scalars.xp
    _known: tuple[object, State] | None = None

    def __init__(
        self, rule: Rule, inner: keras.Optimizer, add_variable: Callable[..., keras.Variable]
    ) -> None:
        self.rule, self._inner, self.variables = rule, inner, _state.create(add_variable)
        self.state, self.usage = machine.start(rule), Usage()
        self.watch = StallMonitor(alarms.KERAS_LOOP)
        self.supervisor = Supervisor(self.watch)
        self.options: StepOptions | None = None  # Set by `prepare`, and saved with the optimizer.
        self.model: keras.Model | None = None

    @property
    def state(self) -> State:
        """The state, in the form that the backend runs the rule on."""
        values = [v.value for v in self.variables]
        if self._known is None or not scalars.are_unchanged(values, self._known[0]):
            return _state.unpack([*map(scalars.read, values)])
        return self._known[1]

    @state.setter
    def state(self, state: State) -> None:
        replicas.once(lambda state: _state.assign(self.variables, state), state)
        if self.xp is HOST:  # To read it back would be to wait on the device.
            self._known = scalars.mark([v.value for v in self.variables]), machine.in_float32(state)

    def host_state(self) -> State:
        return _state.to_host([v.value for v in self.variables])

    def adopt(self, state: State, rule: Rule | None = None) -> None:
        self.rule = rule or self.rule
        self.state = machine.adopt(self.rule, state)
        self.watch.reset()

    def observe(self, result: Pass) -> Observation:
        overwritten = [(g, v) for g, v in result.gradients if g is not None and is_overwritten(v)]
        with gradients.unrecorded():
            norm = gradients.norm(scaled_only(result.gradients))
            if overwritten:  # They must be finite, but their size says nothing.
                norm += 0 * gradients.norm(overwritten)
        if result.loss_finite is True and not (self.options and self.options.sam):
            return Observation(norm)
        # The loss may be a running mean, so it counts only against gradients that are not finite.
        finite = norm < math.inf
        needed = self.xp.logical_not(finite)
        return Observation(norm, finite | replicas.all_hold(result.loss_finite, needed))

    def apply(self, result: Pass, observation: Observation, accepted: Scalar) -> None:
        inner, pairs, scale = self._inner, result.gradients, self.state.scale

        def update() -> None:
            true = iter(gradients.unscale_to_apply(scaled_only(pairs), scale))
            grads = [g if g is None or is_overwritten(v) else next(true) for g, v in pairs]
            inner.apply(grads, [v for _, v in pairs])

        with gradients.unrecorded():
            control.run_if(accepted, update, [*_compat.trained_variables(inner), *inner.variables])

    def update_as_one_of_several(self, call: StepCall, pairs: Pairs) -> None:
        call.variables += [variable for _, variable in pairs]
        if call.values:
            model_state.restore(self.variables, call.values)
        if not call.scaled and self.rule != (unscaled := Fixed(1, self.rule.stall_after)):
            self.rule = unscaled
            warnings.warn(
                f"train_step does not call `{call.name}.scale_loss(loss)`, so its gradients are "
                "taken to be unscaled. Its bad steps are skipped, but small gradients may "
                "underflow.",
                RuntimeWarning,
                stacklevel=3,
            )
        if not call.scaled:
            self.state = self.state._replace(scale=self.state.scale * 0 + 1)
        self.update(Pass(pairs, {}, self.seen_loss_finite(call)))
        call.values = call.values and [v.value for v in self.variables]

    def seen_loss_finite(self, call: StepCall) -> Scalar:
        """True if it is unknown: a value that was made inside a loop cannot be used outside."""
        seen, beside = call.loss_finite, self.variables.scale.value
        return scalars.read(seen) if seen is not None and control.reaches(seen, beside) else True

    def advance(self, state: State, observation: Observation) -> State:
        return scalars.advance(self.rule, state, observation)
