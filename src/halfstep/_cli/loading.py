"""Loads the model and the batch. Keras is imported only once its backend has been chosen."""

import importlib.util
import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfstep._cli import archives
from halfstep._cli.errors import BadInput, blaming

if TYPE_CHECKING:
    import keras

_BACKENDS = ("jax", "torch", "tensorflow")  # In order of preference.
_PARTS_OF_A_BATCH = ("Inputs", "Targets", "Sample weights")


def load_model(path: Path) -> "keras.Model":
    """Load a .keras file in safe mode, in which it can run no code."""
    # Keras defaults to TensorFlow, whether or not that is the framework at hand.
    installed = [name for name in _BACKENDS if importlib.util.find_spec(name)]
    os.environ.setdefault("KERAS_BACKEND", installed[0] if installed else _BACKENDS[0])
    with blaming("cannot start Keras"):
        importlib.import_module("halfstep.keras")  # It registers how repaired models load.
        import keras
    with blaming(f"{path} is damaged"), zipfile.ZipFile(path) as archive:
        if "config.json" not in archive.namelist():
            raise BadInput(f"{path} is not a .keras model: it holds no config.json")
    with blaming(f"cannot load {path}"):
        return keras.saving.load_model(path, safe_mode=True)


def load_batch(path: Path, model: "keras.Model", rows: int) -> tuple[tuple[Any, ...], str]:
    """The batch, and a few sentences that say what it is made of."""
    import keras

    with blaming(f"cannot read {path}"):
        held = archives.names_in(path)
        names = _array_names(path, held, model)
        read = {name: archives.first_rows(path, name, rows) for name in keras.tree.flatten(names)}
    total = _common_length(path, read)

    sentences = []
    for label, part in zip(_PARTS_OF_A_BATCH, names, strict=False):
        sentences.append(f"{label}: {', '.join(keras.tree.flatten(part))}.")
    unused = [name for name in held if name not in read]
    if unused:
        sentences.append(f"Not used: {', '.join(unused)}.")
    if total > rows:
        sentences.append(
            f"Only the first {rows:,} of {total:,} rows were tried; --rows changes that."
        )
    batch = keras.tree.map_structure(lambda name: read[name].array, names)
    return batch, " ".join(sentences)


def check_loss(loss: str | None, model: "keras.Model", model_path: Path) -> None:
    """There has to be a loss: one that Keras knows by that name, or else the model's own."""
    import keras

    if loss:
        with blaming(f"--loss {loss} is not a Keras loss, such as mse"):
            keras.losses.get(loss)
    elif not model.compiled:
        raise BadInput(f"{model_path} was saved without a loss; name one, as in --loss mse")


def _array_names(path: Path, held: list[str], model: "keras.Model") -> tuple[Any, ...]:
    """Which arrays make up the batch, laid out as the batch is."""
    import keras

    x, y, sample_weights = archives.usual_names(held)
    wanted = "x and y"
    if isinstance(model, keras.Function):
        inputs = [tensor.name for tensor in model.inputs]
        outputs = list(model.output_names)
        if set(inputs) <= set(held):
            x = keras.tree.pack_sequence_as(model.input, inputs)
        if set(outputs) <= set(held):
            y = keras.tree.pack_sequence_as(model.output, outputs)
        wanted += f", or like the model's inputs and outputs ({', '.join(inputs + outputs)})"
    if x is None or y is None:
        raise BadInput(f"{path} needs arrays named {wanted}; it holds: {', '.join(held) or 'none'}")
    return (x, y) if sample_weights is None else (x, y, sample_weights)


def _common_length(path: Path, read: dict[str, archives.Rows]) -> int:
    """The number of examples, which all the arrays have to agree on."""
    totals = {rows.total for rows in read.values()}
    if len(totals) > 1:
        sizes = ", ".join(f"{name} has {rows.total}" for name, rows in read.items())
        raise BadInput(f"{path}: the arrays differ in their number of examples: {sizes}")
    return totals.pop()
