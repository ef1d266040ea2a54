"""A site's daemon. It dials out, needs no open port, and imports no job code."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq

from ..codec import decode_message, encode
from ..errors import Error
from ..gate.control_gate import ControlGate
from ..gate.record import SENT, SentRecord
from ..gate.request_gate import RequestGate
from ..gate.rules import may_list_packages
from ..kit.server_route import route_to
from ..kit.settings import SiteSettings
from ..logs import log
from ..logs.job_log import read_log
from ..process.fork_server import ForkServer
from ..process.machine_info import Machine
from ..process.pipe import SiteSetup
from ..process.task_owner import TaskOwner
from ..protocol import requests
from ..protocol.messages import CONTROL, Down, Envelope
from ..protocol.policy import SiteRules
from ..sandbox.settings import ExecutorSettings
from ..storage.expiry import Expiry
from ..storage.room import RoomWatch
from ..trust.certificates import Identity, Signer
from ..version import __version__
from ..wire.rpc import Rpc
from ..wire.sockets import OF_DAEMON, SILENCE, ConnectionFailure, Curve, Dialler
from .admission import Admission
from .approval.approvals import Approvals
from .approval.intake import Intake
from .approval.signals import woken_by_console
from .approval.waiting_jobs import MAX_WAITING
from .authorization import faults_kept_at
from .budget.keeper import BudgetKeeper
from .downloads import Downloads
from .expiry import EndedSiteJobs
from .job_records import SiteJobRecords
from .job_room import JobRoom
from .restored_server.marks import JobMarks
from .restored_server.newest_models import forget, recall
from .running_jobs import RunningJobs
from .starting_models.fetcher import StartingModelFetcher
from .starting_models.holder import StartingModelHolder
from .unwritten_models import UnwrittenModels

PING = 2.0  # seconds between pings on the control connection
SERVER_PATIENCE = 60.0  # seconds for which a daemon that has started waits for the server before it applies keep_days
OFFERS_DUE = 5.0  # seconds after connecting, by which the server has offered its open jobs


@dataclass(frozen=True, kw_only=True)
class SiteConfig:
    """What a site's daemon is started with, from a kit or by a simulation."""

    identity: Identity
    server: str
    server_key: bytes
    settings: Callable[[], SiteSettings]
    """Reads the owner's settings as they are now."""
    directory: Path
    directory_of: Callable[[str], Path]
    """Gives a job's folder at this site, by the job's id."""
    private: tuple[Path, ...] = ()
    """The folders besides `directory` that a sandbox must hide, such as the kit."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables to add to the environment of job processes."""
    fork_server: ForkServer | None = None
    deployed: bool = True
    """False in a simulation."""
    keeps_record: bool = True
    """Whether the site records what leaves it. Only a simulation without `--policy` does not."""


