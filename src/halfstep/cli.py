"""The command line: `halfstep diagnose`, for a Transformers language model or a Keras file."""

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import rich.progress
from rich.console import Console

import halfstep
from halfstep import _extras
from halfstep._cli import advice, files, loading, texts
from halfstep._cli.errors import TOO_LARGE, BadInput, blaming
from halfstep._text import printable
from halfstep.diagnosis.runs import Progress
from halfstep.diagnosis.text import renderable

if TYPE_CHECKING:
    import keras

__all__ = ["main"]

# Exit statuses.
_HEALTHY = 0
_FINDINGS = 1
_BAD_INPUT = 2

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_ROWS = 256
_PASSAGES = 4


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        return _diagnose_keras(args) if _is_for_keras(args) else _diagnose_language_model(args)
    except BadInput as error:
        print(f"halfstep: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="halfstep", description="Safe float16 training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser(
        "diagnose",
        help="find the layers of a model that do not fit float16",
        description="Find the layers of a model that do not fit float16.",
        epilog="Exit status: 0 if healthy, 1 for findings, 2 for bad input.",
    )
    command.add_argument(
        "model", help="the name or the folder of a Transformers language model, or a .keras file"
    )
    command.add_argument(
        "batch", type=Path, nargs="?", help="for Keras, an .npz file with the arrays x and y"
    )
    command.add_argument(
        "--text", type=Path, metavar="FILE", help="try a language model on this text file"
    )
    command.add_argument("--loss", help="a Keras loss by name, for a model that was saved without")
    command.add_argument(
        "--rows",
        type=int,
        metavar="N",
        help=f"try the first N rows of the batch (default: {_ROWS}), or the first N passages of "
        f"{texts.TOKENS_IN_PASSAGE} tokens (default: {_PASSAGES})",
    )
    command.add_argument("--html", type=Path, metavar="FILE", help="write the report as a page")
    command.add_argument("--json", type=Path, metavar="FILE", help="write the report as JSON")
    command.add_argument(
        "--repair", type=Path, metavar="OUT.keras", help="write the repaired Keras model"
    )
    return parser


def _is_for_keras(args: argparse.Namespace) -> bool:
    has_arrays = (
        args.batch is not None
        and not Path(args.model).is_dir()
        and (args.batch.suffix == ".npz" or Path(args.model).exists())
    )
    return has_arrays or Path(args.model).suffix in _KERAS_SUFFIXES


def _diagnose_keras(args: argparse.Namespace) -> int:
    """Print the report, write the files that were asked for, and return the exit status."""
    path = Path(args.model)
    _check_keras_arguments(args, path)
    with _progress_bar("Loading the model") as progress:
        model = loading.load_model(path)
        batch, about_the_batch = loading.load_batch(args.batch, model, args.rows or _ROWS)
        loading.check_loss(args.loss, model, path)
        with blaming(f"{args.batch} does not fit {path}"):
            report = halfstep.diagnose(model, batch, args.loss, progress=progress)
    _give(report, about_the_batch, args)
    if args.repair:
        _write_repaired(args.repair, model, report)
    return _HEALTHY if report.ok else _FINDINGS


def _check_keras_arguments(args: argparse.Namespace, path: Path) -> None:
    """Refuse what can be refused before Keras takes its time to start."""
    if args.batch is None:
        raise BadInput(f"a Keras model needs a batch, as in: halfstep diagnose {path} batch.npz")
    if args.text:
        raise BadInput("--text is for a Transformers model. A Keras model is tried on its batch")
    with blaming("cannot use these paths"):
        files.check_inputs(path, args.batch)
    _check_shared_arguments(args, inputs=[path, args.batch])
    if args.repair and args.repair.suffix != ".keras":
        raise BadInput(f"--repair needs a name that ends in .keras, not {args.repair}")


def _diagnose_language_model(args: argparse.Namespace) -> int:
    """The same, for a model of Transformers."""
    _check_language_arguments(args)
    with blaming("cannot start Transformers"), _extras.frameworks_for("transformers"):
        built_in = (texts.BUILT_IN, texts.ABOUT_BUILT_IN)
        text, about_the_file = texts.read(args.text) if args.text else built_in
        from halfstep._cli import language_models
    loaded = language_models.load(args.model)  # Transformers shows its own progress.
    with blaming(f"cannot use the plan that {args.model} carries"):
        model = halfstep.repair(loaded.model, missing_ok=True)
    carries_a_plan = bool(halfstep.plan_of(model).layers)
    with (
        _progress_bar("Reading the text", in_lines=True) as progress,
        blaming(f"cannot run {args.model}", TOO_LARGE),
    ):
        batches, about_the_text = language_models.batches(loaded, text, args.rows or _PASSAGES)
        report = halfstep.diagnose(model, batches, progress=progress)
    left_out = language_models.what_was_left_out(loaded, report)
    report = dataclasses.replace(report, notes=(*report.notes, *left_out))
    fix = advice.SEE_THE_END if report.float32_layers else None
    _give(report, about_the_text + about_the_file, args, fix)
    full_range_works = not report.ok and _works_with_full_range(model, batches)
    known = advice.Circumstances(carries_a_plan, full_range_works, args.json and str(args.json))
    print(advice.lines_to_add(report, known))
    return _HEALTHY if report.ok else _FINDINGS


def _works_with_full_range(model: object, batches: object) -> bool:
    """If it cannot be tried, the report still stands."""
    print("Trying full_range", file=sys.stderr, flush=True)
    try:
        with blaming("cannot try full_range", "out of memory while trying full_range"):
            return halfstep.diagnose(halfstep.full_range(model), batches).ok
    except BadInput as error:
        print(f"halfstep: {printable(str(error))}", file=sys.stderr)
        return False


def _check_language_arguments(args: argparse.Namespace) -> None:
    if args.batch is not None:
        raise BadInput(f"a language model takes its text as: --text {args.batch}")
    if args.loss or args.repair:
        raise BadInput("--loss and --repair are for Keras. For a plan, write --json report.json")
    with blaming("cannot use these paths"):
        own_files = files.of_language_model(args.model)
    _check_shared_arguments(args, inputs=[*own_files, *filter(None, [args.text])])


def _check_shared_arguments(args: argparse.Namespace, inputs: list[Path]) -> None:
    outputs = [path for path in (args.html, args.json, args.repair) if path is not None]
    with blaming("cannot use these paths"):
        files.check_outputs(outputs, inputs)
    if args.rows is not None and args.rows < 1:
        raise BadInput(f"--rows must be 1 or more, not {args.rows}")


def _give(
    report: halfstep.Report, about_the_data: str, args: argparse.Namespace, fix: str | None = None
) -> None:
    Console().print(renderable(report, fix))
    print(printable(about_the_data), flush=True)
    if args.html:
        files.write_text(args.html, report.to_html())
    if args.json:
        files.write_text(args.json, report.to_json())


@contextlib.contextmanager
def _progress_bar(first_title: str, in_lines: bool = False) -> Iterator[Progress]:
    """Show a bar on standard error, and yield the function that moves it.

    Where that is no terminal, as in a notebook, show nothing or, if `in_lines`, each new title.
    """
    console = Console(stderr=True)
    bar = rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal)
    shown = {first_title}
    with bar:
        task = bar.add_task(first_title, total=None)

        def move(title: str, done: float | None) -> None:
            total = None if done is None else 1
            bar.update(task, description=title, total=total, completed=done or 0)
            if bar.disable and in_lines and title not in shown:
                shown.add(title)
                print(title, file=sys.stderr, flush=True)

        yield move


def _write_repaired(path: Path, model: "keras.Model", report: halfstep.Report) -> None:
    if not report.ok and not report.float32_layers:
        print(f"\nThere is no plan, so {printable(str(path))} was not written.")
        return
    repaired = halfstep.repair(model, report)
    files.write(path, repaired.save)
    print(f"\nThe repaired model is in {printable(str(path))}.")


if __name__ == "__main__":
    sys.exit(main())
