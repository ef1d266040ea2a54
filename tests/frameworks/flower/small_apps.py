"""Writing a Flower app of a few lines, and simulating it."""

import json
from textwrap import dedent

import ccwf
from tests.end_to_end.harness import started

IMPORTS = """\
import json, os, random, threading, time
from pathlib import Path
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
"""
SERVER = """\
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
app = ServerApp()

def to_all(grid, kind, **config):
    return [Message(RecordDict({"config": ConfigRecord(config)}), node, kind) for node in grid.get_node_ids()]

def save(**values):
    Path("saved.json").write_text(json.dumps(values))
"""
CLIENT = """\
from flwr.clientapp import ClientApp
app = ClientApp()

def reply(message, arrays=None, **metrics):
    records = {"metrics": MetricRecord({name.replace("_", "-"): value for name, value in metrics.items()})}
    return Message(RecordDict(records | ({"arrays": ArrayRecord(arrays)} if arrays else {})), reply_to=message)
"""


def write_app(parent, server, client, config=None):
    folder = parent / "app"
    (folder / "small").mkdir(parents=True)
    (folder / "small/__init__.py").touch()
    (folder / "small/server.py").write_text(IMPORTS + SERVER + dedent(server))
    (folder / "small/client.py").write_text(IMPORTS + CLIENT + dedent(client))
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "small"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "tests"\n'
        '[tool.flwr.app.components]\nserverapp = "small.server:app"\nclientapp = "small.client:app"\n'
        "[tool.flwr.app.config]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in (config or {}).items())
    )
    return folder


def simulate(folder, *options, sites=2, backend="pool", code=0, workspace="run"):
    """What the command prints is kept beside the workspace. Only the app's own text there may have a traceback."""
    arguments = folder, "-n", str(sites), "--backend", backend, "-w", folder.parent / workspace, *options
    with started("simulate", *arguments) as command:
        command.finish()
    output = f"{command.out}\n{command.err}"
    assert command.returncode == code, output
    assert "\nTraceback" not in f"\n{output}", output
    (folder.parent / f"{workspace}.txt").write_text(output)
    return ccwf.JobResult.load(folder.parent / workspace)


def saved(result):
    return json.loads(result.output("flower")["saved.json"].read_text())


def printed(result):
    return result.output("flower")["server_app.log"].read_text()


def shown(result):
    return result.directory.with_suffix(".txt").read_text()


def place_in(folder, half, text):
    """The file and the line of `text`, as an error gives them."""
    lines = (folder / "small" / f"{half}.py").read_text().splitlines()
    return f"small/{half}.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"
