"""A Lightning module in float16. One of its batches is far too large, and is healed."""

import lightning
import torch
from torch import nn

import halfstep


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 1))

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def main() -> None:
    torch.manual_seed(0)
    batches = [(x, x.mean(1, keepdim=True).tanh()) for x in torch.randn(200, 32, 8)]
    batches[50] = batches[50][0] * 1e5, batches[50][1]

    precision = halfstep.lightning.Precision(heal=True)  # The one line, with `plugins=` below.
    trainer = lightning.Trainer(
        max_epochs=1, plugins=[precision], logger=False, enable_checkpointing=False
    )
    trainer.fit(Regressor(), torch.utils.data.DataLoader(batches, batch_size=None))
    print(precision.status())
    print(f"final loss: {trainer.callback_metrics['loss']:.4f}")


if __name__ == "__main__":
    main()
