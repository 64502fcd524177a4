"""Finds a plan's layers in a model that has since been renamed, wrapped, unwrapped or quantized."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

ROOT = "<model>"
"""The path of the outermost layer."""

Structure: TypeAlias = tuple[tuple[str, str], ...]
"""The path and class name of every layer in a model, parents first."""

_Move: TypeAlias = Callable[[str], str | None]
"""Gives what a path has become, or `None` if its layer was left behind."""

_SEPARATORS = (".", "/")  # Between the parts of a path, in PyTorch and in Keras.
_PEFT_BASE_MODEL = "base_model.model"
_WRAPPED_MODELS = (_PEFT_BASE_MODEL, "module")  # The second is in an average, and in DDP.
_MOST_MOVES = 32


def places(paths: Sequence[str], ours: Structure, theirs: Structure) -> list[str | None]:
    """Each path's in the other model, or `None`, by the match that finds the most of them.

    Args:
        paths: Those of some layers.
        ours: The structure of the model that they are from. It may be partial, or empty.
        theirs: That of the other model.
    """
    our_kinds = {path: _family(kind) for path, kind in ours}
    their_kinds = {path: _family(kind) for path, kind in theirs}
    if our_kinds != their_kinds and list(our_kinds.values()) == list(their_kinds.values()):
        renamed = dict(zip(our_kinds, their_kinds, strict=True))
        return [renamed.get(path) for path in paths]

    def place(move: _Move, path: str) -> str | None:
        new = move(path)
        if new not in their_kinds:
            return None
        held_the_other_model = new == ROOT and move is not _unmoved
        is_same_kind = our_kinds.get(path, their_kinds[new]) == their_kinds[new]
        return new if is_same_kind or held_the_other_model else None

    best = [place(_unmoved, path) for path in paths]
    if None not in best:
        return best
    # So a long plan is not gone through for every layer of a large model.
    ends = (paths[0], paths[-1])
    moves = _moves(our_kinds, their_kinds)
    hopeful = (move for move in moves if any(place(move, path) for path in ends))
    for move in itertools.islice(hopeful, _MOST_MOVES):
        found = [place(move, path) for path in paths]
        if found.count(None) < best.count(None):
            best = found
        if None not in best:
            break
    return best


def is_within(path: str, outer: str) -> bool:
    """Whether it is the path of that layer, or of one inside it."""
    prefixes = tuple(outer + separator for separator in _SEPARATORS)
    return outer in (ROOT, path) or path.startswith(prefixes)


def _family(kind: str) -> str:
    """Quantizing gives a linear layer another class, as it does GPT-2's, which is `Conv1D`."""
    return "Linear" if "Linear" in kind or kind == "Conv1D" else kind


def _unmoved(path: str) -> str:
    return path


def _moves(ours: dict[str, str], theirs: dict[str, str]) -> Iterator[_Move]:
    """What may have been done to our model, the likeliest first."""
    yield from _wrappings(ours, theirs)
    yield from _unwrappings(ours, theirs)
    if ROOT in ours and ours[ROOT] != theirs.get(ROOT):
        yield from _changes_of_head(ours, theirs)


def _changes_of_head(ours: dict[str, str], theirs: dict[str, str]) -> Iterator[_Move]:
    """A model with another head may keep the same backbone under another name, or under none."""
    yield _without_first_part
    backbones = {kind for path, kind in ours.items() if _is_at_top(path)}
    for place in filter(_is_at_top, theirs):
        yield functools.partial(_into_backbone, place, _unmoved)
        if theirs[place] in backbones:
            yield functools.partial(_into_backbone, place, _without_first_part)


def _is_at_top(path: str) -> bool:
    return path != ROOT and not any(separator in path for separator in _SEPARATORS)


def _without_first_part(path: str) -> str | None:
    return path.partition(".")[2] or None


def _into_backbone(place: str, move: _Move, path: str) -> str | None:
    inner = None if path == ROOT else move(path)
    return None if inner is None else f"{place}.{inner}"


def _wrappings(ours: dict[str, str], theirs: dict[str, str]) -> Iterator[_Move]:
    """Our model may have been put inside another, as by PEFT."""
    for place, kind in theirs.items():
        # A bare list of paths does not say what model it is for.
        is_wrapped_model = not ours and place in _WRAPPED_MODELS
        if place != ROOT and (kind == ours.get(ROOT) or is_wrapped_model):
            for separator in _SEPARATORS:
                yield functools.partial(_moved_into, place, separator)


def _moved_into(place: str, separator: str, path: str) -> str:
    return place if path == ROOT else place + separator + path


def _unwrappings(ours: dict[str, str], theirs: dict[str, str]) -> Iterator[_Move]:
    """Their model may have been a part of ours, and been taken out."""
    if not ours:
        yield functools.partial(_moved_out_of, _PEFT_BASE_MODEL, False)
    for place, kind in ours.items():
        if place != ROOT and kind == theirs.get(ROOT):
            yield functools.partial(_moved_out_of, place, True)


def _moved_out_of(place: str, with_holders: bool, path: str) -> str | None:
    if path == place or (with_holders and is_within(place, path)):
        return ROOT
    return path[len(place) + 1 :] if is_within(path, place) else None
