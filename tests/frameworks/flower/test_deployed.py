"""An app on real daemons: what the server sees of it, and what the loss of each party costs."""

import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import ccwf
from tests.deployment.cluster import Cluster, Daemon
from tests.disks.stored_files import DAMAGES
from tests.end_to_end.harness import COMPLETED, PATIENCE, ROOT, files_in, started
from tests.frameworks.flower.small_apps import place_in, printed, saved, write_app

# The code travels, so it spells out no marker.
SERVER = """
@app.main()
def main(grid, context):
    drawn = np.random.rand()
    np.random.seed(0)
    marker = np.frombuffer(b"MARKED" + b"-weights ..", np.uint8)
    result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.random.rand(40_000)]), num_rounds=4)
    content = RecordDict({"a": ArrayRecord([marker])})
    replies = grid.send_and_receive([Message(content, node, "query") for node in grid.get_node_ids()])
    np.save("model.npy", result.arrays["0"].numpy())
    print("MARKED" + "-printed")
    save(
        marker="MARKED" + "-file",
        drawn=[drawn] + [reply.content["metrics"]["drawn"] for reply in replies if reply.has_content()],
        errors=[reply.error.reason for reply in replies if reply.has_error()],
        keys_are_hidden=not os.path.exists(context.run_config["keys"]),
    )
"""
CLIENT = """
random.seed(1)

@app.train()
def train(message, context):
    place, round = context.node_config["partition-id"], message.content["config"]["server-round"]
    gate = Path(context.run_config["gates"], f"{place}-{round}")
    with open("../work/trained" if os.path.isdir("../work") else os.devnull, "a") as trained:
        print(round, file=trained)
    if gate.exists():
        gate.read_bytes()
    momentum = context.state.setdefault("momentum", MetricRecord({"value": 0.0}))
    momentum["value"] = 0.9 * momentum["value"] + random.random()
    return reply(message, [np.sin(message.content["arrays"]["0"].numpy()) + momentum["value"]], num_examples=place + 1)

@app.query()
def query(message, context):
    if context.node_config["partition-id"] == 2:
        int("MARKED" + "-error")
    return reply(message, message.content["a"].to_numpy_ndarrays(), drawn=np.random.rand(), **{"MARKED" + "-query": 1})
"""


def start_server(cluster):
    arguments = ROOT / "tests/deployment/recording.py", cluster.directory / "traffic", cluster.kits / "hub"
    server = cluster.enter_context(started(*arguments, program=sys.executable, stdout=subprocess.DEVNULL))
    cluster.daemons["hub"] = Daemon(server)
    cluster.daemons["hub"].says("listens on")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """north is the host. It even shares its logs."""
    with Cluster(tmp_path_factory.mktemp("deployed")) as cluster:
        cluster.configure("north", policy={"share_logs": True})
        start_server(cluster)
        yield cluster.start(*cluster.sites)


@pytest.fixture(scope="module")
def folder(cluster):
    (cluster.directory / "gates").mkdir()
    config = {"gates": str(cluster.directory / "gates"), "keys": str(cluster.kits / "north" / "settings.yaml")}
    return write_app(cluster.directory, SERVER, CLIENT, config)


@pytest.fixture(scope="module")
def undisturbed(cluster, folder):
    return finished(cluster, cluster.connect().submit_job(folder))


def finished(cluster, job):
    admin = cluster.connect()
    admin.wait_for_job(job, PATIENCE)
    return admin.download_job_result(job, cluster.directory / f"result-{job}")


def gate(cluster, site, round):
    """A named pipe. To open it waits until that site trains in that round, and to close it lets the site go on."""
    os.mkfifo(path := cluster.directory / "gates" / f"{cluster.sites.index(site)}-{round}")
    return path


def model_bytes(result):
    return result.output("flower")["model.npy"].read_bytes()


def test_the_server_sees_no_weights_and_none_of_the_output(cluster, undisturbed):
    assert undisturbed.status == COMPLETED
    assert saved(undisturbed)["marker"] == "MARKED-file"
    assert "MARKED-printed" in printed(undisturbed)
    log = cluster.connect().get_job_logs(undisturbed.job_id, "north")
    seen = [*files_in(cluster.kits / "hub").values(), (cluster.directory / "traffic").read_bytes()]
    assert len(seen[-1]) > 4 * 4 * 320_000  # the weights have passed its relay
    seen += ["".join(cluster.daemons["hub"].lines).encode(), log.encode()]
    assert not [found for data in seen for found in re.findall(rb"MARKED-\w+|\x93NUMPY", data)]


def test_the_text_of_an_exception_stays_at_its_site(undisturbed, folder):
    (reason,) = saved(undisturbed)["errors"]
    assert reason.startswith(f"ValueError ({place_in(folder, 'client', '-error')})")
    assert "MARKED" not in reason
    assert [(warning["site"], reason in warning["message"]) for warning in undisturbed.warnings] == [("west", True)]


