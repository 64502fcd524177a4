"""A call of a PyTorch module that updates nothing, as healing sees it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from halfstep._arrays import torch as arrays
from halfstep._errors import IndivisibleBatchError
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.trace import ROOT, Batch, Probe, Trace
from halfstep.step.calls import Answer, AnsweringCall
from halfstep.step.masks import Masks, Shares
from halfstep.step.repeatable import Undo
from halfstep.torch import _batches, _compat, _layers, _precision, _treated, _users_state
from halfstep.torch._attributes import AttributeSnapshot
from halfstep.torch._moments import Moment, Scope, bookmark_batch
from halfstep.torch._probe import ModelProbe, floats_in_result
from halfstep.torch._repeatable import in_float32

_GIVEN_TO_A_PART = (
    "That batch need not be your data: {path!r}, a part of the model, was given NaN or inf in a "
    "call of its own. They may come from the data, or from code before it that halfstep does not "
    "see. Call the model itself. If the caller is another module, such as a torch.fx trace, make "
    "the trainer with that module, or apply halfstep.full_range to it."
)


@dataclasses.dataclass
class Callee:
    """The module that is called, and how.

    Attributes:
        module: The model, or a part of it such as an encoder.
        scope: That of the model, which is what gets examined and repaired.
        run: Makes the call, with the module's hooks.
        has_autocast: Whether that is under float16 autocast. If not, the weights are float16.
        doubt_of_inputs: What is said if its inputs hold NaN or inf. It is empty for the model.
    """

    module: nn.Module
    scope: Scope
    run: Callable[..., object]
    has_autocast: bool
    doubt_of_inputs: str


@dataclasses.dataclass
class EarlierCalls:
    """What earlier calls of a module, in one mode, have shown.

    Attributes:
        may_change_model: If not, only the module's own attributes are put back, and no others.
        masks: The -inf that its results hold in float32 too, as scores may on purpose.
    """

    may_change_model: bool = True
    masks: Masks = dataclasses.field(default_factory=Masks)


class ModuleCall(AnsweringCall):
    """One call, with its arguments.

    Args:
        callee: What is called.
        batch: The positional arguments and the keywords. They may hold a cache that the call fills.
        earlier: What calls like it have shown. This call adds to that.
    """

    def __init__(self, callee: Callee, batch: Batch, earlier: EarlierCalls) -> None:
        self.batch = batch
        self._callee = callee
        self._scope = callee.scope
        self._earlier = earlier
        self._start = Moment(self._scope) if earlier.may_change_model else None
        self._restores = [bookmark_batch(batch), arrays.bookmark_randomness(self._scope.devices)]
        self._functions: list[object] = []
        if self._start is None:
            self._restores.append(AttributeSnapshot([callee.module]).restore)
        else:
            self._functions = _users_state.functions_of(self._scope.modules, ())
            self._restores += [self._start.restore, _users_state.bookmark(self._functions)]
        self._after_error: list[Undo] = []
        self.doubt_of_inputs = callee.doubt_of_inputs

    def attempt(self, float32: bool = False) -> Answer:
        """A new share of -inf costs two more passes, to learn whether float32 gives it too."""
        result = self._run(float32)
        lowest, highest = _ends_of(result)
        if not math.isfinite(highest):
            return Answer(result, is_finite=False)
        if float32 or lowest > -math.inf:
            return Answer(result, is_finite=True)
        shares = _shares_of_minus_inf(result)
        if self._earlier.masks.is_known(shares):
            return Answer(result, is_finite=True)
        self.rewind()
        on_purpose = _shares_of_minus_inf(self._run(float32=True))
        is_mask = self._earlier.masks.confirm(shares, on_purpose)
        self.rewind()
        return Answer(self._run(float32=False), is_finite=is_mask)

    def _run(self, float32: bool) -> object:
        args, kwargs = self.batch
        try:
            with in_float32(self._scope.model) if float32 else contextlib.nullcontext():
                return self._callee.run(*args, **kwargs)
        except Exception:  # It is raised again.
            self._after_error = self._after_error or self._bookmark()
            raise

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

    def note_for_later_calls(self) -> None:
        """Afterwards: learn how much a call like this one needs put back."""
        self._earlier.may_change_model = self._may_have_changed_model()

    def _may_have_changed_model(self) -> bool:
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

    def why_unrepeatable(self) -> str | None:
        functions = _users_state.functions_of(self._scope.modules, ())
        return _users_state.about_iterators((), functions, [self._callee.module])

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


def _measurable_in(result: object) -> list[Tensor]:
    dense = [x.detach() for x in floats_in_result(result) if _compat.is_dense(x)]
    return [x if x.itemsize > 1 else x.float() for x in dense if x.numel() and not x.is_meta]


def _ends_of(result: object) -> tuple[float, float]:
    """Its least value, and a greatest one that is finite only if each tensor's is. It waits."""
    ends = [torch.stack(x.aminmax()).float() for x in _measurable_in(result)]
    if not ends:
        return 0.0, 0.0
    lows, highs = torch.stack([each.to(ends[0].device) for each in ends]).cpu().unbind(1)
    return lows.min().item(), highs.abs().max().item()


def _shares_of_minus_inf(result: object) -> Shares:
    return tuple(int(x.isneginf().sum()) / x.numel() for x in _measurable_in(result))


def doubt_of_inputs_at(path: str) -> str:
    """What to say of NaN or inf in the inputs of the module at that path."""
    return "" if path == ROOT else _GIVEN_TO_A_PART.format(path=path)


def can_be_repeated(batch: Batch) -> bool:
    """Whether a call with these arguments uses none of them up."""
    return _users_state.about_iterators(batch, [], ()) is None
