"""float16 training with Lightning."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from halfstep import _extras, _patching
from halfstep.core import alarms
from halfstep.core.formats import Stored
from halfstep.core.rules import Rule
from halfstep.core.status import Status
from halfstep.diagnosis.plan import Plan

with _extras.frameworks_for("lightning"):
    import torch
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from halfstep.integrations import lightning as internals
    from halfstep.integrations import lightning_checkpoints
    from halfstep.integrations.lightning_packages import Plugin, is_module
    from halfstep.integrations.lightning_steps import AutomaticSteps
    from halfstep.torch._guard import Guard
    from halfstep.torch._manual import ManualSteps
    from halfstep.torch._scaler_view import ScalerView

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

__all__ = ["Precision"]

_Method = Callable[..., Any]

_STOCK_PLUGIN = "MixedPrecision"  # A checkpoint files a plugin's state so.

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")

lightning_checkpoints.install()


class Precision(Plugin):
    """Safe float16 training: `lightning.Trainer(plugins=[halfstep.lightning.Precision()])`.

    It serves `pytorch_lightning` too. Bad steps are skipped, and leave BatchNorm statistics, step
    schedulers and logs clean. The logs gain `loss_scale`, `skipped_steps` and, with `heal`,
    `healed_steps`.

    Args:
        rule: How the scale moves; `halfstep.Adaptive()` by default.
        retries: How often to run a batch again, at a lower scale, if it overflows.
        heal: Repair the model wherever float16 fails or is wrong, in training or in evaluation.
    """

    precision = "16-mixed"

    # These are set from `connect` to `teardown`. Of the last two, at most one is.
    _module: LightningModule | None = None
    _automatic: AutomaticSteps | None = None
    _manual: ManualSteps | None = None

    _has_told_of_evaluation = False

    def __init__(self, *, rule: Rule | None = None, retries: int = 0, heal: bool = False) -> None:
        super().__init__()
        self._guard = Guard(rule, retries, heal, alarms.LIGHTNING)
        self._undo = contextlib.ExitStack()

    def status(self) -> Status:
        """The scaler's state. May wait on the device."""
        return self._guard.status()

    @property
    def scaler(self) -> ScalerView:
        """Has `get_scale`, `unscale_` and `state_dict`, as the stock plugin's scaler does."""
        return _Scaler(self._guard, self._manual, self.load_state_dict)

    @property
    def device(self) -> str:
        """The type of the device that autocast is for."""
        if self._module is None:
            return "cuda" if torch.cuda.is_available() else "cpu"
        return self._module.device.type

    # Setting up

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> Any:
        """Lightning calls this before each run. For `fit`, put the hooks on the module."""
        self.teardown()
        module = next(filter(is_module, model.modules()))
        self._module = module
        self._guard.follow(module)
        self._guard.watch_calls_of(module, ())
        self._undo.callback(self._guard.watch.end)
        for loop in internals.evaluation_loops(module.trainer):
            self._override(loop, "run", self._evaluate)
            self._override(loop, internals.name_of_step_in(loop), self._evaluate_batch)
        for name in _STEPS:
            self._override(module.trainer.strategy, name, self._step_of_strategy)
        if module.trainer.state.fn != "fit":
            return model, optimizers, lr_schedulers
        self._refuse_what_cannot_be_guarded(module, optimizers)
        if module.automatic_optimization:
            self._automatic = AutomaticSteps(self._guard, module)
            loop = internals.loop_of_micro_batches(module.trainer)
            self._override(loop, "run", self._automatic.run_micro_batch)
            self._override(module, "training_step", self._automatic.training_step)
            self._override(module.trainer.strategy, "backward", self._automatic.backward)
            self._override(module, "lr_scheduler_step", self._automatic.lr_scheduler_step)
            self._override(module, "on_train_batch_end", self._automatic.on_train_batch_end)
        else:
            self._manual = ManualSteps(self._guard.scaler, module, optimizers)
            manual_step = functools.partial(self._manual_step, internals.ScalerLogs(module))
            self._override(module, "training_step", manual_step)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        automatic = self._automatic
        self._module = None
        self._automatic = None
        self._manual = None
        with self._undo:
            if automatic is not None:
                automatic.abandon_step()

    def _override(self, owner: object, name: str, hook: _Method) -> None:
        method = getattr(owner, name)
        self._undo.enter_context(_patching.method_hooked(owner, name, hook))
        # Lightning looks through one wrapper for the signature, and compiling has added one.
        getattr(owner, name).__wrapped__ = getattr(method, "__wrapped__", method)

    def _refuse_what_cannot_be_guarded(
        self, module: LightningModule, optimizers: list[Optimizer]
    ) -> None:
        if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
            raise ValueError("LBFGS runs the step again by itself, so its loss cannot be scaled.")
        if not self._guard.options.repeats_passes:
            return
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            why = "takes its own batches"
        elif not module.automatic_optimization:
            why = "steps its optimizers itself"
        else:
            return
        raise ValueError(
            f"`retries` and `heal` run `training_step` again, and this one {why}. Leave them "
            "out; halfstep.diagnose and halfstep.repair can mend the model before training."
        )

    def _step_of_strategy(self, step: _Method, *args: object, **kwargs: object) -> object:
        """Under DDP, Lightning reaches a step through a call of the module. That runs only once."""
        assert self._module is not None
        if self._module.trainer.strategy.model is self._module:
            return step(*args, **kwargs)
        with self._guard.watch.letting_in(self._module):
            return step(*args, **kwargs)

    def _evaluate(self, run: _Method) -> object:
        """Stands in for a loop of validation, testing or prediction."""
        assert self._module is not None
        results = run()
        if self._module.trainer.world_size > 1:  # One rank may test alone, with a new trainer.
            self._guard.end_evaluation(self._module, (), self._module.device)
        if not self._has_told_of_evaluation:
            self._has_told_of_evaluation = _tell_of_broken_loss(results)
        return results

    def _evaluate_batch(self, step: _Method, batch: object, batch_idx: int, *args: object) -> None:
        """Each loader's first batch is checked. A hook may have made a moving average by now."""
        assert self._module is not None
        if batch_idx == 0:
            self._guard.watch.check_next()
            self._guard.watch_calls_of(self._module, internals.callbacks_of(self._module.trainer))
        step(batch, batch_idx, *args)

    # A step

    def autocast_context_manager(self) -> torch.autocast:
        """Without the cache of casts, which would hide a weight's change inside a step."""
        return torch.autocast(self.device, torch.float16, cache_enabled=False)

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        with self.autocast_context_manager():
            yield

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        if self._manual is not None:
            self._manual.before_backward()
        if self._automatic is None:
            return super().pre_backward(self._guard.scaler.scale_and_check(tensor), module)
        self._automatic.before_backward()
        return super().pre_backward(self._guard.scale(tensor), module)

    def post_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        loss = super().post_backward(tensor, module)
        if self._automatic is not None:
            self._automatic.after_backward()
        return loss

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: _Method, **kwargs: Any
    ) -> Any:
        """As in the stock plugin, the hooks and the clipping run for a skipped step too."""
        result = closure()
        if self._manual is not None:
            self._manual.unscale(optimizer)
            internals.run_hooks_and_clip(self, model, optimizer)
            self._manual.step(optimizer, **kwargs)
            return result
        assert self._automatic is not None
        applies = self._automatic.decide(optimizer)
        internals.run_hooks_and_clip(self, model, optimizer)
        if applies:
            optimizer.step(**kwargs)
        return result

    def _manual_step(
        self, logs: internals.ScalerLogs, step: _Method, *args: object, **kwargs: object
    ) -> object:
        assert self._manual is not None
        assert self._module is not None
        trainer = self._module.trainer
        if not trainer.training:  # `validation_step` has called it.
            return step(*args, **kwargs)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        if trainer.is_last_batch:  # A scheduler that steps here may be counting epochs.
            schedulers = []
        with self._manual.batch(schedulers):
            result = step(*args, **kwargs)
        logs.update(self._guard.logs())
        return result

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self.scaler.unscale_(optimizer)
        super().clip_gradients(optimizer, *args, **kwargs)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return self._guard.state_dict()

    def load_state_dict(self, state_dict: Stored) -> None:
        self._guard.load_state_dict(state_dict, self._module)

    def _halfstep_resume(self, state_dict: Stored, module: LightningModule) -> None:
        """Take the state that this plugin has reached in a process that Lightning started."""
        self._guard.load_state_dict(state_dict, module)

    def _halfstep_plan(self) -> Plan:
        """What `plan_of` gives."""
        return self._guard.plan()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take over the scale of a run that the stock plugin began."""
        if checkpoint.get(_STOCK_PLUGIN) and type(self).__qualname__ not in checkpoint:
            self.load_state_dict(checkpoint[_STOCK_PLUGIN])


def _tell_of_broken_loss(results: object) -> bool:
    """Warn if a loop has logged a loss that is not finite, and return whether it has."""
    for name, value in internals.losses_logged_in(results):
        if not math.isfinite(value):
            warnings.warn(
                f"{name!r} is {value}. Evaluation runs in float16. `heal=True` heals the calls of "
                "modules in it, but not arithmetic outside them. To see if float16 is the cause, "
                "run halfstep.diagnose on a batch of that data. This is said once.",
                RuntimeWarning,
                stacklevel=1,
            )
            return True
    return False


class _Scaler(ScalerView):
    """The plugin's `scaler`."""

    def __init__(
        self, guard: Guard, manual: ManualSteps | None, load: Callable[[Stored], None]
    ) -> None:
        super().__init__(guard)
        self._manual = manual
        self._load = load

    def unscale_(self, optimizer: Optimizer) -> None:
        if self._manual is not None:
            # `self.optimizers()` gives Lightning's wrappers.
            self._manual.unscale(getattr(optimizer, "optimizer", optimizer))

    def load_state_dict(self, state_dict: Stored) -> None:
        self._load(state_dict)
