"""Fetching a job's result from the server, and its models from sites, sealed to keys made for one download."""

import asyncio
import hashlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ..disk import replacing
from ..errors import ConfigError, Error, JobStateError, NotAuthorized, ProtocolError
from ..report.page import leave_report
from ..report.record import document_of, write_result
from ..report.result import FILE_NAME, REPORT_NAME, JobResult
from ..server.requests import PIECE, ReadModel, SealedPiece
from ..trust.credentials import SERVER, download_scope, make_credential
from ..trust.encoding import decode
from ..trust.sealing import Keyring, Lane, Stale
from . import jobs
from .link import Link
from .signed import look_up, require_source

Which: TypeAlias = Literal["last", "best"]
MODELS: tuple[Which, ...] = ("last", "best")
WINDOW = 8


@dataclass(frozen=True)
class Missing:
    """A model that the job has and that no site handed over, with each site's reason."""

    which: Which
    reasons: list[Error]

    @property
    def by_policy(self) -> bool:
        return bool(self.reasons) and all(isinstance(reason, NotAuthorized) for reason in self.reasons)

    def __str__(self) -> str:
        reasons = list(dict.fromkeys(str(reason).rstrip(".") for reason in self.reasons))
        rest = [f"and {len(reasons) - 5} more"] if len(reasons) > 5 else []
        return f"the {self.which} model was not downloaded: {'; '.join(reasons[:5] + rest) or 'no site has it'}."


def download(link: Link, prefix: str, destination: Path | None) -> tuple[JobResult, list[Missing]]:
    info = jobs.find(link, prefix)
    job, directory = info.job_id, destination or Path(info.job_id)
    story = jobs.events(link, job, download=True)
    first = next(story, None)  # a role's refusal comes first, since waiting would not cure it
    if first is None or not info.status.finished:
        raise JobStateError(f"job {job} is {info.status}. Wait until it has finished.")
    document = document_of([first, *story])
    paths = {which: directory / "models" / f"{which}.safetensors" for which in MODELS}
    models: dict[Which, Any] = {which: model for which in MODELS if (model := document["models"][which])}
    try:
        _claim(directory, job, list(paths.values()))
        for which, path in paths.items():  # an earlier attempt's file must not pass for this one's
            if path.exists() and (which not in models or _digest(path) != models[which]["sha256"]):
                path.unlink()
        write_result(document, directory)
        leave_report(document, directory)
        wanted = [which for which in models if not paths[which].exists()]
        missing = [gap for which in wanted if (gap := _from_any(link, job, which, models[which], paths[which]))]
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot write {error.filename or directory}: {error.strerror}.") from None
    return JobResult.load(directory), missing


def _claim(directory: Path, job: str, models: list[Path]) -> None:
    """Nothing of another job is overwritten, or left to be taken for this one's."""
    if (directory / FILE_NAME).exists():
        if JobResult.load(directory).job_id != job:
            raise ConfigError(f"{directory} holds the result of another job. Name another folder.")
    elif any(path.exists() for path in models):
        raise ConfigError(f"{directory / 'models'} holds models already. Name another folder.")
    elif (directory / REPORT_NAME).exists():
        raise ConfigError(f"{directory} holds a {REPORT_NAME} already. Name another folder.")
    elif directory.exists() and not directory.is_dir():
        raise ConfigError(f"{directory} is a file. Name a folder.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _from_any(link: Link, job: str, which: Which, model: dict[str, Any], path: Path) -> Missing | None:
    reasons, signed = [], look_up(link, job)
    order = signed.order
    sites = set(order.sites)
    holders = [site for site in model["sites"] if site in sites]
    for site in holders[:1] if order.simulated else holders:  # simulated sites share one file
        try:
            require_source(link, signed, site)
            link.run(download_model(link, job, site, which, model["sha256"], path, order.simulated))
            return None
        except Error as error:
            reasons.append(error)
            jobs.find(link, job)  # raises if it is the server that has gone, which no other site would cure
    with suppress(OSError):
        path.parent.rmdir()
    return Missing(which, reasons)


async def download_model(
    link: Link, job: str, site: str, which: Which, sha256: str, path: Path, simulated: bool = False
) -> None:
    sealer = SERVER if simulated else site
    own = make_credential(link.identity, download_scope(job), link.identity.name)
    keyring, digest = Keyring(own, [sealer]), hashlib.sha256()

    def ask(offset: int) -> asyncio.Task[SealedPiece]:
        return asyncio.create_task(link.request(ReadModel(site, job, own.card, which, offset)))

    def unseal(piece: SealedPiece, offset: int) -> tuple[memoryview, int]:
        frame = keyring.read(Lane.RELAY, sealer, piece.header)
        data, label = frame.open(piece.body), decode(frame.header.label, tuple[str, int, int])
        if label[:2] != (which, offset) or not frame.header.hidden:
            raise ProtocolError(f"a piece of the model from {site} is not the one that was asked for")
        return data, label[2]

    asked, size = deque([ask(0)]), 1
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            while (offset := file.tell()) < size:
                try:
                    data, size = unseal(await asked.popleft(), offset)
                except Stale:  # replies have overtaken each other after a cut
                    data, size = unseal(await ask(offset), offset)
                if len(data) != min(PIECE, size - offset):
                    raise ProtocolError(f"the model at {site} changed while it was being read")
                digest.update(data)
                file.write(data)
                ahead = range(file.tell() + len(asked) * PIECE, size, PIECE)
                asked.extend(map(ask, ahead[: WINDOW - len(asked)]))
            if digest.hexdigest() != sha256:
                raise Error(
                    f"the {which} model at {site} is not the one that the job wrote: it was changed or damaged."
                )
    finally:
        for task in asked:
            task.cancel()
        await asyncio.gather(*asked, return_exceptions=True)
