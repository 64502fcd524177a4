"""Bounds the checks that are made out of turn, whose cause may come back at every step."""

_FREE_CHECKS = 5
_PASSES_FOR_A_CHECK = 100


class CheckBudget:
    """Allows a few checks at once, and then one for every so many steps or calls."""

    def __init__(self) -> None:
        self._passes = _FREE_CHECKS * _PASSES_FOR_A_CHECK

    def earn(self, passes: int) -> None:
        """Count steps or calls."""
        self._passes += passes

    def spend(self) -> bool:
        """Whether a check may be made. If so, it is counted."""
        if self._passes < _PASSES_FOR_A_CHECK:
            return False
        self._passes -= _PASSES_FOR_A_CHECK
        return True
