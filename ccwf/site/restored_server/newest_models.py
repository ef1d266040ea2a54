"""A site's answer to `Recall`: the models of a job that it has, and that a restored server does not know of."""

import asyncio
from contextlib import suppress
from pathlib import Path

from ...errors import Error
from ...logs import log
from ...protocol.messages import CheckpointRef
from ...protocol.requests import Recall, Recollection, WrittenModel
from ...protocol.results import MODELS
from ...storage.receipts import read_receipt
from ...storage.recovery_files import RECOVERY, Point, points_in
from ..unwritten_models import UnwrittenModels
from .marks import JobMark


async def recall(
    request: Recall, site: str, directory: Path, mark: JobMark, unwritten: UnwrittenModels
) -> Recollection:
    """The server is told only what it was told before: rounds, and keyed digests."""
    if mark.commit is None or not mark.is_beyond(request.line) or request.reopenings > mark.reopenings:
        return Recollection(view=mark.view)
    written = {}
    for name in MODELS:
        with suppress(Error):
            if receipt := read_receipt(directory, name):
                written[name] = WrittenModel(receipt.view, receipt.round, receipt.digest)
    if mark.at_server:  # the job can go on from the server's own checkpoint, and a site has at most a stray copy
        return Recollection(mark.view, True, written)
    # A checkpoint beyond the mark may not have been committed.
    points = [point for point in points_in(directory / RECOVERY, "checkpoint") if point <= mark.commit]
    for point in sorted(points, reverse=True):
        if any(point <= (model.view, model.round) for model in written.values()):
            break
        path = directory / RECOVERY / point.file_name("checkpoint")
        try:
            if checkpoint := await asyncio.to_thread(_checkpoint_with_model, path, point, site):
                plan = await unwritten.plan_of(request.job, path, checkpoint)
                return Recollection(mark.view, True, written, checkpoint, plan.result_sites)
        except Error as error:
            log.warning("%s cannot offer its checkpoint of round %d: %s", site, point.round, error, job=request.job)
    return Recollection(mark.view, True, written)


def _checkpoint_with_model(path: Path, point: Point, site: str) -> CheckpointRef | None:
    from ...storage.checkpoint_file import contents_of
    from ...tensors.snapshot_file import read_snapshot

    stored = read_snapshot(path)
    contents = contents_of(stored.body)
    return CheckpointRef(*point, contents.digest(stored.digest()), (site,)) if contents.has_model else None
