"""The control messages of a job, between the server and the sites' daemons.

A daemon passes the server's messages on to its job process, and most of that process's messages on to the server. The
server runs a job process of its own for the job's hooks, and talks to it with these messages too. A *task* is a message
whose `task` number an `Answer` repeats. docs/reference/wire.md lists those that cross the network.
"""

from functools import cached_property
from typing import Annotated, Generic, TypeAlias, TypeVar

from msgspec import Meta, Struct

from ..tables.shapes import TableShape
from ..trust.certificates import Signed
from ..wire.reliable_stream import Segment
from ..workflow.records import Evaluations, Round, StatusReport
from .events import Logged, Notice, Status, Warned
from .order import JobId
from .pieces import Piece
from .plan import Plan
from .results import ResultName

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=2**62)]
CONTROL = "control"  # the channel on which the daemons exchange these messages
FINISHED = "finished"  # the action of a site whose `run` has returned


class CheckpointRef(Struct, frozen=True):
    """The name of a checkpoint, and the sites that hold it. The server knows this much, and never the content."""

    view: int
    round: int
    digest: bytes
    holders: tuple[str, ...]


class Reopening(Struct, frozen=True):
    """That a resume has gone back into a workflow that had ended, and the first round that this gave it."""

    workflow: Count
    round: Count


class _Message(Struct, frozen=True, tag=True):
    """The base of the control messages. Each is tagged with the name of its class."""


class StateSaved(_Message, frozen=True, tag="StateSaved"):  # ledgers hold this tag
    """A site tells the server that it has written its `ctx.state`. A later `View` names it as the one to load."""

    view: Count
    round: Count
    attempt: Count


class Renewed(_Message, frozen=True):
    """A daemon gives the server, and its own job process, that process's card under a renewed certificate."""

    card: Signed


# Down: from the server.


class Deploy(_Message, frozen=True):
    """The server asks a site's daemon to run the job of this signed `Order`. It is the first message of a session."""

    order: Signed
    restart: bool = False
    """Whether a job process that is still running must make way for a new one. If not, it goes on."""


class Configure(_Message, frozen=True):
    """The server gives a job process the config task of a workflow. The `Answer` says that the process is ready.

    The server's own process gets it first, and answers with what `prepare_config` returns. That is the sites' `extra`.
    """

    task: int
    name: str
    plan: Plan
    extra: bytes = b""


class View(_Message, frozen=True, dict=True):
    """The server tells all job processes which sites are live in a workflow, and which commits to go on from.

    Each process drops the work of the view before. The numbers of views rise through the whole job.
    """

    number: int
    workflow: Annotated[int, Meta(ge=0)]
    live: tuple[str, ...]
    checkpoint: CheckpointRef | None
    """The workflow's latest commit, if it has one and the view is not `closing`."""
    results: dict[ResultName, CheckpointRef]
    """The job's results so far. A closing view has only those that this workflow has produced."""
    closing: bool
    """Whether this view ends the workflow. Nothing runs in it: the result sites fetch and write the results."""
    line: dict[int, int]
    """The last round that was committed in each earlier view. Work beyond it does not count."""
    needed: tuple[tuple[int, int], ...]
    """The view and round of each checkpoint that its holders must keep."""
    cards: dict[str, Signed] = {}
    """The signed public keys of each job process."""
    states: dict[str, StateSaved] = {}
    """For each live site that keeps a `ctx.state`, the last that it wrote in committed work."""
    stopping: bool = False
    """Whether the next commit of a model is to be final, as after a `Stop`."""
    ends: tuple[tuple[int, int], ...] = ()
    """The view and round of each ended workflow's last commit. The sites keep their `ctx.state` of then."""
    reopened: tuple[Reopening, ...] = ()
    """Each time that the job has gone back to one of those, in order."""

    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(self.live)

    def checkpoints(self) -> list[CheckpointRef]:
        """Each checkpoint that the view names, once."""
        return list(dict.fromkeys(filter(None, (self.checkpoint, *self.results.values()))))


