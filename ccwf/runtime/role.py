"""The engine's main loop in a job process, which the roles of a site and of the server share."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import Error, ProtocolError, SiteError, TaskError, first_of, is_machine_fault
from ..execution.disclosure import Disclosure
from ..gate.peer_gate import PeerGate
from ..gate.record import SentRecord
from ..protocol.events import Notice
from ..protocol.messages import (
    Answer,
    Configure,
    Down,
    End,
    Failed,
    FromJobProcess,
    Recorded,
    Renewed,
    StateNoted,
    Stop,
    View,
)
from ..protocol.plan import Plan
from ..protocol.policy import SiteRules, must_seal
from ..protocol.results import outputs_before
from ..sandbox.commands import PythonCommand, plain_python
from ..storage.frozen_files import unfinished_frozen_files, unused_frozen_files
from ..storage.recovery_files import RECOVERY, Point, RecoveryFiles, are_small, delete
from ..wire.peers import MAX_MESSAGE, Hooks, Peers
from ..workflow.controller_base import ControllerBase
from ..workflow.value_codec import to_bytes
from .activity import BYTES_DELAY, ActivityTracker, crowd_delay
from .checkpoints import Checkpoints
from .messenger import Messenger
from .shards.agreed_models import AgreedModels
from .shared_process import SharedProcess
from .sums.outbox import Outbox
from .task_runner import TaskRunner
from .view_session import ViewSession

MAX_FORGERY_NOTICES = 20  # for each job process, so that a flood of bad frames does not fill the job's events
LAST_COMMIT = 0.75  # seconds that a failure waits for a checkpoint that is being written


@dataclass(frozen=True, kw_only=True)
class RoleSetup:
    """What a role is given by the process that runs it."""

    connect: Callable[[Hooks], Peers]
    """Opens the transport to the other job processes."""
    tasks: TaskRunner
    emit: Callable[[FromJobProcess], None]
    """Sends a message to the daemon."""
    rules: SiteRules
    disclosure: Disclosure
    python_command: Callable[[], PythonCommand] = plain_python
    """Gives the way in which the site starts a process for the job's code."""
    shared: SharedProcess | None = None
    """Given if other sites' roles run in the same process."""
    record: SentRecord | None = None
    """Given if the site records what leaves it."""


@dataclass(frozen=True, kw_only=True)
class ViewParts:
    """The objects that a role makes for each view, and drops when it ends. A workflow gets only the `session`."""

    view: View
    plan: Plan
    messenger: Messenger
    tracker: ActivityTracker
    checkpoints: Checkpoints
    session: ViewSession


