"""What both JAX trainers do: hold a run's state in its place, and feed it to a compiled step."""

import abc
import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halfstep import _interrupts
from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core import alarms, formats, machine
from halfstep.core.rules import Rule
from halfstep.core.settings import StepOptions
from halfstep.core.state import State
from halfstep.core.status import StallMonitor, Status, explain_with_weights
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe
from halfstep.jax import _engine
from halfstep.jax._compiled import Compiled
from halfstep.jax._engine import Carry, Model
from halfstep.jax._layout import Layout, bytes_on_devices, mesh_sharding_in
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._patient import JaxPatient
from halfstep.step import healing
from halfstep.step.engine import Batch, Logs
from halfstep.step.healing import Healer
from halfstep.step.patient import examining_stalls

_ROOM_FOR_PLANS = 2**15  # Bytes. Orbax restores into arrays of the size that they have beforehand.


class Runner(abc.ABC):
    def __init__(self, rule: Rule, options: StepOptions, shard_slots: bool) -> None:
        self._rule, self._options = rule, options
        self._shard_slots, self._watch = shard_slots, StallMonitor(alarms.JAX)
        self._healer, self._compilations = Healer(self._watch), 0

    @property
    @abc.abstractmethod
    def params(self) -> PyTree: ...

    def _slot_shardings(self, layout: Layout, shardings: PyTree, opt_state: PyTree) -> PyTree:
        if not self._shard_slots:
            return shardings
        inner = layout.spread(shardings.inner_state, opt_state.inner_state)
        return shardings._replace(inner_state=inner)

    def _settle(self, model: Model, layout: Layout, carry: Carry, slots: PyTree) -> None:
        """Put the state in its place for good, and make the step that keeps it there."""
        layout.warn_if_unused()
        self._model, self._layout = model, layout
        self._shardings = Carry(layout.params, slots, layout.of(carry.state), layout.of(carry.key))
        self._carry = layout.own(carry, self._shardings)
        self._steps: dict[tuple[bool, int], Compiled] = {}

    def _executable(self, batch: Batch, float32: bool, pieces: int) -> jax.stages.Compiled:
        if (float32, pieces) not in self._steps:
            steps = self._options.accumulation_steps * pieces
            options = dataclasses.replace(self._options, accumulation_steps=steps)
            self._steps[float32, pieces] = Compiled(
                functools.partial(_engine.step, self._model, self._rule, options, self._layout),
                self._layout.mesh,
                warn=True,
                donate_argnums=0,
                out_shardings=(self._shardings, self._layout.replicated),
            )
        step = self._steps[float32, pieces]
        with self._model.in_float32() if float32 else contextlib.nullcontext():
            known, executable = len(step.executables), step.executable_for(self._carry, batch)
        self._compilations += len(step.executables) - known
        return executable

    @property
    def _step(self) -> Compiled:
        """The ordinary step."""
        return self._steps[False, 1]

    def _attempt(self, batch: Batch, float32: bool = False, pieces: int = 1) -> Logs:
        executable = self._executable(batch, float32, pieces)
        with _interrupts.deferred():  # The old arrays are gone before the new ones are in place.
            self._carry, logs = executable(self._carry, batch)
        return logs

    @abc.abstractmethod
    def _probe(self) -> Probe: ...

    @abc.abstractmethod
    def _apply(self, plan: Plan) -> None: ...

    def _repair(self, plan: Plan) -> None:
        self._apply(plan)
        self._steps.clear()

    def _patient(self, batch: Batch) -> JaxPatient:
        def set_scaler(state: State) -> None:
            scaler = self._layout.own(arrays.as_arrays(state), self._shardings.opt_state.scaler)
            self._carry = self._carry._replace(opt_state=self.opt_state._replace(scaler=scaler))

        methods = self._attempt, self._probe, self._repair, self._host_scaler, set_scaler
        return JaxPatient(batch, self._options.accumulation_steps, *methods)

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """Train on one batch. Return `loss`, `loss_scale` and `skipped_steps`, still on the device.

        Raises:
            halfstep.StallError: After `stall_after` hopeless skips in a row.
        """
        if self._layout.mesh is None and (sharding := mesh_sharding_in(batch)):
            layout = Layout(self._carry.params, sharding)
            opt_state = self._carry.opt_state
            slots = self._slot_shardings(layout, layout.of(opt_state), opt_state)
            self._settle(self._model, layout, self._carry, slots)
        batch = self._layout.put_batch(batch)
        if self._options.heal:
            with _interrupts.deferred():
                logs = self._healer.step(self._patient(batch), self._rule, self._options.retries)
            logs = {
                name: x if isinstance(x, jax.Array | dict) else np.asarray(x)
                for name, x in logs.items()
            }
        else:
            logs = self._attempt(batch)
        with examining_stalls(lambda: self._patient(batch)):
            explain = explain_with_weights(self._is_finite)
            self._watch.after(1, self._rule, self._host_scaler, explain)
        return logs

    def _is_finite(self) -> bool:
        return all(jnp.isfinite(weight).all() for weight in jax.tree.leaves(self._carry.params))

    def _host_scaler(self) -> State:
        return State(*(x.item() for x in jax.device_get(self._carry.opt_state.scaler)))

    def status(self) -> Status:
        """The scaler's state. Waits on the device."""
        return self._watch.status(self._host_scaler())

    @property
    def opt_state(self) -> LossScaledState:
        """The state of the scaler and of the optimizer."""
        return self._carry.opt_state

    @opt_state.setter
    def opt_state(self, opt_state: LossScaledState) -> None:
        self._replace(opt_state=opt_state)

    @property
    def state(self) -> PyTree:
        """The current model state."""
        return self._carry.state

    @property
    def compilations(self) -> int:
        """How many times the training step has been compiled."""
        return self._compilations

    def bytes_per_device(self) -> dict[int, dict[str, int]]:
        """For each local device's id, its bytes of `params`, `opt_state` and `state`."""
        parts = {n: bytes_on_devices(getattr(self._carry, n)) for n in Carry._fields[:3]}
        return {id_: {n: part[id_] for n, part in parts.items()} for id_ in sorted(parts["params"])}

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as a pytree of sharded arrays that Orbax can save."""
        parts = {name: part for name, part in self._carry._asdict().items() if part is not None}
        if self._options.heal or self._healer.plan.layers:
            record = healing.to_bytes(self._healer.state_dict(), _ROOM_FOR_PLANS)
            parts["healing"] = jax.device_put(record, self._layout.replicated)
        return formats.JAX_TRAINER.write(parts)

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Resume from `state_dict`, which may come from another mesh. Only a plan compiles anew."""
        content = formats.JAX_TRAINER.read(state_dict)
        self._replace(**{name: content.get(name) for name in Carry._fields})
        self._load_healing(content)

    def _load_healing(self, content: formats.Stored) -> None:
        record = healing.from_bytes(content["healing"]) if "healing" in content else None
        self._healer.load_state_dict(record, self._repair)

    def _replace(self, **parts: PyTree) -> None:
        for name, part in parts.items():
            expected, received = (
                jax.tree.map(jnp.shape, x) for x in (getattr(self._carry, name), part)
            )
            if jax.tree.flatten(expected) != jax.tree.flatten(received):
                raise ValueError(
                    f"`{name}` does not match this trainer's. Expected the shapes {expected}. "
                    f"Received: {received}"
                )
        if "opt_state" in parts:
            scaler = machine.adopt(self._rule, jax.device_get(parts["opt_state"].scaler))
            parts["opt_state"] = parts["opt_state"]._replace(scaler=arrays.as_arrays(scaler))
        owned = {
            name: self._layout.own(
                arrays.cast_like(part, getattr(self._carry, name)), getattr(self._shardings, name)
            )
            for name, part in parts.items()
        }
        self._carry = self._carry._replace(**owned)
        self._watch.reset()
