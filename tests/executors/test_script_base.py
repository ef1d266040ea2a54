"""What a script can rely on, as a script and as a command alike."""

import json
import weakref
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import psutil
import pytest

import ccwf
from tests.executors.conftest import only_command, only_script

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
ONCE = "flare.send(flare.FLModel(params={'w': flare.receive().params['w'] + 1}))"


def zeros():
    return {"w": np.zeros(2)}


def test_tasks_and_answers_keep_their_meaning(site):
    code = """
        import numpy as np
        from nvflare.client.tracking import SummaryWriter
        flare.init()
        while flare.is_running():
            model = flare.receive()
            assert flare.receive() is model
            print(flare.get_task_name(), flare.get_site_name(), flare.get_job_id(), file=open("seen", "a"))
            if flare.is_train():
                SummaryWriter().add_scalars("round", {"now": model.current_round, "of": model.total_rounds}, 7)
                flare.log("note", "text", flare.AnalyticsDataType.TEXT)
                metrics = {"loss": np.float32(0.5), "name": "3", "curve": np.ones(3), "none": None}
                flare.send(flare.FLModel("DIFF", model.params, metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": 9}))
                assert model.params is None
            elif flare.is_evaluate():
                flare.send(flare.FLModel(metrics={"sum": model.params["w"].sum()}))
            elif flare.is_submit_model():
                flare.send(flare.FLModel(params={model.meta["submit_model_name"]: [1.0]}))
        assert flare.receive() is None
        Path("ended").touch()
    """
    tasks = ["train", "evaluate", "submit_model"]
    assert site.load(code, tasks=tasks, task_names={"train": "fit"}) == {*tasks, "score"}
    update = site.run(zeros(), round=2)
    metrics = {"loss": 0.5, "curve/0": 1, "curve/1": 1, "curve/2": 1}
    assert (update.examples, update.metrics, update.difference, update.scores_input) == (9, metrics, True, True)
    assert site.logged == [("round/now", 2, 7), ("round/of", 3, 7)]
    assert site.warnings == [
        "the logged value 'note' is a str, not a number, and that is not recorded",
        "the metric 'name' is a str, not a number, and that is not recorded",
        "the metric 'none' is a NoneType, not a number, and that is not recorded",
    ]
    score = site.run({"w": np.ones(4)}, "evaluate")
    assert (score.weights, score.examples, score.metrics) == (None, 1, {"sum": 4})
    own = site.run({}, "submit_model")
    assert (list(own.weights), own.difference, own.scores_input) == (["best_model"], False, False)
    assert not (site.folder / "ended").exists()
    site.executor.close()
    assert (site.folder / "ended").exists()
    assert (site.folder / "seen").read_text() == "fit bern j1\nvalidate bern j1\nsubmit_model bern j1\n"


def test_any_dtype_shape_and_stride_arrives_intact(site):
    site.load("flare.send(flare.FLModel(params={k: v.T for k, v in flare.receive().params.items()}))")
    weights = {
        "large": np.arange(600_000.0).reshape(1000, 600),
        "scalar": np.array(7),
        "empty": np.zeros((0, 3), np.float16),
        "flags": np.array([True, False]),
        "brain": np.array([1.5, -2], ml_dtypes.bfloat16),
    }
    back = site.run(dict(weights)).weights
    for name, array in weights.items():
        np.testing.assert_array_equal(back[name], array.T, strict=True)


@pytest.mark.parametrize(
    "ending", ["flare.shutdown(); assert not flare.is_running()", "flare.is_running(); sys.exit(0)"]
)
def test_a_script_that_has_ended_is_started_again(site, ending):
    site.load(f"{ONCE}\n{ending}")
    assert [site.run({"w": np.full(1, start)}).weights["w"][0] for start in (1, 5)] == [2, 6]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("flare.receive()", "ended without answering train"),
        ("flare.is_running()", "ended without taking a task"),
        ("flare.receive()\nraise ValueError('13 features')", "ValueError: 13 features (train.py:3)"),
        ("flare.send(flare.FLModel(params={}))", "Call receive() before each send() (train.py:2)"),
    ],
)
def test_a_failure_is_put_into_words(site, code, words):
    site.load(code)
    assert words in site.failure(zeros())


