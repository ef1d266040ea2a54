"""Run Flower apps, unchanged, in Flower's own simulation and on ccwf, and compare what they write.

python -m tests.benchmarks.flower.compare [APP...] [--backend NAME]... [--keep DIR]

The apps are those of tests/frameworks/flower/apps. The exit code is 1 if a run fails or a difference is over its limit.
"""

import argparse
import json
import math
import sys
import tempfile
import tomllib
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.benchmarks.flower.engines import RunFailed, on_ccwf, on_flower
from tests.benchmarks.measure import table

APPS = Path(__file__).parents[2] / "frameworks/flower/apps"
NODES = 4


class Differences(NamedTuple):
    largest_weight: float
    rms_weight: float
    largest_metric: float


# Flower sums replies in the order of their arrival, so two of its own runs differ in their last bits.
FLOAT64 = Differences(1e-12, 1e-12, 1e-12)
FLOAT32 = Differences(1e-5, 1e-5, 1e-5)


def secagg_limits(weights=650, examples=1500):
    """How far two runs of the secagg app can be apart, since each node rounds at random.

    A node scales its weights by its examples / max-weight, and rounds each by less than a step of the quantisation. The
    server divides the sum by all examples / max-weight. So a round adds less than `error` to each weight of either run.

    Training does not widen a gap, measured as a Euclidean distance: it is gradient descent on a convex loss, at a rate
    below 2 / curvature. The curvature is at most half the largest eigenvalue of the inputs' second moments, which is
    about 11.5 and so below 4 / rate. Gaps therefore add up over the rounds, and at worst all lie in one weight.

    A loss changes by at most sqrt(2 * eigenvalue) times that distance. This also allows two images to change class.
    """
    config = tomllib.loads((APPS / "secagg/pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    step = 2 * config["clipping-range"] / config["quantization-range"]
    error = NODES * step * config["max-weight"] / examples
    rms = 2 * error * config["num-server-rounds"]
    distance = rms * math.sqrt(weights)
    return Differences(distance, rms, distance * math.sqrt(2 * 4 / config["learning-rate"]))


class Case(NamedTuple):
    folder: str
    limits: Differences
    config: dict


CASES = {
    "numpy-fedavg": Case("numpy-fedavg", FLOAT64, {}),
    "torch-fedadam": Case("torch-fedadam", FLOAT32, {}),
    "legacy": Case("legacy", FLOAT64, {}),
    "secagg": Case("secagg", secagg_limits(), {}),
    "query": Case("query", FLOAT64, {}),
    "dp": Case("dp", FLOAT64, {"noise-multiplier": 0.0}),
    "dp-server-side": Case("dp", FLOAT64, {"noise-multiplier": 0.0, "clip-at": "server"}),
}


class Mismatch(Exception):
    """A difference that no rounding explains."""


def differences(theirs, ours):
    """Both map the names of an app's files to their paths. `ours` may hold more, such as the printed text."""
    if "metrics.json" not in theirs:
        raise Mismatch("the run on Flower wrote no metrics.json")
    if missing := sorted(theirs.keys() - ours.keys()):
        raise Mismatch(f"ccwf did not return {', '.join(missing)}")
    for name in theirs:
        if name.endswith(".csv") and theirs[name].read_bytes() != ours[name].read_bytes():
            raise Mismatch(f"{name} differs")
    metrics = _gaps(*(dict(_numbers(json.loads(files["metrics.json"].read_text()))) for files in (theirs, ours)))
    weights = _gaps(_arrays(theirs["model.npz"]), _arrays(ours["model.npz"])) if "model.npz" in theirs else np.zeros(1)
    return Differences(float(weights.max()), float(np.sqrt(np.mean(weights**2))), float(metrics.max()))


def within(found, limits):
    """A difference that is not a number is beyond every limit."""
    return all(difference <= limit for difference, limit in zip(found, limits, strict=True))


def _arrays(path):
    with np.load(path) as archive:
        return dict(archive)


def _numbers(value, place=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(inner, f"{place}/{key}")
    else:
        yield place, np.asarray(value)


def _gaps(theirs, ours):
    if not theirs:
        raise Mismatch("the run on Flower gave nothing to compare")
    if unpaired := sorted(theirs.keys() ^ ours.keys()):
        raise Mismatch(f"only one run has {', '.join(unpaired)}")
    for name, one in theirs.items():
        if (one.dtype, one.shape) != ((other := ours[name]).dtype, other.shape):
            raise Mismatch(f"{name} is {one.dtype} {one.shape} on Flower, and {other.dtype} {other.shape} on ccwf")
    return np.concatenate([np.abs(theirs[name].astype(float) - ours[name]).ravel() for name in theirs])


def compare(name, backends, directory):
    """Yield a row for each backend. Its last cell is the verdict."""
    case = CASES[name]
    run = (APPS / case.folder, NODES, {"min-nodes": NODES} | case.config, directory)
    theirs = None
    for backend in backends:
        print(f"{name}, {backend}", file=sys.stderr)
        try:
            theirs = theirs or on_flower(*run)
            found = differences(theirs, on_ccwf(*run, backend))
        except (RunFailed, Mismatch) as error:
            print(f"{name}: {error}", file=sys.stderr)
            yield name, backend, "", "", "", "FAILED"
            if not theirs:
                return
        else:
            cells = [f"{difference:.2g} ({limit:.2g})" for difference, limit in zip(found, case.limits, strict=True)]
            if "model.npz" not in theirs:
                cells[:2] = "no model", ""
            yield name, backend, *cells, "same" if within(found, case.limits) else "DIFFERENT"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("apps", nargs="*", metavar="APP", help=f"{', '.join(CASES)}; by default all")
    parser.add_argument("--backend", action="append", choices=("processes", "pool", "ray"), help="by default processes")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder in which the runs and their logs stay")
    arguments = parser.parse_args()
    if unknown := set(arguments.apps) - set(CASES):
        parser.error(f"there is no app {min(unknown)!r}")
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} exists")
    rows = []
    with nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as parent:
        for name in dict.fromkeys(arguments.apps or CASES):
            (directory := Path(parent, name).absolute()).mkdir(parents=True)
            rows += compare(name, dict.fromkeys(arguments.backend or ["processes"]), directory)
    head = "app", "backend", "weights, largest difference (limit)", "weights, rms", "metrics, largest", "verdict"
    print(table([head, *rows]))
    sys.exit(any(row[-1] != "same" for row in rows))


if __name__ == "__main__":
    main()
