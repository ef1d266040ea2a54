"""Digests that the server may see, and the receipt that a site keeps for each of its results' files.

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
from ..errors import DiskFault, Error, too_new
from ..file_names import as_file_name
from ..protocol.results import is_output

KEY_BYTES = 32
FORMAT = 1
OUTPUTS = "outputs"  # the folder of the workflows' outputs, beside `models`


def keyed(key: bytes, data: bytes) -> bytes:
    """The HMAC-SHA256 of `data`."""
    return hmac.digest(key, data, "sha256")


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """What a site notes when it writes a result's file: the file's hash, and the commit that it was made from."""

    format: int = FORMAT
    sha256: str
    """Of the file that all result sites have alike, and that a download gives."""
    key: bytes
    workflow: int
    view: int
    round: int
    shared_only: bool = False
    """Whether the job has `weights.local`, so that `sha256` is that of the file at `shared_path`."""
    whole_sha256: str | None = None
    """In such a job, that of the site's whole model, if it has one. This never leaves the site."""

    @property
    def model_sha256(self) -> str | None:
        """The hash of the file at `result_path`."""
        return self.whole_sha256 if self.shared_only else self.sha256

    @property
    def digest(self) -> str:
        """What the server is told in place of `sha256`. Sites that wrote the same file arrive at the same digest."""
        return keyed(self.key, self.sha256.encode()).hex()


def model_path(directory: Path, name: str) -> Path:
    """The file of the model `name`, in a site's folder of a job or in a folder that is laid out like one."""
    return directory / "models" / f"{name}.safetensors"


def result_path(directory: Path, name: str) -> Path:
    """Likewise for any result. No workflow's name begins with a dot, so an output's file is in no workflow's way."""
    return directory / OUTPUTS / ".stored" / f"{name}.ccwf" if is_output(name) else model_path(directory, name)


def output_folder(directory: Path, workflow: str) -> Path:
    """Where that workflow's output lies in the form that people read."""
    return directory / OUTPUTS / as_file_name(workflow)


def shared_path(directory: Path, name: str) -> Path:
    """In a job with `weights.local`, the result's shared tensors alone. It is written before the whole model."""
    return directory / "models" / f"{name}.shared.safetensors"


def download_path(directory: Path, name: str) -> Path:
    """The result's file that may leave the site. Either of two signs shows that the one at `model_path` may not."""
    shared = shared_path(directory, name)
    if shared.exists() or ((receipt := read_receipt(directory, name)) is not None and receipt.shared_only):
        return shared
    return result_path(directory, name)


def receipt_path(directory: Path, name: str) -> Path:
    return directory / "receipts" / f"{name}.json"


def write_receipt(directory: Path, name: str, receipt: Receipt) -> None:
    path = receipt_path(directory, name)
    try:
        with replacing(path, mode=0o600) as partial:
            partial.write_bytes(msgspec.json.encode(receipt))
    except OSError as error:
        raise DiskFault(f"cannot write {path}: {error.strerror}") from None


def read_receipt(directory: Path, name: str) -> Receipt | None:
    """The result's receipt, or None if it has none, as the models of release 0.1.0 do not."""
    try:
        receipt = msgspec.json.decode(receipt_path(directory, name).read_bytes().decode(), type=Receipt)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeError):
        raise Error(f"receipts/{name}.json of the job is damaged, or cannot be read") from None
    if receipt.format > FORMAT:
        raise Error(too_new(receipt_path(Path(), name), receipt.format, FORMAT))
    return receipt


def keep_changed_model(directory: Path, name: str) -> None:
    """Rename a model file that a user has changed since ccwf wrote it. Call this before replacing or removing one."""
    path = model_path(directory, name)
    with suppress(FileNotFoundError, Error):  # without a receipt nothing shows a change
        if path.stat().st_mtime_ns < receipt_path(directory, name).stat().st_mtime_ns:
            return
        receipt = read_receipt(directory, name)
        if receipt is not None and sha256_of(path) != receipt.model_sha256:
            others = (path.with_suffix(f".changed-{number}.safetensors") for number in itertools.count(1))
            path.rename(next(other for other in others if not other.exists()))
