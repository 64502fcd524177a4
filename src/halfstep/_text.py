"""Users' text in halfstep's messages."""


def printable(text: str) -> str:
    """Spell out control characters, so that a layer's name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
