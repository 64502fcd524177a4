"""Fits a plan that was found on one function, usually a loss, to another of the same model."""

import difflib
import re
import warnings
from collections.abc import Collection, Iterator

from jax.extend import core

from halfstep.diagnosis.plan import ROOT, Plan, Treatment
from halfstep.jax import _compat, _operations, _weight_names
from halfstep.jax._tracing import Traced
from halfstep.jax._walker import SUBSCRIPTS, layer_scopes

# Flax Linen names the scope of any method but `__call__` as in "Net.encode".
_METHOD = re.compile(r"(\w+)\.\w+")

# Scopes that a function for evaluation is expected to lack.
_ONLY_IN_TRAINING = re.compile(r"\w*(loss|dropout)(_\d+)?", re.IGNORECASE)

_LOSS = re.compile(r"\w*loss(_\d+)?", re.IGNORECASE)

_Parts = tuple[str, ...]


class Fitted:
    """A plan, for one traced function.

    Attributes:
        treatments: The plan's, also under the names that its layers have in this function.
    """

    def __init__(self, plan: Plan, traced: Traced) -> None:
        self._layers = plan.layers
        self._traced = traced
        self._scoped_names: dict[str, _Parts] = {}
        if set(plan.layers) - {ROOT}:
            names = set(_scoped_names_in(traced.closed.jaxpr))
            self._scoped_names = {name: _without_methods(name) for name in names}
        self._other_names = {layer: self._other_names_of(layer) for layer in plan.layers}
        self.treatments = plan.treatments
        for layer, treatment in plan.treatments.items():
            for name in self._other_names[layer]:
                before = self.treatments.get(name, Treatment.AS_IT_IS)
                self.treatments[name] = max(treatment, before)

    def _other_names_of(self, layer: str) -> list[str]:
        """What the layer is called when another method runs it, or in another outer scope."""
        if layer == ROOT or layer in self._scoped_names:
            return []
        wanted = _without_methods(layer)
        same = [name for name, parts in self._scoped_names.items() if parts == wanted]
        if _METHOD.fullmatch(layer.rpartition("/")[2]):  # It means this method, and no other.
            return [name for name in same if name.endswith(layer.rpartition("/")[2])]
        if same:
            return same
        alike = [name for name, parts in self._scoped_names.items() if _end_alike(parts, wanted)]
        if alike:
            return alike
        return [name for name, parts in self._scoped_names.items() if _was_a_child(parts, wanted)]

    def check(self, names_met: set[str]) -> None:
        """Warn of a layer that the function should have, and lacks. Raise if it lacks them all."""
        absent = [layer for layer in self._layers if not self._was_met(layer, names_met)]
        expected = [layer for layer in absent if not _is_only_in_training(layer)]
        doubtful = [layer for layer in absent if self._may_be_the_model_in_a_loss(layer)]
        if not expected and not doubtful:
            return
        is_read = _weight_names.whether_each_is_read(self._traced)
        missing = [layer for layer in expected + doubtful if not self._is_idle(layer, is_read)]
        if not missing:
            return
        message = f"This function has no layer {missing[0]!r} to keep in float32."
        similar = difflib.get_close_matches(missing[0], names_met)
        if similar:
            message += f" Did you mean {' or '.join(map(repr, similar))}?"
        if len(absent) == len(self._layers) and missing == expected:
            raise ValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=4)  # The layer may run only in training.

    def _may_be_the_model_in_a_loss(self, layer: str) -> bool:
        """Whether it is a product in a loss's scope, which this function may run with no scope."""
        *scopes, operation = layer.split("/")
        if operation not in _operations.PRODUCTS or not any(map(_LOSS.fullmatch, scopes)):
            return False
        return _has_product_outside_all_scopes(self._traced.closed.jaxpr)

    def _was_met(self, layer: str, names_met: set[str]) -> bool:
        return layer in names_met or not names_met.isdisjoint(self._other_names[layer])

    def _is_idle(self, layer: str, is_read: Collection[tuple[str, bool]]) -> bool:
        """Whether it is a part of this model that the function does not run."""
        parts = _without_methods(layer)
        if _METHOD.fullmatch(layer.rpartition("/")[2]):
            return parts in self._scoped_names.values()
        operation = parts[-1] if len(parts) > 1 and _is_operation(parts[-1]) else None
        if operation is not None:
            parts = parts[:-1]
        reads = _reads_below(parts, is_read)
        for index, part in enumerate(parts[:-1]):
            if not reads and (part,) in self._scoped_names.values():
                reads = _reads_below(parts[index + 1 :], is_read)  # As Linen's weights are named.
        is_there = bool(reads) or parts in self._scoped_names.values()
        if is_there and operation is not None and operation not in _operations.PRODUCTS:
            return True  # Training does more in this layer, such as weight decay or adding noise.
        return bool(reads) and not any(reads)


