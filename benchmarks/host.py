"""What a clean step costs where the host is the limit, beside stock float16."""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins import MixedPrecision
from support import device_operations, on_lightning, on_transformers
from support.torch_device import DEVICE, device_name, wait
from torch import Tensor, nn

import halfstep

STEPS = 40  # Of one run. The runs of the ways take turns.
WARM_UP_STEPS = 10
SCALE = 256.0
WAYS = {"stock": None, "halfstep": {}, "heal=True": {"heal": True}}

Options = dict[str, Any] | None
Case = Callable[[], "Model"]


class Model(nn.Module):
    """Nine small layers. Stock's step is then little more than the loop's own Python."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(4)]
        self.layers = nn.Sequential(*blocks, nn.Linear(8, 1))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"loss": self.layers(x).float().square().mean()}


class LanguageModel(Model):
    """GPT-2 with two blocks of width 8."""

    def __init__(self) -> None:
        super().__init__()
        config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=2, n_head=2)
        self.layers = transformers.GPT2LMHeadModel(config)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        tokens = x.argsort()
        return {"loss": self.layers(tokens, labels=tokens).loss}


def with_lists() -> Model:
    model = Model()
    model.examples = list(range(250_000))
    model.history = [{"loss": float(index)} for index in range(10_000)]
    return model


def with_dicts() -> Model:
    model = Model()
    model.vocabulary = {str(index): index for index in range(250_000)}
    model.tables = {str(index): {"count": index} for index in range(10_000)}
    return model


def with_buffers() -> Model:
    model = Model()
    for index in range(32):
        model.register_buffer(f"table_{index}", torch.ones(2**20))  # 4 MB each.
    return model


CASES = {
    "Tiny GPT-2": LanguageModel,
    "Perceptron": Model,
    "with large lists": with_lists,
    "with large dicts": with_dicts,
    "with large buffers": with_buffers,
}


class Module(lightning.LightningModule):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


class LightningClock(lightning.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *args: object) -> None:
        self.times.append(time.perf_counter())


class TransformersClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.times.append(time.perf_counter())


def batches() -> list[dict[str, Tensor]]:
    return [{"x": x} for x in torch.randn(STEPS, 8, 8)]


def usual_step(times: list[float]) -> float:
    return statistics.median(b - a for a, b in itertools.pairwise(times[WARM_UP_STEPS:]))


def in_lightning(options: Options, make_model: Case) -> float:
    """The seconds of a step, in one run."""
    module = Module(make_model())
    if options is None:
        plugin = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, SCALE))
    else:
        plugin = halfstep.lightning.Precision(rule=halfstep.Adaptive(SCALE), **options)
    clock = LightningClock()
    on_lightning.fit(module, batches(), plugin, callbacks=[clock])
    return usual_step(clock.times)


def in_transformers(options: Options, make_model: Case) -> float:
    """The seconds of a step, in one run."""
    AcceleratorState._reset_state(reset_partial_state=True)
    model = make_model().to(DEVICE)
    clock = TransformersClock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = on_transformers.make_trainer(
            on_transformers.BatchTrainer,
            model,
            batches(),
            folder,
            torch.optim.AdamW(model.parameters(), 1e-4),
            fp16=True,
            max_grad_norm=1.0,
            logging_steps=500,
        )
        trainer.add_callback(clock)
        if options is None:
            # On a CPU, Accelerate leaves float16 off. This is what it sets up on CUDA.
            trainer.accelerator.native_amp = True
            trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE, SCALE)
        else:
            halfstep.transformers.prepare(trainer, rule=halfstep.Adaptive(SCALE), **options)
        trainer.train()
    return usual_step(clock.times)


def loops(rounds: int) -> None:
    """A ratio is the median, over rounds, of a way's time over stock's in that round."""
    print("| Loop | Model | Stock, ms | halfstep | heal=True |")
    print("|---|---|---|---|---|")
    for name, run in {"Transformers": in_transformers, "Lightning": in_lightning}.items():
        for case, make_model in CASES.items():
            seconds: dict[str, list[float]] = {way: [] for way in WAYS}
            for index in range(rounds):
                for way in reversed(WAYS) if index % 2 else WAYS:
                    wait()
                    seconds[way].append(run(WAYS[way], make_model))
            stock = seconds.pop("stock")
            cells = [name, case, f"{1e3 * statistics.median(stock):.2f}"]
            for own in seconds.values():
                ratios = [a / b for a, b in zip(own, stock, strict=True)]
                cells.append(f"{statistics.median(ratios):.2f}")
            print(f"| {' | '.join(cells)} |", flush=True)


def operations() -> None:
    unguarded = len(device_operations.of_a_loop())
    rule = halfstep.Adaptive(SCALE)
    ways = {
        "stock GradScaler": device_operations.of_a_loop(torch.amp.GradScaler(DEVICE, SCALE)),
        "halfstep GradScaler": device_operations.of_a_loop(
            halfstep.torch.GradScaler(DEVICE, rule=rule)
        ),
        "halfstep Trainer": device_operations.of_the_trainer(rule=rule),
        "halfstep Trainer, heal=True": device_operations.of_the_trainer(rule=rule, heal=True),
    }
    print(f"| Way | Device operations added to the {unguarded} of an unguarded fused step |")
    print("|---|---|")
    for way, names in ways.items():
        print(f"| {way} | {len(names) - unguarded} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("part", choices=("loops", "operations"))
    parser.add_argument("--rounds", type=int, default=9, help="runs of each way, for `loops`")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    print(f"On {device_name()}\n")
    if args.part == "loops":
        loops(args.rounds)
    else:
        operations()


if __name__ == "__main__":
    main()
