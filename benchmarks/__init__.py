"""Benchmarks. Run them from the repository root, as `python -m benchmarks.<name>`."""

import sys
from pathlib import Path

# The models and traces that the tests use too are in tests/support.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
