"""Heart disease at four hospitals: logistic regression, on records prepared as in the FLamby benchmark."""

import numpy as np
from numpy.typing import NDArray

import ccwf

Floats = NDArray[np.float64]

# The files have no header, and these are the data set's own names for the columns.
HEADER = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
FORMAT = {"header": HEADER.split(","), "missing": ["?"], "separator": ",", "decimal": ".", "skip": 0}
# slope, ca and thal go unused: three of the hospitals seldom recorded them.
NUMERIC = ["age", "sex", "trestbps", "chol", "fbs", "thalach", "exang", "oldpeak"]
LEVELS = {"cp": (1, 2, 3, 4), "restecg": (0, 1, 2)}  # chest pain type, resting ECG
DIAGNOSIS = "num"
FEATURES = 13
TRAIN_FRACTION = 0.66
VALIDATION_FRACTION = 0.2  # of the training part


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    return {"weight": np.zeros(FEATURES), "bias": np.zeros(1)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx)["train"]
    rng = np.random.default_rng(ctx.seed)
    lr = ctx.params["lr"]
    batch_size = ctx.params["batch_size"]
    importance = np.where(y == 1, ctx.params["positive_weight"], 1)
    weight = weights["weight"]
    bias = weights["bias"]
    for _ in range(ctx.params["epochs"]):
        for batch in np.split(rng.permutation(len(y)), range(batch_size, len(y), batch_size)):
            error = importance[batch] * (sigmoid(x[batch] @ weight + bias) - y[batch])
            weight = weight - lr * error @ x[batch] / len(batch)
            bias = bias - lr * error.mean()
    logits = x @ weight + bias
    loss = np.mean(importance * (np.logaddexp(0, logits) - y * logits))
    return ccwf.Result(weights={"weight": weight, "bias": bias}, examples=len(y), metrics={"loss": float(loss)})


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx)[ctx.params["split"]]
    if len(y) == 0:
        return ccwf.Result(examples=0)
    logits = x @ weights["weight"] + weights["bias"]
    ill = y == 1
    metrics = {
        "accuracy": np.mean((logits > 0) == ill),
        "auc": ccwf.AUC(y, logits),  # of all hospitals' patients together, though one may have no healthy patient
        "sensitivity": ccwf.Mean(np.sum(logits[ill] > 0) / max(ill.sum(), 1), count=ill.sum()),
    }
    return ccwf.Result(examples=len(y), metrics=metrics)


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))  # this form cannot overflow


def site_data(ctx: ccwf.Context) -> dict[str, tuple[Floats, Floats]]:
    """This hospital's "train", "validation" and "test" parts."""
    if "data" not in ctx.cache:  # the cache may be empty at any task
        parts = load(ctx)
        x, y = parts["train"]
        held_out = stratified(y, VALIDATION_FRACTION, ctx.job_seed)
        ctx.cache["data"] = parts | {"train": (x[~held_out], y[~held_out]), "validation": (x[held_out], y[held_out])}
    data: dict[str, tuple[Floats, Floats]] = ctx.cache["data"]
    return data


def load(ctx: ccwf.Context) -> dict[str, tuple[Floats, Floats]]:
    """The benchmark's "train" and "test" parts."""
    columns = {**dict.fromkeys([*NUMERIC, DIAGNOSIS], float), **LEVELS}
    records = ctx.table("{data}/processed.{site}.data", columns=columns, settings=FORMAT).dropna()
    if len(records) < 2:
        raise ValueError(f"need at least 2 complete rows to train and test, found {len(records)}")

    one_hot = [records[column] == level for column, levels in LEVELS.items() for level in levels[1:]]
    x = np.column_stack([records[NUMERIC], *one_hot])
    y = np.asarray(records[DIAGNOSIS] > 0, np.float64)

    # job_seed, unlike seed, is the same in every round and workflow, so a test record is never trained on.
    is_train = stratified(y, TRAIN_FRACTION, ctx.job_seed)
    varies = np.ptp(x[is_train], axis=0) > 0  # switzerland's cholesterol, for one, is always 0
    x = (x - x[is_train].mean(axis=0)) / np.where(varies, x[is_train].std(axis=0), 1)
    return {"train": (x[is_train], y[is_train]), "test": (x[~is_train], y[~is_train])}


def stratified(y: Floats, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Choose that fraction of the rows at random, with the same share of patients with the disease as the rest."""
    shuffled = np.random.default_rng(seed).permutation(len(y))
    by_label = shuffled[np.argsort(y[shuffled], kind="stable")]
    count = int(fraction * len(y))
    return np.isin(np.arange(len(y)), by_label[np.arange(count) * len(y) // max(count, 1)])  # evenly spaced
