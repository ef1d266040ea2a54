"""Fetching a job's result and code from the server, and its models and outputs, sealed, from sites."""

from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from ..errors import Error, JobStateError, NotAuthorized, ProtocolError
from ..job.links import is_probe
from ..job.signed import has_random_id
from ..protocol.events import Status
from ..protocol.requests import GetModels, ModelOffer, OpenModel, ReadModel, SealedPiece
from ..protocol.results import result_in_words, with_models
from ..report.html.page import leave_report
from ..report.recorder import document_of, enter_results, entry_of
from ..report.result import JobResult
from ..report.result_file import write_result
from ..storage.model_download import ModelReader
from ..storage.receipts import Receipt, result_path, sha256_of
from . import jobs, simulation_guard
from .connection import Connection
from .destination import Destination, open_destination
from .job_code import fetch_bundle
from .signed import SignedJob, look_up, require_source
from .site_files import FilesOfSite, bring_files


@dataclass(frozen=True)
class Missing:
    """A model or an output that the job has and that was not downloaded, with each site's reason."""

    which: str
    reasons: list[Error]

    @property
    def by_policy(self) -> bool:
        """Whether every site refused by its policy, which is not a failure of the download."""
        return bool(self.reasons) and all(isinstance(reason, NotAuthorized) for reason in self.reasons)

    def __str__(self) -> str:
        reasons = list(dict.fromkeys(str(reason).rstrip(".") for reason in self.reasons))
        rest = [f"and {len(reasons) - 5} more"] if len(reasons) > 5 else []
        why = "; ".join(reasons[:5] + rest) or "no site has it"
        return f"{result_in_words(self.which)} was not downloaded: {why}."


@dataclass(frozen=True)
class Downloaded:
    """What a download has brought, and what it has not."""

    result: JobResult
    missing: list[Missing]
    changed: list[Path]
    """The files other than models that were left as the user had them."""
    code: Path | None
    """The folder with the job's code, if it is there as it was signed."""
    code_fault: Error | None
    """Why the code could not be fetched."""
    site_files: list[FilesOfSite]
    """For each site, if they were asked for."""
    forgotten: list[Path]
    """The folders of the outputs whose workflows a restored server does not know, and so `result` does not either."""

    @property
    def has_failed(self) -> bool:
        """Whether it lacks anything but what the sites' policies withhold, or the server's `keep_days` has removed."""
        lacks_code = self.code_fault is not None and not isinstance(self.code_fault, JobStateError)
        lacks_files = any(files.has_failed for files in self.site_files)
        return lacks_code or lacks_files or not all(gap.by_policy for gap in self.missing)

    def notes(self) -> list[str]:
        no_code = [f"the job's code was not downloaded: {str(self.code_fault).rstrip('.')}."] if self.code_fault else []
        no_files = filter(None, (files.note() for files in self.site_files))
        forgotten = (
            f"{folder} has the output of a workflow that the server has forgotten, so result.json does not list it."
            for folder in self.forgotten
        )
        return [*map(str, self.missing), *no_code, *no_files, *map(_left_alone, self.changed), *forgotten]


def download(connection: Connection, prefix: str, directory: Path | None, *, with_files: bool = False) -> Downloaded:
    """Write a job's result, models, outputs, code and, if asked, sites' files to `directory`, by default its id."""
    job = look_up(connection, prefix)
    directory = directory or Path(job.order.job)
    downloaded = _download(connection, job, directory, with_files)
    # A workflow that ends during the download replaces the models that were offered, so the new ones are asked for.
    if any(isinstance(reason, JobStateError) for missing in downloaded.missing for reason in missing.reasons):
        return _download(connection, look_up(connection, job.order.job), directory, with_files)
    return downloaded


def _download(connection: Connection, job: SignedJob, directory: Path, with_files: bool) -> Downloaded:
    document, offers = _state_of(connection, job)
    missing = []
    code = code_fault = None
    try:
        with open_destination(directory, job.order.job) as destination:
            files = {}
            for name in with_models([*offers, *destination.result_names()]):
                if (offer := offers.get(name)) is None:
                    destination.set_model_aside(name)
                    continue
                outcome = _bring(connection, job, name, offer, destination)
                if isinstance(outcome, Missing):
                    missing.append(outcome)
                    destination.set_model_aside(name)
                sha256 = outcome if isinstance(outcome, str) else offer.file.sha256
                files[name] = structs.replace(offer.file, sha256=sha256)
            enter_results(document, files)
            brought = sorted(files.keys() - {gap.which for gap in missing})
            forgotten = [destination.folder_of_output(name) for name in brought if not entry_of(document, name)]
            write_result(document, destination.staging)
            leave_report(document, destination.staging, outputs_in=directory)
            destination.put_the_rest()
            try:
                code = None if is_probe(job.order) else _bring_code(connection, job, destination)
            except Error as error:  # the models are of use without it
                code_fault = error
            site_files = bring_files(connection, job, destination) if with_files else []
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot write {error.filename or directory}: {error.strerror}.") from None
    return Downloaded(JobResult.load(directory), missing, destination.changed, code, code_fault, site_files, forgotten)


