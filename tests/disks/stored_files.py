"""The table of all stored files: what uses each, and what comes of that when the file is damaged."""

import asyncio
import shutil
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import ccwf
from ccwf.errors import Error
from ccwf.job.files.restore import restore_bundle
from ccwf.job_store.opening import open_server_store, require_no_loss
from ccwf.kit.files import locked
from ccwf.kit.kit import open_kit
from ccwf.kit.roster import Roster
from ccwf.kit.settings import SiteSettings
from ccwf.logs.job_log import read_log
from ccwf.logs.routing import route_logs
from ccwf.owner.known_jobs import KnownJobs
from ccwf.protocol.messages import StateSaved
from ccwf.runtime.own_models import OwnModels
from ccwf.runtime.task_state import TaskPosition, TaskState
from ccwf.server.bundles import Bundles
from ccwf.simulation.inputs import recorded_data
from ccwf.simulation.resuming import stored_bundle
from ccwf.simulation.workspace import open_workspace
from ccwf.site.restored_server.marks import JobMarks
from ccwf.storage.recovery_files import Point, RecoveryFiles
from ccwf.storage.sum_journal import SumJournal
from tests.cli import inline
from tests.formats.test_samples import SUMS
from tests.site.test_intake import Site

MENDED = "mended"  # the use succeeds, and the file is as it was
HARMLESS = "harmless"  # the use succeeds, with a good copy or because nothing depends on the file
UNSEEN = None  # it cannot be told from a file that is meant so


