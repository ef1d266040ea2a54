"""The events of a job, which the server stores and sends to admins. Results and progress displays use these alone."""

from enum import StrEnum
from typing import Any, TypeAlias

from msgspec import Struct, field

from ..workflow.privacy import PrivacyCost
from ..workflow.records import Evaluations, Round


class Status(StrEnum):
    """Where a job stands. Those that begin with `FINISHED:` say how it ended."""

    SUBMITTED = "SUBMITTED"
    DISPATCHED = "DISPATCHED"
    RUNNING = "RUNNING"
    COMPLETED = "FINISHED:COMPLETED"
    ABORTED = "FINISHED:ABORTED"
    CAN_NOT_SCHEDULE = "FINISHED:CAN_NOT_SCHEDULE"
    FAILED_TO_RUN = "FINISHED:FAILED_TO_RUN"
    EXECUTION_EXCEPTION = "FINISHED:EXECUTION_EXCEPTION"
    ABNORMAL = "FINISHED:ABNORMAL"

    @property
    def finished(self) -> bool:
        return self.startswith("FINISHED:")


class Failure(Struct, frozen=True):
    """Why a job failed and, as far as the server knows, at which site, in which workflow and in which round."""

    status: Status
    message: str
    site: str | None = None
    workflow: str | None = None
    round: int | None = None


class ModelFile(Struct, frozen=True):
    """What the server knows of a result that a job hands over: the model `last` or `best`, or an output."""

    sha256: str | None
    """Only for a file that release 0.1.0 wrote. Since then the sites keep it to themselves."""
    sites: tuple[str, ...]
    round: int | None = None
    digest: str = ""
    """The keyed digest on which the sites agreed. Empty for a model that the job itself did not write as a file."""


class StartedFrom(Struct, frozen=True, omit_defaults=True):
    """The other job's model that a job has started from, as its result's provenance names it."""

    job_id: str
    model: str
    round: int | None
    contributors: list[str] = []
    """Those of the secure job that the model goes back to, if there is one."""


# Job stores hold the tags of these events, so a tag stays as it is when its class is renamed.


class JobStarted(Struct, frozen=True, tag="JobStarted"):
    """The server has queued the job. This is its first event, and comes again with each resume."""

    job_id: str
    name: str
    sites: tuple[str, ...]
    bundle: str
    overrides: dict[str, Any]
    seed: int
    settings: dict[str, str] = {}
    simulated: bool = False
    """Whether the server simulates the sites, as `ccwf server --simulate` does."""
    secure: bool = False
    """Whether the job says `secure: true`, so that its records hold totals only."""
    _layout: str = field(default="", name="layout")
    """The layout of the job's folder, for the result's provenance."""
    _contributors: tuple[str, ...] = field(default=(), name="contributors")
    """Likewise: those of a secure job, unless they are all of its sites."""
    _start_from: StartedFrom | None = field(default=None, name="start_from")
    _privacy: PrivacyCost | None = field(default=None, name="privacy")
    """The whole cost of a private job."""


class WorkflowStarted(Struct, frozen=True, tag="WorkflowStarted"):
    """The server has begun a workflow, or has taken it up again after a restart or a resume."""

    name: str
    use: str
    start_round: int
    num_rounds: int
    """Of a workflow that decides as it goes, a guess, which it may exceed, or 0."""


class RoundFinished(Struct, frozen=True, tag="RoundFinished"):
    """The server has stored a round's commit. `record` is what the workflow reported of the round."""

    workflow: str
    round: int
    seconds: float
    record: Round


class Evaluated(Struct, frozen=True, tag="Evaluated"):
    """The server has stored a commit that has scores of models, as those of `cross_site_eval` do."""

    workflow: str
    record: Evaluations


class SiteActive(Struct, frozen=True, tag="SiteActive"):
    """A site's action or round has changed. Actions that last under a tenth of a second may be left out."""

    site: str
    round: int | None
    action: str
    working: bool
    """False while it only waits for others, or has finished."""


class Logged(Struct, frozen=True, tag="Logged"):
    """A value that the job's code has given to `ctx.log`. The site sends it to the server within `Logs`."""

    site: str
    workflow: str
    round: int
    name: str
    value: float
    step: int | None = None
    """The step that the job's code gave, in its own count."""
    _task: str = field(default="", name="task")
    """Which of the site's tasks in that round logged it."""
    _run: int = field(default=0, name="run")
    """Differs each time that this task is run, so that the result can keep the last run's values alone."""
    _number: int = field(default=0, name="number")
    """Its place among that run's values, from 1, which exposes a value that was sent twice. It is 0 from 0.1.0."""


class Notice(Struct, frozen=True, tag="Notice"):
    """Something out of the ordinary that the job outlived, such as `site_lost`.

    The server makes it, or a site sends it to the server. `time` is Unix time.
    """

    time: float
    kind: str
    site: str | None
    round: int | None
    detail: str


class Warned(Struct, frozen=True, tag="Warned"):
    """A warning about something that works, but may not be what the job's author meant.

    A job process sends it to the server, for the result. `round` is the first in which it showed.
    """

    site: str | None
    workflow: str
    round: int | None
    message: str


class JobFinished(Struct, frozen=True, tag="JobFinished"):
    """The job has ended, with a `failure` or without. This is its last event, unless it is resumed."""

    failure: Failure | None
    models: dict[str, ModelFile]
    """The job's results by name, such as `last`. After a failure they are the latest that were committed."""


Event: TypeAlias = (
    JobStarted | WorkflowStarted | RoundFinished | Evaluated | SiteActive | Logged | Notice | Warned | JobFinished
)


WAITING_FOR_SITES = "waiting_for_sites"  # the kinds of the notices with which a job's wait for sites begins and ends
SITES_BACK = "sites_back"
REOPENED = "reopened"  # the kind of the server's `Notice` that the workflow which it last started has been reopened
HAS_BUDGET = "privacy_budget"  # the kind of a site's `Notice` that it charges this job to a budget of its own
MAX_LOGGED = 1_000_000  # values from `ctx.log` that a site adds to a job's result
MAX_WARNING = 1000  # characters of a warning's message
