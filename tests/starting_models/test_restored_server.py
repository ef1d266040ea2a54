"""How sites notice a server that was restored from a backup, and what that server takes from them."""

import asyncio
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from ccwf.errors import JobStateError, NotAuthorized
from ccwf.job.resuming import next_attempt
from ccwf.protocol.events import JobFinished, ModelFile, Status
from ccwf.protocol.messages import CheckpointRef, Close, Envelope, Recorded, Reopening, View
from ccwf.protocol.order import Order
from ccwf.protocol.plan import Workflow, make_plan
from ccwf.protocol.requests import Recall, Recollection, WrittenModel
from ccwf.server.job_streams import ServerJobStreams
from ccwf.server.reopening import plan_to_reopen
from ccwf.server.sites.catch_up import take_newer_models, take_newer_outputs
from ccwf.site.job_records import SiteJobRecords
from ccwf.site.job_streams import SiteJobStreams
from ccwf.site.restored_server.marks import JobMark, JobMarks
from ccwf.site.restored_server.newest_models import forget, recall
from ccwf.site.unwritten_models import UnwrittenModels
from ccwf.supervision.commit_ledger import CommitLedger
from ccwf.supervision.workflow_end import EndCause
from ccwf.tensors.local_tensors import LocalTensors, with_local_tensors
from ccwf.tensors.model_files import read_model
from ccwf.tensors.packed import pack
from ccwf.workflow.server_controller import ServerSideController
from ccwf.workflow.value_codec import NO_STATE
from tests.disks.test_keep_days import SAMPLE
from tests.end_to_end import toy
from tests.server.test_jobs import open_jobs, submit
from tests.support.clock import on_fake_clock

OLD = CheckpointRef(1, 3, b"old", ("a", "b"))


def view(number, line, checkpoint=None):
    return View(number, 0, ("a", "b"), checkpoint, {}, False, line, ())


def test_a_site_refuses_a_view_that_lacks_a_commit_even_after_its_own_restart(tmp_path):
    marks = JobMarks(lambda job: tmp_path)
    for message in (view(2, {}), Recorded(2, 1000, ()), view(3, {2: 1000}), Recorded(3, 7, ()), Close()):
        marks.note("job", message)
    restarted = JobMarks(lambda job: tmp_path)
    for old in (view(4, {3: 6}), view(2, {1: 9})):
        with pytest.raises(NotAuthorized, match="restored from a backup: it does not know that round 7 was committed"):
            restarted.note("job", old)
    restarted.note("job", view(4, {3: 7}))


def test_a_commit_that_only_a_view_has_announced_counts_too():
    with pytest.raises(NotAuthorized, match="round 3 was committed"):
        JobMark().after(view(2, {1: 3}, OLD)).after(view(3, {1: 2}))


def test_a_job_that_commits_at_the_server_may_go_back_but_repeats_no_view():
    mark = JobMark().after(view(2, {1: 9}, CheckpointRef(1, 9, b"", ("server",))))
    assert mark.after(view(3, {1: 2})).commit is None
    with pytest.raises(NotAuthorized, match="restored from a backup: it sent view 2 after 2"):
        mark.after(view(2, {1: 2}))


def test_only_a_new_reopening_lets_commits_be_dropped():
    def reopened(number, times):
        return structs.replace(view(number, {1: 3}), reopened=(Reopening(0, 4),) * times)

    mark = JobMark(view=1, commit=(1, 7)).after(reopened(2, times=1))
    assert mark.commit is None
    mark = structs.replace(mark, commit=(2, 9))
    with pytest.raises(NotAuthorized, match="restored from a backup"):
        mark.after(reopened(3, times=1))
    assert mark.after(reopened(3, times=2)).commit is None


def test_the_server_reopens_nothing_on_the_leave_of_an_earlier_resume():
    """An earlier resume added rounds to an open workflow. The next was signed just before a stop completed the job."""
    plans = [make_plan(0, Workflow("swarm", "swarm", ServerSideController(num_rounds=9)), ("a", "b"), 0)]
    stopped = CommitLedger(checkpoint=OLD, final=True, cause=EndCause.STOPPED, outcome=JobFinished(None, {}))
    longer = Order("job", "toy", "0" * 64, {}, ("a", "b"), 2, 0, {}, attempt=1, reopenings=1)
    with pytest.raises(JobStateError, match="has completed meanwhile"):
        plan_to_reopen(stopped, longer, next_attempt(longer, {}, completed=False), plans)
    assert plan_to_reopen(stopped, longer, next_attempt(longer, {}, completed=True), plans) == plans[0]


