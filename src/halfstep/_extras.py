"""The error for a framework that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

# The extra of halfstep's that installs each package.
_EXTRA_OF = {
    "accelerate": "transformers",
    "charset_normalizer": "transformers",
    "jax": "jax",
    "jaxlib": "jax",
    "keras": "keras",
    "lightning": "lightning",
    "optax": "jax",
    "tensorflow": "tensorflow",
    "torch": "torch",
    "transformers": "transformers",
}

_ON_TORCH = ("lightning", "transformers")  # Their extras bring PyTorch along.


@contextmanager
def frameworks_for(front_end: str) -> Iterator[None]:
    """Name the extra to install if a framework fails to import inside the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRA_OF:
            raise
        extra = front_end if front_end in _ON_TORCH else _EXTRA_OF[package]
        message = (
            f"halfstep.{front_end} needs {package}, which is not installed. Install the extra "
            f'halfstep[{extra}]: `pip install ".[{extra}]"` in a clone of halfstep.'
        )
        if front_end == "keras" and extra != "keras":
            message += " Or set KERAS_BACKEND to a backend that you have: jax, tensorflow or torch."
        raise ModuleNotFoundError(message, name=error.name) from error
