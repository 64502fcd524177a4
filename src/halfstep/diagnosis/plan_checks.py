"""What a plan may hold. One may come from a downloaded file, so nothing in it is trusted."""

import json
import reprlib

from halfstep.diagnosis.placing import Structure

MOST_LAYERS = 200_000
LONGEST_NAME = 1_000
MOST_BYTES = 32 * 2**20  # Of a plan's JSON.

_BYTE_ORDER_MARK = "\ufeff"


def parsed(text: str | bytes, what: str) -> object:
    """The JSON of a plan, as people save it. Given bytes, it finds their encoding."""
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"`text` must be {what}'s JSON. Received: a {type(text).__name__}")
    check_size(len(text), what)
    if isinstance(text, str):
        text = text.removeprefix(_BYTE_ORDER_MARK)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"This is not {what}: it is not JSON ({error}).") from error


def check_size(size: int, what: str) -> None:
    """Refuse so many bytes, before they are read."""
    if size > MOST_BYTES:
        raise ValueError(f"This is not {what}: it has {size:,} bytes, of at most {MOST_BYTES:,}.")


def names(entry: str, given: object) -> tuple[str, ...]:
    """A list of paths, each once."""
    return tuple(dict.fromkeys(_name(entry, name) for name in _items(entry, given)))


def structure(given: object) -> Structure:
    """A list of pairs, each of a path and the name of a class."""
    pairs = []
    for pair in _items("structure", given):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise malformed("`structure` must hold pairs of a path and a class's name", pair)
        pairs.append((_name("structure", pair[0]), _name("structure", pair[1])))
    return tuple(pairs)


def malformed(requirement: str, received: object) -> ValueError:
    """The error to raise. It quotes little, and spells out control characters."""
    return ValueError(f"The plan is malformed: {requirement}. Received: {reprlib.repr(received)}")


def _items(entry: str, given: object) -> list[object]:
    if not isinstance(given, list | tuple):
        raise malformed(f"`{entry}` must be a list", given)
    if len(given) > MOST_LAYERS:
        raise malformed(f"`{entry}` may have at most {MOST_LAYERS:,} entries", len(given))
    return list(given)


def _name(entry: str, given: object) -> str:
    if not isinstance(given, str) or len(given) > LONGEST_NAME:
        raise malformed(f"`{entry}` must hold names of at most {LONGEST_NAME:,} characters", given)
    return given
