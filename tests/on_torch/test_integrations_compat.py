"""The private parts of Lightning, Transformers and PEFT that halfstep leans on.

Each test runs the stock library alone. A failure means that it has moved one of them.
"""

import lightning
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import Precision
from support import on_lightning, on_transformers
from torch import nn

from halfstep.integrations import lightning as in_lightning
from halfstep.integrations import peft as in_peft
from halfstep.integrations import transformers as in_transformers

BATCHES = [torch.randn(4, 2, generator=torch.Generator().manual_seed(0))] * 4


class Module(lightning.LightningModule):
    """Notes what `ask(self)` says in each step."""

    def __init__(self, ask=lambda module: None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.ask = ask
        self.answers = []

    def training_step(self, x):
        self.answers.append(self.ask(self))
        return self.layers(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def answers_in_fit(ask, **settings):
    module = Module(ask)
    on_lightning.fit(module, BATCHES, **settings)
    return module.answers


def test_lightning_says_when_weight_averaging_only_runs_forward():
    def ask(module):
        return in_lightning.skips_backward(module.trainer)

    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=1)
    answers = answers_in_fit(ask, callbacks=[averaging], max_epochs=2)
    assert answers == [False] * 8 + [True] * 4


def test_lightning_divides_a_steps_loss_among_its_micro_batches():
    def ask(module):
        return in_lightning.loss_in({"loss": torch.tensor(6.0)}, module.trainer).item()

    assert answers_in_fit(ask, accumulate_grad_batches=2) == [3.0] * 4


def test_callbacks_get_what_the_loop_of_micro_batches_returns():
    outputs = []

    class Replacing(lightning.Callback):
        def on_train_start(self, trainer, module):
            def run(optimizer, batch_idx, arguments):
                return in_lightning.output_for_hooks(torch.tensor(float(batch_idx)), trainer)

            in_lightning.loop_of_micro_batches(trainer).run = run

        def on_train_batch_end(self, trainer, module, output, *args):
            outputs.append(output["loss"].item())

    module = Module()
    on_lightning.fit(module, BATCHES, callbacks=[Replacing()])
    assert outputs == [0.0, 1.0, 2.0, 3.0]
    assert module.answers == []


def test_lightning_says_when_its_loggers_will_write():
    def ask(module):
        return in_lightning.loggers_will_write(module.trainer)

    assert answers_in_fit(ask, log_every_n_steps=2) == [False, True, False, True]


def test_a_plugin_runs_the_hooks_and_then_clips():
    norms = []

    def norm_of(module):
        return torch.cat([weight.grad.flatten() for weight in module.parameters()]).norm().item()

    class Hooked(Module):
        def on_before_optimizer_step(self, optimizer):
            norms.append(norm_of(self))

    class Clipping(Precision):
        def optimizer_step(self, optimizer, model, closure, **kwargs):
            closure()
            in_lightning.run_hooks_and_clip(self, model, optimizer)
            norms.append(norm_of(model))

    on_lightning.fit(Hooked(), BATCHES[:1], Clipping(), gradient_clip_val=0.01)
    before, after = norms
    assert before > 1
    assert after == pytest.approx(0.01, rel=1e-3)


def test_a_held_log_is_filed_under_its_own_hook_when_it_is_made():
    class Logging(Module):
        def training_step(self, x):
            self.calls = []
            with in_lightning.logs_held(self, [], self.calls):
                self.log("held", 2.0)
            assert "held" not in self.trainer.callback_metrics
            return super().training_step(x)

        def lr_scheduler_step(self, scheduler, metric):  # Lightning allows no log in this hook.
            self.calls[0]()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    trainer = on_lightning.fit(Logging(), BATCHES[:1])
    assert trainer.callback_metrics["held"] == 2.0


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def test_a_training_step_prepares_its_inputs_through_the_private_method(tmp_path):
    prepared = []

    class Own(on_transformers.BatchTrainer):
        def _prepare_inputs(self, inputs):
            prepared.append(inputs)
            return super()._prepare_inputs(inputs)

    model = gpt2()
    ids = torch.ones(1, 3, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids}
    optimizer = torch.optim.SGD(model.parameters())
    trainer = on_transformers.make_trainer(Own, model, [batch], tmp_path, optimizer)
    trainer.train()
    assert in_transformers.PREPARE_INPUTS in vars(Own)
    assert in_transformers.overrides_prepare_inputs(trainer, transformers.Trainer)
    assert (
        in_transformers.prepare_inputs(trainer, batch, transformers.Trainer).keys() == batch.keys()
    )
    assert len(prepared) == 1


def test_adapters_show_the_layers_that_they_wrap_and_keep_an_entry_in_their_files(tmp_path):
    base = gpt2()
    block = base.transformer.h[0]
    attention = block.attn.c_attn
    norm = block.ln_1
    config = peft.LoraConfig(
        target_modules=["c_attn"], modules_to_save=["ln_1"], fan_in_fan_out=True
    )
    model = peft.get_peft_model(base, config)
    assert in_transformers.config_of(base) is base.config
    assert in_peft.has_adapters(model)
    assert in_peft.wraps_in_its_model(model, "base_model")
    assert in_peft.wrapped_layer(dict(block.attn.c_attn.named_children())) is attention
    assert in_peft.wrapped_layer(dict(block.ln_1.named_children())) is norm

    with in_peft.saved_with_adapters(model, "entry", [1]):
        model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(gpt2(), tmp_path)
    assert in_peft.kept_with_adapters(loaded, "entry") == [[1]]
