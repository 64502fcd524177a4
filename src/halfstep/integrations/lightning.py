"""Lightning: its private names, each with the reason for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from halfstep import _patching
from halfstep.integrations import torchmetrics
from halfstep.integrations.lightning_packages import package_of, part

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.loops.optimization.automatic import ClosureResult
    from lightning.pytorch.plugins import Precision


def loss_in(output: Any, trainer: Trainer) -> Tensor | None:
    """A micro-batch's share of the loss, in what `training_step` returned."""
    return _result(output, trainer).closure_loss


def _result(output: Any, trainer: Trainer) -> ClosureResult:
    results = part(package_of(trainer), "loops.optimization.automatic").ClosureResult
    return results.from_training_step_output(output, trainer.accumulate_grad_batches)


def output_for_hooks(output: Any, trainer: Trainer) -> dict[str, Any]:
    """What `on_train_batch_end` is given, for what `training_step` returned."""
    result = _result(output, trainer)
    return {} if result.loss is None else result.asdict()


def loop_of_micro_batches(trainer: Trainer) -> object:
    """Its method `run` takes a batch through the step, the backward pass and any update."""
    return trainer.fit_loop.epoch_loop.automatic_optimization


def evaluation_loops(trainer: Trainer) -> list[object]:
    """Each has a method `run`. Those that log return what they logged, for each data loader."""
    in_fit = trainer.fit_loop.epoch_loop.val_loop
    return [in_fit, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def name_of_step_in(loop: object) -> str:
    """That loop's method for one batch. It takes the batch, and then its index in its loader."""
    return "_predict_step" if hasattr(loop, "_predict_step") else "_evaluation_step"


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """All of them."""
    return trainer.callbacks  # type: ignore[attr-defined]


def losses_logged_in(results: object) -> Iterator[tuple[str, float]]:
    """The name and the value of each loss in what such a loop returned."""
    for logs in results if isinstance(results, list) else ():
        for name, value in logs.items() if isinstance(logs, dict) else ():
            if "loss" in str(name).lower() and isinstance(value, Tensor) and value.numel() == 1:
                yield name, value.item()


def run_hooks_and_clip(plugin: Precision, module: LightningModule, optimizer: Optimizer) -> None:
    """What every precision plugin does between the backward pass and the optimizer's step."""
    plugin._after_closure(module, optimizer)


def skips_backward(trainer: Trainer) -> bool:
    """Whether the loop only runs forward, as weight averaging has it do to renew BatchNorm."""
    return trainer.fit_loop._skip_backward


def callbacks_with(trainer: Trainer, hooks: Sequence[str]) -> list[Callback]:
    """The callbacks that have any of those hooks."""
    callbacks = callbacks_of(trainer)
    return [callback for callback in callbacks if overrides(callback, "Callback", hooks)]


def overrides(instance: object, name_of_base: str, hooks: Sequence[str]) -> bool:
    """Whether the instance has any of those methods of its own."""
    base = getattr(package_of(instance), name_of_base)
    own = vars(instance)
    cls = type(instance)
    return any(name in own or getattr(cls, name) is not getattr(base, name) for name in hooks)


@contextlib.contextmanager
def running_hook(module: LightningModule, hook: str | None) -> Iterator[None]:
    """Lightning files a log under the hook that is running."""
    running = module._current_fx_name
    module._current_fx_name = hook
    try:
        yield
    finally:
        module._current_fx_name = running


@contextlib.contextmanager
def logs_held(
    module: LightningModule, callbacks: Sequence[Callback], calls: list[Callable[[], None]]
) -> Iterator[None]:
    """Add to `calls` what the module and those callbacks log in the block, and log nothing."""
    log = module.log

    def hold(_: object, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        hook = module._current_fx_name
        # The step may yet change the value, as in `loss += penalty` or `metric.reset()`.
        as_it_was: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if isinstance(value, Tensor):
            value = value.detach().clone()
        elif torchmetrics.is_metric(value):
            as_it_was = torchmetrics.bookmark_batch_value(value)

        def call() -> None:
            with running_hook(module, hook), as_it_was():
                log(name, value, *args, **kwargs)

        calls.append(call)

    with contextlib.ExitStack() as undo:
        for owner in (module, *callbacks):
            undo.enter_context(_patching.method_hooked(owner, "log", hold))
        yield


def loggers_will_write(trainer: Trainer) -> bool:
    """Whether this is one of the steps whose logs reach the loggers."""
    return trainer._logger_connector.should_update_logs


class ScalerLogs:
    """Logs the scaler's numbers, as if `training_step` had.

    One call of `log` costs as much as a small model's forward pass. Callbacks go on seeing the
    last value, so a number is logged only when it changes, or when the loggers are about to write.
    """

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._logged: dict[str, float] = {}

    def update(self, logs: dict[str, float]) -> None:
        """Give the numbers of the present step."""
        module = self._module
        loggers_write = loggers_will_write(module.trainer)
        # On an epoch's first batch, Lightning drops a hook's logs if another has logged since.
        module.trainer._logger_connector._current_fx = "training_step"
        with running_hook(module, "training_step"):
            for name, value in logs.items():
                if loggers_write or self._logged.get(name) != value:
                    module.log(name, float(value), on_step=True, on_epoch=False, batch_size=1)
        self._logged = logs
