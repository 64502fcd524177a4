"""A real Ctrl-C at chosen moments of a call."""

import contextlib
import inspect
import itertools
import re
import signal
import sys
import traceback

import numpy as np


def _loses_exceptions(frame):
    """Python drops what is raised while it frees an object, which may be a generator."""
    code = frame.f_code
    return code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__del__", "remove", "_remove")


def _crashes(frame):
    """TensorFlow 2.20 dies of an exception in the Python code that its conversions call."""
    callers = itertools.islice(traceback.walk_stack(frame), 1, 6)
    return any(caller.f_code.co_name == "convert_to_eager_tensor" for caller, _ in callers)


@contextlib.contextmanager
def pythons_own_handler():
    """A process in the background ignores Ctrl-C, and so does Lightning once it has had one."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _run(action, moment):
    """Run `action`, with a SIGINT as its `moment`-th function is called. Return how many were."""
    calls = itertools.count()

    def count(frame, event, _):
        is_moment = event == "call" and not (_loses_exceptions(frame) or _crashes(frame))
        if is_moment and next(calls) == moment:
            signal.raise_signal(signal.SIGINT)

    with pythons_own_handler():
        sys.setprofile(count)
        try:
            action()
        finally:
            sys.setprofile(None)
    return next(calls)


def interrupting(action, times=24):
    """Yield after each of `times` runs of `action`, which are interrupted ever later."""
    calls = _run(action, -1)
    yield  # What the caller does between runs, such as reading a status, can shorten the next.
    calls = min(calls, _run(action, -1))
    yield
    moments, raised = np.unique(np.linspace(1, calls * 0.95, times).astype(int)), 0
    for moment in moments:
        try:
            _run(action, moment)
        except BaseException as error:  # Some releases of JAX raise another error in its place.
            if not re.search("KeyboardInterrupt|couldn't apply typeof", repr(error)):
                raise
            raised += 1
        yield
    assert raised >= 0.9 * len(moments)  # Keras has a bare `except` or two.
