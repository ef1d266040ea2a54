"""The entry point of a job process.

It runs a site's or the server's half of each workflow, and holds the job's keys and its sockets to peers. The job's
functions and scripts run in a child, the executor's process, so this one serves its peers whatever they do.
"""

import asyncio
import faulthandler
import gc
import os
import socket
import sys
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ..errors import Error, NotAuthorized, SiteError, is_disk_fault
from ..execution.answer_checks import AnswerChecks
from ..execution.calls import Call, Outcome, Task
from ..execution.disclosure import Disclosure
from ..execution.loaded_job import LoadedJob
from ..execution.reply_files import ReplyFiles
from ..gate.kept_files import warning_of_kept_files
from ..gate.record import SentRecord
from ..gate.task_gate import TaskGate
from ..job.integration import integration_of
from ..job.load import load_for_engine
from ..job.orders import check_workflows_from, declared_contributors, job_of
from ..job.resuming import check_changes
from ..job.spec import choose_sites
from ..logs import log
from ..protocol.messages import Died, Down, Pulse, Redial
from ..protocol.policy import check_approved_code
from ..runtime.role import RoleSetup
from ..runtime.server_role import ServerRole
from ..runtime.site_role import SiteRole
from ..runtime.task_runner import Runner, TaskRunner
from ..sandbox.commands import PythonCommand
from ..sandbox.data_guard import DataGuard
from ..sandbox.settings import JobFolders
from ..tensors.buffers import reuse_shared_memory
from ..trust.credentials import SERVER
from ..wire.lanes import SocketLanes
from ..wire.peers import SealedPeers
from ..wire.sockets import TRAFFIC, Curve
from . import executor_main
from .daemon_pipe import DaemonPipe
from .executor_main import ExecutorSetup
from .executor_process import ExecutorOnDemand, ExecutorProcess, StartedExecutor, python_command, start_executor
from .export import Export, export_apart
from .pipe import FORK_EXECUTOR, Setup


