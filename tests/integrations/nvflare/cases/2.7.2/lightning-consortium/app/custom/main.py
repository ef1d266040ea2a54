import argparse
import os
from pathlib import Path

import nvflare.client as flare_util
import nvflare.client.lightning as flare
import pytorch_lightning as pl
import torch
from classifier import Classifier
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import DataLoader


class Cases(pl.LightningDataModule):
    """Points around three centres. Each site has its own number of them."""

    def __init__(self, site):
        super().__init__()
        self.number = sum(site.encode()) % 4

    def cases(self, count, seed):
        centres = torch.randn(3, 6, generator=torch.Generator().manual_seed(1))
        generator = torch.Generator().manual_seed(10 * self.number + seed)
        targets = torch.randint(3, (count,), generator=generator)
        sources = centres[targets] + 1.5 * torch.randn(count, 6, generator=generator)
        return [{"source": source, "target": target} for source, target in zip(sources, targets, strict=True)]

    def train_dataloader(self):
        return DataLoader(self.cases(40 + 16 * self.number, 2), batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.cases(200, 3), batch_size=100)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--scratch", type=Path)
    scratch = parser.parse_args().scratch
    flare_util.init(rank="0")
    site = flare.get_site_name()
    pl.seed_everything(sum(site.encode()))
    model = Classifier(hidden=8)
    cases = Cases(site)
    trainer = pl.Trainer(
        accelerator="cpu",
        precision=os.environ.get("PRECISION", "bf16-mixed"),
        max_epochs=2,
        log_every_n_steps=1,
        enable_progress_bar=False,
        callbacks=[ModelCheckpoint(scratch / "checkpoints", monitor="val/ACC", mode="max", save_last=True)],
        logger=TensorBoardLogger(scratch / "tensorboard"),
    )
    flare.patch(trainer)
    while flare.is_running():
        received = flare.receive()
        print(f"{site} begins round {received.current_round}")
        trainer.validate(model, datamodule=cases)
        trainer.fit(model, datamodule=cases)


if __name__ == "__main__":
    main()
