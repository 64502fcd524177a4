"""Safe, nearly free float16 training for Keras 3, JAX and PyTorch.

Importing this package imports no framework. The front ends are `halfstep.keras`, `halfstep.jax`,
`halfstep.torch`, `halfstep.transformers` and `halfstep.lightning`.
"""

import importlib as _importlib
import types as _types

from halfstep._diagnose import diagnose
from halfstep._repairs import full_range, plan_of, repair
from halfstep.core.alarms import SkipWarning
from halfstep.core.rules import Adaptive, Backoff, Fixed
from halfstep.core.sam import SAM
from halfstep.core.status import StallError, Status
from halfstep.diagnosis.plan import Plan
from halfstep.diagnosis.report import Report

__all__ = [
    "SAM",
    "Adaptive",
    "Backoff",
    "Fixed",
    "Plan",
    "Report",
    "SkipWarning",
    "StallError",
    "Status",
    "diagnose",
    "full_range",
    "plan_of",
    "repair",
]

_FRONT_ENDS = ("jax", "keras", "lightning", "torch", "transformers")


def __getattr__(name: str) -> _types.ModuleType:
    """Import a front end, and so its framework, when it is first used."""
    if name in _FRONT_ENDS:
        return _importlib.import_module(f"halfstep.{name}")
    raise AttributeError(f"module 'halfstep' has no attribute {name!r}")
