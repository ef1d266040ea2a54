"""A small network as a LightningModule, and the job's first model."""

from collections.abc import Mapping
from typing import Any

import lightning
import torch
from torch import nn

import ccwf


class Network(lightning.LightningModule):
    """A classifier with one hidden layer. It takes scaled features, and carries their scaling as `moments`."""

    moments: torch.Tensor

    def __init__(self, params: Mapping[str, Any]) -> None:
        super().__init__()
        features = len(params["features"])
        hidden = params["hidden"]
        self.layers = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, len(params["classes"])))
        self.register_buffer("moments", torch.zeros(3, features, dtype=torch.float64))
        self.moments_to_send = self.moments
        self.lr = params["lr"]
        self.lr_decay = params["lr_decay"]

    def forward(self, x: torch.Tensor) -> Any:
        return self.layers(x)

    def on_train_start(self) -> None:
        """The job's model has just been loaded. In the first round, the site adds its own rows to the scaling."""
        self.moments.copy_(self.moments_to_send)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        x, y = batch
        logits = self(x)
        self.log("loss", nn.functional.cross_entropy(logits, y))
        self.log("accuracy", (logits.argmax(dim=1) == y).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.lr_decay)]


def initial_model(ctx: ccwf.Context) -> Network:
    torch.manual_seed(ctx.seed)
    return Network(ctx.params)
