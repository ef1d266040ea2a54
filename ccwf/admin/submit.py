"""From a job folder to a signed order on the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..config.hints import Hints
from ..errors import ConfigError, ProtocolError, Unreachable
from ..job.files.bundle import Bundle
from ..job.files.shipping import check_and_pack
from ..job.integration import integration_of
from ..job.load import load_job
from ..job.orders import make_order, require_can_start_from
from ..job.resuming import as_changes, next_attempt
from ..job.secure import MIN_CONTRIBUTORS
from ..job.signed import left_out_warnings, sign_order
from ..job.site_arguments import named_sites
from ..job.spec import MIN_SITES, JobSpec, choose_sites
from ..options import override
from ..protocol import requests as r
from ..protocol.cohorts import check_contributors
from ..protocol.events import Status
from ..protocol.order import Order
from . import simulation_guard
from .connection import Connection
from .jobs import overview
from .signed import job_to_sign
from .starting_model import SourceJob


@dataclass(frozen=True)
class PreparedJob:
    """A job that has passed every check that needs no server."""

    folder: Path
    overrides: dict[str, str]
    spec: JobSpec
    bundle: Bundle

    @classmethod
    def prepare(cls, folder: Path, overrides: dict[str, str]) -> "PreparedJob":
        spec, shipment = check_and_pack(folder, overrides)
        if refusals := shipment.refusals():
            raise ConfigError(*refusals)
        return cls(folder, overrides, spec, shipment.bundle)

    def submit(
        self,
        connection: Connection,
        warn: Callable[[str], None],
        start_from: str | None = None,
        *,
        tell: Callable[[str], None] = lambda caution: None,
    ) -> str:
        """Choose the job's sites, upload it, sign it, and return its id. `warn` hears of each site left out.

        `start_from` names another job's model, as `JOB` or `JOB:best`. `tell` hears who sees what, where that depends
        on the sites that were chosen.
        """
        if start_from is not None:
            require_can_start_from(self.spec)
        server = overview(connection)
        sites, left_out = choose_sites_of(self.spec, server)
        spec = load_job(self.folder, self.overrides, sites)  # only now can the names in arguments be checked
        signer = connection.identity.signer
        simulated = bool(server.simulated)
        order_with = partial(make_order, spec, self.bundle.digest, self.overrides, sites, signer, simulated, left_out)
        start = None
        if start_from is not None:
            source = SourceJob.find(connection, start_from, simulated=simulated)
            check_contributors(order_with(source.unpinned()))  # before any site is asked to keep the model
            start = source.pin(connection, spec, sites)
        order = order_with(start)
        upload(connection, self.bundle)
        job = send(connection, order)
        for warning in left_out_warnings(order):
            warn(warning.message)
        for caution in integration_of(spec.layout).cautions(self.overrides, sites):
            tell(caution)
        return job


def resume(connection: Connection, prefix: str, overrides: dict[str, str]) -> str:
    """Sign and submit the next attempt at a job, with the changes that these overrides make. Returns its id."""
    changes = as_changes(overrides)
    job = job_to_sign(connection, prefix)
    return send(connection, next_attempt(job.order, changes, completed=job.info.status == Status.COMPLETED))


def upload(connection: Connection, bundle: Bundle) -> None:
    data = bundle.data
    offset = 0
    while offset < len(data):
        offset = connection.ask(r.Upload(bundle.digest, len(data), offset, data[offset : offset + r.PIECE]))
        if offset < 0:
            raise ProtocolError("the server's answer to the upload is malformed.")


def send(connection: Connection, order: Order) -> str:
    """Sign the order and submit it. If it is sent again after a cut, the server takes the two as one."""
    simulation_guard.require_allowed(connection, order)
    try:
        connection.ask(r.Submit(sign_order(connection.identity, order)))
    except Unreachable as error:
        raise Unreachable(f"{error} It may have taken job {order.job}: see list_jobs before you try again.") from None
    return order.job


def choose_sites_of(spec: JobSpec, server: r.Overview) -> tuple[tuple[str, ...], dict[str, str]]:
    """The sites that a job is to run on, and the state of each that it leaves out."""
    if server.simulated:
        return _simulated_sites(spec, server.simulated), {}
    sites = _real_sites(spec, server.sites)
    return sites, _left_out(spec, server.sites, sites)


def _real_sites(spec: JobSpec, known: Sequence[r.SiteInfo]) -> tuple[str, ...]:
    """The sites that a job runs on.

    They are those that the job lists. If it gives a number, they are those connected now, provided that these are
    enough and include each site that a workflow names. Otherwise they are all that are neither disabled nor expired.
    """
    if isinstance(spec.sites, tuple):
        require_known(spec.sites, known)
        return spec.sites
    usable = [site.name for site in known if site.state not in ("disabled", "expired")]
    connected = [site.name for site in known if site.state == "connected"]
    if len(usable) < spec.sites:
        barred = " that are neither disabled nor expired" if len(usable) < len(known) else ""
        could_do = len(usable) >= (MIN_CONTRIBUTORS if spec.secure else MIN_SITES)
        fewer = f", or submit with {override('job.sites', len(usable))}" if could_do else ""
        subject = "the secure job" if spec.secure else "the job"
        raise ConfigError(
            f"{subject} needs {spec.sites} sites, and the project has {len(usable)}{barred}. Provision more{fewer}."
        )
    if not spec.sites_given:
        return tuple(usable)
    named = {site for workflow in spec.workflows for site in named_sites(workflow.controller)}
    least = max(spec.sites, *(workflow.controller.min_clients for workflow in spec.workflows))
    return tuple(connected if len(connected) >= least and named <= set(connected) else usable)


def _left_out(spec: JobSpec, known: Sequence[r.SiteInfo], chosen: Sequence[str]) -> dict[str, str]:
    """The state of each site that the job could have run on, and does not."""
    if isinstance(spec.sites, tuple):
        return {}
    return {site.name: site.state for site in known if site.name not in chosen}


def _simulated_sites(spec: JobSpec, default: int) -> tuple[str, ...]:
    if spec.executor is not None and not spec.executor.poolable:
        raise ConfigError(
            "a script or command needs a process for each site, and this server simulates its sites on workers that "
            "they share. Run it with 'ccwf simulate', or write train and evaluate as functions."
        )
    return choose_sites(spec, None if spec.sites_given else default)


def require_known(sites: Sequence[str], known: Sequence[r.SiteInfo]) -> None:
    names = {site.name for site in known}
    if strangers := [site for site in sites if site not in names]:
        hints = Hints()
        raise ConfigError(*(f"the project has no site {site!r}.{hints.suggest(site, names)}" for site in strangers))
