"""The models of a job that a site has, and that a restored server does not know of: for `Recall` and `Forget`."""

import asyncio
from contextlib import suppress
from pathlib import Path

from ...errors import Error
from ...logs import log
from ...protocol.messages import CheckpointRef
from ...protocol.requests import Forget, Recall, Recollection, WrittenModel
from ...protocol.results import LAST, MODELS
from ...storage.model_copies import checkpoint_path
from ...storage.receipts import read_receipt
from ...storage.recovery_files import RECOVERY, Point, points_in
from ..unwritten_models import UnwrittenModels
from .marks import JobMark


async def recall(
    request: Recall, site: str, directory: Path, mark: JobMark, unwritten: UnwrittenModels
) -> Recollection:
    """The server is told only what it was told before: rounds, and keyed digests."""
    if not _is_ahead(mark, request):
        return Recollection(view=mark.view)
    written = _written_models(directory)
    if checkpoint := await _newest_unwritten(request.job, site, directory, mark, written):
        try:
            plan = await unwritten.plan_of(request.job, checkpoint_path(directory, checkpoint), checkpoint)
            return Recollection(mark.view, True, written, checkpoint, plan.result_sites)
        except Error as error:
            log.warning("%s cannot offer its model of round %d: %s", site, checkpoint.round, error, job=request.job)
    return Recollection(mark.view, True, written)


async def models_to_save(request: Forget, site: str, directory: Path, mark: JobMark) -> dict[str, CheckpointRef]:
    """The models to write before a deleted job's checkpoints go.

    The server takes no single site's word for a later model, and has not heard the sites that were away.
    """
    if request.known is None or not _is_ahead(mark, request.known):
        return request.unsaved
    newest = await _newest_unwritten(request.job, site, directory, mark, _written_models(directory))
    return request.unsaved | ({LAST: newest} if newest else {})


def _is_ahead(mark: JobMark, known: Recall) -> bool:
    return mark.is_beyond(known.line) and known.reopenings <= mark.reopenings


def _written_models(directory: Path) -> dict[str, WrittenModel]:
    written = {}
    for name in MODELS:
        with suppress(Error):
            if receipt := read_receipt(directory, name):
                written[name] = WrittenModel(receipt.view, receipt.round, receipt.digest)
    return written


async def _newest_unwritten(
    job: str, site: str, directory: Path, mark: JobMark, written: dict[str, WrittenModel]
) -> CheckpointRef | None:
    """The site's newest checkpoint that has a model, unless it has written as late a one."""
    if mark.commit is None or mark.at_server:  # the server has its own checkpoint, and a site at most a stray copy
        return None
    latest = max(((model.view, model.round) for model in written.values()), default=(-1, -1))
    # A checkpoint beyond the mark may not have been committed.
    points = [point for point in points_in(directory / RECOVERY, "checkpoint") if latest < point <= mark.commit]
    for point in sorted(points, reverse=True):
        path = directory / RECOVERY / point.file_name("checkpoint")
        try:
            if checkpoint := await asyncio.to_thread(_checkpoint_with_model, path, point, site):
                return checkpoint
        except Error as error:
            log.warning("%s cannot read its checkpoint of round %d: %s", site, point.round, error, job=job)
    return None


def _checkpoint_with_model(path: Path, point: Point, site: str) -> CheckpointRef | None:
    from ...storage.checkpoint_file import contents_of
    from ...tensors.snapshot_file import read_snapshot

    stored = read_snapshot(path)
    contents = contents_of(stored.body)
    return CheckpointRef(*point, contents.digest(stored.digest()), (site,)) if contents.has_model else None
