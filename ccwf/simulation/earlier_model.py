"""`simulate --from DIR[:best]`: from a result's folder to the starting model of each simulated site."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from ..disk import remove_tree
from ..errors import ConfigError, Error, listing
from ..job.orders import make_order
from ..job.spec import JobSpec
from ..options import option
from ..protocol.cohorts import check_contributors
from ..protocol.order import StartingModel
from ..protocol.results import split_model_name
from ..report.earlier_runs import holds_run
from ..report.result import JobResult, whole_file
from ..storage import starting_files
from ..storage.local_copies import SITES
from ..storage.receipts import Receipt, model_path, read_receipt, shared_path, write_receipt
from ..tensors.model_files import patterns_lacked_by
from .loopback import SUBMITTER
from .resuming import stored_job

_STAGED = ".ccwf-start"  # within the workspace, while its earlier run is moved aside


@dataclass(frozen=True)
class EarlierModel:
    """A model in a workspace or in a downloaded result, which a simulation is to start from."""

    start: StartingModel
    file: Path
    receipt: Receipt
    whole_files: dict[str, tuple[Path, Receipt]]
    """Each site's own model, if the job that made it has `weights.local`."""

    @classmethod
    def find(cls, where: str, spec: JobSpec, sites: tuple[str, ...]) -> "EarlierModel":
        """Raises a ConfigError unless the job `spec` could start from that model on `sites`."""
        directory, name = split_model_name(where)
        try:
            result = JobResult.load(directory)
            file = result._checked_file(name)
            receipt = starting_files.stand_in_receipt(result.models[name]["sha256"])
            start = StartingModel(
                job=result.job_id,
                name=name,
                round=result.models[name].get("round"),
                digest=receipt.digest,
                contributors=_masked_contributors(result),
            )
            check_contributors(make_order(spec, "", {}, sites, SUBMITTER, start_from=start))
            whole_files = {}
            if patterns_lacked_by(file):
                receipt = structs.replace(receipt, shared_only=True)
                whole_files = _whole_files(result, name, receipt, spec, sites)
        except Error as error:
            raise ConfigError(f"{option('--from', where)}: {str(error).rstrip('.')}.") from None
        return cls(start, file, receipt, whole_files)

    @contextmanager
    def given_to(self, sites: Sequence[str], workspace: Path) -> Iterator[None]:
        """Take hold of the files before the block, which may move them aside, and give them to the sites after it."""
        name = self.start.name
        staged = workspace / _STAGED
        try:
            remove_tree(staged)
            folders = {site: self._stage(staged / site, *self.whole_files[site]) for site in self.whole_files}
            if not folders:
                folders = dict.fromkeys(sites, self._stage(staged, self.file, self.receipt))
            yield
            for site, folder in folders.items():
                starting_files.link_model(folder, starting_files.start_folder(workspace / SITES / site), name)
        except OSError as error:
            raise ConfigError(f"cannot copy the starting model to {workspace}: {error.strerror}.") from None
        finally:
            remove_tree(staged)

    def _stage(self, folder: Path, whole: Path, receipt: Receipt) -> Path:
        name = self.start.name
        starting_files.link_file(whole, model_path(folder, name))
        if receipt.shared_only:
            starting_files.link_file(self.file, shared_path(folder, name))
        write_receipt(folder, name, receipt)
        return folder


def require_same_start(where: str, workspace: Path) -> None:
    """Refuse `--from` on a resume, unless it names the model that the run started from, or did when it started."""
    directory, name = split_model_name(where)
    start = stored_job(workspace).order.start_from
    if start is None or start.name != name or not holds_run(Path(os.path.expanduser(directory)), start.job):  # noqa: PTH111
        had = start.in_words() if start else "the model that its code builds"
        raise ConfigError(f"the run started from {had}, and a resume keeps that. Leave out {option('--from')}.")


def _masked_contributors(result: JobResult) -> tuple[str, ...]:
    """As `cohorts.masked_contributors`, from a result in place of its order."""
    provenance = result.provenance
    if provenance.get("secure"):
        return tuple(provenance.get("contributors") or result.sites)
    return tuple(provenance.get("start_from", {}).get("contributors", ()))


def _whole_files(
    result: JobResult, name: str, shared: Receipt, spec: JobSpec, sites: Sequence[str]
) -> dict[str, tuple[Path, Receipt]]:
    assert result.directory is not None
    if not spec.local:
        raise Error(starting_files.NEEDS_LOCAL)
    if not (result.directory / SITES).is_dir():
        raise Error("that job has weights.local, and a download lacks the sites' local tensors")
    if lacking := [site for site in sites if site not in result.models[name]["sites"]]:
        raise Error(f"that job has weights.local, and {listing(lacking)} would lack the local tensors")
    files = {}
    for site in sites:
        path = whole_file(result.directory, site, name, shared.sha256)
        own = read_receipt(path.parent.parent, name)
        files[site] = (path, structs.replace(shared, whole_sha256=own and own.whole_sha256))
    return files
