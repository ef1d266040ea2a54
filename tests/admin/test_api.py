import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ccwf
from ccwf.admin import api, connection, jobs
from ccwf.protocol import requests
from ccwf.report.html.page import write_report
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, PATIENCE


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("submit_job", {"folder": None}),
        ("submit_job", {"folder": "a\0b"}),
        ("submit_job", {"folder": ".", "overrides": ["lr=1"]}),
        ("list_jobs", {"limit": -1}),
        ("list_jobs", {"limit": 1.5}),
        ("list_jobs", {"name_prefix": 3}),
        ("get_job_meta", {"job_id": None}),
        ("abort_job", {"job_id": "\udcff"}),
        ("clone_job", {"job_id": "a" * 300}),
        ("follow", {"job_id": "a", "timeout": "soon"}),
        ("wait_for_job", {"job_id": "a", "timeout": -1}),
        ("wait_for_job", {"job_id": "a", "timeout": float("nan")}),
        ("wait_for_job", {"job_id": "a", "timeout": 10**400}),
        ("monitor_job", {"job_id": "a", "cb": 3}),
        ("download_job_result", {"job_id": "a", "destination": 3}),
        ("get_job_logs", {"job_id": "a", "target": ["north"]}),
        ("get_audit_trail", {"limit": 10**6}),
        ("check_links", {"sites": "north"}),
        ("shutdown", {"target": None}),
    ],
)
def test_a_wrong_argument_is_a_config_error(admin, method, arguments):
    with pytest.raises(ccwf.ConfigError, match="must be"):
        getattr(admin, method)(**arguments)


def test_an_unknown_job_is_reported_by_follow_itself_and_not_by_its_iterator(admin):
    with pytest.raises(ccwf.JobNotFound):
        admin.follow("nothing")


def test_it_works_in_a_running_loop_and_a_closed_connection_says_so(cluster, completed):
    async def cell():
        with ccwf.connect(cluster.kits / "member") as admin:
            assert admin.wait_for_job(completed[:8]).status == COMPLETED
        return admin

    admin = asyncio.run(cell())
    admin.close()
    with pytest.raises(ccwf.Unreachable, match="closed"):
        admin.list_jobs()


def test_connect_warns_of_a_certificate_that_expires_soon(cluster, admin, monkeypatch):
    warning, soon = api.expiry_warning, admin._connection.identity.expires - 86400
    monkeypatch.setattr(api, "expiry_warning", lambda identity, now: warning(identity, soon))
    with pytest.warns(UserWarning, match="the certificate of boss expires on"):
        ccwf.connect(cluster.kits / "boss").close()


def test_list_jobs_goes_through_pages(admin, completed, failed, queued, monkeypatch):
    whole = admin.list_jobs()
    monkeypatch.setattr(jobs, "PAGE", 2)
    assert admin.list_jobs() == whole
    assert admin.list_jobs(limit=3, reverse=True) == whole[:-4:-1]
    assert admin.list_jobs(limit=0) == []


def test_a_timeout_leaves_the_job_queued(admin, queued):
    with pytest.raises(ccwf.Timeout, match="It goes on"):
        admin.wait_for_job(queued, timeout=0.05)
    assert admin.get_job_meta(queued)["waiting_for"] == {"west": "not connected"}


def test_monitor_job_calls_back_until_it_is_told_to_stop(admin, queued, completed):
    seen = []
    assert admin.monitor_job(completed, cb=lambda _, job, meta: seen.append(meta["status"])).status == COMPLETED
    assert seen == [COMPLETED]
    assert admin.monitor_job(queued, cb=lambda *_: False) is None


@pytest.mark.parametrize("name", ["models/best.safetensors", "report.html"])
def test_a_second_download_leaves_a_changed_file_alone_and_says_so(admin, completed, tmp_path, name):
    admin.download_job_result(completed, tmp_path)
    size = (tmp_path / name).stat().st_size
    (tmp_path / name).write_bytes(b"changed")
    with pytest.warns(UserWarning, match=f"{name} is not as ccwf wrote it"):
        admin.download_job_result(completed, tmp_path)
    assert (tmp_path / name).read_bytes() == b"changed"
    (tmp_path / name).unlink()
    admin.download_job_result(completed, tmp_path)
    assert (tmp_path / name).stat().st_size == size


def test_a_second_download_is_refused_if_the_result_was_changed(admin, completed, tmp_path):
    admin.download_job_result(completed, tmp_path)
    (tmp_path / "result.json").write_text("annotated")
    with pytest.raises(ccwf.ConfigError, match="was changed"):
        admin.download_job_result(completed, tmp_path)
    assert (tmp_path / "result.json").read_text() == "annotated"


