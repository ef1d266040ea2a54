"""Run NVFlare's jobs on both engines, and compare what they end with.

python -m tests.benchmarks.compare [CASE...] [--keep DIR]

A case is a job that export.py makes with the newest NVFlare's own API, or a job folder cases/RELEASE/CASE.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from tests.benchmarks import nvflare_env

SOURCES = Path(__file__).parents[1] / "integrations" / "nvflare" / "exported"
FOLDERS = SOURCES.with_name("cases")
SITES = "site-1,site-2"
TOLERANCE = 8 * float(np.finfo(np.float32).eps)  # of a tensor's largest magnitude
LAST_MODELS = ("FL_global_model.pt", "last_global_model.npy")
NEW_BEST = re.compile(r"new best validation metric at round (\d+): (?:\w+\()?([-+.\de]+)")


class Mismatch(Exception):
    pass


def run(command, log, **options):
    began = time.monotonic()
    with log.open("w") as file:
        done = subprocess.run(list(map(str, command)), stdout=file, stderr=subprocess.STDOUT, timeout=900, **options)
    if done.returncode:
        raise Mismatch(f"{log.stem} exited with {done.returncode}:\n{log.read_text()[-2000:]}")
    return time.monotonic() - began


def run_nvflare(env, job, directory):
    """A run that `--keep` has kept is not repeated."""
    stamp, workspace = directory / "nvflare.seconds", directory / "nvflare"
    if not stamp.exists():
        command = [env / "bin" / "nvflare", "simulator", job, "-w", workspace, "-c", SITES, "-t", 2]
        variables = os.environ | {"PATH": f"{env / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        seconds = run(command, directory / "nvflare.log", cwd=directory, env=variables)
        last_model(workspace)  # the simulator exits with 0 after some failures
        stamp.write_text(str(seconds))
    return float(stamp.read_text())


def last_model(workspace):
    """The newest file, as a site that aggregated an earlier round may have kept that round's."""
    paths = [path for name in LAST_MODELS for path in workspace.rglob(name)]
    if not paths:
        raise Mismatch(f"{workspace} holds no final model")
    path = max(paths, key=lambda path: path.stat().st_mtime)
    if path.suffix == ".npy":
        return {"numpy_key": np.load(path)}
    return {name: np.asarray(tensor) for name, tensor in torch.load(path, weights_only=True)["model"].items()}


def weight_error(theirs, ours):
    if {name: array.shape for name, array in theirs.items()} != {name: array.shape for name, array in ours.items()}:
        raise Mismatch(f"the tensors differ: {sorted(theirs)} and {sorted(ours)}")
    error = max(np.abs(ours[name] - array).max() / (np.abs(array).max() or 1) for name, array in theirs.items())
    if not error <= TOLERANCE:
        raise Mismatch(f"the weights differ by {error:.1e} of their magnitude")
    return error


def compare_scores(directory):
    """Under a client-controlled evaluation, only the last global model's, as docs/how-to/nvflare.md says."""
    tables = [json.loads(path.read_text()) for path in (directory / "nvflare").rglob("cross_val_results.json")]
    if not any(tables):
        return ""
    ours = json.loads((directory / "ccwf" / "cross_site_val" / "cross_val_results.json").read_text())
    for site, row in next(filter(None, tables)).items():
        server_controlled = not any(model.startswith("GLOBAL_") for model in row)
        for model, metrics in row.items():
            if model not in ours[site] or metrics.keys() != ours[site][model].keys():
                raise Mismatch(f"{site} scored {model} with {metrics} on NVFlare, and ccwf has {ours[site]}")
            comparable = (server_controlled or model.startswith(("GLOBAL_FL_", "GLOBAL_last_"))) and "loss" in metrics
            if comparable and not np.isclose(metrics["loss"], ours[site][model]["loss"], rtol=1e-5):
                raise Mismatch(f"{site} scored {model} with {metrics} on NVFlare and {ours[site][model]} on ccwf")
    return ", cross-site scores match"


def compare_best(directory):
    """NVFlare's selectors log the round that scored a model, which is the round after the one that made it."""
    logs = "".join(path.read_text() for path in (directory / "nvflare").rglob("log.txt"))
    scored = [(float(score), -int(number)) for number, score in NEW_BEST.findall(logs)]
    if not scored:
        return ""
    theirs = -max(scored)[1] - 1  # in a swarm each site has a selector. The highest score wins, and then the earliest
    workflows = json.loads((directory / "ccwf" / "result.json").read_text())["workflows"]
    ours = next((workflow["best"]["round"] for workflow in workflows if workflow.get("best")), None)
    if ours != theirs:
        raise Mismatch(f"the best model is that of round {theirs} on NVFlare, and of round {ours} on ccwf")
    return f", the best round is {ours} on both"


def compare(env, job, directory):
    directory.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(directory / "ccwf", ignore_errors=True)
    theirs = run_nvflare(env, job, directory)
    command = [sys.executable, "-m", "ccwf", "simulate", job, "--sites", SITES, "-w", directory / "ccwf"]
    ours = run(command, directory / "ccwf.log")
    error = weight_error(last_model(directory / "nvflare"), last_model(directory / "ccwf"))
    agreements = compare_best(directory) + compare_scores(directory)
    return f"weights differ by {error:.1e}{agreements} (NVFlare {theirs:.0f} s, ccwf {ours:.0f} s)"


def exported_jobs(work):
    jobs = work / "jobs"
    if not jobs.exists():
        python = nvflare_env.ensure() / "bin" / "python"
        sources = shutil.copytree(SOURCES, work / "sources", dirs_exist_ok=True)
        run([python, "export.py", work / "exporting"], work / "export.log", cwd=sources)
        (work / "exporting").rename(jobs)
    return sorted(jobs.iterdir())


def main(cases, work):
    """A folder with no meta file is no case, so that cases can share code."""
    known = {meta.parent.name: (meta.parents[1].name, meta.parent) for meta in sorted(FOLDERS.glob("*/*/meta.*"))}
    if not cases or set(cases) - set(known):
        known |= {job.name: (nvflare_env.NEWEST, job) for job in exported_jobs(work)}
    if unknown := sorted(set(cases) - set(known)):
        sys.exit(f"there is no case {unknown[0]!r}. The cases are {', '.join(known)}.")
    failures = 0
    for case in cases or known:
        release, job = known[case]
        try:
            outcome = compare(nvflare_env.ensure(release), job, work / case)
        except (Mismatch, subprocess.TimeoutExpired) as error:
            outcome, failures = f"FAILED: {error}", failures + 1
        print(f"{case:32} {release}  {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep jobs and runs here, and reuse NVFlare's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(arguments.cases, (arguments.keep or Path(temporary)).resolve()))