def test_it_ends_with_the_same_bytes_after_a_site_and_the_server_are_killed(cluster, folder, undisturbed):
    second, third = gate(cluster, "south", 2), gate(cluster, "west", 3)
    job = cluster.connect().submit_job(folder)
    with second.open("wb"):
        second.unlink()
        cluster.stop("south", signal=signal.SIGKILL)
    cluster.start("south")
    with third.open("wb"):
        third.unlink()
        cluster.stop("hub", signal=signal.SIGKILL)
        start_server(cluster)
        cluster.daemons["west"].says("is connected")
    disturbed = finished(cluster, job)
    assert disturbed.status == COMPLETED
    assert model_bytes(disturbed) == model_bytes(undisturbed)
    assert [entry["round"] for entry in disturbed.workflows[0]["rounds"]] == [1, 2, 3, 4]
    trained = {
        site: (cluster.kits / site / "jobs" / job / "work/trained").read_text().split() for site in cluster.sites
    }
    assert trained == {"north": list("1234"), "south": list("12234"), "west": list("1234")}
    for site in ("south", "west"):
        assert not [name for name, data in files_in(cluster.kits / site).items() if re.search(b"MARKED-[pf]", data)]
    assert not list(cluster.kits.glob("[sw]*/jobs/*/recovery/checkpoint-*"))
    # What the app does not seed is a secret of each site, although both jobs have one seed.
    assert not set(saved(disturbed)["drawn"]) & set(saved(undisturbed)["drawn"])


def test_the_loss_of_the_host_fails_the_job_by_name_and_it_can_be_neither_stopped_nor_resumed(cluster, folder):
    third = gate(cluster, "south", 3)
    admin = cluster.connect()
    job = admin.submit_job(folder)
    with third.open("wb"):
        third.unlink()
        with pytest.raises(ccwf.JobStateError, match="cannot be stopped: only a Flower app's ServerApp decides"):
            admin.stop_job(job)
        cluster.stop("north", signal=signal.SIGKILL)
        cluster.start("north")
        result = admin.wait_for_job(job, PATIENCE)
    assert result.error["site"] == "north"
    assert "the ServerApp was lost" in result.error["message"]
    with pytest.raises(ccwf.JobStateError, match="cannot be resumed: a Flower app's ServerApp cannot be restored"):
        admin.resume_job(job)


def test_a_host_that_comes_back_without_its_files_gets_no_reply_that_was_meant_for_the_lost_app(cluster, folder):
    first = gate(cluster, "south", 1)
    admin = cluster.connect()
    job = admin.submit_job(folder)
    with first.open("wb"):
        first.unlink()
        cluster.stop("north", signal=signal.SIGKILL)
    shutil.rmtree(cluster.kits / "north/jobs" / job)
    cluster.start("north")
    result = admin.wait_for_job(job, PATIENCE)
    assert result.status != COMPLETED
    assert (result.error["site"], "the ServerApp was lost" in result.error["message"]) == ("north", True)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("missing", "has lost its ClientApp's state"),
        ("garbled", "flower-node is damaged or cut short"),
        ("emptied", "flower-node is damaged or cut short"),
    ],
)
def test_a_node_that_has_lost_its_state_fails_the_job_by_name(cluster, folder, damage, words):
    third = gate(cluster, "south", 3)
    admin = cluster.connect()
    job = admin.submit_job(folder)
    with third.open("wb"):
        third.unlink()
        cluster.stop("south", signal=signal.SIGKILL)
    DAMAGES[damage](cluster.kits / "south/jobs" / job / "recovery/flower-node")
    cluster.start("south")
    result = admin.wait_for_job(job, PATIENCE)
    assert result.error["site"] == "south"
    assert words in result.error["message"]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_the_hosts_sandbox_confines_the_server_app(cluster, folder, undisturbed):
    cluster.configure("north", sandbox=True)
    confined = finished(cluster, cluster.connect().submit_job(folder))
    assert model_bytes(confined) == model_bytes(undisturbed)
    assert (saved(undisturbed)["keys_are_hidden"], saved(confined)["keys_are_hidden"]) == (False, True)


def test_a_model_of_256_mib_passes(cluster, tmp_path):
    server = """
    @app.main()
    def main(grid, context):
        strategy = FedAvg(fraction_evaluate=0)
        mean = strategy.start(grid, ArrayRecord([np.arange(2**26, dtype=np.float32) % 1000]), num_rounds=2).arrays
        np.save("model.npy", mean["0"].numpy())
    """
    client = """
    @app.train()
    def train(message, context):
        weights = message.content["arrays"]["0"].numpy()
        return reply(message, [weights + context.node_config["partition-id"]], num_examples=1)
    """
    job = cluster.connect().submit_job(write_app(tmp_path, server, client), {"job.sites": ["south", "west"]})
    model = np.load(finished(cluster, job).output("flower")["model.npy"])
    assert np.array_equal(model, np.arange(2**26, dtype=np.float32) % 1000 + 1)
