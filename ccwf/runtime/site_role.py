"""A site's job process: it runs the client controllers, and writes the results."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..errors import Error, NotAuthorized
from ..protocol.messages import CheckpointRef, Died, Done, Down, Start
from ..protocol.plan import Plan
from ..protocol.policy import check_plans
from ..protocol.results import replaced_names
from ..storage.model_copies import holds, set_aside_earlier_model
from ..storage.model_writing import receipt_for
from ..storage.receipts import keep_changed_model, model_path, receipt_path, write_receipt
from ..tensors.model_files import write_model
from ..trust.credentials import SERVER
from ..workflow.client_controller import ClientSideController
from ..workflow.value_codec import from_bytes
from .messenger import Messenger
from .role import JobRole, ViewParts
from .script_endings import finish_scripts
from .view_session import GRID_TOPIC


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

    def _begin(self, parts: ViewParts) -> None:
        self._go = asyncio.Event()
        self._spawn(parts.checkpoints.serve_copies())
        self._spawn(parts.checkpoints.serve_fetches())
        if parts.view.closing:
            self._spawn(self._write_results(parts))
        elif self._site in parts.view.members and parts.plan == self._configured:
            self._spawn(self._run_client(parts))
            self._spawn(parts.checkpoints.replace_lost_copies())

    async def _run_client(self, parts: ViewParts) -> None:
        client = self._client
        await self._attach(client, parts)
        self._spawn(self._answer_messages(client, parts.messenger))
        if client.starting_site == self._site:
            await self._go.wait()
        if client.rounds:
            parts.tracker.touch()
            await client.run()
            await parts.checkpoints.wait_for_commits()
        parts.tracker.finish()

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
                    await messenger.send([SERVER], GRID_TOPIC, (id, None, self._put_in_words(error)), "the answer")
            del content

    async def _write_results(self, parts: ViewParts) -> None:
        view, files = parts.view, {}
        keeps = self._site in parts.plan.keepers and self._site in view.members
        for name in replaced_names(view.results):
            kept = view.results.get(name)
            if receipt_path(self._tasks.directory, name).exists():
                await self._tasks.offload(keep_changed_model, self._tasks.directory, name)
            if keeps and kept and (digest := await self._write_model(parts, name, kept)):
                files[name] = digest
            elif not await self._has_written(name, kept):  # as a site has that is left out of a second closing view
                path = model_path(self._tasks.directory, name)
                set_aside_earlier_model(self._tasks.directory, name, view.workflow)  # only the server says to remove it
                path.unlink(missing_ok=True)
                receipt_path(self._tasks.directory, name).unlink(missing_ok=True)
                if path.parent.exists():
                    await self._tasks.export(name, None)
        if parts.plan == self._configured:
            await finish_scripts(self._tasks, view, parts.tracker, self._emit)
        parts.tracker.stop()
        if self._site in view.members:
            self._emit(Done(view.number, files))

    async def _has_written(self, name: str, kept: CheckpointRef | None) -> bool:
        directory = self._tasks.directory
        if kept is None or not receipt_path(directory, name).exists():
            return False
        return bool(await self._tasks.offload(holds, directory, name, kept))

    async def _write_model(self, parts: ViewParts, name: str, kept: CheckpointRef) -> str | None:
        """Returns the file's keyed digest, or None if the commit has no model."""
        checkpoint, contents = await parts.checkpoints.fetch_own(kept)
        if checkpoint.model is None:
            return None
        packed = await parts.messenger.load(checkpoint.model)
        directory = self._tasks.directory
        first = next(site for site in parts.plan.result_sites if site in parts.view.members)
        with parts.tracker.doing("transfer", f"writing the {name} model"):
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
