"""What healing tells the user: at once that it has begun, and afterwards what it did."""

import logging

from halfstep._text import printable

_LOGGER = logging.getLogger("halfstep")


def announce(message: str) -> None:
    """Say something now. It is logged, as a warning could be an error in the middle of a step."""
    _LOGGER.warning("halfstep: %s", message)


def describe_error(error: BaseException) -> str:
    """The error's type and text, made safe for a terminal."""
    return printable(f"{type(error).__name__}: {error}")


class Messages:
    """Those that wait until the step or the call is whole."""

    def __init__(self) -> None:
        self._topics: set[str] = set()
        self._waiting: list[str] = []

    def tell(self, message: str) -> None:
        """Add a message."""
        self._waiting.append(message)

    def tell_once(self, topic: str, message: str) -> None:
        """Add a message, unless there has been one on that topic."""
        if topic not in self._topics:
            self._topics.add(topic)
            self.tell(f"{message} This is said once.")

    def tell_of_error(self, task: str, error: str, consequence: str) -> None:
        """Say that halfstep could not do the task, once for each type of error."""
        error_type = error.partition(":")[0]
        self.tell_once(
            error_type, f"halfstep could not {task}, because of this error:\n{error}\n{consequence}"
        )

    def take(self) -> list[str]:
        """What the user has yet to be told."""
        messages = self._waiting
        self._waiting = []
        return messages
