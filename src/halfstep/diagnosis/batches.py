"""What a user's `batch` argument holds: one batch, or several."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized

from halfstep.diagnosis.trace import Batch


@dataclasses.dataclass(frozen=True)
class Batches:
    """One way to read the argument: as the first `limit` batches of `source`."""

    source: Iterable[Batch]
    limit: int | None = None

    def __iter__(self) -> Iterator[Batch]:
        return itertools.islice(self.source, self.limit)

    def note_on_the_rest(self, tried: int) -> str | None:
        """A sentence for the report, if batches may have been left out."""
        total = self._total()
        if tried != self.limit or tried == total:
            return None
        count = f"{tried} of {total:,}" if total else str(tried)
        return (
            f"Only the first {count} batches were tried, and a later one may fail. Pass "
            "max_batches=None for all of them."
        )

    def _total(self) -> int | None:
        if not isinstance(self.source, Sized):
            return None
        try:
            return len(self.source)
        except (TypeError, NotImplementedError):  # A loader over a stream has no length.
            return None


class _ByIndex:
    """Reads a `keras.utils.PyDataset`, whose own iterator may never end."""

    def __init__(self, dataset: Batch) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return self._dataset.num_batches

    def __iter__(self) -> Iterator[Batch]:
        count = self._dataset.num_batches
        indices = itertools.count() if count is None else range(count)
        for index in indices:
            yield self._dataset[index]


def readings(batch: Batch, limit: int | None, list_limit: int | None) -> list[Batches]:
    """The ways to read the argument, the likeliest first.

    Only a run can tell whether `[a, b]` is two batches, or one of two parts.

    Args:
        batch: What the user passed.
        limit: How many batches to take from an iterator or a loader.
        list_limit: How many to take from a list.
    """
    as_one = Batches([batch])
    if _has_class_named(batch, "PyDataset"):
        return [Batches(_ByIndex(batch), limit)]
    is_loader = _has_class_named(batch, "Loader") or _has_class_named(batch, "DatasetV2")
    if is_loader or isinstance(batch, Iterator):
        return [Batches(batch, limit)]
    if isinstance(batch, list):
        as_several = Batches(batch, list_limit)
        is_nested = all(isinstance(item, tuple | list | Mapping) for item in batch)
        return [as_several, as_one] if is_nested else [as_one, as_several]
    is_surely_one = isinstance(batch, tuple | Mapping | str) or hasattr(batch, "shape")
    if is_surely_one or not isinstance(batch, Iterable):
        return [as_one]
    return [as_one, Batches(batch, limit)]


def _has_class_named(value: object, part_of_name: str) -> bool:
    """Stands in for `isinstance`, since no framework may be imported here."""
    # Accelerate's loaders give the class of the one that they wrap as their `__class__`.
    classes = (*type(value).__mro__, value.__class__)
    return any(part_of_name in cls.__name__ for cls in classes)
