"""What admins and sites ask of the server, what the server asks of a site, and the replies.

`RETURNS` has the type of each request's reply. A request that is not listed there gets an empty one.
"""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, structs

from ..trust.certificates import Signed
from .events import Failure, ModelFile, SiteActive, Status
from .messages import CheckpointRef, Count
from .order import Digest, JobId
from .results import ResultName

CALLS = "calls"  # the channel; an admin adds a suffix, so that one kit can have many connections
TRIAL = "trial"  # the channel on which a site's owner tries the route, beside the daemon's connections
PIECE = 2**20  # bytes of a bundle, log or model in one reply
MAX_REASON = 2000  # characters of why a site is not ready for a job
Name = Annotated[str, Meta(max_length=255)]


class JobInfo(Struct, frozen=True, kw_only=True):
    """What the server tells an admin about one job."""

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
    """The last round that was committed."""
    waiting_for: dict[str, str]
    """For a job in the queue, the sites that keep it from starting or going on, and why."""
    delayed_by: dict[str, str] = {}
    """For a job that runs, whom it waits for and why, unless its rounds simply go on."""
    error: Failure | None
    simulated: bool = False


class SiteJob(Struct, frozen=True):
    """What a site is doing in one job, as of its latest report."""

    job_id: str
    round: int | None
    action: str
    seconds_since_report: float | None


class SiteInfo(Struct, frozen=True, kw_only=True):
    """What the server tells an admin about one site."""

    name: str
    org: str
    state: str
    """`connected`, `not connected`, `needs an upgrade`, `needs a newer server`, `disabled` or `expired`."""
    version: str | None
    max_jobs: int | None
    certificate_expires: float
    jobs: list[SiteJob]
    drained: bool = False
    """Whether its owner has it take no new jobs, as the site last said."""
    connected_since: float | None = None
    """When a site that is connected last came, or came back."""
    away_since: float | None = None
    """When a site that is not connected was last heard, if it ever was."""
    address: str | None = None
    """The host:port from which a connected site has dialled."""
    standbys: tuple[str, ...] = ()
    """The addresses of further daemons that run with its kit, and are kept out."""


class Overview(Struct, frozen=True, kw_only=True):
    """What the server tells an admin about itself, its open jobs and its sites."""

    server: str
    version: str
    start_time: float
    jobs: list[JobInfo]
    """The jobs that are queued or running, if they were asked for."""
    sites: list[SiteInfo]
    simulated: int = 0
    """The N of `--simulate`, or 0 if the sites are real."""


class Page(Struct, frozen=True):
    """A stretch of a job's events, which the server sends an admin, with what the sites are doing now."""

    events: list[Raw]
    next: int
    """The `after` with which to ask for the following page."""
    finished: bool
    """Whether the job is over, and there are no events beyond these."""
    activity: list[SiteActive]
    tick: int
    """A count of the changes to the job's events and activity."""
    whole: bool = True
    """Whether there are no events beyond these for now."""


class AuditEntry(Struct, frozen=True):
    """One line of the server's audit trail: who did or tried what, and how that ended."""

    time: float
    who: str
    action: str
    target: str
    outcome: str


class ModelOffer(Struct, frozen=True):
    """The server's word to an admin that a model can be downloaded, and from which sites."""

    file: ModelFile
    checkpoint: CheckpointRef | None
    """The commit that a site makes the file from, if the job has not written it."""


class SealedPiece(Struct, frozen=True):
    """Part of a download, which its holder has sealed for the one who asked. The server cannot open a site's."""

    header: bytes
    body: bytes


class WrittenModel(Struct, frozen=True):
    """A site's file of a result: the commit that it was made from, and its keyed digest."""

    view: Count
    round: Count
    digest: Digest


class Recollection(Struct, frozen=True):
    """The reply to `Recall`. All but `view` is left out unless the site knows a commit that the server does not."""

    view: Annotated[int, Meta(ge=0, le=2**31)]
    """The latest that the site has taken."""
    is_ahead: bool = False
    written: dict[ResultName, WrittenModel] = {}
    checkpoint: CheckpointRef | None = None
    """Its latest committed one with a model, if that is newer than those files."""
    result_sites: tuple[Name, ...] = ()
    """Those of the workflow that committed it."""


class Readiness(Struct, frozen=True):
    """A site's answer to the offer of a job. Unless it is `ready`, the `reason` is for the job's submitter.

    `waiting`, `no_room` and `fetching` leave the job in the queue; the last passes by itself. `refused` is the word of
    the site's policy, and `rejected` that of its owner.
    """

    state: Literal["ready", "waiting", "no_room", "fetching", "refused", "rejected"]
    reason: Annotated[str, Meta(max_length=MAX_REASON)] = ""


