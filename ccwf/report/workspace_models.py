"""The models and outputs of a simulation's result.

The job store lacks two things that the workspace has: the files' real hashes, which sites keep from the server, and
the latest models of an unfinished run, which are still only in checkpoints.
"""

import filecmp
import os
import shutil
from collections.abc import Container
from pathlib import Path

from msgspec import structs

from ..errors import Error
from ..job_store.store import StoredJob
from ..logs import log
from ..protocol.events import ModelFile
from ..protocol.messages import CheckpointRef
from ..protocol.results import is_output, output_name, result_in_words
from ..storage import model_copies
from ..storage.local_copies import SITES, install_at_all, write_copy
from ..storage.receipts import model_path, read_receipt, result_path
from ..trust.credentials import SERVER
from ..workflow.executor import Executor
from .paths import LATEST


def results_in(
    workspace: Path, job: StoredJob, *, running: bool = False, exporter: Executor | None = None
) -> dict[str, ModelFile]:
    """The job's results. One that is only in a checkpoint is first written, and has no `sha256` if that fails.

    It is written at its result sites, or to LATEST while the job is `running` and their folders are in use.
    The outputs of a job that is not running are also put into the workspace's own `outputs/`.
    `exporter` is the executor of a job in another framework's layout, which adds that framework's model files.
    """
    files = job.ledger.models()
    unwritten = job.ledger.unwritten()
    for name, file in files.items():
        homes = [workspace / SITES / site for site in file.sites]
        try:
            if name in unwritten:
                homes = [workspace / LATEST] if running else homes
                _write(workspace, job, name, unwritten[name], homes, exporter, running)
            if file.sha256 is None and (receipt := read_receipt(homes[0], name)):
                files[name] = structs.replace(file, sha256=receipt.sha256)
            if is_output(name) and not running:
                _bring_output(homes[0], workspace, name)
        except (Error, OSError) as error:
            report = log.debug if running else log.warning  # a running job replaces its checkpoints all the time
            report("%s was not written: %s", result_in_words(name).capitalize(), error)
    if not running:
        _set_aside_outdated_outputs(workspace, files)
    return files


def _set_aside_outdated_outputs(workspace: Path, names: Container[str]) -> None:
    """A workflow loses its output when one before it is reopened."""
    for path in result_path(workspace, output_name(0)).parent.glob("*.ccwf"):
        if is_output(path.stem) and path.stem not in names:
            from ..storage.stored_outputs import set_output_aside

            set_output_aside(workspace, path.stem)


def _bring_output(home: Path, workspace: Path, name: str) -> None:
    from ..storage.stored_outputs import install_output

    source = result_path(home, name)
    target = result_path(workspace, name)
    if target.exists() and filecmp.cmp(source, target, shallow=False):
        return
    new = target.with_suffix(".new")
    new.parent.mkdir(parents=True, exist_ok=True)
    new.unlink(missing_ok=True)
    try:
        os.link(source, new)
    except OSError:  # the file system has no hard links
        shutil.copy(source, new)
    install_output(new, workspace, name)


def _write(
    workspace: Path,
    job: StoredJob,
    name: str,
    checkpoint: CheckpointRef,
    homes: list[Path],
    exporter: Executor | None,
    running: bool,
) -> None:
    from ..tensors.model_files import read_model

    if is_output(name):
        homes = homes[:1]  # each would get a copy of all its files, and there may be thousands of sites
    if model_copies.holds(homes[0], name, checkpoint) and model_copies.holds(homes[-1], name, checkpoint):
        return  # the homes are written in order, so those between have it too
    sites = job.ledger.result_sites

    def copy_in(home: Path, site: str | None) -> Path:
        return write_copy(job.order, name, checkpoint, workspace / SERVER, workspace / SITES, home, site)

    copy = copy_in(homes[0], None if running else sites[0])
    if (receipt := read_receipt(copy, name)) and receipt.shared_only:  # so each site has a model of its own
        for site in sites:
            home = (workspace / LATEST if running else workspace) / SITES / site
            model_copies.install(copy_in(home, site), home, name)
        if running:
            model_copies.install(copy, homes[0], name)
        return
    if exporter is not None and not is_output(name):
        try:
            path = model_path(copy, name)
            exporter._export(sites[0], name, read_model(path), path.parent)
        except Exception as error:  # the model itself is safe, and the result is yet to be written
            log.warning("The %s model was not written in the formats of the job's layout: %s", name, error)
    install_at_all(copy, name, checkpoint, homes)
