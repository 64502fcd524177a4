"""Marks for what a framework itself cannot do at the oldest version that halfstep runs on."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def at_least(package, least):
    return Version(version(package)).release >= Version(least).release


def needs(package, least, reason):
    return pytest.mark.skipif(not at_least(package, least), reason=f"{package} {least}: {reason}")


READS_FIXTURES = needs("keras", "3.16", "Keras cannot load what a later Keras wrote")

COUNTS_STORAGE_USERS = needs("torch", "2.8", "a build for CPUs cannot count a storage's users")
