"""`heal=True` outside the training passes: in evaluation, prediction and generation.

Whatever loop does those, it calls the model. So the outermost call is what gets checked and healed,
before a sampler or a metric can see its result.
"""

import contextlib
import contextvars
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from halfstep import _patching
from halfstep._arrays import torch as arrays
from halfstep._text import printable
from halfstep.diagnosis.trace import ROOT
from halfstep.integrations import accelerates_autocast, bitsandbytes, torchmetrics
from halfstep.step.calls import CallHealer
from halfstep.step.check_budget import CheckBudget
from halfstep.step.messages import Messages
from halfstep.torch import _compat, _layers, _locks, _lockstep, _own_passes
from halfstep.torch._copies import MutationCache
from halfstep.torch._module_call import (
    Callee,
    EarlierCalls,
    ModuleCall,
    can_be_repeated,
    doubt_of_inputs_at,
)
from halfstep.torch._moments import Scope
from halfstep.torch._others import Models

_TITLE = "Inference"
_GIVEN_AN_ITERATOR = (
    "A call of the model is given an iterator, so halfstep cannot make it again, and does not "
    "heal it. Pass a list instead."
)


class Wrapping(NamedTuple):
    """A trainer has put a module's `forward` under float16 autocast, for the length of a block."""

    module: nn.Module
    block: _patching.Liftable


WRAPPING = contextvars.ContextVar[Wrapping | None]("wrapping", default=None)


class Watch:
    """Over the calls of one run's models. It is on them until it is ended, or they are copied."""

    def __init__(self) -> None:
        self._watched = weakref.WeakKeyDictionary[nn.Module, _WatchedCall]()
        self._told = Messages()
        self._asked: list[int] = []

    def over(self, model: nn.Module, owners: Sequence[object]) -> None:
        """Watch the model and the owners' models. It costs little to say so again."""
        asked = [id(model), *map(id, owners)]
        bare = _layers.bare(model)
        if asked == self._asked and (self._is_watching(bare) or _compat.is_fully_sharded(bare)):
            return
        self._asked = asked
        for path, member in Models(model, owners).members.items():
            if any(map(_compat.is_fully_sharded, member.modules())):
                continue  # No rank can run it alone.
            title = _TITLE if path == ROOT else f"{_TITLE} of {printable(path)}"
            whole = _layers.bare(member)
            names = {module: name for name, module in whole.named_modules()}
            for module in _entrances(member):
                if not self._is_watching(module):
                    own_path = _layers.path_of(names.get(module, ""))
                    self._watched[module] = _WatchedCall(module, own_path, whole, title, self._told)

    def _is_watching(self, module: nn.Module) -> bool:
        """The watch of a later run takes this one away."""
        return (
            module in self._watched
            and vars(module).get(_compat.WHOLE_CALL) is self._watched[module]
        )

    def check_next(self) -> None:
        """A loop begins. Compare the next call of each with float32, and look for new parts."""
        self._asked = []
        for watched in self._watched.values():
            watched.check_next()

    def count_step(self, seems_to_diverge: bool) -> None:
        """A training step has changed the weights."""
        for watched in self._watched.values():
            watched.count_step(seems_to_diverge)

    @contextlib.contextmanager
    def letting_in(self, module: nn.Module) -> Iterator[None]:
        """A block whose first call of the module is no call of the model, but only holds some."""
        watched = self._watched.get(module)
        if watched is not None:
            watched.lets_next_call_through = True
        try:
            yield
        finally:
            if watched is not None:
                watched.lets_next_call_through = False

    def end(self) -> None:
        """Leave the models as they were, but for their repairs."""
        for watched in self._watched.values():
            watched.remove()
        self._watched.clear()


def _entrances(model: nn.Module) -> list[nn.Module]:
    """The model, each pretrained one in it, and their children that have weights."""
    bare = _layers.bare(model)
    root = _layers.root(model)
    pretrained = [module for module in bare.modules() if hasattr(type(module), "save_pretrained")]
    found: list[nn.Module] = [model] if isinstance(model, nn.DataParallel) else []
    found += [bare, root, *pretrained]
    for outer in (root, *pretrained[:1]):
        found += _children_with_weights(outer)
    return [each for each in dict.fromkeys(found) if not isinstance(each, torch.jit.ScriptModule)]


