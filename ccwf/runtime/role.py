"""A job process: it takes the server's messages in order, and runs a workflow's half anew in each view."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..errors import Error, ProtocolError, SiteError, first_of
from ..execution.disclosure import Disclosure
from ..protocol.events import Notice
from ..protocol.messages import Answer, Configure, Down, End, Failed, FromJobProcess, Recorded, View
from ..protocol.plan import Plan
from ..protocol.policy import SiteRules, must_seal
from ..storage.recovery_files import RECOVERY, Point, RecoveryFiles, delete
from ..wire.peers import MAX_MESSAGE, Hooks, Peers
from ..workflow.controller_base import ControllerBase
from ..workflow.value_codec import to_bytes
from .activity import BYTES_DELAY, ActivityTracker, crowd_delay
from .checkpoints import Checkpoints
from .messenger import Messenger
from .shared_process import SharedProcess
from .task_runner import TaskRunner
from .view_session import ViewSession

MAX_FORGERY_NOTICES = 20
LAST_COMMIT = 0.75  # seconds that a failure waits for a checkpoint that is being written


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
    """What a site's and the server's job process have in common."""

    def __init__(
        self,
        connect: Callable[[Hooks], Peers],
        tasks: TaskRunner,
        emit: Callable[[FromJobProcess], None],
        *,
        rules: SiteRules,
        disclosure: Disclosure,
        shared: SharedProcess | None = None,
    ) -> None:
        self._tasks = tasks
        self._job = tasks.job
        self._emit = emit
        self._rules = rules
        self._disclosure = disclosure
        self._shared = shared
        self._site, self._plans = tasks.site, tasks.job.plans
        self._peers = connect(Hooks(self._on_moved, self._on_forgery, self._fail))
        self._shelf = RecoveryFiles(tasks.directory / RECOVERY, "checkpoint")
        self._parts: ViewParts | None = None
        self._running: set[asyncio.Task[None]] = set()
        self._configured: Plan | None = None
        self._view = self._forgeries = 0

    async def run(self, messages: Callable[[], Awaitable[Down]]) -> None:
        try:
            while True:
                message = await messages()
                await self._guard(self._handle(message), getattr(message, "task", None))
        finally:
            await self._leave_view()
            await self._tasks.close()
            self._peers.close()

    async def _configure(self, plan: Plan, extra: bytes) -> Mapping[str, Any]:
        raise NotImplementedError

    def _begin(self, parts: ViewParts) -> None:
        raise NotImplementedError

    async def _attach(self, controller: ControllerBase, parts: ViewParts) -> None:
        """Connect a workflow's half to the engine, and set the attributes from which it starts in this view."""
        controller._engine = parts.session
        controller.sites = parts.view.live
        controller.rounds = parts.session.rounds
        controller.starting_site = parts.plan.starter_among(parts.view.live)
        controller.checkpoint = None
        # Only the side that commits resumes from the checkpoint. Above all, the server may not read that of the sites.
        if parts.view.checkpoint and parts.checkpoints.may_commit:
            controller.checkpoint, _ = await parts.checkpoints.fetch_own(parts.view.checkpoint)

    async def _handle(self, message: Down) -> None:
        match message:
            case Configure(task, _, plan, extra):
                if plan not in self._plans[self._configured.index if self._configured else 0 :]:
                    raise ProtocolError("the server's settings for the workflow are not those of the signed job")
                await self._leave_view()
                self._emit(Answer(task, data=_plain(await self._configure(plan, extra))))
                self._configured = plan
            case View():
                await self._enter(message)
            case Recorded(view, round, needed) if self._parts is not None and view == self._view:
                self._parts.checkpoints.on_recorded(round)
                self._tasks.forget_updates(round)
                await self._prune(Point(view, round), self._parts.view.line | {view: round}, needed)
            case End():
                await self._leave_view()

    async def _enter(self, view: View) -> None:
        if view.number <= self._view:
            raise ProtocolError(f"the server sent view {view.number} out of turn")
        plan = self._job.check_view(view)
        await self._leave_view()
        self._view = view.number
        self._peers.enter(view.number, view.cards, must_seal(self._rules, plan))
        if view.closing:
            self._tasks.forget_updates(math.inf)
            # Any other view waits for its first commit: a server that runs from an old backup does not know the latest.
            await self._prune(Point(view.number, -1), view.line, view.needed)
        delay = crowd_delay(len(view.live), plan.progress_timeout) if self._shared else 0
        tracker = ActivityTracker(view.number, self._emit, delay)
        messenger = Messenger(self._peers, tracker, view.workflow, self._rules)
        checkpoints = Checkpoints(
            view,
            self._plans,
            messenger=messenger,
            tracker=tracker,
            files=self._shelf,
            offload=self._tasks.offload,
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
        )
        tracker.round = session.current_round
        self._parts = ViewParts(
            view=view, plan=plan, messenger=messenger, tracker=tracker, checkpoints=checkpoints, session=session
        )
        self._begin(self._parts)

    async def _prune(self, now: Point, line: Mapping[int, int], needed: Sequence[tuple[int, int]]) -> None:
        paths = self._shelf.release(now, [Point(*point) for point in needed])
        if paths := [*paths, *self._tasks.release_files(now, line)]:
            await self._tasks.offload(delete, paths)

    async def _leave_view(self) -> None:
        if self._parts is not None:
            self._parts.tracker.stop()
        running, self._running, self._parts = self._running, set(), None
        for task in running:
            task.cancel()
        if running:
            await asyncio.wait(running)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := asyncio.create_task(self._guard(work)))
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: work.close())  # for a task that is cancelled before it has begun

    async def _guard(self, work: Awaitable[None], task: int | None = None) -> None:
        try:
            await work
        except BaseException as error:  # sys.exit in a workflow too
            current = asyncio.current_task()
            if isinstance(error, GeneratorExit) or (current is not None and current.cancelling()):
                raise asyncio.CancelledError from None
            if self._parts is not None and task is None:  # so that the round before the failure is not done again
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._parts.checkpoints.all_recorded(), LAST_COMMIT)
            self._fail(error, task)

    def _fail(self, error: BaseException, task: int | None = None) -> None:
        error = first_of(error)
        text = self._put_in_words(error)
        if task is not None:
            self._emit(Answer(task, text))
        else:
            round = self._parts.session.current_round() if self._parts else None
            self._emit(Failed(text, round, error.site if isinstance(error, SiteError) else None))

    def _put_in_words(self, error: BaseException) -> str:
        return self._disclosure.put_in_words(error, self._job.folder)

    def _on_moved(self) -> None:
        if self._parts is not None:
            self._parts.tracker.touch(BYTES_DELAY)

    def _on_forgery(self, detail: str) -> None:
        self._forgeries += 1
        if self._forgeries <= MAX_FORGERY_NOTICES:
            self._emit(Notice(time.time(), "frame_refused", self._site, None, detail))


def _plain(values: Mapping[str, Any]) -> bytes:
    """What passes through the server unsealed, which weights must never do."""
    if not isinstance(values, Mapping):
        raise Error(f"prepare_config and configure return a dict, not {type(values).__name__}")
    body, models = to_bytes(values, "the config")
    if models or len(body) > MAX_MESSAGE:
        raise Error(f"a config and its reply hold plain values of up to {MAX_MESSAGE >> 20} MiB, and no arrays")
    return body