class _Request(Struct, frozen=True, tag=True):
    """The base of the requests. Each is tagged with the name of its class."""


# From an admin to the server. A `job` that is a `Name` may be just the beginning of an id.


class GetOverview(_Request, frozen=True):
    """An admin asks the server for an `Overview`."""

    with_jobs: bool = False
    """Whether to list the open jobs, of which there may be thousands."""


class Upload(_Request, frozen=True):
    """An admin sends the server part of a job's bundle. The reply is how many bytes of it the server has now."""

    digest: Digest
    size: Count
    offset: Count
    data: Annotated[bytes, Meta(max_length=PIECE)]


class Submit(_Request, frozen=True):
    """An admin asks the server to queue a job. An order with the next `attempt` of an existing job resumes it."""

    order: Signed


class ListJobs(_Request, frozen=True):
    """An admin asks the server for the `JobInfo` of the matching jobs, newest first."""

    name_prefix: Name
    id_prefix: Name
    limit: Annotated[int, Meta(ge=0, le=1000)]
    before: float | None = None
    statuses: Annotated[tuple[Status, ...], Meta(max_length=len(Status))] = ()
    """If there are any, only jobs with one of them match."""


class GetJob(_Request, frozen=True):
    """An admin asks the server for a job's `JobInfo` and its signed order."""

    job: Name


class GetEvents(_Request, frozen=True):
    """An admin asks the server for the `Page` of a job's events that follows `after`.

    With the `tick` of the latest page, the server waits a while for something new before it replies.
    """

    job: Name
    after: Count
    tick: int | None = None


class GetModels(_Request, frozen=True):
    """An admin asks the server for a `ModelOffer` for each result that the job has by now."""

    job: Name


class Abort(_Request, frozen=True):
    """An admin asks the server to stop a job that is queued or running."""

    job: Name


class StopTraining(_Request, frozen=True):
    """An admin asks the server to end the training of a queued or running job at its next commit."""

    job: Name


class Delete(_Request, frozen=True):
    """An admin asks the server to delete a job that has ended."""

    job: Name


class SetDisabled(_Request, frozen=True):
    """An admin asks the server to shut a site out, or to let it in again."""

    site: Name
    disabled: bool


class GetAudit(_Request, frozen=True):
    """An admin asks the server for the latest entries of its audit trail, as `AuditEntry`s, oldest first."""

    limit: Annotated[int, Meta(ge=0, le=10_000)]


# From an admin, and passed on to `site` unless that is the server.


class Shutdown(_Request, frozen=True):
    """An admin asks a site's daemon, or the server, to stop."""

    site: Name


class GetLog(_Request, frozen=True):
    """An admin asks a site, or the server, for the end of its log of a job, as text."""

    site: Name
    job: Name


class GetMachine(_Request, frozen=True):
    """An admin asks a site, or the server, for facts about its machine."""

    site: Name
    detailed: bool = False


class MachineFacts(Struct, frozen=True, kw_only=True):
    """The reply to `GetMachine`. Sizes are in bytes."""

    ccwf: str
    python: str
    system: str
    cpus: int
    load: float | None
    memory_total: int
    memory_available: int | None
    disk_free: int | None
    gpus: list[str] | UnsetType | None = UNSET
    """This and `packages` are set only in a detailed reply, and are None if they could not be listed."""
    packages: dict[str, str] | Literal["withheld"] | UnsetType | None = UNSET
    """They are withheld unless the site's policy has `share_packages`."""

    def without_use(self) -> "MachineFacts":
        """The facts but for those that follow the size of a running job's data."""
        return structs.replace(self, load=None, memory_available=None, disk_free=None)


class OpenModel(_Request, frozen=True):
    """An admin begins a download from a site. The reply is the model's sealed `Receipt`, once the site has the file."""

    site: Name
    job: Name
    card: Signed
    which: ResultName
    checkpoint: CheckpointRef | None
    keep: bool = False
    """Whether a new job is to start from the model. The site then keeps it as it is now, and no download follows."""


class ReadModel(_Request, frozen=True):
    """An admin asks a site for a piece of a model's file, sealed so that only the holder of `card` can open it."""

    site: Name
    job: Name
    card: Signed
    which: ResultName
    offset: Count
    checkpoint: CheckpointRef | None = None


class ReadFile(_Request, frozen=True):
    """An admin asks a site for a piece of a file that the job wrote with `ctx.output`, sealed as a model's is."""

    site: Name
    job: Name
    card: Signed
    number: Count
    """0 for the list of the files, with which a download begins, and from 1 on the files in that list."""
    offset: Count


class Confirm(_Request, frozen=True):
    """An admin asks a site for its signed `Confirmation` of the order that it has accepted for the job."""

    site: Name
    job: JobId


# From a site.


