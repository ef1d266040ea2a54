"""What the server answers in the name of the sites that it simulates."""

from collections.abc import Callable, Mapping
from pathlib import Path

from .. import __version__
from ..config.names import site_faults
from ..errors import ConfigError, suggest
from ..job.links import is_probe
from ..job.spec import match_sites
from ..logs.job_log import read_log
from ..protocol.order import Order
from ..protocol.requests import PIECE, GetLog, OpenModel, ReadModel, SealedPiece, SiteInfo, SiteJob
from ..storage.model_download import ModelSender
from ..trust.certificates import Identity, Signer
from ..trust.credentials import SERVER

SITES = "sites"  # within a job's directory


class SimulatedSites:
    """`count` is 0 at a server of real sites, which may still hold the files of simulated jobs."""

    def __init__(self, identity: Identity, count: int, directory_of: Callable[[str], Path]) -> None:
        self.count, self._names = count, match_sites(count, None) if count else ()
        self._expires, self._directory_of, self._models = identity.expires, directory_of, ModelSender(identity, SERVER)

    def check(self, order: Order) -> None:
        if self.count and is_probe(order):
            raise ConfigError("the server simulates its sites, so there are no links between them to check.")
        if order.simulated != bool(self.count):
            raise ConfigError(f"{wrong_kind(order)}.")
        if order.simulated and (fault := next(site_faults(order.sites), None)):  # their names become directories
            raise ConfigError(fault[1])

    def describe(self, working: Mapping[str, list[SiteJob]]) -> list[SiteInfo]:
        return [
            SiteInfo(
                name=name,
                org="",
                state="connected",
                version=__version__,
                max_jobs=1,
                certificate_expires=self._expires,
                jobs=working.get(name, []),
            )
            for name in dict.fromkeys([*self._names, *working])
        ]

    def read(self, order: Order, request: GetLog | OpenModel | ReadModel, admin: Signer) -> str | SealedPiece:
        if request.site not in order.sites:
            raise ConfigError(f"job {order.job} has no site {request.site!r}.{suggest(request.site, order.sites)}")
        directory = self._directory_of(order.job) / SITES / request.site
        if isinstance(request, GetLog):
            return read_log(directory, PIECE)
        if isinstance(request, OpenModel):
            return self._models.receipt(directory, request, admin)
        return self._models.read(directory, request, admin)


def wrong_kind(order: Order) -> str:
    if order.simulated:
        return "the job is for simulated sites, and the server was started without --simulate"
    return "the job is for real sites, and the server was started with --simulate"
