"""What a compiled step is given: a model as pure functions, and the state that they work on."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core.state import Scalar
from halfstep.jax._opt_state import LossScaledState
from halfstep.step.engine import Batch, Logs


class Carry(NamedTuple):
    """Everything that a step reads and replaces."""

    params: PyTree
    opt_state: LossScaledState
    state: PyTree
    key: jax.Array | None


class Keys(NamedTuple):
    """What a step makes of the carry's key."""

    for_later_steps: jax.Array
    for_this_step: jax.Array


def split_key(key: jax.Array) -> Keys:
    """Split the carry's key as a step does."""
    return Keys(*jax.random.split(key))


class Model(abc.ABC):
    """What a step needs from a model and its optimizer. All methods are pure."""

    has_overwritten = False
    """Whether some "gradients" are really their variables' next values, as in float8 layers."""

    weight_fn: Callable[[Batch], Scalar] | None = None
    """Counts what the loss of a micro-batch is a mean over. Without it, all count the same."""

    @abc.abstractmethod
    def forward(
        self, params: PyTree, state: PyTree, batch: Batch, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree, Logs]:
        """Return the loss, the new state and a dict to log."""

    @abc.abstractmethod
    def update(
        self, grads: PyTree, slots: PyTree, params: PyTree, loss: jax.Array
    ) -> tuple[PyTree, PyTree]:
        """Apply true gradients. Return the new parameters and optimizer state."""

    @abc.abstractmethod
    def in_float32(self) -> AbstractContextManager[object]:
        """A block in which `forward` is traced with nothing in half precision."""

    def commit(self, old: PyTree, new: PyTree, applied: Scalar, loss_finite: Scalar) -> PyTree:
        """The state to go on with."""
        return arrays.keep_finite_if(applied, old, new)

    def seeds_in(self, state: PyTree) -> PyTree:
        """The part of the state that moves on even in a step that is skipped."""
        return None

    def with_seeds(self, state: PyTree, seeds: PyTree) -> PyTree:
        """The state, with what `seeds_in` gave in its place."""
        return state

    def logs(self, state: PyTree) -> Logs:
        """What a step logs of the state, such as running metrics."""
        return {}

    def differentiated(self, tree: PyTree) -> PyTree:
        """`tree`, shaped like the parameters, with `None` where there is no true gradient."""
        return tree

    def merge(self, differentiated: PyTree, tree: PyTree) -> PyTree:
        """The inverse of `differentiated`, taking what is missing from `tree`."""
        return differentiated
