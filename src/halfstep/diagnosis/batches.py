"""What a user's `batch` argument holds: one batch, or several."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import NamedTuple

from halfstep.diagnosis.trace import Batch


class Batches(NamedTuple):
    """One way to read the argument."""

    source: Iterable[Batch]
    limit: int | None = None

    def __call__(self) -> Iterator[Batch]:
        return itertools.islice(self.source, self.limit)

    def remark(self, tried: int) -> str | None:
        """Says so if batches may have been left out."""
        try:
            total = len(self.source) if isinstance(self.source, Sized) else None
        except (TypeError, NotImplementedError):  # A loader over a stream has no length.
            total = None
        if tried != self.limit or total == tried:
            return None
        return (
            f"Only the first {tried}{f' of {total:,}' if total else ''} batches were tried, and a "
            "later one may fail. Pass max_batches=None for all of them."
        )


class _Indexed:
    """A `keras.utils.PyDataset`, whose own iterator may never end."""

    def __init__(self, dataset: Batch) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return self._dataset.num_batches

    def __iter__(self) -> Iterator[Batch]:
        count = self._dataset.num_batches
        return map(self._dataset.__getitem__, itertools.count() if count is None else range(count))


def readings(batch: Batch, limit: int | None, list_limit: int | None) -> list[Batches]:
    """The likeliest first. Only a run can tell if `[a, b]` is two batches, or one of two parts."""
    classes = " ".join(cls.__name__ for cls in (*type(batch).__mro__, batch.__class__))
    one, several = Batches([batch]), Batches(batch, limit)
    if "PyDataset" in classes:
        return [Batches(_Indexed(batch), limit)]
    if isinstance(batch, Iterator) or "Loader" in classes or "DatasetV2" in classes:
        return [several]
    if isinstance(batch, list):
        several = Batches(batch, list_limit)
        nested = all(isinstance(item, tuple | list | Mapping) for item in batch)
        return [several, one] if nested else [one, several]
    is_one = isinstance(batch, tuple | Mapping | str) or hasattr(batch, "shape")
    return [one] if is_one or not isinstance(batch, Iterable) else [one, several]
