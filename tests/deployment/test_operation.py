"""Running a project: kits that do not fit, changes of membership, restarts, aborts and the queue."""

import os
import signal
import time
from unittest.mock import patch

import pytest
from msgspec import structs

import ccwf
from ccwf.errors import ConfigError, Error, Unreachable
from ccwf.job.signed import as_new_job, sign_order
from ccwf.protocol import requests
from ccwf.protocol.order import Order
from ccwf.trust.certificates import Authority, Signer
from tests.deployment.cluster import Cluster
from tests.deployment.hands import Caller, Held, job_processes, refusals
from tests.end_to_end.harness import COMPLETED, PATIENCE, run, write_job
from tests.support.links import Link, reserved_port
from tests.support.processes import under_load

ABORTED = "FINISHED:ABORTED"
PAIR = ["north", "south"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """west is provisioned, and runs only within a test that starts it."""
    with Cluster(tmp_path_factory.mktemp("operation")) as cluster:
        for site in PAIR:
            cluster.configure(site, max_jobs=2)
        yield cluster.start("hub", *PAIR)


@pytest.fixture(scope="module")
def boss(cluster):
    return cluster.connect()


def complaint(cluster, site):
    cluster.start(site, wait=False)
    line = (daemon := cluster.daemons[site]).says("cannot reach the server")
    assert cluster.stop(site) == [0]
    assert not any("is connected" in line for line in daemon.lines)
    return line


def test_a_kit_from_another_project_says_so(cluster, boss, tmp_path):
    with Cluster(tmp_path) as other:
        other.configure("west", server=f"127.0.0.1:{cluster.port}")
        assert "another project's server" in complaint(other, "west")
    assert boss.get_connected_client_list() == PAIR


def test_a_wrong_port_is_named(tmp_path):
    with Cluster(tmp_path) as other:  # whose server never starts
        address = f"127.0.0.1:{other.port}"
        assert f"at {address}: nothing answers there" in complaint(other, "west")


def test_an_expired_certificate_stops_the_daemon_and_is_refused_by_the_server(cluster, boss):
    certify = Authority.certify
    cluster.participants.append({"name": "stale", "type": "site"})
    with patch.object(Authority, "certify", lambda self, signer, key, days: certify(self, signer, key, -1)):
        cluster.provision()
    assert "the certificate of stale expired on" in run("site", cluster.kits / "stale", code=2).err
    assert {site["name"]: site["state"] for site in boss.get_system_info()["sites"]}["stale"] == "expired"
    cluster.participants.pop()
    cluster.provision()


def test_a_site_is_added_and_removed_with_no_restart(cluster, boss, tmp_path):
    before = (cluster.kits / "north" / "kit.json").read_bytes()
    cluster.participants.append({"name": "east", "type": "site"})
    cluster.provision()
    assert (cluster.kits / "north" / "kit.json").read_bytes() == before
    cluster.start("east")
    cluster.configure("east", policy={"code": "any"})
    assert boss.wait_for_job(boss.submit_job(write_job(tmp_path, sites=["north", "east"]))).status == COMPLETED
    cluster.participants.pop()
    cluster.provision()
    assert boss.get_connected_client_list() == PAIR
    cluster.stop("east")
    assert "not on its roster" in complaint(cluster, "east")


def test_the_server_binds_one_port_and_is_reached_on_another_until_an_admin_shuts_it_down(tmp_path):
    with reserved_port() as inner, Link(inner) as link, Cluster(tmp_path, PAIR) as cluster:
        cluster.configure("hub", bind=f"127.0.0.1:{inner}")
        for name in (*PAIR, "boss", "steward"):
            cluster.configure(name, server=link.address)
        boss = cluster.start().connect()
        assert boss.wait_for_job(boss.submit_job(write_job(tmp_path))).status == COMPLETED
        for admin, target, name in ((cluster.connect("steward"), "north", "north"), (boss, "server", "hub")):
            admin.shutdown(target)
            assert cluster.daemons[name].command.wait(PATIENCE) == 0
        with pytest.raises(Unreachable):
            ccwf.connect(cluster.kits / "boss", timeout=0.1)
        assert cluster.stop("south") == [0]


@pytest.mark.parametrize(("kind", "name"), [("server", "hub"), ("site", "north")])
def test_a_second_daemon_on_a_kit_is_refused(cluster, boss, kind, name):
    assert "another daemon is already running" in run(kind, cluster.kits / name, code=2).err
    assert boss.get_connected_client_list() == PAIR


def test_killed_daemons_start_again_and_a_disabled_site_stays_disabled(cluster, boss, tmp_path):
    boss.disable_client("west")
    cluster.stop("hub", *PAIR, signal=signal.SIGKILL)
    cluster.start("hub", *PAIR)
    assert "an admin has disabled this site" in complaint(cluster, "west")
    job = boss.submit_job(write_job(tmp_path, sites=["north", "west"]))
    assert boss.get_job_meta(job)["waiting_for"] == {"west": "disabled"}
    cluster.start("west", wait=False)
    boss.enable_client("west")
    assert boss.wait_for_job(job).status == COMPLETED
    cluster.stop("west")


def test_job_processes_that_outlive_the_server_are_not_taken_for_strangers(cluster, boss, tmp_path):
    def strangers():
        return [who for who, _, _ in refusals(boss) if "unknown key" in who]

    with Held(tmp_path, rounds=2) as held:
        before, job = strangers(), boss.submit_job(held.folder)
        held.entered.wait(2)
        daemons = [cluster.daemons[site].command for site in PAIR]
        for daemon in daemons:  # so that their job processes are the first to dial
            daemon.send_signal(signal.SIGSTOP)
        try:
            assert cluster.stop("hub") == [0]
            cluster.start("hub")
            held.release()
            held.entered.wait(2)  # the next round's model has come through the relay
        finally:
            for daemon in daemons:
                daemon.send_signal(signal.SIGCONT)
        assert boss.wait_for_job(job).status == COMPLETED
    assert strangers() == before


def test_a_queued_job_names_the_site_it_waits_for_and_never_runs_once_aborted(cluster, boss, tmp_path):
    job = boss.submit_job(write_job(tmp_path, sites=["north", "west"]))
    meta = boss.get_job_meta(job)
    assert (meta["status"], meta["waiting_for"]) == ("SUBMITTED", {"west": "not connected"})
    boss.abort_job(job)
    cluster.start("west")
    assert boss.get_job_status(job) == ABORTED
    cluster.stop("west")
    assert not list(cluster.kits.glob(f"*/jobs/{job}"))


@pytest.mark.parametrize("training", [False, True], ids=["dispatching", "training"])
def test_an_abort_stops_every_site_within_two_seconds(cluster, boss, tmp_path, training):
    with Held(tmp_path) as held:
        if not training:  # a site that never gets through importing the code keeps the job in dispatch
            with (held.folder / "task.py").open("a") as code:
                code.write("if 'north' in Path(__file__).parts: signal.pause()\n")
        job = boss.submit_job(held.folder)
        held.entered.wait(2 * training)
        assert boss.get_job_status(job) == ("RUNNING" if training else "DISPATCHED")
        began = time.monotonic()
        boss.abort_job(job)
        assert boss.wait_for_job(job).status == ABORTED
        assert time.monotonic() - began < under_load(2)
        assert job_processes(cluster) == []


def order_like(boss, job, /, **changes):
    meta = boss.get_job_meta(job)
    order = Order("", "again", meta["bundle"], {}, tuple(meta["sites"]), 2, 0, {})
    order = as_new_job(structs.replace(order, **changes), Signer("admin", "lead", "one", "lead"))
    return structs.replace(order, job=changes.get("job", order.job))


@pytest.fixture(scope="module")
def aborted(boss, tmp_path_factory):
    boss.abort_job(job := boss.submit_job(write_job(tmp_path_factory.mktemp("aborted"), sites=["north", "west"])))
    return job


def test_a_submission_that_is_sent_again_is_one_job(cluster, boss, aborted):
    order = order_like(boss, aborted, values={"lr": float("nan")})
    with Caller(cluster, "lead", "admin", "calls first") as first:
        first.request(requests.Submit(sign_order(first.identity, order)))
        assert first.socket.poll(PATIENCE * 1000)  # the reply, which is never read
    with Caller(cluster, "lead", "admin", "calls second") as second:
        assert second.ask(requests.Submit(sign_order(second.identity, order))) is None
    assert [job["job_id"] for job in boss.list_jobs(name_prefix="again")] == [order.job]
    assert [entry["action"] for entry in boss.get_audit_trail() if entry["target"] == order.job] == ["submit"]
    boss.abort_job(order.job)


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "../up"},
        {"name": "\x1b[2J"},
        {"job": "../" * 12},
        {"bundle": "../keys.json"},
        {"sites": ("north", "../south")},
        {"sites": ("north", "boss")},
        {"overrides": {"lr": "1" * 2**20}},
    ],
    ids=lambda changes: ascii(changes)[:40],
)
def test_the_server_refuses_an_order_that_no_honest_submitter_signs(cluster, boss, aborted, changes):
    before = boss.list_jobs()
    with Caller(cluster, "lead", "admin", "calls odd") as lead:
        assert lead.ask(requests.Submit(sign_order(lead.identity, order_like(boss, aborted, **changes)))) is not None
    assert len(boss.list_jobs()) == len(before)


