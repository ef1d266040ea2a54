"""Writing a committed model as a file, with its receipt."""

from pathlib import Path

from ..errors import Error
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..tensors.model_files import write_model
from ..tensors.origin import Origin
from .checkpoint_file import CheckpointContents, contents_of, read_checkpoint
from .receipts import Receipt, model_path, write_receipt


def workflow_of(checkpoint: Path, kept: CheckpointRef) -> int:
    """The index of the workflow that committed. Raises an Error unless the file is that commit's, and whole."""
    return contents_of(read_checkpoint(checkpoint, kept.digest).body).workflow


def write_from_checkpoint(checkpoint: Path, kept: CheckpointRef, order: Order, folder: Path, which: str) -> None:
    """The file has the bytes that the job would have written, had it ended with that commit."""
    stored = read_checkpoint(checkpoint, kept.digest)
    contents = contents_of(stored.body)
    if not contents.has_model:
        raise Error(f"the commit of round {kept.round} has no model")
    origin = Origin(order.job, kept.round, order.bundle)
    sha256 = write_model(stored.models[0], model_path(folder, which), origin)
    write_receipt(folder, which, receipt_for(sha256, contents, kept))


def receipt_for(sha256: str, contents: CheckpointContents, kept: CheckpointRef) -> Receipt:
    return Receipt(sha256=sha256, key=contents.model_key, workflow=contents.workflow, view=kept.view, round=kept.round)
