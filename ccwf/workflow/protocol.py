"""The control messages of a job: between the server and a site's daemon, and between a daemon and its job process."""

from typing import Annotated, Generic, TypeAlias, TypeVar

from msgspec import Meta, Struct

from ..trust.certificates import Signed
from ..wire.stream import Segment
from .events import Logged, Notice
from .plan import Plan
from .records import Evaluations, Round, StatusReport

T = TypeVar("T")
CONTROL = "control"  # the channel of the daemons
FINISHED = "finished"  # the action of a site whose `run` has returned


class Order(Struct, frozen=True):
    """What the submitter signs. Sites take everything that matters from it, and not from the server."""

    job: Annotated[str, Meta(pattern=r"\A[0-9a-f-]{36}\Z")]
    bundle: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    overrides: dict[str, str]
    sites: tuple[str, ...]


class Kept(Struct, frozen=True):
    """Where a commit is. The server knows this much, and never its content."""

    view: int
    round: int
    holder: str


class _Message(Struct, frozen=True, tag=True):
    pass


# From the server.


class Deploy(_Message, frozen=True):
    order: Signed


class Configure(_Message, frozen=True):
    task: int
    name: str
    plan: Plan
    extra: bytes = b""


class View(_Message, frozen=True):
    """The live participants of a workflow, and the commits to go on from. Numbers rise through the whole job."""

    number: int
    workflow: Annotated[int, Meta(ge=0)]
    live: tuple[str, ...]
    checkpoint: Kept | None
    last: Kept | None
    best: Kept | None
    closing: bool
    """In a workflow's last view nothing runs: the result sites fetch and write its models."""
    cards: dict[str, Signed] = {}


class Start(_Message, frozen=True):
    task: int
    name: str
    view: int


class Drop(_Message, frozen=True):
    kept: Kept


class End(_Message, frozen=True):
    task: int
    workflow: int


class Close(_Message, frozen=True):
    pass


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


Down: TypeAlias = Deploy | Configure | View | Start | Drop | End | Close | Hook | Observe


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
    files: dict[str, str] = {}
    """With `all_done`, the SHA-256 of each model file that was written."""


class Commit(_Message, frozen=True):
    view: int
    round: int
    after: int | None
    """The latest commit of this view that the site had heard of, which must be recorded first."""
    has_model: bool
    final: bool
    record: Round | None = None
    evaluations: Evaluations | None = None


class Died(_Message, frozen=True):
    """The job process is gone or never started. Only one that was `killed` leaves a tolerant job running."""

    reason: str
    round: int | None = None
    killed: bool = False


class Closed(_Message, frozen=True):
    pass


Up: TypeAlias = Joined | Planned | Answer | Report | Commit | Logged | Notice | Died | Closed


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
    files: dict[str, str]


class LogLine(_Message, frozen=True):
    level: int
    text: str


FromWorker: TypeAlias = Planned | Answer | Commit | Logged | Notice | Activity | Failed | Done | Died | LogLine


class Envelope(Struct, Generic[T], frozen=True):
    """One segment of a job's stream on a daemon's control connection. With none, it says the job is unknown."""

    job: str
    segment: Segment[T] | None
