"""The backend `pool`, with real worker processes."""

import json
import math

import pytest
from click.testing import CliRunner

import ccwf
from ccwf.cli import main
from ccwf.simulation.backend import Backend, cores
from tests.end_to_end.harness import COMPLETED, Fifo, read_log, run, started, write_job
from tests.support.same_model import model_digests

STATEFUL = """
    import faulthandler, logging

    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True)
    logging.basicConfig(format="%(message)s")

    def initial_model(ctx):
        return {"w": np.zeros(ctx.params["size"], np.float32)}

    def train(weights, ctx):
        ctx.state["seen"] = ctx.state.get("seen", 0) + weights["w"][:2] + 1
        ctx.log("seen", ctx.state["seen"][0])
        print("hello from", ctx.site)
        logging.warning("logged at %s", ctx.site)
        sys.stdout.buffer.write(b"bytes\\n")
        weights["w"] += np.random.default_rng(ctx.seed).random(weights["w"].shape, np.float32) + ctx.state["seen"][0]
        return ccwf.Result(weights=weights, examples=ctx.sites.index(ctx.site) + 1)

    def evaluate(weights, ctx):
        return ccwf.Result(metrics={"w": weights["w"].mean()})
"""
EVERY_WORKFLOW = [
    {"use": "cyclic", "num_rounds": 2, "cyclic_order": "random"},
    {"use": "swarm", "num_rounds": 2, "strategy": "fedadam"},
    {"use": "fedavg", "num_rounds": 3, "fraction_train": 0.7, "strategy": "median", "key_metric": "w"},
    {"use": "cross_site_eval"},
]


def test_the_pool_gives_the_bytes_that_a_process_for_each_site_does(tmp_path):
    job = write_job(tmp_path, STATEFUL, EVERY_WORKFLOW, {"size": 30_000})
    results = [
        ccwf.simulate(job, sites=3, workspace=tmp_path / backend, backend=backend, cpus_per_site=1)
        for backend in ("processes", "pool")
    ]
    assert [result.error for result in results] == [None, None]
    assert model_digests(results[0]) == model_digests(results[1])
    assert results[0].workflows[-1] == results[1].workflows[-1]
    assert sorted(map(json.dumps, results[0].logged)) == sorted(map(json.dumps, results[1].logged))
    pool = tmp_path / "pool"
    printed = {line["event"] for line in read_log(pool, "site-2")}
    assert printed == {"hello from site-2", "logged at site-2", "bytes"}
    assert (pool / "sites/site-3/models/last.safetensors").stat().st_nlink >= 3
    assert not (pool / "server" / "spill").exists()


BAD_DATA = """
    def train(weights, ctx):
        ctx.state["steps"] = ctx.state.get("steps", 0) + 1
        ctx.log("steps", ctx.state["steps"])
        if (ctx.site, ctx.round) == ("site-2", 0):
            raise ValueError("a bad row")
        return toy.train(weights, ctx)
"""


def test_with_on_error_absent_a_site_whose_task_raises_misses_one_round(tmp_path):
    job = write_job(tmp_path, BAD_DATA, [{"use": "swarm", "num_rounds": 2, "min_clients": 2, "on_error": "absent"}])
    result = ccwf.simulate(job, sites=3, workspace=tmp_path / "out", backend="pool")
    assert [list(entry["absent"]) for entry in result.workflows[0]["rounds"]] == [["site-2"], []]
    assert [(warning["site"], "a bad row" in warning["message"]) for warning in result.warnings] == [("site-2", True)]
    assert [entry["value"] for entry in result.logged if entry["site"] == "site-2"] == [1, 1]


DYING = """
    def train(weights, ctx):
        mark = ctx.workdir / "died"
        if ctx.site == "site-7" and (ctx.params["always"] or not mark.exists()):
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return ccwf.Result(weights={name: value + 1 for name, value in weights.items()})
"""


def test_a_dead_workers_task_is_run_again_but_not_for_ever(tmp_path):
    job = write_job(tmp_path, DYING, [{"use": "fedavg", "num_rounds": 2}], {"always": False})
    result = ccwf.simulate(job, sites=30, workspace=tmp_path / "once", backend="pool")
    assert (result.status, [event["kind"] for event in result.events]) == (COMPLETED, ["worker_died"])
    assert [len(entry["contributors"]) for entry in result.workflows[0]["rounds"]] == [30, 30]
    result = ccwf.simulate(job, sites=30, workspace=tmp_path / "always", backend="pool", overrides={"always": True})
    assert (result.error["site"], "SIGKILL" in result.error["message"]) == ("site-7", True)


def test_a_tolerant_job_goes_on_without_the_site_whose_task_kills_every_worker(tmp_path):
    job = write_job(tmp_path, DYING, [{"use": "fedavg", "min_clients": 2}], {"always": True})
    result = ccwf.simulate(job, sites=7, workspace=tmp_path / "out", backend="pool")
    [(site, why)] = result.workflows[0]["rounds"][0]["absent"].items()
    assert (result.status, site, "SIGKILL" in why) == (COMPLETED, "site-7", True)


