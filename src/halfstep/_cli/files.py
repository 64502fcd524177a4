"""Checks the paths that the user gave, and writes files without harming others."""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from halfstep._cli.errors import BadInput, blaming

_NAME_ON_THE_HUB = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILES_OF_A_MODEL = ("*config.json", "*safetensors*", "*token*", "vocab.*", "merges.txt", "*.model")


def check_inputs(model: Path, batch: Path) -> None:
    """Both have to be zip files, as .keras and .npz files are."""
    if model.is_file() and model.suffix in (".h5", ".hdf5"):
        raise BadInput(
            f"{model} is an HDF5 file, which Keras cannot load safely. Load it in Python, and "
            "call halfstep.diagnose there or save it as .keras"
        )
    for path, kind in ((model, "a .keras model"), (batch, "an .npz archive")):
        if not path.exists():
            raise BadInput(f"{path}: no such file")
        if not path.is_file():
            raise BadInput(f"{path}: not a file")
        if not zipfile.is_zipfile(path):
            raise BadInput(f"{path} is not {kind}, or is damaged")


def of_language_model(name: str) -> list[Path]:
    """The files that a model's folder is loaded from. A name on the Hub has none here."""
    path = Path(name)
    if path.is_file():
        raise BadInput(
            f"{name} is a file. Give a Transformers model's folder, or a .keras file and a batch"
        )
    if path.is_dir():
        return [file for pattern in _FILES_OF_A_MODEL for file in path.glob(pattern)]
    if "://" in name:
        raise BadInput(f"{name} is an address. Give the model's name, as in google/flan-t5-small")
    if not _NAME_ON_THE_HUB.fullmatch(name):
        raise BadInput(f"{name}: no such folder")
    return []


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Each has to be a place for a file, and neither an input nor another output."""
    taken = list(inputs)
    for path in outputs:
        for other in taken:
            if _are_the_same_file(path, other):
                raise BadInput(f"writing {path} would overwrite {other}; choose another name")
        has_a_folder = path.exists() or path.resolve().parent.is_dir()
        if path.is_dir() or not has_a_folder:
            raise BadInput(f"cannot write {path}: it must be a file in a folder that exists")
        taken.append(path)


def write(path: Path, save: Callable[[Path], object]) -> None:
    """Write through a link or into a pipe. Replace a file only once its new content is complete."""
    with blaming(f"cannot write {path}"):
        is_stream = path.exists() and not path.is_file()
        target = path.resolve()
        # Only a draft on the target's own file system can replace it in one move.
        with tempfile.TemporaryDirectory(dir=None if is_stream else target.parent) as folder:
            draft = Path(folder, f"draft{path.suffix}")
            save(draft)
            if is_stream:
                path.write_bytes(draft.read_bytes())
                return
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)


def write_text(path: Path, text: str) -> None:
    write(path, lambda draft: draft.write_text(text, encoding="utf-8"))


def _are_the_same_file(a: Path, b: Path) -> bool:
    """By name or through a link, hard or soft. They need not exist yet."""
    if a.exists() and b.exists() and a.samefile(b):
        return True
    return a.resolve() == b.resolve()