@pytest.mark.parametrize(("epoch", "draws"), [(1, [5, 5]), (3, [9, 5]), (3, [5, 9])])
@on_fake_clock
async def test_a_server_whose_store_repeats_an_epoch_still_reaches_the_site(epoch, draws, monkeypatch):
    on_their_way = []
    heard = []

    def start_server(epoch):
        def deploy(name="a"):
            server.begin_session(name, epoch)
            server.send(name, Close())

        server = ServerJobStreams(
            "job",
            lambda name, envelope: on_their_way.append((site.receive, [envelope])),
            on_message=lambda name, message: None,
            on_session_ended=deploy,
            on_reachable=lambda name, reachable: None,
        )
        deploy()
        return server

    def deliver():
        while on_their_way:
            receive, arguments = on_their_way.pop(0)
            receive(*arguments)

    def to_server(envelope: Envelope):
        on_their_way.append((server.receive, ["a", envelope]))

    site = SiteJobStreams(
        to_server,
        gate=lambda job, message: message,
        on_message=lambda job, message: heard.append(message),
        on_session_ended=lambda job: None,
    )
    drawn = iter(draws)
    monkeypatch.setattr("secrets.randbits", lambda bits: next(drawn))
    server = start_server(3)
    deliver()
    server.close()
    server = start_server(epoch)
    site.reconnected()
    deliver()
    assert len(heard) == 2


@on_fake_clock
async def test_a_line_that_a_reopening_has_shortened_is_not_taken_for_a_backups(tmp_path):
    mark = JobMark(view=3, commit=(3, 1), at_server=True)
    answers = [await recall(Recall("job", {1: 4}, count), "a", tmp_path, mark, None) for count in (0, 1)]
    assert [answer.is_ahead for answer in answers] == [True, False]


def ahead(round=None, **written):
    checkpoint = None if round is None else CheckpointRef(1, round, b"new", ())
    files = {name: WrittenModel(1, at, f"{at:064}") for name, at in written.items()}
    return Recollection(2, True, files, checkpoint, ("c",))


def ledger():
    return CommitLedger(results={"last": OLD, "best": OLD}, produced=("last", "best"), result_sites=("a",))


def test_the_sites_newest_checkpoint_becomes_the_last_model():
    restored = ledger()
    assert take_newer_models(restored, {"a": ahead(8), "b": ahead(9), "c": ahead(9), "d": ahead(last=5)})
    assert restored.unwritten() == {"last": CheckpointRef(1, 9, b"new", ("b", "c"))}
    assert {name: file.sites for name, file in restored.models().items()} == {"last": ("c",)}


def test_the_files_of_a_job_that_has_completed_since_become_its_models():
    restored = ledger()
    answers = {"a": ahead(last=9, best=6), "b": ahead(9), "c": ahead(last=9, best=6)}
    assert take_newer_models(restored, answers)
    found = {name: (file.round, file.sites, int(file.digest)) for name, file in restored.models().items()}
    assert found == {"last": (9, ("a", "c"), 9), "best": (6, ("a", "c"), 6)}
    assert not take_newer_models(restored, answers)


def test_the_outputs_that_sites_have_written_since_are_taken_and_the_known_ones_stay():
    known = ModelFile(None, ("d",), 0, "digest")
    restored = CommitLedger(results={"output-1": OLD, "output-2": OLD}, files={"output-1": known})
    restored.produced, restored.result_sites = ("output-2",), ("a",)
    answers = {"a": ahead(**{"output-2": 9}), "b": ahead(9)}
    assert take_newer_outputs(restored, {"a": answers["a"]}) == []
    assert take_newer_models(restored, answers)
    assert take_newer_outputs(restored, answers) == ["output-2"]
    found = {name: (file.round, file.sites) for name, file in restored.models().items()}
    assert found == {"output-1": (0, ("d",)), "output-2": (9, ("a",)), "last": (9, ("c",))}
    assert take_newer_outputs(restored, answers) == []


