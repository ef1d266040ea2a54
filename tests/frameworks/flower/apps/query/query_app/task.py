"""The handwritten digits, shared out among the nodes."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np


@cache
def digits():
    """Read from scikit-learn's file, because importing scikit-learn takes longer than the whole run."""
    table = np.loadtxt(Path(find_spec("sklearn").origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    return table[:, :-1] / 16, table[:, -1].astype(np.int64)


def partition(node_config):
    """Return the mean darkness and the label of each of a node's images."""
    pixels, labels = digits()
    rows = slice(node_config["partition-id"], None, node_config["num-partitions"])
    return pixels[rows].mean(axis=1), labels[rows]
