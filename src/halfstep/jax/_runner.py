"""What both JAX trainers do: hold a run's state in its place, and feed it to a compiled step."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halfstep._arrays import jax as arrays
from halfstep._arrays.jax import PyTree
from halfstep.core import alarms, formats, machine
from halfstep.core.rules import Rule
from halfstep.core.settings import StepOptions
from halfstep.core.status import StallMonitor, Status
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Probe
from halfstep.jax._compiled import Compiled
from halfstep.jax._engine import Carry, Model
from halfstep.jax._layout import Layout, bytes_on_devices, mesh_sharding_in
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._repeatable import JaxStep
from halfstep.jax._run import Run
from halfstep.step import records
from halfstep.step.engine import Batch
from halfstep.step.repeatable import Undo
from halfstep.step.supervisor import Supervisor

_ROOM_FOR_PLANS = 2**15  # Bytes. Orbax restores into arrays of the size that they have beforehand.


class Runner(abc.ABC):
    def __init__(self, rule: Rule, options: StepOptions, shard_slots: bool) -> None:
        self._rule, self._options = rule, options
        self._shard_slots = shard_slots
        self._supervisor = Supervisor(StallMonitor(alarms.JAX))
        self._earlier_compilations = 0  # Before the state last moved to another layout.
        self._placed: Run | None = None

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
        self._earlier_compilations = self.compilations
        self._placed = Run(model, self._rule, self._options, layout, carry, slots)

    @property
    def _run(self) -> Run:
        if self._placed is None:
            raise ValueError("The model is not built. Build it first, or give the trainer a batch.")
        return self._placed

    @property
    def _step(self) -> Compiled:
        """The ordinary step."""
        return self._run.steps[False, 1]

    @abc.abstractmethod
    def _probe(self) -> Probe: ...

    @abc.abstractmethod
    def _apply(self, plan: Plan) -> Undo:
        """Keep the plan's layers in float32, and return a function that takes that back."""

    def _repair(self, plan: Plan) -> None:
        self._apply(plan)
        self._run.steps = {}

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """Train on one batch. Return `loss`, `loss_scale` and `skipped_steps`, still on the device.

        Raises:
            halfstep.StallError: After `stall_after` hopeless skips in a row.
        """
        if self._run.layout.mesh is None and (sharding := mesh_sharding_in(batch)):
            layout = Layout(self._run.carry.params, sharding)
            opt_state = self._run.carry.opt_state
            slots = self._slot_shardings(layout, layout.of(opt_state), opt_state)
            self._settle(self._run.model, layout, self._run.carry, slots)
        batch = self._run.layout.put_batch(batch)
        step = JaxStep(self._run, batch, probe=self._probe, apply=self._apply)
        with self._supervisor.running(step) as result:
            return {name: _as_array(value) for name, value in result.logs.items()}

    def status(self) -> Status:
        """The scaler's state. Waits on the device."""
        return self._supervisor.status(self._run.read_scaler())

    @property
    def opt_state(self) -> LossScaledState:
        """The state of the scaler and of the optimizer."""
        return self._run.carry.opt_state

    @opt_state.setter
    def opt_state(self, opt_state: LossScaledState) -> None:
        self._replace(opt_state=opt_state)

    @property
    def state(self) -> PyTree:
        """The current model state."""
        return self._run.carry.state

    @property
    def compilations(self) -> int:
        """How many times the training step has been compiled."""
        return self._earlier_compilations + (self._placed.compilations if self._placed else 0)

    def bytes_per_device(self) -> dict[int, dict[str, int]]:
        """For each local device's id, its bytes of `params`, `opt_state` and `state`."""
        parts = {n: bytes_on_devices(getattr(self._run.carry, n)) for n in Carry._fields[:3]}
        return {id_: {n: part[id_] for n, part in parts.items()} for id_ in sorted(parts["params"])}

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as a pytree of sharded arrays that Orbax can save."""
        parts = {name: part for name, part in self._run.carry._asdict().items() if part is not None}
        if self._options.heal or self._supervisor.healer.repairer.plan.layers:
            record = records.to_bytes(self._supervisor.healer.state_dict(), _ROOM_FOR_PLANS)
            parts["healing"] = jax.device_put(record, self._run.layout.replicated)
        return formats.JAX_TRAINER.write(parts)

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Resume from `state_dict`, which may come from another mesh. Only a plan compiles anew."""
        content = formats.JAX_TRAINER.read(state_dict)
        self._replace(**{name: content.get(name) for name in Carry._fields})
        self._load_healing(content)

    def _load_healing(self, content: formats.Stored) -> None:
        record = records.from_bytes(content["healing"]) if "healing" in content else None
        self._supervisor.healer.load_state_dict(record, self._repair)

    def _replace(self, **parts: PyTree) -> None:
        for name, part in parts.items():
            expected, received = (
                jax.tree.map(jnp.shape, x) for x in (getattr(self._run.carry, name), part)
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
            name: self._run.layout.own(
                arrays.cast_like(part, getattr(self._run.carry, name)),
                getattr(self._run.shardings, name),
            )
            for name, part in parts.items()
        }
        self._run.carry = self._run.carry._replace(**owned)
        self._supervisor.monitor.reset()


def _as_array(log: Any) -> Any:
    """Healing logs Python numbers."""
    return np.asarray(log) if isinstance(log, int | float) else log
