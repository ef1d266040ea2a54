"""Run an app's folder in Flower's own simulation: python simulate_app.py APP NODES RUN_CONFIG_AS_JSON

It runs in Flower's environment, and makes the call that `flwr run` ends in. That command would also start a SuperLink
that outlives it, and install the app's dependencies.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.common.config import get_fused_config_from_dir, get_project_config
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.simulation.run_simulation import _run_simulation
from flwr.supercore.constant import NOOP_FEDERATION_ID
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supercore.telemetry import EventType


def simulate(app, nodes, overrides):
    run = Run.create_empty(run_id=1)
    run.primary_task_id, run.federation_id, run.override_config = 1, NOOP_FEDERATION_ID, overrides
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run.run_id, SUPERLINK_NODE_ID
    components = get_project_config(app)["tool"]["flwr"]["app"]["components"]
    config = get_fused_config_from_dir(app, overrides)
    _run_simulation(
        num_supernodes=nodes,
        exit_event=EventType.PYTHON_API_RUN_SIMULATION_LEAVE,
        backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}},  # by default, half of the cores idle
        server_app_attr=components["serverapp"],
        client_app_attr=components["clientapp"],
        server_app_context=Context(run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), config),
        app_dir=str(app),
        run=run,
        is_app=True,
    )


if __name__ == "__main__":
    try:
        simulate(Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # the ServerApp's thread may still wait for replies, and Python would wait for it
