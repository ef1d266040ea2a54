"""What admins and sites ask of the server, and what the server asks of a site. Each names what it returns."""

from typing import Annotated, Any, TypeAlias

from msgspec import Meta, Raw, Struct

from ..trust.certificates import Signed
from .events import Failure, ModelFile, SiteActive, Status
from .messages import CheckpointRef, Count
from .order import Digest, JobId
from .results import ResultName

CALLS = "calls"  # the channel; an admin adds a suffix, so that one kit can have many connections
PIECE = 2**20  # bytes of a bundle, log or model in one reply
Name = Annotated[str, Meta(max_length=255)]


class JobInfo(Struct, frozen=True, kw_only=True):
    job_id: JobId
    job_name: str
    status: Status
    submitter: str
    submitter_org: str
    submit_time: float
    start_time: float | None
    end_time: float | None
    sites: tuple[str, ...]
    bundle: str
    attempt: int
    workflow: str | None
    round: int | None
    """The last one that was committed."""
    waiting_for: dict[str, str]
    error: Failure | None
    simulated: bool = False


class SiteJob(Struct, frozen=True):
    job_id: str
    round: int | None
    action: str
    seconds_since_report: float | None


class SiteInfo(Struct, frozen=True, kw_only=True):
    name: str
    org: str
    state: str
    """`connected`, `not connected`, `needs an upgrade`, `needs a newer server`, `disabled` or `expired`."""
    version: str | None
    max_jobs: int | None
    certificate_expires: float
    jobs: list[SiteJob]


class Overview(Struct, frozen=True, kw_only=True):
    server: str
    version: str
    start_time: float
    jobs: list[JobInfo]
    """Those that are queued or running."""
    sites: list[SiteInfo]
    simulated: int = 0
    """The N of `--simulate`, or 0 if the sites are real."""


class Page(Struct, frozen=True):
    events: list[Raw]
    next: int
    finished: bool
    """The job is over, and there are no events beyond these."""
    activity: list[SiteActive]
    tick: int
    whole: bool = True
    """There are no events beyond these for now."""


class AuditEntry(Struct, frozen=True):
    time: float
    who: str
    action: str
    target: str
    outcome: str


class ModelOffer(Struct, frozen=True):
    """A model that can be downloaded."""

    file: ModelFile
    checkpoint: CheckpointRef | None
    """The commit that a site makes the file from, if the job has not written it."""


class SealedPiece(Struct, frozen=True):
    header: bytes
    body: bytes


class _Request(Struct, frozen=True, tag=True):
    pass


# From an admin.


class GetOverview(_Request, frozen=True):
    """Overview."""


class Upload(_Request, frozen=True):
    """How many bytes of the bundle the server has now."""

    digest: Digest
    size: Count
    offset: Count
    data: Annotated[bytes, Meta(max_length=PIECE)]


class Submit(_Request, frozen=True):
    """Nothing. An order for a job that exists, with the next attempt, resumes it."""

    order: Signed


class ListJobs(_Request, frozen=True):
    """A list of JobInfo, newest first."""

    name_prefix: Name
    id_prefix: Name
    limit: Annotated[int, Meta(ge=0, le=1000)]
    before: float | None = None


class GetJob(_Request, frozen=True):
    """JobInfo and the signed order. Here and below, `job` may be the beginning of an id."""

    job: Name


class GetEvents(_Request, frozen=True):
    """Page. With a `tick`, the reply waits a while for something newer than the page that had it."""

    job: Name
    after: Count
    tick: int | None = None


class GetModels(_Request, frozen=True):
    """A ModelOffer for each result that the job has by now."""

    job: Name


class Abort(_Request, frozen=True):
    job: Name


class Delete(_Request, frozen=True):
    job: Name


class SetDisabled(_Request, frozen=True):
    site: Name
    disabled: bool


class GetAudit(_Request, frozen=True):
    """A list of AuditEntry, oldest first."""

    limit: Annotated[int, Meta(ge=0, le=10_000)]


# From an admin, and passed on to `site` unless that is the server.


class Shutdown(_Request, frozen=True):
    site: Name


class GetLog(_Request, frozen=True):
    """The end of the log, as text."""

    site: Name
    job: Name


class GetMachine(_Request, frozen=True):
    """A dict of facts about the machine."""

    site: Name


class OpenModel(_Request, frozen=True):
    """SealedPiece with the site's `Receipt` for the model, once the site has the file."""

    site: Name
    job: Name
    card: Signed
    which: ResultName
    checkpoint: CheckpointRef | None


class ReadModel(_Request, frozen=True):
    """SealedPiece, which only the holder of `card` opens."""

    site: Name
    job: Name
    card: Signed
    which: ResultName
    offset: Count
    checkpoint: CheckpointRef | None = None


class Confirm(_Request, frozen=True):
    """The site's signed `Confirmation` of the order that it has accepted for the job."""

    site: Name
    job: JobId


# From a site.


class Present(_Request, frozen=True):
    """Nothing."""

    version: Annotated[str, Meta(pattern=r"\A[!-~]{1,64}\Z")]
    max_jobs: Annotated[int, Meta(ge=1)]


class ReadBundle(_Request, frozen=True):
    """A piece of the bundle, which is empty at its end."""

    job: JobId
    offset: Count


class ReadCheckpoint(_Request, frozen=True):
    """SealedPiece, for a result site that lacks the checkpoint. It is passed on to `site`, which holds it."""

    site: Name
    job: JobId
    card: Signed
    checkpoint: CheckpointRef
    offset: Count


# From the server alone.


class SaveModel(_Request, frozen=True):
    """Nothing. The job has ended without writing its models, so a result site is to write this one."""

    job: JobId
    which: ResultName
    checkpoint: CheckpointRef


class Forget(_Request, frozen=True):
    """Nothing. The job was deleted, so its checkpoints can go."""

    job: JobId
    unsaved: dict[ResultName, CheckpointRef] = {}
    """The models that no result site has written. Whoever holds their checkpoints writes them first."""


ForMachine: TypeAlias = Shutdown | GetLog | GetMachine | Confirm | OpenModel | ReadModel
FromAdmin: TypeAlias = (
    GetOverview
    | Upload
    | Submit
    | ListJobs
    | GetJob
    | GetEvents
    | GetModels
    | Abort
    | Delete
    | SetDisabled
    | GetAudit
    | ForMachine
)
FromSite: TypeAlias = Present | ReadBundle | ReadCheckpoint
ToSite: TypeAlias = ForMachine | ReadCheckpoint | SaveModel | Forget
RETURNS: dict[type[_Request], Any] = {
    GetOverview: Overview,
    Upload: int,
    ListJobs: list[JobInfo],
    GetJob: tuple[JobInfo, Signed],
    GetEvents: Page,
    GetAudit: list[AuditEntry],
    GetLog: str,
    GetMachine: dict[str, str | int | float],
    GetModels: dict[ResultName, ModelOffer],
    OpenModel: SealedPiece,
    ReadModel: SealedPiece,
    ReadCheckpoint: SealedPiece,
    Confirm: Signed,
    ReadBundle: bytes,
}
