"""This site's rows as arrays, and the scaling of the features, which all sites share as a part of the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import ccwf

Array = NDArray[Any]
MIN_ROWS = 5  # the means of fewer rows would say too much about each of them
VALIDATION_SHARE = 0.2  # of train.csv


def site_rows(ctx: ccwf.Context, part: str) -> tuple[Array, Array]:
    """The unscaled features of this site's "train", "validation" or "test" rows, and each one's position in `classes`.

    The validation rows are drawn from train.csv by the job's seed, so they are the same in every task.
    """
    if part not in ("train", "validation"):
        return file_rows(ctx, part)
    x, y = file_rows(ctx, "train")
    held_out = np.random.default_rng(ctx.job_seed).permutation(len(y)) < int(VALIDATION_SHARE * len(y))
    chosen = held_out if part == "validation" else ~held_out
    return x[chosen], y[chosen]


def scoring_rows(ctx: ccwf.Context) -> tuple[Array, Array]:
    """The rows that the current workflow scores models on, which the param `split` names."""
    return site_rows(ctx, ctx.params.get("split", "validation"))


def file_rows(ctx: ccwf.Context, part: str) -> tuple[Array, Array]:
    """The features and classes of all rows in train.csv or test.csv."""
    if part not in ctx.cache:  # the cache may be empty at any task
        features = [str(name) for name in ctx.params["features"]]
        label = ctx.params["label"]
        if label in features:
            raise ValueError("the label must not be one of the features")
        table = ctx.table(
            f"{{data}}/{part}.csv",
            columns={**dict.fromkeys(features, float), label: ctx.params["classes"]},
            complete=True,
            invent=lambda: invented(ctx, features, part),
        )
        ctx.cache[part] = table[features].to_numpy(float), table[label].cat.codes.to_numpy(int)
    x, y = ctx.cache[part]
    return x, y


def initial_moments(ctx: ccwf.Context) -> Array:
    """The model's tensor `moments`: over the sites, the sums of 1, of each feature's mean, and of its mean square."""
    return np.zeros((3, len(ctx.params["features"])))


def training_rows(weights: ccwf.Weights, ctx: ccwf.Context) -> tuple[Array, Array, Array]:
    """The scaled features, the classes, and the `moments` for the update. A site adds its own in the first round.

    Only the ratios of the moments count, so scaling works whether the model is averaged or passed from site to site.
    """
    x, y = site_rows(ctx, "train")
    moments = weights["moments"]
    if len(y) == 0:
        return x, y, moments
    if ctx.round > 0 and moments[0].all():
        return scaled(x, weights), y, moments
    all_x, _ = file_rows(ctx, "train")
    with_own = moments + np.stack([np.ones(x.shape[1]), all_x.mean(axis=0), (all_x**2).mean(axis=0)])
    return scaled(x, {"moments": with_own}), y, with_own if len(all_x) >= MIN_ROWS else moments


def scaled(x: Array, model: Mapping[str, Array]) -> Array:
    """Features as the model takes them: less their mean, over their standard deviation."""
    count, total, squares = model["moments"]
    if not count.all():
        raise ValueError(f"the features cannot be scaled: no site had {MIN_ROWS} training rows in the first round")
    mean = total / count
    variance = squares / count - mean**2
    varies = variance > 1e-13 * mean**2  # a smaller variance is a rounding error
    return np.asarray((x - mean) / np.sqrt(np.where(varies, variance, 1)))


def invented(ctx: ccwf.Context, features: list[str], part: str) -> pd.DataFrame:
    """For a simulation without data: points around one centre for each class, in proportions of the site's own."""
    classes = ctx.params["classes"]
    shared = np.random.default_rng(ctx.job_seed)
    centres = shared.normal(size=(len(classes), len(features)))
    centres = 1.5 * (centres - centres.mean(axis=0)) / centres.std(axis=0)
    units = shared.uniform(1, 30, len(features))
    own = np.random.default_rng([ctx.job_seed, part == "train", *ctx.site.encode()])
    shares = np.random.default_rng([ctx.job_seed, *ctx.site.encode()]).dirichlet(np.full(len(classes), 2))
    y = own.choice(len(classes), 200 if part == "train" else 50, p=shares)
    x = units * (8 + centres[y] + own.normal(scale=1.5, size=(len(y), len(features))))
    return pd.DataFrame(x, columns=features).assign(**{ctx.params["label"]: pd.Categorical.from_codes(y, classes)})
