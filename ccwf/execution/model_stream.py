"""Messages that hold models, as they cross between the engine and an executor's process.

A message is one frame, in which each model is replaced by its number in a list of attachments. A model in shared memory
is attached as a descriptor. A large one in a reply is in the file that the engine lent with its request, if it lent
one. The bytes of any other follow the frame.

Only the engine shares memory, and the kernel lets nothing else write to it. A confined process is lent no file, so all
that it sends is copied, and it cannot change a model that the engine holds.
"""

import io
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec

from ..codec import decode, encode
from ..errors import ProtocolError
from ..tensors.buffers import LARGE, Bytes, allocate, allocate_shared, descriptor_of, page_out
from ..tensors.copy_on_write import map_given
from ..tensors.frozen.split_model import FrozenPart, SplitModel
from ..tensors.layout import Tensor, layout_of
from ..tensors.packed import CHUNK, Packed
from ..wire.framing import Fill, frame, read_frame
from .lent_file import LentFile
from .reply_files import ReplyFiles, goes_in_file

_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
SMALL_MESSAGE = 2**16  # bytes that are sent in one part, and that surely fit into an empty socket's buffer
_SEND_BUFFER = 2**20  # bytes that are asked for. Linux may grant less, but by default no less than 200 KiB


class _Place(IntEnum):
    """Where the receiver of a message finds a model's bytes."""

    STREAM = 0
    SHARED_MEMORY = 1
    LENT_FILE = 2


class _Attachment(NamedTuple):
    """The description of one model of a message."""

    tensors: tuple[Tensor, ...]
    finite: bool
    place: _Place


class _Split(NamedTuple):
    """A model with a frozen part. Its two parts are attached, so that they need not be joined for each call."""

    tensors: tuple[Tensor, ...]
    changing: int
    frozen: int | None
    """None if the receiver has kept that part."""
    digest: bytes


class Encoded(NamedTuple):
    """A message that is ready to be sent: its `parts` in order, and the `descriptors` along with the first."""

    parts: list[bytes | memoryview]
    descriptors: list[int]


def widen_buffer(end: socket.socket) -> None:
    """Let models pass through a socket in fewer steps."""
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)


def would_be_streamed(model: Packed) -> bool:
    """Whether a model is large and not in shared memory, as is one from a file or from a workflow's own arithmetic."""
    return not isinstance(model, SplitModel) and model.data.size >= LARGE and descriptor_of(model.data) is None


def in_shared_memory(model: Packed) -> Packed:
    """A copy in shared memory, if there is any. The receiver of a stream would hold the model, and copy it again."""
    data = allocate_shared(model.data.size)
    if descriptor_of(data) is None:
        return model
    for offset in range(0, data.size, CHUNK):
        chunk = model.data[offset : offset + CHUNK]
        data[offset : offset + CHUNK] = chunk
        page_out(chunk)
    return Packed(model.layout, data, model.finite)


def encode_with_models(
    message: object, *, share: bool = False, lent_file: LentFile | None = None, kept: bytes = b""
) -> Encoded:
    """A model that occurs several times is attached once. With `share`, keep `message` until the receiver is done.

    One large model goes in `lent_file`, if its disk can take it. `kept` is the digest of a frozen part that the
    receiver has kept from an earlier message.
    """
    numbers: dict[Packed, int] = {}
    body = encode(message, enc_hook=lambda model: _stand_in_for(model, numbers, kept))
    attachments = []
    contents: list[bytes | memoryview] = []
    descriptors = []
    for model in numbers:
        place = _Place.STREAM
        if share and (descriptor := descriptor_of(model.data)) is not None:
            descriptors.append(descriptor)
            place = _Place.SHARED_MEMORY
        elif lent_file is not None and lent_file.takes(model):
            place = _Place.LENT_FILE
        if place is _Place.STREAM:
            contents.append(model.data.data)
        attachments.append(_Attachment(model.layout.tensors, model.finite, place))
    parts = [frame(encode((attachments, msgspec.Raw(body)))), *contents]
    if sum(map(len, parts)) <= SMALL_MESSAGE:  # so that its receiver wakes once
        parts = [b"".join(parts)]
    return Encoded(parts, descriptors)


def read_with_models(
    fill: Fill,
    kind: Any,
    *,
    next_descriptor: Callable[[], int] | None = None,
    files: ReplyFiles | None = None,
    only_small: bool = False,
    kept: FrozenPart | None = None,
) -> Any:
    """Wait for a message of type `kind`. Without `next_descriptor`, a model in shared memory is refused.

    Large models go into `files`, if that is given. With `only_small`, a message that has a larger model than
    SMALL_MESSAGE raises BlockingIOError, before any memory or file is taken for it.
    """
    attachments, body = decode(read_frame(fill), tuple[list[_Attachment], msgspec.Raw])
    layouts = [layout_of(attachment.tensors) for attachment in attachments]
    if only_small and any(layout.nbytes > SMALL_MESSAGE for layout in layouts):
        raise BlockingIOError
    models = [
        Packed(layout, _read_model(fill, layout.nbytes, attachment.place, next_descriptor, files), attachment.finite)
        for attachment, layout in zip(attachments, layouts, strict=True)
    ]
    return decode(body, kind, lambda stand_in: _model_for(stand_in, models, kept))


def _stand_in_for(model: Packed, numbers: dict[Packed, int], kept: bytes) -> int | _Split:
    """What takes a model's place in a message. It adds what has to be attached for that to `numbers`."""
    if not isinstance(model, SplitModel):
        return numbers.setdefault(model, len(numbers))
    changing = numbers.setdefault(model.changing, len(numbers))
    frozen = None if model.digest == kept else numbers.setdefault(model.frozen, len(numbers))
    return _Split(model.layout.tensors, changing, frozen, model.digest)


def _model_for(stand_in: object, attached: list[Packed], kept: FrozenPart | None) -> Packed:
    if isinstance(stand_in, int):
        return attached[stand_in]
    split = msgspec.convert(stand_in, _Split)
    if split.frozen is not None:
        frozen = FrozenPart(attached[split.frozen].layout, attached[split.frozen].data, split.digest)
    elif kept is not None and kept.digest == split.digest:
        frozen = kept
    else:
        raise ProtocolError("a model's frozen part is said to have been kept, and was not")
    return SplitModel(layout_of(split.tensors), attached[split.changing], frozen)


def _read_model(
    fill: Fill, size: int, place: _Place, next_descriptor: Callable[[], int] | None, files: ReplyFiles | None
) -> Bytes:
    if size > _MEMORY:
        raise ProtocolError(f"a model of {size >> 20:,} MiB is larger than this machine's memory")
    if place is _Place.SHARED_MEMORY:
        if next_descriptor is None:
            raise ProtocolError("a model came in shared memory, where its sender could still change it")
        return map_given(next_descriptor(), size)
    if place is _Place.LENT_FILE:
        if files is None or (data := files.take_lent(size)) is None:
            raise ProtocolError("a model is said to be in a lent file, and is not")
        return data
    if files is not None and goes_in_file(size):
        return files.receive(fill, size)
    data = allocate(size)
    fill(data.data)
    return data


def to_bytes_with_models(message: object, kept: bytes = b"") -> bytes:
    """For a transport that has no stream, such as Ray."""
    return b"".join(encode_with_models(message, kept=kept).parts)


def from_bytes_with_models(data: bytes, kind: Any, kept: FrozenPart | None = None) -> Any:
    stream = io.BytesIO(data)

    def fill(buffer: memoryview) -> None:
        if stream.readinto(buffer) < len(buffer):
            raise EOFError

    return read_with_models(fill, kind, kept=kept)
