"""The script that each site runs: an ordinary Lightning trainer, which `patch` makes work on the job's models."""

import warnings
import zlib
from types import SimpleNamespace

import lightning
import torch
from rows import Array, scaled, scoring_rows, training_rows
from task import Network
from torch.utils.data import DataLoader, TensorDataset

import ccwf.client.lightning as federation


def batches(x: Array, y: Array, size: int, *, shuffle: bool) -> DataLoader[tuple[torch.Tensor, ...]]:
    rows = TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))
    return DataLoader(rows, size, shuffle=shuffle and len(rows) > 0)


def main() -> None:
    first = federation.receive()
    if first is None:  # the job has ended without a task for this site
        return
    params = first.meta["job_params"]
    site = federation.get_site_name()
    job_seed = federation.system_info()["job_seed"]
    ctx = SimpleNamespace(site=site, job_seed=job_seed, table=federation.table, cache={})  # what rows.py reads

    warnings.filterwarnings("ignore", ".*(does not have many workers|but have no `val_dataloader`)")
    lightning.seed_everything(zlib.crc32(f"{job_seed} {site}".encode()), verbose=False)
    network = Network(params)
    trainer = lightning.Trainer(
        max_epochs=params["epochs"],
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    federation.patch(trainer)

    while (task := federation.receive()) is not None:
        ctx.params = task.meta["job_params"]  # with those of the task's workflow, such as `split`
        ctx.round = task.current_round
        if federation.is_evaluate():
            x, y = scoring_rows(ctx)
            scoring = batches(scaled(x, task.params), y, ctx.params["batch_size"], shuffle=False)
            trainer.validate(network, scoring, verbose=False)
        else:
            x, y, moments = training_rows(task.params, ctx)
            network.moments_to_send = torch.tensor(moments)
            trainer.fit(network, batches(x, y, ctx.params["batch_size"], shuffle=True))


if __name__ == "__main__":
    main()
