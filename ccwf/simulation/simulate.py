"""`ccwf.simulate`: check a job, run it on this machine, and leave its result in a workspace."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from ..errors import ConfigError
from ..file_names import as_file_name
from ..integrations.tracked_values import Tracker
from ..integrations.tracking import following, in_workspace, open_trackers, warn
from ..job.files.bundle import Bundle, files_of
from ..job.files.folder import Selection, choose_files
from ..job.files.shipping import Shipment
from ..job.integration import integration_of
from ..job.load import load_job
from ..job.overrides import from_values
from ..job.spec import JobSpec, choose_sites
from ..options import called_from_python, option
from ..process.fork_server import LIBRARIES, ForkServer, open_fork_server
from ..protocol.events import Event, JobFinished
from ..protocol.order import Order
from ..report.notebook import run_with_progress
from ..report.result import JobResult
from ..workflow.source_scan import imports_in
from . import inputs
from .backend import Backend
from .callback import EventCallback
from .stopping import calling_back
from .waiting import wait_for
from .workspace import move_run_aside, open_workspace

if TYPE_CHECKING:
    from ..kit.settings import SiteSettings
    from .debug.session import DebugSession
    from .earlier_model import EarlierModel

Where: TypeAlias = str | os.PathLike[str]


@called_from_python()
def simulate(
    job: Where,
    *,
    sites: int | Sequence[str] | None = None,
    workspace: Where | None = None,
    data: Where | None = None,
    overrides: Mapping[str, Any] | None = None,
    start_from: Where | None = None,
    policy: Where | None = None,
    relay: bool = False,
    resume: bool = False,
    backend: Literal["processes", "pool", "ray"] = "processes",
    cpus_per_site: float | None = None,
    gpus_per_site: float | None = None,
    backend_config: Mapping[str, Any] | None = None,
    on_event: Callable[[Event], object] | None = None,
    debug: bool = False,
    tensorboard: Where | None = None,
    mlflow: str | None = None,
) -> JobResult:
    """Run a job folder to its end. A job that fails returns a result too; one that is wrong raises `ConfigError`.

    `on_event` is called with each of the job's events. If it raises, the job is aborted and the exception goes on.
    With `debug` the job's functions and workflows run in this thread, where a debugger can stop them.
    """
    callback = None if on_event is None else EventCallback(on_event)
    chosen = Backend(backend, cpus_per_site, gpus_per_site, dict(backend_config or {}), bool(debug))
    simulation = Simulation.prepare(
        job, sites, workspace, data, from_values(overrides or {}), relay, resume, chosen, policy, start_from
    )
    trackers = open_trackers(tensorboard, mlflow)
    return run_with_progress(lambda watch: simulation.run(watch, lambda earlier: None, callback, trackers))


@dataclass(frozen=True)
class Simulation:
    """A checked job, and how it is to be run."""

    spec: JobSpec
    selection: Selection
    bundle: Bundle | None
    """None for a resume, which takes the one that the workspace has stored."""
    overrides: dict[str, str]
    """Those that were given. The `spec` of a resume also has those of its run."""
    sites: tuple[str, ...]
    workspace: Path
    data: dict[str, Path] | None
    """None if none was given: a resume then keeps the paths that the run had."""
    relay: bool
    resume: bool
    backend: Backend
    policy: Path | None
    """The settings file whose rules the sites have."""
    tried: "SiteSettings | None"
    """What that file says."""
    earlier_model: "EarlierModel | None"
    """The model that a new run starts from. A resume has it in the sites' folders."""

    @classmethod
    def prepare(
        cls,
        job: Where,
        sites: int | Sequence[str] | None,
        workspace: Where | None,
        data: Where | None,
        overrides: dict[str, str],
        relay: bool,
        resume: bool,
        backend: Backend,
        policy: Where | None = None,
        start_from: Where | None = None,
    ) -> "Simulation":
        """Check the job and the options, and bundle the job's files. The workspace is not changed yet."""
        backend.check()
        if relay and backend.pooled:
            raise ConfigError(f"{backend.title} passes models in memory, so it has no use for {option('--relay')}.")
        folder = Path(job).expanduser()
        in_force = overrides
        if resume:
            workspace, before = _run_to_resume(folder, workspace, overrides)
            kept = {key: text for key, text in before.overrides_in_force.items() if key not in overrides}
            in_force = kept | overrides
            sites = before.sites if sites is None else sites
        spec = load_job(folder, in_force, sites, started=resume)
        backend.check_executor(spec.executor)
        names = choose_sites(spec, sites)
        if sites is None and isinstance(spec.sites, int):  # only now can the names in arguments be checked
            spec = load_job(folder, in_force, names, started=resume)
        if sites is None and spec.default_sites:
            note = f"the simulation has {len(names):,} sites, {spec.default_sites.origin}"
            spec = replace(spec, notes=(*spec.notes, note))
        directory = _default_workspace(spec) if workspace is None else Path(workspace).expanduser().resolve()
        paths = None if data is None else inputs.data_paths(data, names, directory if resume else None)
        for path in (directory, *(paths or {}).values()):
            str(path).encode()  # refuses a name that is not UTF-8 now, in clear words, since it could not be sent
        if policy is not None:
            policy_file: Path | None = Path(policy).expanduser().absolute()
        else:
            policy_file = inputs.recorded_policy(directory) if resume else None
        tried = None
        if policy_file is not None:
            tried, notes = _settings_in(policy_file, backend)
            spec = replace(spec, notes=(*spec.notes, *notes))
        if _runs_jobs_in_this_python(tried, backend):
            integration_of(spec.layout).check_can_simulate()
        earlier = None if start_from is None else _earlier_model(start_from, spec, names, directory if resume else None)
        if resume:
            selection = choose_files(spec.folder)
            bundle = None
        else:
            selection, bundle = Shipment.of(spec.folder, overrides)
        return cls(
            spec,
            selection,
            bundle,
            overrides,
            names,
            directory,
            paths,
            relay,
            resume,
            backend,
            policy_file,
            tried,
            earlier,
        )

    def run(
        self,
        watch: Callable[[Event], None],
        on_start: Callable[[Path | None], None],
        callback: EventCallback | None = None,
        trackers: Sequence[Tracker] = (),
        on_tracker_fault: Callable[[str], None] = warn,
    ) -> JobResult:
        """Run the job to its end, and show each of its events to `watch`, which must not hold up the daemons' loop.

        `on_start` is called once the workspace is ready, with the place to which its earlier run went, if any did.
        On KeyboardInterrupt the job is aborted and its result written, before the interrupt goes on.
        `callback` gets the events in this thread, after those of earlier attempts. The `trackers` get those too, and
        so does one in the workspace for each other kind that the job asks for.
        """
        with open_workspace(self.workspace, self.resume), ExitStack() as stack:
            bundle = self.bundle or self._stored_bundle()
            fork_server = stack.enter_context(self._open_fork_server(bundle))
            from ..job.orders import make_order
            from .loopback import SUBMITTER

            if self.resume:
                order, data = self._prepare_resume(bundle)
                on_start(None)
            else:
                start = self.earlier_model.start if self.earlier_model else None
                order = make_order(self.spec, bundle.digest, self.overrides, self.sites, SUBMITTER, start_from=start)
                data = self._start_afresh(on_start)
            inputs.record_data(self.workspace, data, self.policy)
            given = {tracker.package for tracker in trackers}
            wanted = [package for package in self.spec.trackers if package not in given]
            if trackers := [*trackers, *in_workspace(wanted, self.workspace, on_tracker_fault)]:
                track = stack.enter_context(following(trackers, on_tracker_fault))
                for event in self._earlier_events(order):
                    track(event)
                watch = partial(_show_to_each, (watch, track))
            wait: Callable[[Future[None]], object] = wait_for
            if callback is not None:
                for event in self._earlier_events(order):
                    callback.call(event)
                stack.enter_context(calling_back(self.workspace))
                stack.callback(callback.catch_up)  # after an interrupt too, so that it hears of the job's end
                watch = partial(_show_to_each, (watch, callback.add))
                wait = callback.call_until
            session = None
            if self.backend.debug:
                from .debug.session import DebugSession

                session = DebugSession(
                    self.spec.folder, self.workspace, callback.catch_up if callback else lambda: None
                )
                wait = session.serve
            _run_in_thread(partial(self._run, order, bundle, data, watch, fork_server, session), wait)
            return JobResult.load(self.workspace)

    def _earlier_events(self, order: Order) -> Iterator[Event]:
        """The events of a resumed job so far, as `Admin.follow` gives them: without the end of the earlier attempt."""
        from ..report.workspace_result import stored_events

        events = stored_events(self.workspace, order.job) if self.resume else ()
        return (event for event in events if not isinstance(event, JobFinished))

    def _start_afresh(self, on_start: Callable[[Path | None], None]) -> dict[str, Path]:
        """Move the earlier run aside, and return the data paths. The job's own files are in the bundle by now."""
        data = self.data or {}
        inputs.check_inputs_can_move(self.spec, data, self.workspace)
        with self.earlier_model.given_to(self.sites, self.workspace) if self.earlier_model else nullcontext():
            earlier = move_run_aside(self.workspace)
        on_start(earlier)
        return data if earlier is None else inputs.follow_move(data, self.workspace, earlier)

    def _stored_bundle(self) -> Bundle:
        from .resuming import stored_bundle

        return stored_bundle(self.workspace)

    def _prepare_resume(self, bundle: Bundle) -> tuple[Order, dict[str, Path]]:
        """Return the order and the data paths of the next attempt."""
        from .resuming import changed_files, resumed_order

        order = resumed_order(
            self.workspace, self.spec, self.sites, self.overrides, changed_files(bundle, self.selection)
        )
        return order, inputs.recorded_data(self.workspace, bundle) if self.data is None else self.data

    def _open_fork_server(self, bundle: Bundle) -> AbstractContextManager[ForkServer | None]:
        """Start the fork server, if the backend has one. It is started early, to import while this process does."""
        if self.backend.pooled:
            return nullcontext()
        environment = self.backend.site_environments(len(self.sites))[0]
        sources = [bytes(code) for name, (_, code) in files_of(bundle.data).items() if name.endswith(".py")]
        return open_fork_server(environment, [name for name in LIBRARIES if imports_in(sources, name)])

    async def _run(
        self,
        order: Order,
        bundle: Bundle,
        data: dict[str, Path],
        watch: Callable[[Event], None],
        fork_server: ForkServer | None,
        session: "DebugSession | None",
        interrupted: Future[str],
    ) -> None:
        from .history import write_history
        from .loopback import run_federation
        from .resuming import plans_of

        stop = asyncio.wrap_future(interrupted)
        try:
            await run_federation(
                order,
                bundle,
                plans=plans_of(self.spec, self.sites) if self.resume else (),
                workspace=self.workspace,
                data=data,
                relay=self.relay,
                backend=self.backend,
                tried=self.tried,
                fork_server=fork_server,
                pooled_run=None if session is None else session.make_run,
                watch=watch,
                interrupted=stop,
            )
        finally:
            write_history(self.workspace, order.job, self.selection, self.spec.executor if self.spec.layout else None)