@only_script
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("flare.send({})", "takes an FLModel, not dict"),
        ("flare.send(flare.FLModel(metrics={'a': 1}))", "needs params"),
        ("flare.send(flare.FLModel(params={'w': 'text'}))", "tensor 'w' has dtype"),
        ("flare.send(flare.FLModel(params={}, meta={'NUM_STEPS_CURRENT_ROUND': -1}))", "0 or more, not -1"),
        ("sys.exit(3)", "sys.exit(3)"),
        ("import nvflare.client.ipc_agent", "nvflare.client.ipc_agent is not available in a ccwf job"),
        ("from nvflare import FedJob", "nvflare.FedJob is not available"),
        ("from nvflare.apis.dxo import DXO", "nvflare.apis.dxo.DXO is not available"),
    ],
)
def test_a_misuse_is_named_with_its_line(site, call, words):
    site.load(f"flare.receive()\n{call}")
    message = site.failure(zeros())
    assert words in message
    assert message.endswith("(train.py:3)")


@only_script
@pytest.mark.parametrize(
    ("task", "call", "words"),
    [
        ("train", "answer.optimizer_params = {'m': 1}", "optimizer_params are not sent"),
        ("train", "answer.meta['num_examples'] = 40", "nothing reads 'num_examples' in meta"),
        ("train", "answer.metrics = {'a': 1}; answer.meta['initial_metrics'] = {'b': 1}", "initial_metrics in meta"),
        ("train", "answer.metrics = {'each': list(range(300))}", "'each' holds more than 256 numbers"),
        ("train", "flare.log('lr', 1, step=0.5)", "a step that is not a whole number"),
        ("train", "MLflowWriter().log_param('lr', 1)", "params and tags are not recorded"),
        ("evaluate", "", "the params in the answer to validate are not used"),
        ("submit_model", "answer.metrics = {'a': 1}", "the metrics in the answer to submit_model"),
    ],
)
def test_whatever_goes_nowhere_gets_a_warning(site, task, call, words):
    code = f"""
        from nvflare.client.tracking import MLflowWriter
        answer = flare.FLModel(params={{"w": [1.0]}}, meta=flare.receive().meta)
        {call}
        flare.send(answer)
    """
    site.load(code, tasks=[task])
    site.run(zeros(), task)
    [warning] = site.warnings
    assert words in warning


@only_script
def test_every_writer_keeps_the_step(site):
    code = f"""
        from nvflare.client.tracking import MLflowWriter, SummaryWriter, WandBWriter
        flare.log("a", 0, flare.AnalyticsDataType.SCALAR, global_step=0)
        SummaryWriter().add_scalar("a", 0, 1)
        WandBWriter().log({{"a": 0}}, step=2)
        MLflowWriter().log_metric("a", 0, 3)
        MLflowWriter().log_metrics({{"a": 0}}, 4)
        {ONCE}
    """
    site.load(code)
    site.run(zeros())
    assert site.logged == [("a", 0, step) for step in range(5)]


def test_an_exception_between_tasks_fails_the_next(site):
    site.load(f"{ONCE}\nraise KeyError('late')")
    site.run(zeros())
    assert site.failure(zeros()) == "KeyError: 'late' (train.py:3)"


def test_a_script_runs_as_python_would_run_it(site):
    site.write("app/custom/helper.py", "")
    site.write("app/sibling.py", "")
    site.write("app/note.txt", "beside")
    site.write("installed/nvflare/__init__.py", "raise SystemExit('an installed NVFlare was imported')")
    site.ctx.params = {"tag": "two words; $(x) {site}", "adam": {"beta": 0.9}, "on": True}
    code = f"""
        import ccwf.client, helper, json, sibling, subprocess
        from nvflare.app_common.abstract.fl_model import FLModel, MetaKey, ParamsType
        from nvflare.app_common.app_constant import AppConstants, ModelName
        from nvflare.client.api import receive
        assert flare is ccwf.client and receive is flare.receive and FLModel is flare.FLModel
        assert __name__ == "__main__" and sys.modules["__main__"].helper is helper and Path(__file__).is_file()
        subprocess.run([sys.executable, "-P", "-c", "import nvflare.client, helper"], check=True)
        Path("seen").write_text(json.dumps([open("note.txt").read(), os.environ["COLOUR"], *sys.argv[1:]]))
        {ONCE}
    """
    args = "--tag={tag} '{site} {job_id}' {adam.beta} {on} {{on}} ${HOME} '{\"a\": {\"b\": 1}}'"
    site.load(code, args, directory="app", env={"COLOUR": "red", "PYTHONPATH": str(site.folder / "installed")})
    site.run(zeros())
    words = ["--tag=two words; $(x) {site}", "bern j1", "0.9", "true", "{on}", "${HOME}", '{"a": {"b": 1}}']
    assert json.loads((site.folder / "app" / "seen").read_text()) == ["beside", "red", *words]


