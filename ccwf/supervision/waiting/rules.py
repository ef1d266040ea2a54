"""Which sites a job waits for, how long, and when it tries again. These are pure functions."""

from collections.abc import Container, Iterable, Sequence

from msgspec import Struct, structs

from ...errors import listing
from ...protocol.events import Failure

FIRST_DELAY = 5.0  # seconds before a job's second try without a commit. Each later delay is twice as long.
LONGEST_DELAY = 300.0
TIME_TO_DIAL = 30.0  # seconds that the sites get after a restart of the server, even if the job's time is up


class Need(Struct, frozen=True):
    """A job cannot go on unless `count` of these sites are there."""

    sites: tuple[str, ...]
    count: int


class SiteWait(Struct, frozen=True, kw_only=True):
    """A job's waiting since its last commit. It is stored with the ledger, so its times are Unix times."""

    failure: Failure
    """How the job would have ended, when it last began to wait."""
    needs: tuple[Need, ...]
    until: float
    """When the job gives up. The first wait sets it, and only a commit or the end of the workflow drops it."""
    delay: float = 0.0
    not_before: float
    """The end of the `delay`, which keeps a job from trying without rest while its sites come and go."""
    is_on: bool = True
    """False while the job tries again."""


def missing(needs: Iterable[Need], away: Container[str]) -> list[str]:
    """Those of the sites that are `away` without which a need is not met. It is empty if the job can go on."""
    lacking: dict[str, None] = {}
    for need in needs:
        absent = [site for site in need.sites if site in away]
        if len(need.sites) - len(absent) < need.count:
            lacking |= dict.fromkeys(absent)
    return list(lacking)


def after_failure(
    earlier: SiteWait | None, failure: Failure, needs: Sequence[Need], *, limit: float, now: float
) -> SiteWait | Failure:
    """The wait that follows a failure, or else the failure that ends the job. `limit` is its `wait_for_sites`."""
    if not limit or not needs:
        return failure
    if earlier is None:
        return SiteWait(failure=failure, needs=tuple(needs), until=now + limit, not_before=now)
    if now >= earlier.until:
        message = f"{failure.message}; no round was committed within wait_for_sites ({limit:g} s)"
        return structs.replace(failure, message=message)
    delay = min(2 * earlier.delay or FIRST_DELAY, LONGEST_DELAY)
    not_before = min(now + delay, earlier.until)
    return SiteWait(failure=failure, needs=tuple(needs), until=earlier.until, delay=delay, not_before=not_before)


def after_restart(wait: SiteWait, *, limit: float, now: float) -> float:
    """When a server that has just started gives up a wait that it found in its store."""
    return max(wait.until, now + min(limit, TIME_TO_DIAL))


def in_words(wait: SiteWait, now: float) -> str:
    """What the job's history says when a wait begins."""
    return f"{wait.failure.message.removesuffix('.')}. The job waits for up to {wait.until - now:,.0f} s"


def given_up(wait: SiteWait, lacking: Sequence[str], limit: float) -> Failure:
    """How a job ends whose time is up while these sites are still away."""
    first = wait.failure
    cause = f"The cause of the wait{f', at {first.site}' if first.site else ''}: {first.message}"
    message = f"{listing(lacking)} did not come back within wait_for_sites ({limit:g} s). {cause}"
    return structs.replace(first, message=message, site=lacking[0] if len(lacking) == 1 else None)
