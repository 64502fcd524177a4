"""Refuses arguments and results that a compiled function would get wrong in silence."""

import dataclasses
from collections.abc import Hashable, Iterator

import jax

from halfstep._arrays.jax import PyTree, is_traced
from halfstep.jax._tracing import Split, is_array

_COMPILES = "A function from halfstep.repair(function, trainer) compiles itself"
_USE_A_PYTREE = (
    "Use a dict or a NamedTuple, or register the class, as with jax.tree_util.register_dataclass."
)


def check_arguments(given: Split) -> None:
    """An iterator would be used up by the first trace, and hidden arrays compiled in for good."""
    for leaf in given.static_leaves:
        kind = type(leaf).__name__
        if isinstance(leaf, Iterator):
            raise TypeError(
                f"{_COMPILES}, so it cannot take items from an iterator. Pass a list, or call it "
                f"once for each item. Received: a {kind}"
            )
        is_record = dataclasses.is_dataclass(leaf) or not isinstance(leaf, Hashable)
        if is_record and not callable(leaf) and any(map(is_array, _contents_of(leaf))):
            raise TypeError(
                f"{_COMPILES}, so it has to be given its arrays in pytrees. {_USE_A_PYTREE} "
                f"Received: a {kind} that holds arrays"
            )


def check_result(result: PyTree) -> None:
    """Arrays in an object that is no pytree never leave the trace."""
    for leaf in jax.tree.leaves(result):
        if not is_array(leaf) and any(map(is_traced, _contents_of(leaf))):
            raise TypeError(
                f"{_COMPILES}, so it has to return its arrays in pytrees. {_USE_A_PYTREE} "
                f"It returned a {type(leaf).__name__} that holds arrays."
            )


def _contents_of(leaf: object) -> list[object]:
    """The leaves of its attributes."""
    if dataclasses.is_dataclass(leaf):
        attributes = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    else:
        attributes = list(getattr(leaf, "__dict__", {}).values())
    return jax.tree.leaves(attributes)
