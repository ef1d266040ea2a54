"""What the rest of the server needs from its sites, whether they are real or simulated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from ...job_store.store import StoredJob
from ...process.launch import Launcher
from ...protocol import requests as r
from ...protocol.events import SiteActive
from ...protocol.messages import CheckpointRef
from ...protocol.order import Order
from ...supervision.commit_ledger import CommitLedger
from ...supervision.driver import Journal
from ...supervision.waiting.waiter import SiteWaiter
from ...trust.certificates import Signer

AboutJob: TypeAlias = r.GetLog | r.OpenModel | r.ReadModel | r.ReadFile
"""An admin's request for one of a job's files at one site."""
AboutSite: TypeAlias = r.GetMachine | r.Shutdown | r.Confirm
"""An admin's request that a site's daemon answers by itself."""
Waits: TypeAlias = dict[str, dict[str, str]]
"""For each queued job, the sites that it waits for and why. A job that waits for none can start."""


class Run(Protocol):
    """One attempt at a job, from its start to its end or to the server's."""

    order: Order
    activity: dict[str, SiteActive]
    """What each site last said that it was doing."""
    heard: dict[str, float]
    """When each site last reported, by the event loop's clock."""

    @property
    def abort(self) -> Callable[[str], None]: ...

    @property
    def waiter(self) -> SiteWaiter | None:
        """What holds the job while it waits for sites. Simulated sites are never away, and have none."""

    def delayed_by(self) -> dict[str, str]:
        """Whom the running job waits for, and why, unless its rounds simply go on."""

    def stop(self, by: str, /) -> None:
        """Have the training end at its next commit. `by` names the admin."""

    async def run(self, launcher: Launcher, /) -> None:
        """Return when the job's ledger has an outcome. `launcher` starts the server's own process of the job."""


class Sites(Protocol):
    """The sites on which jobs run: `RealSites` or `SimulatedSites`.

    A server runs its jobs on one kind, chosen when it starts. Its store may also hold ended jobs of the other kind,
    so the methods from `read` on are called on the kind that the job's order names.
    """

    simulated: int
    """The N of `--simulate`, or 0 for real sites."""

    def describe(self, working: Mapping[str, list[r.SiteJob]]) -> list[r.SiteInfo]:
        """Who is there. `working` holds each site's running jobs."""

    def identify(self, site: str) -> Signer:
        """The site as roles see it, so that an admin may be allowed to operate its daemon.

        Raises ConfigError if there is no such daemon.
        """

    async def ask(self, request: AboutSite) -> Any:
        """The answer of the site that the request names. The admin's role has been checked."""

    def check(self, order: Order) -> None:
        """Raise ConfigError if these sites could never run the job."""

    def give_starting_model(self, order: Order, source: Callable[[str], StoredJob]) -> None:
        """Give a new job's sites the model that it starts from, unless they fetch it themselves.

        `source` looks up the job that made the model, and raises unless the submitter may download that.
        """

    def waits(self, queue: Sequence[Order], running: Sequence[Order]) -> Waits:
        """Which of the queued jobs can start beside the running ones."""

    def open_run(self, job: StoredJob, journal: Journal) -> Run:
        """A run of the job, which has yet to be started. `close_run` follows, however it ends."""

    def close_run(self, order: Order) -> None: ...

    async def read(self, job: StoredJob, request: AboutJob, admin: Signer) -> Any:
        """The log, or a sealed receipt or piece of a model or file, from the site that the request names."""

    async def with_newest_models(self, job: StoredJob) -> StoredJob:
        """The job, with the models that its sites have and a store that was restored from a backup does not know."""

    async def offer_models(self, job: StoredJob) -> dict[str, r.ModelOffer]:
        """The job's models as they are now. They can still be read when the job has gone on to later rounds."""

    async def save_models(self, job: StoredJob) -> dict[str, CheckpointRef]:
        """Have the sites write the models of an ended job that are only in checkpoints. Return those still unsaved."""

    async def keep_only_copies(self, job: StoredJob, unsaved: Mapping[str, CheckpointRef]) -> None:
        """Before a job is deleted, keep in its folder the results and files that only this machine has."""

    def daemons(self, order: Order) -> Sequence[str]:
        """The job's sites that keep files of it on machines of their own, and so must hear if it is deleted."""

    async def forget(self, order: Order) -> None:
        """Have the sites that can be reached remove the checkpoints of a job that has been deleted."""


def offers_in(ledger: CommitLedger) -> dict[str, r.ModelOffer]:
    """The ledger's latest models. Their checkpoints are marked in it, so that later commits do not remove them."""
    unwritten = ledger.unwritten()
    ledger.keep_for_download(unwritten.values())
    return {name: r.ModelOffer(file, unwritten.get(name)) for name, file in ledger.models().items()}


def wrong_kind(order: Order) -> str:
    """Why a server cannot run a job that is for the other kind of sites."""
    if order.simulated:
        return "the job is for simulated sites, and the server was started without --simulate"
    return "the job is for real sites, and the server was started with --simulate"
