"""Whether a job may run at a site, by the owner's decisions and the policy's `code`. This is a pure function."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from ...errors import NotAuthorized
from ...job.links import is_probe
from ...protocol.order import Order
from ...protocol.policy import CodeRule
from .contents import Contents
from .decisions import Decision


class StoppedByOwner(NotAuthorized):
    """The site's owner has rejected or aborted the job. Unlike after other refusals, a tolerant job goes on."""


class Ruling(Enum):
    """Why a job may run, or what it lacks."""

    ALLOWED = auto()  # the policy asks for no approval of it
    LISTED = auto()  # the policy lists its bundle
    APPROVED = auto()  # the owner has approved this very job, with all its overrides
    APPROVED_ALIKE = auto()  # the owner has approved another job with the same terms
    NEEDS_FILES = auto()  # it cannot be told without the bundle
    NEEDS_APPROVAL = auto()

    @property
    def may_run(self) -> bool:
        return self not in (Ruling.NEEDS_FILES, Ruling.NEEDS_APPROVAL)

    @property
    def vouches_for_code(self) -> bool:
        """Whether the owner has agreed to these very files, so that the job's own workflows may run."""
        return self in (Ruling.LISTED, Ruling.APPROVED, Ruling.APPROVED_ALIKE)


@dataclass(frozen=True, kw_only=True)
class Case:
    """All that bears on whether one job may run. The order has passed `check_order`."""

    order: Order
    terms: str
    code: CodeRule
    confines: bool
    """Whether the site has a sandbox or a launcher."""
    on_job: Decision | None
    """The owner's latest decision on this job."""
    on_terms: Decision | None
    """The owner's latest approval or rejection of any job with these terms."""
    accepted_by_first_release: bool
    """Whether release 0.1.0, which knew no approvals, has already run the job here."""
    has_outside_start: bool
    """Whether the job starts from the model of a job that this site has not run."""
    follows_failed_sum: bool = False
    """Whether this is a new attempt at a private job, and the owner has approved nothing since a private sum failed."""
    contents: Callable[[], Contents | None]
    """Reads the bundle, if the site has it."""


def rule_on(case: Case) -> Ruling:
    """Raises NotAuthorized if the job is refused, and so is not to wait."""
    require_not_stopped(case.order, case.on_job)
    if is_probe(case.order):
        return Ruling.ALLOWED
    if case.code == "builtin":
        if (contents := case.contents()) is None:
            return Ruling.NEEDS_FILES
        require_no_code(contents)
    if case.follows_failed_sum:
        return Ruling.NEEDS_APPROVAL
    # What the owner has turned down is asked about again under any policy, or a resume or a clone would undo that.
    # A rejection of its terms is later than any approval of the job itself, which would have replaced it.
    if any(decision is not None and decision.kind != "approved" for decision in (case.on_job, case.on_terms)):
        return Ruling.NEEDS_APPROVAL
    if case.on_job is not None and case.on_job.terms == case.terms:
        return Ruling.APPROVED
    if case.on_terms is not None:
        return Ruling.APPROVED_ALIKE
    return _by_policy(case)


def require_no_code(contents: Contents) -> None:
    """Enforce `code: builtin`."""
    if contents.code:
        raise NotAuthorized(f"its policy (code: builtin) allows no code, and the job has {contents.code[0]}")


def require_not_stopped(order: Order, decision: Decision | None) -> None:
    """Raise StoppedByOwner if the owner's latest decision on the job ends this attempt at it."""
    if decision is not None and decision.stops(order):
        reason = f": {decision.reason}" if decision.reason else ""
        raise StoppedByOwner(f"its owner {decision.kind} the job{reason}")


def _by_policy(case: Case) -> Ruling:
    if isinstance(case.code, tuple):
        # A listed bundle fixes the first model too. One that other code has made can be crafted to show a site's data.
        return Ruling.NEEDS_APPROVAL if case.has_outside_start else Ruling.LISTED
    if case.code == "ask" and not case.accepted_by_first_release:
        return Ruling.NEEDS_APPROVAL
    if case.confines:
        if (contents := case.contents()) is None:
            return Ruling.NEEDS_FILES
        if contents.own_classes:
            return Ruling.NEEDS_APPROVAL
    return Ruling.ALLOWED
