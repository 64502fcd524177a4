"""The timing that `make test-gpu` ends with still runs. No time is judged here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TINY = ["--layers", "1", "--width", "8", "--tokens", "2", "--batch", "2", "--seconds", "0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "front_end", ["keras-jax", "keras-torch", "keras-tensorflow", "jax", "torch"]
)
def test_a_step_is_timed_beside_its_references(front_end):
    command = [sys.executable, "-m", "benchmarks.speed", "--front-ends", front_end]
    command += ["--parts", "step", "--dtypes", "float32", *TINY]
    root = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, text=True, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr
    cases = re.findall(r"transformer step +(.+?) +ms ", result.stdout)
    assert {"unguarded float16", "unguarded float32", "halfstep", "halfstep, SAM"} <= set(cases)
