"""Which requests for pieces belong to one download, and so to one row of the audit trail."""

from dataclasses import dataclass

from ..protocol.requests import PIECE, ReadBundle, ReadFile, ReadModel

REMEMBERED = 1000  # downloads under way; one that is forgotten gets another row


@dataclass
class Download:
    """One admin's download of one model, one site's files or one job's code, as far as it has come."""

    next_offset: int
    audited: bool = False
    """Whether the audit trail has a row for it."""

    def goes_on_with(self, request: ReadModel | ReadBundle | ReadFile) -> bool:
        if isinstance(request, ReadFile):
            return bool(request.number or request.offset)
        return request.offset == self.next_offset


class DownloadAudit:
    """The downloads that are under way, so that each gets one row in the audit trail, and not one for each piece.

    A request goes on with a download only if it asks for the very next piece. Any other request begins a new one.
    Of a site's files, only the request for the start of their list does.
    """

    def __init__(self) -> None:
        self._downloads: dict[tuple[object, ...], Download] = {}

    def download_of(self, admin: str, request: ReadModel | ReadBundle | ReadFile) -> Download:
        """The request's download. Call this as requests arrive, since their replies may overtake each other."""
        key: tuple[object, ...] = (admin, request.job)
        if isinstance(request, ReadModel):
            key += (request.site, request.which, request.checkpoint, request.card.signature)
        elif isinstance(request, ReadFile):
            key += (request.site, request.card.signature)
        download = self._downloads.pop(key, None)
        if download is None or not download.goes_on_with(request):
            download = Download(request.offset)
        download.next_offset += PIECE
        self._downloads[key] = download
        if len(self._downloads) > REMEMBERED:
            del self._downloads[next(iter(self._downloads))]
        return download
