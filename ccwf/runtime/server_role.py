"""The role of the server's job process."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..protocol.messages import Answer, Done, Down, Hook, Observe, Planned, Start
from ..protocol.plan import Plan
from ..workflow.grid import Grid, Reply
from ..workflow.records import StatusReport
from ..workflow.value_codec import from_bytes
from .messenger import Messenger
from .role import JobRole, RoleSetup, ViewParts
from .view_session import GRID_TOPIC


class ServerRole(JobRole):
    """The server's part in a job: it calls the hooks of each workflow's server controller, and runs its `sub_flow`.

    These are job code, which the server's daemon never loads. For the same reason this role tells the daemon the job's
    plans. To the sites it is one more peer.
    """

    def __init__(self, setup: RoleSetup) -> None:
        super().__init__(setup)
        self._controller = self._job.workflows[0].controller  # `_configure` moves on to each later workflow's
        self._reports: dict[str, StatusReport] = {}

    async def run(self, messages: Callable[[], Awaitable[Down]]) -> None:
        self._emit(Planned(tuple(self._plans)))
        await super().run(messages)

    async def _configure(self, plan: Plan, extra: bytes) -> Mapping[str, Any]:
        self._controller = self._job.workflows[plan.index].controller
        self._reports = {}
        return self._controller.prepare_config() or {}

    async def _handle(self, message: Down) -> None:
        match message:
            case Hook(task, "process_config_reply", site, data):
                verdict = self._controller.process_config_reply(site, await from_bytes(data, []))
                self._emit(Answer(task, accepted=_accepts(verdict)))
            case Hook(task, "client_started", site):
                self._emit(Answer(task, accepted=_accepts(self._controller.client_started(site))))
            case Start(view=view) if self._parts is not None and view == self._view:
                self._spawn(self._run_sub_flow(self._parts))
            case Observe(site, status):
                self._reports[site] = status
                self._report_if_done()
            case _:
                await super()._handle(message)

    def _begin(self, parts: ViewParts) -> None:
        self._spawn(parts.checkpoints.serve_fetches())

    async def _run_sub_flow(self, parts: ViewParts) -> None:
        grid = Grid()
        await self._attach(grid, parts)
        self._spawn(_collect_replies(grid, parts.messenger))
        parts.tracker.touch()
        await self._run_workflow(self._controller.sub_flow(grid), parts.checkpoints)
        if parts.checkpoints.may_commit:  # or the workflow could end before its last commit is recorded
            await parts.checkpoints.wait_for_commits()
        self._report_if_done()
        parts.tracker.finish()

    def _report_if_done(self) -> None:
        """Tell the supervisor that the workflow is done, if the controller's `is_sub_flow_done` says so."""
        if self._parts and not self._parts.view.closing and self._controller.is_sub_flow_done(self._reports):
            self._emit(Done(self._view, {}))


async def _collect_replies(grid: Grid, messenger: Messenger) -> None:
    """Hand the sites' replies to `grid`, until cancelled."""
    while True:
        site, (id, content, error) = await messenger.take(GRID_TOPIC, None)
        grid._accept(Reply(id, site, content, error))
        del content  # it may hold a model


def _accepts(verdict: object) -> bool:
    """Whether a hook's return value accepts the site. None does, so a hook that only looks need return nothing."""
    return verdict is None or bool(verdict)
