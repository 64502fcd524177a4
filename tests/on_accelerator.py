"""`make test-gpu`: the tests and the speed table, on the accelerator, with what is installed.

This file is also a pytest plugin for those tests.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(
        [*(str(ROOT / folder) for folder in ("src", ".", "tests")), os.getenv("PYTHONPATH", "")]
    ),
    "HF_HUB_OFFLINE": "1",
    "COLUMNS": "60",  # pytest ends a line of dots only when it is full.
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # The lanes share the card.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}

# Each prints the name of the accelerator, or "cpu".
PROBES = {
    "torch": "from support.torch_device import device_name; print(device_name())",
    "jax": "import jax; print(jax.devices()[0].device_kind)",
    "tensorflow": "import tensorflow as tf; gpus = tf.config.list_physical_devices('GPU'); "
    "print(tf.config.experimental.get_device_details(gpus[0])['device_name'] if gpus else 'cpu')",
}

MODEL_LIBRARIES = {"accelerate", "bitsandbytes", "diffusers", "lightning", "peft", "transformers"}
MODEL_LIBRARIES |= {"equinox", "flax"}

# More tests of PyTorch, with the libraries that they import.
ON_TORCH = {
    "accelerator": [],
    "checks": [],
    "healing_errors": [],
    "other_models": [],
    "inference": ["lightning", "transformers"],
    "lightning": ["lightning"],
    "transformers": ["transformers", "peft"],
    "trl": ["trl"],
    "two_devices": ["transformers"],
}

# Large enough to keep a card busy, and small enough for a T4 to hold every case at once.
SHAPE = ["--layers", "4", "--width", "768", "--tokens", "256", "--batch", "16", "--burst", "10"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Nothing is installed here, so a test of another library's model may have to be skipped."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in MODEL_LIBRARIES:
            pytest.skip(f"{error.name} is not installed")
        raise


def run_lane(name, *arguments, **variables):
    """Run Python, and print each line as it comes, after the lane's name. Return the status."""
    command = [sys.executable, "-u", *arguments]
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = ENVIRONMENT | variables
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **merged) as process:
        for line in process.stdout:
            print(f"{name}: {line}", end="", flush=True)
    return process.returncode


def device_of(framework):
    probe = subprocess.run(
        [sys.executable, "-c", PROBES[framework]], env=ENVIRONMENT, text=True, capture_output=True
    )
    if probe.returncode:
        sys.exit(f"{framework} is installed, but does not start:\n{probe.stderr}")
    return probe.stdout.splitlines()[-1]


def rescaling_tests(front_end):
    folder = Path("tests", front_end)
    return [*folder.glob("test_rescaled*.py"), *folder.glob("test_full_range*.py")]


def lanes(frameworks):
    """The name of each front end that can run, with pytest's arguments for it."""
    plain, diagnosis = ["-m", "not keras and not slow"], Path("tests/diagnosis")
    if "torch" in frameworks:
        files = [*diagnosis.glob("test_torch*.py"), *rescaling_tests("on_torch")]
        for name, libraries in ON_TORCH.items():
            if all(map(find_spec, libraries)):
                files.append(f"tests/on_torch/test_{name}.py")
            else:
                print(f"test_{name}.py needs {' and '.join(libraries)}, and is left out.")
        yield "torch", [*plain, "-k", "torch", "tests/contract", *files]
    if "jax" in frameworks and find_spec("optax"):
        has_models = find_spec("flax") and find_spec("equinox")
        files = [diagnosis / "test_jax.py", *rescaling_tests("on_jax")] if has_models else []
        if not has_models:
            print("The diagnosis tests for JAX need flax and equinox, and are left out.")
        yield "jax", [*plain, "-k", "jax", "tests/contract", *files]
    for backend in frameworks if find_spec("keras") else ():
        if backend != "jax" or find_spec("optax"):
            files = "tests/contract", diagnosis / "test_keras.py", *rescaling_tests("on_keras")
            yield f"keras-{backend}", ["-m", "keras and not slow", *files]


def passes(name, arguments):
    # The tests hold float32 to float64, and TF32 has only float16's ten bits.
    variables = {"KERAS_BACKEND": name.removeprefix("keras-"), "NVIDIA_TF32_OVERRIDE": "0"}
    options = ["-qrfEs", "-p", "on_accelerator"]
    return run_lane(name, "-m", "pytest", *options, *arguments, **variables) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", action="store_true", help="rehearse without an accelerator")
    on_cpu = parser.parse_args().cpu
    os.chdir(ROOT)
    installed = [name for name in PROBES if find_spec(name)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        devices = dict(zip(installed, pool.map(device_of, installed), strict=True))
        print(*(f"{name}: {device}" for name, device in devices.items()), sep="\n", flush=True)
        chosen = dict(lanes([name for name in devices if on_cpu or devices[name] != "cpu"]))
        if not chosen:
            sys.exit("No installed framework that halfstep can use has found an accelerator.")
        passed = all([*pool.map(passes, chosen, chosen.values())])
    speed = [sys.executable, "-m", "benchmarks.speed", "--front-ends", *chosen, "--parts", "step"]
    if find_spec("transformers") and find_spec("peft"):
        speed.append("repair")
    speed += ["--dtypes", "float32", "bfloat16", "--seconds", "3", *([] if on_cpu else SHAPE)]
    sys.exit(subprocess.run(speed, env=ENVIRONMENT).returncode or not passed)


if __name__ == "__main__":
    main()
