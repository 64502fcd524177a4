"""Lightning comes as two packages with the same code, whose classes know nothing of each other."""

import functools
import importlib
import importlib.metadata
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def _is_installed(name: str) -> bool:
    """`lightning` accepts any `pytorch_lightning` beside it, even one that has other plugins."""
    distribution = name.partition(".")[0]
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return False
    has_this_kind_of_plugin = not version.startswith(("0.", "1.", "2.0.", "2.1."))
    return has_this_kind_of_plugin and importlib.util.find_spec(distribution) is not None


PACKAGES = [
    importlib.import_module(name) for name in [*filter(_is_installed, _NAMES)] or _NAMES[:1]
]
"""Those that are installed. With neither, the import of the first one raises."""


@functools.cache
def part(package: ModuleType, name: str) -> ModuleType:
    """One of a package's modules, by a name such as "core.saving"."""
    return importlib.import_module(f"{package.__name__}.{name}")


def package_of(instance: object) -> ModuleType:
    """That of a module, a trainer or a callback."""
    homes = [cls.__module__ for cls in type(instance).__mro__]
    for package in PACKAGES:
        if any(home.startswith(f"{package.__name__}.") for home in homes):
            return package
    raise TypeError(f"A {type(instance).__name__} is no class of Lightning's.")


def is_module(instance: object) -> "TypeGuard[LightningModule]":
    """Whether it is a `LightningModule`."""
    return any(isinstance(instance, package.LightningModule) for package in PACKAGES)


if TYPE_CHECKING:
    from lightning.pytorch.plugins import Precision

    Plugin = Precision
else:

    class Plugin(*(package.plugins.Precision for package in PACKAGES)):
        """A precision plugin that the trainers of all of them accept."""

        def _clip_gradients(self, model: object, *args: object, **kwargs: object) -> None:
            """Each package clips the gradients only of its own modules."""
            package_of(model).plugins.Precision._clip_gradients(self, model, *args, **kwargs)
