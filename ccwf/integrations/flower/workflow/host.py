"""The site that runs the ServerApp."""

import asyncio
from collections import defaultdict, deque

from ....errors import Error, SiteError
from ....tensors.model import model_of, source_of
from ....workflow.client_controller import ClientSideController
from ....workflow.output_files import MAX_FILES, OutputFiles, OutputPaths
from ..envelopes import Abandoned, Address, Ended, FromServerApp, Instruction, NodeReply, Pushed, ServerAppSetup
from ..executor import FlowerExecutor
from .node import INSTRUCTIONS, Request, Response, reply_topic
from .rounds import RoundBook
from .server_app_process import ServerAppProcess

APP_FOLDER = "server_app"  # within the site's work folder
PRINTED = "server_app.log"  # among the outputs
PRINTED_SO_FAR = 2**15  # bytes, from its end, that go with each round but the last
LOST = (
    "the ServerApp was lost with the job's process at its host, and a running ServerApp cannot be restored. "
    "Submit the app again"
)


class Host:
    """The carrier of the ServerApp's messages. It lasts from view to view, as the ServerApp does.

    A message is *open* until its reply has reached this site whole, or the app has abandoned it.
    """

    def __init__(self, client: ClientSideController) -> None:
        site = client._process
        job = site.job
        folder = site.directory / "work" / APP_FOLDER
        if folder.exists() or client.checkpoint is not None:
            raise Error(LOST)
        folder.mkdir(parents=True)
        assert isinstance(job.executor, FlowerExecutor)
        setup = ServerAppSetup(
            reference=job.executor.server_app,
            code=str(job.folder),
            folder=str(folder.absolute()),
            job=job.id,
            nodes=len(job.sites),
            run_config=job.params,
            seed=None if site.disclosure.deployed else job.seed,
            quotes_errors=site.disclosure.share_logs and not site.disclosure.deployed,
        )
        self._sites = job.sites
        self._open: defaultdict[int, dict[int, Instruction]] = defaultdict(dict)  # by node, and then by number
        self._last_heard: defaultdict[int, int] = defaultdict(int)
        self._unsent: deque[Instruction] = deque()  # in this view
        self._rounds = RoundBook(client.rounds.start)
        self._ended: Ended | None = None
        self._changed = asyncio.Event()
        self._app = ServerAppProcess(site, setup, self._on_message)

    async def run(self, client: ClientSideController) -> None:
        """Carry messages and commit rounds for one view, until the app has ended or this is cancelled."""
        self._unsent = deque(instruction for waiting in self._open.values() for instruction in waiting.values())
        next_round = client.rounds.start
        async with asyncio.TaskGroup() as group:
            while True:
                self._changed.clear()
                while self._unsent and self._ended is None:
                    await self._send(client, self._unsent.popleft(), group)
                if next_round in self._rounds.ended:
                    await self._commit(client, next_round)
                    next_round += 1
                else:
                    await self._changed.wait()

    def _on_message(self, message: FromServerApp) -> None:
        match message:
            case Pushed(instructions):
                for instruction in instructions:
                    self._rounds.note_message(instruction)
                    self._open[instruction.address.node][instruction.address.number] = instruction
                self._unsent += instructions
            case Abandoned(addresses):
                for address in addresses:
                    self._close(address)
            case Ended():
                self._ended = message
                self._rounds.end_round()
        self._changed.set()

    def _close(self, address: Address) -> Instruction | None:
        return self._open[address.node].pop(address.number, None)

    async def _send(self, client: ClientSideController, instruction: Instruction, group: asyncio.TaskGroup) -> None:
        node, number = instruction.address
        if number in self._open[node]:
            first_open = next(iter(self._open[node]))
            payload = model_of(instruction.payload)
            request = Request(number, self._rounds.current, first_open, self._last_heard[node], payload)
            await client.send(self._sites[node], INSTRUCTIONS, request)
            group.create_task(self._take_reply(client, instruction.address))

    async def _take_reply(self, client: ClientSideController, address: Address) -> None:
        site = self._sites[address.node]
        response = Response(*await client.receive(reply_topic(address.number), site))
        payload = None if response.payload is None else await source_of(response.payload).load()
        self._last_heard[address.node] = max(self._last_heard[address.node], address.number)
        if response.error is not None:
            client.warn(f"its ClientApp failed: {response.error}", site)
        if (instruction := self._close(address)) is not None and self._ended is None:
            self._rounds.note_reply(instruction, site, response)
            self._app.deliver(NodeReply(address, payload, response.error or ""))

    async def _commit(self, client: ClientSideController, round: int) -> None:
        """Commit a round with the app's output. After the last, end the workflow or raise why it has failed."""
        record = self._rounds.ended[round]
        if self._ended is None or round + 1 < self._rounds.current:
            printed = OutputFiles({PRINTED: bytes(self._app.printed[-PRINTED_SO_FAR:])})
            await client.commit(round, None, record, output=printed)
            self._rounds.ended.pop(round - 1, None)  # a commit waits until the one before it is recorded
            return
        output = self._whole_output(client, self._ended)
        failure = self._ended.error or self._rounds.failure()
        await client.commit(round, None, record, output=output, final=failure is None)
        raise failure if isinstance(failure, SiteError) else Error(failure)

    def _whole_output(self, client: ClientSideController, ended: Ended) -> OutputFiles:
        """A file that no output can hold stays in the app's folder, and must not cost the submitter the others."""
        files: dict[str, bytes | memoryview] = {PRINTED: bytes(self._app.printed)}
        paths = OutputPaths()
        paths.add(PRINTED)
        for path, contents in ended.files.items():
            fault = "has the name of the printed text" if path == PRINTED else paths.add(path)
            if len(files) == MAX_FILES:
                fault = f"is beyond the {MAX_FILES:,} files of an output"
            if fault is None:
                files[path] = contents.data.data
            else:
                client.warn(f"a file of the ServerApp {fault}, and stays in work/{APP_FOLDER}", client.site)
        return OutputFiles(files)
