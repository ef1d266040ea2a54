"""The site that runs the ServerApp."""

import asyncio
import secrets
from collections import defaultdict, deque

from ....errors import Error
from ....tensors.model import model_of, source_of
from ....workflow.client_controller import ClientSideController
from ....workflow.output_files import OutputFiles
from ..envelopes import Abandoned, Address, Instruction, NodeReply, Pushed, ServerAppSetup
from ..executor import FlowerExecutor
from ..file_names import PRINTED
from .app_folder import AppFolder
from .node import INSTRUCTIONS, LOST, Request, Response, reply_topic
from .rounds import RoundBook
from .server_app_process import AppExit, ServerAppProcess

PRINTED_SO_FAR = 2**15  # bytes, from its end, that go with each round but the last


class Host:
    """The carrier of the ServerApp's messages. It lasts from view to view, as the ServerApp does.

    A message is *open* until its reply has reached this site whole, or the app has abandoned it.
    """

    def __init__(self, client: ClientSideController) -> None:
        site = client._process
        job = site.job
        folder = AppFolder(site.directory)
        if folder.path.exists() or client.checkpoint is not None:
            raise Error(LOST)
        assert isinstance(job.executor, FlowerExecutor)
        setup = ServerAppSetup(
            reference=job.executor.server_app,
            folder=str(folder.path),
            job=job.id,
            nodes=len(job.sites),
            run_config=job.params,
            seed=None if site.disclosure.deployed else job.seed,
            quotes_errors=site.disclosure.share_logs and not site.disclosure.deployed,
        )
        self._sites = job.sites
        self._id = secrets.randbits(63)
        self._open: defaultdict[int, dict[int, Instruction]] = defaultdict(dict)  # by node, and then by number
        self._last_heard: defaultdict[int, int] = defaultdict(int)
        self._unsent: deque[Instruction] = deque()  # in this view
        self._rounds = RoundBook(client.rounds.start)
        self._exit: AppExit | None = None
        self._changed = asyncio.Event()
        self._app = ServerAppProcess(site, folder, setup, self._on_message)

    async def run(self, client: ClientSideController) -> None:
        """Carry messages and commit rounds for one view, until the app has ended or this is cancelled."""
        self._unsent = deque(instruction for waiting in self._open.values() for instruction in waiting.values())
        next_round = client.rounds.start
        async with asyncio.TaskGroup() as group:
            while True:
                self._changed.clear()
                while self._unsent and self._exit is None:
                    await self._send(client, self._unsent.popleft(), group)
                if next_round in self._rounds.ended:
                    await self._commit(client, next_round)
                    next_round += 1
                elif self._exit is not None and (failure := self._failure()):  # all rounds are committed
                    raise failure
                else:
                    await self._changed.wait()

    def _on_message(self, message: Pushed | Abandoned | AppExit) -> None:
        match message:
            case Pushed(instructions):
                for instruction in instructions:
                    self._rounds.note_message(instruction)
                    self._open[instruction.address.node][instruction.address.number] = instruction
                self._unsent += instructions
            case Abandoned(addresses):
                for address in addresses:
                    if (abandoned := self._close(address)) is not None:
                        self._rounds.note_silence(abandoned, self._sites[address.node])
            case AppExit():
                self._exit = message
                self._rounds.end_round()
        self._changed.set()

    def _close(self, address: Address) -> Instruction | None:
        return self._open.get(address.node, {}).pop(address.number, None)

    async def _send(self, client: ClientSideController, instruction: Instruction, group: asyncio.TaskGroup) -> None:
        node, number = instruction.address
        if number in self._open[node]:
            request = Request(
                server_app=self._id,
                number=number,
                round=self._rounds.current,
                first_open=next(iter(self._open[node])),
                last_heard=self._last_heard[node],
                has_deadline=instruction.patience < client.settings.progress_timeout,
                payload=model_of(instruction.payload),
            )
            await client.send(self._sites[node], INSTRUCTIONS, request)
            group.create_task(self._take_reply(client, instruction.address))

    async def _take_reply(self, client: ClientSideController, address: Address) -> None:
        site = self._sites[address.node]
        response = Response(*await client.receive(reply_topic(address.number), site))
        payload = None if response.payload is None else await source_of(response.payload).load()
        self._last_heard[address.node] = max(self._last_heard[address.node], address.number)
        if response.error is not None:
            client.warn(f"its ClientApp failed: {response.error}", site)
        if (instruction := self._close(address)) is not None and self._exit is None:
            self._rounds.note_reply(instruction, site, response)
            self._app.deliver(NodeReply(address, payload, response.error or ""))

    async def _commit(self, client: ClientSideController, round: int) -> None:
        """Commit a round with the app's output. The last one ends the workflow, unless the run has failed."""
        record = self._rounds.ended[round]
        if self._exit is None or round + 1 < self._rounds.current:
            printed = OutputFiles({PRINTED: bytes(self._app.printed[-PRINTED_SO_FAR:])})
            await client.commit(round, None, record, output=printed)
            self._rounds.ended.pop(round - 1, None)  # a commit waits until the one before it is recorded
            return
        for warning in sorted(self._exit.warnings):
            client.warn(warning, client.site)
        output = OutputFiles(self._exit.files | {PRINTED: bytes(self._app.printed)})
        await client.commit(round, None, record, output=output, final=self._failure() is None)

    def _failure(self) -> Error | None:
        if self._exit is not None and self._exit.error is not None:
            return Error(self._exit.error)
        return self._rounds.failure()
