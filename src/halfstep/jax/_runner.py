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
from halfstep.diagnosis.plan import ALL_RESCALED, Plan
from halfstep.diagnosis.trace import Probe
from halfstep.jax import _stored
from halfstep.jax._layout import Layout, bytes_on_devices, mesh_sharding_in
from halfstep.jax._model import Carry, Model
from halfstep.jax._opt_state import LossScaledState
from halfstep.jax._repeatable import JaxStep
from halfstep.jax._run import Run
from halfstep.step import records
from halfstep.step.check_budget import CheckBudget
from halfstep.step.engine import Batch
from halfstep.step.repeatable import Undo
from halfstep.step.supervisor import Supervisor

_ROOM_FOR_PLANS = 2**15  # Bytes. Orbax restores into arrays of the size that they have beforehand.


_SIZED_PARTS = ("params", "opt_state", "state")


class Runner(abc.ABC):
    """The base of both trainers. A subclass calls `_settle` once it has its model's state."""

    def __init__(self, rule: Rule, options: StepOptions, shard_slots: bool) -> None:
        self._rule = rule
        self._options = options
        self._shard_slots = shard_slots
        self._supervisor = Supervisor(StallMonitor(alarms.JAX))
        self._updates = 0  # Steps, and replacements of parts of the carry.
        self._was_given_a_plan = False  # By `repair`, or by a checkpoint.
        self._check_budget = CheckBudget()
        self._earlier_compilations = 0  # Before the state last moved to another layout.
        self._placed: Run | None = None  # `None` while a Keras model is not built.

    @property
    @abc.abstractmethod
    def params(self) -> PyTree:
        """The current parameters."""

    @abc.abstractmethod
    def _probe(self) -> Probe:
        """A probe of the model as it is now."""

    @abc.abstractmethod
    def _halfstep_plan(self) -> Plan:
        """The plan that the model has now, which is what `plan_of` gives."""

    @abc.abstractmethod
    def _apply(self, plan: Plan) -> Undo:
        """Keep the plan's layers in float32, and return a function that takes that back."""

    def _plan_with_full_range(self) -> Plan:
        """The plan that the model would have after `full_range`."""
        return self._halfstep_plan() | ALL_RESCALED

    def _advise_on_serving(self) -> str:
        """What a healing warning says of the use of the weights outside the trainer."""
        return ""

    def _halfstep_repair(self, plan: Plan) -> None:
        """Add to the plan, as `repair` and `full_range` do. The step is compiled again."""
        if plan.layers:
            self._apply(plan)
            self._was_given_a_plan = True
            if self._placed is not None:
                self._placed.steps = {}

    # Placing the state

    def _slot_shardings(self, layout: Layout, shardings: PyTree, opt_state: PyTree) -> PyTree:
        """The optimizer's shardings, spread over the data-parallel devices if the user asked."""
        if not self._shard_slots:
            return shardings
        inner = layout.spread(shardings.inner_state, opt_state.inner_state)
        return shardings._replace(inner_state=inner)

    def _settle(self, model: Model, layout: Layout, carry: Carry, slots: PyTree) -> None:
        """Put the state in its place for good, and make the step that keeps it there."""
        layout.warn_if_unused()
        self._earlier_compilations = self.compilations
        self._placed = Run(model, self._rule, self._options, layout, carry, slots)

    def _follow_mesh_of(self, batch: Batch) -> None:
        """If the state is on no mesh and the batch is on one, move the state there."""
        run = self._run
        if run.layout.mesh is not None:
            return
        sharding = mesh_sharding_in(batch)
        if sharding is None:
            return
        layout = Layout(run.carry.params, sharding)
        opt_state = run.carry.opt_state
        slots = self._slot_shardings(layout, layout.of(opt_state), opt_state)
        self._settle(run.model, layout, run.carry, slots)

    @property
    def _run(self) -> Run:
        if self._placed is None:
            raise ValueError("The model is not built. Build it first, or give the trainer a batch.")
        return self._placed

    # Training

    def step(self, batch: Batch) -> dict[str, jax.Array]:
        """Train on one batch. Return `loss`, `loss_scale` and `skipped_steps`, still on the device.

        Raises:
            halfstep.StallError: After `stall_after` hopeless skips in a row.
        """
        self._follow_mesh_of(batch)
        batch = self._run.layout.put_batch(batch)
        step = JaxStep(
            self._run,
            batch,
            probe=self._probe,
            plan=self._halfstep_plan,
            full_range=self._plan_with_full_range,
            apply=self._apply,
            advice=self._advise_on_serving,
        )
        with self._supervisor.running(step) as result:
            self._updates += 1
            self._check_budget.earn(1)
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
        if self._placed is None:
            return 0
        return self._earlier_compilations + self._placed.compilations

    def bytes_per_device(self) -> dict[int, dict[str, int]]:
        """For each local device's id, its bytes of `params`, `opt_state` and `state`."""
        carry = self._run.carry
        by_part = {name: bytes_on_devices(getattr(carry, name)) for name in _SIZED_PARTS}
        by_device = {}
        for device in sorted(by_part["params"]):
            by_device[device] = {name: sizes[device] for name, sizes in by_part.items()}
        return by_device

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, as a pytree of sharded arrays that Orbax can save."""
        parts = {name: part for name, part in self._run.carry._asdict().items() if part is not None}
        has_plan = False
        if self._options.heal or self._was_given_a_plan:
            has_plan = bool(self._halfstep_plan().layers)
            stored = self._supervisor.healer.state_dict(self._halfstep_plan())
            record = records.to_bytes(stored, _ROOM_FOR_PLANS)
            parts["healing"] = jax.device_put(record, self._run.layout.replicated)
        return _stored.written(parts, has_plan)

    def load_state_dict(self, state_dict: formats.Stored) -> None:
        """Resume from `state_dict`, which may come from another mesh. Only a plan compiles anew."""
        content = formats.JAX_TRAINER.read(state_dict)
        record = _stored.record_in(state_dict)
        parts = {}
        for name, like in self._run.carry._asdict().items():
            parts[name] = _stored.in_containers_of(like, content.get(name))
        self._replace(**parts)
        self._load_healing(record)

    def _load_healing(self, record: formats.Stored | None) -> None:
        healer = self._supervisor.healer
        healer.load_state_dict(record, self._halfstep_plan(), self._halfstep_repair)

    def _replace(self, **parts: PyTree) -> None:
        """Put copies of these in place of the carry's parts, in the same dtypes and shardings."""
        run = self._run
        for name, part in parts.items():
            _check_shapes(name, part, like=getattr(run.carry, name))
        if "opt_state" in parts:
            opt_state = parts["opt_state"]
            scaler = machine.adopt(self._rule, jax.device_get(opt_state.scaler))
            parts["opt_state"] = opt_state._replace(scaler=arrays.as_arrays(scaler))
        owned = {}
        for name, part in parts.items():
            typed = arrays.cast_like(part, getattr(run.carry, name))
            owned[name] = run.layout.own(typed, getattr(run.shardings, name))
        run.carry = run.carry._replace(**owned)
        self._updates += 1
        self._supervisor.monitor.reset()


def _check_shapes(name: str, part: PyTree, like: PyTree) -> None:
    expected = jax.tree.map(jnp.shape, like)
    received = jax.tree.map(jnp.shape, part)
    if jax.tree.flatten(expected) != jax.tree.flatten(received):
        raise ValueError(
            f"`{name}` does not match this trainer's. Expected the shapes {expected}. "
            f"Received: {received}"
        )


def _as_array(log: Any) -> Any:
    """Healing logs Python numbers."""
    return np.asarray(log) if isinstance(log, int | float) else log
