"""Which requests for pieces of a model or a job's code belong to one download, and so to one row of the audit trail."""

from dataclasses import dataclass

from ..protocol.requests import PIECE, ReadBundle, ReadModel

REMEMBERED = 1000  # downloads under way; one that is forgotten gets another row


@dataclass
class Download:
    """One admin's download of one model or one job's code, as far as it has come."""

    next_offset: int
    audited: bool = False
    """Whether the audit trail has a row for it."""


class DownloadAudit:
    """The downloads that are under way, so that each gets one row in the audit trail, and not one for each piece.

    A request goes on with a download only if it asks for the very next piece. Any other request begins a new one.
    """

    def __init__(self) -> None:
        self._downloads: dict[tuple[object, ...], Download] = {}

    def download_of(self, admin: str, request: ReadModel | ReadBundle) -> Download:
        """The request's download. Call this as requests arrive, since their replies may overtake each other."""
        key: tuple[object, ...] = (admin, request.job)
        if isinstance(request, ReadModel):
            key += (request.site, request.which, request.checkpoint, request.card.signature)
        download = self._downloads.pop(key, None)
        if download is None or download.next_offset != request.offset:
            download = Download(request.offset)
        download.next_offset += PIECE
        self._downloads[key] = download
        if len(self._downloads) > REMEMBERED:
            del self._downloads[next(iter(self._downloads))]
        return download
