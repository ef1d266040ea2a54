import pytorch_lightning as pl
import torch
from torch import nn


class Classifier(pl.LightningModule):
    """A small network with dropout, momentum and a schedule, so that a round depends on all that the last one left."""

    def __init__(self, hidden):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(6, hidden), nn.Tanh(), nn.Dropout(0.2), nn.Linear(hidden, 3))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch["source"]), batch["target"])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch["source"])
        self.log("val/loss", nn.functional.cross_entropy(logits, batch["target"]))
        self.log("val/ACC", (logits.argmax(dim=1) == batch["target"]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)]
