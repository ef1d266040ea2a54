"""Adapters on a frozen base, with real processes. tests/runtime/test_frozen_parts.py has the cases in memory."""

import numpy as np
import pytest

import ccwf
from ccwf.gate.record import read_entries
from ccwf.server.backup import back_up
from ccwf.tensors.buffers import LARGE
from ccwf.tensors.snapshot_file import read_snapshot
from tests.deployment.cluster import Cluster
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job
from tests.end_to_end.taps import tap_server
from tests.support.failing import assert_is_model_of_round

SITES = ["north", "south"]
ADAPTER = 4 * 50_000  # bytes
CODE = f"""
    def initial_model(ctx):
        return toy.initial_model(ctx) | {{"base": np.arange({LARGE // 4}, dtype=np.float32)}}

    def train(weights, ctx):
        assert weights["base"][-1] == {LARGE // 4 - 1}
        weights["base"][:] = 0  # the task's own copy
        failed = ctx.workdir / "failed"
        if ctx.round == ctx.params["fails_in"] and ctx.site == "south" and not failed.exists():
            failed.touch()
            raise ValueError("on purpose")
        return toy.train({{"w": weights["w"]}}, ctx)
"""


def frozen_job(parent, *workflows, fails_in=-1, **keys):
    return write_job(parent, CODE, workflows, {"size": ADAPTER // 4, "fails_in": fails_in}, **keys)


def assert_is_whole(weights, round, sites=SITES):
    assert_is_model_of_round(weights, round, sites)
    assert weights["base"].tobytes() == np.arange(LARGE // 4, dtype=np.float32).tobytes()


def test_the_relay_carries_the_base_once(tmp_path):
    job = frozen_job(tmp_path, {"use": "swarm", "num_rounds": 5}, {"use": "cross_site_eval"})
    with tap_server() as server:
        result = ccwf.simulate(job, sites=SITES, workspace=tmp_path / "run", relay=True)
    assert_is_whole(result.model(), 4)
    scored = result.workflows[1]["evaluations"]["south"]["last"]
    assert scored["metrics"]["fingerprint"] == toy.fingerprint(result.model())
    crossings = 1 + 2 * 5 + 3  # the first model, an update and a model in each round, and the models that are scored
    assert crossings * ADAPTER < server.relayed - LARGE < 1.1 * crossings * ADAPTER


def test_a_pool_gives_a_failed_runs_model_and_resumes_with_one_file_of_the_base(tmp_path):
    job = frozen_job(tmp_path, {"use": "swarm", "num_rounds": 4}, fails_in=2)
    (policy := tmp_path / "policy.yaml").write_text("policy: {share_logs: true}")
    options = {"sites": SITES, "workspace": tmp_path / "run", "backend": "pool", "policy": policy}
    assert_is_whole(ccwf.simulate(job, **options).model(), 1)
    resumed = ccwf.simulate(job, resume=True, **options)
    assert resumed.status == COMPLETED
    assert_is_whole(resumed.model(), 3)
    sent = [entry for site in SITES for entry in read_entries(tmp_path / "run/sites" / site / "sent", resumed.job_id)]
    large = [(entry.to, "frozen tensors" in entry.about) for entry in sent if entry.bytes >= LARGE]
    assert large[0] == ("south", False)
    assert sorted(frozen for _, frozen in large) == [False, True]  # once in each attempt
    files = list(tmp_path.glob("run/sites/*/recovery/frozen-*"))
    assert (len(files), len({path.stat().st_ino for path in files})) == (2, 1)
    assert max(path.stat().st_size for path in tmp_path.glob("run/sites/*/recovery/checkpoint-*")) < 1.1 * ADAPTER


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        for site in [*SITES, "west"]:
            cluster.configure(site, policy={"server_aggregation": True})
        yield cluster.start()


@pytest.mark.parametrize("use", ["swarm", "fedavg"])
def test_a_result_site_that_holds_no_checkpoint_makes_a_failed_jobs_whole_model(cluster, tmp_path, use):
    sites = [*SITES, "west"]
    admin = cluster.connect()
    workflow = {"use": use, "num_rounds": 4, "result_clients": ["west"]}
    job = admin.submit_job(frozen_job(tmp_path, workflow, fails_in=2, sites=sites))
    assert "ValueError" in admin.wait_for_job(job, PATIENCE).error["message"]
    assert not list(cluster.kits.glob(f"west/jobs/{job}/recovery/checkpoint-*-r1"))
    assert_is_whole(admin.download_job_result(job, tmp_path / "out").model(), 1, sites)
    holder = "hub" if use == "fedavg" else "south"
    back_up(cluster.kits / holder, tmp_path / "backup")
    [checkpoint] = tmp_path.glob(f"backup/jobs/{job}/recovery/checkpoint-*-r1")
    assert_is_whole(read_snapshot(checkpoint).models[0].views(), 1, sites)