def _garble(path):
    data = path.read_bytes()
    start, size = (4096, 4096) if path.suffix == ".db" else (len(data) // 2, 8)
    path.write_bytes(data[:start] + b"\xff" * size + data[start + size :])


DAMAGES = {
    "garbled": _garble,
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
}


@dataclass
class Row:
    """A kind of file. `outcome` is MENDED, HARMLESS, or a pattern for a message that names it.

    `use` gets the `Stored` federation and the folder, and raises an Error with that message. Only `download` works on
    the running daemons' own files, and every other use on a copy.
    """

    place: str
    pattern: str
    use: Callable
    outcome: str | None
    otherwise: dict = field(default_factory=dict)
    """The outcomes of particular damages."""


def _console(folder, command):
    """Run the owner's console. What it says on stderr is raised."""
    result = inline.CliRunner().invoke(inline.main, ["owner", str(folder), "-c", command], catch_exceptions=False)
    if result.stderr:
        raise Error(result.stderr)
    return result.stdout


def show_job(stored, folder):
    assert "num_rounds: 2" in _console(folder, f"show_job {stored.failed}")


def show_sent(stored, folder):
    _console(folder, "show_sent")


def show_budget(stored, folder):
    _console(folder, "show_budget")


def download(stored, folder):
    destination = stored.backups.with_name("again")
    shutil.rmtree(destination, ignore_errors=True)
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            result = stored.admin.download_job_result(stored.failed, destination)
    except UserWarning as warning:
        stays_at_site = "output of its daemon" in str(warning)
        raise Error(stored.cluster.daemons["north"].says("is damaged") if stays_at_site else str(warning)) from None
    assert (result.model()["w"] == ccwf.JobResult.load(stored.backups.with_name("download")).model()["w"]).all()
    assert result.output("swarm")["counts"].tolist() == [0, 1, 2]


def download_from_checkpoint(stored, folder):
    for results in ("models", "outputs"):
        shutil.rmtree(folder / "jobs" / stored.failed / results)
    download(stored, folder)


def offer_again(stored, folder):
    async def story():
        job = stored.jobs[stored.waiting]
        site = Site(folder, open_kit(folder, "site").identity)
        site.bundles[stored.waiting] = (stored.backups / "hub/bundles" / job.order.bundle).read_bytes()
        while (answer := site.admission.consider(stored.waiting, job.record.signed)).state == "fetching":
            await site.asked_again.get()
        assert "approve_job" in answer.reason
        assert site.approvals.waiting.get(stored.waiting).order == job.record.signed

    asyncio.run(story())


def rule_on_job(stored, folder):
    job = stored.jobs[stored.failed]
    assert KnownJobs(folder).approvals.ruling(job.order, job.record.submitter, SiteSettings()).may_run


def start_job_process(stored, folder):
    bundle = (stored.backups / "north/jobs" / stored.failed / "bundle").read_bytes()
    restore_bundle(bundle, folder / "jobs" / stored.failed / "code")


def restore_state(stored, folder):
    job = SimpleNamespace(workflows=[SimpleNamespace(controller=SimpleNamespace(min_clients=0))], local=(), attempt=0)
    files = RecoveryFiles(folder / "jobs" / stored.failed / "recovery", "state")
    state = TaskState(job, "north", files, asyncio.to_thread, None)
    asyncio.run(state.at(TaskPosition(0, 2, {1: 0}, 1, StateSaved(1, 0, 0))))


def read_own_model(stored, folder):
    asyncio.run(OwnModels(folder / "jobs" / stored.failed, asyncio.to_thread).read(Point(1, 0)))


def join_sum(stored, folder):
    SumJournal(folder / "jobs" / stored.failed)


def read_mark(stored, folder):
    """What it logs is raised."""
    logged = []
    with route_logs(lambda level, event, fields: logged.append(event)):
        JobMarks((folder / "jobs").joinpath).get(stored.failed)
    if logged:
        raise Error(logged[0])


def get_log(stored, folder):
    read_log(folder / "jobs" / stored.failed, 2**20)


def lock(stored, folder):
    with locked(folder, "it is locked"):
        pass


def start_server(stored, folder):
    Roster.watch(open_kit(folder, "server"))
    with closing(open_server_store(folder, None)) as store:
        require_no_loss(folder)
        assert len(store.find()) == 2


def send_bundles(stored, folder):
    for job in (stored.failed, stored.waiting):
        digest = stored.jobs[job].order.bundle
        Bundles(folder / "bundles", 0).read(digest, job_directory=folder / "jobs" / job)


def load_result(stored, folder):
    result = ccwf.JobResult.load(folder)
    assert [result.model(name)["w"].sum() for name in ("best", "last")] == SUMS[:2]


def rebuild_result(stored, folder):
    (folder / "result.json").unlink()
    load_result(stored, folder)


def rebuild_models(stored, folder):
    for site in ("north", "south"):
        shutil.rmtree(folder / "sites" / site / "models")
    rebuild_result(stored, folder)


def prepare_resume(stored, folder):
    with open_workspace(folder, resume=True):
        recorded_data(folder, stored_bundle(folder))


BACKUP = "(?i:restore .*backup)"
DECISION = rf"decisions/\w+/\w[\w-]*\.json is damaged. {BACKUP}"
LOST_STORE = rf"jobs\.db was found empty or missing.*{BACKUP}"
NO_RECORD = rf"sent/[\w-]+\.jsonl is empty or missing.*{BACKUP}"
LOST_HISTORY = r"jobs\.db is empty or missing.*Put a copy back"
ROWS = [
    Row("north", "kit.json", show_job, r"kit\.json.*(Get a new copy|Copy the files)"),
    Row("north", "keys.json", show_job, rf"keys\.json.*({BACKUP}|Copy its files)"),
    Row("north", "settings.yaml", show_job, UNSEEN, {"garbled": r"settings\.yaml.*UTF-8"}),
    Row("north", "settings.example.yaml", show_job, HARMLESS),
    Row("north", "lock", lock, HARMLESS),
    Row("north", "jobs/FAILED/job.json", download, rf"job\.json is (damaged|missing).*{BACKUP}"),
    Row("north", "jobs/FAILED/mark.json", read_mark, r"mark\.json is damaged", {"cut": UNSEEN, "missing": HARMLESS}),
    Row("north", "jobs/FAILED/bundle", show_job, HARMLESS),
    Row("north", "jobs/FAILED/running", show_job, HARMLESS),
    Row("north", "jobs/FAILED/code/**/*.*", start_job_process, MENDED),
    Row("north", "jobs/FAILED/log*.jsonl", show_job, HARMLESS),
    Row("north", "jobs/FAILED/models/*", download, MENDED),
    Row("north", "jobs/FAILED/outputs/.stored/*", download, MENDED),
    Row("north", "jobs/FAILED/outputs/swarm/*", show_job, HARMLESS),
    Row("north", "jobs/FAILED/receipts/*", download, MENDED),
    Row("north", "jobs/FAILED/recovery/checkpoint-*", download_from_checkpoint, HARMLESS),
    Row("north", "jobs/FAILED/recovery/state-*", restore_state, rf"state-v1-r0.*({BACKUP}|back in the site's)"),
    Row("north", "jobs/FAILED/recovery/own-*", read_own_model, r"own-v1-r0( is damaged|: No such file)"),
    Row("north", "jobs/FAILED/sums.jsonl", join_sum, r"sums\.jsonl( is damaged|: No such file)"),
    Row(
        "north",
        "sent/FAILED.jsonl",
        show_sent,
        NO_RECORD,
        {"garbled": r"jsonl is damaged in \d line", "cut": UNSEEN},  # if it is cut at the end of a line
    ),
    Row("north", "sent/site.jsonl", show_sent, UNSEEN, {"garbled": r"site\.jsonl is damaged"}),
    # A missing one is told by the folders of private jobs, as in tests/site/budget, and north has none.
    Row("north", "budget/account.json", show_budget, rf"account\.json is damaged.*{BACKUP}", {"missing": UNSEEN}),
    Row("north", "decisions/jobs/*", show_job, DECISION, {"missing": HARMLESS}),
    Row("north", "decisions/names/*.json", show_job, DECISION, {"missing": HARMLESS}),
    Row("north", "decisions/names/*.bundle", show_job, HARMLESS),
    Row("north", "decisions/terms/*", rule_on_job, DECISION, {"missing": HARMLESS}),
    Row("north", "decisions/lock", show_job, HARMLESS),
    Row("north", "waiting/*/*.json", offer_again, HARMLESS),
    Row("north", "waiting/*/bundle", offer_again, MENDED),
    Row("hub", "kit.json", start_server, r"kit\.json.*(Get a new copy|Copy the files)"),
    Row("hub", "keys.json", start_server, rf"keys\.json.*({BACKUP}|Copy its files)"),
    Row("hub", "roster.json", start_server, r"roster\.json.*Copy it again"),
    Row("hub", "settings*.yaml", start_server, UNSEEN),  # as at a site
    Row("hub", "lock", lock, HARMLESS),
    Row(
        "hub",
        "jobs.db",
        start_server,
        rf"jobs\.db: .*damaged: {BACKUP}",
        {"emptied": LOST_STORE, "missing": LOST_STORE},
    ),
    Row("hub", "bundles/BUNDLE_OF_FAILED", send_bundles, MENDED),
    Row("hub", "bundles/BUNDLE_OF_WAITING", send_bundles, rf"bundles/\w+ is damaged or missing. {BACKUP}"),
    Row("hub", "jobs/FAILED/code/**/*.*", start_job_process, MENDED),
    Row("hub", "jobs/FAILED/log.jsonl", get_log, HARMLESS),
    Row("workspace", ".ccwf-workspace", prepare_resume, MENDED, {"missing": "not a ccwf workspace"}),
    Row("workspace", "result.json", load_result, HARMLESS),
    Row(
        "workspace",
        "server/jobs.db",
        prepare_resume,
        rf"jobs\.db: .*damaged: {BACKUP}",
        {"emptied": LOST_HISTORY, "missing": LOST_HISTORY},
    ),
    Row("workspace", "server/bundles/*", prepare_resume, MENDED),
    Row("workspace", "server/data.json", prepare_resume, r"data\.json is damaged. Remove it", {"missing": HARMLESS}),
    Row("workspace", "sites/north/models/*", load_result, HARMLESS),
    Row("workspace", "sites/north/receipts/*", rebuild_result, HARMLESS),
    Row("workspace", "sites/north/recovery/checkpoint-*", rebuild_models, HARMLESS),
]
ON_RUNNING_DAEMONS = (download, download_from_checkpoint)
