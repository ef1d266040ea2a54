"""A small network for handwritten digits."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import nn

HELD_OUT = 297


@cache
def digits():
    """Read from scikit-learn's file, because importing scikit-learn takes longer than the whole run."""
    table = np.loadtxt(Path(find_spec("sklearn").origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    return table[:, :-1] / 16, table[:, -1].astype(np.int64)


def held_out():
    pixels, labels = digits()
    return pixels[:HELD_OUT], labels[:HELD_OUT]


def partition(node_config):
    """A node's rows. Later nodes have more of them, so a mean with the wrong weights gives another model."""
    index, count = node_config["partition-id"], node_config["num-partitions"]
    pixels, labels = digits()
    shares = np.cumsum([0, *range(count, 2 * count)])
    edges = HELD_OUT + shares * (len(labels) - HELD_OUT) // shares[-1]
    rows = slice(edges[index], edges[index + 1])
    return pixels[rows], labels[rows]


def network(arrays=None):
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    if arrays is not None:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


def fit(model, pixels, labels, *, epochs, batch_size, rate, seed):
    """Plain SGD, written out because the first use of `torch.optim` takes seconds."""
    pixels, labels = torch.tensor(pixels, dtype=torch.float32), torch.tensor(labels)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels), generator=generator).split(batch_size):
            model.zero_grad()
            nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= rate * weight.grad


@torch.no_grad()
def score(model, pixels, labels):
    scores, labels = model(torch.tensor(pixels, dtype=torch.float32)), torch.tensor(labels)
    loss = nn.functional.cross_entropy(scores, labels)
    return {"loss": loss.item(), "accuracy": (scores.argmax(dim=1) == labels).double().mean().item()}
