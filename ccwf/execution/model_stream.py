"""Messages that hold models, as they cross between the engine and an executor's process.

A message is one frame, in which each model is replaced by its number in a list of attachments. A model in shared memory
is attached as a descriptor. The bytes of any other follow the frame.

Only the engine shares memory, and the kernel lets nothing else write to it. What an executor's process sends is
copied. So no process but the engine's can change a model that the engine holds.
"""

import io
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..codec import decode, encode
from ..errors import ProtocolError
from ..tensors.buffers import Bytes, allocate, descriptor_of, map_read_only
from ..tensors.layout import Tensor, layout_of
from ..tensors.packed import Packed
from ..wire.framing import Fill, frame, read_frame

IN_FILE_FROM = 32 * 2**20  # bytes of a model that is received into a file, where a directory for that is given
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
SMALL_MESSAGE = 2**16  # bytes that are sent in one part, and that surely fit into an empty socket's buffer
_PIECE = 2 * 2**20  # bytes that are copied to such a file at a time
_SEND_BUFFER = 2**20  # bytes that are asked for. Linux may grant less, but by default no less than 200 KiB


class _Attachment(NamedTuple):
    """The description of one model of a message."""

    tensors: tuple[Tensor, ...]
    finite: bool
    shared: bool


class Encoded(NamedTuple):
    """A message that is ready to be sent: its `parts` in order, and the `descriptors` along with the first."""

    parts: list[bytes | memoryview]
    descriptors: list[int]


def widen_buffer(end: socket.socket) -> None:
    """Let models pass through a socket in fewer steps."""
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)


def encode_with_models(message: object, *, share: bool = False) -> Encoded:
    """A model that occurs several times is attached once. With `share`, keep `message` until the receiver is done."""
    numbers: dict[Packed, int] = {}
    body = encode(message, enc_hook=lambda model: numbers.setdefault(model, len(numbers)))
    attachments = []
    contents: list[bytes | memoryview] = []
    descriptors = []
    for model in numbers:
        descriptor = descriptor_of(model.data) if share else None
        attachments.append(_Attachment(model.layout.tensors, model.finite, shared=descriptor is not None))
        if descriptor is None:
            contents.append(model.data.data)
        else:
            descriptors.append(descriptor)
    parts = [frame(encode((attachments, msgspec.Raw(body)))), *contents]
    if sum(map(len, parts)) <= SMALL_MESSAGE:  # so that its receiver wakes once
        parts = [b"".join(parts)]
    return Encoded(parts, descriptors)


def read_with_models(
    fill: Fill, kind: Any, *, next_descriptor: Callable[[], int] | None = None, directory: Path | None = None
) -> Any:
    """Wait for a message of type `kind`. Without `next_descriptor`, a model in shared memory is refused.

    With a `directory`, a large model goes into a nameless file there, so that `page_out` can free its memory.
    """
    attachments, body = decode(read_frame(fill), tuple[list[_Attachment], msgspec.Raw])
    models = []
    for attachment in attachments:
        layout = layout_of(attachment.tensors)
        if layout.nbytes > _MEMORY:
            raise ProtocolError(f"a model of {layout.nbytes >> 20:,} MiB is larger than this machine's memory")
        if attachment.shared:
            if next_descriptor is None:
                raise ProtocolError("a model came in shared memory, where its sender could still change it")
            data = map_read_only(next_descriptor(), layout.nbytes)
        elif directory is not None and layout.nbytes >= IN_FILE_FROM:
            data = _read_into_file(fill, layout.nbytes, directory)
        else:
            data = allocate(layout.nbytes)
            fill(data.data)
        models.append(Packed(layout, data, attachment.finite))
    return decode(body, kind, lambda number: models[number])


def to_bytes_with_models(message: object) -> bytes:
    """For a transport that has no stream, such as Ray."""
    return b"".join(encode_with_models(message).parts)


def from_bytes_with_models(data: bytes, kind: Any) -> Any:
    stream = io.BytesIO(data)

    def fill(buffer: memoryview) -> None:
        if stream.readinto(buffer) < len(buffer):
            raise EOFError

    return read_with_models(fill, kind)


def _read_into_file(fill: Fill, size: int, directory: Path) -> Bytes:
    """If the disk cannot take the model, it goes into memory after all."""
    buffer = np.empty(_PIECE, np.uint8)
    piece = buffer[:0]  # read from the stream, and not yet in the file
    written = 0
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=directory))
            while written < size:
                piece = buffer[: size - written]
                fill(piece.data)
                while piece.size:
                    count = file.write(piece.data)
                    written += count
                    piece = piece[count:]
        except OSError:
            data = allocate(size)
            if written:
                data[:written] = map_read_only(file.fileno(), written)
            data[written : written + piece.size] = piece
            fill(data[written + piece.size :].data)
            return data
        return map_read_only(file.fileno(), size)