def test_one_site_alone_replaces_no_model():
    assert not take_newer_models(ledger(), {"a": ahead(last=9), "b": Recollection(1)})


def deletion_by_a_server_that_knows(line, home):
    """What a site is told, whether it is there at the time or returns later."""

    async def story():
        async with open_jobs(home, None) as server:
            job = submit(server.jobs, False)
            server.jobs.abort(job, "by boss")
            job.ledger.line = line
            server.jobs.delete(job, {})
            return server.store.deletion(job.order.job)

    return asyncio.run(story())


def delete_at_a_site(home, known_round, authorize=lambda job: None, outcome=None, result_sites=("south",), add=None):
    """Returns the site's folder of a job whose `best` is of round 0 and whose `last` of round 1, both unwritten."""
    request = deletion_by_a_server_that_knows({1: known_round}, home)
    folder = shutil.copytree(SAMPLE, home / "north", ignore=shutil.ignore_patterns("models", "receipts"))
    if add:
        add(folder)
    records = SiteJobRecords(lambda job: folder)
    records.put(request.job, structs.replace(records.require(request.job), outcome=outcome))
    identity = SimpleNamespace(name="north")
    unwritten = UnwrittenModels(identity, records, None, None, authorize, None, (), None)
    plan = make_plan(0, Workflow("swarm", "swarm", ServerSideController(num_rounds=2)), ("north", "south"), 0)
    plans = (structs.replace(plan, result_sites=result_sites),)
    unwritten._plans = dict.fromkeys([request.job, records.order_of(request.job).job], plans)
    asyncio.run(forget(request, "north", records, JobMark(view=1, commit=(1, 1)), unwritten))
    return folder


@pytest.mark.parametrize("known_round", [-1, 0])
def test_a_deletion_leaves_a_site_each_model_that_may_be_a_result_which_the_server_has_forgotten(
    tmp_path, known_round, caplog
):
    folder = delete_at_a_site(tmp_path, known_round)
    saved = {path.stem: toy.fingerprint(read_model(path)) for path in folder.glob("models/*")}
    last, best = (toy.fingerprint(read_model(SAMPLE / f"models/{name}.safetensors")) for name in ("last", "best"))
    assert saved == {"last": last, "kept.view-1-round-0": best}
    assert len(list(folder.glob("recovery/checkpoint*"))) == 2
    assert "north keeps the checkpoints of the deleted job" in caplog.text


def test_a_site_that_keeps_its_checkpoints_still_writes_its_local_tensors_and_removes_its_updates(tmp_path):
    def add(folder):
        local = LocalTensors(pack({"own": np.array([1.0, 2.0])}), ("own",))
        with_local_tensors(NO_STATE, local).write(folder / "recovery/state-v1-r1")
        (folder / "recovery/outbox").mkdir()
        (folder / "recovery/outbox/update-0-2-0").touch()

    folder = delete_at_a_site(tmp_path, 0, add=add)
    assert read_model(folder / "models/local.view-1-round-1.safetensors")["own"].tolist() == [1, 2]
    assert not (folder / "recovery/outbox").exists()


@pytest.mark.parametrize(("known_round", "outcome"), [(1, None), (0, Status.COMPLETED)])
def test_a_deletion_clears_a_site_if_the_results_are_accounted_for(tmp_path, known_round, outcome):
    folder = delete_at_a_site(tmp_path, known_round, outcome=outcome)
    assert not (folder / "recovery").exists()
    assert not (folder / "models").exists()


def refuse(job):
    raise NotAuthorized("its submitter is not allowed here")


@pytest.mark.parametrize("obstacle", [{"authorize": refuse}, {"result_sites": ()}])
def test_a_site_that_may_write_no_model_only_keeps_its_checkpoints(tmp_path, obstacle):
    folder = delete_at_a_site(tmp_path, 0, **obstacle)
    assert len(list(folder.glob("recovery/checkpoint*"))) == 2
    assert not (folder / "models").exists()
