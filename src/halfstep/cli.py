"""The command line: `halfstep diagnose model.keras batch.npz`."""

import argparse
import contextlib
import importlib.util
import os
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import rich.progress
from rich.console import Console

import halfstep
from halfstep.diagnosis.summary import printable

if TYPE_CHECKING:
    import keras

__all__ = ["main"]

_HEALTHY, _FINDINGS, _BAD_INPUT = range(3)


class _BadInput(Exception):
    """Something that the user can put right, in one line."""


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Put an error down to the user's files. Keras raises all kinds, in many lines."""
    try:
        yield
    except _BadInput:
        raise
    except Exception as error:
        lines = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()
        reason = " ".join(
            " ".join(lines).split("Full object config")[0].split("Arguments received")[0].split()
        )
        raise _BadInput(f"{what}: {reason[:400] or type(error).__name__}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="halfstep", description="Safe float16 training.")
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "diagnose",
        help="find the layers of a Keras model that do not fit float16",
        description="Find the layers of a Keras model that do not fit float16.",
        epilog="Exit status: 0 if healthy, 1 for findings, 2 for bad input.",
    )
    command.add_argument("model", type=Path, help="a .keras file")
    command.add_argument("batch", type=Path, help="an .npz file with the arrays x and y")
    command.add_argument("--loss", help="a Keras loss by name, for a model that was saved without")
    command.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page")
    command.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    command.add_argument(
        "--repair", type=Path, metavar="OUT.keras", help="write the repaired model"
    )
    return parser


def _check_paths(args: argparse.Namespace) -> None:
    for path, kind in ((args.model, "a .keras model"), (args.batch, "an .npz archive")):
        if not path.is_file():
            raise _BadInput(f"{path}: {'not a file' if path.exists() else 'no such file'}")
        if not zipfile.is_zipfile(path):
            raise _BadInput(f"{path} is not {kind}, or is damaged")
    taken = [args.model, args.batch]
    for path in filter(None, (args.html, args.json, args.repair)):
        for other in taken:
            linked = path.exists() and other.exists() and path.samefile(other)
            if linked or path.resolve() == other.resolve():
                raise _BadInput(f"writing {path} would overwrite {other}; choose another name")
        if path.is_dir() or not path.parent.is_dir():
            raise _BadInput(f"cannot write {path}: it must be a file in a folder that exists")
        taken.append(path)
    if args.repair and args.repair.suffix != ".keras":
        raise _BadInput(f"--repair needs a name that ends in .keras, not {args.repair}")


def _load_model(path: Path) -> "keras.Model":
    # Keras defaults to TensorFlow, whether or not that is the framework at hand.
    installed = [name for name in ("jax", "torch", "tensorflow") if importlib.util.find_spec(name)]
    os.environ.setdefault("KERAS_BACKEND", installed[0] if installed else "jax")
    with _blaming("cannot start Keras"):
        importlib.import_module("halfstep.keras")
        import keras
    with zipfile.ZipFile(path) as archive:
        if "config.json" not in archive.namelist():
            raise _BadInput(f"{path} is not a .keras model: it holds no config.json")
    with _blaming(f"cannot load {path}"):
        return keras.saving.load_model(path, safe_mode=True)


def _load_batch(path: Path, model: "keras.Model") -> tuple[Any, ...]:
    import keras

    with _blaming(f"cannot read {path}"), np.load(path, allow_pickle=False) as archive:
        names = _array_names(path, archive.files, model)
        arrays = {name: archive[name] for name in keras.tree.flatten(names)}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
            raise _BadInput(f"{path}: {name} must hold numbers, with a row for each example")
    if len({len(array) for array in arrays.values()}) > 1:
        sizes = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise _BadInput(f"{path}: the arrays differ in their number of examples: {sizes}")
    native = {name: a.astype(a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}
    return keras.tree.map_structure(native.get, names)


def _array_names(path: Path, held: list[str], model: "keras.Model") -> tuple[Any, ...]:
    """Which arrays make up the batch, laid out as the batch is."""
    import keras

    def usual(*names: str) -> str | None:
        return next((name for name in held if name.lower() in names), None)

    x, y = usual("x", "x_train", "arr_0"), usual("y", "y_train", "arr_1")
    wanted = "x and y"
    if isinstance(model, keras.Function):
        inputs, outputs = [tensor.name for tensor in model.inputs], list(model.output_names)
        if set(inputs) <= set(held):
            x = keras.tree.pack_sequence_as(model.input, inputs)
        if set(outputs) <= set(held):
            y = keras.tree.pack_sequence_as(model.output, outputs)
        wanted += f", or like the model's inputs and outputs ({', '.join(inputs + outputs)})"
    if x is None or y is None:
        raise _BadInput(
            f"{path} needs arrays named {wanted}; it holds: {', '.join(held) or 'none'}"
        )
    return (x, y, *filter(None, [usual("sample_weight", "arr_2")]))


def _write(path: Path, save: Callable[[Path], object]) -> None:
    """Replace the file only once its new content is complete."""
    with _blaming(f"cannot write {path}"), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        save(Path(folder, path.name))
        Path(folder, path.name).replace(path)


def _diagnose(args: argparse.Namespace) -> int:
    _check_paths(args)
    errors = Console(stderr=True)
    with rich.progress.Progress(
        console=errors, transient=True, disable=not errors.is_terminal
    ) as bar:
        task = bar.add_task("Loading the model", total=None)
        model = _load_model(args.model)
        batch = _load_batch(args.batch, model)
        if not model.compiled and not args.loss:
            raise _BadInput(f"{args.model} was saved without a loss; name one, as in --loss mse")
        with _blaming(f"{args.batch} does not fit {args.model}"):
            report = halfstep.diagnose(
                model,
                batch,
                args.loss,
                progress=lambda title, done: bar.update(
                    task, description=title, total=done and 1, completed=done or 0
                ),
            )
    Console().print(report)
    for path, text in ((args.html, report.to_html), (args.json, report.to_json)):
        if path:
            _write(path, lambda to, text=text: to.write_text(text(), encoding="utf-8"))  # type: ignore[misc]
    if args.repair and (report.ok or report.float32_layers):
        _write(args.repair, halfstep.repair(model, report).save)
        print(f"\nThe repaired model is in {printable(str(args.repair))}.")
    elif args.repair:
        print(f"\nThere is no plan, so {printable(str(args.repair))} was not written.")
    return _HEALTHY if report.ok else _FINDINGS


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        return _diagnose(args)
    except _BadInput as error:
        print(f"halfstep: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
