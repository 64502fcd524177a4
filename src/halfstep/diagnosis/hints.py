"""Says what to write in a line of the user's code.

Each function returns a sentence to append to a finding, with its leading space, or "".
"""

import re
from collections.abc import Iterable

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
        for number in re.findall(_NUMBER, code):
            if 0 < float(number) <= ROUNDS_TO_ZERO:
                return f" At {place}, you could write `{code.replace(number, '1e-4')}`."
    return ""


def for_cast(lines: Iterable[Line]) -> str:
    """About the first cast to float16."""
    for place, code in lines:
        if _CAST_TO_FLOAT16.search(code):
            return f" No plan can undo the cast to float16 at {place}. Take it out of `{code}`."
    return ""
