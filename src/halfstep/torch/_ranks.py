"""Which ranks decide together, also when DDP's `join` lets some of them stop early."""

import weakref
from collections.abc import Callable

import torch.distributed as dist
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
        self._read, self._write = read, write
        self._models: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def look_for_models(self, group: Group) -> None:
        if arrays.world_size(group) > 1:
            for model in set(_compat.instances_of(DistributedDataParallel)) - set(self._models):
                self._models.add(model)
                _compat.after_join(model, self._follow)

    def in_use(self) -> bool:
        return any(map(_compat.joins, self._models))

    def _follow(self, group: "dist.ProcessGroup", last: int) -> None:
        state = [self._read()]
        dist.broadcast_object_list(state, dist.get_global_rank(group, last), group)
        self._write(state[0])