FORGETTING = """
    ROUNDS = []

    def train(weights, ctx):
        ROUNDS.append(ctx.round)
        if (ctx.site, ctx.round) == ("site-1", 1) and not (mark := ctx.workdir / "died").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return toy.train(weights, ctx)
"""


@pytest.mark.parametrize("kind", ["strict", "stateless", "tolerant"])
def test_variables_that_die_with_a_worker_stop_only_a_strict_job_that_may_need_them(tmp_path, kind):
    workflow = {"use": "fedavg", "num_rounds": 2} | ({"min_clients": 2} if kind == "tolerant" else {})
    job = write_job(tmp_path, FORGETTING, [workflow], stateless=kind == "stateless")
    options = {"workspace": tmp_path / "run", "backend": "pool", "cpus_per_site": cores()}
    result = ccwf.simulate(job, **options)
    if kind == "strict":
        assert "its modules' variables" in result.error["message"]
        result = ccwf.simulate(job, resume=True, **options)
    warned = any("its modules' variables" in warning["message"] for warning in result.warnings)
    assert (result.status, warned) == (COMPLETED, kind == "tolerant")


ORPHANED = """
    def evaluate(weights, ctx):
        os.kill(os.getppid(), signal.SIGKILL)
        signal.pause()
"""


def test_spilled_updates_are_removed_even_if_the_workflows_process_is_killed(tmp_path):
    job = write_job(tmp_path, ORPHANED, params={"size": 30_000})
    result = ccwf.simulate(job, workspace=tmp_path / "run", backend="pool", cpus_per_site=cores())
    assert (result.status, "SIGKILL" in result.error["message"]) == ("FINISHED:ABNORMAL", True)
    assert not (tmp_path / "run" / "server" / "spill").exists()


HANGING = """
    def train(weights, ctx):
        if ctx.round == 1 and not (mark := ctx.workdir.parents[2].with_name("again")).exists():
            Path(ctx.params["fifo"]).write_text(".")
            signal.pause()
        return toy.train(weights, ctx)
"""


def test_ctrl_c_leaves_no_process_and_the_run_can_be_resumed(tmp_path):
    with Fifo(tmp_path / "fifo") as fifo:
        job = write_job(tmp_path, HANGING, [{"use": "fedavg", "num_rounds": 3}], {"fifo": fifo.path})
        arguments = ("simulate", job, "--backend", "pool", "-w", tmp_path / "run")
        with started(*arguments) as command:
            fifo.wait()
            command.send_signal(2)
            assert (command.finish().returncode, command.survivors(within=5)) == (130, [])
    assert ccwf.JobResult.load(tmp_path / "run").status == "FINISHED:ABORTED"
    (tmp_path / "again").touch()
    run(*arguments, "--resume")
    assert [entry["round"] for entry in ccwf.JobResult.load(tmp_path / "run").workflows[0]["rounds"]] == [0, 1, 2]


def test_a_script_is_refused_with_the_reason(tmp_path):
    job = write_job(tmp_path, executor={"script": "task.py"})
    with pytest.raises(ccwf.ConfigError, match="needs a process for each site"):
        ccwf.simulate(job, workspace=tmp_path / "run", backend="pool")


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        (Backend("pool", cpus=cores() + 1), "this machine has"),
        (Backend("pool", gpus=3), "shows 2 GPUs"),
        (Backend("pool", gpus=1.5), "a fraction of one GPU or a whole number"),
        *[(Backend("pool", cpus=x), "--cpus-per-site must be") for x in (0, -1, 1e-320, math.inf, math.nan, "2")],
        *[(Backend("pool", gpus=x), "--gpus-per-site must be") for x in (-1, 1e-320, math.inf, math.nan)],
        *[(Backend("ray", config={"num_cpus": x}), "only plain values") for x in (10**30, object())],
        (Backend("pool", config={"address": "auto"}), "needs --backend ray"),
        (Backend("threads"), "no backend 'threads'"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_at_once(backend, fault, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    with pytest.raises(ccwf.ConfigError, match=fault):
        backend.check()


@pytest.mark.parametrize(
    ("cpus", "gpus", "devices", "threads", "growth"),
    [
        (None, None, [""] * 8, "1", None),
        (3, None, [""] * 2, "3", None),
        (0.5, 0.5, ["4", "7", "4", "7"], "1", "true"),
        (1, 2, ["4,7"], "1", None),
    ],
)
def test_resources_bound_the_workers_and_set_their_environment(cpus, gpus, devices, threads, growth, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr("ccwf.simulation.backend.cores", lambda: 8)
    slots = Backend("pool", cpus, gpus).local_slots(100)
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == devices
    assert {(slot["OMP_NUM_THREADS"], slot.get("TF_FORCE_GPU_ALLOW_GROWTH")) for slot in slots} == {(threads, growth)}


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--relay"], "no use for --relay"),
        (["--backend-config", "{address: auto}"], "takes a JSON object"),
        (["--backend-config", "[]"], "takes a JSON object"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(tmp_path, flags, fault):
    outcome = CliRunner().invoke(main, ["simulate", str(tmp_path), "--backend", "pool", *flags])
    assert (outcome.exit_code, fault in outcome.output) == (2, True)
