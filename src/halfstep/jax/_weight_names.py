"""Finds which of a call's arrays are the weights, whose paths name the layers.

A diagnosis takes them from the loss function's first argument. Its plan may then be applied to
`predict(x, params)`, to a function of a whole training state, or to one that closes over them. So
the weights are wherever the plan's names are found, in each copy of the model that the call has.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import jax

from halfstep._arrays.jax import PyTree
from halfstep.diagnosis.plan import ROOT
from halfstep.jax import _compat, _operations
from halfstep.jax._tracing import Path, Traced, is_array, path_name
from halfstep.jax._walker import layer_of

_USUAL_ARGUMENTS = ("params", "parameters", "variables", "weights", "weight", "w", "model")

# Paths in the tuple `(function, args, kwargs)`.
_FUNCTION = (jax.tree_util.SequenceKey(0),)
_ARGS = (jax.tree_util.SequenceKey(1),)
_KWARGS = (jax.tree_util.SequenceKey(2),)

_Names = dict[int, str]  # By the index of each array, among the inputs and then the held arrays.


class WeightNames(NamedTuple):
    """The paths of the weights.

    Attributes:
        of_inputs: For each of the jaxpr's inputs. It is `None` for what is not a weight.
        of_constants: By `id`, for the weights that the function closes over.
    """

    of_inputs: list[str | None]
    of_constants: dict[int, str]


def find(traced: Traced, layers: Collection[str]) -> WeightNames:
    """The names of the weights in a call, to which a plan with those layers is to be applied."""
    inputs = len(traced.paths)
    names = in_usual_place(traced.function, traced.keywords, traced.paths)
    wanted = _named_by_weights(traced, layers)
    missing = wanted - _found(wanted, names)
    held = list(_held_arrays(traced.function)) if wanted else []
    paths = [*traced.paths, *(path for path, _ in held)]
    arrays = [*traced.arrays, *(array for _, array in held)]

    elsewhere: _Names = {}
    roots = _possible_roots(paths) if missing else []
    candidates = [_names_below(root, paths) for root in roots]
    while missing and candidates:
        best = max(candidates, key=lambda candidate: len(_found(missing, candidate)))
        found = _found(missing, best)
        if not found:
            break
        elsewhere = _also_as_inputs(best, arrays, inputs) | elsewhere
        missing -= found
    if elsewhere:
        names = elsewhere | names if _found(wanted, names) else elsewhere
    # An operation that the plan has by its bare name would lose that name to a weight's.
    bare_operations = set(layers) - wanted
    of_layers = {layer for layer in wanted if layer.rpartition("/")[2] not in bare_operations}
    names |= _in_other_copies(names, of_layers, paths, arrays)

    of_constants = {}
    for index, (_, array) in enumerate(held, start=inputs):
        if index in names:
            of_constants[id(array)] = names[index]
    return WeightNames([names.get(index) for index in range(inputs)], of_constants)


def in_usual_place(
    function: Callable[..., PyTree], keywords: list[str], paths: list[Path]
) -> dict[int, str]:
    """The names of the weights by their index among a call's arrays, with no plan to go by."""
    return _names_below(_usual_root(function, keywords, paths), paths)


def _also_as_inputs(names: _Names, arrays: list[jax.Array], inputs: int) -> _Names:
    """The names, also for the inputs that are those arrays, as in a wrapper around a module."""
    by_id = {id(arrays[index]): name for index, name in names.items() if index >= inputs}
    same = {
        index: by_id[id(arrays[index])] for index in range(inputs) if id(arrays[index]) in by_id
    }
    return same | names


def _in_other_copies(
    names: _Names, layers: set[str], paths: list[Path], arrays: list[jax.Array]
) -> _Names:
    """The names of those layers' weights in a second model, such as a teacher or an average."""
    shapes = {}
    for index, name in names.items():
        if _found(layers, {index: name}):
            shapes[name] = arrays[index].shape
    copies = {}
    for index, path in enumerate(paths):
        if not shapes or index in names:
            continue
        parts = path_name(path).split("/")
        for start in range(1, len(parts)):
            name = "/".join(parts[start:])
            if shapes.get(name) == arrays[index].shape:
                copies[index] = name
                break
    return copies


