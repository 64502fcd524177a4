"""Keras picks its backend once per process, so tests marked `keras` run once for each."""

import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The tests spend their time compiling. XLA's own rewrites, which can change results, stay on.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Many tests compile the same program, so a cache helps even on its first run.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # `make test` runs two processes at once.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("USE_TORCH", "1")  # Transformers 4 would import TensorFlow, and need Keras 2.
if Path(sys.prefix, "conda-meta").is_dir():  # conda-forge's PyTorch needs this to compile.
    os.environ.setdefault("CONDA_PREFIX", sys.prefix)

_MOST_MAPPINGS = 40_000  # Of the 65,530 that a process usually may have.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave out tests that are about another Keras backend, and mark those slow on this one."""

    def applies(item):
        marks = item.iter_markers("backends")
        return all(os.environ["KERAS_BACKEND"] in mark.args for mark in marks)

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    for item in items:
        backend = os.environ["KERAS_BACKEND"] if item.get_closest_marker("keras") else None
        if any(not mark.args or backend in mark.args for mark in item.iter_markers("costly")):
            item.add_marker("slow")
            item.add_marker("every_version")


def pytest_runtest_logfinish():
    """Going through the graphs that earlier tests left behind takes the collector minutes."""
    if "jax" in sys.modules and _count_mappings() > _MOST_MAPPINGS:
        sys.modules["jax"].clear_caches()
        gc.unfreeze()
        gc.collect()
    gc.freeze()


def _count_mappings():
    """Each program that XLA compiles maps memory, and it crashes when Linux allows no more."""
    maps = Path("/proc/self/maps")
    return maps.read_bytes().count(b"\n") if maps.exists() else 0


@pytest.fixture(autouse=True)
def _fresh_accelerate_state():
    """Accelerate keeps one precision and one device for the whole process."""
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # Transformers 4 sets it.
    state = sys.modules.get("accelerate.state")
    if state is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture
def on_torch_device():
    """New tensors and modules are made on the accelerator, if there is one."""
    import torch
    from support.torch_device import DEVICE

    with contextlib.nullcontext() if DEVICE == "cpu" else torch.device(DEVICE):
        yield
