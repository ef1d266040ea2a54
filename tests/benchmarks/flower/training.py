"""The model and the training that both engines run in secure_round.py. It imports neither of them."""

import json
import time
from pathlib import Path

import numpy as np

WEIGHT_SPREAD = 0.05
CHANGE_SPREAD = 0.001


def first_model(size):
    return _drawn(0, size, WEIGHT_SPREAD)


def update_of(rank, model):
    """Return the weights and the number of examples of the site with this rank, which counts from 1."""
    return model.astype(np.float32, copy=False) + _drawn(rank, model.size, CHANGE_SPREAD), 100 * rank


def train(rank, model, notes):
    """Like `update_of`. The first site also notes the time, and saves the model that the first round has made."""
    if rank == 1:
        notes = Path(notes)
        with notes.open("a") as file:
            print(json.dumps([time.time()]), file=file)
        if len(notes.read_text().splitlines()) == 2:
            np.save(notes.with_suffix(".npy"), model)
    return update_of(rank, model)


def _drawn(seed, size, spread):
    values = np.random.default_rng(seed).standard_normal(size, dtype=np.float32)
    values *= spread
    return values
