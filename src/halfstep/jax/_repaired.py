"""A function that has been rewritten, and the plan that any function has."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Protocol

from halfstep._arrays.jax import PyTree
from halfstep.diagnosis.plan import Plan

Function = Callable[..., PyTree]


class Rewriting(Protocol):
    """What a rewritten function needs of a `Mixing`."""

    @property
    def plan(self) -> Plan:
        """The layers that are rescaled, or stay in float32."""

    def run(self, fun: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> PyTree:
        """Run one call."""


class Rewritten:
    """What `autocast`, `repair` and `full_range` return. Unlike a closure, it can be pickled.

    Args:
        mixing: What runs the function.
        function: The user's function.
    """

    __slots__ = ("__dict__", "__weakref__", "mixing")  # So `functools.wraps` copies no `mixing`.

    __wrapped__: Function

    def __init__(self, mixing: Rewriting, function: Function) -> None:
        self.mixing = mixing
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: object, **kwargs: object) -> PyTree:
        return self.mixing.run(self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """In a class it is a method, as a function would be."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        """As a decorator it has taken the function's name, and is pickled by that."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Rewritten, (self.mixing, self.__wrapped__))

    def __repr__(self) -> str:
        return f"<{self.__wrapped__!r} in mixed precision>"


class RewrittenCall:
    """Calls the module that it is given first, or a method of it, in mixed precision.

    It is the static part of a pytree. Equal ones compare equal, so that `jit` compiles once.
    """

    def __init__(self, mixing: Rewriting, method: Function | None = None) -> None:
        self.mixing = mixing
        self.method = method

    def __call__(self, module: Function, /, *args: object, **kwargs: object) -> PyTree:
        if self.method is None:
            return self.mixing.run(module, args, kwargs)
        return self.mixing.run(self.method, (module, *args), kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RewrittenCall) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.mixing, self.method))


def plan_in(function: object) -> Plan:
    """The plans of the function and of all that it wraps, merged."""
    plan = Plan()
    seen = {}
    while function is not None and id(function) not in seen:
        seen[id(function)] = function
        own = function.func if isinstance(function, functools.partial) else function
        if isinstance(own, Rewritten | RewrittenCall):
            plan |= own.mixing.plan
        function = _wrapped_by(function)
    return plan


def _wrapped_by(function: object) -> object:
    """The next function inwards. `jit`, `grad` and their like all set `__wrapped__`."""
    if isinstance(function, functools.partial):
        if isinstance(function.func, RewrittenCall):
            return function.func.method or function.args[0]
        return function.func
    if isinstance(function, types.MethodType):
        return function.__func__
    return getattr(function, "__wrapped__", None)
