"""Reading a workspace's job store, in order to write its run's result or to resume that run."""

from contextlib import closing
from pathlib import Path

from msgspec import structs

from ..errors import ConfigError, listing
from ..job.files.bundle import Bundle, files_of, read_files
from ..job.files.folder import IGNORE_FILE, Selection
from ..job.files.left_out import with_notes
from ..job_store.opening import open_workspace_store
from ..job_store.store import STORE, Store
from ..options import option, override
from ..protocol.events import Status
from ..protocol.order import Order
from ..report.html.page import leave_report
from ..report.result_file import write_result
from ..report.workspace_models import models_in
from ..report.workspace_result import story_of
from ..server.bundles import BUNDLES, Bundles
from ..trust.credentials import SERVER
from ..workflow.executor import Executor


def write_history(workspace: Path, job: str, selection: Selection, exporter: Executor | None) -> None:
    """Write result.json and the report from the job's stored events."""
    document = story_of(workspace, job)
    with closing(Store(workspace / SERVER / STORE)) as store:
        for stored in store.find(job):  # there is none if the run failed before its job was submitted
            document["models"] = models_in(workspace, stored, exporter=exporter)
    if error := document["error"]:  # add hints about files that the bundle left out, which the job cannot know of
        error["message"] = with_notes(error["message"], selection)
    write_result(document, workspace)
    leave_report(document, workspace)


def stored_bundle(workspace: Path) -> Bundle:
    digest = unfinished_order(workspace).bundle
    return Bundle(Bundles(workspace / SERVER / BUNDLES, 0).read(digest, 0, -1, workspace / SERVER), digest)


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


def unfinished_order(workspace: Path) -> Order:
    jobs = []
    if store := open_workspace_store(workspace / SERVER):
        with closing(store):
            jobs = store.find()
    if not jobs:
        raise ConfigError(
            f"{workspace} holds no run to resume. "
            f"Leave out {option('--resume')}, or name its workspace with {option('-w')}."
        )
    if jobs[0].record.status == Status.COMPLETED:
        raise ConfigError(f"the job in {workspace} has completed. Leave out {option('--resume')} to run it again.")
    return jobs[0].order


def resumed_order(workspace: Path, wanted: Order, file_changes: list[str]) -> Order:
    """Return the order of the next attempt. Raises ConfigError, with each difference, if `wanted` is another job."""
    before = unfinished_order(workspace)
    changes = list(file_changes)
    if before.sites != wanted.sites:
        changes.append(f"the sites were {listing(before.sites)}, and are now {listing(wanted.sites)}")
    for key in sorted(before.values.keys() | wanted.values.keys()):
        was, now = (repr(values[key]) if key in values else "not given" for values in (before.values, wanted.values))
        if was != now:
            changes.append(f"{override(key)} was {was}, and is now {now}")
    if changes:
        raise ConfigError(
            f"cannot resume the job in {workspace}, since it is not the same job:", *(f"  {c}" for c in changes)
        )
    return structs.replace(before, attempt=before.attempt + 1)
