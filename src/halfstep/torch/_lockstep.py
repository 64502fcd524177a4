"""Lets all ranks give up a pass together, when one of them cannot go on.

A rank that raises in the middle of a sharded pass would leave the others waiting in its next
collective. So each collective is preceded by a vote, which a rank that has raised joins too.
This is slow, and is used only for the few passes of a heal.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from halfstep._arrays import torch as arrays
from halfstep._arrays.torch import Group
from halfstep.torch import _compat

T = TypeVar("T")


class PeerError(RuntimeError):
    """Another rank has raised. The message holds its error, so it reads as out of memory too."""


class _Voting(_compat.TorchDispatchMode):
    """Votes before each collective."""

    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__()
        self._group = group
        self._device = device
        self.peer_error: PeerError | None = None

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if _compat.is_collective(func):
            self.go_on_or_raise()
        return func(*args, **(kwargs or {}))

    def go_on_or_raise(self) -> None:
        """Vote to go on. A vote that was lost stays lost, even if the caller caught the error."""
        if self.peer_error is None:
            failure = self.vote(None)
            if failure is not None:
                self.peer_error = PeerError(f"Another rank raised {failure}")
        if self.peer_error is not None:
            raise self.peer_error

    def vote(self, failure: str | None) -> str | None:
        """The first failure of any rank."""
        flag = torch.tensor(float(failure is not None), device=self._device)
        if not arrays.sum_over_ranks(flag, self._group).item():
            return None
        return next(filter(None, arrays.gather(failure, self._group, self._device)))


class CollectiveCounter(_compat.TorchDispatchMode):
    """Counts the operations that other ranks have to run too."""

    count = 0

    def __torch_dispatch__(
        self,
        func: _compat.Operation,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self.count += _compat.is_collective(func)
        return func(*args, **(kwargs or {}))


def run_together(run: Callable[[], T], model: nn.Module, group: Group, device: torch.device) -> T:
    """Return what `run` does, unless it raises on any rank. Then it raises on all."""
    if arrays.world_size(group) == 1:
        return run()
    voting = _Voting(group, device)
    try:
        with _compat.EAGER, voting:
            result = run()
        voting.go_on_or_raise()
    except Exception as error:  # It is raised again, once the other ranks know.
        if voting.peer_error is None:
            voting.vote(f"{type(error).__name__}: {error}")
        _compat.forget_unfinished_pass(model)
        raise
    return result
