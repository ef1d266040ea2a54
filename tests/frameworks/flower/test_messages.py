"""What a ServerApp and a ClientApp see of each other."""

import os
import re
import subprocess
import sys

import pytest

from tests.end_to_end.harness import COMPLETED
from tests.frameworks.flower.small_apps import place_in, printed, saved, shown, simulate, write_app

SERVER = """
@app.main()
def main(grid, context):
    nodes = grid.get_node_ids()
    values = {"flag": True, "big": 2**63, "rate": 0.5, "text": "é", "raw": b"\\0\\1", "list": [1, 2]}
    arrays = {"half": Array(np.ones((2, 3), "f2")), "own": Array("", (), "mine", b"abc"), "none": Array(np.ones(0))}
    content = RecordDict({"config": ConfigRecord(values), "arrays": ArrayRecord(arrays)})
    (echo,) = grid.send_and_receive([Message(content, nodes[1], "query.echo", group_id="g")])
    assert echo.content.object_id == content.object_id
    assert (echo.metadata.src_node_id, echo.metadata.group_id) == (nodes[1], "g")

    ids = set(grid.push_messages(to_all(grid, "query") + to_all(grid, "query")))
    replies = []
    while ids:
        replies += grid.pull_messages(ids)
        ids -= {reply.metadata.reply_to_message_id for reply in replies}
    seen = sorted((dict(reply.content["seen"]) for reply in replies), key=lambda seen: (seen["id"], seen["calls"]))

    failed, refused = grid.send_and_receive(to_all(grid, "query.fail")[:2])
    after_failure = grid.send_and_receive(to_all(grid, "query"))[0].content["seen"]["calls"]
    result = FedAvg().start(grid, ArrayRecord([np.zeros(2)]), num_rounds=2)
    print("\\x1b]0;title\\a\\x1b[1mbold\\x1b[0m", "10%\\r100%", sep="\\n")
    print("the mean is", result.arrays["0"].numpy())
    Path("plots/first").mkdir(parents=True)
    Path("plots/first/loss.txt").write_text(Path("notes.txt").read_text())
    Path("link").symlink_to("notes.txt")
    save(
        seen=seen,
        errors=[(reply.error.code, reply.error.reason) for reply in (failed, refused)],
        after_failure=after_failure,
        run_config=context.run_config,
        drawn=np.random.rand(),
    )
"""
CLIENT = """
np.random.seed(7)

@app.query("echo")
def echo(message, context):
    return Message(message.content, reply_to=message)

@app.query()
def query(message, context):
    state = context.state.setdefault("calls", MetricRecord({"count": 0}))
    state["count"] += 1
    node = context.node_config
    seen = {"id": node["partition-id"], "of": node["num-partitions"], "calls": state["count"], "drawn": random.random()}
    seen["seeded"] = np.random.rand()
    seen["rate"] = context.run_config["optimizer.rate"]
    return Message(RecordDict({"seen": MetricRecord(seen)}), reply_to=message)

@app.query("fail")
def fail(message, context):
    if context.node_config["partition-id"]:
        return Message(Error(42, "not today"), reply_to=message)
    context.state["calls"]["count"] = 100
    raise ValueError("no such column")

@app.train()
def train(message, context):
    place = context.node_config["partition-id"] + 1
    weights = message.content["arrays"]["0"].numpy()
    return reply(message, [weights + place], num_examples=place, loss=np.float64(place), curve=[1, 2], **{"x" * 201: 1})

@app.evaluate()
def evaluate(message, context):
    return reply(message, num_examples=10, accuracy=message.content["config"]["server-round"] / 4)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_app(tmp_path_factory.mktemp("messages"), SERVER, CLIENT, {"optimizer.rate": 0.1, "name": "x"})
    (folder / "notes.txt").write_text("from the app's folder")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    options = "--set", "optimizer.rate=0.25", "--set", "flower.host=site-2"
    return {
        backend: simulate(folder, *options, sites=3, backend=backend, workspace=backend)
        for backend in ("processes", "pool", "ray")
    }


@pytest.fixture(params=["processes", "pool", "ray"])
def result(request, results):
    return results[request.param]


def test_each_node_has_its_own_config_and_state(result):
    assert result.status == COMPLETED
    seen = [(each["id"], each["of"], each["calls"], each["rate"]) for each in saved(result)["seen"]]
    assert seen == [(node, 3, calls, 0.25) for node in range(3) for calls in (1, 2)]
    assert saved(result)["run_config"] == {"optimizer.rate": 0.25, "name": "x"}


def test_random_numbers_differ_between_messages_and_not_between_backends(results):
    first, *others = map(saved, results.values())
    assert len({each["drawn"] for each in first["seen"]}) == len({each["seeded"] for each in first["seen"]}) == 6
    assert others == [first, first]


def test_an_exception_is_an_error_reply_and_a_warning_and_leaves_the_state_as_it_was(result, folder):
    words = f"ValueError: no such column ({place_in(folder, 'client', 'raise ValueError')})"
    assert saved(result)["errors"] == [[2, words], [42, "not today"]]
    assert saved(result)["after_failure"] == 3
    assert {(warning["site"], warning["message"]) for warning in result.warnings} == {
        ("site-1", f"its ClientApp failed: {words}"),
        ("site-2", "its ClientApp failed: it replied with an error"),
        ("site-2", "a file of the ServerApp is left out, since it is a symbolic link, and stays in work/server_app"),
    }


def test_the_record_has_the_rounds_and_single_numbers_but_nothing_of_a_query(result):
    rounds = result.workflows[0]["rounds"]
    assert [(entry["round"], entry["metrics"]) for entry in rounds] == [(1, {"accuracy": 0.25}), (2, {"accuracy": 0.5})]
    trained = {site: (entry["examples"], entry["metrics"]) for site, entry in rounds[0]["contributors"].items()}
    assert trained == {f"site-{place}": (place, {"loss": place}) for place in (1, 2, 3)}


def test_the_output_is_what_the_server_app_wrote_and_printed(result):
    files = result.output("flower")
    assert set(files) == {"saved.json", "plots/first/loss.txt", "server_app.log"}
    assert files["plots/first/loss.txt"].read_text() == "from the app's folder"
    assert "the mean is [4.66666667 4.66666667]" in printed(result)


def test_the_summary_shows_what_was_printed_as_plain_text_and_names_no_best_round(result):
    assert "\n  \\x1b]0;title\\x07bold\n  100%\n  the mean is [4.66666667 4.66666667]\n" in shown(result)
    assert not re.search("\x1b|best|scored", shown(result).replace(str(result.directory), ""))
    assert "INFO :      [ROUND 1/2]" in printed(result)


def test_a_timeout_and_a_ttl_end_the_wait_for_a_slow_node(tmp_path):
    server = """
    @app.main()
    def main(grid, context):
        grid.send_and_receive(to_all(grid, "query", slow=False))
        in_time = grid.send_and_receive(to_all(grid, "query", slow=True)[1:], timeout=0.1)
        content = RecordDict({"config": ConfigRecord({"slow": False})})
        (expired,) = grid.send_and_receive([Message(content, grid.get_node_ids()[1], "query", ttl=0.1)])
        with open(context.run_config["gate"], "w"):
            pass
        later = grid.send_and_receive(to_all(grid, "query", slow=False))
        save(in_time=len(in_time), code=expired.error.code, later=[reply.has_content() for reply in later])
    """
    client = """
    @app.query()
    def query(message, context):
        if message.content["config"]["slow"]:
            Path(context.run_config["gate"]).read_bytes()
        return reply(message, done=1)
    """
    os.mkfifo(gate := tmp_path / "gate")
    result = simulate(write_app(tmp_path, server, client, {"gate": str(gate)}))
    assert saved(result) == {"in_time": 0, "code": 3, "later": [True, True]}


def test_the_threads_of_a_legacy_app_have_their_nodes_work_at_the_same_time(tmp_path):
    """Each node waits for the other, so the round ends only if no message waits for another's reply."""
    server = """
    from flwr.server import ServerAppComponents, ServerConfig, strategy
    app = ServerApp(server_fn=lambda context: ServerAppComponents(strategy=strategy.FedAvg(), config=ServerConfig(2)))
    """
    client = """
    from flwr.client import NumPyClient

    class Client(NumPyClient):
        def __init__(self, context):
            self.gate, self.mode = context.run_config["gate"], "rw"[context.node_config["partition-id"]]

        def get_parameters(self, config):
            return [np.zeros(1)]

        def fit(self, parameters, config):
            open(self.gate, self.mode).close()
            return [parameters[0] + 1], 5, {"note": "text", "steps": 3}

        def evaluate(self, parameters, config):
            return float(parameters[0][0]), 7, {"accuracy": 0.5}

    app = ClientApp(lambda context: Client(context).to_client())
    """
    os.mkfifo(gate := tmp_path / "gate")
    result = simulate(write_app(tmp_path, server, client, {"gate": str(gate)}), backend="processes")
    rounds = result.workflows[0]["rounds"]
    assert [entry["metrics"] for entry in rounds] == [{"loss": 1, "accuracy": 0.5}, {"loss": 2, "accuracy": 0.5}]
    assert rounds[1]["contributors"]["site-2"]["metrics"] == {"steps": 3}


