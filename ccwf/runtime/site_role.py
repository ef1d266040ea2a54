"""The role of a site's job process."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..errors import Error, NotAuthorized
from ..execution.site_process import SiteProcess
from ..protocol.events import HAS_BUDGET, Notice
from ..protocol.messages import Died, Done, Down, Start
from ..protocol.plan import Plan
from ..protocol.policy import check_plans
from ..protocol.results import outputs_before
from ..trust.credentials import SERVER
from ..workflow.client_controller import ClientSideController
from ..workflow.value_codec import from_bytes
from .messenger import Messenger
from .result_writer import ResultWriter
from .role import JobRole, RoleSetup, ViewParts
from .script_endings import finish_scripts
from .view_session import GRID_TOPIC


class SiteRole(JobRole):
    """A site's part in a job: it runs each workflow's client controller, and writes the results when that closes.

    In every view it also stores and serves checkpoints for its peers, whether or not it takes part in the workflow.
    """

    def __init__(self, setup: RoleSetup) -> None:
        super().__init__(setup)
        self._process = SiteProcess(
            job=self._job,
            directory=self._tasks.directory,
            disclosure=setup.disclosure,
            python_command=setup.python_command,
            can_restart=setup.shared is None,
        )
        self._client: ClientSideController | None = None  # of the workflow that was last configured
        self._started = asyncio.Event()  # set when the server sends the present view's `Start`

    def _check_patient_column(self) -> None:
        for plan, workflow in zip(self._plans, self._job.workflows, strict=True):
            if (
                self._rules.privacy is None
                and self._site in plan.members
                and workflow.controller._needs_patient_column()
            ):
                raise NotAuthorized(
                    f"neither {plan.name} nor the site's policy says whose each row is. Give {plan.name} the column of "
                    "ids, as in `patient: mrn`, or `unit: row` to protect single rows only"
                )

    async def run(self, messages: Callable[[], Awaitable[Down]]) -> None:
        """Refuse the job if one of its workflows breaks the site's policy, and else serve it until cancelled."""
        try:
            check_plans(self._rules, self._site, self._plans)
            self._check_patient_column()
        except NotAuthorized as error:
            self._emit(Died(f"it refused the job: {error}", refused=True))
            return
        if self._rules.privacy is not None:
            self._emit(Notice(time.time(), HAS_BUDGET, self._site, None, "it keeps a privacy budget over all its jobs"))
        await super().run(messages)

    async def _configure(self, plan: Plan, extra: bytes) -> Mapping[str, Any]:
        await self._tasks.load()
        controller = self._job.workflows[plan.index].controller
        needed = controller.needs() & {"train", "evaluate"}
        if missing := sorted(needed - (self._tasks.offered or frozenset())):
            raise Error(f"{plan.name} needs `{missing[0]}`, which the job's executor does not offer")
        client = (controller.client or ClientSideController)()
        self._client = client
        client._process = self._process
        client.site = self._site
        client.settings = controller
        client.min_cell = self._rules.min_cell
        client.min_contributors = self._rules.colluders + 2
        client.config = await from_bytes(extra, [])
        return client.configure() or {}

    async def _handle(self, message: Down) -> None:
        if isinstance(message, Start) and message.view == self._view:
            self._started.set()
        await super()._handle(message)

    def _begin(self, parts: ViewParts) -> None:
        self._started = asyncio.Event()
        self._spawn(parts.checkpoints.serve_copies())
        self._spawn(parts.checkpoints.serve_fetches())
        if parts.view.closing:
            self._spawn(self._close_workflow(parts))
        elif self._client is not None and parts.plan == self._configured and self._site in parts.view.members:
            self._spawn(self._run_client(self._client, parts))
            self._spawn(parts.checkpoints.replace_lost_copies())

    async def _run_client(self, client: ClientSideController, parts: ViewParts) -> None:
        """Run the client controller for one view. The starting site first waits for the server's `Start`."""
        await self._attach(client, parts)
        await self._fetch_earlier_outputs(parts)
        if parts.plan.secure:
            self._spawn(parts.session.answer_proposals())
        else:  # a secure job has no Grid and no tickets, so only a dishonest server or site would ask
            self._spawn(self._answer_messages(client, parts.messenger))
            if "sub_flow" in parts.plan.hooks or not parts.messenger.shares_memory:  # or nobody is sent a ticket
                self._spawn(parts.session.pooler.answer_requests())
        if self._job.local and client.starting_site != self._site:  # which gets them when it builds the first model
            self._spawn(parts.session.prepare_local_tensors())
        if client.starting_site == self._site:
            await self._started.wait()
        if parts.session.rounds:
            parts.tracker.touch()
            try:
                await self._run_workflow(client.run(), parts.checkpoints)
            finally:
                client._after_run()
            await parts.checkpoints.wait_for_commits()
        parts.tracker.finish()

    async def _fetch_earlier_outputs(self, parts: ViewParts) -> None:
        """Get those that this process lacks. A task cannot ask for one later, since it runs in another process."""
        outputs = self._tasks.earlier_outputs
        for index, result in outputs_before(parts.plan.index, parts.view.results).items():
            if (name := self._plans[index].name) not in outputs:
                outputs[name], _ = await parts.checkpoints.fetch_output(parts.view.results[result], index)

    async def _answer_messages(self, client: ClientSideController, messenger: Messenger) -> None:
        """Answer the messages of the server's `Grid`, one at a time and in order, until cancelled."""
        while True:
            message = await messenger.take_unopened(GRID_TOPIC, SERVER)
            arrived = message.arrived
            _, (id, task, content, ttl) = await messenger.open(message)
            del message  # it may hold a model, as may `content`
            if ttl is None or asyncio.get_running_loop().time() <= arrived + ttl:
                try:
                    await messenger.send(
                        [SERVER], GRID_TOPIC, (id, await client.answer(task, content), None), "the answer"
                    )
                except Exception as error:
                    if self._makes_site_unfit(error):
                        raise
                    await messenger.send([SERVER], GRID_TOPIC, (id, None, self._put_in_words(error)), "the answer")
            del content

    async def _close_workflow(self, parts: ViewParts) -> None:
        """Write the results, let the job's scripts end, and tell the server that this site is done."""
        view = parts.view
        digests = await ResultWriter(parts, self._tasks, self._shared).write_all()
        if parts.plan == self._configured:
            await finish_scripts(self._tasks, view, parts.tracker, self._emit)
        parts.tracker.stop()
        if self._site in view.members:
            self._emit(Done(view.number, digests))
