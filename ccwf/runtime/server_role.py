"""The server's job process."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..protocol.messages import Answer, Done, Down, Hook, Observe, Planned, Start
from ..protocol.plan import Plan
from ..workflow.controller_base import enter
from ..workflow.grid import Grid, collect_replies
from ..workflow.records import StatusReport
from ..workflow.value_codec import from_bytes
from .role import JobRole
from .view_session import ViewSession


class ServerRole(JobRole):
    """Calls the hooks of the server controllers. To the sites it is one more peer."""

    async def run(self, messages: Callable[[], Awaitable[Down]]) -> None:
        self._emit(Planned(tuple(self._plans)))
        await super().run(messages)

    async def _configure(self, plan: Plan, extra: bytes) -> Mapping[str, Any]:
        self._controller = self._job.workflows[plan.index].controller
        self._reports: dict[str, StatusReport] = {}
        return self._controller.prepare_config() or {}

    async def _handle(self, message: Down) -> None:
        match message:
            case Hook(task, "process_config_reply", site, data):
                verdict = self._controller.process_config_reply(site, await from_bytes(data, []))
                self._emit(Answer(task, accepted=_accepts(verdict)))
            case Hook(task, "client_started", site):
                self._emit(Answer(task, accepted=_accepts(self._controller.client_started(site))))
            case Start(view=view) if self._session is not None and view == self._view:
                self._spawn(self._run_sub_flow(self._session))
            case Observe(site, status):
                self._reports[site] = status
                self._ask_if_done()
            case _:
                await super()._handle(message)

    def _begin(self, session: ViewSession) -> None:
        self._spawn(session.checkpoints.serve_fetches(session.view.members))

    async def _run_sub_flow(self, session: ViewSession) -> None:
        await enter(grid := Grid(), session)
        self._spawn(collect_replies(grid, session))
        session.tracker.touch()
        await self._controller.sub_flow(grid)
        self._ask_if_done()
        session.tracker.finish()

    def _ask_if_done(self) -> None:
        if self._session and not self._session.view.closing and self._controller.is_sub_flow_done(self._reports):
            self._emit(Done(self._view, {}))


def _accepts(verdict: object) -> bool:
    """A hook that only looks, and returns nothing, rejects nothing."""
    return verdict is None or bool(verdict)
