"""The gate between a site's daemon and those who ask it for something: the server, admins, and result sites."""

import re
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from msgspec import structs

from ..codec import decode
from ..errors import Error, NotAuthorized
from ..logs import log
from ..protocol import requests
from ..protocol.order import Order
from ..protocol.policy import SiteRules
from ..protocol.results import result_in_words
from ..trust.certificates import Root, Signer
from ..trust.credentials import SERVER, Card
from ..trust.roles import require
from ..trust.sealing import TAG
from .control_gate import ControlGate
from .descriptions import entry_for, in_plain_words
from .kinds import ASKED, REPLY_TO, Kind, look_up
from .private_jobs import refuse_in_private_job
from .record import NO_JOB
from .rules import check_download, check_earlier_job, check_files_request, check_log_request

MAX_DOWNLOADS = 256  # that are remembered; a later piece of an older one is recorded as a download of its own
_ReadFile: TypeAlias = requests.ReadModel | requests.ReadCheckpoint | requests.ReadStart | requests.ReadFile


class FilePiece(NamedTuple):
    """A piece of a model, a checkpoint or another file, on its way to the gate."""

    sealed: requests.SealedPiece
    describe_file: Callable[[], tuple[int, str]]
    """Gives the size and the digest of the whole file."""
    about: str = ""
    """What the record calls a file of the job's own. Only the record has its name, since a log may leave unsealed."""