def _earlier_model(where: Where, spec: JobSpec, sites: tuple[str, ...], resumed: Path | None) -> "EarlierModel | None":
    """The model that `--from` names, or None for a run that goes on in the workspace `resumed`."""
    from ..job.orders import require_can_start_from
    from .earlier_model import EarlierModel, require_same_start  # late, since it imports NumPy

    require_can_start_from(spec)
    if not isinstance(where, str | os.PathLike) or where == "":
        raise ConfigError(f"{option('--from')} takes the path of a result's folder, not {where!r:.60}.")
    if resumed is None:
        return EarlierModel.find(os.fspath(where), spec, sites)
    require_same_start(os.fspath(where), resumed)
    return None


def _runs_jobs_in_this_python(tried: "SiteSettings | None", backend: Backend) -> bool:
    return tried is None or backend.pooled or not (tried.python or tried.launcher)


def _default_workspace(spec: JobSpec) -> Path:
    return Path("runs", as_file_name(spec.name)).resolve()


def _run_to_resume(folder: Path, workspace: Where | None, overrides: dict[str, str]) -> tuple[Path, Order]:
    """The workspace of a resume, and the order of its latest attempt."""
    from .resuming import stored_job

    if workspace is not None:
        directory = Path(workspace).expanduser().resolve()
    else:
        try:
            renaming = {key: text for key, text in overrides.items() if key == "job.name"}
            directory = _default_workspace(load_job(folder, renaming, started=True))
        except ConfigError:  # the job may be whole only with its overrides
            directory = _default_workspace(load_job(folder, overrides, started=True))
    with open_workspace(directory, resume=True):
        order = stored_job(directory).order
    if reason := integration_of(order.layout).why_no_resume:
        raise ConfigError(f"cannot resume the job in {directory}: {reason}, without {option('--resume')}.")
    return directory, order


