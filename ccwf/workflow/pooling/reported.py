"""The pooled metrics as a job's code makes them. Their errors quote no data, and so may leave a site."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import shareable
from ..metrics import MAX_ITEMS
from .histograms import MAX_COUNT, Histogram
from .parts import Part, Pooled, PooledNumber


class Sum(Pooled):
    """A metric that adds up over the sites, such as a count of events or a confusion matrix."""

    def __init__(self, value: Any) -> None:
        values = _floats(value, "the value of a Sum")
        self._numbers = _labelled(value, _with_parts(values, np.ones(values.shape), "sum"))


class Mean(Pooled):
    """A metric that is averaged over the sites by a `count` of its own, such as the scans that show one organ.

    Where the count is 0 the site has no such case, and its value is ignored.
    """

    def __init__(self, value: Any, count: Any) -> None:
        counts = _floats(count, "the count of a Mean")
        values = _floats(value, "the value of a Mean")
        if counts.size == 1:
            counts = np.full(values.shape, counts.item())
        if counts.shape != values.shape:
            raise shareable(ValueError("a Mean takes one count, or one for each of its values"))
        if _has_labels(value) and _has_labels(count) and not value.index.equals(count.index):
            raise shareable(ValueError("the values and the counts of a Mean have different labels"))
        if not ((counts >= 0) & (counts <= 2**53)).all():
            raise shareable(ValueError("the count of a Mean must be a finite number of 0 or more"))
        self._numbers = _labelled(value, _with_parts(np.where(counts > 0, values, math.nan), counts, "mean"))


class AUC(Pooled):
    """The area under the ROC curve of all sites' scores together, which is not the mean of the sites' areas.

    `labels` are 0 or 1. `scores` are probabilities, logits or any other numbers that are higher for the label 1.
    """

    def __init__(self, labels: Any, scores: Any) -> None:
        classes = np.atleast_1d(_floats(labels, "the labels of an AUC").squeeze())
        values = np.atleast_1d(_floats(scores, "the scores of an AUC").squeeze())
        if classes.ndim > 1 or values.ndim > 1:
            advice = "Give the column of the positive class, a dict with an AUC for each class, or flattened voxels"
            raise shareable(ValueError(f"an AUC takes one label and one score for each case. {advice}"))
        if len(classes) != len(values) or len(values) > MAX_COUNT:
            raise shareable(ValueError(f"an AUC takes as many labels as scores, and at most {MAX_COUNT:,}"))
        if not np.isin(classes, (0, 1)).all():
            raise shareable(ValueError("the labels of an AUC must be 0 or 1. For others, pass labels == positive"))
        if np.isnan(values).any():  # the model has broken here, so the site is left out as for any other NaN
            self._numbers = math.nan
        else:
            histogram = Histogram.of(classes == 1, values)
            self._numbers = PooledNumber(histogram.auc(), Part("auc", float(len(values)), histogram.to_bytes()))


def _floats(value: Any, what: str) -> NDArray[np.float64]:
    """A number, or any framework's array on any device, as NumPy's."""
    try:
        plain = value.detach().cpu().double() if hasattr(value, "detach") else value  # PyTorch
        if plain is not None and np.asarray(plain).dtype.kind not in "USc":
            return np.asarray(plain, np.float64)
    except (TypeError, ValueError, OverflowError):
        pass
    raise shareable(TypeError(f"{what} must be a number or an array of numbers, not this {type(value).__name__}"))


def _with_parts(values: NDArray[np.float64], counts: NDArray[np.float64], kind: Any) -> Any:
    """`values` as a number that has its part, or as nested lists of such.

    An array of one stays a list, unlike in a plain metric. So `np.bincount` at a site that has only class 0 adds up
    with that of the others.
    """
    if values.size > MAX_ITEMS:
        raise shareable(ValueError(f"a Sum or a Mean holds at most {MAX_ITEMS} numbers"))
    if values.ndim == 0:
        return PooledNumber(float(values), Part(kind, float(counts)))
    return [_with_parts(value, count, kind) for value, count in zip(values, counts, strict=True)]


def _has_labels(value: Any) -> bool:
    return hasattr(value, "to_dict") and value.ndim > 0


def _labelled(value: Any, numbers: Any) -> Any:
    """Give `numbers` the labels of `value` if that is from pandas. Sites may list the same labels in other orders."""
    if not _has_labels(value):
        return numbers
    if value.ndim > 1:
        raise shareable(TypeError("a Sum or a Mean takes one column of a DataFrame. Make a dict of them"))
    if not value.index.is_unique:
        raise shareable(ValueError("the labels of a Sum or a Mean must all differ"))
    return dict(zip(value.index, numbers, strict=True))
