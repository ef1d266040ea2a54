"""Running one job for a daemon: its code on the disk, its process, its agent and its log."""

import asyncio
import codecs
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import Error, ProtocolError
from ..job.bundle import extract_bundle
from ..trust.certificates import Identity
from ..trust.credentials import make_credential
from ..workflow.agent import Agent
from ..workflow.events import Notice
from ..workflow.protocol import (
    Activity,
    Answer,
    Close,
    Closed,
    Commit,
    Configure,
    Died,
    Down,
    End,
    Failed,
    FromWorker,
    Joined,
    LogLine,
    Order,
    Start,
    Up,
)
from .child import Child, spawn
from .logs import JobLog, open_log
from .pipe import Premises, Setup, frame, read_message

MAX_LINE = 16_384  # characters; longer output is split


class Host:
    def __init__(
        self,
        identity: Identity,
        site: str,
        order: Order,
        to_server: Callable[[Up], None],
        congested: Callable[[], bool] = lambda: False,
    ) -> None:
        self._order, self._site, self._to_server = order, site, to_server
        self._credential = make_credential(identity, order.job, site)
        self._agent = Agent(site, to_server, self._to_worker, congested)
        self._child: Child | None = None
        self._backlog: list[Down] = []
        self._closing = asyncio.Event()
        self._dead = False
        self.log: JobLog | None = None

    def receive(self, message: Down) -> None:
        if isinstance(message, Close):
            self._closing.set()
        elif not self._dead or isinstance(message, End):  # unanswered, it would delay the job's failure
            self._agent.from_server(message)

    async def run(self, bundle: bytes, directory: Path, premises: Premises, environment: Mapping[str, str]) -> None:
        """Returns once the job is closed and its processes are gone."""
        self._to_server(Joined(self._credential.card))
        setup = Setup(
            credential=self._credential,
            premises=premises,
            directory=str(directory),
            overrides=self._order.overrides,
            sites=self._order.sites,
        )
        try:
            await asyncio.to_thread(extract_bundle, bundle, directory / "code")
            async with spawn("ccwf.process.main", directory / "code", environment) as child:
                child.writer.write(frame(setup))
                with open_log(directory, self._site, self._order.job) as self.log:
                    await self._attend(child, self.log)
        except (Error, OSError) as error:
            self._to_server(Died(f"cannot run the job: {error}"))
        finally:
            self._dead = True
            self._agent.stop()
        await self._closing.wait()
        self._to_server(Closed())

    async def _attend(self, child: Child, log: JobLog) -> None:
        log.write(logging.INFO, "job process started", pid=child.process.pid)
        self._child = child
        for message in self._backlog:
            self._to_worker(message)
        async with asyncio.TaskGroup() as group:
            readers = [group.create_task(self._read_messages(child, log)), group.create_task(_read_output(child, log))]
            ends = [group.create_task(child.process.wait()), group.create_task(self._closing.wait())]
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._child = None
                await child.stop()
            await asyncio.wait(readers, timeout=0.5)  # a descendant that got away may hold the pipes open
            for task in (*readers, *ends):
                task.cancel()
        if self._closing.is_set():
            log.write(logging.INFO, "job process stopped")
        else:
            log.write(logging.ERROR, child.how_it_ended())
            self._agent.worker_died(child.how_it_ended(), killed=(child.process.returncode or 0) < 0)

    def _to_worker(self, message: Down) -> None:
        if self._child is None or self.log is None:
            self._backlog.append(message)
            return
        if isinstance(message, Configure | Start | End):
            self.log.write(logging.INFO, "task received", task=getattr(message, "name", "end_workflow"))
        if not self._child.writer.is_closing():
            self._child.writer.write(frame(message))

    async def _read_messages(self, child: Child, log: JobLog) -> None:
        last = None
        with suppress(EOFError):
            while True:
                try:
                    message: FromWorker = await read_message(child.reader, FromWorker)
                except ProtocolError as error:
                    self._agent.from_worker(Failed(f"the job process sent its daemon {error}"))
                    return
                match message:
                    case LogLine(level, text):
                        log.write(level, text)
                    case Activity(action=action, round=round) if message != last:
                        last = message
                        level = logging.INFO if action in ("training", "evaluating") else logging.DEBUG
                        log.write(level, action, round=round)
                    case Commit(round=round):
                        log.write(logging.INFO, "committed", round=round)
                    case Failed(text) | Answer(error=str(text)):
                        log.write(logging.ERROR, text)
                    case Notice(kind=kind, detail=detail):
                        log.write(logging.WARNING, kind, detail=detail)
                self._agent.from_worker(message)


async def _read_output(child: Child, log: JobLog) -> None:
    decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
    while True:
        data = await child.output.read(MAX_LINE)
        *lines, rest = (rest + decoder.decode(data, final=not data)).replace("\r", "\n").split("\n")
        if len(rest) >= MAX_LINE or not data:
            lines, rest = [*lines, rest], ""
        for line in filter(None, lines):
            log.write(logging.INFO, line, source="output")
        if not data:
            return
        await asyncio.sleep(0)  # a job that prints without end must not starve the loop
