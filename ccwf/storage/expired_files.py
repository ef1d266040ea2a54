"""What `keep_days` removes from a participant's folder of a job: its work, checkpoints and log.

Models, outputs, receipts, the files of `ctx.output`, job.json and the sums' journal stay. So does whatever a result
could still have to be made from. A site needs the job's code for that too, so each daemon removes the code itself.
"""

import os
from pathlib import Path

from ..disk import remove_tree
from ..errors import Error, JobStateError
from ..logs.job_log import LOG_FILES
from ..protocol.results import is_output
from ..tensors.origin import Origin
from .model_copies import has_intact_model
from .receipts import Receipt, read_receipt
from .recovery_files import RECOVERY, STATE, Point, delete, points_in
from .site_files import remove_work

EXPIRED = "expired"  # an empty file in the job's folder, which even a full disk mostly takes
_CHECKPOINT = "checkpoint"


def has_expired(directory: Path) -> bool:
    return os.path.lexists(directory / EXPIRED)


def require_not_expired(directory: Path, refusal: str) -> None:
    """Raise a JobStateError that begins with `refusal`, if the job has expired."""
    if has_expired(directory):
        raise JobStateError(
            f"{refusal}: its code and checkpoints were removed after keep_days. "
            "Submit it anew; --from starts a new job from its model."
        )


def mark_expired(directory: Path) -> None:
    """Note that the job can no longer be resumed. This comes before anything is removed."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / EXPIRED).touch()


def remove_expired(directory: Path, origin: Origin, *, completed: bool) -> bool:
    """Remove all but `code/`, and return whether a model may yet have to be written. It can be repeated after a crash.

    That holds for every job that did not complete, since a result site may fetch the checkpoint from another site.
    """
    delete(directory / name for name in LOG_FILES)
    remove_work(directory)
    recovery = directory / RECOVERY
    written, lost = _receipts_in(directory)
    may_write_model = bool(lost) or not completed
    if not recovery.is_dir():
        return may_write_model
    checkpoints = set(points_in(recovery, _CHECKPOINT))
    # The result sites of a completed job have its models. Of any other, only the server knows which commits they are.
    only_forms = checkpoints & set(map(_commit_of, lost.values()))
    if not completed:
        only_forms |= {point for point in checkpoints if not _is_written(recovery, point, written)}
    kept = {point.file_name(_CHECKPOINT) for point in only_forms}
    if states := points_in(recovery, STATE):
        from .local_tensor_files import holds_local_tensors, rescue_local_tensors

        if may_write_model:  # a whole model would be made from them
            kept |= {point.file_name(STATE) for point in states if holds_local_tensors(directory, point)}
        else:
            rescue_local_tensors(directory, origin)
    _remove_all_but(recovery, kept)
    return may_write_model


def _receipts_in(directory: Path) -> tuple[dict[str, Receipt], dict[str, Receipt]]:
    """The receipts of intact results, and the others, by name. Raises an Error if one is damaged."""
    written: dict[str, Receipt] = {}
    lost: dict[str, Receipt] = {}
    for path in directory.glob("receipts/*.json"):
        if (receipt := read_receipt(directory, path.stem)) is not None:
            (written if has_intact_model(directory, path.stem, receipt) else lost)[path.stem] = receipt
    return written, lost


def _is_written(recovery: Path, point: Point, written: dict[str, Receipt]) -> bool:
    """Whether the checkpoint's model and its output, as far as it has them, are both there as files."""
    names = [name for name, receipt in written.items() if _commit_of(receipt) == point]
    if not names:
        return False
    from ..tensors.snapshot_file import read_snapshot
    from .checkpoint_file import contents_of

    try:
        contents = contents_of(read_snapshot(recovery / point.file_name(_CHECKPOINT)).body)
        lacks_model = contents.has_model and all(map(is_output, names))
    except Error:  # nothing can be made from it
        return True
    return not lacks_model and (not contents.has_output or any(map(is_output, names)))


def _commit_of(receipt: Receipt) -> Point:
    return Point(receipt.view, receipt.round)


def _remove_all_but(recovery: Path, names: set[str]) -> None:
    """The files of the frozen tensors that those files refer to stay as well."""
    if not names:
        remove_tree(recovery)
        return
    from ..tensors.snapshot_file import frozen_files

    kept = names | {part.name for name in names for part in frozen_files(recovery / name)}
    for path in recovery.iterdir():
        if path.is_dir():
            remove_tree(path)
        elif path.name not in kept:
            delete([path])
