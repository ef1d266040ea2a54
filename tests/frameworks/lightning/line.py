"""A script that fits one weight with Lightning, and draws on every global random generator as it does."""

import textwrap

SCRIPT = """
import random, numpy, torch
import {package} as pl
import ccwf.client.lightning as flare
from torch.utils.data import DataLoader

class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def training_step(self, batch, index):
        return (self.w * batch.mean() + self.noise() - 1).square().sum()

    def validation_step(self, batch, index):
        self.log("val/w", self.w.item())
        self.log("val/noise", self.noise())

    def noise(self):
        return torch.rand(()).item() + random.random() + numpy.random.rand()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7)
        return [optimizer], [{{"scheduler": schedule, "interval": "step"}}]

pl.seed_everything(1)
rows = torch.arange(10.0) / 10
model = Line()
train = DataLoader(rows, batch_size=4)
held_out = DataLoader(rows[:7], batch_size=4)
options = dict(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
patching = {{}}
{setting}
trainer = pl.Trainer(accelerator="cpu", enable_model_summary=False, **options)
flare.patch(trainer, **patching)
while flare.is_running():
{loop}
"""
USUAL_LOOP = "trainer.validate(model, held_out, verbose=False)\ntrainer.fit(model, train, held_out)"
QUIET = "Line.noise = lambda self: 0.0\n"


def script(setting="", loop=USUAL_LOOP, package="lightning.pytorch"):
    loop = textwrap.indent(textwrap.dedent(loop), "    ")
    return SCRIPT.format(package=package, setting=textwrap.dedent(setting), loop=loop)
