"""Runs that Flower would call complete, or would never end."""

import pytest

from tests.frameworks.flower.small_apps import place_in, printed, saved, simulate, write_app

SERVER = """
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
        case _:
            FedAvg().start(grid, ArrayRecord([np.zeros(2)]), num_rounds=2)

from flwr.common import ndarrays_to_parameters
ZEROS = ndarrays_to_parameters([np.zeros(2)])
"""
CLIENT = """
@app.train()
def train(message, context):
    place = context.node_config["partition-id"]
    if context.run_config["fault"] in ("training", f"training at {place}"):
        raise RuntimeError("out of memory")
    return reply(message, [np.full(2, 1.0 + place)], num_examples=5 + 10 * place)

@app.evaluate()
def evaluate(message, context):
    return reply(message, num_examples=20, seen=float(message.content["arrays"]["0"].numpy()[0]))
"""


@pytest.fixture
def folder(tmp_path):
    return write_app(tmp_path, SERVER, CLIENT, {"fault": "none"})


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("too few", "the ServerApp waits for more nodes, and the job has 2"),
        ("too few, legacy", "the ServerApp waits for 3 nodes, and the job has 2"),
        ("silence", "the ServerApp ended without a reply from any node"),
        ("crash", "the ServerApp's process was killed by SIGABRT"),
    ],
)
def test_it_fails_with_the_cause_and_hands_over_what_was_printed(folder, fault, words):
    result = simulate(folder, "--set", f"fault={fault}", code=1)
    assert words in result.error["message"]
    assert printed(result).startswith("begun\n")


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
