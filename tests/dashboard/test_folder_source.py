import fcntl
import re
from contextlib import closing

import pytest

from ccwf.dashboard import followed_job
from ccwf.dashboard.folder_source import FolderSource
from ccwf.dashboard.followed_job import FollowedJob
from ccwf.dashboard.job_page import job_head
from ccwf.dashboard.overview import overview_page
from ccwf.job.files.folder import WORKSPACE_MARKER
from ccwf.job_store.store import Store
from ccwf.protocol.events import Notice, Status
from tests.dashboard.served import a_round, made_up_job
from tests.end_to_end.harness import files_in


def followed(source, job_id):
    job = FollowedJob(source, source.job(job_id))
    job.update(job.state)
    return job


def test_a_simulation_that_was_killed_has_failed_and_reading_it_changes_no_file(tmp_path):
    job = made_up_job(tmp_path / "a", rounds=3, status=Status.RUNNING)
    before = files_in(tmp_path)
    source = FolderSource(tmp_path)
    assert "failed: the simulation was killed" in overview_page(source, {})
    assert "Job failed: the simulation was killed" in followed(source, job).report
    assert files_in(tmp_path) == before


def test_a_job_is_found_again_after_it_has_moved_aside(tmp_path):
    job = made_up_job(tmp_path / "a", 1, rounds=2)
    source = FolderSource(tmp_path)
    report = followed(source, job).report
    (tmp_path / "a").rename(tmp_path / "a.1")
    made_up_job(tmp_path / "a", 2)
    assert followed(source, job).report == report


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        (b"SQLite format", "cannot open the job store"),
        (b"TABLE events", "cannot open the job store"),
        (b"project_admin", "the entry of its job is damaged in"),
    ],
)
def test_a_damaged_workspace_is_named_and_costs_no_other(tmp_path, caplog, part, fault):
    for number in range(2):
        made_up_job(tmp_path / str(number), number)
    store = tmp_path / "0/server/jobs.db"
    store.write_bytes(store.read_bytes().replace(part, b"\xc2" + part[1:]))
    source = FolderSource(tmp_path)
    overview_page(source, {})
    page = overview_page(source, {})
    assert f"Left out: {fault} {store}" in page
    assert "run &lt;b&gt;1" in page
    assert "the server" not in page
    assert not caplog.records


def test_of_a_workspace_and_its_copy_the_one_that_runs_is_shown(tmp_path):
    made_up_job(tmp_path / "a")
    job = made_up_job(tmp_path / "b", status=Status.RUNNING)
    with (tmp_path / "b" / WORKSPACE_MARKER).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        source = FolderSource(tmp_path)
        assert re.findall("<h2>(.*?)</h2>", overview_page(source, {})) == ["Running jobs"]
        assert source.job(job).info.status == Status.RUNNING


def test_links_neither_hide_nor_rename_a_job(tmp_path):
    for number in range(5):
        (tmp_path / f"link{number}").symlink_to(f"link{number}")
        made_up_job(tmp_path / f"run{number}", number)
    (tmp_path / "latest").symlink_to("run4")
    (tmp_path / "here").symlink_to(".")
    places = re.findall(r'"from">.*?/(.*?)<', overview_page(FolderSource(tmp_path), {}))
    assert places == ["run4", "run3", "run2", "run1", "run0"]


def test_older_jobs_are_on_the_next_page(tmp_path, monkeypatch):
    monkeypatch.setattr("ccwf.dashboard.overview.JOBS", 2)
    for number in range(3):
        made_up_job(tmp_path / str(number), number)
    source = FolderSource(tmp_path)
    first = overview_page(source, {})
    older = float(re.search(r'href="\?ended=(.*?)">Older', first)[1])
    assert re.findall(r"run &lt;b&gt;(\d)", first + overview_page(source, {"ended": older})) == ["2", "1", "0"]


def test_a_round_shows_at_once_and_the_report_of_a_long_job_is_made_only_as_it_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(followed_job, "REST", 0)
    job_id = made_up_job(tmp_path, rounds=250, status=Status.RUNNING)
    with (tmp_path / WORKSPACE_MARKER).open() as lock, closing(Store(tmp_path / "server/jobs.db")) as store:
        fcntl.flock(lock, fcntl.LOCK_EX)
        source = FolderSource(tmp_path)
        job = followed(source, job_id)

        def has_new_report(event):
            version = job.version
            store.append(job_id, [event])
            job.update(source.job(job_id))
            return job.version != version

        assert [has_new_report(a_round(number)) for number in range(250, 255)] == [False, False, True, False, False]
        head = job_head(source, job)
        assert "swarm: round 255 (256/10000), about 10 h 49 min left" in head
        assert '<tr data-key="254">' in head
        assert "do not have the last 2 rounds" in head
        assert has_new_report(Notice(0, "site_lost", "west", 255, "silent"))
