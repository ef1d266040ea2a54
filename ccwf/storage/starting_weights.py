"""Reading the model that a job starts from, in its job process."""

from pathlib import Path

from ..errors import Error
from ..protocol.order import StartingModel
from ..tensors.entries import Entries
from ..tensors.model_files import read_entries
from .receipts import model_path, shared_path
from .starting_files import intact_receipt, is_receipt_of, start_folder


def read_starting_weights(directory: Path, start: StartingModel) -> tuple[Entries, set[str]]:
    """This site's whole starting model, and the names of the tensors that were local in the job that made it.

    `directory` is the site's folder of the new job.
    """
    folder = start_folder(directory)
    receipt = intact_receipt(folder, start.name)
    if receipt is None or not is_receipt_of(start, receipt) or receipt.model_sha256 is None:
        raise Error(
            "this site's copy of the starting model, in the job's recovery/start, is missing or damaged. "
            "A resume fetches it again; a simulation has to start anew"
        )
    whole = read_entries(model_path(folder, start.name))
    if not receipt.shared_only:
        return whole, set()
    shared = read_entries(shared_path(folder, start.name))
    return whole, {tensor.name for tensor in whole.tensors} - {tensor.name for tensor in shared.tensors}
