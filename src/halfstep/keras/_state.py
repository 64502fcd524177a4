"""The scaler's state in Keras variables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import Variable, ops

from halfstep.core.state import FLOAT_FIELDS, INT_FIELDS, State, Tensor
from halfstep.keras import _compat, _layers
from halfstep.keras._backends import scalars
from halfstep.keras._backends import state as model_state

_FLOATS = tuple(name for name in FLOAT_FIELDS if name != "scale")
_INTS = tuple(name for name in INT_FIELDS if name != "calm")


def seeds_of(model: keras.Model) -> list[Variable]:
    """The variables that hold the model's random state."""
    weights = set(map(id, model.weights))
    return [v for v in model.non_trainable_variables if id(v) not in weights]


def changed_by_a_pass(model: keras.Model) -> list[Variable]:
    """The seeds, metrics, statistics and recurrent state, but no table or frozen kernel."""
    small = [variable for variable in _compat.layer_state(model) if len(variable.shape) < 2]
    recurrent = _layers.recurrent_state(model)
    buffers = model_state.buffers(model)
    return [*seeds_of(model), *model.metrics_variables, *small, *recurrent, *buffers]


class Variables(NamedTuple):
    """The stock wrapper's two variables, and two vectors for the rest. Or their values."""

    calm: Variable
    scale: Variable
    floats: Variable
    ints: Variable


def create(add_variable: Callable[..., Variable]) -> Variables:
    """Make the variables with an optimizer's `add_variable`."""
    return Variables(
        add_variable((), dtype="int", name="step_counter"),
        add_variable((), dtype="float32", name="dynamic_scale"),
        add_variable((len(_FLOATS),), dtype="float32", name="scaler_floats"),
        add_variable((len(_INTS),), dtype="int", name="scaler_ints"),
    )


def assign(variables: Variables, state: State) -> None:
    """Write the state into the variables."""
    variables.calm.assign(ops.cast(state.calm, variables.calm.dtype))
    variables.scale.assign(state.scale)
    for variable, names in ((variables.floats, _FLOATS), (variables.ints, _INTS)):
        entries = [getattr(state, name) for name in names]
        variable.assign(scalars.vector(entries, variable.dtype))


def unpack(values: Sequence[Tensor]) -> State:
    """The state that the four variables' values stand for."""
    calm, scale, floats, ints = values
    float_fields = dict(zip(_FLOATS, floats, strict=True))
    int_fields = dict(zip(_INTS, ints, strict=True))
    return State(scale=scale, calm=calm, **float_fields, **int_fields)


def to_host(values: Sequence[Tensor]) -> State:
    """As `unpack`, in Python numbers. Waits on the device."""
    return unpack([scalars.to_numpy(value).tolist() for value in values])
