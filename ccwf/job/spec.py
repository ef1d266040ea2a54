"""A job that has passed every check, and the choice of its sites."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from ..config.names import site_faults
from ..errors import ConfigError, listing, suggest
from ..protocol.plan import Workflow
from ..workflow.executor import Executor
from ..workflow.privacy import PrivacyCost
from .private import costs_of

MIN_SITES = 2
MAX_SITES = 100_000


class DefaultSites(NamedTuple):
    """How many sites a simulation has if neither its job nor its options say. Unlike `sites`, it is no minimum."""

    number: int
    origin: str
    """Where the number is from, as words that can follow "the simulation has 2 sites,"."""


@dataclass(frozen=True)
class JobSpec:
    """A job as its folder and its overrides describe it, whichever layout the folder has."""

    folder: Path
    """Absolute, with links resolved."""
    name: str
    sites: int | tuple[str, ...]
    """At least this many, or exactly these."""
    seed: int
    model: str | None
    executor: Executor | None
    params: dict[str, Any]
    workflows: tuple[Workflow, ...]
    overrides: dict[str, Any]
    """The overrides that took effect, under the keys that they were given with. The other fields reflect them."""
    notes: tuple[str, ...]
    """Warnings for the job's author."""
    layout: str = ""
    """Empty for job.yaml. Otherwise the name of the integration that read the job, and after a slash its variant."""
    sites_given: bool = True
    """False where `sites` is only the default."""
    default_sites: DefaultSites | None = None
    trackers: tuple[str, ...] = ()
    """Those of "tensorboard" and "mlflow" that a simulation gives its values to, in its workspace."""
    requires: tuple[str, ...] = ()
    """The packages that each site must have, as pip writes them."""
    table: str | None = None
    """The file that `ctx.table()` reads by default."""
    stateless: bool = False
    """Whether its scripts carry nothing from round to round."""
    wait_for_sites: float = 0.0
    """For how many seconds it waits for sites that are away, where it would otherwise fail."""
    secure: bool = False
    """Whether only sums of the sites' updates, counts and metrics are seen outside each site."""
    buffers: tuple[str, ...] = ()
    """Patterns for the names of tensors that are averaged plainly."""
    local: tuple[str, ...] = ()
    """Patterns for the names of tensors that never leave a site."""
    replaced_more_than_numbers: tuple[str, ...] = ()
    """The keys of the overrides that replaced anything but a number or a boolean."""

    @property
    def privacy(self) -> tuple[PrivacyCost, ...]:
        """What each workflow costs in differential privacy. It is empty unless the job is private."""
        return costs_of(self.workflows)


def choose_sites(spec: JobSpec, requested: int | Sequence[str] | None) -> tuple[str, ...]:
    """The sites of one run. A number stands for site-1 to site-N, and a job's own list keeps its order."""
    if requested is None and spec.default_sites:
        requested = spec.default_sites.number
    return match_sites(spec.sites, requested)


def match_sites(wanted: int | tuple[str, ...], requested: int | Sequence[str] | None) -> tuple[str, ...]:
    """The names of the `requested` sites, or of the `wanted` ones. Raises a ConfigError if the two do not agree."""
    names = _names(wanted if requested is None else requested)
    faults = [fault for _, fault in site_faults(names)]
    if isinstance(wanted, int):
        if len(names) < wanted:
            advice = " Name more sites, or lower job.sites." if wanted > MIN_SITES else ""
            faults.append(f"the job needs at least {wanted} sites, not {len(names)}.{advice}")
    elif set(names) != set(wanted):
        missing = sorted(set(wanted) - set(names))
        extra = sorted(set(names) - set(wanted))
        strangers = f" Not among them: {listing([*map(repr, extra)])}.{suggest(extra[0], missing)}" if extra else ""
        absent = f" Missing: {listing([*map(repr, missing)])}." if missing else ""
        faults.append(f"the job runs on exactly the sites that it lists.{absent}{strangers}")
    if faults:
        raise ConfigError(*faults)
    return names if isinstance(wanted, int) else wanted


def _names(sites: object) -> tuple[str, ...]:
    if isinstance(sites, Integral) and 0 <= int(sites) <= MAX_SITES:
        return tuple(f"site-{number + 1}" for number in range(int(sites)))
    if isinstance(sites, str):
        return tuple(name.strip() for name in sites.split(","))
    names = tuple(sites) if isinstance(sites, Iterable) else (sites,)
    if all(isinstance(name, str) for name in names):
        return tuple(map(str, names))
    raise ConfigError(f"sites must be a list of names or a number from {MIN_SITES} to {MAX_SITES}, not {sites!r:.60}.")
