"""float16 training with Lightning."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from halfstep import _extras, _patching
from halfstep.core import alarms
from halfstep.core.formats import Stored
from halfstep.core.rules import Rule
from halfstep.core.status import Status

with _extras.frameworks_for("lightning"):
    import torch
    from lightning.pytorch import LightningModule, plugins
    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torchmetrics import Metric

    from halfstep._arrays import torch as arrays
    from halfstep.torch import _compat
    from halfstep.torch._counters import uncounted
    from halfstep.torch._engine import loss_and_logs
    from halfstep.torch._guard import Guard
    from halfstep.torch._manual import ManualSteps

__all__ = ["Precision"]

_Method = Callable[..., Any]


class Precision(plugins.Precision):
    """Safe float16 training: `lightning.Trainer(plugins=[halfstep.lightning.Precision()])`.

    Bad steps are skipped, and leave BatchNorm statistics, step schedulers and logs clean. The logs
    gain `loss_scale`, `skipped_steps` and, with `heal`, `healed_steps`.

    Args:
        rule: How the scale moves; `halfstep.Adaptive()` by default.
        retries: How often to run a batch again, at a lower scale, if it overflows.
        heal: Repair the model whenever float16 fails on a batch that float32 can train on.
    """

    precision = "16-mixed"
    _module: LightningModule

    def __init__(self, *, rule: Rule | None = None, retries: int = 0, heal: bool = False) -> None:
        super().__init__()
        self._guard = Guard(rule, retries, heal, alarms.LIGHTNING)
        self._manual: ManualSteps | None = None
        self._undo, self._is_replaying = contextlib.ExitStack(), False

    def status(self) -> Status:
        """The scaler's state. May wait on the device."""
        return self._guard.status()

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> Any:
        inner = (m for m in model.modules() if isinstance(m, LightningModule))
        module = self._module = next(inner)
        self._guard.forget_step()
        self._undo.close()
        if module.trainer.state.fn == "fit":
            self._refuse_what_cannot_be_guarded(optimizers)
            self._manual = (
                None
                if module.automatic_optimization
                else ManualSteps(self._guard, module, optimizers)
            )
            self._override(
                "training_step", self._training_step if self._manual is None else self._manual_step
            )
            self._override("lr_scheduler_step", self._scheduler_step)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        self._undo.close()
        vars(self).pop("_module", None)

    def _override(self, name: str, hook: _Method) -> None:
        method = getattr(self._module, name)
        wrapper = functools.wraps(method)(functools.partial(hook, method))
        self._undo.enter_context(_patching.method_replaced(self._module, name, wrapper))

    def _refuse_what_cannot_be_guarded(self, optimizers: list[Optimizer]) -> None:
        module, options = self._module, self._guard.options
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            raise ValueError("LBFGS runs the step again by itself, so its loss cannot be scaled.")
        takes_iterator = "dataloader_iter" in inspect.signature(module.training_step).parameters
        if (options.retries or options.heal) and (
            takes_iterator or not module.automatic_optimization
        ):
            why = "takes its own batches" if takes_iterator else "steps its optimizers itself"
            raise ValueError(
                f"`retries` and `heal` run `training_step` again, and this one {why}. Leave them "
                "out; halfstep.diagnose and halfstep.repair can mend the model before training."
            )

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with torch.autocast(self._module.device.type, torch.float16):
            yield

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(self._guard.scale(tensor), module)

    # Automatic optimization

    def _training_step(self, step: _Method, *args: object) -> object:
        """What it logs is held back until its loss is known to be finite, and passed on once."""
        if self._is_replaying:
            return step(*args)
        module, trainer, pending = self._module, self._module.trainer, [True]

        def run(forward: _Method) -> tuple[object, Tensor | None]:
            with _held_logs(module) as calls:
                result = forward(*args)
            loss = (
                None
                if result is None
                else loss_and_logs(result)[0] / trainer.accumulate_grad_batches
            )
            if pending and (loss is None or self._is_finite_everywhere(loss)):
                self._logs += calls * pending.pop()
            return result, loss

        def backward(_: object) -> Tensor:
            loss = run(trainer.strategy.training_step)[1]
            assert loss is not None
            module.backward(self._guard.scale(loss))
            return loss.detach()

        self._logs: list[Callable[[], None]] = []
        self._step = step
        model = trainer.strategy.model or module
        self._guard.micro_batch(model, trainer.optimizers[0], args, backward, _counting(module))
        result, loss = run(step)
        self._guard.note_loss(loss)
        self._pass_on_logs()
        return result

    def _is_finite_everywhere(self, loss: Tensor) -> bool:
        """All ranks have to log alike, since logging may be a collective."""
        return not arrays.sum_over_ranks((~loss.detach().isfinite()).float().reshape(()))

    def _pass_on_logs(self) -> None:
        with _compat.logging_as(self._module, "training_step"):
            while self._logs:
                self._logs.pop(0)()

    def _loss_fn(self, module: LightningModule, args: tuple[object, ...]) -> object:
        with _held_logs(module), uncounted(_counting(module)):
            return self._step(*args)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: _Method, **kwargs: Any
    ) -> Any:
        result = closure()
        if self._manual is not None:
            self._manual.unscale(optimizer)
            self._after_closure(model, optimizer)
            self._manual.step(optimizer, **kwargs)
            return result
        self._is_replaying = True
        try:
            loss = self._guard.finish(model, optimizer, self._loss_fn)
        finally:
            self._is_replaying = False
        if loss is None:
            return result
        if result is not None and not result.isfinite():
            _compat.replace_closure_loss(closure, loss)
        self._logs.append(self._log_scaler)
        self._pass_on_logs()
        if self._guard.was_applied:
            self._after_closure(model, optimizer)  # The hooks, and clipping.
            optimizer.step(**kwargs)
        return result

    def _log_scaler(self) -> None:
        logs = {name: float(value) for name, value in self._guard.logs().items()}
        self._module.log_dict(logs, on_step=True, on_epoch=False, batch_size=1)

    def _scheduler_step(self, step: _Method, scheduler: object, *args: object) -> None:
        configs = self._module.trainer.lr_scheduler_configs
        by_step = any(c.scheduler is scheduler and c.interval == "step" for c in configs)
        if not by_step or self._guard.was_applied:
            step(scheduler, *args)

    # Manual optimization

    def _manual_step(self, step: _Method, *args: object) -> object:
        assert self._manual is not None
        trainer = self._module.trainer
        # A scheduler that steps on an epoch's last batch may be counting epochs.
        schedulers = (
            [] if trainer.is_last_batch else [c.scheduler for c in trainer.lr_scheduler_configs]
        )
        with self._manual.batch(schedulers):
            result = step(*args)
        self._log_scaler()
        return result

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if self._manual is not None:
            self._manual.unscale(getattr(optimizer, "optimizer", optimizer))
        super().clip_gradients(optimizer, *args, **kwargs)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return self._guard.state_dict()

    def load_state_dict(self, state_dict: Stored) -> None:
        self._guard.resume(state_dict, self._module)


def _counting(module: LightningModule) -> Iterator[nn.Module]:
    yield module
    yield from (part for part in module.modules() if isinstance(part, Metric))


@contextlib.contextmanager
def _held_logs(module: LightningModule) -> Iterator[list[Callable[[], None]]]:
    calls: list[Callable[[], None]] = []

    def hold(*args: Any, **kwargs: Any) -> None:
        calls.append(functools.partial(type(module).log, module, *args, **kwargs))

    with _patching.method_replaced(module, "log", hold):
        yield calls
