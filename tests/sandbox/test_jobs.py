"""Jobs at a real site that has a sandbox, beside one that has none."""

import json
import shutil
import signal
import socket
import sys
import sysconfig
import venv
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import pytest

import ccwf
from ccwf.controllers import Swarm
from ccwf.tensors.buffers import LARGE
from tests.cli import inline
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job
from tests.sandbox import needs
from tests.support.federation import run_job
from tests.support.processes import still_alive
from tests.support.same_model import tensor_digest

pytestmark = needs.bubblewrap
SITES = ["north", "south"]
ROUNDS = [{"use": "swarm", "num_rounds": 2}]


def finish(cluster, id, out):
    admin = cluster.connect()
    admin.wait_for_job(id, PATIENCE)
    admin.download_job_result(id, out)
    return json.loads((out / "result.json").read_text())


def run(cluster, folder):
    return finish(cluster, cluster.connect().submit_job(folder), folder.with_name("out"))


@contextmanager
def configured(cluster, site, **settings):
    path = cluster.kits / site / "settings.yaml"
    before = path.read_text()
    cluster.configure(site, **settings)
    try:
        yield
    finally:
        path.write_text(before)


def model_in(out):
    return tensor_digest(ccwf.JobResult.load(out).model())


@cache
def plain_model(size=toy.SMALL):
    """What `ROUNDS` of the toy's training come to in this process."""
    code = {"model": toy.initial_model, "train": toy.train, "evaluate": toy.evaluate}
    return tensor_digest(run_job(Swarm(num_rounds=2), sites=SITES, params={"size": size}, **code).model())


def working_in(folder):
    """The processes whose working directory is within a folder of the test's. Only its jobs start any there."""
    everything = psutil.process_iter(["cwd", "name"])
    return [process for process in everything if Path(process.info["cwd"] or "/").is_relative_to(folder)]


def sleeping_in(folder):
    return [process for process in working_in(folder) if process.info["name"] == "sleep"]


DECOY = """
import importlib, os, sys
if os.path.exists({settings!r}) and "/north/" in __file__:
    open({mark!r}, "a").write(__name__)
sys.path, before = [path for path in sys.path if path != os.path.dirname(__file__)], sys.path
del sys.modules[__name__]
importlib.import_module(__name__)
sys.path = before
"""
IMPORTED_LATE = ("msgpack", "safetensors", "ml_dtypes", "structlog", "xxhash", "torch", "sitecustomize", "difflib")


@pytest.fixture(scope="module")
def misbehaved(cluster, temporary_folder, tmp_path_factory):
    """The folder of a job that has run misbehaving.py, with its results in `out`.

    The job also has a file for each library that the engine imports late. Each steps aside for that library, but first
    writes to `ran` if north has imported it outside the sandbox.
    """
    parent = tmp_path_factory.mktemp("misbehaved")
    for site in SITES:
        (cluster.kits / site / "jobs" / "earlier").mkdir(parents=True)
        (cluster.kits / site / "jobs" / "earlier" / "log.jsonl").write_text("{}")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_server(f"{temporary_folder}/socket", family=socket.AF_UNIX) as named,
    ):
        params = {
            "kits": str(cluster.kits),
            "keys": [path.name for path in (cluster.kits / "north").iterdir() if path.is_file()],
            "daemons": {site: cluster.daemons[site].command.pid for site in SITES},
            "port": listener.getsockname()[1],
            "named": named.getsockname(),
            "tunnels": {site: str(next(temporary_folder.glob(f"{site}/*/wss"))) for site in SITES},
        }
        folder = write_job(parent, "from misbehaving import train", [*ROUNDS, {"use": "cross_site_eval"}], params)
        shutil.copy(Path(__file__).with_name("misbehaving.py"), folder)
        decoy = DECOY.format(settings=str(cluster.kits / "north" / "settings.yaml"), mark=str(parent / "ran"))
        for name in IMPORTED_LATE:
            (folder / f"{name}.py").write_text(decoy)
        assert run(cluster, folder)["status"] == COMPLETED
    yield parent
    for process in sleeping_in(cluster.kits / "south"):
        process.kill()


