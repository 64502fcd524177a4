"""A real Ctrl-C at chosen moments of a call."""

import inspect
import itertools
import signal
import sys

import numpy as np


def _loses_exceptions(frame):
    """Python drops what is raised while it frees an object, which may be a generator."""
    code = frame.f_code
    return code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__del__", "remove", "_remove")


def _run(action, moment):
    """Run `action`, with a SIGINT as its `moment`-th function is called. Return how many were."""
    calls = itertools.count()

    def count(frame, event, _):
        if event == "call" and not _loses_exceptions(frame) and next(calls) == moment:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return next(calls)


def interrupting(action, times=24):
    """Yield after each of `times` runs of `action`, which are interrupted ever later."""
    calls = min(_run(action, -1) for _ in range(2))
    yield
    moments, raised = np.unique(np.linspace(1, calls * 0.95, times).astype(int)), 0
    for moment in moments:
        try:
            _run(action, moment)
        except KeyboardInterrupt:
            raised += 1
        yield
    assert raised >= 0.9 * len(moments)  # Keras has a bare `except` or two.
