"""Finds lines of the user's own code: in a traceback, in a stack of calls, or in a layer."""

import contextlib
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from halfstep.diagnosis.trace import Raised

_FRAMEWORKS = {
    "accelerate",
    "contextlib",
    "equinox",
    "flax",
    "haiku",
    "halfstep",
    "jax",
    "keras",
    "optax",
    "optree",
    "tensorflow",
    "torch",
}

_BOLD_TEXT = re.compile("\x1b\\[1m(.*?)(?:\x1b|\n)")
_LONGEST_REASON = 200


class Line(NamedTuple):
    """A place, as "file.py:12", and the code there."""

    place: str
    code: str


def raised(error: Exception) -> Raised:
    """An exception in one line, with the innermost line of the user's that led to it."""
    reason = _reason(error)[:_LONGEST_REASON].rstrip(". ")
    message = f"{type(error).__name__}: {reason}"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    entries = traceback.extract_tb(error.__traceback__)
    for frame, entry in zip(reversed(frames), reversed(entries), strict=True):
        if _is_users_module(frame.f_globals.get("__name__")):
            return Raised(message, f"{Path(entry.filename).name}:{entry.lineno}", entry.line or "")
    return Raised(message, None)


def first_of_users(calls: Iterable[tuple[str, int]]) -> Line:
    """Of calls, given by file and line with the innermost first, the first in no framework."""
    for file, number in calls:
        if _is_users_file(file):
            return Line(f"{Path(file).name}:{number}", linecache.getline(file, number).strip())
    return Line("", "")


def of(code: object) -> Iterator[Line]:
    """The lines of a function, or of the methods that a class does not get from a framework."""
    for member in filter(inspect.isfunction, _members_of(code).values()):
        function = inspect.unwrap(member)
        try:
            source, first_number = inspect.getsourcelines(function)
        except (OSError, TypeError):  # It was typed at a prompt.
            continue
        file = Path(function.__code__.co_filename).name
        for number, text in enumerate(source, first_number):
            without_comment = text.partition("#")[0]
            yield Line(f"{file}:{number}", without_comment.strip())


def numbers_in_reach(code: object) -> dict[str, float]:
    """The floats that those lines can name: in their class, their module or a closure."""
    members = _members_of(code)
    found = {name: member for (_, name), member in members.items()}
    for member in filter(inspect.isfunction, members.values()):
        function = inspect.unwrap(member)
        found |= getattr(function, "__globals__", {})
        with contextlib.suppress(TypeError, ValueError):  # It is built in, or has an empty cell.
            found |= inspect.getclosurevars(function).nonlocals
    return {name: value for name, value in found.items() if isinstance(value, float)}


def _members_of(code: object) -> dict[tuple[object, str], object]:
    """What the user's classes define, by class and name. A function stands for itself."""
    classes = [cls for cls in getattr(code, "__mro__", ()) if _is_users_module(cls.__module__)]
    if not classes:
        return {(None, ""): code}
    return {(cls, name): member for cls in classes for name, member in vars(cls).items()}


def _reason(error: Exception) -> str:
    """The first line, or else what Keras put in bold between a heading and a list of arguments."""
    bold = _BOLD_TEXT.findall(str(error))
    if bold:
        return bold[-1]
    message_lines = str(error).strip().splitlines()
    return message_lines[0] if message_lines else ""


def _is_users_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package not in _FRAMEWORKS


def _is_users_file(file: str) -> bool:
    """A framework may be installed anywhere, so each is asked where it is."""
    homes = [contextlib.__file__]
    for name in _FRAMEWORKS:
        folders = getattr(sys.modules.get(name), "__path__", ())
        homes += [folder + os.sep for folder in folders]
    return not file.startswith(tuple(homes))
