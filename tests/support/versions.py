"""Marks for what a framework itself cannot do: at an old version, or on an unusual device."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def at_least(package, least):
    return Version(version(package)).release >= Version(least).release


def needs(package, least, reason):
    return pytest.mark.skipif(not at_least(package, least), reason=f"{package} {least}: {reason}")


READS_FIXTURES = needs("keras", "3.16", "Keras cannot load what a later Keras wrote")

OFFLOADS_ON_A_CPU = needs("diffusers", "0.40", "its offloading by groups needs an accelerator")

COUNTS_STORAGE_USERS = needs("torch", "2.8", "a build for CPUs cannot count a storage's users")


def needs_a_known_device(for_what):
    """For what PyTorch or a library does not have on a device that a plugin has added."""
    from support.torch_device import DEVICE

    return pytest.mark.skipif(DEVICE not in ("cpu", "cuda"), reason=f"{DEVICE} lacks {for_what}")
