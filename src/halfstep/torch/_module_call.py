"""A call of a PyTorch module that updates nothing, as healing sees it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from halfstep._arrays import torch as arrays
from halfstep._errors import IndivisibleBatchError
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import Batch, Probe, Trace
from halfstep.step.calls import Answer, AnsweringCall
from halfstep.step.repeatable import Undo
from halfstep.torch import _batches, _compat, _layers, _precision, _treated, _users_state
from halfstep.torch._moments import Moment, Scope, bookmark_batch
from halfstep.torch._probe import ModelProbe, floats_in_result
from halfstep.torch._repeatable import in_float32

_OUTSIDE_THE_CALL = "If these inputs were computed in float16, that may be the cause."


@dataclasses.dataclass
class Callee:
    """The module that is called, and how.

    Attributes:
        module: The model, or a part of it such as an encoder.
        scope: That of the model, which is what gets examined and repaired.
        run: Makes the call, with the module's hooks.
        has_autocast: Whether that is under float16 autocast. If not, the weights are float16.
    """

    module: nn.Module
    scope: Scope
    run: Callable[..., object]
    has_autocast: bool


class ModuleCall(AnsweringCall):
    """One call, with its arguments.

    Args:
        callee: What is called.
        batch: The positional arguments and the keywords. They may hold a cache that the call fills.
        may_change_model: If not, only the arguments and the random state are put back.
    """

    def __init__(self, callee: Callee, batch: Batch, may_change_model: bool) -> None:
        self.batch = batch
        self._callee = callee
        self._scope = callee.scope
        self._start = Moment(self._scope) if may_change_model else None
        self._restores = [bookmark_batch(batch), arrays.bookmark_randomness(self._scope.devices)]
        self._functions: list[object] = []
        if self._start is not None:
            self._functions = _users_state.functions_of(self._scope.modules, ())
            self._restores += [self._start.restore, _users_state.bookmark(self._functions)]
        self._after_error: list[Undo] = []
        if _layers.bare(callee.module) is not self._scope.model:
            self.doubt_of_inputs = _OUTSIDE_THE_CALL

    def attempt(self, float32: bool = False) -> Answer:
        args, kwargs = self.batch
        try:
            with in_float32(self._scope.model) if float32 else contextlib.nullcontext():
                result = self._callee.run(*args, **kwargs)
        except Exception:  # It is raised again.
            self._after_error = self._after_error or self._bookmark()
            raise
        return Answer(result, _is_finite(result))

    def rewind(self) -> None:
        for restore in self._restores:
            restore()

    def _bookmark(self) -> list[Undo]:
        functions = _users_state.functions_of(self._scope.modules, ())
        moment = Moment(self._scope, whole=True)
        return [moment.restore, bookmark_batch(self.batch), _users_state.bookmark(functions)]

    def return_to_error(self) -> None:
        """Leave all as the first error did. A hook may raise one once it has what it came for."""
        for restore in self._after_error:
            restore()

    def may_have_changed_model(self) -> bool:
        """Afterwards: whether a call like this one needs more put back than its arguments."""
        if self._start is None:
            return False
        has_hooks = any(_compat.hooks_of(module) for module in self._scope.modules)
        if has_hooks and self._functions:
            return True
        has_generators = bool(self._start.attributes.generators)
        return has_generators or self._start.differs_from(Moment(self._scope))

    def micro_batches(self, pieces: int) -> list[Batch]:
        if pieces == 1:
            return [self.batch]
        if not _treated.can_run_twice(self.batch):
            raise IndivisibleBatchError("A call that is given a cache cannot be split.")
        return [part for part, _ in _batches.split(self.batch, pieces)]

    def probe(self) -> Probe:
        return _CallProbe(self._callee)

    def plan(self) -> Plan:
        return _precision.current_plan(self._scope.model)

    def repair(self, plan: Plan) -> Undo:
        return _precision.apply_undoably(self._scope.model, plan)


class _CallProbe(ModelProbe):
    """Makes the call as the user made it, and takes back all that it changes."""

    def __init__(self, callee: Callee) -> None:
        super().__init__(callee.scope.model, None)
        self._is_tried_as_half = False
        self._has_autocast = callee.has_autocast
        self._callee = callee
        self._functions = _users_state.functions_of(callee.scope.modules, ())

    def held_objects(self) -> Iterable[object]:
        return self._callee.scope.attributes().generators

    def run(self, batch: Batch, trace: Trace, plan: Plan | None) -> None:
        with contextlib.ExitStack() as undo:
            undo.callback(Moment(self._callee.scope).restore_values)
            undo.callback(bookmark_batch(batch))
            undo.callback(_users_state.bookmark(self._functions))
            super().run(batch, trace, plan)

    def _outputs(self, batch: Batch) -> list[Tensor]:
        """A model that gives only ids or classes is compared by those."""
        args, kwargs = batch
        result = _layers.bare(self._callee.module)(*args, **kwargs)
        tensors = [x for x in _batches.arrays_in(result) if isinstance(x, Tensor)]
        return floats_in_result(result) or [x.float() for x in tensors if not x.is_complex()]

    def _set_mode(self, model: nn.Module, training: bool, undo: contextlib.ExitStack) -> None:
        """Each module stays in the mode that the user chose."""


def _is_finite(result: object) -> bool:
    """Only the greatest value is asked, since scores hold -inf on purpose. Waits on the device."""
    tensors = [x.detach() for x in floats_in_result(result) if x.numel() and _compat.is_dense(x)]
    greatest = [x.max() if x.itemsize > 1 else x.float().max() for x in tensors if not x.is_meta]
    if not greatest:
        return True
    on_one_device = [value.to(greatest[0].device, torch.float32) for value in greatest]
    return bool(torch.stack(on_one_device).isfinite().all())
