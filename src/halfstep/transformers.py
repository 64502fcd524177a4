"""float16 training with `transformers.Trainer`."""

from typing import TypeVar

from halfstep import _extras
from halfstep.core import alarms
from halfstep.core.rules import Rule

with _extras.frameworks_for("transformers"):
    import transformers

    from halfstep.integrations.transformers_steps import TrainerHooks
    from halfstep.torch._guard import Guard

__all__ = ["prepare"]

Trainer = TypeVar("Trainer", bound=transformers.Trainer)


def prepare(
    trainer: Trainer, *, rule: Rule | None = None, retries: int = 0, heal: bool = False
) -> Trainer:
    """Make `trainer.train()` run in float16, safely. Changes the trainer in place, and returns it.

    It needs no `fp16=True`. The logs gain `loss_scale`, `skipped_steps` and, with `heal`,
    `healed_steps`; `trainer.accelerator.scaler.status()` gives the rest. A plan that the model
    carries in its config is applied.

    Args:
        trainer: A `transformers.Trainer`, or one of a subclass.
        rule: How the scale moves; `halfstep.Adaptive()` by default.
        retries: How often to run a batch again, at a lower scale, if it overflows.
        heal: Repair the model wherever float16 fails or is wrong, in training or in evaluation.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"`trainer` must be a transformers.Trainer. Received: trainer={trainer!r}")
    _refuse_what_cannot_be_guarded(trainer)
    guard = Guard(rule, retries, heal, alarms.TRANSFORMERS)
    hooks = trainer.accelerator.scaler
    if isinstance(hooks, TrainerHooks):
        guard.take_over_from(hooks.guard)
        hooks.guard = guard
    else:
        hooks = TrainerHooks(trainer, guard)
        hooks.install()
    hooks.leave_bfloat16()
    if trainer.model is not None:
        hooks.follow(trainer.model)
    return trainer


def _refuse_what_cannot_be_guarded(trainer: transformers.Trainer) -> None:
    args = trainer.args
    optimizer = str(args.optim).lower()
    steps_in_backward = "lomo" in optimizer or "layerwise" in optimizer
    reasons = {
        "DeepSpeed, which scales the loss itself": trainer.is_deepspeed_enabled,
        "FSDP, for which Accelerate sets the precision and the scaler": trainer.is_fsdp_enabled,
        "bf16=True, which needs no loss scale; pass bf16=False": args.bf16,
        "fp16_full_eval=True, which rounds the trained weights": args.fp16_full_eval,
        "bf16_full_eval=True, which rounds the trained weights": args.bf16_full_eval,
        f"optim={args.optim!r}, which steps during the backward pass": steps_in_backward,
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"halfstep.transformers.prepare does not work with {reason}.")
    _refuse_another_mixed_precision(trainer)


def _refuse_another_mixed_precision(trainer: transformers.Trainer) -> None:
    """Accelerate's own autocast would overrule halfstep's, whatever the arguments say."""
    precision = trainer.accelerator.mixed_precision
    if precision not in ("no", "fp16"):
        raise ValueError(
            f"Accelerate is set to {precision}, so this trainer would not run in float16. That "
            "comes from the settings of `accelerate launch`, or on Transformers 4 from earlier "
            "training arguments that had bf16=True. Launch with `--mixed_precision no`, or set "
            'os.environ["ACCELERATE_MIXED_PRECISION"] = "no" before you make the arguments.'
        )