class Site:
    """A site's daemon: its two connections to the server, and the parts that serve them.

    The control connection carries the jobs' commands and reports. The bulk connection carries requests and their
    replies, with bundles, logs and models, which would otherwise delay those.
    """

    _control: Dialler  # `run` makes both connections, since a Dialler dials as soon as it exists
    _bulk: Dialler

    def __init__(self, config: SiteConfig) -> None:
        self._config = config
        self._name = config.identity.name
        self.tasks = TaskOwner()
        self._records = SiteJobRecords(config.directory_of)
        record_folder = config.directory.absolute() / SENT
        record = SentRecord(record_folder, durable=config.deployed) if config.keeps_record else None
        private = (config.directory, *config.private) if config.deployed else ()
        self._control_gate = ControlGate(self._name, record, self._records.knows, private)
        self._request_gate = RequestGate(
            self._name,
            config.identity.trusted_root,
            self._control_gate,
            self._rules,
            self._submitter_of,
            self._is_secure,
            self._is_private,
            lambda request: self._holder.allowed_reader(request),
        )
        self._rpc = Rpc(lambda data: self._bulk.send([data]), requests.ToSite, self._serve)
        self._route = route_to(config.server)
        self._route.hide_password()
        setup = SiteSetup(
            server=self._route.endpoint,
            server_key=config.server_key,
            dials_peers=not self._route.has_proxy,
            record=str(record_folder) if config.keeps_record else None,
            deployed=config.deployed,
        )
        self._approvals = Approvals(config.directory, self._records, simulated=not config.deployed)
        starts = self._fetcher_of_starts() if config.deployed else None
        self._intake = Intake(self._approvals, self._read_bundle, self._ask, self.tasks.create_task, starts)
        watch = RoomWatch(config.directory / "jobs", self._intake.reconsider_all, self.tasks.create_task)
        self._room = JobRoom(config.directory, watch)
        self._budget = BudgetKeeper(config.directory, self._records)
        self._admission = Admission(
            config.identity,
            settings=config.settings,
            setup=setup,
            for_executor=self._for_executor,
            records=self._records,
            approvals=self._approvals,
            intake=self._intake,
            read_bundle=self._read_bundle,
            environment=config.environment,
            fork_server=config.fork_server,
            room=self._room if config.deployed else None,
            budget=self._budget if config.deployed else None,
        )
        self._ended_jobs = EndedSiteJobs(
            self._name, config.directory, self._records, self._approvals, self._admission.slots.running
        )
        self._expiry = Expiry(self._ended_jobs, lambda: config.settings().keep_days)
        self._admission.on_finished = self._on_finished
        self._unwritten_models = UnwrittenModels(
            config.identity,
            self._records,
            config.settings,
            self._approvals.bundle,
            self._admission.authorize_loading,
            lambda: self._for_executor(config.settings()),
            self._admission.slots.running,
            lambda request: self._ask(request, requests.SealedPiece),
        )
        self._machine = Machine(config.directory, lambda: self._for_executor(config.settings()))
        self._downloads = Downloads(config.identity, self._records, self._unwritten_models)
        self._holder = StartingModelHolder(config.identity, self._records, self._unwritten_models, self._rules)
        self._marks = JobMarks(config.directory_of)
        self._jobs = RunningJobs(
            config.identity.name,
            self._admission,
            self._control_gate,
            lambda envelope: self._control.send([encode(envelope)]),
            self.tasks.create_task,
            self._marks if config.deployed else None,
        )
        self.progress = self._jobs.progress
        self.is_connected = False
        """Whether the server has taken this daemon on its present connections."""
        self._logged_failure: ConnectionFailure | None = None
        self._announcing: asyncio.Task[None] | None = None
        self._was_announced = asyncio.Event()

    async def run(self, context: zmq.Context[Any]) -> None:
        """Serve until stopped or cancelled. Running jobs are left for the next daemon on this kit to go on with."""
        async with self._route.open():
            with woken_by_console(self._config.directory, self._on_wake) if self._config.deployed else nullcontext():
                await self._connect_and_serve(context)

    def renew(self) -> None:
        """Carry the renewed certificate into the running jobs."""
        self._jobs.renew(self._config.identity.certificate)

    async def _connect_and_serve(self, context: zmq.Context[Any]) -> None:
        curve = Curve(self._config.identity.curve, self._config.server_key)
        this_daemon = OF_DAEMON + secrets.token_hex(8)  # by which the server tells it from another with the same kit
        self._control = self._route.dial(
            context,
            curve,
            CONTROL + this_daemon,
            lambda frames: self._jobs.receive(decode_message(frames[0], Envelope[Down])),
            self._on_control_state,
            PING,
        )
        self._bulk = self._route.dial(
            context,
            curve,
            requests.CALLS + this_daemon,
            lambda frames: self._rpc.receive(frames[0]),
            self._on_bulk_state,
        )
        self.tasks.create_task(self._apply_keep_days())
        try:
            with closing(self._control), closing(self._bulk), closing(self._jobs), closing(self._rpc):
                await self.tasks.stopped()
        finally:
            await self.tasks.cancel_all()
            self._control_gate.flush()

    async def _apply_keep_days(self) -> None:
        """Let the server speak first, since a job may have been resumed while the daemon was down."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SERVER_PATIENCE):
                await self._was_announced.wait()
            await asyncio.sleep(OFFERS_DUE)
        await self._expiry.run()

    def _on_finished(self, job: str) -> None:
        self._ended_jobs.note_finish(job)
        self._expiry.note_end(job)

    def _fetcher_of_starts(self) -> StartingModelFetcher:
        return StartingModelFetcher(
            self._config.identity,
            self._records,
            own_model=lambda order, submitter: self._holder.own_model(order, submitter),
            ask=lambda request: self._ask(request, requests.SealedPiece),
            on_change=lambda job: self._intake.reconsider(job),
            spawn=self.tasks.create_task,
        )

    def _for_executor(self, settings: SiteSettings) -> ExecutorSettings:
        return settings.for_executor([self._config.directory, *self._config.private], self._route.socket_folders)

    def _on_wake(self) -> None:
        """Act on whatever the owner has decided, or has changed in the settings."""
        self._jobs.obey_owner()
        self._intake.reconsider_all()
        self._expiry.wake()

    def _on_control_state(self, failure: ConnectionFailure | None) -> None:
        if failure is None:
            self._jobs.reconnected()
            self._announce_if_connected()
            return
        self.is_connected = False
        # Only this connection has pings. If it has gone silent, so have the bulk connection and the job processes'.
        if self._bulk.up and failure == SILENCE:
            self._bulk.redial(failure)
            self._jobs.redial()
        if failure != self._logged_failure:
            self._logged_failure = failure
            log.warning("%s cannot reach the server at %s: %s. It keeps trying.", self._name, self._route, failure)

    def _on_bulk_state(self, failure: ConnectionFailure | None) -> None:
        if failure is None:
            self._rpc.repeat()
            self._announce_if_connected()

    def _announce_if_connected(self) -> None:
        if self._control.up and self._bulk.up:
            if self._announcing is not None:
                self._announcing.cancel()
            self._announcing = self.tasks.create_task(self._announce())

    async def _announce(self) -> None:
        """Tell the server that this site is ready for jobs, with its release and how many it runs at once."""
        self._intake.forget_failures()
        without_end = await asyncio.to_thread(self._ended_jobs.without_end) if self._expiry.is_on else []
        waiting = (*self._approvals.waiting.ids(), *without_end[:MAX_WAITING], *self._budget.unsettled()[:MAX_WAITING])
        drained = self._approvals.decisions.is_drained()
        try:
            await self._ask(requests.Present(__version__, self._admission.slots.max_jobs, waiting, drained))
        except Error as error:
            log.warning("the server at %s does not take %s: %s", self._route, self._name, error)
            return
        self._logged_failure = None
        self.is_connected = self._control.up
        self._was_announced.set()
        log.info("%s is connected to the server at %s", self._name, self._route)

    async def _read_bundle(self, job: str, offset: int) -> bytes:
        piece: bytes = await self._ask(requests.ReadBundle(job, offset), bytes)
        return piece

    async def _ask(self, request: requests.FromSite, returns: Any = None) -> Any:
        return await self._rpc.ask(self._request_gate.ask(request), returns)

    def _rules(self) -> SiteRules:
        with faults_kept_at(self._name):
            return self._config.settings().policy

    def _submitter_of(self, job: str) -> Signer:
        with faults_kept_at(self._name):
            return self._records.require(job).submitter

    def _is_secure(self, job: str) -> bool:
        """A job that has no record here has no log either."""
        with faults_kept_at(self._name):
            return self._records.knows(job) and self._records.order_of(job).secure

    def _is_private(self, job: str) -> bool:
        with faults_kept_at(self._name):
            return self._records.knows(job) and bool(self._records.order_of(job).privacy)

    def _may_show_use(self) -> bool:
        """Whether an admin may see the load, free memory and free disk, which follow the size of a job's data."""
        try:
            return self._rules().privacy is None and not any(map(self._is_private, self._admission.slots.running))
        except Error:  # the settings cannot be read, so they may hold the rule
            return False

    async def _serve(self, request: requests.ToSite) -> Any:
        """Answer a request from the server, most of which it passes on for an admin."""

        async def make_reply(request: requests.ToSite, reader: Signer | None) -> Any:
            with faults_kept_at(self._name):
                return await self._answer(request, reader)

        return await self._request_gate.answer(request, make_reply)

    async def _answer(self, request: requests.ToSite, reader: Signer | None) -> Any:
        """Do what a request asks, which the gate has allowed. `reader` is the one for whom a download is sealed."""
        match request:
            case requests.Shutdown():
                log.info("%s stops, as an admin has asked", self._name)
                asyncio.get_running_loop().call_later(0.1, self.tasks.stop)  # once the reply is out
            case requests.GetLog(_, job):
                return read_log(self._records.directory_of(job), requests.PIECE)
            case requests.Confirm(_, job):
                return self._admission.confirm(job)
            case requests.Offer(job, order, bundle_size):
                self._room.note_offer(job, bundle_size)
                self._ended_jobs.note_offer(job)
                return self._admission.consider(job, order)
            case requests.Withdraw(job):
                self._intake.drop(job)
                self._budget.settle(job)
                self._ended_jobs.note_withdrawal(job)
                self._expiry.note_end(job)
            case requests.GetMachine(_, detailed):
                shares_packages = detailed and may_list_packages(self._rules())
                facts = await self._machine.describe(detailed=detailed, shares_packages=shares_packages)
                return facts if self._may_show_use() else facts.without_use()
            case requests.OpenModel(keep=True) if reader:
                return await self._holder.keep(request, reader)
            case requests.OpenStart() if reader:
                return await self._holder.open(request, reader)
            case requests.ReadStart() if reader:
                return self._holder.read(request, reader)
            case requests.OpenModel() if reader:
                return await self._downloads.open(request, reader)
            case requests.ReadCheckpoint() if reader:
                return await self._downloads.read_checkpoint(request, reader)
            case requests.Recall(job):
                directory = self._records.directory_of(job)
                return await recall(request, self._name, directory, self._marks.get(job), self._unwritten_models)
            case requests.SaveModel(job, which, checkpoint):
                await self._unwritten_models.make(job, which, checkpoint)
            case requests.ReadModel() if reader:
                return self._downloads.read(request, reader)
            case requests.ReadFile() if reader:
                return await self._downloads.read_file(request, reader)
            case requests.Forget(job) if job in self._admission.slots.running:
                raise Error("the job has not stopped here yet.")  # the server will ask again later
            case requests.Forget(job):
                self.progress.forget(job)
                await forget(request, self._name, self._records, self._marks.get(job), self._unwritten_models)
        return None
