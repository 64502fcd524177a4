"""Finds the line of the user's code that is at fault, and says what to write there."""

import contextlib
import inspect
import itertools
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from halfstep.diagnosis.ranges import FLOAT16_MAX
from halfstep.diagnosis.trace import Raised

FRAMEWORKS = {
    *("accelerate", "contextlib", "equinox", "flax", "haiku", "halfstep", "jax", "keras"),
    *("optax", "optree", "tensorflow", "torch"),
}
_OURS, _CONTEXTLIB = str(Path(__file__).parents[1]), contextlib.__file__

_NUMBER = r"(?<![\w.])\d+(?:_\d+)*\.?\d*(?:[eE][-+]?\d+)?"
_NEGATIVE = re.compile(rf"-\s*({_NUMBER})|[\w.]*finfo\([\w.'\"]*float32['\"]?\)\.min")
_CAST = re.compile(r"\.half\(\)|(?<![a-z_])float16|torch\.half\b")

Line = tuple[str, str]
"""A place, as "file.py:12", and the code there."""


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in FRAMEWORKS


def raised(error: Exception) -> Raised:
    """Keras puts the reason in bold, between a heading and a list of arguments."""
    bold = re.findall("\x1b\\[1m(.*?)(?:\x1b|\n)", str(error))
    reason = (bold[-1:] or str(error).strip().splitlines() or [""])[0]
    frames = zip(
        traceback.walk_tb(error.__traceback__),
        traceback.extract_tb(error.__traceback__),
        strict=True,
    )
    own = [entry for (frame, _), entry in frames if _is_users(frame.f_globals.get("__name__"))]
    message = f"{type(error).__name__}: {reason[:200].rstrip('. ')}"
    if not own:
        return Raised(message, None)
    return Raised(message, f"{Path(own[-1].filename).name}:{own[-1].lineno}", own[-1].line or "")


def first_of_users(frames: Iterable[tuple[str, int]]) -> Line:
    """Of calls, given by file and line with the innermost first, the first in no framework."""
    for file, number in frames:
        parts = Path(file).parts
        installed = [
            after for before, after in itertools.pairwise(parts) if before.endswith("-packages")
        ]
        if not (FRAMEWORKS.intersection(installed) or file.startswith((_OURS, _CONTEXTLIB))):
            return f"{parts[-1]}:{number}", linecache.getline(file, number).strip()
    return "", ""


def of(code: object) -> Iterator[Line]:
    """The lines of a function, or of the methods that a class does not get from a framework."""
    classes = [c for c in getattr(code, "__mro__", ()) if _is_users(c.__module__)]
    functions = [f for cls in classes for f in vars(cls).values()] if classes else [code]
    for function in map(inspect.unwrap, filter(inspect.isfunction, functions)):
        try:
            source, first = inspect.getsourcelines(function)
        except (OSError, TypeError):  # It was typed at a prompt.
            continue
        for number, text in enumerate(source, first):
            yield (
                f"{Path(function.__code__.co_filename).name}:{number}",
                text.partition("#")[0].strip(),
            )


def mask_hint(lines: Iterable[Line]) -> str:
    for place, text in lines:
        for match in _NEGATIVE.finditer(text):
            if not match[1] or float(match[1]) > FLOAT16_MAX:
                better = (
                    text.replace(match[1], "1e4") if match[1] else text.replace(match[0], "-1e4")
                )
                return (
                    f" At {place}, {match[0]} is beyond float16. If it is a mask, write `{better}`."
                )
    return ""


def epsilon_hint(lines: Iterable[Line]) -> str:
    for place, text in lines:
        for number in re.findall(_NUMBER, text):
            if 0 < float(number) <= 2.0**-25:
                return f" At {place}, you could write `{text.replace(number, '1e-4')}`."
    return ""


def cast_hint(lines: Iterable[Line]) -> str:
    for place, text in lines:
        if _CAST.search(text):
            return f" No plan can undo the cast to float16 at {place}. Take it out of `{text}`."
    return ""
