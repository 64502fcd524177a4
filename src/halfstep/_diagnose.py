"""`diagnose` and `repair`: hand a model to the front end that knows its framework."""

import importlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from halfstep.diagnosis.analysis import Analysis, Progress
from halfstep.diagnosis.report import Report
from halfstep.diagnosis.trace import Batch

Model = TypeVar("Model")

_MOST_BATCHES = 8


def _front_end(model: object) -> str | None:
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    # On the PyTorch backend a Keras model is a module too.
    return next((name for name in ("keras", "torch") if name in packages), None)


def _batches(batch: Batch) -> list[Batch]:
    classes = {cls.__name__ for cls in type(batch).__mro__}
    if "PyDataset" in classes:
        batches = [batch[i] for i in range(min(batch.num_batches or _MOST_BATCHES, _MOST_BATCHES))]
    elif isinstance(batch, Iterator) or classes & {"DataLoader", "DatasetV2"}:
        batches = list(itertools.islice(batch, _MOST_BATCHES))
    elif isinstance(batch, list) and all(isinstance(b, tuple | list | Mapping) for b in batch):
        batches = batch
    else:
        batches = [batch]
    if not batches:
        raise ValueError("`diagnose` needs at least one batch. Received: none")
    return batches


def diagnose(
    model: object,
    batch: Batch,
    loss_fn: Callable[..., object] | None = None,
    *,
    progress: Progress | None = None,
) -> Report:
    """Find what does not fit float16, by running a training step in float32 and in float16.

    Weights, statistics, gradients and random state are left as they were.

    Args:
        model: A Keras model, a PyTorch module, or the parameters of a JAX loss function.
        batch: One batch; for Keras, `(x, y)` or `(x, y, sample_weight)`. For several, a list of
            tuples or dicts, or an iterator or data loader, of which the first 8 are used.
        loss_fn: For PyTorch and JAX, `loss_fn(model, batch)`, as the trainers take. For Keras, a
            loss as `compile` takes, by default the compiled one, or `loss_fn(model, batch)` with
            one of those argument names.
        progress: Called now and then with the pass that is running, and the share of it that is
            done, or `None`.
    """
    front_end, batches = _front_end(model), _batches(batch)
    if front_end != "keras" and not callable(loss_fn):
        raise TypeError(
            "For anything but a Keras model, `diagnose` needs `loss_fn(model, batch)`, which "
            f"returns the loss. Received: a {type(model).__name__}, and loss_fn={loss_fn!r}"
        )
    module = importlib.import_module(f"halfstep.{front_end or 'jax'}._probe")
    if front_end is None:
        return module.diagnose_function(model, batches, loss_fn)
    probe = module.ModelProbe(model, loss_fn)
    probe.build(batches[0])
    return Analysis(probe, batches, progress or (lambda *_: None)).report()


def repair(model: Model, report: Report | str | os.PathLike[str]) -> Model:
    """Keep just the layers in `report.float32_layers` in float32. Use the model that is returned.

    Weights and their names do not change. A Keras model that was all float32 becomes
    "mixed_float16" everywhere else, with its loss scaled as `compile` would have it. A PyTorch
    module is still to be run under autocast.

    Args:
        model: The Keras model or PyTorch module that was diagnosed, or one built like it.
        report: A report, or the path of one that was saved as JSON.

    Raises:
        ValueError: If the report has findings and no plan, or is for another model.
    """
    if isinstance(report, str | os.PathLike):
        report = Report.from_json(Path(report).read_bytes())
    if not isinstance(report, Report):
        raise TypeError(f"`report` must come from halfstep.diagnose. Received: report={report!r}")
    if (front_end := _front_end(model)) is None:
        raise TypeError(
            "`repair` takes a Keras model or a PyTorch module. In a JAX function, cast to float32 "
            f"at the line that the report names. Received: a {type(model).__name__}"
        )
    importlib.import_module(f"halfstep.{front_end}._precision").apply(model, report.plan())
    return model
