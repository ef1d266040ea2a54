"""Writing a committed model as a file, with its receipt."""

from pathlib import Path

from ..errors import Error
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..tensors.model_files import write_model
from ..tensors.origin import Origin
from .checkpoint_file import CheckpointContents, contents_of, read_checkpoint
from .receipts import Receipt, model_path, write_receipt


def workflow_of(checkpoint: Path, commit: CheckpointRef) -> int:
    """The index of the workflow that committed. Raises an Error unless the file is that commit's, and whole."""
    return contents_of(read_checkpoint(checkpoint, commit.digest).body).workflow


def write_from_checkpoint(checkpoint: Path, commit: CheckpointRef, order: Order, folder: Path, name: str) -> None:
    """Write a commit's model as the result `name` in `folder`, with the bytes that the job would have ended with."""
    stored = read_checkpoint(checkpoint, commit.digest)
    contents = contents_of(stored.body)
    if not contents.has_model:
        raise Error(f"the commit of round {commit.round} has no model")
    origin = Origin(order.job, commit.round, order.bundle)
    sha256 = write_model(stored.models[0], model_path(folder, name), origin)
    write_receipt(folder, name, receipt_for(sha256, contents, commit))


def receipt_for(sha256: str, contents: CheckpointContents, commit: CheckpointRef) -> Receipt:
    return Receipt(
        sha256=sha256, key=contents.model_key, workflow=contents.workflow, view=commit.view, round=commit.round
    )