def test_an_earlier_rounds_model_moves_aside_if_the_new_one_is_withheld(admin, job, gate, tmp_path, request):
    name = admin.submit_job(job, {"gate": gate.name, "job.sites": ["north", "south"]})
    admin.monitor_job(name, cb=lambda admin, name, meta: meta["round"] is None)
    admin.download_job_result(name, tmp_path / "out")
    gate.close()
    admin.wait_for_job(name)
    request.getfixturevalue("withholding")
    with pytest.warns(UserWarning, match=r"model was not downloaded: north refused.*policy \(download\)"):
        admin.download_job_result(name, tmp_path / "out")
    names = {path.name for path in (tmp_path / "out/models").iterdir()}
    assert names == {"last.round-0.safetensors", "best.round-0.safetensors"}


def test_a_job_that_failed_in_its_first_round_downloads_its_result_and_no_model(admin, failed, tmp_path):
    admin.download_job_result(failed, tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "last.safetensors").write_bytes(b"stale")
    result = admin.download_job_result(failed, tmp_path)
    assert (tmp_path / "models" / "last.safetensors").read_bytes() == b"stale"
    with pytest.raises(ccwf.Error, match="did not complete"):
        result.model()


def test_a_download_overwrites_nothing_of_anothers(admin, completed, failed, queued, tmp_path):
    admin.download_job_result(failed, tmp_path)
    with pytest.raises(ccwf.ConfigError, match="another job"):
        admin.download_job_result(completed, tmp_path)
    with pytest.raises(ccwf.ConfigError, match="is a file"):
        admin.download_job_result(completed, tmp_path / "result.json")
    with pytest.raises(ccwf.Error, match="cannot write"):
        admin.download_job_result(completed, tmp_path / "result.json" / "below")
    with pytest.raises(ccwf.JobStateError, match="Wait until"):
        admin.download_job_result(queued, tmp_path / "early")
    written = {"result.json", "report.html", "job-code", ".ccwf-download.json"}
    assert {path.name for path in tmp_path.iterdir()} == written
    (tmp_path / "result.json").unlink()
    (tmp_path / ".ccwf-download.json").unlink()
    with pytest.raises(ccwf.ConfigError, match=r"holds a report\.html"):
        admin.download_job_result(completed, tmp_path)


def test_a_connection_that_has_gone_silent_is_dialled_again(cluster, completed, monkeypatch):
    monkeypatch.setattr(connection, "POLL_PATIENCE", 0.2)
    with ccwf.connect(cluster.kits / "boss") as admin:
        receive = admin._connection._calls.receive
        admin._connection._calls.receive = lambda data: admin._connection.cuts and receive(data)
        assert (
            jobs.find(admin._connection, completed, patient=True, until=time.monotonic() + PATIENCE).job_id == completed
        )


def lose_reply(admin, kind):
    """Drop the next reply to a request of this `kind`. The event is set once the server has carried it out."""
    calls, lost, armed = admin._connection._calls, threading.Event(), []
    ask, receive = calls.ask, calls.receive
    calls.ask = lambda request, returns: armed.append(isinstance(request, kind)) or ask(request, returns)
    calls.receive = lambda data: lost.set() if any(armed) and not lost.is_set() else receive(data)
    return lost


def test_follow_and_requests_whose_reply_was_lost_outlast_a_restart_of_the_server(tmp_path, job):
    with ThreadPoolExecutor(4) as pool, Cluster(tmp_path).start("hub") as cluster:
        admin, aborter, deleter, submitter = (cluster.connect() for _ in range(4))
        followed, aborted, deleted = (admin.submit_job(job) for _ in range(3))
        admin.abort_job(deleted)
        story = admin.follow(followed)
        assert isinstance(next(story), ccwf.JobStarted)
        losses = map(lose_reply, (aborter, deleter, submitter), (requests.Abort, requests.Delete, requests.Submit))
        losses, rest = list(losses), pool.submit(list, story)
        calls = [(aborter.abort_job, aborted), (deleter.delete_job, deleted), (submitter.submit_job, job)]
        replies = [pool.submit(*call) for call in calls]
        assert all(lost.wait(PATIENCE) for lost in losses)

        cluster.stop("hub", signal=signal.SIGKILL)
        with pytest.raises(ccwf.Unreachable, match=f"127.0.0.1:{cluster.port}"):
            ccwf.connect(cluster.kits / "boss", timeout=0.1)
        cluster.start("hub")

        submitted = [reply.result(PATIENCE) for reply in replies][-1]
        assert [meta["job_id"] for meta in admin.list_jobs()] == [followed, aborted, submitted]
        admin.abort_job(followed)
        assert [type(event) for event in rest.result(PATIENCE)] == [ccwf.JobFinished]
        with pytest.raises(ccwf.JobStateError, match="over already"):
            aborter.abort_job(aborted)


@pytest.mark.filterwarnings("error")
def test_a_report_that_is_written_again_in_a_download_does_not_count_as_changed(admin, completed, tmp_path):
    admin.download_job_result(completed, tmp_path)
    downloaded = (tmp_path / "report.html").read_bytes()
    write_report(ccwf.JobResult.load(tmp_path), tmp_path)
    assert (tmp_path / "report.html").read_bytes() == downloaded
    admin.download_job_result(completed, tmp_path)