def _state_of(connection: Connection, job: SignedJob) -> tuple[dict[str, Any], dict[str, ModelOffer]]:
    """The job's result so far, and its models. The result is read last, so that it includes each model's round."""
    request = GetModels(job.order.job)
    # This is asked even of a queued job, so that an admin who lacks the role is not told to wait.
    offers: dict[str, ModelOffer] = connection.ask(request)
    if job.info.status == Status.SUBMITTED and not offers:
        raise JobStateError(f"job {job.order.job} is {job.info.status}. Wait until it has started.")
    document = document_of(jobs.events_so_far(connection, job.order.job))
    if not Status(document["status"]).finished:
        if not job.info.status.finished:
            document["status"] = str(job.info.status)
    elif not job.info.status.finished:  # it has ended meanwhile
        offers = connection.ask(request)
    return document, offers if job.has_models else {}


def _bring(
    connection: Connection, job: SignedJob, name: str, offer: ModelOffer, destination: Destination
) -> str | Missing:
    """Fetch the model into the destination, unless it is there already, and return its SHA-256."""
    digest = offer.checkpoint.digest.hex() if offer.checkpoint else offer.file.digest or offer.file.sha256 or ""
    if sha256 := destination.sha256_if_here(name, digest):
        destination.restore_output_folder(name)
        return sha256
    path = result_path(destination.directory, name)
    if not destination.may_replace(path):
        return Missing(name, [Error(_left_alone(path))])
    staged = result_path(destination.staging, name)
    staged.parent.mkdir(parents=True, exist_ok=True)
    reasons = []
    for site in _sites_to_ask(job, offer):
        try:
            require_source(connection, job, site)
            sha256 = connection.run(_fetch(connection, job, site, name, offer, staged))
            destination.put_model(name, digest, offer.file.round)
            return sha256
        except Error as error:
            staged.unlink(missing_ok=True)
            reasons.append(error)
            jobs.find(connection, job.order.job)  # raises if the server has gone, when no other site can help
    return Missing(name, reasons)


def _bring_code(connection: Connection, job: SignedJob, destination: Destination) -> Path | None:
    """Fetch the job's code, unless it is there already, and return its folder. None if the user has changed that."""
    if destination.has_code(job.order.bundle) or destination.put_code(fetch_bundle(connection, job.order)):
        return destination.code.resolve()
    return None


def _sites_to_ask(job: SignedJob, offer: ModelOffer) -> list[str]:
    """The model's result sites, in the order in which to try them."""
    if job.order.simulated:
        return list(offer.file.sites[:1])  # they all share one file
    holders = offer.checkpoint.holders if offer.checkpoint else ()
    return sorted(offer.file.sites, key=lambda site: site not in holders)  # others must first fetch the checkpoint


async def _fetch(connection: Connection, job: SignedJob, site: str, name: str, offer: ModelOffer, path: Path) -> str:
    """Copy the model from the site to `path`, check it against the site's receipt, and return its SHA-256."""
    job_id = job.order.job
    reader = ModelReader(connection.identity, job_id, simulation_guard.speaker_for(job.order, site))

    def ask(offset: int) -> Awaitable[SealedPiece]:
        return connection.request(ReadModel(site, job_id, reader.card, name, offset, offer.checkpoint))

    sealed_receipt = await connection.request(OpenModel(site, job_id, reader.card, name, offer.checkpoint))
    receipt = reader.receipt(sealed_receipt, name)
    expected = _expected_sha256(job, site, name, offer, receipt)
    with path.open("wb") as file:
        await reader.copy(ask, name, file)
    if sha256_of(path) != expected:
        raise Error(f"{result_in_words(name)} at {site} is not the one that the job wrote: it was changed or damaged.")
    return expected


def _expected_sha256(job: SignedJob, site: str, name: str, offer: ModelOffer, receipt: Receipt | None) -> str:
    """The hash on the site's receipt, if that is for the model which the result is going to name."""
    if receipt is None:
        if offer.file.sha256 is None or not has_random_id(job.order):
            raise Error(f"{site} has no record of {result_in_words(name)}.")
        return offer.file.sha256  # release 0.1.0 wrote no receipts, and told the server the hash itself
    if receipt.round != offer.file.round or (offer.checkpoint is None and receipt.digest != offer.file.digest):
        raise ProtocolError(f"{result_in_words(name)} at {site} is not the one that the server has on record.")
    return receipt.sha256


def _left_alone(path: Path) -> str:
    return f"{path} is not as ccwf wrote it, and was left alone. Move it, and download again."
