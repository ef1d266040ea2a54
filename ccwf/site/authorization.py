"""Whether an admin may have this site run a job: by their role, then by the site's policy."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ConfigError, Error, NotAuthorized
from ..job.links import is_probe
from ..kit.settings import SiteSettings
from ..logs import log
from ..protocol.cohorts import check_contributors
from ..protocol.order import Order
from ..protocol.policy import SiteRules, check_order
from ..trust.certificates import Signer
from ..trust.roles import require


@contextmanager
def faults_kept_at(site: str) -> Iterator[None]:
    """Log a fault of the site's own files, and raise an error without its details in its place.

    Such a fault quotes paths and settings, and while the settings cannot be read, `share_logs` is unknown.
    """
    try:
        yield
    except ConfigError as error:
        log.error("%s", error)
        raise Error(f"{site} cannot use its settings or its records. The output of its daemon says why.") from None


def authorize_order(rules: SiteRules, order: Order, signer: Signer, submitter: Signer) -> None:
    """Raise NotAuthorized unless the job may run here. `signer` is the `submitter`, or an admin who resumes it."""
    if order.simulated:
        raise NotAuthorized("it was signed for simulated sites")
    if is_probe(order):
        require(signer, "probe")
        return
    require(submitter, "submit")
    if order.attempt:
        require(signer, "manage", submitter)
    check_order(rules, order, (signer, submitter))
    check_contributors(order)


def require_data(settings: SiteSettings, order: Order) -> None:
    """Raise NotAuthorized if the site has a path for each job's name, and none for this one's."""
    if isinstance(settings.data, dict) and order.name not in settings.data and not is_probe(order):
        raise NotAuthorized(f"`data` in its settings.yaml has no path for a job named {order.name!r}")
