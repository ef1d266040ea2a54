"""When a finished job's files go, and which of them never do."""

import asyncio
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from ccwf.errors import Error, JobStateError
from ccwf.kit.settings import SiteSettings
from ccwf.protocol.events import Status
from ccwf.protocol.policy import SiteRules
from ccwf.server.expiry import EndedServerJobs
from ccwf.site.expiry import EndedSiteJobs
from ccwf.site.job_records import SiteJobRecords
from ccwf.storage.expired_files import remove_expired
from ccwf.storage.expiry import DAY, Expiry
from ccwf.tensors.local_tensors import LocalTensors, with_local_tensors
from ccwf.tensors.model_files import read_model
from ccwf.tensors.origin import Origin
from ccwf.tensors.packed import pack
from ccwf.workflow.value_codec import NO_STATE
from tests.disks.test_room import site_in
from tests.server.test_jobs import ADMIN, open_jobs, submit
from tests.site.test_intake import LEAD, Site
from tests.support.clock import on_fake_clock

SAMPLE = Path(__file__).parents[1] / "formats/store_format_2/workspace/sites/north"
LASTING = {"job.json", "models/last.safetensors", "models/best.safetensors", "receipts/last.json", "receipts/best.json"}


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def ended_jobs_of(site):
    return EndedSiteJobs("a", site.state, SiteJobRecords((site.state / "jobs").joinpath), site.approvals, ())


class Jobs:
    """`EndedJobs` that note the day on which each expires."""

    def __init__(self, **ends):
        self.ends = ends
        self.expired = {}
        self.looks = 0

    def ids(self):
        return list(self.ends)

    def end_time(self, job):
        self.looks += 1
        if job == "damaged":
            raise Error("its record is damaged")
        return self.ends[job]

    async def expire(self, job):
        self.expired[job] = round(time.time() / DAY, 3)


@on_fake_clock
async def test_each_job_expires_on_its_day_and_nothing_is_looked_at_in_between(monkeypatch, caplog):
    monkeypatch.setattr(time, "time", asyncio.get_running_loop().time)
    jobs = Jobs(old=-40 * DAY, recent=-DAY, resumed=0, running=None, damaged=0)
    task = asyncio.create_task((expiry := Expiry(jobs, lambda: 30)).run())
    await asyncio.sleep(10 * DAY)
    jobs.ends |= {"resumed": None, "running": time.time()}
    expiry.note_end("running")
    await asyncio.sleep(100 * DAY)
    task.cancel()
    assert jobs.expired == {"old": 0, "recent": 29, "running": 40}
    assert jobs.looks == 5 + 4
    assert "job damaged: its record is damaged" in caplog.text


@on_fake_clock
async def test_nothing_expires_until_keep_days_is_set(monkeypatch):
    monkeypatch.setattr(time, "time", asyncio.get_running_loop().time)
    jobs = Jobs(old=0)
    settings = [None]
    task = asyncio.create_task((expiry := Expiry(jobs, lambda: settings[-1])).run())
    await asyncio.sleep(50 * DAY)
    settings.append(1)
    expiry.wake()
    await asyncio.sleep(1)
    task.cancel()
    assert jobs.expired == {"old": 50}


@pytest.mark.parametrize(
    ("completed", "removed", "kept_rounds"),
    [
        (True, [], []),
        (True, ["models", "receipts"], []),  # it is no result site
        (True, ["models/best.safetensors"], [0]),
        (False, [], []),
        (False, ["models", "receipts"], [0, 1]),
        (False, ["models/last.safetensors", "receipts/last.json"], [1]),
    ],
)
def test_a_checkpoint_stays_if_it_may_be_the_only_form_of_a_model(tmp_path, completed, removed, kept_rounds):
    folder = shutil.copytree(SAMPLE, tmp_path / "job")
    shutil.rmtree(folder / "code")
    for name in removed:
        shutil.rmtree(folder / name) if (folder / name).is_dir() else (folder / name).unlink()
    lasting = (names_in(folder) & LASTING) | {"sums.jsonl"}
    (folder / "work").mkdir()
    (folder / "work/link").symlink_to(folder / "models")
    for name in ("sums.jsonl", "log.jsonl", "log.1.jsonl", "work/notes"):
        (folder / name).touch()
    assert remove_expired(folder, Origin("J"), completed=completed) == (bool(kept_rounds) or not completed)
    assert names_in(folder) == lasting | {f"recovery/checkpoint-v1-r{round}" for round in kept_rounds}