def fork_executor(descriptor: int) -> StartedExecutor:
    """Fork the executor's process, which spares it the imports. This returns only in the job process.

    It must come first, before the job process has read its keys from `descriptor`, opened a socket or begun a thread.
    """
    ours, theirs = socket.socketpair()
    pid = os.fork()
    _seed_anew()
    if pid == 0:
        ours.close()
        os.close(descriptor)
        executor_main.main(theirs.detach())
        sys.exit()
    theirs.close()
    return StartedExecutor(pid, ours, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _seed_anew() -> None:
    """Forks would otherwise all draw the same numbers, where separately started processes do not."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main(descriptor: int, forked: StartedExecutor | None) -> None:
    """`forked` is the executor's process, if that has been started already."""
    faulthandler.enable()  # a crash in native code leaves its Python stack in the log
    daemon = DaemonPipe(descriptor)
    daemon.start_pulse(_pulse)
    try:
        setup: Setup = daemon.read(Setup)
    except EOFError:
        return
    site = setup.site
    disclosure = Disclosure(
        share_logs=site.rules.share_logs,
        job=setup.credential.job,
        data=site.data,
        deployed=site.deployed,
        state=str(Path(setup.directory).parent.parent) if site.deployed else None,  # which holds jobs/<id>
    )
    folders = JobFolders(Path(setup.directory, "code"), Path(setup.directory, "work"), JobFolders.data_path(site.data))
    command = cache(partial(python_command, setup.executor, folders))
    executor = forked
    try:
        if executor is None and setup.credential.site != SERVER:  # most jobs make no call at the server
            executor = start_executor(command())
    except (Error, OSError) as error:
        log.error("%s", error)
        # The error names the site's paths, so a deployed site keeps it.
        cause = "Its log of the job says why" if site.deployed else f"The cause: {error}"
        by_disk = is_disk_fault(error)
        daemon.tell(
            Died(f"it cannot start a job's code as its settings say. {cause}", refused=not by_disk, unfit=by_disk)
        )
        return
    if setup.privacy:  # a workflow's class runs in this process
        DataGuard().install(folders.data, Path(setup.directory))
    job = _load(setup, disclosure)
    if isinstance(job, Died):
        daemon.tell(job)
        return
    try:
        asyncio.run(_run(daemon, setup, job, disclosure, executor, command))
    except OSError as error:  # of the machine, since the role reports all that the job's code raises
        daemon.tell(Died(disclosure.put_in_words(error), unfit=True))


async def _run(
    daemon: DaemonPipe,
    setup: Setup,
    job: LoadedJob,
    disclosure: Disclosure,
    started: StartedExecutor | None,
    command: Callable[[], PythonCommand],
) -> None:
    """Run the job. Unless its executor's process is `started` already, the first call starts it with `command`."""
    daemon.watch_loop()
    directory = Path(setup.directory)
    executor_setup = ExecutorSetup(
        job=job.id,
        directory=setup.directory,
        overrides=setup.overrides,
        sites=setup.sites,
        attempt=setup.attempt,
        data=setup.site.data,
        private=bool(setup.privacy),
        table=setup.site.table,
        node_config=setup.site.node_config,
        disclosure=disclosure,
    )
    confined = setup.executor.confines
    checks = AnswerChecks(job, setup.credential.site, share_logs=disclosure.share_logs, confined=confined)
    # Code that is not confined can read and change all that this process holds anyway, so it may share more.
    files = ReplyFiles(directory, lends=not confined)
    if not confined:
        reuse_shared_memory()
    gate = TaskGate(setup.credential.site, setup.site.rules, job.plans, daemon.tell)
    executor = ExecutorOnDemand(
        lambda: ExecutorProcess(started or start_executor(command()), files, gate.from_code, checks), executor_setup
    )
    run = warning_of_kept_files(
        partial(_run_call, setup, executor), directory, setup.site.rules, job.plans, daemon.tell
    )
    async with aclosing(executor):
        if started is not None:
            await executor.started()  # so that its death is noticed before the first call
        if refusal := await _refusal_for_packages(job, setup.credential.site, run):
            daemon.tell(refusal)
            return
        tasks = TaskRunner(job, setup.credential.site, directory, run, asyncio.to_thread, daemon.tell, gate=gate)
        await _play_role(daemon, setup, tasks, disclosure, command)


async def _refusal_for_packages(job: LoadedJob, site: str, run: Runner) -> Died | None:
    """Check `requires` at once, so that a site which joins only a later workflow refuses the job before it starts."""
    if job.requires and site != SERVER:
        try:
            await run(Call(Task.CHECK_PACKAGES, site))
        except SiteError as error:
            if is_disk_fault(error):
                return Died(f"cannot run the job: {error}", unfit=True)
            return Died(f"it refused the job: {error}", refused=True)
    return None


async def _run_call(setup: Setup, executor: ExecutorOnDemand, call: Call) -> Outcome:
    """Have the executor's process do a call. A confined one cannot export, since it may not write to the models."""
    if call.task is not Task.EXPORT or not setup.executor.confines:
        process = await executor.started()
        return await process.run(call)
    export = Export(
        code=str(Path(setup.directory, "code")),
        overrides=setup.overrides,
        sites=setup.sites,
        site=call.site,
        folder=setup.directory,
        result=call.result,
        remove=call.model is None,
    )
    await asyncio.to_thread(export_apart, export, setup.executor)
    return Outcome()


def _load(setup: Setup, disclosure: Disclosure) -> LoadedJob | Died:
    """The job, or else why this site cannot or will not run it."""
    folder = Path(setup.directory, "code")
    allowed = setup.site.approved or not setup.executor.confines
    try:
        spec = load_for_engine(folder, setup.overrides, setup.sites, allow_own_classes=allowed)
        if spec.secure != setup.secure:
            raise NotAuthorized("its order and its files do not agree on whether it is secure")
        if spec.privacy != setup.privacy:
            raise NotAuthorized("its order and its files do not agree on what it costs in privacy")
        if declared_contributors(spec, setup.sites) != setup.contributors:
            raise NotAuthorized("its order and its files do not agree on its contributors")
        if integration_of(spec.layout).first_site_is_special:  # which the owner is shown, and approves, by the order
            if spec.layout != setup.layout:
                raise NotAuthorized("its order and its files do not agree on its layout")
            if choose_sites(spec, setup.sites)[0] != setup.sites[0]:
                raise NotAuthorized("its order and its overrides do not agree on its first site")
        check_workflows_from(setup.start_from, spec, setup.sites)
        check_changes(spec, setup.changes)
        check_approved_code(
            setup.site.rules,
            ordered_name=setup.name,
            name=setup.name if spec.name == folder.name else spec.name,  # a job with no name gets its folder's
            overrides=spec.overrides,
            replaced=spec.replaced_more_than_numbers,
            approved=(*setup.site.approved_overrides, *setup.changes),
        )
    except NotAuthorized as error:
        return Died(f"it refused the job: {error}", refused=True)
    except (Error, OSError) as error:
        return Died(disclosure.put_in_words(error), unfit=is_disk_fault(error, of_jobs_code=True))
    return replace(
        job_of(spec, setup.credential.job, setup.sites, attempt=setup.attempt),
        reopenings=setup.reopenings,
        bundle=setup.bundle,
        start_from=setup.start_from,
    )


async def _play_role(
    daemon: DaemonPipe, setup: Setup, tasks: TaskRunner, disclosure: Disclosure, command: Callable[[], PythonCommand]
) -> None:
    """Act on the server's messages, which the daemon passes on, until the daemon closes the pipe."""
    credential = setup.credential
    site = setup.site
    loop = asyncio.get_running_loop()
    curve = Curve(credential.curve, site.server_key)
    with closing(SocketLanes(site.server, curve, site.listen, site.advertise, dials_peers=site.dials_peers)) as lanes:
        kind = ServerRole if credential.site == SERVER else SiteRole
        connect = partial(SealedPeers, credential, (*setup.sites, SERVER), lanes)
        record = None if site.record is None else SentRecord(Path(site.record), durable=site.deployed)
        role = kind(
            RoleSetup(
                connect=connect,
                tasks=tasks,
                emit=daemon.tell,
                rules=site.rules,
                disclosure=disclosure,
                python_command=command,
                record=record,
            )
        )
        inbox: asyncio.Queue[Down] = asyncio.Queue()  # it holds no more than the server sends: a few per view

        async def next_message() -> Down:
            await lanes.connected.wait()  # a peer's first message would be lost until then
            return await inbox.get()

        def on_readable() -> None:
            try:
                message = daemon.read(Down)
            except EOFError:
                loop.remove_reader(daemon.socket)
                working.cancel()
                return
            if isinstance(message, Redial):
                lanes.redial()
            else:
                inbox.put_nowait(message)

        working = asyncio.create_task(role.run(next_message))
        loop.add_reader(daemon.socket, on_readable)
        with suppress(asyncio.CancelledError):
            await working
    daemon.tell(_pulse())  # with the bytes since the last


def _pulse() -> Pulse:
    return Pulse(TRAFFIC.sent, TRAFFIC.received)


if __name__ == "__main__":
    gc.freeze()  # the collector then skips the imported modules, so that a fork shares their pages and exits sooner
    _, *flags, pipe = sys.argv
    del sys.argv[1:]
    main(int(pipe), fork_executor(int(pipe)) if FORK_EXECUTOR in flags else None)
