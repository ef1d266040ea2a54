"""The AUC from the sites' histograms, against scikit-learn's on the pooled scores."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import ccwf
from ccwf.errors import ProtocolError
from ccwf.workflow.metrics import flatten
from ccwf.workflow.pooling.histograms import MAX_BINS, Histogram, _bins_of
from ccwf.workflow.pooling.parts import MAX_HISTOGRAM_BYTES, separated
from ccwf.workflow.pooling.ranks import TOLERANCE, pooled_auc

# Each turns normal numbers, which are higher for the positive class, into a kind of score.
SCORES = {
    "probabilities": lambda z, rng: expit(z),
    "logits": lambda z, rng: z * 10 ** rng.uniform(-9, 9),
    "float32 logits far from 0": lambda z, rng: (z + rng.uniform(-1e4, 1e4)).astype(np.float32),
    "near 0": lambda z, rng: expit(z - rng.uniform(10, 80)),
    "near 1": lambda z, rng: expit(z + rng.uniform(10, 36)),
    "near 0 and 1": lambda z, rng: expit(20 * z),
    "near any probability": lambda z, rng: rng.uniform(0.01, 0.99) + 1e-3 * z,
    "near any logit": lambda z, rng: rng.uniform(-30, 30) + 1e-2 * z,
    "float32 within a few steps": lambda z, rng: (rng.uniform(0.01, 0.99) + 1e-7 * z).astype(np.float32),
    "ties": lambda z, rng: expit(z).round(1),
    "constant": lambda z, rng: np.full(len(z), 0.3),
    "float16": lambda z, rng: expit(z).astype(np.float16),
}


def pooled(labels, scores, sites):
    """`sites` has each case's site."""
    aucs = [ccwf.AUC(labels[sites == site], scores[sites == site]) for site in range(sites.max() + 2)]  # one is empty
    return pooled_auc([separated(flatten({"auc": auc})[0])[1]["auc"].histogram for auc in aucs])


def cases(rng, count):
    """Labels of both classes, normal scores and sites. In half of the draws, the first site has only one class."""
    labels = rng.random(count) < rng.choice([0.005, 0.1, 0.5, 0.98])
    labels[:2] = False, True
    sites = rng.integers(rng.integers(2, 7), size=count)
    if rng.random() < 0.5:
        sites[(sites == 0) & labels] = 1
    return labels, rng.normal(size=count) + rng.uniform(0, 2) * labels + 0.3 * sites - 1, sites


@pytest.mark.parametrize("kind", SCORES)
def test_it_is_within_a_thousandth_of_scikit_learns_with_no_warning(kind):
    for seed in range(24):
        rng = np.random.default_rng([seed, *kind.encode()])
        labels, z, sites = cases(rng, (2, 5, 12, 40, 300, 3000)[seed % 6])
        scores = SCORES[kind](z, rng)
        auc = pooled(labels, scores, sites)
        assert abs(auc.value - roc_auc_score(labels, scores)) <= 0.001, seed
        assert not auc.too_coarse, seed


@pytest.mark.parametrize("kind", ["probabilities", "near 0 and 1", "near any logit"])
def test_that_holds_where_a_site_has_more_scores_than_its_histogram_may_list(kind):
    rng = np.random.default_rng(1)
    z = rng.normal(size=4 * MAX_BINS)
    labels = rng.random(len(z)) < expit(z)
    scores = SCORES[kind](z, rng)
    assert len(Histogram.of(labels, scores).bins) <= MAX_BINS
    auc = pooled(labels, scores, (rng.random(len(z)) < 0.001).astype(int))
    assert abs(auc.value - roc_auc_score(labels, scores)) <= 0.001
    assert not auc.too_coarse


def test_float64_scores_that_the_bins_cannot_tell_apart_are_never_off_in_silence():
    missed = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        labels, z, sites = cases(rng, 200)
        scores = rng.uniform(-5, 5) + 10 ** rng.uniform(-12, -5) * z
        auc = pooled(labels, scores, sites)
        is_off = abs(auc.value - roc_auc_score(labels, scores)) > TOLERANCE
        assert auc.too_coarse or not is_off, seed
        missed += is_off
    assert missed > 20


def test_a_higher_score_never_has_a_lower_bin_and_every_bin_fits_32_bits():
    sizes = np.concatenate([10.0 ** np.arange(-320, 308), 1 - 2.0 ** -np.arange(54), 0.5 + 2.0 ** -np.arange(1, 54)])
    sizes = np.concatenate([sizes, np.nextafter(sizes, math.inf), np.nextafter(sizes, 0), [math.inf]])
    bins = _bins_of(np.sort(np.concatenate([sizes, -sizes])))
    assert (np.diff(bins) >= 0).all()
    assert np.abs(bins).max() < 2**31


def test_many_large_histograms_are_made_coarser_until_a_score_fits_a_message():
    rng = np.random.default_rng(0)
    scores = rng.random(MAX_BINS)
    labels = rng.random(MAX_BINS) < scores
    _, parts = separated(flatten({"auc": [ccwf.AUC(labels, scores)] * 10})[0])
    assert sum(len(part.histogram) for part in parts.values()) <= MAX_HISTOGRAM_BYTES
    assert pooled_auc([parts["auc/9"].histogram]).value == pytest.approx(roc_auc_score(labels, scores), abs=0.001)


def test_it_takes_lists_columns_and_tensors_and_shows_none_of_them():
    import torch

    labels = [0, 1, 1, 0]
    scores = [0.125, 0.25, 0.75, 0.5]
    tensor = torch.tensor(scores, dtype=torch.bfloat16, requires_grad=True)[:, None]
    for auc in (ccwf.AUC(labels, scores), ccwf.AUC(pd.Series(labels) > 0, pd.Series(scores)), ccwf.AUC(labels, tensor)):
        numbers, parts = separated(flatten({"auc": auc})[0])
        assert numbers == {"auc": 0.75}
        assert "histogram" not in repr(ccwf.Score(4, numbers, pooled=parts))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ccwf.AUC([1, 2], [0.1, 0.2]), "must be 0 or 1"),
        (lambda: ccwf.AUC([0, math.nan], [0.1, 0.2]), "must be 0 or 1"),
        (lambda: ccwf.AUC(["0", "1"], [0.1, 0.2]), "labels of an AUC must be a number or an array"),
        (lambda: ccwf.AUC([0, 1], [0.1]), "as many labels as scores"),
        (lambda: ccwf.AUC([0, 1], np.eye(2)), "the column of the positive class"),
        (lambda: ccwf.Mean(1, -1), "0 or more"),
        (lambda: ccwf.Mean(1, math.nan), "0 or more"),
        (lambda: ccwf.Mean([1, 2, 3], [1, 2]), "one count, or one for each"),
        (lambda: ccwf.Mean(pd.Series({"a": 1, "b": 2}), pd.Series({"b": 1, "a": 2})), "different labels"),
        (lambda: ccwf.Sum(None), "must be a number or an array"),
        (lambda: ccwf.Sum({"a": 1}), "must be a number or an array"),
        (lambda: ccwf.Sum(np.zeros(10**6)), "at most 256 numbers"),
    ],
)
def test_bad_input_is_refused_where_it_is_given(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


@pytest.mark.parametrize(
    "numbers", [[], [0, 1], [32, 1, 1, 1, 0], [0, 1, -1, 1, 0], [0, 2, 1, 1, 1, 1, 1, 0, 0]], ids=str
)
def test_a_malformed_histogram_is_refused(numbers):
    with pytest.raises(ProtocolError):
        Histogram.from_bytes(np.array(numbers, "<i4").tobytes())
