"""All that has to be put back for a pass to run again as it ran the first time."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from halfstep import _randomness
from halfstep._arrays import torch as arrays
from halfstep.integrations import bitsandbytes
from halfstep.step.engine import Batch
from halfstep.torch import _batches, _compat, _copies, _optimizers, _reach
from halfstep.torch._attributes import AttributeSnapshot, Edit
from halfstep.torch._carried import ModelSnapshot, is_plain_leaf
from halfstep.torch._copies import MutationCache, TensorSnapshot
from halfstep.torch._others import OtherModels


@dataclasses.dataclass
class Scope:
    """What a step's passes may change, besides the gradients and the batch.

    Attributes:
        model: The model, with any wrapper that it runs in.
        trained: The optimizer's weights. No pass changes them.
        cache: What earlier steps showed of its large tensors.
        owners: Other objects whose methods run in a pass, such as a trainer or a callback.
            The modules that they hold are in the scope too.
        generators: Random generators that none of those holds.
        owns_all_gradients: Whether only these passes give gradients to the weights that the
            optimizer lacks. A hook of Lightning's may train such weights between two passes.
        others: The models that a run which heals was seen to call. They are owners too.
    """

    model: nn.Module
    trained: Sequence[Tensor]
    cache: MutationCache
    owners: Sequence[object] = ()
    generators: Sequence[object] = ()
    owns_all_gradients: bool = True
    others: OtherModels | None = None

    @classmethod
    def of_call(cls, model: nn.Module, cache: MutationCache, owners: Sequence[object] = ()) -> Self:
        """That of a pass with no optimizer. An offloaded weight says nothing of the devices."""
        weights = [weight for weight in model.parameters() if not weight.is_meta]
        return cls(model, weights, cache, owners, owns_all_gradients=False)

    def all_owners(self) -> list[object]:
        """`owners`, with the `others` that are known by now."""
        return [*self.owners, *(self.others.seen() if self.others else ())]

    def meet(self, other: nn.Module) -> None:
        """A pass has called this module. If the run heals, it is in the scope from now on."""
        if self.others is not None:
            self.others.note(other)
            vars(self).pop("modules", None)

    @functools.cached_property
    def modules(self) -> list[nn.Module]:
        """Those of the model and the owners. A scope lasts one step, so they are listed once."""
        held = [module for owner in self.all_owners() for module in _reach.modules_held_by(owner)]
        return _compat.all_modules(self.model, *held)

    @functools.cached_property
    def devices(self) -> set[torch.device]:
        """Those whose default generators it draws from."""
        return {weight.device for weight in self.trained}

    @functools.cached_property
    def main_device(self) -> torch.device:
        """Where the step's own scalars are kept."""
        return _optimizers.main_device_of(self.trained)

    def carried(self) -> ModelSnapshot:
        """The part that a skipped step rolls back."""
        return ModelSnapshot(self.model, self.cache, self.modules, self.trained)

    def attributes(self, whole: bool = False) -> AttributeSnapshot:
        """The Python state, which a skipped step changes once, as an applied one does."""
        others = [owner for owner in self.owners if not isinstance(owner, nn.Module)]
        classes: list[type] = list(map(type, self.modules))
        modules = itertools.compress(self.modules, map(_is_put_back, classes))
        return AttributeSnapshot([*modules, *others], whole=whole)


@functools.lru_cache(maxsize=1024)
def _is_put_back(cls: type) -> bool:
    """DDP's attributes say whether to sync gradients, which each attempt decides for itself."""
    return not (issubclass(cls, DistributedDataParallel) or bitsandbytes.keeps_its_own_state(cls))


class Moment:
    """The state of everything in a scope, as it is now."""

    def __init__(self, scope: Scope, whole: bool = False) -> None:
        """With `whole`, it can be restored even after an earlier moment was."""
        self.carried = scope.carried()
        self.attributes = scope.attributes(whole)
        others = [x for x in self.attributes.arrays if id(x) not in self.carried.tensors]
        self.tensors = TensorSnapshot(filter(_is_small_tensor, others), (), scope.cache)
        self._arrays = [(x, x.copy()) for x in others if _is_small_array(x)]
        self._untrained = self.carried.untrained if scope.owns_all_gradients else []
        generators = [*self.attributes.generators, *scope.generators]
        self.rewind_randomness = arrays.bookmark_randomness(scope.devices, generators)
        if any(device.type == "cuda" for device in scope.devices) and _has_cudnn_dropout(scope):
            self.rewind_randomness()  # cuDNN seeds its own generator anew only after this.

    def restore(self) -> None:
        """Put it all back."""
        self.restore_values()
        self.rewind_randomness()

    def restore_values(self) -> None:
        """Put back all but the random state."""
        self.carried.restore()
        self.attributes.restore()
        self.tensors.keep_finite_if(False)
        for array, copy in self._arrays:
            _restore_array(array, copy)
        for weight in self._untrained:  # No optimizer zeroes these.
            weight.grad = None

    def edits_until(self, later: "Moment") -> list[Edit]:
        """What was changed between the two moments. Ask before either is restored."""
        return [*self._edits_of_values(later), later.rewind_randomness]

    def differs_from(self, later: "Moment") -> bool:
        """In anything but the random state."""
        return bool(self._edits_of_values(later))

    def _edits_of_values(self, later: "Moment") -> list[Edit]:
        return [
            *self.attributes.edits_until(later.attributes),
            *self.carried.writes_until(later.carried),
            *self.tensors.edits_until(later.tensors),
        ]


def _is_small_tensor(value: Any) -> bool:
    return is_plain_leaf(value) and _copies.is_writable(value) and value.nbytes <= _copies.SMALL


def _is_small_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes <= _copies.SMALL


def _has_cudnn_dropout(scope: Scope) -> bool:
    return any(isinstance(module, nn.RNNBase) and module.dropout for module in scope.modules)


def bookmark_batch(*batches: Batch) -> Callable[[], None]:
    """Return a function that gives batches back their present keys, items, values and draws."""
    containers = AttributeSnapshot(batches=batches)
    found = {id(x): x for x in (*_batches.arrays_in(batches), *containers.arrays)}
    restores: list[Callable[[], None]] = [containers.restore]
    if containers.generators:
        restores.append(_randomness.bookmark_only(containers.generators))
    for array in found.values():
        if isinstance(array, np.ndarray):
            restores.append(functools.partial(_restore_array, array, array.copy()))
        elif type(array) is Tensor and _copies.is_writable(array):
            view = array.detach()
            copy = arrays.cheapest_copy(view)
            restores.append(functools.partial(_restore_tensor, array, view, copy))

    def restore() -> None:
        for each in restores:
            each()

    return restore


def _restore_array(array: np.ndarray, copy: np.ndarray) -> None:
    if array.flags.writeable and array.shape == copy.shape:
        array[...] = copy


def _restore_tensor(tensor: Tensor, view: Tensor, copy: Tensor) -> None:
    """Write only if need be, because a graph outside the step may have saved the tensor."""
    if tensor.shape != view.shape or tensor.stride() != view.stride():  # After `squeeze_`, say.
        tensor.data = view
    if arrays.is_untouched(view, copy):
        return
    if not _copies.are_same(_copies.bits(view), _copies.bits(copy)):
        view.copy_(copy)