def test_a_link_that_leaves_the_folder_is_refused_before_the_upload(cluster, boss, tmp_path):
    before, folder = set(cluster.kits.glob("hub/bundles/*")), write_job(tmp_path)
    (folder / "keys").symlink_to(cluster.kits / "boss" / "keys.json")
    with pytest.raises(ConfigError, match="leads out of the job folder"):
        boss.submit_job(folder)
    assert set(cluster.kits.glob("hub/bundles/*")) == before


def test_an_oversized_folder_is_refused_and_what_is_ignored_never_reaches_a_site(cluster, boss, tmp_path):
    folder = write_job(tmp_path)
    for name in (".git/config", "env/pyvenv.cfg", "data/scans.bin"):
        (folder / name).parent.mkdir()
        (folder / name).touch()
    os.truncate(folder / "data/scans.bin", 600 * 2**20)
    with pytest.raises(ConfigError, match=r"largest files are data/scans\.bin \(600"):
        boss.submit_job(folder)
    (folder / ".ccwfignore").write_text("data/\n")
    job = boss.submit_job(folder)
    assert boss.wait_for_job(job).status == COMPLETED
    arrived = {path.name for path in (cluster.kits / "north/jobs" / job / "code").iterdir()}
    assert "job.yaml" in arrived
    assert not {".git", "env", "data"} & arrived


