"""Digests that the server may see, and the receipt that a site keeps for each of its model files.

A plain hash would let the server confirm a guess at a small model. So each checkpoint holds a random key, which
travels only sealed, and the server is told HMACs under that key.
"""

import hashlib
import hmac
import itertools
from contextlib import suppress
from pathlib import Path

import msgspec

from ..disk import replacing
from ..errors import Error, too_new

KEY_BYTES = 32
FORMAT = 1


def keyed(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """What a site notes when it writes a model file: the file's hash, and the commit that it was made from."""

    format: int = FORMAT
    sha256: str
    key: bytes
    workflow: int
    view: int
    round: int

    @property
    def digest(self) -> str:
        """What the server is told in place of `sha256`. Sites that wrote the same file arrive at the same digest."""
        return keyed(self.key, self.sha256.encode()).hex()


def model_path(directory: Path, which: str) -> Path:
    """`directory` is a site's folder of a job, or one that is laid out like it."""
    return directory / "models" / f"{which}.safetensors"


def receipt_path(directory: Path, which: str) -> Path:
    return directory / "receipts" / f"{which}.json"


def write_receipt(directory: Path, which: str, receipt: Receipt) -> None:
    path = receipt_path(directory, which)
    try:
        with replacing(path, mode=0o600) as partial:
            partial.write_bytes(msgspec.json.encode(receipt))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def read_receipt(directory: Path, which: str) -> Receipt | None:
    """None if there is none, as for the models of release 0.1.0."""
    try:
        receipt = msgspec.json.decode(receipt_path(directory, which).read_bytes(), type=Receipt)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError):
        raise Error(f"receipts/{which}.json of the job is damaged, or cannot be read") from None
    if receipt.format > FORMAT:
        raise Error(too_new(receipt_path(Path(), which), receipt.format, FORMAT))
    return receipt


def keep_changed_model(directory: Path, which: str) -> None:
    """Call before a model file is replaced or removed. If it was changed since ccwf wrote it, it gets another name."""
    path = model_path(directory, which)
    with suppress(FileNotFoundError, Error):  # without a receipt nothing shows a change
        if path.stat().st_mtime_ns < receipt_path(directory, which).stat().st_mtime_ns:
            return
        receipt = read_receipt(directory, which)
        if receipt is not None and sha256_of(path) != receipt.sha256:
            names = (path.with_suffix(f".changed-{number}.safetensors") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