def _reads_below(layer: _Parts, is_read: Collection[tuple[str, bool]]) -> list[bool]:
    """Whether each of the layer's weights is read."""
    name = "/".join(layer)
    return [read for path, read in is_read if f"/{name}/" in f"/{path}/"]


def _scoped_names_in(jaxpr: core.Jaxpr, outer: _Parts = ()) -> Iterator[str]:
    """The names that scopes give to its layers and operations, as a walker meets them."""
    for eqn in jaxpr.eqns:
        scopes = (*outer, *layer_scopes(eqn))
        operation = (*scopes, _operations.name_of(eqn))
        if scopes:
            yield from _operations.enclosing_names("/".join(operation))
        counts_as_one = eqn.primitive.name in _operations.CUSTOM | _operations.OVER_DEVICES
        for body in _compat.jaxprs_in(eqn):
            yield from _scoped_names_in(body, operation if counts_as_one else scopes)


def _without_methods(name: str) -> _Parts:
    """The modules in a name. Both "Net/Net.encode/fc" and "Net.encode/fc" are Net and fc."""
    modules: list[str] = []
    follows_a_method = False
    for part in name.split("/"):
        method = _METHOD.fullmatch(part)
        module = method[1] if method else part
        is_same_module = modules[-1:] == [module] and (method is not None or follows_a_method)
        if not is_same_module:
            modules.append(module)
        follows_a_method = method is not None
    return tuple(modules)


def _end_alike(one: _Parts, other: _Parts) -> bool:
    """Whether one is the other inside more scopes. A single part would match by chance."""
    length = min(len(one), len(other))
    return length > 1 and one[-length:] == other[-length:]


def _was_a_child(here: _Parts, wanted: _Parts) -> bool:
    """Whether it is the wanted layer, in a Linen module that is run without its parent.

    On its own, a module's scope is named for its class, and not as its parent named it.
    """
    root, *inside = here
    if not inside or _is_operation(inside[0]) or root in wanted or len(wanted) <= len(here):
        return False
    return list(wanted[-len(inside) :]) == inside


def _has_product_outside_all_scopes(jaxpr: core.Jaxpr) -> bool:
    for eqn in jaxpr.eqns:
        if not all(map(SUBSCRIPTS.fullmatch, layer_scopes(eqn))):
            continue
        bodies = _compat.jaxprs_in(eqn)
        if _operations.is_product(eqn) or any(map(_has_product_outside_all_scopes, bodies)):
            return True
    return False


def _is_operation(part: str) -> bool:
    return part in _compat.PRIMITIVE_NAMES or SUBSCRIPTS.fullmatch(part) is not None


def _is_only_in_training(layer: str) -> bool:
    """Whether it is an operation outside all layers, as those of a loss are, or is dropout."""
    parts = layer.split("/")
    return all(map(_is_operation, parts)) or any(map(_ONLY_IN_TRAINING.fullmatch, parts))