def _children_with_weights(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _children_with_weights(child)
        elif next(child.parameters(), None) is not None and not torchmetrics.is_metric(child):
            yield child


class _WatchedCall:
    """Stands in for the calls of one module. It keeps neither that nor the model alive."""

    def __init__(
        self, module: nn.Module, path: str, model: nn.Module, title: str, told: Messages
    ) -> None:
        self._module = weakref.ref(module)
        self._model = weakref.ref(model)
        earlier = vars(module).get(_compat.WHOLE_CALL)
        if isinstance(earlier, _WatchedCall):
            earlier.remove()
        self._compiled: Callable[..., object] | None = vars(module).get(_compat.WHOLE_CALL)
        self._doubt_of_inputs = doubt_of_inputs_at(path)
        self._healer = CallHealer(title, told)
        self._cache = MutationCache()
        self._lock = _locks.of(model)
        self.lets_next_call_through = False
        self._follows_a_step = False
        self._budget = CheckBudget()
        self._earlier: dict[bool, EarlierCalls] = {}  # By whether it is in training mode.
        self._needs_other_ranks: dict[bool, bool] = {}  # Likewise.
        _compat.keep_from_replicas(_WatchedCall)
        _keep_watches_through_compiling()
        vars(module)[_compat.WHOLE_CALL] = self

    def __reduce__(self) -> tuple[object, ...]:
        """Some modules pickle all their attributes. This one becomes `None`."""
        return type(None), ()

    def __bool__(self) -> bool:
        """PEFT takes a module to be compiled if this attribute is true."""
        return self._compiled is not None

    def take_over_compiled_call(self, module: nn.Module) -> None:
        """`module.compile()` has put a compiled call in this one's place. Stand in for that."""
        if module is self._module():  # A shallow copy may have held this too.
            self._compiled = vars(module)[_compat.WHOLE_CALL]
            vars(module)[_compat.WHOLE_CALL] = self

    def remove(self) -> None:
        """Give the module back what it had."""
        attributes = getattr(self._module(), "__dict__", {})
        if attributes.get(_compat.WHOLE_CALL) is self:
            del attributes[_compat.WHOLE_CALL]
            if self._compiled is not None:
                attributes[_compat.WHOLE_CALL] = self._compiled

    def check_next(self) -> None:
        """Compare the next call with float32."""
        self._healer.check_next()
        self._earlier.clear()

    def count_step(self, seems_to_diverge: bool) -> None:
        """The next call may be the first of an evaluation."""
        self._healer.is_run_diverging = seems_to_diverge
        self._follows_a_step = True
        self._budget.earn(1)

    def _count_call(self) -> None:
        """Check the first call after training, unless the two alternate too often for that."""
        self._budget.earn(1)
        if self._follows_a_step and self._budget.spend():
            self.check_next()
        self._follows_a_step = False

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or _own_passes.is_inside():
            return self._run(*args, **kwargs)
        if self.lets_next_call_through:
            self.lets_next_call_through = False
            return self._run(*args, **kwargs)
        module = self._module()
        assert module is not None
        with _own_passes.marked():
            if not _compat.is_running_code_as_written() or self._lock.may_be_waiting_for(module):
                return self._run(*args, **kwargs)
            with self._lock.taken(module):
                return self._run_outermost(module, (args, kwargs))

    def _run(self, /, *args: object, **kwargs: object) -> object:
        if self._compiled is not None:
            return self._compiled(*args, **kwargs)
        return getattr(self._module(), _compat.CALL)(*args, **kwargs)

    def _run_outermost(
        self, module: nn.Module, batch: tuple[tuple[object, ...], dict[str, object]]
    ) -> object:
        model = self._model()
        if model is None:  # Only this part of it is left.
            model = module
        wrapping = WRAPPING.get()
        has_autocast = _has_autocast(module, wrapping)
        is_float16 = has_autocast or _is_half(module)
        if self._needs_other_ranks.get(module.training) or not is_float16:
            return self._run(*batch[0], **batch[1])
        if not can_be_repeated(batch):
            warnings.warn(_GIVEN_AN_ITERATOR, RuntimeWarning, stacklevel=1)
            return self._run(*batch[0], **batch[1])
        self._count_call()
        block = _patching.Liftable(contextlib.nullcontext) if wrapping is None else wrapping.block

        def run(*args: object, **kwargs: object) -> object:
            with block:
                return self._run(*args, **kwargs)

        scope = Scope.of_call(model, self._cache)
        callee = Callee(module, scope, run, has_autocast, self._doubt_of_inputs)
        with block.lifted():  # A repair has to go underneath the wrapper.
            call = ModuleCall(
                callee, batch, self._earlier.setdefault(module.training, EarlierCalls())
            )
            result = self._heal(call, module.training)
            call.note_for_later_calls()
        return result

    def _heal(self, call: ModuleCall, is_in_training_mode: bool) -> object:
        if arrays.world_size() > 1 and is_in_training_mode not in self._needs_other_ranks:
            with _lockstep.CollectiveCounter() as collectives:
                answer = call.attempt()
            self._needs_other_ranks[is_in_training_mode] = collectives.count > 0
            if collectives.count:  # They would wait for ever on a rank that ran it again.
                return answer.value
            call.rewind()
        try:
            return self._healer.run(call)
        except Exception as error:  # It is raised again.
            if not isinstance(error, Warning):
                call.return_to_error()
            raise


@functools.cache
def _keep_watches_through_compiling() -> None:
    """`Module.compile` overwrites the attribute that a watch is in.

    The hook is on the class, since one on the module would go into its copies and pickles.
    """

    def compile_under_watch(
        compile_in_place: Callable[..., None], module: nn.Module, /, *args: object, **kwargs: object
    ) -> None:
        watched = vars(module).get(_compat.WHOLE_CALL)
        compile_in_place(module, *args, **kwargs)
        if isinstance(watched, _WatchedCall):
            watched.take_over_compiled_call(module)

    _patching.wrap_everywhere(nn.Module, "compile", compile_under_watch)


def _has_autocast(module: nn.Module, wrapping: Wrapping | None) -> bool:
    """Whether a call of the module runs under float16 autocast."""
    if wrapping is not None and (wrapping.module is module or _wraps(module, wrapping.module)):
        return True
    if accelerates_autocast.is_float16(module):
        return True
    devices = filter(torch.is_autocast_enabled, ("cpu", _compat.ACCELERATOR))
    return any(torch.get_autocast_dtype(device) == torch.float16 for device in devices)


def _wraps(outer: nn.Module, inner: nn.Module) -> bool:
    return _compat.is_wrapper(outer) and any(child is inner for child in outer.children())


def _is_half(module: nn.Module) -> bool:
    """Whether it computes in float16 without autocast."""
    if any(weight.dtype == torch.float16 for weight in module.parameters()):
        return True
    return any(map(bitsandbytes.computes_in_float16, module.modules()))
