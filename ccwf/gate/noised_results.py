"""What a site has released under noise, kept on its disk so that a round that is redone releases the same again."""

import re
from collections.abc import Callable
from pathlib import Path

from ..codec import decode, encode
from ..execution.calls import Call
from ..storage.recovery_files import delete
from ..tensors.packed import pack_arrays
from ..tensors.snapshot_file import SnapshotFile, read_snapshot
from .filtering import Filtered

ROUNDS_KEPT = 2  # a job goes back no further, since a round's commit waits for that of the round before


class NoisedResults:
    """The noised results of a site's latest rounds, one file for each task and round, whatever the view or attempt.

    Whoever saw one update under two draws of noise could average the noise away, and a peer or the server can cause a
    round to be redone. Training again may give slightly other numbers, so a result is found by its round alone.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def once(self, call: Call, run: Callable[[], Filtered]) -> Filtered:
        """What `run` gave when the round's task was first done. It is on the disk before it is returned."""
        path = self._directory / f"w{call.workflow}-r{call.round}-{call.task}{call.result}"
        if path.exists():
            saved = read_snapshot(path)
            return Filtered(saved.models[0].views(), difference=decode(saved.body, bool), changed=True)
        filtered = run()
        if not filtered.changed:  # the filter is for another kind of data, so there is no noise
            return filtered
        SnapshotFile(encode(filtered.difference), [pack_arrays(filtered.tensors)]).write(path)
        delete(other for other in self._directory.iterdir() if _is_outdated(other, call))
        return filtered


def _is_outdated(path: Path, latest: Call) -> bool:
    """Whether the file is of a round that cannot be redone, or was left by a process that was killed as it wrote."""
    found = re.match(r"w(\d+)-r(\d+)-", path.name)
    return found is None or int(found[1]) != latest.workflow or abs(int(found[2]) - latest.round) >= ROUNDS_KEPT
