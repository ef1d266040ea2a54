"""What an admin can know of a job without trusting the server. Every request about one job begins with `look_up`."""

import math
import time
from dataclasses import dataclass

from msgspec import structs

from ..errors import Error, NotAuthorized, ProtocolError
from ..job.links import is_probe
from ..job.signed import Confirmation, has_random_id, read_order
from ..protocol import requests as r
from ..protocol.order import Order
from ..trust.certificates import Root, expiry, signing_key
from ..trust.credentials import SERVER
from . import simulation_guard
from .arguments import as_name
from .connection import Connection

RANDOM_IDS = "0.1.0"  # the release whose jobs have random ids; later ones derive the id from the order


@dataclass(frozen=True)
class SignedJob:
    """A job whose order an admin signed, under the id that was asked for."""

    info: r.JobInfo
    """Its id, name, sites, bundle and submitter are the order's. The rest is the server's account."""
    order: Order
    own: bool
    """Whether it was submitted with this kit's key."""
    needs_sites: bool
    """Whether only its sites can show that it is the job that it claims to be.

    That is so for another admin's job if its id is random, since any kit can sign an order under that id, or if
    the submitter's certificate has expired, since a signature does not say when it was made.
    """

    @property
    def has_models(self) -> bool:
        return not is_probe(self.order)

    @property
    def has_own_code(self) -> bool:
        """Whether this kit has submitted the code from a folder, for this job or one that it is a clone of.

        An order of release 0.1.0 does not tell a submission from a clone or a resume.
        """
        return self.own and not self.order.cloned_code and not has_random_id(self.order)


def look_up(connection: Connection, prefix: str, *, patient: bool = False, until: float = math.inf) -> SignedJob:
    """The job whose id begins with `prefix`. Raises NotAuthorized if the server cannot show its signed order."""
    info, signed = connection.ask(r.GetJob(as_name("job_id", prefix)), patient=patient, until=until)
    try:
        order, _, submitter, certificate = read_order(Root(connection.identity.root), signed, expired_ok=True)
    except (NotAuthorized, ProtocolError) as error:
        raise NotAuthorized(f"the server has no valid order for job {prefix}: {error}") from None
    if not order.job.startswith(prefix.lower()) or info.job_id != order.job:
        raise NotAuthorized("the server answered with another job than the one that was asked for.")
    info = structs.replace(
        info,
        job_name=order.name,
        sites=order.sites,
        bundle=order.bundle,
        attempt=order.attempt,
        simulated=order.simulated,
    )
    if not (has_random_id(order) and order.attempt):  # such an order names only the admin who resumed the job
        info = structs.replace(info, submitter=submitter.name, submitter_org=submitter.org)
    simulation_guard.observe(connection, order)
    own = signing_key(certificate) == signing_key(connection.identity.certificate)
    needs_sites = not own and (has_random_id(order) or expiry(certificate) < time.time())
    return SignedJob(info, order, own, needs_sites)


def require_source(connection: Connection, job: SignedJob, site: str) -> None:
    """Raises an Error unless a model that `site` hands over is one of this job."""
    if not job.has_models:
        raise Error("a check of links has no models.")
    if site not in job.order.sites or site == SERVER:
        raise Error(f"{site} is not one of the job's sites.")
    if job.needs_sites:
        try:
            _confirm(connection, job.order, site)
        except NotAuthorized as error:
            raise ProtocolError(str(error)) from None  # a download would take NotAuthorized for a site's policy


def job_to_sign(connection: Connection, prefix: str) -> SignedJob:
    """A job that is to be cloned or resumed. This admin's signature will make sites run its code."""
    job = look_up(connection, prefix)
    order = job.order
    submitter = job.info.submitter
    if not job.own and prefix.lower() != order.job:  # anyone with a kit can make a job whose id has a given beginning
        raise NotAuthorized(
            f"{prefix} is the job {order.name!r} of {submitter}, with the bundle {order.bundle}. "
            f"To sign a job that another kit submitted, give its whole id: {order.job}."
        )
    for site in order.sites if job.needs_sites else ():
        try:
            _confirm(connection, order, site)
        except Error as error:
            raise type(error)(
                f"job {order.job} can be signed again only by {submitter}, or once each of its sites has "
                f"confirmed that it accepted the job: {error}"
            ) from None
    return job


def _confirm(connection: Connection, order: Order, site: str) -> None:
    """Raises an Error unless the site signs that it has accepted this order.

    That is proof because a site accepts no expired certificate, and only one order for each id. For a random id,
    the site must have accepted the order before it was upgraded: since then, anyone with a kit could have given it
    an order under an id that it did not know.
    """
    simulation_guard.require_allowed(connection, order)
    if order.simulated:
        return  # there is no site to ask, and no real one would run the job
    signed = connection.ask(r.Confirm(site, order.job))
    signer, confirmation = Root(connection.identity.root).verify(signed, Confirmation)
    if (signer.kind, signer.name) != ("site", site) or not confirmation.order.same_job(order):
        raise NotAuthorized(f"the order that the server shows for job {order.job} is not the one that {site} accepted.")
    if has_random_id(order) and confirmation.release != RANDOM_IDS:
        raise NotAuthorized(f"{site} did not know job {order.job} before its upgrade, so only its submitter can tell.")
