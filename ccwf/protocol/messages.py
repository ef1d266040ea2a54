"""The control messages of a job: between the server and a site's daemon, and between a daemon and its job process."""

from functools import cached_property
from typing import Annotated, Generic, TypeAlias, TypeVar

from msgspec import Meta, Struct

from ..tables.shapes import TableShape
from ..trust.certificates import Signed
from ..wire.reliable_stream import Segment
from ..workflow.records import Evaluations, Round, StatusReport
from .events import Logged, Notice, Warned
from .order import JobId
from .pieces import Piece
from .plan import Plan
from .results import ResultName

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=2**62)]
CONTROL = "control"  # the channel of the daemons
FINISHED = "finished"  # the action of a site whose `run` has returned


class CheckpointRef(Struct, frozen=True):
    """Where a checkpoint is. The server knows this much, and never its content."""

    view: int
    round: int
    digest: bytes
    holders: tuple[str, ...]


class _Message(Struct, frozen=True, tag=True):
    pass


class StateSaved(_Message, frozen=True, tag="StateSaved"):  # ledgers hold this tag
    """A site has written its `ctx.state`. It tells the server so, and a later view tells it back."""

    view: Count
    round: Count
    attempt: Count


# From the server.


class Deploy(_Message, frozen=True):
    order: Signed


class Configure(_Message, frozen=True):
    task: int
    name: str
    plan: Plan
    extra: bytes = b""


class View(_Message, frozen=True, dict=True):
    """The live participants of a workflow, and the commits to go on from. Numbers rise through the whole job."""

    number: int
    workflow: Annotated[int, Meta(ge=0)]
    live: tuple[str, ...]
    checkpoint: CheckpointRef | None
    results: dict[ResultName, CheckpointRef]
    """The job's results so far. A closing view has only those that this workflow has produced."""
    closing: bool
    """In a workflow's last view nothing runs: the result sites fetch and write its models."""
    line: dict[int, int]
    needed: tuple[tuple[int, int], ...]
    cards: dict[str, Signed] = {}
    states: dict[str, StateSaved] = {}
    """For each live site that keeps a `ctx.state`, the last that it wrote in committed work."""

    @cached_property
    def members(self) -> frozenset[str]:
        return frozenset(self.live)

    def checkpoints(self) -> list[CheckpointRef]:
        """Each checkpoint that the view names, once."""
        return list(dict.fromkeys(filter(None, (self.checkpoint, *self.results.values()))))


class Start(_Message, frozen=True):
    task: int
    name: str
    view: int


class Recorded(_Message, frozen=True):
    """The server has stored the commits up to `round`. Of the checkpoints so far, only those `needed` must stay."""

    view: int
    round: int
    needed: tuple[tuple[int, int], ...]


class End(_Message, frozen=True):
    task: int
    workflow: int


class Close(_Message, frozen=True):
    pass


class Redial(_Message, frozen=True):
    """From a daemon to its job process: the link to the server has died in silence."""


class Hook(_Message, frozen=True):
    """To the server's own job process: call the controller's hook of that name."""

    task: int
    name: str
    site: str
    data: bytes = b""


class Observe(_Message, frozen=True):
    """To the server's own job process: a report has changed."""

    site: str
    status: StatusReport


Down: TypeAlias = Deploy | Configure | View | Start | Recorded | End | Close | Redial | Hook | Observe


# To the server.


class Joined(_Message, frozen=True):
    card: Signed


class Planned(_Message, frozen=True):
    plans: tuple[Plan, ...]


class Answer(_Message, frozen=True):
    task: int
    error: str | None = None
    data: bytes = b""
    accepted: bool = True


class Report(_Message, frozen=True):
    workflow: int
    view: int
    status: StatusReport
    working: bool = False
    blame: str | None = None
    """The site that caused `status.error`, if it is another."""
    files: dict[ResultName, str] = {}
    """With `all_done`, the keyed digest of each model file that was written."""


class Commit(_Message, frozen=True):
    """Sent once the checkpoint is on the disks of the sender and of `second`."""

    view: int
    round: Count
    has_model: bool
    final: bool
    record: Round | None = None
    evaluations: Evaluations | None = None
    digest: Annotated[bytes, Meta(max_length=64)] = b""
    second: str = ""


class Copied(_Message, frozen=True):
    """The sender now holds that checkpoint too."""

    view: int
    round: int


class Died(_Message, frozen=True):
    """The job process is gone or never started. One that was `killed` by a signal may be started again."""

    reason: str
    round: int | None = None
    killed: bool = False
    refused: bool = False


class Logs(_Message, frozen=True):
    values: list[Logged]


class Closed(_Message, frozen=True):
    pass


Up: TypeAlias = (
    Joined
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
    | Closed
)


# From a job process to its daemon, which turns these into reports.


class Activity(_Message, frozen=True):
    view: int
    action: str
    round: int | None
    working: bool


class Failed(_Message, frozen=True):
    message: str
    round: int | None = None
    blame: str | None = None


class Done(_Message, frozen=True):
    view: int
    files: dict[ResultName, str]


class LogLine(_Message, frozen=True):
    """A log entry of a child process, on its way to the daemon that writes the job's log."""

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
    | Failed
    | Done
    | Died
    | LogLine
)


class Envelope(Struct, Generic[T], frozen=True):
    """One segment of a job's stream on a daemon's control connection. With none, it says the session is unknown."""

    job: JobId
    session: Count
    boot: Count
    """Tells one run of the site's daemon from the next. The server sends 0 until it has heard it."""
    segment: Segment[T] | None
