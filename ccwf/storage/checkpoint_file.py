"""What a checkpoint's file holds: the commit, the workflow that made it, and the key of its digests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from ..codec import decode, encode
from ..errors import Error, ProtocolError
from ..tensors.packed import Packed
from ..tensors.snapshot_file import SnapshotFile, read_snapshot
from ..workflow.value_codec import unpack_body
from .receipts import keyed


class LocalNote(Struct, frozen=True):
    """What a checkpoint says of the tensors that `weights.local` has kept out of it. It has none of their values."""

    patterns: tuple[str, ...]
    line: dict[int, int]
    """The last round that was committed in each earlier view, by which a site finds its own values for this commit."""


class CheckpointContents(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The body of a checkpoint's file: all of the checkpoint but the bytes of its models."""

    workflow: Annotated[int, Meta(ge=0)]
    body: bytes
    """The committed model and state, as `value_codec.to_bytes` gives them."""
    key: bytes = b""
    """The random key of its digests. It is empty in a checkpoint of 0.1.0, whose plain checksum the server has."""
    local: LocalNote | None = None
    has_output: bool = False
    """Whether an output was committed. If so, it is the last of the file's models, and `body` does not refer to it."""

    def encoded(self) -> bytes:
        return encode(self)

    def digest(self, checksum: bytes) -> bytes:
        """What the server knows the checkpoint by, given the checksum of its file."""
        return keyed(self.key, b"checkpoint " + checksum) if self.key else checksum

    @property
    def has_model(self) -> bool:
        """Whether a model was committed. If so, it is the first of the file's models, before those of the state."""
        match unpack_body(self.body):
            case _, [str(), model, _]:
                return model is not None
        raise ProtocolError("malformed checkpoint: it is not a model and a state")

    @property
    def model_key(self) -> bytes:
        """The key for the digest of a model file. An admin who downloads the model learns this one only."""
        return keyed(self.key or self.body, b"model file")

    @property
    def output_key(self) -> bytes:
        """Likewise, for the output's file."""
        return keyed(self.key, b"output file")


def contents_of(body: bytes) -> CheckpointContents:
    contents: CheckpointContents = decode(body, CheckpointContents)
    return contents


def copy_of_checkpoint(body: bytes, models: Sequence[Packed]) -> SnapshotFile:
    """The file for a checkpoint from another site. It has the original's format, so that it has the same digest."""
    return SnapshotFile(body, models) if contents_of(body).key else SnapshotFile(body, models, version=1)


def read_checkpoint(path: Path, digest: bytes) -> SnapshotFile:
    """The checkpoint in that file, if it is whole and is the one that was committed with `digest`."""
    stored = read_snapshot(path)
    if contents_of(stored.body).digest(stored.digest()) != digest:
        raise Error(f"{path} is not the checkpoint that was committed")
    return stored
