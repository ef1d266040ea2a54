"""What a site remembers of each job: who ordered what, and which attempts are over."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..codec import decode
from ..disk import remove_tree
from ..errors import ConfigError, DiskFault, Error, ProtocolError
from ..kit.files import KitDocument, load, store
from ..protocol.order import Order
from ..storage.recovery_files import RECOVERY
from ..storage.site_files import remove_work
from ..trust.certificates import Signed, Signer
from .conclusion import Conclusion

RECORD = "job.json"
RUNNING = "running"  # an empty file, which the daemon holds a lock on while the job runs
BUNDLE = "bundle"  # the job's files as they were signed, which its code cannot have changed
FIRST_RELEASE = "0.1.0"
_REMEDY = "Restore it from a backup, or submit the job anew."


class SiteJobRecord(KitDocument, frozen=True, kw_only=True):
    """The contents of a job's job.json at a site. With it the site refuses an order that is played again."""

    order: Signed
    """The order for the latest attempt."""
    submitter: Signer
    finished: bool = False
    """Whether the server has said that this attempt is over."""
    concluded: Conclusion | None = None
    """The latest workflow that has closed in this attempt."""
    outcome: str | None = None
    """The status with which this attempt has ended, if the server has said."""
    time: float | None = None
    """When the site first accepted the job."""
    ended: float | None = None
    """When the site learnt that this attempt is over. `keep_days` counts from then."""
    release: str = FIRST_RELEASE
    """The release that first accepted the job here. The records of 0.1.0 lack this field."""


class SiteJobRecords:
    """The records of all jobs at a site, each in its job's folder. They are read from the disk each time."""

    def __init__(self, directory_of: Callable[[str], Path]) -> None:
        self.directory_of = directory_of

    @staticmethod
    def ids_in(state: Path) -> list[str]:
        """The jobs that have a record in a deployed site's state folder."""
        return sorted(path.parent.name for path in state.glob(f"jobs/*/{RECORD}"))

    def knows(self, job: str) -> bool:
        return os.path.exists(self.directory_of(job) / RECORD)  # noqa: PTH110 (Path's can raise)

    def get(self, job: str) -> SiteJobRecord | None:
        path = self.directory_of(job) / RECORD
        if not path.exists():
            return None
        record = load(path, SiteJobRecord, _REMEDY)
        try:
            decode(record.order.statement, Order)
        except ProtocolError:
            raise ConfigError(f"{path} is damaged. {_REMEDY}") from None
        return record

    def require(self, job: str, site: str = "the site") -> SiteJobRecord:
        if (record := self.get(job)) is None:
            loss = f" Its jobs/{job}/{RECORD} is missing. {_REMEDY}" if self.directory_of(job).is_dir() else ""
            raise Error(f"{site} does not know job {job}.{loss}")
        return record

    def order_of(self, job: str) -> Order:
        order: Order = decode(self.require(job).order.statement, Order)
        return order

    def put(self, job: str, record: SiteJobRecord) -> None:
        """Raises a DiskFault that names no path of the site, so that it may leave."""
        try:
            store(self.directory_of(job) / RECORD, record)
        except ConfigError as error:
            cause = error.__context__.strerror if isinstance(error.__context__, OSError) else "it is not writable"
            raise DiskFault(f"cannot write jobs/{job}/{RECORD}: {cause}") from None

    def clear(self, job: str) -> None:
        """Delete a job's code, work folder and checkpoints.

        The models, the files of `ctx.output` and the log stay, since they are the site's own. So does the record, so
        that the id is never run again.
        """
        for name in (RECOVERY, "code"):
            remove_tree(self.directory_of(job) / name)
        remove_work(self.directory_of(job))
        for name in (BUNDLE, RUNNING):
            with suppress(OSError):
                (self.directory_of(job) / name).unlink()
