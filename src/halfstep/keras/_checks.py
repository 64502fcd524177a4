"""What `prepare` refuses, and why."""

from collections.abc import Sequence

import keras

from halfstep.core.settings import StepOptions
from halfstep.keras import _compat
from halfstep.keras._backends import FitAdapter, replicas, state
from halfstep.keras._engine import has_own_step
from halfstep.keras._others import HeldOptimizer


def check_keras(model: keras.Model) -> None:
    """Refuse a Keras that lacks the private attributes that the hooks replace or set."""
    _compat.require(model, (*_compat.NEEDED_OF_A_MODEL, *state.needed_of_a_model))


def check_options(model: keras.Model, options: StepOptions) -> None:
    """Refuse options that cannot work with this model."""
    repeats_passes = options.sam or options.retries or options.heal
    if repeats_passes and replicas.threads(model) > 1:
        raise ValueError(
            "`sam`, `retries` and `heal` do not work under a tf.distribute strategy with several "
            "replicas: its threads cannot meet inside a loop, and it adds up gradients only "
            "in the update. Leave them out, or use keras.distribution on JAX or PyTorch."
        )
    if options.sam is None:
        return
    if has_own_step(model):
        raise ValueError(
            "SAM cannot run a model's own train_step: it would run twice, and whatever it does "
            "besides taking gradients would happen at the perturbed weights. Move the custom loss "
            "into `compute_loss`, and remove `train_step`."
        )
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if inner.gradient_accumulation_steps and not options.sam.per_micro_batch:
        raise ValueError(
            "With gradient_accumulation_steps, Keras sees one micro-batch at a time, so SAM cannot "
            "step uphill for the whole batch. Pass halfstep.SAM(per_micro_batch=True), or use "
            "halfstep.jax.Trainer.from_keras(model, accumulation_steps=...)."
        )


def check_other_optimizers(used: Sequence[HeldOptimizer], options: StepOptions) -> None:
    """Refuse optimizers that the step uses besides the compiled one, if they cannot be guarded."""
    if not used:
        return
    if options.retries or options.heal:
        raise ValueError(
            f"`retries` and `heal` run the step again, so `{used[0].name}` would step twice on one "
            "batch. With several optimizers, leave them out."
        )
    if FitAdapter.is_stateless and keras.distribution.distribution():
        raise ValueError("Under keras.distribution, `fit` on JAX has room for only one optimizer.")
    for held in used:
        if held.replace is None:
            raise ValueError(
                f"Keep `{held.attribute}` in a list, where prepare can wrap its items."
            )