def test_a_job_that_misbehaves_fails_at_each_attempt_in_the_sandbox_and_succeeds_outside(cluster, misbehaved):
    result = json.loads((misbehaved / "out" / "result.json").read_text())
    inside, outside = (result["workflows"][0]["rounds"][0]["contributors"][site]["metrics"] for site in SITES)
    assert len(outside) == 14
    assert set(outside.values()) == {1}
    assert {name for name, worked in inside.items() if worked} == {
        "read the data",
        "write to its work folder",
        "start a process to leave behind",
    }
    assert [(cluster.kits / site / "data" / "planted.txt").exists() for site in SITES] == [False, True]
    assert still_alive(working_in(cluster.kits / "north"), within=10) == []
    assert still_alive(sleeping_in(cluster.kits / "south"))


def test_the_engine_runs_no_file_of_a_job_that_has_only_built_in_workflows(misbehaved):
    assert not (misbehaved / "ran").exists(), (misbehaved / "ran").read_text()


SCRIPT = """
import types
import ccwf.client as client
import toy

def serve(prepare=lambda weights: weights):
    client.init()
    while client.is_running():
        task = client.receive()
        ctx = types.SimpleNamespace(site=client.get_site_name(), sites=["north", "south"], round=task.current_round)
        result = toy.train(prepare(task.params), ctx)
        client.send(client.FLModel(params=result.weights, meta={"NUM_STEPS_CURRENT_ROUND": result.examples}))

if __name__ == "__main__":
    serve()
"""
RANKS = """
import torch
import script

def through_workers(weights):
    loader = torch.utils.data.DataLoader(torch.from_numpy(weights["w"]), batch_size=300, num_workers=2)
    return {"w": torch.cat(list(loader)).numpy()}

torch.distributed.init_process_group("gloo")
ranks = torch.ones(1)
torch.distributed.all_reduce(ranks)
assert ranks == 2
script.serve(through_workers)
torch.distributed.destroy_process_group()
"""
TORCHRUN_AT_NORTH = """
if [ $1 = north ]; then exec torchrun --standalone --nproc-per-node 2 ranks.py; else exec python script.py; fi
"""


@pytest.mark.skipif(not shutil.which("torchrun", path=Path(sys.executable).parent), reason="needs PyTorch")
def test_torchrun_and_a_data_loader_with_workers_give_the_same_bytes_inside(cluster, tmp_path):
    executor = {"command": "sh start.sh {site}", "tensors": "numpy"}
    folder = write_job(tmp_path, workflows=ROUNDS, executor=executor, sites=SITES)
    for name, text in {"script.py": SCRIPT, "ranks.py": RANKS, "start.sh": TORCHRUN_AT_NORTH}.items():
        (folder / name).write_text(text)
    result = run(cluster, folder)
    assert result["status"] == COMPLETED, result["error"]
    assert model_in(tmp_path / "out") == plain_model()


FALTERING = """
def train(weights, ctx):
    if (ctx.site, ctx.round) == ("north", 1):
        with open(ctx.workdir / "tries", "a") as tries:
            tries.write("x")
            count = tries.tell()
        if count == 1:
            ctypes.string_at(0)
        if count == 2:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.Popen(["sleep", "300"], start_new_session=True)
            ctx.log("held", 1)
            signal.pause()
    return toy.train(weights, ctx)
"""


def test_functions_give_the_same_bytes_after_a_crash_and_after_a_killed_daemon_that_nothing_outlives(cluster, tmp_path):
    size = LARGE // 4  # float32 values, so that the models are given in shared memory
    crashed = run(cluster, write_job(tmp_path, FALTERING, ROUNDS, {"size": size}, sites=SITES))
    assert "the executor's process was killed by SIGSEGV" in crashed["error"]["message"]

    admin = cluster.connect()
    admin.resume_job(id := crashed["job_id"])
    next(event for event in admin.follow(id, PATIENCE) if getattr(event, "name", "") == "held")
    running = working_in(cluster.kits / "north")
    assert sleeping_in(cluster.kits / "north")
    cluster.stop("north", signal=signal.SIGKILL)
    assert still_alive(running, within=10) == []

    cluster.start("north")
    assert finish(cluster, id, tmp_path / "resumed")["status"] == COMPLETED
    assert model_in(tmp_path / "resumed") == plain_model(size)


