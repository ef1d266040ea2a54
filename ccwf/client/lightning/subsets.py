"""Noticing that a script has split its data otherwise since it started again.

A data module that calls `random_split` once, in its first `setup`, draws on the global generator. After a restart that
stands where the last round left it, so rows that were held out would be trained on, in silence.
"""

import hashlib
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ..api import init
from .kept import keep, kept

_OTHER_ROWS = (
    "the script has started again, and trains on another Subset of its data than in the last round. Unless it means "
    "to, held-out rows are now trained on: give random_split a generator of its own, newly seeded"
)


def check_subsets(trainer: Any, *, has_started_again: bool) -> None:
    """Record which rows the training's `Subset`s hold. Warn if a restart is the first thing to change them."""
    datasets = [getattr(loader, "dataset", None) for loader in trainer.fit_loop._combined_loader.flattened]
    rows = [np.asarray(dataset.indices, np.int64).tobytes() for dataset in datasets if isinstance(dataset, Subset)]
    digest = hashlib.sha256(b"".join(rows)).digest()
    last = kept("subsets") or {"digest": digest, "vary": False}
    changed = digest != last["digest"]
    if changed and has_started_again and not last["vary"]:
        init().warn(_OTHER_ROWS)
    keep("subsets", {"digest": digest, "vary": last["vary"] or changed})
