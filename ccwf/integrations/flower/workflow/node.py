"""A site as one of the app's nodes."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from ....errors import Error, SiteError, TaskError, too_new
from ....execution.site_process import SiteProcess
from ....storage.recovery_files import RECOVERY
from ....tensors.model import Model, model_of, source_of
from ....tensors.snapshot_file import SnapshotFile, read_snapshot
from ....workflow.client_controller import ClientSideController
from ....workflow.metrics import MAX_METRICS, MAX_NAME
from ....workflow.records import Score
from ....workflow.value_codec import from_bytes, to_bytes
from ..envelopes import ANSWER

INSTRUCTIONS = "messages"  # the topic from the host. Each reply has a topic of its own.
NODE_FILE = "flower-node"
LOST = (
    "the ServerApp was lost with the job's process at its host, and a running ServerApp cannot be restored. "
    "Submit the app again"
)
_FORMAT = 1


def reply_topic(number: int) -> tuple[str, int]:
    return "reply", number


class Request(NamedTuple):
    """A message as the host sends it to a node."""

    server_app: int
    """Tells this ServerApp from one that a host without its files has started anew, with the same numbers."""
    number: int
    round: int
    first_open: int
    """The host needs no reply to an earlier message again."""
    last_heard: int
    """The latest message to which the host has this node's reply."""
    has_deadline: bool
    """Whether the app may stop waiting for the reply before the job would."""
    payload: Model


class Response(NamedTuple):
    """A reply as a node sends it to the host."""

    payload: Model | None
    """None if the ClientApp gave no reply."""
    error: str | None
    """Why it gave none, or that it gave an error, in words that may leave the site."""
    examples: int | None = None
    metrics: dict[str, float] | None = None
    seconds: float = 0.0

    def score(self) -> Score | None:
        """The reply's figures, if it has any."""
        if self.examples is None and not self.metrics:
            return None
        examples = 1 if self.examples is None else self.examples
        return Score(examples, self.metrics or {}, {"train": self.seconds}, counted=self.examples is not None)


class _AppAnswer(msgspec.Struct):
    """What the executor's process returns for a message. It runs the job's code, so this is checked."""

    reply: Model
    state: Model | None
    is_error: bool
    examples: Annotated[int, Meta(ge=0, le=2**53)] | None
    metrics: Annotated[dict[Annotated[str, Meta(max_length=MAX_NAME)], float], Meta(max_length=MAX_METRICS)]


@dataclass
class _Memory:
    """All that a node must not forget."""

    server_app: int | None = None
    last_answered: int = 0
    state: Model | None = None
    """The ClientApp's `context.state`, as a payload."""
    responses: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    """Those that the host may ask for again, by number."""


class FlowerNode:
    """The answerer of the host's messages, one at a time and each once.

    It stores the new state and the reply in one file before the reply leaves. So whenever the site is killed, the
    ClientApp goes on from the state that belongs to the replies which the ServerApp has seen.
    """

    def __init__(self, process: SiteProcess) -> None:
        self._file = process.directory / RECOVERY / NODE_FILE if process.can_restart else None
        self._memory = _Memory()
        self._answering: asyncio.Task[None] | None = None

    async def serve(self, client: ClientSideController) -> None:
        """Answer the messages of one view, until cancelled."""
        assert client.starting_site is not None
        if self._answering is None and not self._memory.last_answered:
            await self._recall()
        while True:
            await self._serve_one(client, client.starting_site)

    async def _serve_one(self, client: ClientSideController, host: str) -> None:
        request = Request(*await client.receive(INSTRUCTIONS, host))
        await self._finish_answer()  # which an earlier view may have begun
        if self._memory.server_app not in (None, request.server_app):
            raise SiteError(host, LOST)
        if request.last_heard > self._memory.last_answered:
            raise Error("this site has lost its ClientApp's state, as when it is reinstalled or restored from a backup")
        if request.number > self._memory.last_answered:
            message = model_of(await source_of(request.payload).load())  # while this view's sender still offers it
            self._answering = asyncio.create_task(self._answer(client, request._replace(payload=message)))
            await self._finish_answer()
        await client.send(host, reply_topic(request.number), self._memory.responses[request.number])

    async def _finish_answer(self) -> None:
        """Wait for the ClientApp. A new view cancels only this wait, so that its work is not lost."""
        if (answering := self._answering) is not None:
            await asyncio.wait([answering])
            self._answering = None
            answering.result()

    async def _answer(self, client: ClientSideController, request: Request) -> None:
        state = self._memory.state
        began = time.perf_counter()
        try:
            value = {"number": request.number, "message": request.payload, "state": state}
            returned = await client._engine.call(ANSWER, value, request.round, has_deadline=request.has_deadline)
            answer = msgspec.convert(returned, _AppAnswer)
        except TaskError as error:
            response = Response(None, str(error))
        except msgspec.ValidationError:
            response = Response(None, "its process gave a malformed answer")
        else:
            state = answer.state
            error_text = "it replied with an error" if answer.is_error else None
            seconds = time.perf_counter() - began
            response = Response(answer.reply, error_text, answer.examples, answer.metrics, seconds)
        kept = {number: earlier for number, earlier in self._memory.responses.items() if number >= request.first_open}
        memory = _Memory(request.server_app, request.number, state, kept | {request.number: tuple(response)})
        if self._file is not None:
            body, models = to_bytes((_FORMAT, vars(memory)), "the node's state")
            self._file.parent.mkdir(exist_ok=True)
            await asyncio.to_thread(SnapshotFile(body, [await model.load() for model in models]).write, self._file)
        self._memory = memory

    async def _recall(self) -> None:
        """Read what this site's earlier job process has stored, if there was one."""
        if self._file is None or not self._file.exists():
            return
        stored = await asyncio.to_thread(read_snapshot, self._file)
        version, fields = await from_bytes(stored.body, stored.models)
        if version > _FORMAT:
            raise Error(too_new(self._file, version, _FORMAT))
        self._memory = _Memory(**fields)