class RequestGate:
    """The gate for a site's requests and replies. It enforces the rules on downloads and logs, and keeps the record.

    `rules` reads the policy as it is now, and the next three the signed order of a job. `reader_of_start` enforces the
    rules on a site that asks for its job's starting model. A reader is checked again for every piece, since the server
    could send a read with no opening before it.
    """

    def __init__(
        self,
        site: str,
        root: Root,
        control: ControlGate,
        rules: Callable[[], SiteRules],
        submitter_of: Callable[[str], Signer],
        is_secure: Callable[[str], bool],
        is_private: Callable[[str], bool],
        reader_of_start: Callable[[requests.OpenStart | requests.ReadStart], Signer],
    ) -> None:
        self._site = site
        self._root = root
        self._control = control
        self._rules = rules
        self._submitter_of = submitter_of
        self._is_secure = is_secure
        self._is_private = is_private
        self._reader_of_start = reader_of_start
        self._recorded_but_unsent: dict[Hashable, int] = {}  # bytes of each download

    def ask(self, request: requests.FromSite) -> requests.FromSite:
        """Record a request of this site's, and return it."""
        entry = entry_for(request, look_up(ASKED, request), about=in_plain_words(request))
        self._control.add(getattr(request, "job", NO_JOB), entry)
        return request

    async def answer(self, request: requests.ToSite, make_reply: Callable[[Any, Any], Awaitable[Any]]) -> Any:
        """Return the reply to a request, if the rules allow it and it is recorded. A refusal is recorded and raised.

        `make_reply` is given the request and its reader: the `Signer` for whom a download is sealed, or else None.
        """
        job = NO_JOB
        try:
            job = _job_of(request)
            kind = look_up(REPLY_TO, request)
            reader = self._allowed_reader(request)
            if kind is not None and kind not in (Kind.STATUS, Kind.MACHINE):
                self._enforce_privacy(job, kind)
            reply = await make_reply(request, reader)
        except Error as error:
            text = self._control.without_paths(str(error))
            self._control.add(job, entry_for(text, Kind.ERROR, about=text))
            if text != str(error):
                raise Error(text) from None
            raise
        if kind is None:
            return None
        if isinstance(reply, requests.Readiness):
            reply = structs.replace(reply, reason=self._control.without_paths(reply.reason))
        if isinstance(request, _ReadFile):
            assert reader is not None
            self._add_piece(request, kind, reader, reply)
            return reply.sealed
        about = in_plain_words(request)
        self._control.add(job, entry_for(reply, kind, reader.name if reader else SERVER, about=about))
        return reply

    def _allowed_reader(self, request: requests.ToSite) -> Signer | None:
        """Enforce the site's rules on a request, and return for whom its reply is to be sealed."""
        match request:
            case requests.GetLog():
                check_log_request(self._rules(), self._site, partial(self._is_secure, request.job))
            case requests.ReadCheckpoint():  # the signed job says which sites may have it, and no rule does
                return self._root.verify(request.card, Card)[0]
            case requests.OpenStart() | requests.ReadStart():
                return self._reader_of_start(request)
            case requests.OpenModel() | requests.ReadModel() | requests.ReadFile():
                submitter = self._submitter_of(request.job)
                admin, _ = self._root.verify(request.card, Card)
                try:
                    require(admin, "manage", submitter)
                    rules = self._rules()
                    check_download(rules, admin, submitter)
                    if isinstance(request, requests.ReadFile):
                        check_files_request(rules, secure=self._is_secure(request.job))
                except NotAuthorized as error:
                    what = "the files" if isinstance(request, requests.ReadFile) else result_in_words(request.which)
                    line = f"refused {what} of job {request.job} to {admin.name}: {error}"
                    log.warning("%s", line, kind="download_refused", site=self._site, job=request.job, by=admin.name)
                    raise NotAuthorized(f"{self._site} refused: {error}") from None
                return admin
        return None

    def _enforce_privacy(self, job: str, kind: Kind) -> None:
        """Refuse what a private job keeps here, and under the rule `privacy` all that any other job holds."""
        try:
            if self._is_private(job):
                refuse_in_private_job(kind)
            else:
                check_earlier_job(self._rules())
        except NotAuthorized as error:
            raise NotAuthorized(f"{self._site} refused: {error}") from None

    def _add_piece(self, request: _ReadFile, kind: Kind, reader: Signer, piece: FilePiece) -> None:
        """Record the whole file before its first piece leaves. Later pieces count only if they go beyond its size."""
        subject, round = _subject_of(request)
        download = (request.job, subject, getattr(request, "checkpoint", None), request.card)  # each has its own card
        entry = entry_for(None, kind, reader.name, round=round)
        about = piece.about or subject
        unsent = self._recorded_but_unsent.get(download)
        if unsent is None:
            unsent, digest = piece.describe_file()
            self._control.add(request.job, structs.replace(entry, bytes=unsent, digest=digest, about=about), download)
            self._log_download(request, reader, subject, unsent)
        length = len(piece.sealed.body) - TAG
        if length > unsent:
            again = structs.replace(entry, bytes=length - unsent, count=0, digest="", about=f"part of {about}, again")
            self._control.add(request.job, again, download)
        self._recorded_but_unsent[download] = max(unsent - length, 0)
        if len(self._recorded_but_unsent) > MAX_DOWNLOADS:
            del self._recorded_but_unsent[next(iter(self._recorded_but_unsent))]

    def _log_download(self, request: _ReadFile, reader: Signer, subject: str, size: int) -> None:
        """A job's files may be thousands, so they get one line together. The record has each."""
        log_line = partial(log.info, "%s", kind="download", site=self._site, job=request.job, by=reader.name)
        if not isinstance(request, requests.ReadFile):
            log_line(f"{reader.name} downloads from job {request.job}: {subject}", bytes=size)
        elif not request.number:
            log_line(f"{reader.name} downloads from job {request.job}: its files")


def _subject_of(request: _ReadFile) -> tuple[str, int | None]:
    """What the record calls the file that is asked for, and its round if the request tells that."""
    match request:
        case requests.ReadStart():
            order = decode(request.order.statement, Order)
            return f"the {order.start_from.name} model, to start job {order.job}", order.start_from.round
        case requests.ReadFile():
            return f"file {request.number}" if request.number else "the list of its files", None
        case requests.ReadModel():
            return result_in_words(request.which), request.checkpoint.round if request.checkpoint else None
    subject = f"frozen part {request.part} of a checkpoint" if request.part else "a checkpoint"
    return subject, request.checkpoint.round


def _job_of(request: requests.ToSite) -> str:
    """Return the id of the job that a request is about, or NO_JOB. It is checked here, since it becomes a file name."""
    job: str | None = getattr(request, "job", None)
    if job is not None and not re.fullmatch(r"[0-9a-f-]{36}", job):
        raise Error("that is not a job's id.")
    return job or NO_JOB