def test_nodes_share_the_modules_of_a_worker_and_may_all_have_a_large_state(tmp_path):
    server = """
    @app.main()
    def main(grid, context):
        grid.send_and_receive(to_all(grid, "query"))
        replies = [reply.content["metrics"] for reply in grid.send_and_receive(to_all(grid, "query"))]
        save(imports=len({reply["copy"] for reply in replies}), kept=[reply["kept"] for reply in replies])
    """
    client = """
    COPY = time.time_ns()
    calls = []

    @app.query()
    def query(message, context):
        calls.append(1)
        first = ArrayRecord([np.full(5000, context.node_config["partition-id"])])
        kept = context.state.setdefault("kept", first)["0"].numpy()
        return reply(message, [kept], copy=COPY, kept=int(kept[-1]))
    """
    result = simulate(write_app(tmp_path, server, client), sites=1100)
    assert saved(result)["kept"] == list(range(1100))
    assert saved(result)["imports"] <= os.cpu_count()


def test_flowers_reports_are_turned_off_before_it_is_imported():
    code = "import os, sys, ccwf.integrations.flower.running; assert 'flwr' not in sys.modules; "
    code += "print(os.environ['FLWR_TELEMETRY_ENABLED'], os.environ['FLWR_DISABLE_UPDATE_CHECK'])"
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "1", "FLWR_DISABLE_UPDATE_CHECK": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "0 1\n"


def test_on_pool_a_slow_node_holds_back_no_other_nodes_reply(tmp_path):
    server = """
    @app.main()
    def main(grid, context):
        grid.send_and_receive(to_all(grid, "query", slow=False))  # after which the pool would make large batches
        ids = set(grid.push_messages(to_all(grid, "query", slow=True)))
        while len(ids) > 1:
            ids -= {reply.metadata.reply_to_message_id for reply in grid.pull_messages(ids)}
        open(context.run_config["gate"], "w").close()
    """
    client = """
    @app.query()
    def query(message, context):
        if message.content["config"]["slow"] and context.node_config["partition-id"] == 20:
            Path(context.run_config["gate"]).read_bytes()
        return reply(message, done=1)
    """
    os.mkfifo(gate := tmp_path / "gate")
    result = simulate(write_app(tmp_path, server, client, {"gate": str(gate)}), "--cpus-per-site", "0.5", sites=40)
    assert result.status == COMPLETED