@pytest.mark.parametrize("completed", [True, False])
def test_local_tensors_that_no_model_holds_outlast_their_job(tmp_path, completed):
    folder = shutil.copytree(SAMPLE, tmp_path / "job")
    local = LocalTensors(pack({"own": np.array([1.0, 2.0])}), ("own",))
    with_local_tensors(NO_STATE, local).write(state := folder / "recovery/state-v1-r1")
    remove_expired(folder, Origin("J"), completed=completed)
    if completed:
        assert not state.exists()
        assert read_model(folder / "models/local.view-1-round-1.safetensors")["own"].tolist() == [1, 2]
    else:
        assert state.exists()


def test_a_site_refuses_to_resume_an_expired_job_and_counts_from_the_end_that_it_hears_of(tmp_path):
    async def story():
        site = Site(tmp_path)
        site.settings = SiteSettings(policy=SiteRules(code="any"))
        ended = ended_jobs_of(site)
        order = site.order()
        site.admission.accept(order.job, LEAD.sign(order))
        assert (ended.end_time(order.job), ended.without_end()) == (None, [order.job])
        ended.note_withdrawal(order.job)
        assert (ended.end_time(order.job), ended.without_end()) == (pytest.approx(time.time(), abs=60), [])

        site.admission.accept(order.job, signed := LEAD.sign(structs.replace(order, attempt=1)))
        assert ended.end_time(order.job) is None
        site.admission.finish(order.job, signed, Status.ABORTED)
        assert ended.end_time(order.job) == pytest.approx(time.time(), abs=60)
        await ended.expire(order.job)
        answer = await site.offer(structs.replace(order, attempt=2))
        assert answer.state == "refused"
        assert "removed after keep_days. Submit it anew; --from" in answer.reason

    asyncio.run(story())


@pytest.mark.parametrize(("status", "kept"), [(Status.COMPLETED, set()), (Status.ABORTED, {"bundle"})])
def test_a_site_without_a_checkpoint_keeps_the_code_that_it_takes_to_write_anothers(tmp_path, status, kept):
    site = Site(tmp_path)
    site.settings = SiteSettings(policy=SiteRules(code="any"))
    order = site.order()
    site.admission.accept(order.job, signed := LEAD.sign(order))
    site.admission.finish(order.job, signed, status)
    folder = tmp_path / "jobs" / order.job
    (folder / "bundle").write_bytes(site.bundles[order.job])
    shutil.copytree(SAMPLE / "code", folder / "code")
    asyncio.run(ended_jobs_of(site).expire(order.job))
    assert names_in(folder) == {"expired", "job.json", *kept}


@on_fake_clock
async def test_a_job_does_not_expire_while_its_resume_waits_for_room(tmp_path, monkeypatch):
    start = time.time()
    monkeypatch.setattr(time, "time", lambda: start + asyncio.get_running_loop().time())
    site = site_in(tmp_path)
    order = site.order()
    site.admission.accept(order.job, signed := LEAD.sign(order))
    site.admission.finish(order.job, signed, Status.ABORTED)
    ended = ended_jobs_of(site)
    end = ended.end_time(order.job)
    site.settings = structs.replace(site.settings, min_free_mib=10**9)
    ended.note_offer(order.job)
    assert (await site.offer(structs.replace(order, attempt=1))).state == "no_room"
    await asyncio.sleep(20)
    assert (ended.end_time(order.job), ended.without_end()) == (time.time(), [order.job])
    ended.note_withdrawal(order.job)
    assert ended.end_time(order.job) == end


def test_the_server_keeps_a_jobs_history_and_its_bundle_until_the_last_job_with_it_expires(tmp_path):
    async def story():
        async with open_jobs(tmp_path, None) as server:
            ended = EndedServerJobs(server.store, server.bundles, tmp_path.joinpath)
            first, second = jobs = [submit(server.jobs, False) for _ in range(2)]
            assert ended.end_time(first.order.job) is None
            for job in jobs:
                server.jobs.abort(job, "by boss")
            assert ended.end_time(first.order.job) == first.record.ended
            simulated_site = shutil.copytree(SAMPLE, tmp_path / first.order.job / "sites/north")
            (tmp_path / first.order.job / "log.jsonl").touch()
            await ended.expire(first.order.job)
            assert names_in(tmp_path / first.order.job) == {"expired", *(f"sites/north/{name}" for name in LASTING)}
            assert not (simulated_site / "recovery").exists()
            assert server.bundles.has(first.order.bundle)
            await ended.expire(second.order.job)
            with pytest.raises(Error, match="removed the job's code, after its keep_days"):
                server.bundles.read(first.order.bundle, job_directory=tmp_path / first.order.job)
            again = structs.replace(first.order, attempt=1)
            with pytest.raises(JobStateError, match=r"cannot be resumed at the server: .* after keep_days"):
                server.jobs.resume(first, ADMIN.sign(again), again, "boss", ())
            assert server.jobs.get(first.order.job).record.status == Status.ABORTED

    asyncio.run(story())
