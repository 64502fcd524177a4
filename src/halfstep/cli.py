"""The command line: `halfstep diagnose model.keras batch.npz`."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich.progress
from rich.console import Console

import halfstep
from halfstep import _archives
from halfstep._errors import is_out_of_memory
from halfstep._text import printable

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
        if is_out_of_memory(error):
            raise _BadInput("out of memory; try fewer rows, as in --rows 16") from error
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
    command.add_argument(
        "--rows", type=int, default=256, metavar="N", help="try the first N rows (default: 256)"
    )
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
        if path is args.model and path.suffix in (".h5", ".hdf5"):
            raise _BadInput(
                f"{path} is an HDF5 file, which Keras cannot load safely. Load it in Python, and "
                "call halfstep.diagnose there or save it as .keras"
            )
        if not zipfile.is_zipfile(path):
            raise _BadInput(f"{path} is not {kind}, or is damaged")
    if args.rows < 1:
        raise _BadInput(f"--rows must be 1 or more, not {args.rows}")
    taken = [args.model, args.batch]
    for path in filter(None, (args.html, args.json, args.repair)):
        for other in taken:
            linked = path.exists() and other.exists() and path.samefile(other)
            if linked or path.resolve() == other.resolve():
                raise _BadInput(f"writing {path} would overwrite {other}; choose another name")
        if path.is_dir() or not (path.exists() or path.resolve().parent.is_dir()):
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


def _load_batch(path: Path, model: "keras.Model", rows: int) -> tuple[tuple[Any, ...], str]:
    """The batch, and a sentence that says what it is made of."""
    import keras

    with _blaming(f"cannot read {path}"):
        names = _array_names(path, held := _archives.names_in(path), model)
        read = {name: _archives.first_rows(path, name, rows) for name in keras.tree.flatten(names)}
    totals = {name: total for name, (_, total) in read.items()}
    if len({*totals.values()}) > 1:
        sizes = ", ".join(f"{name} has {total}" for name, total in totals.items())
        raise _BadInput(f"{path}: the arrays differ in their number of examples: {sizes}")
    roles = zip(("Inputs", "Targets", "Sample weights"), names, strict=False)
    used = [f"{role}: {', '.join(keras.tree.flatten(part))}." for role, part in roles]
    if unused := [name for name in held if name not in read]:
        used.append(f"Not used: {', '.join(unused)}.")
    if (total := max(totals.values())) > rows:
        used.append(f"Only the first {rows:,} of {total:,} rows were tried; --rows changes that.")
    return keras.tree.map_structure(lambda name: read[name][0], names), " ".join(used)


def _array_names(path: Path, held: list[str], model: "keras.Model") -> tuple[Any, ...]:
    """Which arrays make up the batch, laid out as the batch is."""
    import keras

    (x, y, weights), wanted = _archives.usual_names(held), "x and y"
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
    return (x, y, *filter(None, [weights]))


def _check_loss(args: argparse.Namespace, model: "keras.Model") -> None:
    import keras

    if not model.compiled and not args.loss:
        raise _BadInput(f"{args.model} was saved without a loss; name one, as in --loss mse")
    if args.loss:
        with _blaming(f"--loss {args.loss} is not a Keras loss, such as mse"):
            keras.losses.get(args.loss)


def _write(path: Path, save: Callable[[Path], object]) -> None:
    """Write through a link or into a pipe. Replace a file only once its new content is complete."""
    with _blaming(f"cannot write {path}"):
        is_stream, target = path.exists() and not path.is_file(), path.resolve()
        with tempfile.TemporaryDirectory(dir=None if is_stream else target.parent) as folder:
            save(draft := Path(folder, "draft" + path.suffix))
            if is_stream:
                path.write_bytes(draft.read_bytes())
                return
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)


def _diagnose(args: argparse.Namespace) -> int:
    with _blaming("cannot use these paths"):
        _check_paths(args)
    errors = Console(stderr=True)
    with rich.progress.Progress(
        console=errors, transient=True, disable=not errors.is_terminal
    ) as bar:
        task = bar.add_task("Loading the model", total=None)
        model = _load_model(args.model)
        batch, used = _load_batch(args.batch, model, args.rows)
        _check_loss(args, model)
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
    print(printable(used), flush=True)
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
