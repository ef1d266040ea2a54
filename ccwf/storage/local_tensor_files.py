"""The local tensors among the states in a site's recovery folder, which are their only copy until a model is whole."""

from collections.abc import Mapping
from pathlib import Path

import xxhash

from ..errors import Error
from ..logs import log
from ..protocol.results import LAST
from ..tensors.local_tensors import LocalTensors, without_local_tensors
from ..tensors.model_files import write_model
from ..tensors.origin import Origin
from ..tensors.snapshot_file import read_snapshot
from .receipts import model_path, read_receipt
from .recovery_files import RECOVERY, STATE, Point, latest_of, line_up_to, points_in


def read_local_tensors(directory: Path, commit: Point, line: Mapping[int, int]) -> LocalTensors | None:
    """Those with which the commit's model was scored, or None if the site has none from that time.

    `directory` is the site's folder of the job, which may be running. `line` maps each view before the commit's to the
    last round that was committed in it.
    """
    point = latest_of(points_in(directory / RECOVERY, STATE), line_up_to(commit, line))
    return None if point is None else _local_tensors_at(directory, point)


def holds_local_tensors(directory: Path, point: Point) -> bool:
    """Whether the state of that point does. One that cannot be read may."""
    try:
        return _local_tensors_at(directory, point) is not None
    except Error:
        return True


def rescue_local_tensors(directory: Path, origin: Origin) -> None:
    """Write those that no whole model holds to `models/`, before the recovery folder is deleted.

    A site that was away at the job's end has no whole model, and cannot make one once the checkpoints are gone.
    A file's name has a dot, as no result's name does, so it cannot be downloaded.
    """
    receipt = read_receipt(directory, LAST)
    whole_view = receipt.view if receipt is not None and receipt.whole_sha256 else -1
    seen = set()  # a state is also written when only ctx.state has changed
    for point in sorted(points_in(directory / RECOVERY, STATE)):
        try:
            local = _local_tensors_at(directory, point)
        except Error as error:  # there is nothing to rescue in a damaged file
            log.warning("%s", error, job=origin.job)
            continue
        if local is None:
            continue
        checksum = xxhash.xxh3_128_digest(local.values.data.data)
        if point.view > whole_view and checksum not in seen:
            path = model_path(directory, f"local.view-{point.view}-round-{point.round}")
            write_model(local.values, path, origin._replace(round=point.round))
        seen.add(checksum)


def _local_tensors_at(directory: Path, point: Point) -> LocalTensors | None:
    _, local = without_local_tensors(read_snapshot(directory / RECOVERY / point.file_name(STATE)))
    return local
