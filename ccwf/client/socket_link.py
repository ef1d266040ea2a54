"""A command's link to its executor: a Unix socket in a directory that only their user can enter.

A message is its length, a MessagePack header, and then the bytes of each tensor that the header lists. The command
speaks first, and each message gets one in reply.
"""

import json
import os
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType

import msgspec
import numpy as np

from ..codec import decoder, encode
from ..errors import Error, describe, outline, shareable
from ..tables.shapes import TableShape
from ..tensors.entries import Entries
from ..tensors.layout import Tensor, numpy_dtype
from ..tensors.packed import Weights
from ..tensors.snapshot_file import SnapshotFile
from ..wire.framing import fill_from, frame, read_frame
from .messages import ExecutorLink, ScriptAnswer, ScriptTask, Setting
from .script_state import arrays_of, joined_state

VARIABLE = "CCWF_CLIENT"
SOCKET = "socket"
LAST_ERROR = "error"  # the file, beside the socket, that describes the exception which ended the command


class _Wait(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.wait`."""

    timeout: float | None


class _TellRanks(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.tell_ranks`."""

    running: bool


class _AskRankZero(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.ask_rank_zero`."""

    call: int


class _Take(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.take`."""


class _Send(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.answer`."""

    answer: ScriptAnswer


class _Log(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.log`."""

    values: dict[str, float]
    step: int | None


class _Warn(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.warn`."""

    message: str


class _CompareTable(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.compare_table`."""

    shape: TableShape


class _LoadState(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.load_state`."""


class _SaveState(msgspec.Struct, tag=True):
    """A call of `ExecutorLink.save_state`."""

    body: bytes


class _ExecutorReply(msgspec.Struct, tag=True):
    """The reply to any call: what the call returned, or the error that it raised."""

    task: ScriptTask | None = None
    error: tuple[str, str] | None = None
    """Its text, and its outline."""
    state_body: bytes = b""
    running: bool = False


_Call = _Wait | _TellRanks | _AskRankZero | _Take | _Send | _Log | _Warn | _CompareTable | _LoadState | _SaveState
_Message = _Call | _ExecutorReply
_DECODER = decoder(tuple[_Message, list[Tensor]])


def announce(directory: Path, setting: Setting) -> dict[str, str]:
    """The environment in which `find_executor` succeeds."""
    return {VARIABLE: msgspec.json.encode((str(directory), setting)).decode()}


def find_executor() -> tuple[Path, Setting] | None:
    """The executor's directory and the job's setting, or None if no job has started this process.

    In a command, this also sets `sys.excepthook`, so that an uncaught exception of any rank reaches the executor.
    """
    if VARIABLE not in os.environ:
        return None
    directory, setting = msgspec.json.decode(os.environ[VARIABLE], type=tuple[str, Setting])
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        # Keep only the first exception, since other ranks go on to fail because of it.
        with suppress(OSError), Path(directory, LAST_ERROR).open("xb") as file:
            folder = Path(setting.folder)
            file.write(json.dumps([describe(error, folder), outline(error, folder)]).encode())
        previous(kind, error, traceback)

    sys.excepthook = report
    return Path(directory), setting


class SocketLink:
    """The `ExecutorLink` of a command. It connects on first use, as helper processes may call `init` and no more."""

    def __init__(self, directory: Path) -> None:
        self._path = str(directory / SOCKET)
        self._connections: dict[tuple[int, int], socket.socket] = {}

    def wait(self, timeout: float | None) -> ScriptTask | None:
        return self._ask(_Wait(None if timeout is None else float(timeout)), {})[0].task

    def tell_ranks(self, running: bool) -> None:
        self._ask(_TellRanks(running), {})

    def ask_rank_zero(self, call: int) -> bool:
        return self._ask(_AskRankZero(call), {})[0].running

    def take(self) -> Weights:
        return self._ask(_Take(), {})[1]

    def answer(self, answer: ScriptAnswer, weights: Weights) -> None:
        self._ask(_Send(answer), weights)

    def log(self, values: dict[str, float], step: int | None) -> None:
        self._ask(_Log(values, step), {})

    def warn(self, message: str) -> None:
        self._ask(_Warn(message), {})

    def compare_table(self, shape: TableShape) -> None:
        self._ask(_CompareTable(shape), {})

    def load_state(self) -> SnapshotFile:
        reply, arrays = self._ask(_LoadState(), {})
        return joined_state(reply.state_body, arrays)

    def save_state(self, state: SnapshotFile) -> None:
        self._ask(_SaveState(state.body), arrays_of(state))

    def _ask(self, message: _Message, weights: Weights) -> tuple[_ExecutorReply, Weights]:
        # Each thread and each fork has its own connection, since one may log while another waits for a task.
        caller = os.getpid(), threading.get_ident()
        try:
            if caller not in self._connections:
                self._connections[caller] = socket.socket(socket.AF_UNIX)
                self._connections[caller].connect(self._path)
            _write(self._connections[caller], message, weights)
            reply, weights = _read(self._connections[caller])
        except (OSError, EOFError):
            raise Error("the job that started this command is gone") from None
        assert isinstance(reply, _ExecutorReply)
        if reply.error is not None:
            raise shareable(Error(reply.error[0]), reply.error[1])
        return reply, weights


def serve(connection: socket.socket, link: ExecutorLink) -> None:
    """The executor's end: pass one connection's calls on to `link`, until it closes."""
    with connection, suppress(OSError, EOFError, SystemExit):  # `link` raises SystemExit at a dismissed command
        while True:
            _write(connection, *_dispatch(link, *_read(connection)))


def _dispatch(link: ExecutorLink, message: _Message, weights: Weights) -> tuple[_ExecutorReply, Weights]:
    try:
        match message:
            case _Wait(timeout):
                return _ExecutorReply(link.wait(timeout)), {}
            case _TellRanks(running):
                link.tell_ranks(running)
            case _AskRankZero(call):
                return _ExecutorReply(running=link.ask_rank_zero(call)), {}
            case _Take():
                return _ExecutorReply(), link.take()
            case _Send(answer):
                link.answer(answer, weights)
            case _Log(values, step):
                link.log(values, step)
            case _Warn(text):
                link.warn(text)
            case _CompareTable(shape):
                link.compare_table(shape)
            case _LoadState():
                state = link.load_state()
                return _ExecutorReply(state_body=state.body), arrays_of(state)
            case _SaveState(body):
                link.save_state(joined_state(body, weights))
    except Error as error:
        return _ExecutorReply(error=(str(error), outline(error))), {}
    return _ExecutorReply(), {}


def _write(connection: socket.socket, message: _Message, weights: Weights) -> None:
    """Send one message. This empties `weights`, so that each tensor is freed as soon as the other process has it."""
    entries = Entries()
    for name in list(weights):
        entries.add(name, weights.pop(name))
    header = encode((message, entries.tensors))
    connection.sendall(frame(header))
    for name in list(entries.arrays):
        array = entries.arrays.pop(name)
        if array.size:
            connection.sendall(np.ascontiguousarray(array, numpy_dtype(array.dtype.name)).ravel().view(np.uint8).data)


def _read(connection: socket.socket) -> tuple[_Message, Weights]:
    message, tensors = _DECODER.decode(read_frame(partial(fill_from, connection)))
    arrays = {tensor.name: np.empty(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in tensors}
    for array in arrays.values():
        fill_from(connection, array.ravel().view(np.uint8).data)
    return message, Entries(tensors, arrays).values()
