"""The `models` of a simulation's result: the files' real hashes, and the latest models of a run that is unfinished."""

import logging
from pathlib import Path
from typing import Any

from ..errors import Error
from ..job_store.store import StoredJob
from ..logs import log
from ..protocol.messages import CheckpointRef
from ..protocol.results import MODELS
from ..storage import model_copies as copies
from ..storage.local_copies import SITES, install_at_all, write_copy
from ..storage.receipts import model_path, read_receipt
from ..trust.credentials import SERVER
from ..workflow.executor import Executor
from .result import LATEST


def models_in(
    workspace: Path, job: StoredJob, running: bool = False, exporter: Executor | None = None
) -> dict[str, Any]:
    """A model that is only in a checkpoint is first written: at its result sites, or apart if the job is `running`.

    One that cannot be written has no `sha256`. `exporter` is the executor of a job in NVFlare's layout.
    """
    models: dict[str, Any] = dict.fromkeys(MODELS)
    unwritten = job.ledger.unwritten()
    for which, file in job.ledger.models().items():
        homes = [workspace / SITES / site for site in file.sites]
        sha256 = file.sha256
        try:
            if which in unwritten:
                homes = [workspace / LATEST] if running else homes
                _write(workspace, job, which, unwritten[which], homes, exporter)
            if sha256 is None and (receipt := read_receipt(homes[0], which)):
                sha256 = receipt.sha256
        except (Error, OSError) as error:
            log.log(logging.DEBUG if running else logging.WARNING, "The %s model was not written: %s", which, error)
        models[which] = {"sha256": sha256, "sites": list(file.sites), "round": file.round}
    return models


def _write(
    workspace: Path, job: StoredJob, which: str, kept: CheckpointRef, homes: list[Path], exporter: Executor | None
) -> None:
    from ..tensors.model_files import read_model

    if copies.holds(homes[0], which, kept) and copies.holds(homes[-1], which, kept):
        return
    copy = write_copy(job.order, which, kept, workspace / SERVER, workspace / SITES, homes[0])
    if exporter is not None:
        try:
            path = model_path(copy, which)
            exporter._export(job.ledger.result_sites[0], which, read_model(path), path.parent)
        except Exception as error:  # the model itself is safe, and the result is yet to be written
            log.warning("The %s model was not written in NVFlare's formats: %s", which, error)
    install_at_all(copy, which, kept, homes)
