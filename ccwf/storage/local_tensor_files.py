"""Finding the local tensors that a site had at a commit, among the states in its recovery folder."""

from collections.abc import Mapping
from pathlib import Path

from ..tensors.local_tensors import LocalTensors, without_local_tensors
from ..tensors.snapshot_file import read_snapshot
from .recovery_files import RECOVERY, STATE, Point, latest_of, line_up_to, points_in


def read_local_tensors(directory: Path, commit: Point, line: Mapping[int, int]) -> LocalTensors | None:
    """Those with which the commit's model was scored, or None if the site has none from that time.

    `directory` is the site's folder of the job, which may be running. `line` maps each view before the commit's to the
    last round that was committed in it.
    """
    point = latest_of(points_in(directory / RECOVERY, STATE), line_up_to(commit, line))
    if point is None:
        return None
    _, local = without_local_tensors(read_snapshot(directory / RECOVERY / point.file_name(STATE)))
    return local
