"""Tells an exception that says something about the model from one that does not.

A model may raise anything, so the type of an exception cannot tell whose it is. Its traceback can.
"""

import contextlib
import traceback
from collections.abc import Iterator
from types import FrameType

from halfstep._errors import is_out_of_memory

# These record a pass and never call the model, so whatever is raised below them is not the model's.
_RECORDING_MODULES = ("halfstep.diagnosis.ranges", "halfstep.diagnosis.trace")

# This hands the model's own call to a builtin of PyTorch's, which has no frame to raise from.
_FORWARDING_FUNCTION = "__torch_function__"

_BLAMES_MODEL = "_halfstep_blames_model"


def is_models_fault(error: Exception) -> bool:
    """Whether the model or its loss raised this. Lack of memory and halfstep's errors are not."""
    if is_out_of_memory(error):
        return False
    if getattr(error, _BLAMES_MODEL, False):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_module_of(frame) in _RECORDING_MODULES for frame in frames):
        return False
    innermost = frames[-1]
    if innermost.f_code.co_name == _FORWARDING_FUNCTION:
        return True
    package = _module_of(innermost).partition(".")[0]
    return package != "halfstep"


def checking_the_result() -> contextlib.AbstractContextManager[None]:
    """In this block halfstep checks what the model returned, so a refusal is the model's fault."""
    return on_the_model(TypeError, ValueError)


@contextlib.contextmanager
def on_the_model(*kinds: type[Exception]) -> Iterator[None]:
    """Errors of these kinds in the block are the model's fault, whatever their traceback."""
    try:
        yield
    except kinds as error:
        setattr(error, _BLAMES_MODEL, True)
        raise


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
