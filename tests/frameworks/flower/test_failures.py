"""Runs that Flower would call complete, or would never end."""

import os
import signal

import pytest

import ccwf
from tests.end_to_end.harness import PATIENCE, run, started
from tests.frameworks.flower.small_apps import place_in, printed, saved, simulate, write_app

SERVER = """
import signal, subprocess
from flwr.server import ServerConfig, strategy
from flwr.server.compat import start_grid

@app.main()
def main(grid, context):
    print("begun")
    save(begun=True)
    match context.run_config["fault"]:
        case "too few":
            FedAvg(min_available_nodes=3).start(grid, ArrayRecord([np.zeros(2)]))
        case "too few, legacy":
            start_grid(grid=grid, strategy=strategy.FedAvg(min_available_clients=3, initial_parameters=ZEROS))
        case "exception":
            grid.send_and_receive(to_all(grid, "train"))
            raise KeyError("accuracy")
        case "crash":
            os.abort()
        case "silence":
            pass
        case "timeout":
            grid.send_and_receive(to_all(grid, "evaluate"))
            grid.send_and_receive(to_all(grid, "train", gate=context.run_config["gate"]), timeout=0.01)
        case "second try":
            grid.send_and_receive(to_all(grid, "train", server_round=1, fails=True))
            grid.send_and_receive(to_all(grid, "train", server_round=1))
        case "endless":
            subprocess.Popen(["sleep", "600"])
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            Path(context.run_config["gate"]).read_bytes()
            time.sleep(600)
        case _:
            FedAvg().start(grid, ArrayRecord([np.zeros(2)]), num_rounds=2)

from flwr.common import ndarrays_to_parameters
ZEROS = ndarrays_to_parameters([np.zeros(2)])
"""
CLIENT = """
@app.train()
def train(message, context):
    place = context.node_config["partition-id"]
    if gate := message.content["config"].get("gate"):
        Path(gate).read_bytes()
    if context.run_config["fault"] in ("training", f"training at {place}") or "fails" in message.content["config"]:
        raise RuntimeError("out of memory")
    return reply(message, [np.full(2, 1.0 + place)], num_examples=5 + 10 * place)

@app.evaluate()
def evaluate(message, context):
    if "arrays" not in message.content:
        return reply(message)
    return reply(message, num_examples=20, seen=float(message.content["arrays"]["0"].numpy()[0]))
"""


@pytest.fixture
def folder(tmp_path):
    os.mkfifo(tmp_path / "gate")
    return write_app(tmp_path, SERVER, CLIENT, {"fault": "none", "gate": str(tmp_path / "gate")})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("too few", "the ServerApp waits for more nodes, and the job has 2"),
        ("too few, legacy", "the ServerApp waits for 3 nodes, and the job has 2"),
        ("silence", "the ServerApp ended without a reply from any node"),
        ("crash", "the ServerApp's process was killed by SIGABRT"),
        ("timeout", "no training succeeded at any site. Here it did not reply before the ServerApp's timeout"),
    ],
)
def test_it_fails_with_the_cause_and_hands_over_what_was_printed_and_written(folder, fault, words):
    result = simulate(folder, "--set", f"fault={fault}", code=1)
    assert words in result.error["message"]
    assert printed(result).startswith("begun\n")
    assert saved(result) == {"begun": True}


@pytest.mark.parametrize("backend", ["processes", "pool", "ray"])
def test_a_run_cannot_be_stopped_or_resumed_and_ctrl_c_leaves_no_process(folder, tmp_path, backend):
    arguments = "simulate", folder, "--backend", backend, "-w", tmp_path / "run", "--set", "fault=endless"
    with started(*arguments) as command:
        with (tmp_path / "gate").open("w"):
            command.note_descendants()
        with pytest.raises(ccwf.JobStateError, match="cannot be stopped: only a Flower app's ServerApp decides"):
            ccwf.stop_simulation(tmp_path / "run")
        command.send_signal(signal.SIGINT)
        assert command.finish().err.endswith("was aborted.\n")
        assert not command.survivors(within=PATIENCE)
    assert "ServerApp cannot be restored" in run(*arguments, "--resume", code=2).err


def test_a_site_that_succeeds_at_a_second_try_has_trained(folder):
    (entry,) = simulate(folder, "--set", "fault=second try").workflows[0]["rounds"]
    assert (list(entry["contributors"]), entry["absent"]) == (["site-1", "site-2"], {})


def test_a_malformed_answer_of_a_nodes_process_is_an_error_reply(tmp_path):
    server = """
    @app.main()
    def main(grid, context):
        save(reasons=[reply.error.reason for reply in grid.send_and_receive(to_all(grid, "query"))])
    """
    client = """
    from ccwf.integrations.flower.running import client_app

    @app.query()
    def query(message, context):
        client_app.encode_message = lambda reply: [b"no message"]
        client_app.metrics_in = lambda content: {} if context.node_config["partition-id"] else {"loss": "text"}
        return reply(message)
    """
    result = simulate(write_app(tmp_path, server, client))
    assert saved(result)["reasons"] == ["its process gave a malformed answer", "The node's reply is malformed."]


def test_an_exception_of_the_server_app_is_named_and_its_files_are_handed_over(folder):
    result = simulate(folder, "--set", "fault=exception", backend="processes", code=1)
    assert f"KeyError: 'accuracy' ({place_in(folder, 'server', 'raise KeyError')})" in result.error["message"]
    assert "Traceback" in printed(result)
    assert saved(result) == {"begun": True}


def test_a_run_in_which_no_training_succeeds_fails_although_evaluation_does(folder):
    result = simulate(folder, "--set", "fault=training", code=1)
    assert f"RuntimeError: out of memory ({place_in(folder, 'client', 'raise Runtime')})" in result.error["message"]


def test_a_site_that_fails_is_absent_from_the_rounds(folder):
    result = simulate(folder, "--set", "fault=training at 1")
    last = result.workflows[0]["rounds"][-1]
    assert (list(last["contributors"]), list(last["absent"]), last["metrics"]) == (["site-1"], ["site-2"], {"seen": 1})


def test_a_reply_from_too_few_examples_stays_at_its_site(folder, tmp_path):
    (tmp_path / "settings.yaml").write_text("policy: {min_examples: 10}")
    result = simulate(folder, "--policy", tmp_path / "settings.yaml")
    last = result.workflows[0]["rounds"][-1]
    assert (list(last["contributors"]), last["metrics"]) == (["site-2"], {"seen": 2})
    assert any(each["site"] == "site-1" and "min_examples: 10" in each["message"] for each in result.warnings)
