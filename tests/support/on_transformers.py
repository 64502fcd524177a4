"""A quiet `transformers.Trainer`, and one that takes ready batches in their order."""

import torch
import transformers

QUIET = {
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


class BatchTrainer(transformers.Trainer):
    """Its `train_dataset` holds whole batches, each a dict, and loading draws no randomness."""

    def get_train_dataloader(self):
        loader = torch.utils.data.DataLoader(
            self.train_dataset, collate_fn=_only_item, generator=torch.Generator()
        )
        return self.accelerator.prepare(loader)


def _only_item(items):
    return items[0]


def make_trainer(cls, model, batches, folder, optimizer, scheduler=None, **settings):
    """By default it runs one epoch, at a constant rate, with no clipping."""
    defaults = {"num_train_epochs": 1, "max_grad_norm": 0.0, "logging_steps": 1}
    arguments = transformers.TrainingArguments(folder, **QUIET | defaults | settings)
    if scheduler is None and optimizer is not None:
        scheduler = transformers.get_constant_schedule(optimizer)
    trainer = cls(model, arguments, train_dataset=batches, optimizers=(optimizer, scheduler))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