class Present(_Request, frozen=True):
    """A site that has connected tells the server its release, and how many jobs it runs at once."""

    version: Annotated[str, Meta(pattern=r"\A[!-~]{1,64}\Z")]
    max_jobs: Annotated[int, Meta(ge=1)]
    waiting: Annotated[tuple[JobId, ...], Meta(max_length=10_000)] = ()
    """The jobs that wait at the site or whose end it may have missed. The server withdraws those that have ended."""
    drained: bool = False


class Reconsider(_Request, frozen=True):
    """A site asks the server to offer it these jobs again, or with None all, since its answers may have changed."""

    jobs: tuple[JobId, ...] | None
    drained: bool
    """Whether its owner has it take no new jobs now. Admins are shown that even if no job waits."""


class ReadBundle(_Request, frozen=True):
    """A site or an admin asks the server for a piece of a job's bundle. The piece is empty at the bundle's end."""

    job: JobId
    offset: Count


class ReadCheckpoint(_Request, frozen=True):
    """A result site asks for a sealed piece of a checkpoint that it lacks. The server passes it on to the holder."""

    site: Name
    job: JobId
    card: Signed
    checkpoint: CheckpointRef
    offset: Count
    part: Count = 0
    """0 for the checkpoint's own file, and from 1 on its frozen parts, whose digests the server must not see."""


class OpenStart(_Request, frozen=True):
    """A site asks the holder `site` for the sealed `Receipt` of the model of `job` that the new job's `order` names."""

    site: Name
    job: JobId
    order: Signed
    card: Signed


class ReadStart(_Request, frozen=True):
    """A site asks for a sealed piece of that model. The server passes both requests on."""

    site: Name
    job: JobId
    order: Signed
    card: Signed
    offset: Count


# From the server alone.


class Offer(_Request, frozen=True):
    """The server asks a site whether it would run a job that is queued or running. The reply is a `Readiness`."""

    job: JobId
    order: Signed
    bundle_size: Annotated[int, Meta(ge=0, le=2**40)] = 0
    """In bytes, for the site's check of its free space."""


class Withdraw(_Request, frozen=True):
    """The server tells a site that a job which it has offered has ended, and so waits no longer."""

    job: JobId


class Recall(_Request, frozen=True):
    """The server asks a site whether an ended job went on beyond the `line` of its ledger, which may be a backup's."""

    job: JobId
    line: dict[int, int]
    reopenings: int = 0
    """How many the ledger has. One that the site has not heard of may have shortened the line."""


class SaveModel(_Request, frozen=True):
    """The server asks a result site to write this model, since the job has ended without writing it."""

    job: JobId
    which: ResultName
    checkpoint: CheckpointRef


class Forget(_Request, frozen=True):
    """The server tells a site that a job was deleted, so that it can remove the job's checkpoints."""

    job: JobId
    unsaved: dict[ResultName, CheckpointRef] = {}
    """The models that no result site has written. Whoever holds their checkpoints writes them first."""
    known: Recall | None = None
    """How far the server knew the job to have come. A site that has come further keeps its checkpoints."""


ForMachine: TypeAlias = Shutdown | GetLog | GetMachine | Confirm | OpenModel | ReadModel | ReadFile
FromAdmin: TypeAlias = (
    GetOverview
    | Upload
    | Submit
    | ListJobs
    | GetJob
    | GetEvents
    | GetModels
    | ReadBundle
    | Abort
    | StopTraining
    | Delete
    | SetDisabled
    | GetAudit
    | ForMachine
)
FromSite: TypeAlias = Present | Reconsider | ReadBundle | ReadCheckpoint | OpenStart | ReadStart
ToSite: TypeAlias = ForMachine | ReadCheckpoint | OpenStart | ReadStart | Offer | Withdraw | Recall | SaveModel | Forget
STOPPABLE = (
    GetEvents,
    GetLog,
    GetMachine,
    Confirm,
    OpenModel,
    ReadModel,
    ReadFile,
    ReadCheckpoint,
    OpenStart,
    ReadStart,
)
"""The requests for which the server only waits, on a job or on a site. It drops one that its asker has given up."""
RETURNS: dict[type[_Request], Any] = {
    GetOverview: Overview,
    Upload: int,
    ListJobs: list[JobInfo],
    GetJob: tuple[JobInfo, Signed],
    GetEvents: Page,
    GetAudit: list[AuditEntry],
    GetLog: str,
    GetMachine: MachineFacts,
    GetModels: dict[ResultName, ModelOffer],
    OpenModel: SealedPiece,
    ReadModel: SealedPiece,
    ReadFile: SealedPiece,
    ReadCheckpoint: SealedPiece,
    OpenStart: SealedPiece,
    ReadStart: SealedPiece,
    Confirm: Signed,
    ReadBundle: bytes,
    Offer: Readiness,
    Recall: Recollection,
}
