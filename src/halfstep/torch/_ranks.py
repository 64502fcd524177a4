"""Which ranks decide together, also when DDP's `join` lets some of them stop early."""

import weakref
from collections.abc import Callable

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import Group
from halfstep.core.state import State
from halfstep.torch import _compat


class Joins:
    """Under `join`, a rank that has run out of batches takes part in DDP's collectives alone.

    DDP gives all ranks the same gradients, so there each decides for itself. When the last has
    finished, all take over its state, as they take over its weights.
    """

    def __init__(self, read: Callable[[], State], write: Callable[[State], None]) -> None:
        self._read = read
        self._write = write
        self._models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def follow_models_in(self, model: nn.Module) -> None:
        """Follow the `join` of the model, if it is in DDP."""
        self._add([m for m in model.modules() if isinstance(m, DistributedDataParallel)])

    def follow_all_models(self, group: Group) -> None:
        """For a scaler that is never shown its model, and on an idle rank no weight either."""
        if arrays.world_size(group) > 1:
            self._add(_compat.instances_of(DistributedDataParallel))

    def _add(self, models: list[DistributedDataParallel]) -> None:
        for model in models:
            if model not in self._models:
                self._models.add(model)
                _compat.after_join(model, self._follow)

    def in_use(self) -> bool:
        """Whether a model runs under `join`."""
        return any(map(_compat.joins, self._models))

    def _follow(self, model: DistributedDataParallel, last: int) -> None:
        """Take over the state of the rank that went furthest."""
        self._write(arrays.gather(self._read(), model.process_group, model.device)[last])
