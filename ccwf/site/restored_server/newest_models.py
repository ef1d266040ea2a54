"""The models of a job that a site has, and that a restored server does not know of: for `Recall` and `Forget`."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...disk import remove_tree
from ...errors import Error
from ...logs import log
from ...protocol.events import Status
from ...protocol.messages import CheckpointRef
from ...protocol.requests import Forget, Recall, Recollection, WrittenModel
from ...protocol.results import LAST, MODELS, is_output, output_name
from ...storage.model_copies import ModelOwner, checkpoint_path
from ...storage.receipts import read_receipt
from ...storage.recovery_files import RECOVERY, Point, points_in
from ...storage.site_files import remove_work
from ..job_records import SiteJobRecords
from ..unwritten_models import UnwrittenModels
from .marks import JobMark

if TYPE_CHECKING:
    from ...storage.checkpoint_file import CheckpointContents


async def recall(
    request: Recall, site: str, directory: Path, mark: JobMark, unwritten: UnwrittenModels
) -> Recollection:
    """The server is told only what it was told before: rounds, and keyed digests."""
    if not _is_ahead(mark, request):
        return Recollection(view=mark.view)
    models = _written_models(directory)
    outputs = filter(is_output, (path.stem for path in directory.glob("receipts/*.json")))
    written = models | _written_models(directory, outputs)
    if checkpoint := await _newest_unwritten(request.job, site, directory, mark, models):
        try:
            plan = await unwritten.plan_of(request.job, checkpoint_path(directory, checkpoint), checkpoint)
            return Recollection(mark.view, True, written, checkpoint, plan.result_sites)
        except Error as error:
            log.warning("%s cannot offer its model of round %d: %s", site, checkpoint.round, error, job=request.job)
    return Recollection(mark.view, True, written)


async def forget(
    request: Forget, site: str, records: SiteJobRecords, mark: JobMark, unwritten: UnwrittenModels
) -> None:
    """Clear a deleted job's files, unless a checkpoint here may be a result that the server has forgotten.

    Only the server knew which commits are results. So a site that is ahead of it keeps all its checkpoints, and writes
    the model of each. The results of a job that has completed are at its result sites already.
    """
    job = request.job
    directory = records.directory_of(job)
    is_ahead = request.known is not None and _is_ahead(mark, request.known)
    if not is_ahead or not points_in(directory / RECOVERY, "checkpoint") or _has_completed(job, records):
        await unwritten.forget(job, request.unsaved)
        return
    newest = await _newest_unwritten(job, site, directory, mark, _written_models(directory))
    for name, checkpoint in (request.unsaved | ({LAST: newest} if newest else {})).items():
        if checkpoint_path(directory, checkpoint).exists():
            with _logging_failure(job, site, checkpoint.round):
                await unwritten.make(job, name, checkpoint, only_copy=True)
    await _write_other_results(job, site, records, mark, unwritten)
    try:
        await unwritten.rescue_local_tensors(job)
    except (Error, OSError) as error:
        log.warning("%s cannot write its local tensors: %s", site, error, job=job)
    await asyncio.to_thread(_remove_by_products, directory)
    log.warning(
        "%s keeps the checkpoints of the deleted job %s, since the server has forgotten which of them are results. "
        "Any of its models/kept.* may be the best model. Remove %s once nothing in it is needed.",
        site,
        job,
        directory / RECOVERY,
        job=job,
    )


def _remove_by_products(directory: Path) -> None:
    """Remove the work folder, and the folders beside the checkpoints, in which a secure job's updates are."""
    remove_work(directory)
    for folder in [path for path in (directory / RECOVERY).iterdir() if path.is_dir()]:
        remove_tree(folder)


def _is_ahead(mark: JobMark, known: Recall) -> bool:
    return mark.is_forgotten_by(known.line, known.reopenings)


def _has_completed(job: str, records: SiteJobRecords) -> bool:
    with suppress(Error):
        return records.require(job).outcome == Status.COMPLETED
    return False


async def _write_other_results(
    job: str, site: str, records: SiteJobRecords, mark: JobMark, unwritten: UnwrittenModels
) -> None:
    """Write each workflow's newest output, and each committed model that is no result here.

    Such a model's name has a dot, so that it cannot be downloaded.
    """
    from ...storage.model_writing import write_from_checkpoint

    directory = records.directory_of(job)
    written = {(model.view, model.round) for model in _written_models(directory).values()}
    written_outputs = set()
    async for checkpoint, contents in _committed(job, site, directory, mark):
        with _logging_failure(job, site, checkpoint.round):
            if contents.has_output and contents.workflow not in written_outputs:
                await unwritten.make(job, output_name(contents.workflow), checkpoint, only_copy=True)
                written_outputs.add(contents.workflow)
        if not contents.has_model or (checkpoint.view, checkpoint.round) in written:
            continue
        path = checkpoint_path(directory, checkpoint)
        with _logging_failure(job, site, checkpoint.round):
            if (await unwritten.plan_of(job, path, checkpoint)).keepers:
                name = f"kept.view-{checkpoint.view}-round-{checkpoint.round}"
                order = records.order_of(job)
                owner = ModelOwner(site, directory)
                await asyncio.to_thread(write_from_checkpoint, path, checkpoint, order, directory, name, owner)


@contextmanager
def _logging_failure(job: str, site: str, round: int) -> Iterator[None]:
    try:
        yield
    except (Error, OSError) as error:
        log.warning("%s cannot write what was committed in round %d: %s", site, round, error, job=job)


def _written_models(directory: Path, names: Iterable[str] = MODELS) -> dict[str, WrittenModel]:
    written = {}
    for name in names:
        with suppress(Error):
            if receipt := read_receipt(directory, name):
                written[name] = WrittenModel(receipt.view, receipt.round, receipt.digest)
    return written


async def _newest_unwritten(
    job: str, site: str, directory: Path, mark: JobMark, written: dict[str, WrittenModel]
) -> CheckpointRef | None:
    """The site's newest checkpoint that has a model, unless it has written as late a one."""
    if mark.at_server:  # the server has its own checkpoint, and a site at most a stray copy
        return None
    latest = max(((model.view, model.round) for model in written.values()), default=(-1, -1))
    async with aclosing(_committed(job, site, directory, mark, after=latest)) as committed:
        async for checkpoint, contents in committed:
            if contents.has_model:
                return checkpoint
    return None


async def _committed(
    job: str, site: str, directory: Path, mark: JobMark, after: tuple[int, int] = (-1, -1)
) -> AsyncGenerator[tuple[CheckpointRef, "CheckpointContents"], None]:
    """The site's checkpoints up to the mark, newest first. One beyond it may not have been committed."""
    for point in sorted(points_in(directory / RECOVERY, "checkpoint"), reverse=True):
        if mark.commit is None or not after < point <= mark.commit:
            continue
        path = directory / RECOVERY / point.file_name("checkpoint")
        try:
            opened = await asyncio.to_thread(_open_checkpoint, path, point, site)
        except (Error, OSError) as error:
            log.warning("%s cannot read its checkpoint of round %d: %s", site, point.round, error, job=job)
        else:
            yield opened


def _open_checkpoint(path: Path, point: Point, site: str) -> tuple[CheckpointRef, "CheckpointContents"]:
    from ...storage.checkpoint_file import contents_of
    from ...tensors.snapshot_file import read_snapshot

    stored = read_snapshot(path)
    contents = contents_of(stored.body)
    return CheckpointRef(*point, contents.digest(stored.digest()), (site,)), contents
