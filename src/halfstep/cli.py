"""The command line: `halfstep diagnose model.keras batch.npz`."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import rich.progress
from rich.console import Console

import halfstep
from halfstep._cli import files, loading
from halfstep._cli.errors import BadInput, blaming
from halfstep._text import printable
from halfstep.diagnosis.runs import Progress

if TYPE_CHECKING:
    import keras

__all__ = ["main"]

# Exit statuses.
_HEALTHY = 0
_FINDINGS = 1
_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        return _diagnose(args)
    except BadInput as error:
        print(f"halfstep: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="halfstep", description="Safe float16 training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser(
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


def _diagnose(args: argparse.Namespace) -> int:
    """Print the report, write the files that were asked for, and return the exit status."""
    _check_arguments(args)
    with _progress_bar("Loading the model") as progress:
        model = loading.load_model(args.model)
        batch, about_the_batch = loading.load_batch(args.batch, model, args.rows)
        loading.check_loss(args.loss, model, args.model)
        with blaming(f"{args.batch} does not fit {args.model}"):
            report = halfstep.diagnose(model, batch, args.loss, progress=progress)
    Console().print(report)
    print(printable(about_the_batch), flush=True)
    if args.html:
        files.write_text(args.html, report.to_html())
    if args.json:
        files.write_text(args.json, report.to_json())
    if args.repair:
        _write_repaired(args.repair, model, report)
    return _HEALTHY if report.ok else _FINDINGS


def _check_arguments(args: argparse.Namespace) -> None:
    """Refuse what can be refused before Keras takes its time to start."""
    outputs = [path for path in (args.html, args.json, args.repair) if path is not None]
    with blaming("cannot use these paths"):
        files.check_inputs(args.model, args.batch)
        files.check_outputs(outputs, inputs=[args.model, args.batch])
    if args.rows < 1:
        raise BadInput(f"--rows must be 1 or more, not {args.rows}")
    if args.repair and args.repair.suffix != ".keras":
        raise BadInput(f"--repair needs a name that ends in .keras, not {args.repair}")


@contextlib.contextmanager
def _progress_bar(first_title: str) -> Iterator[Progress]:
    """Show a bar on standard error, if that is a terminal. Yields the function that moves it."""
    console = Console(stderr=True)
    bar = rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task(first_title, total=None)

        def move(title: str, done: float | None) -> None:
            total = None if done is None else 1
            bar.update(task, description=title, total=total, completed=done or 0)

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
