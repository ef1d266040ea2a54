"""Export jobs with NVFlare's own API, run each on both engines, and compare what they end with.

python -m tests.benchmarks.compare [CASE...] [--keep DIR]
"""

import argparse
import json
import os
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
SITES = "site-1,site-2"
TOLERANCE = 8 * float(np.finfo(np.float32).eps)  # of a tensor's largest magnitude
LAST_MODELS = ("FL_global_model.pt", "last_global_model.npy")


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
    """Only the last global model's: see "What differs" in docs/nvflare.md for the sites' own."""
    tables = [json.loads(path.read_text()) for path in (directory / "nvflare").rglob("cross_val_results.json")]
    if not any(tables):
        return ""
    ours = json.loads((directory / "ccwf" / "cross_site_val" / "cross_val_results.json").read_text())
    for site, row in next(filter(None, tables)).items():
        for model, metrics in row.items():
            if model not in ours[site] or metrics.keys() != ours[site][model].keys():
                raise Mismatch(f"{site} scored {model} with {metrics} on NVFlare, and ccwf has {ours[site]}")
            comparable = model.startswith(("GLOBAL_FL_", "GLOBAL_last_")) and "loss" in metrics
            if comparable and not np.isclose(metrics["loss"], ours[site][model]["loss"], rtol=1e-5):
                raise Mismatch(f"{site} scored {model} with {metrics} on NVFlare and {ours[site][model]} on ccwf")
    return ", cross-site scores match"


def compare(env, job, directory):
    directory.mkdir(exist_ok=True)
    theirs = run_nvflare(env, job, directory)
    command = [sys.executable, "-m", "ccwf", "simulate", job, "--sites", SITES, "-w", directory / "ccwf"]
    ours = run(command, directory / "ccwf.log")
    error = weight_error(last_model(directory / "nvflare"), last_model(directory / "ccwf"))
    return f"weights differ by {error:.1e}{compare_scores(directory)} (NVFlare {theirs:.0f} s, ccwf {ours:.0f} s)"


def main(cases, work):
    env, jobs = nvflare_env.ensure(), work / "jobs"
    if not jobs.exists():
        sources = shutil.copytree(SOURCES, work / "sources", dirs_exist_ok=True)
        run([env / "bin" / "python", "export.py", work / "exporting"], work / "export.log", cwd=sources)
        (work / "exporting").rename(jobs)
    known = sorted(path.name for path in jobs.iterdir())
    if unknown := sorted(set(cases) - set(known)):
        sys.exit(f"there is no case {unknown[0]!r}. The cases are {', '.join(known)}.")
    failures = 0
    for case in cases or known:
        try:
            outcome = compare(env, jobs / case, work / case)
        except (Mismatch, subprocess.TimeoutExpired) as error:
            outcome, failures = f"FAILED: {error}", failures + 1
        print(f"{case:32} {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep jobs and runs here, and reuse NVFlare's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(arguments.cases, (arguments.keep or Path(temporary)).resolve()))
