"""A tiny Llama, its data, and a stock Transformers trainer for them."""

import torch
import transformers

from support.zoo import on_torch as zoo


def llama(broken=False, base=None):
    torch.manual_seed(0)
    model = zoo.tiny("LlamaForCausalLM", zoo.GATES if broken else {}, **zoo.CAUSAL)()
    return zoo.with_lora(model, base) if base else model


def rows(count=32):
    ids = torch.randint(3, 20, (count, 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": x, "labels": x.masked_fill(torch.arange(8) > 2 + i % 6, -100)}
        for i, x in enumerate(ids)
    ]


def trainer_of(model, folder, cls=transformers.Trainer, **settings):
    defaults = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        "dataloader_pin_memory": False,
    }
    return cls(
        model, transformers.TrainingArguments(folder, **defaults | settings), train_dataset=rows()
    )


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.requires_grad])
