"""The text on which a language model is tried, and the batches that are made of it."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from halfstep._cli.errors import BadInput, blaming

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BUILT_IN = (
    "The ferry left at 6:45, ten minutes late. Mara counted 128 crates on the deck, and asked: "
    '"Who ordered all these lemons?"\n\nNobody knew. total = sum(crate.weight for crate in deck)'
)

ABOUT_BUILT_IN = " The text is built in; --text FILE tries your own."

TOKENS_IN_PASSAGE = 128
_CHARACTERS_IN_PASSAGE = 32 * TOKENS_IN_PASSAGE  # More than it can take, to spare the tokenizer.


class Passages(NamedTuple):
    """A text in tokens."""

    ids: list[list[int]]  # Each with the special tokens that the model expects around a text.
    is_whole: bool  # Whether they hold all of the text.


def read(path: Path) -> tuple[str, str]:
    """A text file in any usual encoding, and a sentence to add if that had to be guessed."""
    import charset_normalizer

    if not path.exists():
        raise BadInput(f"{path}: no such file")
    with blaming(f"cannot read {path}"):
        decoded = charset_normalizer.from_bytes(path.read_bytes()).best()
    if decoded is None or "\0" in str(decoded):
        raise BadInput(f"{path} is not plain text. Save it as a .txt file, in UTF-8")
    text = "\n".join(str(decoded).lstrip("\ufeff").splitlines()).strip()
    if not text:
        raise BadInput(f"{path} holds no text")
    if decoded.encoding == "ascii" or decoded.encoding.startswith("utf"):
        return text, ""
    return text, f" The file is not UTF-8, and was read as {decoded.encoding}, which is a guess."


def passages(text: str, tokenizer: "PreTrainedTokenizerBase", length: int, most: int) -> Passages:
    """Cut the start of the text into at `most` so many passages of that `length`."""
    start = text[: most * _CHARACTERS_IN_PASSAGE]
    encoded = tokenizer(start, return_special_tokens_mask=True, verbose=False)
    ids = encoded["input_ids"]
    added = encoded["special_tokens_mask"]
    before = len(list(itertools.takewhile(bool, added)))
    after = len(list(itertools.takewhile(bool, reversed(added))))
    own = ids[before : len(ids) - after]
    if not own:
        raise BadInput("the model's tokenizer finds no token in the text")
    room = max(length - before - after, 1)
    pieces = [own[index : index + room] for index in range(0, len(own), room)]
    framed = [[*ids[:before], *piece, *ids[len(ids) - after :]] for piece in pieces[:most]]
    return Passages(framed, is_whole=start == text and len(pieces) <= most)
