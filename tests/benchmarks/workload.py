"""The benchmark's jobs. Training is next to free, so a round's time is the engine's own.

Site k adds k to every weight and counts k examples. When a model arrives, site 1 notes the time and the model's first
and last weight, which is how both engines' rounds are timed and their arithmetic is checked. Those two start at
0, and the others in a pattern that shows a misplaced chunk in the final model.
"""

import inspect
import json
import textwrap
from pathlib import Path

import numpy as np

COMMON = "nvflare.app_common"
NET = """
    import torch
    from pattern import pattern


    class Blocks(torch.nn.Module):
        def __init__(self, count, size):
            super().__init__()
            for index in range(count):
                self.register_parameter(f"block{index:03}", torch.nn.Parameter(torch.from_numpy(pattern(index, size))))
"""
SCRIPT = """
    import json
    import sys
    import time

    import nvflare.client as client

    client.init()
    rank = int(client.get_site_name().removeprefix("site-"))
    while client.is_running() and (task := client.receive()):
        if rank == 1:
            ends = [float(task.params[min(task.params)][0]), float(task.params[max(task.params)][-1])]
            with open(sys.argv[1], "a") as notes:
                notes.write(json.dumps([time.time(), *ends]) + "\\n")  # NVFlare turns `print` into logging
        update = client.FLModel(params={name: value + rank for name, value in task.params.items()})
        update.meta["NUM_STEPS_CURRENT_ROUND"] = rank
        client.send(update)
        del task, update
"""
FUNCTIONS = """
    import json
    import time

    from pattern import pattern

    import ccwf


    def initial_model(ctx):
        return {f"block{i:05}": pattern(i, ctx.params["size"]) for i in range(ctx.params["count"])}


    def train(weights, ctx):
        rank = ctx.sites.index(ctx.site) + 1
        if rank == 1:
            ends = [float(weights[min(weights)][0]), float(weights[max(weights)][-1])]
            with open(ctx.params["notes"], "a") as notes:
                print(json.dumps([time.time(), *ends]), file=notes)
        for value in weights.values():
            value += rank
        return ccwf.Result(weights=weights, examples=rank)
"""


def pattern(index, size):
    values = np.resize(np.roll(np.arange(251, dtype=np.float32), index), size)
    values[[0, -1]] = 0
    return values


PATTERN = f"import numpy as np\n\n\n{inspect.getsource(pattern)}"


def check_model(weights, added):
    assert weights
    for index, name in enumerate(sorted(weights)):
        error = np.abs(weights[name] - pattern(index, weights[name].size) - added).max()
        assert error < 0.01 + 1e-5 * added, f"{name} is off by {error}"


def growth(workflow, sites):
    """What a round adds to every weight."""
    ranks = range(1, sites + 1)
    return sum(ranks) if workflow == "cyclic" else sum(rank * rank for rank in ranks) / sum(ranks)


def shape(mib, count=None):
    count = count or (64 if mib >= 1 else 2)
    return {"count": count, "size": max(int(mib * 2**20 / 4 / count), 1)}


def write_numpy_job(folder, notes, workflow, mib, rounds, count=None, **arguments):
    job = {
        "name": "bench",
        "model": "task:initial_model",
        "executor": {"module": "task"},
        "params": shape(mib, count) | {"notes": str(notes)},
        "workflows": [{"use": workflow, "num_rounds": rounds} | arguments],
    }
    return _write(folder, {"job.yaml": job, "task.py": FUNCTIONS, "pattern.py": PATTERN})


def write_nvflare_job(folder, notes, workflow, mib, rounds, sites, tuned):
    """`tuned` has NVFlare poll faster, take all updates at once and skip its garbage collections."""
    swarm, kind = workflow == "swarm", f"{COMMON}.ccwf.{workflow.title()}"
    server = {"num_rounds": rounds, "starting_client": "site-1", "start_task_timeout": 300}
    client = {"learn_task_ack_timeout": 600, "final_result_ack_timeout": 600}
    model = {"path": "net.Blocks", "args": shape(mib)}
    parts = {
        "persistor": _part(
            "nvflare.app_opt.pt.file_model_persistor.PTFileModelPersistor", model=model, allow_numpy_conversion=False
        ),
        "shareable_generator": _part(
            f"{COMMON}.ccwf.comps.simple_model_shareable_generator.SimpleModelShareableGenerator"
        ),
    }
    if swarm:
        client["min_responses_required"] = sites
        aggregator = f"{COMMON}.aggregators.intime_accumulate_model_aggregator.InTimeAccumulateWeightedAggregator"
        parts["aggregator"] = _part(aggregator, expected_data_kind="WEIGHTS")
    if tuned:
        server.update(task_check_period=0.05, job_status_check_interval=0.05)
        client.update(learn_task_check_interval=0.01)
    if tuned and swarm:
        client.update(request_to_submit_result_interval=0.01, max_concurrent_submissions=sites, memory_gc_rounds=0)
    trainer = _part(
        f"{COMMON}.executors.client_api_executor.ClientAPIExecutor",
        execution_mode="in_process",
        task_script_path="train.py",
        task_script_args=str(notes),
        params_exchange_format="pytorch",
        server_expected_format="pytorch",
    )
    executors = {f"{workflow}_*": _part(f"{kind}ClientController", **client), "train": trainer}
    return _write(
        folder,
        {
            "meta.json": {"name": "bench", "min_clients": sites, "deploy_map": {"app": ["@ALL"]}, "resource_spec": {}},
            "app/config/config_fed_server.json": {
                "format_version": 2,
                "workflows": [{"id": workflow} | _part(f"{kind}ServerController", **server)],
            },
            "app/config/config_fed_client.json": {
                "format_version": 2,
                "executors": [{"tasks": [task], "executor": executor} for task, executor in executors.items()],
                "components": [{"id": name} | part for name, part in parts.items()],
            },
            "app/custom/net.py": NET,
            "app/custom/pattern.py": PATTERN,
            "app/custom/train.py": SCRIPT,
        },
    )


def _part(path, **args):
    return {"path": path, "args": args}


def _write(folder, files):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content) if isinstance(content, str) else json.dumps(content, indent=1))
    return Path(folder)
