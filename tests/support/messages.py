"""Collects warnings, for tests that assert on them."""

import contextlib
import re
import warnings

from halfstep import SkipWarning

FAILED_DIAGNOSIS = re.compile("halfstep could not (diagnose|check)")
"""An error inside halfstep's diagnosis. pyproject.toml makes it fail any test that lets it out."""


@contextlib.contextmanager
def recorded():
    """Record every warning of the block. A failed diagnosis still fails the test."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught
    for warning in caught:
        assert not FAILED_DIAGNOSIS.search(str(warning.message)), warning.message


def of_skips(caught):
    """What halfstep told of dropped batches."""
    return [str(warning.message) for warning in caught if warning.category is SkipWarning]


def of_steps(caught):
    """What halfstep told of its repairs, and of the steps that it could not repair."""
    texts = [str(warning.message) for warning in caught]
    return [text for text in texts if text.startswith("Step ")]
