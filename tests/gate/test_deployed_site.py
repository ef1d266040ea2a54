"""A real site's record, beside a recording of all its connections. Each of north's passes a proxy of the test's."""

import json
from dataclasses import dataclass

import pytest

from ccwf.storage.receipts import sha256_of
from tests.cli.inline import ccwf
from tests.deployment.cluster import Cluster
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, write_job
from tests.support.links import Link, reserved_port

# A workflow in the job's folder runs in the job process, so it can reach the transport under the gate.
PLANTING = """
import os
import ccwf.wire.lanes
from ccwf.controllers.swarm import Swarm, SwarmClient

ccwf.wire.lanes.DIAL_PATIENCE *= 60  # or on a loaded machine a transfer would take the relay

class PlantingClient(SwarmClient):
    async def run(self):
        if self.site == "north" and self.settings.planted:
            self._engine._messenger._gate._peers.send("south", "planted", os.urandom(self.settings.planted), [])
        await super().run()

class Planting(Swarm):
    client = PlantingClient
    planted: int = 0
"""


@dataclass
class Recording:
    """The proxies on north's connections: to the server, on its own direct lane, and on south's."""

    server: Link
    own_lane: Link
    peers_lane: Link

    def direct_bytes(self):
        return _from_listener(self.own_lane) + _from_dialler(self.peers_lane)

    def bytes(self):
        return _from_dialler(self.server) + self.direct_bytes()


def _from_dialler(link):
    return sum(map(len, link.streams[::2]))


def _from_listener(link):
    return sum(map(len, link.streams[1::2]))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("gate"), ("north", "south")) as cluster:
        lanes = []
        for site in cluster.sites:
            port = cluster.enter_context(reserved_port())
            lanes.append(cluster.enter_context(Link(port, record=True)))
            cluster.configure(site, listen=f"127.0.0.1:{port}", advertise=lanes[-1].address, policy={"code": "any"})
        cluster.recording = Recording(cluster.enter_context(Link(cluster.port, record=True)), *lanes)
        state = cluster.directory / "state"
        state.mkdir()
        cluster.configure("north", server=cluster.recording.server.address, state=str(state))
        yield cluster.start()


@pytest.fixture(scope="module")
def lead(cluster):
    return cluster.connect("lead")


def show_sent(cluster, *arguments):
    return ccwf("owner", cluster.kits / "north", *arguments).stdout


def entries_of(cluster, job):
    return json.loads(show_sent(cluster, "--json", "-c", f"show_sent {job}"))


def run_and_compare(cluster, lead, folder, planted):
    """Run a job and download its model. Returns its id, and the bytes in show_sent over those that were recorded."""
    workflow = {"use": "planting:Planting", "num_rounds": 4, "planted": planted}
    job_folder = write_job(folder, workflows=[workflow], params={"size": toy.BIG})
    (job_folder / "planting.py").write_text(PLANTING)
    before = cluster.recording.bytes()
    direct_before = cluster.recording.direct_bytes()
    lead.wait_for_job(job := lead.submit_job(job_folder), timeout=90)
    assert lead.get_job_meta(job)["status"] == COMPLETED
    lead.download_job_result(job, folder / "result")
    recorded = cluster.recording.bytes() - before
    assert cluster.recording.direct_bytes() - direct_before > recorded / 2
    return job, sum(entry["bytes"] for entry in entries_of(cluster, job)) / recorded


def assert_accounts_for_the_traffic(share):
    assert share == pytest.approx(1, abs=0.05)


@pytest.fixture(scope="module")
def honest(cluster, lead, tmp_path_factory):
    return run_and_compare(cluster, lead, tmp_path_factory.mktemp("honest"), planted=0)


def test_the_bytes_in_show_sent_are_those_of_the_sites_traffic(honest):
    print(f"show_sent has {honest[1]:.2%} of the recorded bytes")
    assert_accounts_for_the_traffic(honest[1])


def test_a_send_that_goes_round_the_gate_fails_that_check(cluster, lead, tmp_path):
    _, share = run_and_compare(cluster, lead, tmp_path, planted=2**20)
    print(f"show_sent has {share:.2%} of the recorded bytes")
    with pytest.raises(AssertionError):
        assert_accounts_for_the_traffic(share)


def test_a_download_is_recorded_once_with_its_admin_and_the_files_hash(cluster, honest):
    job, _ = honest
    model = cluster.directory / "state" / "jobs" / job / "models" / "last.safetensors"
    [download] = [entry for entry in entries_of(cluster, job) if entry["kind"] == "download"]
    assert (download["job"], download["to"], download["bytes"]) == (job, "lead", model.stat().st_size)
    assert download["digest"] == f"sha256:{sha256_of(model)}"


def test_the_record_outlives_delete_job(cluster, lead, honest):
    job, _ = honest
    before = entries_of(cluster, job)
    lead.delete_job(job)
    assert not (cluster.directory / "state" / "jobs" / job / "code").exists()
    assert entries_of(cluster, job)[: len(before)] == before
    assert job[:8] in show_sent(cluster, "-c", "show_sent")
