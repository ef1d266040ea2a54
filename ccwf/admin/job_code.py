"""The code of a job that the server holds, at an admin's machine."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..errors import ConfigError, Error, NotAuthorized, listing
from ..job.files.bundle import Bundle, extract_bundle, files_of
from ..job.files.folder import MAX_BYTES
from ..job.load import own_classes
from ..protocol import requests as r
from ..protocol.order import Order
from .connection import Connection
from .signed import SignedJob


def fetch_bundle(connection: Connection, order: Order) -> Bundle:
    """The job's code. It is checked against the hash in the signed order, so the server cannot change it."""
    data = bytearray()
    while len(data) < 2 * MAX_BYTES:
        data += (piece := connection.ask(r.ReadBundle(order.job, len(data))))
        if len(piece) < r.PIECE:
            break
    if hashlib.sha256(data).hexdigest() != order.bundle:
        raise Error("the code that the server sent is not what the submitter signed.")
    return Bundle(bytes(data), order.bundle)


@contextmanager
def unpacked_for_loading(job: SignedJob, bundle: Bundle, overrides: Mapping[str, str]) -> Iterator[Path]:
    """A temporary folder with the job's code, for `load_job`. Faults name its files by their paths within the job.

    Loading a job imports its own workflows and strategies, here, beside this admin's keys. So a job that has any is
    refused unless its code came from a folder of this kit's.
    """
    files = {name: contents for name, (_, contents) in files_of(bundle.data).items()}
    if not job.has_own_code and (classes := own_classes(files, overrides)):
        raise NotAuthorized(
            f"to change job {job.order.job}, this machine would have to run {listing(classes, 3)}, which may be "
            "another admin's code. Download the job, read its folder job-code, and submit that."
        )
    with tempfile.TemporaryDirectory(prefix="ccwf-") as scratch:
        folder = Path(scratch).resolve() / "job"
        extract_bundle(bundle.data, folder)
        try:
            yield folder
        except ConfigError as error:
            raise ConfigError(*(fault.replace(f"{folder}/", "") for fault in error.faults)) from None
