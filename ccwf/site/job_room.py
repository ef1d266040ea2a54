"""Whether a site's disk has room for a job, which waits until it has."""

from contextlib import suppress
from pathlib import Path

from ..job.links import is_probe
from ..protocol.order import Order
from ..protocol.requests import Readiness
from ..storage.recovery_files import RECOVERY
from ..storage.room import RoomWatch
from .approval.waiting_jobs import WaitingJobs
from .job_records import BUNDLE

_REMEMBERED = 10_000  # sizes of bundles
_UNWRITABLE = "its disk is full, or cannot be written"


class JobRoom:
    """A site's check of its free space, before an attempt at a job begins there.

    The size of a job's model is unknown until the job has run, so the reserve has to cover that.
    """

    def __init__(self, state: Path, watch: RoomWatch) -> None:
        self._jobs = state / "jobs"
        self._waiting = WaitingJobs(state)
        self._watch = watch
        self._bundle_sizes: dict[str, int] = {}  # by job

    def note_offer(self, job: str, bundle_size: int) -> None:
        if len(self._bundle_sizes) >= _REMEMBERED:
            self._bundle_sizes.clear()
        self._bundle_sizes[job] = bundle_size

    def lack(self, order: Order, min_free_mib: int | None) -> Readiness | None:
        """The answer for a job that does not fit, or else None."""
        if is_probe(order):
            return None
        directory = self._jobs / order.job
        size = max(map(_size_of, directory.glob(f"{RECOVERY}/checkpoint-*")), default=0)  # for the next one
        if not (directory / "code").exists():  # the files are kept both packed and unpacked
            packed = _size_of(directory / BUNDLE) or _size_of(self._waiting.bundle_path(order.bundle))
            size += packed or 2 * self._bundle_sizes.get(order.job, 0)
        shortage = self._watch.shortage(size, min_free_mib)
        return None if shortage is None else Readiness("no_room", shortage)

    def after_failed_write(self) -> Readiness:
        """The answer when a write has failed although there is free space, as under a quota. It is soon tried again."""
        self._watch.wait_for(0, _UNWRITABLE)
        return Readiness("no_room", _UNWRITABLE)


def _size_of(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