def _settings_in(file: Path, backend: Backend) -> tuple["SiteSettings", tuple[str, ...]]:
    """A site's settings, and notes on those that the backend does not follow."""
    # Imported late, so that a run without a policy starts its fork server sooner.
    from .policy import check_executor_keys, settings_to_try

    if not os.path.isfile(file):  # noqa: PTH113 (Path's can raise)
        raise ConfigError(f"{option('--policy')}: {file} is not a file. Name a site's settings.yaml.")
    settings = settings_to_try(file)
    return settings, check_executor_keys(file, settings, backend)


def _show_to_each(watchers: Sequence[Callable[[Event], None]], event: Event) -> None:
    for watch in watchers:
        watch(event)


def _run_in_thread(
    work: Callable[[Future[str]], Coroutine[Any, Any, None]], wait: Callable[[Future[None]], object] = wait_for
) -> None:
    """Run `work` on a loop in a new thread, since the caller's may have a running loop already, as in a notebook.

    An interrupt sets the future that `work` gets, and is raised once `work` has ended. So is any other exception
    of `wait`, which this thread calls meanwhile.
    """
    interrupted: Future[str] = Future()
    ended: Future[None] = Future()  # made here, since the interrupt may come while the thread is being started

    def run() -> None:
        if ended.set_running_or_notify_cancel():
            try:
                ended.set_result(asyncio.run(work(interrupted)))
            except BaseException as error:
                ended.set_exception(error)

    try:
        threading.Thread(target=run, name="ccwf simulation").start()
        wait(ended)
    except BaseException as error:
        by_callback = isinstance(error, Exception) and wait is not wait_for
        interrupted.set_result(f"on_event raised {type(error).__name__}" if by_callback else "it was interrupted")
        ended.cancel()  # only if the work has not begun
        while not ended.done():
            with suppress(KeyboardInterrupt):  # stopping takes a moment, and must not be cut short
                wait_for(ended)
        raise
    ended.result()
