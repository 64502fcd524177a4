"""A check changes a model while it runs, so threads take turns with one that is being healed."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from halfstep.torch import _compat, _layers


class _Holder(NamedTuple):
    thread: int
    called: nn.Module | None


class ModelLock:
    """The right to run one model."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder: _Holder | None = None

    @contextlib.contextmanager
    def taken(self, called: nn.Module | None = None) -> Iterator[None]:
        """Wait for it: for a call of the model or of a part of it, or else for a whole step."""
        with self._lock:
            outer = self._holder
            self._holder = outer or _Holder(threading.get_ident(), called)
            try:
                yield
            finally:
                self._holder = outer

    def may_be_waiting_for(self, module: nn.Module) -> bool:
        """Whether its holder may have handed the call to this thread, and be waiting for it."""
        holder = self._holder
        if holder is None or holder.thread == threading.get_ident() or holder.called is module:
            return False
        return holder.called is None or module in _compat.all_modules(holder.called)


_LOCKS = weakref.WeakKeyDictionary[nn.Module, ModelLock]()


def of(model: nn.Module) -> ModelLock:
    """The same one, with or without the model's wrappers."""
    return _LOCKS.setdefault(_layers.root(model), ModelLock())