class Start(_Message, frozen=True):
    """The server gives the starting site the start task of a view. With `task` 0, it starts its own `sub_flow`."""

    task: int
    name: str
    view: int


class Recorded(_Message, frozen=True):
    """The server tells the live sites and its own job process that it has stored the view's commits up to `round`.

    Of the checkpoints so far, they may now delete all but those that are `needed`.
    """

    view: int
    round: int
    needed: tuple[tuple[int, int], ...]


class StateNoted(_Message, frozen=True):
    """The server answers a site's first `StateSaved` in a view. Any later commit is stored with that note."""

    view: int


class Stop(_Message, frozen=True):
    """The server tells all job processes that the next commit of a model in this view is to be final."""

    view: int


class End(_Message, frozen=True):
    """The server tells the participants and its own job process that a workflow is over. Their daemons answer."""

    task: int
    workflow: int


class Close(_Message, frozen=True):
    """The server tells a daemon that the job is over, so that it stops the job process. It replies with `Closed`."""

    status: Status | None = None
    """How the job has ended, for the site's owner."""


class Pause(_Message, frozen=True):
    """The server tells a daemon that the job waits for sites. It is the first message of a session.

    The job process stops its work and stays, unless another job needs its slot. A later `Deploy` goes on with the job.
    """


class Redial(_Message, frozen=True):
    """A site's daemon tells its job process to connect to the server again, as its own connection has gone silent."""


class Hook(_Message, frozen=True):
    """The server has its own job process call the hook `name` about `site`. The `Answer` has the verdict."""

    task: int
    name: str
    site: str
    data: bytes = b""


class Observe(_Message, frozen=True):
    """The server tells its own job process that a site's status has changed, for `is_sub_flow_done` to see."""

    site: str
    status: StatusReport


Down: TypeAlias = (
    Deploy
    | Configure
    | View
    | Start
    | Recorded
    | StateNoted
    | Stop
    | End
    | Close
    | Pause
    | Redial
    | Renewed
    | Hook
    | Observe
)


# Up: to the server.


class Joined(_Message, frozen=True):
    """A daemon gives the server the public keys of its job process, which each `View` passes on to the others."""

    card: Signed


class Planned(_Message, frozen=True):
    """The server's job process tells the server the plans of the job's workflows, once it has loaded the job."""

    plans: tuple[Plan, ...]


class Answer(_Message, frozen=True):
    """A job process or its daemon replies to the server's task of that number. A hook's verdict is `accepted`."""

    task: int
    error: str | None = None
    data: bytes = b""
    accepted: bool = True


class Report(_Message, frozen=True):
    """A daemon tells the server what its job process is doing: on each change, and unchanged as a heartbeat."""

    workflow: int
    view: int
    status: StatusReport
    working: bool = False
    """False while the process only waits for others, or has finished."""
    blame: str | None = None
    """The site that caused `status.error`, if it is another."""
    files: dict[ResultName, str] = {}
    """With `all_done`, the keyed digest of each result's file that was written."""
    silent: list[str] = []
    """While the process waits in a shared round, the peers that do not answer it."""
    unfit: bool = False
    """Whether `status.error` is one that a tolerant workflow outlives, by going on without this site."""
    frozen: bool = False
    """Whether the job process has stopped running, as when it is suspended or its machine is swapping."""
    blocked: bool = False
    """Whether its event loop has stopped, so that `status` may be out of date. A workflow may cause that, or a disk."""

    @property
    def action(self) -> str:
        """What the site is doing, for people."""
        halt = "frozen while " if self.frozen else "blocked while " if self.blocked else ""
        return halt + self.status.action


class Commit(_Message, frozen=True):
    """A job process asks the server to record a round, once its checkpoint is on the disks of itself and `second`."""

    view: int
    round: Count
    has_model: bool
    final: bool
    record: Round | None = None
    evaluations: Evaluations | None = None
    digest: Annotated[bytes, Meta(max_length=64)] = b""
    second: str = ""
    stopped: bool = False
    """Whether it is final only because of a `Stop`."""
    has_output: bool = False

    def __post_init__(self) -> None:
        """Refuse a score whose AUC is not pooled, since no report could give its value."""
        sets = (scores for record in (self.record, self.evaluations) if record for scores in record._score_sets())
        parts = (part for scores in sets for score in scores.values() for part in score.pooled.values())
        if any(part.kind == "auc" and part.overall is None for part in parts):
            raise ValueError("a committed score holds an AUC that is not pooled")


