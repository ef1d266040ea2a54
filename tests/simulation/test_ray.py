"""The backend `ray`. Ray is only ever started in a child process, and offline."""

import json
import sys
from pathlib import Path

import pytest

import ccwf
from ccwf.simulation.backend import Backend
from ccwf.simulation.pool.ray_workers import room_for_workers
from tests.end_to_end.harness import CCWF, read_log, started, write_job
from tests.support.offline import offline
from tests.support.same_model import model_digests

MEETING = """
    def lose_the_second_node(ray, mark):
        import psutil

        [node] = [node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id()]
        if "node:__internal_head__" not in node["Resources"]:
            mark.touch()
            next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").kill()
            os.kill(os.getpid(), signal.SIGKILL)
        while not mark.exists():
            time.sleep(0.02)

    def initial_model(ctx):
        return toy.initial_model(ctx) | {"frozen": np.arange(20_000.0)}

    def train(weights, ctx):
        ctx.state["visits"] = ctx.state.get("visits", 0) + 1
        if "ray" in sys.modules:
            assert Path(__file__).parent != ctx.workdir.parents[2] / "server" / "code"  # but a copy that was shipped
            assert os.environ["OPENBLAS_NUM_THREADS"] == "1"
            nodes = Path(ctx.params["nodes"])
            (nodes / sys.modules["ray"].get_runtime_context().get_node_id()).touch()
            while len(list(nodes.iterdir())) < 2:  # or the first worker might do it all
                time.sleep(0.02)
            if (ctx.site, ctx.round) == ("site-3", 1) and not (mark := ctx.workdir / "died").exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if ctx.round == 2:
                lose_the_second_node(sys.modules["ray"], nodes.with_name("lost"))
        return toy.train({"w": weights["w"] + ctx.state["visits"]}, ctx)
"""


@pytest.mark.timeout(300)
def test_two_nodes_share_a_job_and_outlive_a_killed_worker_and_a_lost_node_with_the_pools_bytes(tmp_path):
    (nodes := tmp_path / "nodes").mkdir()
    job = write_job(tmp_path, MEETING, [{"use": "fedavg", "num_rounds": 3}], {"nodes": str(nodes)}, sites=6)
    runs = [
        {"job": str(job), "workspace": str(tmp_path / "ray")},
        {"job": str(job), "workspace": str(tmp_path / "big"), "cpus_per_site": 2},
    ]
    script = Path(__file__).with_name("two_nodes.py")
    with (
        offline() as (program, *words),
        started(*words, sys.executable, "-P", script, *map(json.dumps, runs), program=program) as cluster,
    ):
        output = cluster.communicate(timeout=240)
    assert cluster.returncode == 0, output
    result = ccwf.JobResult.load(tmp_path / "ray")
    assert (result.error, [event["kind"] for event in result.events]) == (None, ["worker_died"] * 2)
    assert len(list(nodes.iterdir())) == 2 and (tmp_path / "lost").exists()
    assert model_digests(result) == model_digests(ccwf.simulate(job, workspace=tmp_path / "pool", backend="pool"))
    refused = ccwf.JobResult.load(tmp_path / "big")
    assert refused.status == "FINISHED:FAILED_TO_RUN"
    assert "no node of the Ray cluster has the 2 CPUs" in refused.error["message"]


LOOKING_AROUND = """
    import json, psutil

    def train(weights, ctx):
        raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").environ()
        found = (Path(raylet["HOME"]) / "ray_bootstrap_config.yaml").exists()
        print(json.dumps([found, raylet["HOME"], os.environ["HOME"], str(Path.cwd())]))
        return toy.train(weights, ctx)
"""


def test_a_ray_that_ccwf_starts_is_kept_from_probing_and_leaves_nothing_running(tmp_path):
    job, workspace = write_job(tmp_path, LOOKING_AROUND), tmp_path / "run"
    arguments = ["simulate", job, "--backend", "ray", "--backend-config", '{"num_cpus": 1}', "-w", workspace]
    with offline() as (program, *words), started(*words, CCWF, *arguments, program=program) as command:
        assert (command.finish().returncode, command.survivors(within=5)) == (0, []), command.err
    found, rays_home, jobs_home, code = json.loads(read_log(workspace, "site-1")[0]["event"])
    assert found and f"HOME={rays_home}" not in words
    assert f"HOME={jobs_home}" in words
    assert not Path(rays_home).exists() and not Path(code).exists()


@pytest.mark.parametrize(
    ("cpus", "gpus", "room"), [(None, None, 11), (2, 0, 5), (0.5, 0, 22), (1, 1, 3), (1, 0.4, 6), (1, 2, 1)]
)
def test_workers_are_counted_node_by_node(cpus, gpus, room):
    assert room_for_workers(Backend("ray", cpus, gpus), [{"CPU": 3}, {"CPU": 8, "GPU": 3}, {"GPU": 1}]) == room


def test_a_missing_ray_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ccwf.ConfigError, match=r"pip install 'ccwf\[ray\]'"):
        ccwf.simulate(write_job(tmp_path), workspace=tmp_path / "run", backend="ray")
