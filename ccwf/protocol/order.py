"""The order for a job: what its submitter signs."""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from ..codec import encode
from ..errors import ProtocolError
from ..trust.certificates import Signed, Statement
from ..workflow.privacy import PrivacyCost, cost_fault, total_rho
from .changes import WAIT_FOR_SITES, Changes, WaitLimit, as_overrides, require_allowed, require_same_cost
from .results import ResultName

JobId = Annotated[str, Meta(pattern=r"\A[0-9a-f-]{36}\Z")]
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
MAX_DEPTH = 64  # levels of nesting in an override's value
OF_ONE_ATTEMPT = ("attempt", "submission", "changes", "reopenings")
"""The fields in which the orders for one job may differ."""


class StartingModel(Struct, frozen=True, kw_only=True):
    """The model of an earlier job that a job starts from. It is named so that nobody can give another in its place."""

    job: JobId
    name: ResultName
    round: int | None = None
    digest: Annotated[str, Meta(pattern=r"\A([0-9a-f]{64})?\Z")] = ""
    """That of its receipt. It is empty if no site had written the model when the order was signed."""
    checkpoint: tuple[int, int, bytes, tuple[str, ...]] | None = None
    """The fields of a `CheckpointRef`, from which a holder makes the model if the earlier job has not written it."""
    holders: tuple[str, ...] = ()
    """The earlier job's result sites that may be asked for it."""
    contributors: tuple[str, ...] = ()
    """Those of the secure job that the model comes from, directly or through other jobs. See cohorts.py."""

    def in_words(self) -> str:
        return f"the {self.name} model of job {self.job}" + ("" if self.round is None else f" (round {self.round})")


class Order(Statement, frozen=True):
    """The description of one run of a job, which an admin signs and the server passes on to each site.

    Sites take everything that matters from it, and so need not trust the server.
    """

    purpose = "Order"

    job: JobId
    name: Annotated[str, Meta(max_length=255)]
    bundle: Digest
    overrides: dict[str, str]
    """The overrides as they were typed, in their order."""
    sites: tuple[str, ...]
    quorum: Annotated[int, Meta(ge=1)]
    """How many of the sites it takes to start."""
    seed: int
    values: dict[str, Any]
    """The overrides as they were understood, for the result's provenance."""
    attempt: Annotated[int, Meta(ge=0)] = 0
    """Each resume is a new order for the same job."""
    layout: Annotated[str, Meta(max_length=64)] = ""
    """The layout of the job's folder, for the result's provenance."""
    simulated: bool = False
    """Whether it is for `ccwf server --simulate`. Only then does an admin take a model that the server has sealed."""
    settings: dict[str, str] = field(default_factory=dict)
    """The job's settings, for the result's provenance alone. Sites take them from the bundle and the overrides."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The project's sites that the job could have had, each with its state at submission. For the result's warnings."""
    nonce: Annotated[bytes, Meta(max_length=32)] = b""
    """Random, so that two jobs with the same code and settings have different ids."""
    submission: Signed | None = None
    """The submitter's signature of the job's id."""
    beyond_numbers: tuple[str, ...] = ()
    """The keys of the overrides that do more than put a number or a boolean in the place of one.

    Only the loaded job can tell. So a site takes this on trust when it asks for approval, and its job process checks.
    """
    secure: bool = False
    """Whether the job says `secure: true`. It is for the daemons, which load no job; the job process checks it."""
    wait_for_sites: WaitLimit = 0.0
    """The job's key of that name, for the server's daemon."""
    contributors: tuple[str, ...] = ()
    """Those of a secure job, unless they are all of its sites. The job process checks them."""
    start_from: StartingModel | None = None
    cloned_code: bool = False
    """Whether it is a clone whose code may never have been in a folder of its submitter's. Only admins read this."""
    changes: Changes = field(default_factory=dict)
    """What this resume and the earlier ones have changed. `values`, `quorum` and the like stay as first submitted."""
    reopenings: Annotated[int, Meta(ge=0)] = 0
    """How many of the resumes so far allow the server to go back into a workflow that has ended."""
    privacy: Annotated[tuple[PrivacyCost, ...], Meta(max_length=1000)] = ()
    """What each workflow of a private job costs. The daemons charge by it, and the job process checks it."""

    @property
    def rho(self) -> float:
        """What the whole job costs in differential privacy, or 0 if it is not private."""
        return total_rho(self.privacy)

    @property
    def overrides_in_force(self) -> dict[str, str]:
        """The overrides to load the job with. The changes come last, since the later of two for one value wins."""
        unchanged = {key: text for key, text in self.overrides.items() if key not in self.changes}
        return unchanged | as_overrides(self.changes)

    @property
    def values_in_force(self) -> dict[str, Any]:
        return self.values | self.changes

    @property
    def wait_for_sites_in_force(self) -> float:
        return self.changes.get(WAIT_FOR_SITES, self.wait_for_sites) or 0.0

    def changed_since(self, before: "Order") -> Changes:
        """The changes in which this order differs from that of an earlier attempt."""
        was = before.values_in_force
        return {key: value for key, value in self.changes.items() if key not in was or was[key] != value}

    def check(self) -> None:
        """Refuse an order that no honest submitter would sign."""
        if len(set(self.sites)) < len(self.sites) or self.quorum > len(self.sites) or _depth(self.values) > MAX_DEPTH:
            raise ProtocolError("the order for the job is malformed")
        if self.reopenings > self.attempt or (self.changes and not self.attempt):
            raise ProtocolError("the order for the job has more changes than resumes")
        require_allowed(self.changes)
        if any(map(cost_fault, self.privacy)):
            raise ProtocolError("the order for the job has a privacy cost that no workflow can have")
        if self.privacy and self.start_from:
            raise ProtocolError("the order has a private job start from another job's model")
        if self.privacy:
            require_same_cost(self.changes, reopens=self.reopenings > 0)

    def same_job(self, other: "Order") -> bool:
        """Whether the two differ only as a resume may.

        They are compared as bytes, since the order of the overrides counts, and 1 must not equal True.
        """
        return encode(structs.replace(other, **{name: getattr(self, name) for name in OF_ONE_ATTEMPT})) == encode(self)


def _depth(value: object) -> int:
    """How deeply lists and dicts are nested. It does not recurse, so that no value can exhaust the stack."""
    level = [value]
    depth = 0
    while level := [item for part in level if isinstance(part, dict | list) for item in _items(part)]:
        depth += 1
    return depth


def _items(container: dict[Any, Any] | list[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container