def test_jobs_run_side_by_side_up_to_max_jobs(boss, tmp_path):
    with Held(tmp_path) as held:
        jobs = [boss.submit_job(held.folder) for _ in range(3)]
        held.entered.wait(4)
        assert list(map(boss.get_job_status, jobs)) == ["RUNNING", "RUNNING", "SUBMITTED"]
        assert boss.get_job_meta(jobs[2])["waiting_for"] == dict.fromkeys(PAIR, "busy with 2 other jobs")
        held.release()
        assert [boss.wait_for_job(job).status for job in jobs] == [COMPLETED] * 3


def test_deleting_a_job_clears_its_checkpoints_and_keeps_the_sites_models(cluster, boss, tmp_path):
    boss.wait_for_job(job := boss.submit_job(write_job(tmp_path, params={"unique": 1})))
    bundle = boss.get_job_meta(job)["bundle"]
    assert (cluster.kits / "hub" / "bundles" / bundle).exists()
    boss.delete_job(job)
    assert not (cluster.kits / "hub" / "bundles" / bundle).exists()
    assert {path.name for path in cluster.kits.glob(f"*/jobs/{job}/*")} == {
        "job.json",
        "log.jsonl",
        "mark.json",
        "models",
        "receipts",
    }
    with pytest.raises(Error, match="no job has an id"):
        boss.get_job_status(job)