WATCHING = """
import mmap

kept = []


def train(weights, ctx):
    # It keeps each model's shared memory, to see whether a later model shows in it, and looks for a nameless file.
    held = {int(link.name): str(link.readlink()) for link in Path("/proc/self/fd").iterdir() if link.exists()}
    sees_later_model = any(memory[:64] != start for memory, start in kept)
    for descriptor, name in held.items():
        if name.startswith("/memfd:ccwf-model"):
            memory = mmap.mmap(descriptor, 64, access=mmap.ACCESS_READ)
            kept.append((memory, memory[:64]))
    has_file = any(name.endswith("(deleted)") and not name.startswith("/memfd:") for name in held.values())
    metrics = {"kept": len(kept), "sees_later_model": int(sees_later_model), "has_file": int(has_file)}
    return ccwf.Result(weights={name: value + 1 for name, value in weights.items()}, examples=9, metrics=metrics)
"""


def test_only_outside_the_sandbox_is_code_lent_a_file_and_given_memory_that_is_used_again(cluster, tmp_path):
    rounds = [{"use": "swarm", "num_rounds": 5}]
    result = run(cluster, write_job(tmp_path, WATCHING, rounds, {"size": LARGE // 4}, sites=SITES))
    inside, outside = (result["workflows"][0]["rounds"][-1]["contributors"][site]["metrics"] for site in SITES)
    assert inside["kept"] >= 3
    assert (inside["sees_later_model"], inside["has_file"]) == (0, 0)
    assert (outside["sees_later_model"], outside["has_file"]) == (1, 1)


def test_a_job_is_refused_once_the_settings_ask_for_what_the_site_cannot_do(cluster, tmp_path):
    folder = write_job(tmp_path, f"Path({str(tmp_path)!r}, os.getcwd().split('/')[-4]).touch()", ROUNDS, sites=SITES)
    with configured(cluster, "north", read_only=["gone"]):
        result = run(cluster, folder)
    assert "cannot start a job's code as its settings say" in str(result["error"])
    assert "gone" not in str(result["error"])
    assert not (tmp_path / "north").exists()


def test_a_script_gives_the_same_bytes_under_another_python_in_the_sandbox_and_behind_a_launcher(cluster, tmp_path):
    """north runs that Python in its sandbox, and south behind a launcher. Only that Python has the module `extra`."""
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    (packages / "extra.py").touch()
    executor = {"script": "checking.py", "args": "{site} {workdir}", "tensors": "numpy"}
    folder = write_job(tmp_path, workflows=ROUNDS, executor=executor, sites=SITES)
    (folder / "script.py").write_text(SCRIPT)
    (folder / "checking.py").write_text(
        "import os, sys, extra, script\n"
        "assert os.environ.get('WORK') == {'north': None, 'south': sys.argv[2]}[sys.argv[1]]\n"
        "script.serve()"
    )
    python = str(tmp_path / "env" / "bin" / "python")
    with (
        configured(cluster, "north", python=python),
        configured(cluster, "south", python=python, launcher=["env", "WORK={work}"]),
    ):
        result = run(cluster, folder)
    assert result["status"] == COMPLETED, result["error"]
    assert model_in(tmp_path / "out") == plain_model()


def test_a_job_in_another_layout_waits_for_approval_of_its_strategy_and_gets_its_own_formats(cluster, tmp_path):
    (meta,) = Path(__file__).parents[1].rglob("toy-2.9/meta.json")
    folder = shutil.copytree(meta.parent, tmp_path / "job")
    imported = tmp_path / "imported"
    (folder / "rule.py").write_text(
        "import contextlib, ccwf\n"
        "with contextlib.suppress(OSError):\n"
        f"    '/north/' in __file__ and open({str(imported)!r}, 'w').close()\n"
        "class Rule(ccwf.Strategy): pass"
    )
    id = cluster.connect().submit_job(folder, overrides={"swarm.strategy": "rule:Rule"})
    cluster.daemons["north"].says("waits for approval")
    assert not imported.exists()
    inline.ccwf("owner", cluster.kits / "north", "-c", f"approve_job {id}")
    assert finish(cluster, id, tmp_path / "out")["status"] == COMPLETED
    assert imported.exists()

    inside, outside = (
        {path.name: path.read_bytes() for path in (cluster.kits / site / "jobs" / id / "models").iterdir()}
        for site in SITES
    )
    assert any(name.endswith(".npy") for name in inside)
    assert inside == outside