@only_script
@pytest.mark.parametrize(("model", "unused"), [("ctx.params['size']", ["'lr'"]), ("Net(**ctx.params)", [])])
def test_a_param_that_nothing_reads_gets_a_warning(site, model, unused):
    site.write("model.py", f"def initial(ctx): return {model}")
    site.ctx.params = {"lr": 0.1, "size": 3, "adam": {"beta": 0.9}}
    site.load(ONCE, "{adam.beta} {{lr}}")
    assert [warning.split()[2] for warning in site.warnings] == unused


def test_data_needs_a_data_path(site):
    with pytest.raises(ccwf.Error, match="no data path"):
        site.load(ONCE, "{data}/x")


def test_receive_gives_up_after_its_timeout(site):
    site.load(f"{ONCE}\nPath('seen').write_text(repr(flare.receive(timeout=0.01)))")
    site.run(zeros())
    site.executor.release()
    host = site.executor._script.host
    with host._changed:
        assert host._changed.wait_for(lambda: not host.run.running, 60)
    assert (site.folder / "seen").read_text() == "None"


@only_script
def test_send_holds_the_script_until_its_arrays_are_copied_and_nothing_keeps_them(site):
    code = """
        import threading
        sys.modules["nvflare"].moved_on = moved_on = threading.Event()
        w = flare.receive().params["w"]
        flare.send(flare.FLModel(params={"w": w}))
        del w
        moved_on.set()
        flare.is_running()
    """
    site.load(code)
    weights = zeros()
    array = weakref.ref(weights["w"])
    result = site.run(weights)
    assert result.weights["w"] is array()
    moved_on = __import__("nvflare").moved_on
    assert not moved_on.wait(0.1)
    del result
    site.executor.release()
    assert moved_on.wait(60)
    assert array() is None


@needs_torch
@only_script
@pytest.mark.parametrize(("tensors", "kind"), [("auto", "Tensor"), ("numpy", "ndarray")])
def test_a_job_that_imports_torch_receives_tensors(site, tensors, kind):
    site.write("net.py", "import torch")
    site.load(f"assert type(flare.receive().params['w']).__name__ == {kind!r}\n{ONCE}", tensors=tensors)
    assert site.run(zeros()).weights["w"].tolist() == [1, 1]


@only_command
def test_a_command_that_exits_is_quoted_and_its_output_passed_on(site, capfd):
    site.load("print('hello')\nprint('no licence', file=sys.stderr)\nsys.exit(3)")
    assert site.failure(zeros()) == "the command for train.py exited with code 3. Its last lines:\nno licence"
    assert capfd.readouterr() == ("hello\n", "no licence\n")


@only_command
def test_a_missing_program_is_named(site):
    with pytest.raises(ccwf.Error, match="cannot start 'no-such-program'"):
        site.load("", program="no-such-program")


@only_command
def test_nothing_of_a_command_is_left(site):
    code = f"""
        import subprocess
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path("pids").write_text(f"{{os.getpid()}} {{child.pid}}")
        {ONCE}
        child.wait()
    """
    site.load(code, shutdown_timeout=0)
    site.run(zeros())
    processes = [psutil.Process(int(pid)) for pid in (site.folder / "pids").read_text().split()]
    host = site.executor._script.host
    assert host._directory.stat().st_mode & 0o777 == 0o700
    site.executor.close()
    assert not [process for process in processes if process.is_running() and process.status() != "zombie"]
    assert not host._directory.exists()


@needs_torch
@only_command
def test_torchrun_gives_tasks_to_rank_zero_and_reports_any_ranks_exception(site):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)
        flare.init(rank=dist.get_rank())
        assert flare.is_running() and flare.get_site_name() == "bern"
        model = flare.receive()
        w = model.params["w"] if model else torch.full((2,), 5, dtype=torch.float64)
        dist.all_reduce(w)
        flare.send(flare.FLModel(params={"w": w}))
        dist.barrier()
        flare.is_train()
    """
    program = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    site.load(code, program=program, env={"GLOO_SOCKET_IFNAME": loopback})
    assert site.run({"w": np.ones(2)}).weights["w"].tolist() == [6, 6]
    assert site.failure(zeros()) == "only rank 0 can ask about the task (train.py:11)"
