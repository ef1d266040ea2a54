"""All that one real site and the real server receive, with the seals opened, is searched for the others' figures."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import ccwf
from tests.deployment import recording
from tests.deployment.cluster import Cluster, Daemon
from tests.end_to_end.harness import COMPLETED, PATIENCE, started
from tests.gate.secure import planted
from tests.gate.secure.planted import ALL_KINDS, kinds_found

OTHERS = ("south", "west")
TIMES = b"\xa7seconds"  # the key of a score's times, as messages have it
JOB = {
    "model": "planted:initial_model",
    "executor": {"module": "planted"},
    "params": {"repeats": 1600, "fails": False},  # which makes a shard for each site
    "workflows": [{"use": "swarm", "num_rounds": 2, "shards": "all", "key_metric": "loss"}, {"use": "cross_site_eval"}],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Every site shares its logs. north and the server record what they receive."""
    home = tmp_path_factory.mktemp("secure")
    (home / "job").mkdir()
    (home / "job/job.yaml").write_text(yaml.safe_dump(JOB))
    shutil.copy(planted.__file__, home / "job")
    with Cluster(home) as cluster:
        for site in cluster.sites:
            cluster.configure(site, policy={"share_logs": True})
        arguments = recording.__file__, home / "at the server", cluster.kits / "hub"
        server = cluster.enter_context(started(*arguments, program=sys.executable, stdout=subprocess.DEVNULL))
        cluster.daemons["hub"] = Daemon(server)
        cluster.daemons["hub"].says("listens on")
        hook = {"PYTHONPATH": str(Path(__file__).with_name("recording")), "OPENED_FRAMES": str(home / "at north")}
        cluster.environments["north"] = os.environ | hook
        yield cluster.start(*cluster.sites)


def run_watched(cluster, **overrides):
    """Returns the result, and all that north and the server have received. An admin has asked for every log."""
    recordings = [cluster.directory / "at north", cluster.directory / "at the server"]
    for path in recordings:
        path.write_bytes(b"")
    lead = cluster.connect("lead")
    result = lead.wait_for_job(lead.submit_job(cluster.directory / "job", overrides), PATIENCE)
    for site in cluster.sites:
        with suppress(ccwf.NotAuthorized):
            lead.get_job_logs(result.job_id, site)
    return result, *(path.read_bytes() for path in recordings)


def log_of(cluster, site, result):
    return (cluster.kits / site / "jobs" / result.job_id / "log.jsonl").read_bytes()


def test_nobody_receives_a_figure_of_another_site_in_a_secure_job(cluster):
    result, at_north, at_server = run_watched(cluster, **{"job.secure": True})
    assert result.status == COMPLETED
    for site in OTHERS:
        assert kinds_found(at_north, site) == set()
    for site in cluster.sites:
        assert kinds_found(at_server, site) == set()
    assert TIMES not in at_north + at_server

    assert len(at_north) > 2 * 1600 * planted.SIGNS * 4  # so it has the shards of both rounds
    expected = sum(planted.examples_of(site, "evaluate") for site in cluster.sites)
    assert expected.to_bytes(8) in at_server
    assert kinds_found(log_of(cluster, "south", result), "south") == ALL_KINDS - {"update"}

    downloaded = cluster.connect("lead").download_job_result(result.job_id, cluster.directory / "download")
    assert downloaded.model("best")["w"].any()
    files = [path for path in (cluster.directory / "download").rglob("*") if path.suffix in (".json", ".html")]
    assert files and not any(kinds_found(path.read_bytes(), site) for path in files for site in cluster.sites)


def test_the_same_search_finds_them_all_if_the_job_is_not_secure(cluster):
    result, at_north, at_server = run_watched(cluster)
    assert result.status == COMPLETED
    for site in OTHERS:
        assert kinds_found(at_north, site) == {"update", "examples", "metric"}
        assert kinds_found(at_server, site) == ALL_KINDS - {"update"}
    assert TIMES in at_north and TIMES in at_server


def test_the_text_of_an_error_stays_at_its_site(cluster):
    result, at_north, at_server = run_watched(cluster, fails=True, **{"job.secure": True})
    assert result.error["site"] == "west"
    assert "ValueError" in result.error["message"]
    assert kinds_found(at_north + at_server, "west") == set()
    assert "error text" in kinds_found(log_of(cluster, "west", result), "west")


@pytest.mark.parametrize(
    ("rule", "secure", "words"),
    [
        (True, False, "does not say secure: true"),
        ({"colluders": 2}, True, "requires at least 4 contributors, and the job has 3"),
    ],
)
def test_a_site_refuses_by_its_rule_before_any_site_has_sent_anything(cluster, rule, secure, words):
    cluster.configure("west", policy={"secure": rule})
    result, at_north, _ = run_watched(cluster, **{"job.secure": secure})
    cluster.configure("west", policy={"share_logs": True})
    assert result.status == "FINISHED:CAN_NOT_SCHEDULE"
    assert words in result.error["message"]
    assert at_north == b""