def whether_each_is_read(traced: Traced) -> list[tuple[str, bool]]:
    """The whole path of each array that the call is given or holds, and whether it reads it.

    A tree of which it reads nothing is left out: the call may run a copy, under other names.
    """
    are_read = _compat.inputs_read(traced.closed.jaxpr)
    found = list(zip(traced.paths, are_read, strict=True))
    constants = set(map(id, _compat.constants_in(traced.closed)))
    for path, array in _held_arrays(traced.function):
        # A NumPy array may have become a constant as a copy, so it counts as read.
        is_read = id(array) in constants or not isinstance(array, jax.Array)
        found.append((path, is_read))
    in_use = {_tree_of(path) for path, is_read in found if is_read}
    return [(path_name(path), is_read) for path, is_read in found if _tree_of(path) in in_use]


def _tree_of(path: Path) -> Path:
    """The path of the argument, the function or the held tree in which that path lies."""
    return path[:2] if path[:1] in (_ARGS, _KWARGS) else path[:1]


def _usual_root(function: Callable[..., PyTree], keywords: list[str], paths: list[Path]) -> Path:
    """The function if it holds arrays, or an argument that is called so, or else the first."""
    if _names_below(_FUNCTION, paths):
        return _FUNCTION
    roots = {name: (*_KWARGS, jax.tree_util.DictKey(name)) for name in keywords}
    for position, name in enumerate(_positional_names(function)):
        roots.setdefault(name, (*_ARGS, jax.tree_util.SequenceKey(position)))
    for name in _USUAL_ARGUMENTS:
        if name in roots and _names_below(roots[name], paths):
            return roots[name]
    return (*_ARGS, jax.tree_util.SequenceKey(0))


def _positional_names(function: Callable[..., PyTree]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _names_below(root: Path, paths: list[Path]) -> _Names:
    names = {}
    for index, path in enumerate(paths):
        if path[: len(root)] == root:
            names[index] = path_name(path[len(root) :])
    return names


def _named_by_weights(traced: Traced, layers: Collection[str]) -> set[str]:
    """Those of the layers that do not begin with a name scope, and are not bare operations."""
    named = set(layers) - {ROOT}
    if not named:
        return named
    scopes = set()
    operations = set()
    for eqn in _operations.everywhere_in(traced.closed.jaxpr):
        scopes.update(_compat.scopes(eqn))
        operations.add(_operations.name_of(eqn))
    prefixes = tuple(f"{scope}/" for scope in scopes)
    return {layer for layer in named - operations if not f"{layer}/".startswith(prefixes)}


def _found(layers: set[str], names: _Names) -> set[str]:
    """The layers that hold one of these weights, or are an operation on one."""
    owners = {layer_of(name) for name in names.values()}
    enclosing = {name for owner in owners for name in _operations.enclosing_names(owner)}
    return {layer for layer in layers if layer in enclosing or layer.rpartition("/")[0] in owners}


def _possible_roots(paths: list[Path]) -> list[Path]:
    """The function, each argument and all their branches, the outermost first."""
    roots: dict[Path, None] = {}
    for path in paths:
        outermost = len(_tree_of(path))
        roots[path[:outermost]] = None
        for end in range(outermost, len(path)):
            roots[path[:end]] = None
    return sorted(roots, key=len)


def _held_arrays(function: Callable[..., PyTree]) -> Iterator[tuple[Path, PyTree]]:
    """The arrays that the function has other than by its arguments, each with a path."""
    for index, tree in enumerate(_held_trees(function)):
        try:
            leaves = jax.tree.leaves_with_path(tree)
        except (TypeError, ValueError):  # A dict whose keys cannot be sorted is no pytree.
            continue
        for path, leaf in leaves:
            if is_array(leaf):
                yield (f"held {index}", *path), leaf


def _held_trees(function: Callable[..., PyTree]) -> list[PyTree]:
    """What a partial function was given, a method's object, or the variables that it refers to."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *_held_trees(function.func)]
    if inspect.ismethod(function):
        return [function.__self__, *getattr(function.__self__, "__dict__", {}).values()]
    if not inspect.isfunction(function):
        return [function, *getattr(function, "__dict__", {}).values()]
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # It refers to a variable that has no value yet.
        return []
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*variables.nonlocals.values(), *variables.globals.values(), *defaults]