class JobRole:
    """The part that a job process plays in a job: the base of `SiteRole` and `ServerRole`.

    A role takes the supervisor's messages in order. Each `View` cancels all work of the view before, and runs the
    role's half of the workflow anew from the last commit. That is the only way in which a job recovers.
    """

    def __init__(self, setup: RoleSetup) -> None:
        tasks = setup.tasks
        self._tasks = tasks
        self._job = tasks.job
        self._emit = setup.emit
        self._rules = setup.rules
        self._disclosure = setup.disclosure
        self._shared = setup.shared
        self._site = tasks.site
        self._plans = tasks.job.plans
        self._peers = setup.connect(Hooks(self._on_bytes_moved, self._on_forgery, self._fail))
        self._gate = PeerGate(self._peers, setup.rules, setup.record, tasks.job.id)
        self._checkpoint_files = RecoveryFiles(tasks.directory / RECOVERY, "checkpoint")
        self._outbox = Outbox(tasks.directory)
        self._agreed = AgreedModels()
        delete(unfinished_frozen_files(tasks.directory / RECOVERY))
        self._parts: ViewParts | None = None  # None between views
        self._running: set[asyncio.Task[None]] = set()  # the tasks of the present view
        self._configured: Plan | None = None  # of the workflow that was last configured
        self._present_plan = self._plans[0]  # of the latest config task, even while it is being done
        self._view = 0
        self._forgeries = 0

    async def run(self, messages: Callable[[], Awaitable[Down]]) -> None:
        """Handle what `messages` returns, one message at a time, until cancelled."""
        try:
            while True:
                message = await messages()
                await self._reporting_failure(self._handle(message), getattr(message, "task", None))
        finally:
            await self._leave_view()
            await self._tasks.close()
            self._peers.close()

    async def _configure(self, plan: Plan, extra: bytes) -> Mapping[str, Any]:
        """Prepare this role's half of a workflow, and return the config or the reply to it."""
        raise NotImplementedError

    def _begin(self, parts: ViewParts) -> None:
        """Start this role's work in a new view, with `_spawn`."""
        raise NotImplementedError

    async def _attach(self, controller: ControllerBase, parts: ViewParts) -> None:
        """Connect a workflow's half to the engine, and set the attributes from which it starts in this view."""
        controller._engine = parts.session
        controller.sites = parts.view.live
        controller.rounds = parts.session.rounds
        controller.starting_site = parts.plan.starter_among(parts.view.live)
        controller.checkpoint = None
        # Only the side that commits resumes from the checkpoint. Above all, the server may not read that of the sites.
        commit = parts.view.checkpoint
        if commit and parts.checkpoints.may_commit and (parts.plan.copies_checkpoints or self._site in commit.holders):
            controller.checkpoint, _ = await parts.checkpoints.fetch_own(commit)

    async def _handle(self, message: Down) -> None:
        match message:
            case Configure(task, _, plan, extra):
                earliest = self._configured.index if self._configured else 0  # the server may not go back
                if plan not in self._plans[earliest:]:
                    raise ProtocolError("the server's settings for the workflow are not those of the signed job")
                await self._leave_view()
                self._present_plan = plan
                if plan != self._configured:
                    self._agreed.replace({})  # the last workflow's model, whose memory this one may need
                reply = await self._configure(plan, extra)
                self._emit(Answer(task, data=_encode_config(reply)))
                self._configured = plan
            case View():
                await self._enter(message)
            case Recorded(view, round, needed) if self._parts is not None and view == self._view:
                self._parts.checkpoints.on_recorded(round)
                self._tasks.forget_updates(round)
                await self._discard_inputs_of_sums(self._parts.plan, round)
                await self._delete_unneeded_files(Point(view, round), self._parts.view, needed)
            case StateNoted(view) if view == self._view:
                self._tasks.stop_awaiting_note()
            case Stop(view) if self._parts is not None and view == self._view:
                self._parts.checkpoints.stopping = True
            case Renewed(card):
                self._peers.renew(card)
            case End():
                await self._leave_view()

    async def _enter(self, view: View) -> None:
        """Check a new view against the signed job, end the present one, and begin the new one."""
        if view.number <= self._view:
            raise ProtocolError(f"the server sent view {view.number} out of turn")
        plan = self._job.check_view(view)
        await self._leave_view()
        self._view = view.number
        if self._site not in view.states:
            self._tasks.await_note_in(view.number)
        self._outbox.reopened = view.reopened
        # Every participant fetches the earlier outputs, which `private_p2p: false` of this workflow must not expose.
        has_private_output = any(self._plans[index].private for index in outputs_before(plan.index, view.results))
        self._peers.enter(view.number, view.cards, must_seal(self._rules, plan) or has_private_output)
        if view.closing:
            self._tasks.forget_updates(math.inf)
            await self._discard_inputs_of_sums(plan, math.inf)
            # Only a closing view deletes files as it begins. Any other waits until its first commit is recorded, since
            # a server that runs from an old backup does not know of the latest checkpoint and would have it deleted.
            await self._delete_unneeded_files(Point(view.number, -1), view, view.needed)
        self._parts = self._make_parts(view, plan)
        self._begin(self._parts)

    def _make_parts(self, view: View, plan: Plan) -> ViewParts:
        delay = crowd_delay(len(view.live), plan.progress_timeout) if self._shared else 0
        tracker = ActivityTracker(view.number, self._emit, delay)
        messenger = Messenger(self._peers, self._gate, tracker, plan, self._tasks.known_parts)
        checkpoints = Checkpoints(
            view,
            self._plans,
            messenger=messenger,
            tracker=tracker,
            files=self._checkpoint_files,
            agreed=self._agreed,
            offload=self._tasks.offload,
            local=self._job.local,
            spawn=self._spawn,
            emit=self._emit,
        )
        session = ViewSession(
            view,
            messenger=messenger,
            tracker=tracker,
            checkpoints=checkpoints,
            tasks=self._tasks,
            emit=self._emit,
            share_logs=self._disclosure.share_logs,
            outbox=self._outbox,
            sealed=plan.private and self._shared is None,
            floor=self._rules.colluders + 2,
            patient_column=self._rules.privacy.patient if self._rules.privacy else None,
        )
        tracker.round = session.current_round
        tracker.silent_peers = self._peers.silent_peers
        messenger.round = session.last_active_round
        return ViewParts(
            view=view, plan=plan, messenger=messenger, tracker=tracker, checkpoints=checkpoints, session=session
        )

    async def _discard_inputs_of_sums(self, plan: Plan, round: float) -> None:
        if self._outbox.has_inputs():
            await self._tasks.offload(self._outbox.discard, plan.index, round)

    async def _delete_unneeded_files(self, now: Point, view: View, needed: Sequence[tuple[int, int]]) -> None:
        """Delete the checkpoints and saved states from before `now` that no later view can go back to."""
        line = view.line if view.closing else view.line | {now.view: now.round}
        commits = [Point(*point) for point in needed]
        ends = [Point(*point) for point in view.ends]
        paths = self._checkpoint_files.release(now, commits)
        if paths := [*paths, *self._tasks.release_files(now, line, commits, ends)]:
            if are_small(paths):
                delete(paths)
            else:
                await self._tasks.offload(delete, paths)
            if in_use := self._tasks.known_parts.digests():  # in this thread, so that no part comes into use meanwhile
                delete(unused_frozen_files(self._tasks.directory / RECOVERY, in_use))

    async def _leave_view(self) -> None:
        """Cancel the present view's tasks, and wait until they have ended."""
        if self._parts is not None:
            self._parts.tracker.stop()
        self._parts = None
        self._tasks.stop_awaiting_note()
        running = self._running
        self._running = set()
        for task in running:
            task.cancel()
        if running:
            await asyncio.wait(running)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in a task that ends with the present view, and whose failure is reported."""
        task = asyncio.create_task(self._reporting_failure(work))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: work.close())  # or one that is cancelled before it starts warns of `work`

    async def _run_workflow(self, code: Awaitable[None], checkpoints: Checkpoints) -> None:
        """Await a workflow's `run` or `sub_flow`. Its error waits until the outputs that it has committed are recorded.

        A failure gives other commits only a moment, since they can be made again. An output may say what went wrong.
        """
        try:
            await code
        except Exception as error:
            try:
                if checkpoints.has_committed_output:
                    await checkpoints.wait_for_commits()
            except asyncio.CancelledError:  # the next view may go on after the commit, and not meet the error again
                self._fail(error)
                raise
            raise

    async def _reporting_failure(self, work: Awaitable[None], task: int | None = None) -> None:
        """Await `work`, and report whatever it raises. `task` is the number of the request that it answers."""
        try:
            await work
        except BaseException as error:  # which includes the SystemExit of a workflow that calls sys.exit
            if isinstance(error, GeneratorExit) or self._was_cancelled(error):
                raise asyncio.CancelledError from None
            if self._parts is not None and task is None:
                # Let the last commit reach the server first, so that a resume does not repeat that round.
                with suppress(TimeoutError):
                    async with asyncio.timeout(LAST_COMMIT):
                        await self._parts.checkpoints.all_recorded()
            self._fail(error, task)

    def _was_cancelled(self, error: BaseException) -> bool:
        """Whether the engine has cancelled the current task, which then ends in silence whatever it raises.

        `cancelling` alone cannot tell: in Python 3.11 a failed `TaskGroup` leaves it set in the task that awaits it.
        """
        current = asyncio.current_task()
        if current is None or not current.cancelling():
            return False
        return current not in self._running or isinstance(error, asyncio.CancelledError)

    def _fail(self, error: BaseException, task: int | None = None) -> None:
        """Report an error: as the answer to the request `task`, or else as the workflow's failure."""
        error = first_of(error)
        text = self._put_in_words(error)
        unfit = self._makes_site_unfit(error)
        if task is not None and not unfit:
            self._emit(Answer(task, text))
        else:
            round = self._parts.session.current_round() if self._parts else None
            self._emit(Failed(text, round, error.site if isinstance(error, SiteError) else None, unfit))

    def _makes_site_unfit(self, error: BaseException) -> bool:
        """Whether the error is this site's own, and the workflow may go on without the site."""
        plan = self._present_plan
        is_excused = plan.absent_on_error and isinstance(first_of(error), TaskError)
        return plan.tolerates_faults_of(self._site) and (is_excused or is_machine_fault(error))

    def _put_in_words(self, error: BaseException) -> str:
        return self._disclosure.put_in_words(error, self._job.folder)

    def _on_bytes_moved(self) -> None:
        """Count a transfer's bytes as progress, so that a slow link is not taken for a stuck workflow."""
        if self._parts is not None:
            self._parts.tracker.touch(BYTES_DELAY)

    def _on_forgery(self, detail: str) -> None:
        self._forgeries += 1
        if self._forgeries <= MAX_FORGERY_NOTICES:
            self._emit(Notice(time.time(), "frame_refused", self._site, None, detail))


def _encode_config(values: Mapping[str, Any]) -> bytes:
    """Encode a config or its reply. These pass through the server unsealed, so they may hold no weights."""
    if not isinstance(values, Mapping):
        raise Error(f"prepare_config and configure return a dict, not {type(values).__name__}")
    body, models = to_bytes(values, "the config")
    if models or len(body) > MAX_MESSAGE:
        raise Error(f"a config and its reply hold plain values of up to {MAX_MESSAGE >> 20} MiB, and no arrays")
    return body
