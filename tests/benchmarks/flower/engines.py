"""Running a Flower app's folder, unchanged, on either engine. Each run gives the files that its ServerApp wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ccwf
from tests.benchmarks.flower.environment import flower_python
from tests.benchmarks.measure import TIME_LIMIT
from tests.end_to_end.harness import CCWF, started
from tests.support.offline import offline


class RunFailed(Exception):
    pass


def on_flower(app, nodes, config, directory):
    """Flower's environment comes first. The app's own libraries, such as PyTorch, are those that ccwf runs it with."""
    python = flower_python()
    theirs = python.parents[1].glob("lib/python*/site-packages")
    ours = [folder for folder in sys.path if Path(folder).name == "site-packages"]
    libraries = os.pathsep.join(map(str, [*theirs, *ours]))
    script = Path(__file__).with_name("simulate_app.py")
    (folder := directory / "flower").mkdir()
    _run([f"PYTHONPATH={libraries}", python, "-P", script, app, nodes, json.dumps(config)], folder)
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


def on_ccwf(app, nodes, config, directory, backend):
    (folder := directory / backend).mkdir()
    settings = [word for key, value in config.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    _run([CCWF, "simulate", app, "-n", nodes, "--backend", backend, "--workspace", "run", *settings], folder)
    return ccwf.JobResult.load(folder / "run").output("flower")


def _run(command, folder):
    output = folder.with_suffix(".log")
    with output.open("w") as log, offline() as (program, *words):
        words += ["env", "PYTHONDONTWRITEBYTECODE=1", *command]
        with started(*words, program=program, cwd=folder, stdout=log, stderr=log) as running:
            try:
                fault = running.wait(TIME_LIMIT) and f"ended with exit code {running.returncode}"
            except subprocess.TimeoutExpired:
                fault = f"took over {TIME_LIMIT} s"
    if fault:
        raise RunFailed(f"the run on {folder.name} {fault}:\n{output.read_text()[-3000:]}")
