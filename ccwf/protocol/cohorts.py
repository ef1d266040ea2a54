"""Which sites a job may have if it starts from a secure job's model. These are pure functions.

Sites that train or score a model again give nearly what they gave to its last sum. So a job with only some of a secure
job's contributors would show, by the difference, what the others gave.
"""

from collections.abc import Collection

from ..errors import NotAuthorized, listing
from .order import Order

_WHY = "or the difference between the two jobs would show single sites"


def masked_contributors(order: Order) -> tuple[str, ...]:
    """The contributors of the secure job that this job is, or that its starting model goes back to. Else none."""
    if order.secure:
        return order.contributors or order.sites
    return order.start_from.contributors if order.start_from else ()


def check_contributors(order: Order) -> None:
    """Raise NotAuthorized if the job would set some of those contributors apart from the others.

    A secure job needs exactly them. Any other job needs none of them, or else all, so that each can refuse it.
    """
    if order.start_from is None or not (before := order.start_from.contributors):
        return
    if order.secure:
        if set(now := masked_contributors(order)) != set(before):
            raise _refusal(before, f"A secure job needs the same contributors, {_WHY}. It has {listing(now)}")
        return
    made_tolerant = any(value for key, value in order.changes.items() if key.endswith(".min_clients"))
    check_all_or_none(before, "A job", order.sites, is_strict=order.quorum == len(order.sites) and not made_tolerant)


def check_all_or_none(before: Collection[str], subject: str, sites: Collection[str], *, is_strict: bool) -> None:
    """The rule for a job that is not secure, and for each of its workflows. `before` are the earlier contributors."""
    if not (is_strict and set(before) <= set(sites)) and not set(before).isdisjoint(sites):
        raise _refusal(before, f"{subject} needs all of these sites and no min_clients, or none of them, {_WHY}")


def check_source(order: Order, source: Order) -> None:
    """The same, for whoever has the order of the job that made the model, and so need not take the submitter's word."""
    assert order.start_from is not None
    if set(order.start_from.contributors) != set(masked_contributors(source)):
        raise NotAuthorized(f"its order does not name the contributors that job {source.job} had")
    check_contributors(order)


def _refusal(before: Collection[str], rule: str) -> NotAuthorized:
    return NotAuthorized(f"the starting model comes from a secure job of {listing(list(before))}. {rule}")