class Copied(_Message, frozen=True):
    """A job process tells the server that it now holds that checkpoint too, in place of a holder that was lost."""

    view: int
    round: int


class Died(_Message, frozen=True):
    """A daemon tells the server that its job process is gone, or never started.

    A process that was `killed` by a signal may be started again. `refused` means that the site will not run the job,
    and `by_owner` that its owner has decided so. `unfit` means that its machine cannot run it now, as with a full disk.
    """

    reason: str
    round: int | None = None
    killed: bool = False
    refused: bool = False
    by_owner: bool = False
    unfit: bool = False


class Logs(_Message, frozen=True):
    """A daemon sends the server a batch of values from `ctx.log`, for the job's result."""

    values: list[Logged]


class Paused(_Message, frozen=True):
    """A daemon's reply to `Pause`, by which the server knows that the site is there."""


class Closed(_Message, frozen=True):
    """A daemon tells the server that its job process has stopped. It is the reply to `Close`."""


Up: TypeAlias = (
    Joined
    | Renewed
    | Planned
    | Answer
    | Report
    | Commit
    | Piece
    | Copied
    | StateSaved
    | Logs
    | Notice
    | Warned
    | TableShape
    | Died
    | Paused
    | Closed
)


# From a job process to its daemon, which turns these into reports.


class Activity(_Message, frozen=True):
    """A job process tells its daemon what it is doing now, for the next `Report`."""

    view: int
    action: str
    round: int | None
    working: bool
    silent: list[str] = []


class Progressed(_Message, frozen=True):
    """A job process tells its daemon that the job's code is logging values, which the gate holds back for now."""


class Pulse(_Message, frozen=True):
    """A job process shows its daemon, every few seconds, that it is running."""

    sent: int = 0
    """The bytes that it has sent to other participants so far."""
    received: int = 0


class Frozen(_Message, frozen=True):
    """What runs a job process tells its reporter that the process has stopped running, or that it runs again."""

    frozen: bool


class Blocked(_Message, frozen=True):
    """A job process tells its daemon that its event loop has not run for a while, or that it runs again."""

    blocked: bool


class Failed(_Message, frozen=True):
    """A job process tells its daemon of an error. `blame` names another site that caused it.

    It fails the job, unless it only makes this site `unfit` for a tolerant workflow.
    """

    message: str
    round: int | None = None
    blame: str | None = None
    unfit: bool = False


class Done(_Message, frozen=True):
    """A job process tells its daemon that it has finished the workflow.

    A site says so in a closing view, with the keyed digest of each file that it wrote. The server's process says so
    when `is_sub_flow_done` has returned True.
    """

    view: int
    files: dict[ResultName, str]


class LogLine(_Message, frozen=True):
    """A child process sends its daemon an entry for the job's log, which only the daemon writes."""

    level: int
    event: str
    fields: dict[str, str | int | float | bool | None] = {}


FromCode: TypeAlias = Logged | Warned | TableShape
"""What the job's code causes to be sent while a task runs."""
FromJobProcess: TypeAlias = (
    Planned
    | Answer
    | Commit
    | Copied
    | StateSaved
    | Logged
    | Notice
    | Warned
    | TableShape
    | Activity
    | Progressed
    | Pulse
    | Frozen
    | Blocked
    | Failed
    | Done
    | Died
    | LogLine
)


class Envelope(Struct, Generic[T], frozen=True):
    """The frame that the server and a site's daemon exchange on a control connection: one segment of a job's stream.

    Without a segment, a site says that it does not know the session, and the server that the job is over.
    """

    job: JobId
    session: Count
    boot: Count
    """Tells one run of the site's daemon from the next. The server sends 0 until it has heard it."""
    segment: Segment[T] | None
