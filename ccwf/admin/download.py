"""Fetching a job's result from the server, and its models from sites, sealed to keys made for one download."""

from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error, JobStateError, NotAuthorized, ProtocolError
from ..job.signed import has_random_id
from ..protocol.events import Status
from ..protocol.requests import GetModels, ModelOffer, OpenModel, ReadModel, SealedPiece
from ..protocol.results import with_models
from ..report.html.page import leave_report
from ..report.recorder import document_of, write_result
from ..report.result import JobResult
from ..storage.model_download import ModelReader
from ..storage.receipts import Receipt, model_path, sha256_of
from ..trust.credentials import SERVER
from . import jobs
from .connection import Connection
from .destination import Destination, open_destination
from .signed import SignedJob, look_up, require_source


@dataclass(frozen=True)
class Missing:
    """A model that the job has and that was not downloaded, with each site's reason."""

    which: str
    reasons: list[Error]

    @property
    def by_policy(self) -> bool:
        return bool(self.reasons) and all(isinstance(reason, NotAuthorized) for reason in self.reasons)

    def __str__(self) -> str:
        reasons = list(dict.fromkeys(str(reason).rstrip(".") for reason in self.reasons))
        rest = [f"and {len(reasons) - 5} more"] if len(reasons) > 5 else []
        return f"the {self.which} model was not downloaded: {'; '.join(reasons[:5] + rest) or 'no site has it'}."


@dataclass(frozen=True)
class Downloaded:
    """What a download has brought, and what it has not."""

    result: JobResult
    missing: list[Missing]
    changed: list[Path]
    """The files other than models that were left as the user had them."""

    def notes(self) -> list[str]:
        return [*map(str, self.missing), *map(_left_alone, self.changed)]


def download(link: Connection, prefix: str, directory: Path | None) -> Downloaded:
    job = look_up(link, prefix)
    directory = directory or Path(job.order.job)
    downloaded = _download(link, job, directory)
    if any(isinstance(reason, JobStateError) for missing in downloaded.missing for reason in missing.reasons):
        return _download(link, look_up(link, job.order.job), directory)  # a workflow has closed meanwhile
    return downloaded


def _download(link: Connection, job: SignedJob, directory: Path) -> Downloaded:
    document, offers = _state_of(link, job)
    missing = []
    try:
        with open_destination(directory, job.order.job) as destination:
            document["models"] = dict.fromkeys(with_models(offers))
            for which in with_models([*offers, *destination.result_names()]):
                if (offer := offers.get(which)) is None:
                    destination.set_model_aside(which)
                    continue
                outcome = _bring(link, job, which, offer, destination)
                if isinstance(outcome, Missing):
                    missing.append(outcome)
                    destination.set_model_aside(which)
                sha256 = outcome if isinstance(outcome, str) else offer.file.sha256
                document["models"][which] = {"sha256": sha256, "sites": [*offer.file.sites], "round": offer.file.round}
            write_result(document, destination.staging)
            leave_report(document, destination.staging)
            destination.put_the_rest()
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot write {error.filename or directory}: {error.strerror}.") from None
    return Downloaded(JobResult.load(directory), missing, destination.changed)


def _state_of(link: Connection, job: SignedJob) -> tuple[dict[str, Any], dict[str, ModelOffer]]:
    """The job's result so far, and its models. The result has each model's round in it, and maybe later ones."""
    request = GetModels(job.order.job)
    offers: dict[str, ModelOffer] = link.ask(request)  # a role's refusal comes first, since waiting would not cure it
    if job.info.status == Status.SUBMITTED and not offers:
        raise JobStateError(f"job {job.order.job} is {job.info.status}. Wait until it has started.")
    document = document_of(jobs.events_so_far(link, job.order.job))
    if not Status(document["status"]).finished:
        document["status"] = document["status"] if job.info.status.finished else str(job.info.status)
    elif not job.info.status.finished:  # it has ended meanwhile
        offers = link.ask(request)
    return document, offers if job.has_models else {}


def _bring(link: Connection, job: SignedJob, which: str, offer: ModelOffer, destination: Destination) -> str | Missing:
    """See that the model is in the destination, and return its SHA-256."""
    digest = offer.checkpoint.digest.hex() if offer.checkpoint else offer.file.digest or offer.file.sha256 or ""
    if sha256 := destination.sha256_if_here(which, digest):
        return sha256
    path = model_path(destination.directory, which)
    if not destination.may_replace(path):
        return Missing(which, [Error(_left_alone(path))])
    holders = offer.checkpoint.holders if offer.checkpoint else ()
    if job.order.simulated:
        sites = list(offer.file.sites[:1])  # they share one file
    else:
        sites = sorted(offer.file.sites, key=lambda site: site not in holders)  # any other must first fetch it
    staged = model_path(destination.staging, which)
    staged.parent.mkdir(exist_ok=True)
    reasons = []
    for site in sites:
        try:
            require_source(link, job, site)
            sha256 = link.run(_fetch(link, job, site, which, offer, staged))
            destination.put_model(which, digest, offer.file.round)
            return sha256
        except Error as error:
            staged.unlink(missing_ok=True)
            reasons.append(error)
            jobs.find(link, job.order.job)  # raises if it is the server that has gone, which no other site would cure
    return Missing(which, reasons)


async def _fetch(link: Connection, job: SignedJob, site: str, which: str, offer: ModelOffer, path: Path) -> str:
    name = job.order.job
    reader = ModelReader(link.identity, name, SERVER if job.order.simulated else site)

    def ask(offset: int) -> Awaitable[SealedPiece]:
        return link.request(ReadModel(site, name, reader.card, which, offset, offer.checkpoint))

    receipt = reader.receipt(await link.request(OpenModel(site, name, reader.card, which, offer.checkpoint)), which)
    expected = _expected_sha256(job, site, which, offer, receipt)
    with path.open("wb") as file:
        await reader.copy(ask, which, file)
    if sha256_of(path) != expected:
        raise Error(f"the {which} model at {site} is not the one that the job wrote: it was changed or damaged.")
    return expected


def _expected_sha256(job: SignedJob, site: str, which: str, offer: ModelOffer, receipt: Receipt | None) -> str:
    """The hash on the site's receipt, if that is for the model which the result is going to name."""
    if receipt is None:
        if offer.file.sha256 is None or not has_random_id(job.order):
            raise Error(f"{site} has no record of the {which} model.")
        return offer.file.sha256  # release 0.1.0 wrote no receipts, and told the server the hash itself
    if receipt.round != offer.file.round or (offer.checkpoint is None and receipt.digest != offer.file.digest):
        raise ProtocolError(f"the {which} model at {site} is not the one that the server has on record.")
    return receipt.sha256


def _left_alone(path: Path) -> str:
    return f"{path} is not as ccwf wrote it, and was left alone. Move it, and download again."
