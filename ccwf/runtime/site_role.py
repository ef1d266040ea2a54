"""A site's job process: it runs the client controllers, and writes the results."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..errors import Error, NotAuthorized
from ..protocol.messages import CheckpointRef, Died, Done, Down, Start
from ..protocol.plan import Plan
from ..protocol.policy import check_plans
from ..storage.model_copies import holds, set_aside_earlier_model
from ..storage.model_writing import receipt_for
from ..storage.receipts import keep_changed_model, model_path, receipt_path, write_receipt
from ..tensors.model_files import write_model
from ..workflow.client_controller import ClientSideController
from ..workflow.controller_base import enter
from ..workflow.grid import answer_messages
from ..workflow.value_codec import from_bytes
from .role import JobRole
from .view_session import ViewSession


class SiteRole(JobRole):
    _client: ClientSideController
    _go: asyncio.Event

    async def run(self, messages: Callable[[], Awaitable[Down]]) -> None:
        try:
            check_plans(self._rules, self._site, self._plans)
        except NotAuthorized as error:
            self._emit(Died(f"it refused the job: {error}", refused=True))
            return
        await super().run(messages)

    async def _configure(self, plan: Plan, extra: bytes) -> Mapping[str, Any]:
        await self._tasks.load()
        controller = self._job.workflows[plan.index].controller
        if missing := sorted((controller.needs() & {"train", "evaluate"}) - (self._tasks.offered or frozenset())):
            raise Error(f"{plan.name} needs `{missing[0]}`, which the job's executor does not offer")
        client = self._client = (controller.client or ClientSideController)()
        client.site, client.settings, client.config = self._site, controller, await from_bytes(extra, [])
        return client.configure() or {}

    async def _handle(self, message: Down) -> None:
        if isinstance(message, Start) and message.view == self._view:
            self._go.set()
        await super()._handle(message)

    def _begin(self, session: ViewSession) -> None:
        self._go = asyncio.Event()
        self._spawn(session.checkpoints.serve_copies(session.view.members))
        self._spawn(session.checkpoints.serve_fetches(session.view.members))
        if session.view.closing:
            self._spawn(self._write_results(session))
        elif self._site in session.view.members and session.plan == self._configured:
            self._spawn(self._run_client(session))
            self._spawn(session.checkpoints.replace_lost_copies(session.view, self._emit))

    async def _run_client(self, session: ViewSession) -> None:
        await enter(client := self._client, session)
        self._spawn(answer_messages(session, client, self._put_in_words))
        if client.starting_site == self._site:
            await self._go.wait()
        if session.rounds:
            session.tracker.touch()
            await client.run()
            await session.checkpoints.settled(session.post.after)
        session.tracker.finish()

    async def _write_results(self, session: ViewSession) -> None:
        view, files = session.view, {}
        keeps = self._site in session.plan.keepers and self._site in view.members
        for name, kept in {"last": view.last, "best": view.best}.items() if view.last else ():
            if receipt_path(self._tasks.directory, name).exists():
                await self._tasks.offload(keep_changed_model, self._tasks.directory, name)
            if keeps and kept and (digest := await self._write_model(session, name, kept)):
                files[name] = digest
            elif not await self._has_written(name, kept):  # as a site has that is left out of a second closing view
                path = model_path(self._tasks.directory, name)
                set_aside_earlier_model(self._tasks.directory, name, view.workflow)  # only the server says to remove it
                path.unlink(missing_ok=True)
                receipt_path(self._tasks.directory, name).unlink(missing_ok=True)
                if path.parent.exists():
                    await self._tasks.export(name, None)
        if session.plan == self._configured:
            await session.finish_scripts()
        session.tracker.stop()
        if self._site in view.members:
            self._emit(Done(view.number, files))

    async def _has_written(self, name: str, kept: CheckpointRef | None) -> bool:
        directory = self._tasks.directory
        if kept is None or not receipt_path(directory, name).exists():
            return False
        return bool(await self._tasks.offload(holds, directory, name, kept))

    async def _write_model(self, session: ViewSession, name: str, kept: CheckpointRef) -> str | None:
        """Returns the file's keyed digest, or None if the commit has no model."""
        checkpoint, contents = await session.checkpoints.fetch_own(kept)
        if checkpoint.model is None:
            return None
        packed = await session.post.load(checkpoint.model)
        directory = self._tasks.directory
        first = next(site for site in session.plan.result_sites if site in session.view.members)
        with session.tracker.doing("transfer", f"writing the {name} model"):
            path = model_path(directory, name)
            write = self._shared.write_model if self._shared else write_model
            sha256 = await self._tasks.offload(write, packed, path, self._job.origin(kept.round))
            receipt = receipt_for(sha256, contents, kept)
            if self._site == first or not self._shared:  # sites in one process share one file, and so one receipt
                await self._tasks.offload(write_receipt, directory, name, receipt)
            else:
                receipt_path(directory, name).unlink(missing_ok=True)  # that of an earlier file
        await self._tasks.export(name, packed)
        return receipt.digest
