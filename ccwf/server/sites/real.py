"""Sites that are daemons on other machines, and dial the server."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ...errors import ConfigError, Error, Unreachable, escaped, listing, suggest
from ...job_store.store import Store, StoredJob
from ...kit.roster import Member
from ...logs import log
from ...process.task_owner import TaskOwner
from ...protocol import requests as r
from ...protocol.messages import CheckpointRef
from ...protocol.order import Order
from ...protocol.results import result_in_words
from ...supervision.driver import Journal
from ...supervision.waiting.waiter import SiteWaiter
from ...trust.certificates import Identity, Signer
from ...trust.credentials import SERVER
from ..connections import Connections
from ..federated_run import FederatedRun
from .catch_up import CatchUp
from .deletions import Deletions
from .interface import AboutJob, Run, Waits, offers_in, wrong_kind
from .local_models import LocalModels
from .offers import Offers
from .scheduler import has_quorum, schedule

SITE_PATIENCE = 120.0  # seconds for a site's answer, which may be a megabyte on a slow link
FORGET_PATIENCE = 5.0  # seconds for a site to confirm a deletion, which the admin waits for


class RealSites:
    """The `Sites` of a deployment: those on the roster, reached over their connections.

    The server passes requests on to them. It cannot open the models that they send back.
    """

    simulated = 0

    def __init__(
        self,
        identity: Identity,
        connections: Connections,
        offers: Offers,
        store: Store,
        models: LocalModels,
        tasks: TaskOwner,
    ) -> None:
        self._identity = identity
        self._connections = connections
        self._offers = offers
        self._store = store
        self._models = models
        self._catch_up = CatchUp(store, self.pass_on)
        self.deletions = Deletions(
            store,
            tasks,
            lambda site, request: self.pass_on(site, request, FORGET_PATIENCE),
            lambda site: connections.state(site) == "connected",
        )
        self.runs: dict[str, FederatedRun] = {}
        """The running jobs by id, to which the sites' control messages go."""

    def describe(self, working: Mapping[str, list[r.SiteJob]]) -> list[r.SiteInfo]:
        return [self._info(member, working.get(name, [])) for name, member in self._on_roster().items()]

    def identify(self, site: str) -> Signer:
        sites = self._on_roster()
        if site not in sites:
            raise ConfigError(f"the project has no site {site!r}.{suggest(site, sites)}")
        return Signer("site", site, sites[site].org)

    async def ask(self, request: r.ForMachine) -> Any:
        return await self.pass_on(self.identify(request.site).name, request)

    def check(self, order: Order) -> None:
        if order.simulated:
            raise ConfigError(f"{wrong_kind(order)}.")
        known = self._on_roster()
        strangers = [site for site in order.sites if site not in known]
        if strangers and not order.attempt:  # a resumed job may go on without a site that has left the project
            raise ConfigError(f"the job names sites that are not in the project: {escaped(listing(strangers))}.")

    def give_starting_model(self, order: Order, source: Callable[[str], StoredJob]) -> None:
        """Do nothing: the model's holders decide, also when the job that made it has been deleted."""

    def waits(self, queue: Sequence[Order], running: Sequence[Order]) -> Waits:
        return schedule(queue, running, self._connections.capacity, self._obstacle, self._can_do_without)

    def open_run(self, job: StoredJob, journal: Journal) -> Run:
        connections = self._connections
        run = FederatedRun(
            self._identity,
            job.record.signed,
            job.order,
            job.ledger,
            journal,
            connections.transmit,
            connections.relay.admit,
        )
        self.runs[job.order.job] = run
        return run

    def close_run(self, order: Order) -> None:
        self._connections.relay.revoke(order.job)
        del self.runs[order.job]

    async def read(self, job: StoredJob, request: AboutJob, admin: Signer) -> Any:
        return await self.ask(request)  # the site itself decides by its policy, and by the card in the request

    async def with_newest_models(self, job: StoredJob) -> StoredJob:
        return await self._catch_up.with_newest_models(job)

    async def offer_models(self, job: StoredJob) -> dict[str, r.ModelOffer]:
        return offers_in(job.ledger)

    async def save_models(self, job: StoredJob) -> dict[str, CheckpointRef]:
        job_id = job.order.job
        unwritten = job.ledger.unwritten()
        saved = set()

        async def save_at(site: str) -> None:
            for name, checkpoint in unwritten.items():
                try:
                    await self.pass_on(site, r.SaveModel(job_id, name, checkpoint))
                    saved.add(name)
                except Error as error:
                    log.info(
                        "%s has not written %s of job %s: %s",
                        site,
                        result_in_words(name),
                        job_id,
                        error,
                        site=site,
                        job=job_id,
                    )

        await asyncio.gather(*map(save_at, job.ledger.result_sites))
        return {name: checkpoint for name, checkpoint in unwritten.items() if name not in saved}

    async def keep_only_copies(self, job: StoredJob, unsaved: Mapping[str, CheckpointRef]) -> None:
        for name, checkpoint in unsaved.items():
            if SERVER in checkpoint.holders:  # as after a workflow in which the server aggregates
                await self._models.rescue(job.order, name, checkpoint)

    def daemons(self, order: Order) -> Sequence[str]:
        return order.sites

    async def forget(self, order: Order) -> None:
        await asyncio.gather(*map(self.deletions.tell, order.sites))

    async def pass_on(self, site: str, request: r.ToSite, patience: float = SITE_PATIENCE) -> Any:
        """The answer of a site to any request. Raises Unreachable if none comes within `patience` seconds."""
        try:
            async with asyncio.timeout(patience):
                return await self._connections.ask(site, request)
        except TimeoutError:
            raise Unreachable(f"the site {site} did not answer within {patience:g} s.") from None

    def _waiter_of(self, job: str) -> SiteWaiter | None:
        run = self.runs.get(job)
        return run.waiter if run and run.waiter.is_waiting else None

    def _obstacle(self, job: str, site: str) -> str | None:
        waiter = self._waiter_of(job)
        return self._offers.obstacle(job, site) or (waiter.obstacle(site) if waiter else None)

    def _can_do_without(self, order: Order, sites: Collection[str]) -> bool:
        """A job that has stopped to wait needs its workflow's sites, and also a holder of each checkpoint."""
        waiter = self._waiter_of(order.job)
        return waiter.can_do_without(sites) if waiter else has_quorum(order, sites)

    def _info(self, member: Member, jobs: list[r.SiteJob]) -> r.SiteInfo:
        name = member.name
        presence = self._connections.presence
        present = self._connections.present.get(name)
        state = self._connections.state(name)
        return r.SiteInfo(
            name=name,
            org=member.org,
            state=state,
            version=self._connections.version(name),
            max_jobs=present.max_jobs if present else None,
            certificate_expires=member.expires,
            jobs=jobs,
            drained=present is not None and present.drained,
            connected_since=presence.here_since(name) if state == "connected" else None,
            away_since=None if state == "connected" else presence.away_since(name),
            address=presence.address(name) if state == "connected" else None,
            standbys=tuple(presence.standby_addresses(name)),
        )

    def _on_roster(self) -> dict[str, Member]:
        return {name: member for name, member in self._connections.roster.members().items() if member.kind == "site"}
