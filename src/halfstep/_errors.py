"""Tells apart the kinds of exception that a pass over a user's model can end in."""

# Each framework has its own class for this, and some have only a message.
_SIGNS_OF_NO_MEMORY = ("memoryerror", "outofmemory", "resourceexhausted", "can'tallocatememory")


class NotFloat16Error(NotImplementedError):
    """The model does not compute in float16, so there is nothing in it to diagnose or repair."""


class IndivisibleBatchError(ValueError):
    """A batch cannot be split into micro-batches."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error says that the host or a device ran out of memory."""
    text = f"{type(error).__name__} {error}".lower()
    squeezed = text.replace("_", "").replace(" ", "")
    return any(sign in squeezed for sign in _SIGNS_OF_NO_MEMORY)
