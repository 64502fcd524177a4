"""Changes to a framework: to one object, or temporary ones that stay safe when threads overlap."""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Shared:
    """A process-wide context, which the first thread in enters and the last one out leaves."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._context = context
        self._entered = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._context())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()


class Liftable:
    """A context that can be left for a while, and be entered again within that while."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._context = context
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._entered.enter_context(self._context())

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """A block outside the context."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class Patch:
    """Reroutes `owner.name` for the threads that ask. All others go on calling the original."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner = owner
        self._name = name
        self._installed = Shared(self._install)
        self._detour = contextvars.ContextVar[Callable[..., Any] | None](name, default=None)

    @contextlib.contextmanager
    def _install(self) -> Iterator[None]:
        original = getattr(self._owner, self._name)

        def dispatch(*args: object, **kwargs: object) -> object:
            detour = self._detour.get()
            return detour(original, *args, **kwargs) if detour else original(*args, **kwargs)

        setattr(self._owner, self._name, dispatch)
        try:
            yield
        finally:
            setattr(self._owner, self._name, original)

    @contextlib.contextmanager
    def through(self, detour: Callable[..., object]) -> Iterator[None]:
        """In this thread, calls go to `detour`, with the original as its first argument."""
        with self._installed:
            token = self._detour.set(detour)
            try:
                yield
            finally:
                self._detour.reset(token)


def wrap_method(owner: object, name: str, hook: Callable[..., object]) -> None:
    """Pass a method of this one object to `hook`, as its first argument."""
    method = getattr(owner, name)
    vars(owner)[name] = functools.wraps(method)(functools.partial(hook, method))


def wrap_everywhere(owner: object, name: str, hook: Callable[..., object]) -> None:
    """Pass a function of a class or a module to `hook`, as its first argument, from now on."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def hooked(*args: object, **kwargs: object) -> object:
        return hook(function, *args, **kwargs)

    setattr(owner, name, hooked)


class _Hooked(functools.partial[object]):
    """A method that goes through a hook. A copy or a pickle of its owner gets the plain method."""

    def __reduce__(self) -> tuple[Any, ...]:
        [method] = self.args
        if inspect.ismethod(method):  # It is looked up before the copy has any attributes.
            return getattr, (method.__self__, method.__name__)
        return functools.partial, (method,)


def method_hooked(
    owner: object, name: str, hook: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """For the block, pass a method of this one object to `hook`, as its first argument."""
    method = getattr(owner, name)
    return method_replaced(owner, name, functools.wraps(method)(_Hooked(hook, method)))


@contextlib.contextmanager
def method_replaced(owner: object, name: str, method: Callable[..., object]) -> Iterator[None]:
    """Override a method of this one object, for the block."""
    own = vars(owner).get(name)
    vars(owner)[name] = method
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own
