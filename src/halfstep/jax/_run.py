"""A run's state in its place on the devices, with the compiled steps that keep it there."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core.rules import Rule
from halfstep.core.settings import StepOptions
from halfstep.core.state import State
from halfstep.jax import _compat, _engine
from halfstep.jax._compiled import Compiled
from halfstep.jax._layout import Layout
from halfstep.jax._model import Carry, Model
from halfstep.step.engine import Batch, StepResult
from halfstep.step.repeatable import Undo


class _Variant(NamedTuple):
    """How an attempt differs from the ordinary step. Each variant is compiled by itself."""

    float32: bool
    pieces: int


class Run:
    """Owns the carry. Each attempt uses up its arrays, and puts new ones in their place."""

    def __init__(
        self,
        model: Model,
        rule: Rule,
        options: StepOptions,
        layout: Layout,
        carry: Carry,
        slots: PyTree,
    ) -> None:
        """`slots` holds the shardings of the optimizer's state."""
        self.model = model
        self.rule = rule
        self.options = options
        self.layout = layout
        self.shardings = Carry(layout.params, slots, layout.of(carry.state), layout.of(carry.key))
        self.carry = layout.own(carry, self.shardings)
        self.compilations = 0
        self.steps: dict[_Variant, Compiled] = {}

    def attempt(self, batch: Batch, float32: bool, pieces: int) -> StepResult:
        """Run the step program, and compile it first if need be."""
        step = self.compiled_step(float32, pieces)
        known = len(step.executables)
        with self.model.in_float32() if float32 else contextlib.nullcontext():
            executable = step.executable_for(self.carry, batch)
        self.compilations += len(step.executables) - known
        with _compat.forgetting_failed_effects():
            carry, result = executable(self.carry, batch)
            if self.options.heal:  # An error has to be seen before the old carry is given up.
                jax.block_until_ready(result)
        self.carry = carry
        return result

    @property
    def is_whole(self) -> bool:
        """False after an error in a step to which the carry was donated."""
        return not any(array.is_deleted() for array in jax.tree.leaves(self.carry))

    def compiled_step(self, float32: bool = False, pieces: int = 1) -> Compiled:
        """The step, with each micro-batch in so many pieces."""
        variant = _Variant(float32, pieces)
        if variant not in self.steps:
            micro_batches = self.options.accumulation_steps * pieces
            options = dataclasses.replace(self.options, accumulation_steps=micro_batches)
            self.steps[variant] = Compiled(
                functools.partial(_engine.step, self.model, self.rule, options, self.layout),
                self.layout.mesh,
                warn=True,
                survives_errors=options.heal,
                donate_argnums=0,
                out_shardings=(self.shardings, self.layout.replicated),
            )
        return self.steps[variant]

    def bookmark_randomness(self) -> Undo:
        """Return a function that rewinds the key, and any seeds in the state, to now."""
        saved = _copied((self.carry.key, self.model.seeds_in(self.carry.state)))

        def rewind() -> None:
            key, seeds = _copied(saved)
            state = self.model.with_seeds(self.carry.state, seeds)
            self.carry = self.carry._replace(key=key, state=state)

        return rewind

    def read_scaler(self) -> State:
        """The scaler's state, as Python numbers. Waits on the device."""
        return State(*(x.item() for x in jax.device_get(self.carry.opt_state.scaler)))

    def read_retries(self) -> int:
        """How many extra attempts the scaler has counted. Waits on the device."""
        return int(self.carry.opt_state.scaler.retried)

    def write_scaler(self, state: State) -> None:
        """Replace the scaler's state."""
        scaler = self.layout.own(arrays.as_arrays(state), self.shardings.opt_state.scaler)
        self.carry = self.carry._replace(opt_state=self.carry.opt_state._replace(scaler=scaler))


def _copied(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, tree)
