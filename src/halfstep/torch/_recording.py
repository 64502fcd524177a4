"""Records the passes that someone else's loop makes for one update, so that they can run again.

Between the passes, and now and then inside one, the loop does things that must happen only once:
it loads a batch, calls hooks, or generates text. Those are gaps. A replay does not run a gap
again. It makes the changes that the gap made, and moves the random state to where the gap left it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from halfstep.step.engine import Batch
from halfstep.torch._attributes import AttributeSnapshot, Edit
from halfstep.torch._moments import Moment, Scope, bookmark_batch

T = TypeVar("T")


@dataclasses.dataclass
class _Gap:
    """Something that the loop did once."""

    start: Moment
    end: Moment
    value: Any = None  # What it returned.
    edits: list[Edit] | None = None  # Worked out only if the step has to run again.


@dataclasses.dataclass
class RecordedPass:
    """One forward and backward pass of the loop.

    Attributes:
        batch: The micro-batch, as the loop gave it.
        run: Makes the pass again, and returns its share of the loss, if it has one.
        inputs: What the loss is computed from. That is the batch, unless the loop says otherwise.
        loss: Its share of the loss in the first attempt, if it had one.
    """

    batch: Batch
    run: Callable[[], Tensor | None]
    inputs: Batch
    loss: Tensor | None = None
    start: Moment | None = None
    gap_before: _Gap | None = None
    gaps_inside: list[_Gap] = dataclasses.field(default_factory=list)

    @property
    def gaps(self) -> list[_Gap]:
        """All its gaps, in order."""
        return [self.gap_before, *self.gaps_inside] if self.gap_before else self.gaps_inside


class Recording:
    """The passes of one update.

    Attributes:
        passes: Those that were begun so far.
        carried: What a skip of the step rolls back, as it was before the first pass.
    """

    def __init__(self, scope: Scope, repeats: bool) -> None:
        """Unless it `repeats`, it keeps only what a skip and a diagnosis need."""
        self.scope = scope
        self.passes: list[RecordedPass] = []
        self._repeats = repeats
        self._first = Moment(scope) if repeats else None
        self.carried = self._first.carried if self._first else scope.carried()
        self._moments: list[Moment] = []  # From which the passes of the latest attempt went on.
        self._restore_batches: list[Callable[[], None]] = []
        self._gap_start: Moment | None = None
        self._gaps_to_redo: list[_Gap] | None = None  # While a pass is replayed.

    # The first attempt

    def begin_pass(self, batch: Batch, run: Callable[[], Tensor | None]) -> RecordedPass:
        """The loop is about to run a micro-batch. `run` can do so again."""
        recorded = RecordedPass(batch, run, inputs=batch)
        self.passes.append(recorded)
        if self._first is None:
            self._restore_batches.append(AttributeSnapshot((), [batch]).restore)
            return recorded
        if len(self.passes) == 1:
            recorded.start = self._first
            self._moments.append(self._first)
        else:
            if not self.has_open_gap:  # The loop was expected to step, and did not.
                self.open_gap()
            recorded.gap_before = self._close_gap()
            recorded.start = recorded.gap_before.end
        self._restore_batches.append(bookmark_batch(batch))
        return recorded

    def open_gap(self) -> None:
        """What the loop does from now on is not to be repeated."""
        if self._repeats:
            self._gap_start = Moment(self.scope)

    @property
    def has_open_gap(self) -> bool:
        """Whether `open_gap` was the last thing that was recorded."""
        return self._gap_start is not None

    def close_gap_inside_pass(self, value: object = None) -> None:
        """The pass goes on. In a replay, `redo_gap` must be called at this point."""
        if self._repeats:
            gap = self._close_gap()
            gap.value = value
            self.passes[-1].gaps_inside.append(gap)
            self._restore_batches.append(bookmark_batch(value))

    def _close_gap(self) -> _Gap:
        assert self._gap_start is not None
        gap = _Gap(self._gap_start, Moment(self.scope))
        self._gap_start = None
        self._moments.append(gap.end)
        return gap

    def once(self, function: Callable[[], T]) -> T:
        """Inside a pass: call the function in the first attempt, and never again."""
        if self._gaps_to_redo:
            return self.redo_gap()
        if self.is_replaying:  # The first attempt did not get this far.
            return function()
        self.open_gap()
        value = function()
        self.close_gap_inside_pass(value)
        return value

    # Later attempts

    @property
    def is_replaying(self) -> bool:
        """Whether a pass is being run again."""
        return self._gaps_to_redo is not None

    def work_out_gaps(self) -> None:
        """Find what the gaps changed. This must be done before any moment is restored."""
        for recorded in self.passes:
            for gap in recorded.gaps:
                if gap.edits is None:
                    gap.edits = gap.start.edits_until(gap.end)

    def rewind(self) -> None:
        """Go back to the start of the first pass."""
        assert self._first is not None
        self.work_out_gaps()
        while self._moments:
            self._moments.pop().restore()
        self.restore_batches()
        self._first.rewind_randomness()

    def restore_batches(self) -> None:
        """Undo what the passes did to their batches."""
        for restore in reversed(self._restore_batches):
            restore()

    def replay(self, number: int) -> Tensor | None:
        """Run a pass again. After `rewind`, all are replayed in order."""
        recorded = self.passes[number]
        if recorded.gap_before is not None:
            _redo(recorded.gap_before)
        self._moments.append(Moment(self.scope))
        self._gaps_to_redo = list(recorded.gaps_inside)
        try:
            return recorded.run()
        finally:
            self._gaps_to_redo = None

    def redo_gap(self) -> Any:
        """In a replay: make the changes of the pass's next gap, if any, and return its value."""
        if not self._gaps_to_redo:
            return None
        gap = self._gaps_to_redo.pop(0)
        _redo(gap)
        self._moments.append(Moment(self.scope))
        return gap.value

    def set_up_for(self, number: int) -> None:
        """After `rewind`: bring about the state for that pass, without running the earlier ones."""
        recorded = self.passes[number]
        if recorded.start is None:
            return
        self.work_out_gaps()
        recorded.start.rewind_randomness()
        for earlier in self.passes[:number]:
            for gap in earlier.gaps:
                _redo(gap)
        if recorded.gap_before is not None:
            _redo(recorded.gap_before)
        if recorded.inputs is not recorded.batch:
            _redo(recorded.gaps_inside[0])  # It made the inputs.


def _redo(gap: _Gap) -> None:
    assert gap.edits is not None
    for edit in gap.edits:
        edit()
