"""What halfstep says when a run is in trouble: the cause, and a next step that can be pasted."""

import warnings
from typing import NamedTuple

LONG_RUN_OF_ZEROS = 100
MANY_SKIPS = 10

_RECENT_STEPS = 1000


class SkipWarning(RuntimeWarning):
    """Batches keep being dropped: at least 10 of the last 1,000."""


class Advice(NamedTuple):
    """How the next steps are spelled in one front end.

    Attributes:
        diagnose: The call that diagnoses a batch.
        whole_step: The call that can retry and heal, with `{}` where the option goes.
        knows_loss: Whether the front end can tell a bad loss from an overflow.
        heals: Whether healing is on already.
    """

    diagnose: str = "halfstep.diagnose(model, batch, loss_fn)"
    whole_step: str = "halfstep.torch.Trainer(loss_fn, model, optimizer, {})"
    knows_loss: bool = True
    heals: bool = False


KERAS = Advice("halfstep.diagnose(model, batch)", "halfstep.keras.prepare(model, {})")
KERAS_LOOP = KERAS._replace(knows_loss=False)
FROM_KERAS = Advice(
    "halfstep.diagnose(trainer, batch)", "halfstep.jax.Trainer.from_keras(model, {})"
)
TORCH = Advice()
JAX = Advice(
    "halfstep.diagnose(params, batch, loss_fn)",
    "halfstep.jax.Trainer(loss_fn, params, optimizer, {})",
)
TRANSFORMERS = Advice("halfstep.diagnose(trainer)", "halfstep.transformers.prepare(trainer, {})")
LIGHTNING = TORCH._replace(whole_step="halfstep.lightning.Precision({})")
OPTAX = JAX._replace(knows_loss=False)

BAD_LOSS = (
    "The loss itself is NaN or inf, which no loss scale can cure. Either the data holds NaN or "
    "inf, or the forward pass overflows float16."
)


def bad_gradients(scale: float) -> str:
    """Why a run has stalled whose loss is finite."""
    return (
        f"The gradients are not finite even at the lowest scale allowed, {scale:g}. If they are "
        "merely large, use a rule with a lower `min_scale`. Otherwise the data, the loss or a "
        "derivative is NaN or inf."
    )


def find_it(advice: Advice) -> str:
    """What to do next about batches that fail."""
    find = f"Run {advice.diagnose} on a failing batch to find where it starts."
    if advice.heals:
        return f"Healing is on, and could not train on these batches in float32 either. {find}"
    healing = advice.whole_step.format("heal=True")
    return f"{find} If float16 is at fault, {healing} repairs the model as it trains."


def warn_of_skips(
    skipped: int, applied: int, overflows: int, bad_losses: int, advice: Advice
) -> None:
    """Tell that batches keep being dropped. The last two counts are of the latest 1,000 steps."""
    steps = skipped + applied
    counts = f"{skipped:,} of {steps:,} steps were skipped ({100 * skipped / steps:.3g}%)"
    if steps > _RECENT_STEPS:
        counts += f", at least {overflows + bad_losses} of them in the last {_RECENT_STEPS:,}"
    the_cause = "The main cause" if overflows and bad_losses else "The cause"
    if bad_losses >= overflows:
        cause = "a non-finite loss"
        fixes = [BAD_LOSS]
    else:
        cause = "gradient overflow"
        fixes = _about_overflows(advice)
    sentences = [
        f"Batches are being dropped: {counts}.",
        f"{the_cause} is {cause}.",
        "The model learns nothing from these batches.",
        *fixes,
        find_it(advice),
    ]
    warnings.warn(" ".join(sentences), SkipWarning, stacklevel=4)


def _about_overflows(advice: Advice) -> list[str]:
    sentences = []
    if not advice.heals:
        retrying = advice.whole_step.format("retries=4")
        sentences.append(f"To run such a batch again at a lower scale, use {retrying}.")
    if not advice.knows_loss:
        sentences.append("A loss that is NaN or inf can look the same here.")
    return sentences


def warn_of_zeros(advice: Advice) -> None:
    """Tell of a long run of steps whose gradients were all zero."""
    warnings.warn(
        f"All gradients have been zero for {LONG_RUN_OF_ZEROS} steps or more, so nothing is being "
        f"learned. Check that the loss depends on the weights; {advice.diagnose} tells whether "
        "float16 underflow is the cause.",
        RuntimeWarning,
        stacklevel=4,
    )


def warn_of_no_gradients(advice: Advice) -> None:
    """Tell of a step in which no weight had a gradient."""
    warnings.warn(
        "No gradient reached any of the optimizer's weights, so nothing is being learned. Check "
        f"that the loss depends on them, and that they are this model's; {advice.diagnose} tells.",
        RuntimeWarning,
        stacklevel=4,
    )


def warn_of_unscaled_loss(call: str) -> None:
    """Tell of gradients that arrived although no loss was ever scaled."""
    warnings.warn(
        "The loss was never scaled, but the gradients are being divided by the loss scale, so the "
        f"steps are thousands of times too small. Take the gradients of `{call}`.",
        RuntimeWarning,
        stacklevel=3,
    )


def about_weights(finite: bool) -> str:
    """For a front end that rolls back whole steps, once it has looked at the weights."""
    if finite:
        return "The last good weights are intact."
    return "The weights themselves hold NaN or inf: go back to a checkpoint whose weights do not."
