"""The command. Each front end runs in a process of its own, on a GPU if its framework has one."""

import argparse
import importlib
import os
import subprocess
import sys
from types import ModuleType

from benchmarks.speed.harness import Size, Transformer, compare

FRONT_ENDS = ["keras-jax", "keras-torch", "keras-tensorflow", "jax", "torch"]
UPDATES = {"large": Size(16, 1024), "small": Size(150, 64)}
GROWTH = {"base": Size(15, 256), "10x tensors": Size(150, 256), "10x size": Size(15, 810)}
PARTS = ["update", "step", "growth", "memory", "repair"]


def show(title: str, results: dict[str, dict[str, float]]) -> None:
    for name, figures in results.items():
        cells = "  ".join(f"{key} {value:<8.4g}" for key, value in figures.items())
        print(f"  {title:22}{name:38}{cells}", flush=True)


def memory(module: ModuleType) -> None:
    import psutil

    tiny = Transformer(layers=1, width=8, heads=1, tokens=2, batch=2, vocabulary=8)
    case, resident = module.step(tiny, [])["halfstep"], []
    for steps in (1000, 9000):
        for _ in range(steps):
            case.run(), case.wait()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    print(f"  memory: {resident[0]:.1f} MiB at step 1,000, {resident[1]:.1f} MiB at step 10,000")


def measure(front_end: str, args: argparse.Namespace) -> None:
    name, _, backend = front_end.partition("-")
    os.environ["KERAS_BACKEND"] = backend
    module = importlib.import_module(f"benchmarks.speed.on_{name}")
    print(f"{front_end}, on {module.device_name()}", flush=True)
    if "update" in args.parts:
        for title, size in UPDATES.items():
            show(f"update, {title}", compare(module.update(size), args.seconds))
    if "step" in args.parts:
        shape = Transformer(args.layers, args.width, tokens=args.tokens, batch=args.batch)
        cases = module.step(shape, args.dtypes)
        show("transformer step", compare(cases, 3 * args.seconds, args.burst))
    if "growth" in args.parts:
        for title, size in GROWTH.items():
            show(f"update, {title}", compare(module.update(size, peers=False), args.seconds / 2))
    if "memory" in args.parts:
        memory(module)
    if "repair" in args.parts and front_end == "torch":
        show("Gemma 3 with LoRA", compare(module.repaired_step(), args.seconds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--front-ends", nargs="+", choices=FRONT_ENDS, default=FRONT_ENDS)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="only torch has `repair`"
    )
    parser.add_argument("--seconds", type=float, default=4, help="for each comparison of updates")
    parser.add_argument(
        "--dtypes",
        nargs="*",
        default=[],
        choices=["float32", "bfloat16"],
        help="to time beside float16",
    )
    for name in ("layers", "width", "tokens", "batch"):
        default = getattr(Transformer(), name)
        parser.add_argument(f"--{name}", type=int, default=default, help="of the transformer")
    parser.add_argument("--burst", type=int, default=1, help="steps to queue before each wait")
    args = parser.parse_args()
    if len(args.front_ends) == 1:
        measure(args.front_ends[0], args)
        return
    for front_end in args.front_ends:
        command = [
            sys.executable,
            "-m",
            "benchmarks.speed",
            *sys.argv[1:],
            "--front-ends",
            front_end,
        ]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
