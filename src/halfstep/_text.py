"""Users' text in halfstep's messages."""

_NAMES_LISTED = 4


def listed(names: list[str]) -> str:
    """The first few, and how many more there are."""
    text = printable(", ".join(names[:_NAMES_LISTED]))
    if len(names) > _NAMES_LISTED:
        text += f" and {len(names) - _NAMES_LISTED} more"
    return text


def printable(text: str) -> str:
    """Spell out control characters, so that a layer's name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
