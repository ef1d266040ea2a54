"""The floor of a study: which counts are too small to show, and which others would give them away."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Counts: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

WITHHELD = -1


def is_small(counts: Counts, floor: int) -> Mask:
    return np.asarray((counts > 0) & (counts < floor))


def hidden_so_far(counts: Counts, hidden: Mask, order: Counts) -> Counts:
    """Entry k of the last axis: the sum of the hidden cells, if the first k cells of `order` are hidden as well."""
    further = np.take_along_axis(np.where(hidden, 0, counts), order, axis=-1)
    running: Counts = np.cumsum(further, axis=-1) - further + np.where(hidden, counts, 0).sum(axis=-1, keepdims=True)
    return running


def with_cover(hidden: Mask, order: Counts, is_exposed: Mask) -> Mask:
    """Hide further cells, in `order`, until the hidden ones add up to no small count.

    `is_exposed` says which entries of `hidden_so_far` are small.
    """
    cover = np.zeros_like(hidden)
    np.put_along_axis(cover, order, np.logical_and.accumulate(is_exposed, axis=-1), axis=-1)
    return hidden | cover


def hidden_among_totals(totals: Counts, floor: int) -> Mask:
    """The small cells, and the smallest others that it takes to cover them. A zero would cover nothing."""
    hidden = is_small(totals, floor)
    order = np.argsort(totals, axis=-1, kind="stable")
    return with_cover(hidden, order, is_small(hidden_so_far(totals, hidden, order), floor)) & (totals > 0)


def shown(totals: Counts) -> Any:
    """The counts as Python's numbers, in nested lists, with None for each that is withheld."""
    return np.where(totals == WITHHELD, None, totals.astype(object)).tolist()  # type: ignore[call-overload]
