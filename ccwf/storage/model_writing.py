"""Writing a committed model or output as a file, with its receipt."""

from pathlib import Path

from msgspec import structs

from ..errors import Error
from ..logs import log
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..protocol.results import is_output, output_name
from ..tensors.local_tensors import LocalTensors
from ..tensors.model_files import write_model
from ..tensors.origin import Origin
from ..tensors.packed import Packed
from .checkpoint_file import CheckpointContents, contents_of, read_checkpoint
from .local_tensor_files import read_local_tensors
from .model_copies import ModelOwner
from .receipts import Receipt, model_path, result_path, shared_path, write_receipt
from .recovery_files import Point
from .stored_outputs import write_output
from .sum_journal import check_result


def workflow_of(checkpoint: Path, commit: CheckpointRef) -> int:
    """The index of the workflow that committed. Raises an Error unless the file is that commit's, and whole."""
    return contents_of(read_checkpoint(checkpoint, commit.digest).body).workflow


def write_from_checkpoint(
    checkpoint: Path, commit: CheckpointRef, order: Order, folder: Path, name: str, owner: ModelOwner | None = None
) -> None:
    """Write a commit's result `name` in `folder`, with the bytes that the job would have ended with.

    In a job with `weights.local`, only the shared tensors are written unless the model has an `owner`.
    """
    stored = read_checkpoint(checkpoint, commit.digest)
    contents = contents_of(stored.body)
    if is_output(name):
        if not contents.has_output or name != output_name(contents.workflow):
            raise Error(f"the commit of round {commit.round} does not have that output")
        sha256 = write_output(stored.models[-1], result_path(folder, name))
        write_receipt(folder, name, output_receipt(sha256, contents, commit))
        return
    if not contents.has_model:
        raise Error(f"the commit of round {commit.round} has no model")
    origin = Origin(order.job, commit.round, order.bundle)
    model = stored.models[0]
    if order.secure and owner:
        check_result(owner.directory, commit, model)
    if contents.local is None:
        receipt = receipt_for(write_model(model, model_path(folder, name), origin), contents, commit)
    else:
        sha256 = write_model(model, shared_path(folder, name), origin._replace(lacks=contents.local.patterns))
        receipt = receipt_for(sha256, contents, commit)
        if owner and (local := _local_tensors_of(owner, commit, contents.local.line, order.job)):
            receipt = write_whole_model(
                model, local, model_path(folder, name), origin._replace(site=owner.site), receipt
            )
    write_receipt(folder, name, receipt)


def write_whole_model(shared: Packed, local: LocalTensors, path: Path, origin: Origin, receipt: Receipt) -> Receipt:
    """Write a site's model with its local tensors. Returns the shared tensors' `receipt` with this file's hash too."""
    return structs.replace(receipt, whole_sha256=write_model(local.joined_with(shared), path, origin))


def _local_tensors_of(owner: ModelOwner, commit: CheckpointRef, line: dict[int, int], job: str) -> LocalTensors | None:
    """None, with a warning, if the site has none: the shared tensors are worth writing all the same."""
    problem = "it has none from that round"
    try:
        if local := read_local_tensors(owner.directory, Point(commit.view, commit.round), line):
            return local
    except Error as error:
        problem = str(error)
    log.warning("%s's model of round %d lacks its local tensors: %s", owner.site, commit.round, problem, job=job)
    return None


def output_receipt(sha256: str, contents: CheckpointContents, commit: CheckpointRef) -> Receipt:
    return structs.replace(receipt_for(sha256, contents, commit), key=contents.output_key, shared_only=False)


def receipt_for(sha256: str, contents: CheckpointContents, commit: CheckpointRef) -> Receipt:
    return Receipt(
        sha256=sha256,
        key=contents.model_key,
        workflow=contents.workflow,
        view=commit.view,
        round=commit.round,
        shared_only=contents.local is not None,
    )
