"""Turns what goes wrong with the user's files into one line."""

import contextlib
from collections.abc import Iterator

from halfstep._errors import is_out_of_memory

_BOLD_ON = "\x1b[1m"
_BOLD_OFF = "\x1b[0m"
_APPENDICES = ("Full object config", "Arguments received")  # With these Keras starts long dumps.
_LONGEST_REASON = 400

_FEWER_ROWS = "out of memory; try fewer rows, as in --rows 16"
TOO_LARGE = (
    "out of memory: the model does not fit here. halfstep.full_range(model) needs no diagnosis"
)


class BadInput(Exception):
    """Something that the user can put right, in one line."""


@contextlib.contextmanager
def blaming(what: str, out_of_memory: str = _FEWER_ROWS) -> Iterator[None]:
    """Put an error down to the user's files. Keras raises all kinds, in many lines."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise BadInput(out_of_memory) from error
        raise BadInput(f"{what}: {_in_one_line(error)}") from error


def _in_one_line(error: Exception) -> str:
    text = str(error).replace(_BOLD_ON, "").replace(_BOLD_OFF, "")
    text = " ".join(text.split())
    for heading in _APPENDICES:
        text = text.partition(heading)[0]
    return text.strip()[:_LONGEST_REASON] or type(error).__name__
