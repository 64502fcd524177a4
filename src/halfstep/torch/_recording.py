"""Records the passes that someone else's loop makes for one update, so that they can run again.

Between the passes, and now and then inside one, the loop does things that must happen only once:
it loads a batch, calls hooks, or generates text. Those are gaps. A replay does not run a gap
again. It makes the changes that the gap made, and moves the random state to where the gap left it.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from halfstep.step.engine import Batch
from halfstep.step.repeatable import Undo
from halfstep.torch._attributes import AttributeSnapshot, Edit
from halfstep.torch._moments import Moment, Scope, bookmark_batch

T = TypeVar("T")


def do_nothing() -> None:
    """Stands for what there is no need to undo."""


@dataclasses.dataclass
class _Gap:
    """Something that the loop did once."""

    start: Moment
    end: Moment
    value: Any = None  # What it returned.
    restore_value: Undo = do_nothing
    edits: list[Edit] | None = None  # Worked out only if the step has to run again.


@dataclasses.dataclass
class RecordedPass:
    """One forward and backward pass of the loop.

    Attributes:
        batch: The micro-batch, as the loop gave it.
        run: Makes the pass again, and returns its share of the loss, if it has one.
        inputs: What the loss is computed from. That is the batch, unless `prepare_once` made it.
        restore_batch: Gives the batch back the contents that it had when the pass began.
        restore_inputs: The same for the inputs that `prepare_once` made, if it did.
        loss: Its share of the loss in the first attempt, if it had one.
        error: What the first attempt raised, if the loop was given float32's results instead.
    """

    batch: Batch
    run: Callable[[], Tensor | None]
    inputs: Batch
    restore_batch: Undo
    restore_inputs: Undo | None = None
    loss: Tensor | None = None
    error: Exception | None = None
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
        self._gap_start: Moment | None = None
        self._gaps_to_redo: list[_Gap] | None = None  # While a pass is replayed.

    # The first attempt

    def begin_pass(self, batch: Batch, run: Callable[[], Tensor | None]) -> RecordedPass:
        """The loop is about to run a micro-batch. `run` can do so again."""
        recorded = RecordedPass(batch, run, batch, self._bookmark(batch))
        self.passes.append(recorded)
        if self._first is None:
            return recorded
        if len(self.passes) == 1:
            recorded.start = self._first
            self._moments.append(self._first)
        else:
            if not self.has_open_gap:  # The loop was expected to step, and did not.
                self.open_gap()
            recorded.gap_before = self._close_gap()
            recorded.start = recorded.gap_before.end
        return recorded

    def _bookmark(self, batch: Batch) -> Undo:
        """For the diagnosis of a stall alone, it is enough that no key is missing."""
        if self._repeats:
            return bookmark_batch(batch)
        return AttributeSnapshot(batches=[batch]).restore

    def open_gap(self) -> None:
        """What the loop does from now on is not to be repeated."""
        if self._repeats:
            self._gap_start = Moment(self.scope)

    @property
    def has_open_gap(self) -> bool:
        """Whether `open_gap` was the last thing that was recorded."""
        return self._gap_start is not None

    def close_gap_inside_pass(self, value: object = None, restore_value: Undo = do_nothing) -> None:
        """The pass goes on. In a replay, `redo_gap` must be called at this point."""
        if self._repeats:
            gap = self._close_gap()
            gap.value = value
            gap.restore_value = restore_value
            self.passes[-1].gaps_inside.append(gap)

    def _close_gap(self) -> _Gap:
        assert self._gap_start is not None
        gap = _Gap(self._gap_start, Moment(self.scope))
        self._gap_start = None
        self._moments.append(gap.end)
        return gap

    def prepare_once(self, prepare: Callable[[], T]) -> T:
        """Inside a pass: make its inputs from its batch in the first attempt, and never again."""
        if self._gaps_to_redo:
            return self.redo_gap()
        if self.is_replaying:  # The first attempt did not get this far.
            return prepare()
        self.open_gap()
        inputs = prepare()
        restore_inputs = self._bookmark(inputs)
        self.close_gap_inside_pass(inputs, restore_inputs)
        recorded = self.passes[-1]
        if recorded.restore_inputs is None:
            recorded.inputs = inputs
            recorded.restore_inputs = restore_inputs
        return inputs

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
        """Go back to the start of the first pass.

        Each moment is restored once, and then dropped. So a repair that is made after a rewind
        stays, and is part of the moments that the next attempt takes.
        """
        assert self._first is not None
        self.work_out_gaps()
        while self._moments:
            self._moments.pop().restore()
        self.restore_batches()
        self._first.rewind_randomness()

    @contextlib.contextmanager
    def visiting(self, number: int) -> Iterator[None]:
        """A block at the start of that pass, after which the first attempt is as it was."""
        start = self.passes[number].start
        assert start is not None
        self.work_out_gaps()
        now = Moment(self.scope, whole=True)
        data = [part for recorded in self.passes for part in (recorded.batch, recorded.inputs)]
        restore_data = bookmark_batch(*data)
        gradients = [(weight, weight.grad) for weight in self.carried.untrained]
        try:
            start.restore()
            self.restore_batches()
            yield
        finally:
            now.restore()
            restore_data()
            for weight, gradient in gradients:
                weight.grad = gradient

    def restore_batches(self) -> None:
        """Undo what the passes did to their inputs."""
        for recorded in self.passes:
            _restore_inputs(recorded)

    def replay(self, number: int) -> Tensor | None:
        """Run a pass again. After `rewind`, all are replayed in order."""
        recorded = self.passes[number]
        if recorded.gap_before is not None:
            _redo(recorded.gap_before)
        return self._run_again(recorded)

    def rewind_latest(self) -> None:
        """Go back to the start of the first attempt's latest pass."""
        self.work_out_gaps()
        start = self.passes[-1].start
        assert start is not None
        while self._moments[-1] is not start:
            self._moments.pop().restore()
        start.restore()

    def replay_latest(self) -> Tensor | None:
        """After `rewind_latest`, run that pass again."""
        return self._run_again(self.passes[-1])

    def _run_again(self, recorded: RecordedPass) -> Tensor | None:
        recorded.restore_batch()  # Several passes may have been given the same buffer.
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
        if recorded.restore_inputs is not None:
            _redo(recorded.gaps_inside[0])  # It made the inputs.
        _restore_inputs(recorded)


def _restore_inputs(recorded: RecordedPass) -> None:
    recorded.restore_batch()
    if recorded.restore_inputs is not None:
        recorded.restore_inputs()


def _redo(gap: _Gap) -> None:
    assert gap.edits is not None
    for edit in gap.edits:
        edit()
    gap.restore_value()
