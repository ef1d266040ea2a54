"""What a simulation goes on with: the workspace's stored job, and what the user may change of it."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

from ..errors import ConfigError, JobStateError, NotAuthorized, listing
from ..job.files.bundle import Bundle, files_of, read_files
from ..job.files.folder import IGNORE_FILE, Selection
from ..job.resuming import check_changes, next_attempt
from ..job.spec import JobSpec
from ..job_store.opening import open_workspace_store
from ..job_store.store import StoredJob
from ..options import option, override
from ..protocol.changes import WHAT_MAY_CHANGE, Changes, may_change
from ..protocol.order import Order
from ..protocol.plan import Plan, make_plan
from ..server.bundles import BUNDLES, Bundles
from ..server.reopening import needs_plans, plan_to_reopen
from ..trust.credentials import SERVER

_NOT_GIVEN = "not given"


def stored_job(workspace: Path) -> StoredJob:
    jobs = []
    if store := open_workspace_store(workspace / SERVER):
        with closing(store):
            jobs = store.find()
    if not jobs:
        raise ConfigError(
            f"{workspace} holds no run to resume. "
            f"Leave out {option('--resume')}, or name its workspace with {option('-w')}."
        )
    return jobs[0]


def stored_bundle(workspace: Path) -> Bundle:
    digest = stored_job(workspace).order.bundle
    return Bundle(Bundles(workspace / SERVER / BUNDLES, 0).read(digest, 0, -1, workspace / SERVER), digest)


def plans_of(spec: JobSpec, sites: tuple[str, ...]) -> tuple[Plan, ...]:
    return tuple(make_plan(index, workflow, sites, spec.seed) for index, workflow in enumerate(spec.workflows))


def resumed_order(
    workspace: Path, spec: JobSpec, sites: tuple[str, ...], given: Collection[str], file_changes: list[str]
) -> Order:
    """Return the order of the next attempt. `spec` has the run's overrides, and over them those with the `given` keys.

    Raises a ConfigError, with each difference, if that is another job. It does too if the job cannot go on as asked.
    """
    job = stored_job(workspace)
    changes, refused = _changed_settings(job.order, spec, given)
    differences = list(file_changes)
    if job.order.sites != sites:
        differences.append(f"the sites were {listing(job.order.sites)}, and are now {listing(sites)}")
    if differences or refused:
        raise ConfigError(
            f"cannot resume the job in {workspace}, since it is not the same job:",
            *(f"  {difference}" for difference in (*differences, *refused)),
            *([f"{WHAT_MAY_CHANGE}."] if refused else []),
        )
    try:
        order = next_attempt(job.order, changes, completed=job.ledger.completed)
        check_changes(spec, changes)
        if needs_plans(job.ledger, job.order, order):
            plan_to_reopen(job.ledger, job.order, order, plans_of(spec, sites))
    except (NotAuthorized, JobStateError) as error:
        raise ConfigError(
            f"cannot resume the job in {workspace}: {str(error).rstrip('.')}.",
            f"Leave out {option('--resume')} to run it again.",
        ) from None
    return order


def _changed_settings(before: Order, spec: JobSpec, given: Collection[str]) -> tuple[Changes, list[str]]:
    """The `given` overrides that differ from the run's: those that a resume may make, and the others in words."""
    changes: Changes = {}
    refused = []
    for key in sorted(given):
        was, now = (
            repr(values[key]) if key in values else _NOT_GIVEN for values in (before.values_in_force, spec.overrides)
        )
        if was != now and may_change(key) and key in spec.overrides:
            changes[key] = spec.overrides[key]
        elif was != now:
            refused.append(f"{override(key)} was {was}, and is now {now}")
    return changes, refused


def changed_files(stored: Bundle, now: Selection) -> list[str]:
    """List how the job's folder differs from the stored bundle, also in files that a new bundle would leave out."""
    old = files_of(stored.data)
    changes = []
    for name in sorted(old.keys() | now.files.keys()):
        path = now.folder / name
        if path.name in (IGNORE_FILE, ".gitignore"):
            continue
        if name not in old:
            changes.append(f"{name} is new")
        elif not path.is_file():
            changes.append(f"{name} is gone")
        else:
            _, executable, contents = next(read_files(now.folder, {name: path.stat()}))
            if (executable, memoryview(contents)) != old[name]:
                changes.append(f"{name} has changed")
    return changes
