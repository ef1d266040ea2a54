"""Signing an order, and reading a signed one. Admins, the server and sites all read orders with `read_order`.

A job's id is a hash of its order and its submitter, so whoever knows the id can tell that order from any other.
Release 0.1.0 drew its ids at random. The digit that gives a UUID's version tells the two kinds apart.
"""

import hashlib
import secrets
import uuid
from typing import NamedTuple

from msgspec import structs

from ..codec import encode
from ..errors import NotAuthorized
from ..protocol.events import JobStarted, StartedFrom, Warned
from ..protocol.order import OF_ONE_ATTEMPT, JobId, Order
from ..trust.certificates import Identity, Root, Signed, Signer, Statement
from ..trust.roles import Right, require
from ..workflow.privacy import total_cost
from .links import is_probe

_VERSION_DIGIT = 14  # its place in a UUID's text
_RANDOM = "4"
_DERIVED = "8"
_NOT_HASHED = ("job", *OF_ONE_ATTEMPT)


class Submission(Statement, frozen=True):
    """The submitter's word that the job is theirs. It stays in the order when another admin signs a resume."""

    purpose = "Submission"

    job: JobId


class Confirmation(Statement, frozen=True):
    """A site's word that it accepted this order, and which release of ccwf first accepted the job there."""

    purpose = "Confirmation"

    order: Order
    release: str


class ValidOrder(NamedTuple):
    """An order whose signatures, roles and id have been checked."""

    order: Order
    signer: Signer
    """Who signed this attempt."""
    submitter: Signer
    """For a job with a random id this is the signer, since its order does not say who came before."""
    certificate: bytes
    """The submitter's."""


def as_new_job(order: Order, submitter: Signer) -> Order:
    """The order as that of a new job: the code and settings as first submitted, under an id that is new."""
    order = structs.replace(order, attempt=0, nonce=secrets.token_bytes(16), submission=None, changes={}, reopenings=0)
    return structs.replace(order, job=_derive_id(order, submitter))


def sign_order(identity: Identity, order: Order) -> Signed:
    """Sign the order. If the signer is the job's submitter, their `Submission` is added to it first."""
    if order.job == _derive_id(order, identity.signer):
        order = structs.replace(order, submission=identity.sign(Submission(order.job)))
    return identity.sign(order)


def read_order(root: Root, signed: Signed, expired_ok: bool = False) -> ValidOrder:
    """Check a signed order. Raises an Error unless its signer's role allows it, and the job's id belongs to it.

    `expired_ok` is about the signer of this attempt. The submitter of a resumed job may always have expired since.
    """
    signer, order = root.verify(signed, Order, expired_ok)
    order.check()
    if is_probe(order) and order.changes:  # any admin may sign one, and no owner is asked to approve it
        raise NotAuthorized("a check of links cannot be changed.")
    to_submit: Right = "probe" if is_probe(order) else "submit"
    to_sign: Right = "manage" if order.attempt and not is_probe(order) else to_submit
    require(signer, to_sign, signer)
    if has_random_id(order):
        return ValidOrder(order, signer, signer, signed.certificate)
    if order.submission is not None:
        submitter, submission = root.verify(order.submission, Submission, expired_ok=True)
        if submission.job == order.job == _derive_id(order, submitter) and (order.attempt or signer == submitter):
            require(submitter, to_submit)
            require(signer, to_sign, submitter)
            return ValidOrder(order, signer, submitter, order.submission.certificate)
    raise NotAuthorized(f"the id {order.job} does not belong to the order that {signer.name} signed.")


def started_event(order: Order) -> JobStarted:
    start = order.start_from
    return JobStarted(
        job_id=order.job,
        name=order.name,
        sites=order.sites,
        bundle=order.bundle,
        overrides=order.values_in_force,
        seed=order.seed,
        settings=order.settings | {key: str(value) for key, value in order.changes.items()},
        simulated=order.simulated,
        secure=order.secure,
        _layout=order.layout,
        _contributors=order.contributors,
        _start_from=StartedFrom(start.job, start.name, start.round, list(start.contributors)) if start else None,
        _privacy=total_cost(order.privacy) if order.privacy else None,
    )


def left_out_warnings(order: Order) -> list[Warned]:
    return [
        Warned(site, "", None, f"the job leaves out {site}, whose state at submission was: {state}")
        for site, state in order.left_out.items()
    ]


def has_random_id(order: Order) -> bool:
    """Whether the job dates from release 0.1.0, and so nothing ties its id to this order."""
    return is_random_id(order.job)


def is_random_id(job: str) -> bool:
    """The same, for a caller that has only the job's id."""
    return job[_VERSION_DIGIT] == _RANDOM


def _derive_id(order: Order, submitter: Signer) -> str:
    """A UUID with 122 bits of the hash. Empty fields are left out, so that a later release can add some."""
    terms = {name: value for name, value in structs.asdict(order).items() if value and name not in _NOT_HASHED}
    digest = hashlib.sha256(encode(("ccwf job id", submitter, terms))).digest()
    text = str(uuid.UUID(bytes=digest[:16], version=int(_RANDOM)))  # Python before 3.14 makes no version 8
    return text[:_VERSION_DIGIT] + _DERIVED + text[_VERSION_DIGIT + 1 :]
