"""Tells the -inf of a mask in a call's results from that of an overflow."""

Shares = tuple[float, ...]  # For each result, the share of its values that are -inf.

_MOST_MASKS = 8  # With more, the masks follow the data, and float32 would have to run every batch.


class Masks:
    """Remembers the sizes of the masks that float32 has given too."""

    def __init__(self) -> None:
        self._confirmed: set[Shares] = set()

    def is_known(self, shares: Shares) -> bool:
        """Whether results like these pass without a run in float32."""
        return shares in self._confirmed or len(self._confirmed) >= _MOST_MASKS

    def confirm(self, shares: Shares, in_float32: Shares) -> bool:
        """Whether float32 gives as many -inf. If so, such results are known from now on."""
        if sum(shares) > sum(in_float32):
            return False
        self._confirmed.add(shares)
        return True
