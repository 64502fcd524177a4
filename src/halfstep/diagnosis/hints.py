"""Says what to write in a line of the user's code.

Each `for_` function returns a sentence to append to a finding, with its leading space, or "".
"""

import re
from collections.abc import Iterable, Mapping

from halfstep.diagnosis.lines import Line
from halfstep.diagnosis.ranges import FLOAT16_MAX, ROUNDS_TO_ZERO

_NUMBER = r"(?<![\w.])\d+(?:_\d+)*\.?\d*(?:[eE][-+]?\d+)?"
_LEAST_FLOAT32 = r"[\w.]*finfo\([\w.'\"]*float32['\"]?\)\.min"
_NEGATIVE_CONSTANT = re.compile(rf"-\s*(?P<size>{_NUMBER})|{_LEAST_FLOAT32}")
_CAST_TO_FLOAT16 = re.compile(r"\.half\(\)|(?<![a-z_])float16|torch\.half\b")


def for_mask(lines: Iterable[Line]) -> str:
    """About the first negative constant that is beyond float16."""
    for place, code in lines:
        for match in _NEGATIVE_CONSTANT.finditer(code):
            constant = match.group()
            size = match.group("size")
            if size is None:
                better = code.replace(constant, "-1e4")
            elif float(size) > FLOAT16_MAX:
                better = code.replace(size, "1e4")
            else:
                continue
            return f" At {place}, {constant} is beyond float16. If it is a mask, write `{better}`."
    return ""


def for_epsilon(lines: Iterable[Line]) -> str:
    """About the first positive constant that is zero in float16."""
    for place, code in lines:
        for number in tiny_numbers_in(code):
            better = code.replace(number, "1e-4")
            return f" At {place}, {number} is zero in float16, and you could write `{better}`."
    return ""


def for_named_epsilon(lines: Iterable[Line], numbers: Mapping[str, float]) -> str:
    """The same, for a constant that the lines refer to by one of those names."""
    for place, code in lines:
        for name in re.findall(r"\w+", code):
            if 0 < numbers.get(name, 0) <= ROUNDS_TO_ZERO:
                return f" At {place}, {name} is {numbers[name]:g}, which is zero in float16."
    return ""


def for_setting(epsilon: float | None) -> str:
    """The same, for a layer's attribute."""
    if epsilon is None or epsilon > ROUNDS_TO_ZERO:
        return ""
    return f" Its epsilon or floor, {epsilon:g}, is zero in float16."


def tiny_numbers_in(code: str) -> list[str]:
    """The positive numbers in a line that are zero in float16, as they are written."""
    return [number for number in re.findall(_NUMBER, code) if 0 < float(number) <= ROUNDS_TO_ZERO]


def for_cast(lines: Iterable[Line]) -> str:
    """About the first cast to float16."""
    for place, code in lines:
        if _CAST_TO_FLOAT16.search(code):
            return f" No plan can undo the cast to float16 at {place}. Take it out of `{code}`."
    return ""
