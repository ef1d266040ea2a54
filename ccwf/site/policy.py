"""A site's own rules. They win over the server and the job, and each refusal names the rule."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ConfigError, Error, NotAuthorized
from ..job.links import is_probe
from ..kit.settings import Policy
from ..protocol.order import Order
from ..trust.certificates import Signer
from ..trust.roles import require

_NUMBER_OR_BOOLEAN = re.compile(r"(!!(int|float|bool) )?([-+]?[0-9._]+(e[-+]?[0-9]+)?|true|false|yes|no|on|off)", re.I)
log = logging.getLogger("ccwf.engine")


@contextmanager
def faults_kept_at(site: str) -> Iterator[None]:
    """A fault of the site's own files quotes paths and settings, and whether `share_logs` is on may be unknown."""
    try:
        yield
    except ConfigError as error:
        log.error("%s", error)
        raise Error(f"{site} cannot use its settings or its records. The output of its daemon says why.") from None


def check_order(policy: Policy, order: Order, signer: Signer, submitter: Signer) -> None:
    """`signer` is the `submitter`, unless another admin resumes the job."""
    if order.simulated:
        raise NotAuthorized("it was signed for simulated sites")
    if is_probe(order):
        require(signer, "probe")
        return
    require(submitter, "submit")
    if order.attempt:
        require(signer, "manage", submitter)
    for admin in (signer, submitter):
        if policy.submitters != "any" and admin.name not in policy.submitters:
            raise NotAuthorized(f"{admin.name} is not listed in its policy (submitters)")
    if policy.code == "any":
        return
    if order.bundle not in policy.code:
        raise NotAuthorized(f"the bundle {order.bundle} is not listed in its policy (code)")
    for key, text in order.overrides.items():
        if not _NUMBER_OR_BOOLEAN.fullmatch(text.strip()):
            raise NotAuthorized(f"its policy (code) lets overrides change only numbers and booleans, and {key} is none")


def check_download(policy: Policy, admin: Signer, submitter: Signer) -> None:
    require(admin, "manage", submitter)
    listed = policy.download == "any" or admin.name in policy.download
    if not listed and not ("submitter" in policy.download and admin.name == submitter.name):
        raise NotAuthorized(f"{admin.name} is not listed in its policy (download)")
