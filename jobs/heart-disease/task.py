"""Heart disease at four hospitals: logistic regression, on records prepared as in the FLamby benchmark."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import ccwf

Floats = NDArray[np.float64]

COLUMNS, FEATURES = 14, 13
NUMERIC = [0, 1, 3, 4, 5, 7, 8, 9]  # columns 10 to 12 go unused: three of the hospitals seldom recorded them
LEVELS = {2: (1, 2, 3, 4), 6: (0, 1, 2)}  # chest pain type, resting ECG
DIAGNOSIS = 13
TRAIN_FRACTION = 0.66


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    return {"weight": np.zeros(FEATURES), "bias": np.zeros(1)}


def train(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx)["train"]
    rng = np.random.default_rng(ctx.seed)
    lr, batch_size = ctx.params["lr"], ctx.params["batch_size"]
    importance = np.where(y == 1, ctx.params["positive_weight"], 1)
    weight, bias = weights["weight"], weights["bias"]
    for _ in range(ctx.params["epochs"]):
        for batch in np.split(rng.permutation(len(y)), range(batch_size, len(y), batch_size)):
            error = importance[batch] * (sigmoid(x[batch] @ weight + bias) - y[batch])
            weight = weight - lr * error @ x[batch] / len(batch)
            bias = bias - lr * error.mean()
    logits = x @ weight + bias
    loss = np.mean(importance * (np.logaddexp(0, logits) - y * logits))
    return ccwf.Result(weights={"weight": weight, "bias": bias}, examples=len(y), metrics={"loss": float(loss)})


def evaluate(weights: ccwf.Weights, ctx: ccwf.Context) -> ccwf.Result:
    x, y = site_data(ctx)["test"]
    accuracy = np.mean((x @ weights["weight"] + weights["bias"] > 0) == y)
    return ccwf.Result(examples=len(y), metrics={"accuracy": float(accuracy)})


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits))  # this form cannot overflow


def site_data(ctx: ccwf.Context) -> dict[str, tuple[Floats, Floats]]:
    """This hospital's "train" and "test" parts."""
    if "data" not in ctx.cache:  # the cache may be empty at any task
        ctx.cache["data"] = load(ctx)
    data: dict[str, tuple[Floats, Floats]] = ctx.cache["data"]
    return data


def load(ctx: ccwf.Context) -> dict[str, tuple[Floats, Floats]]:
    name = f"processed.{ctx.site}.data"
    if ctx.data is None:
        raise ValueError(f"no data directory: pass --data DIR (in a kit, set `data`), where DIR holds {name}")
    path = ctx.data / name
    if not path.is_file():
        raise FileNotFoundError(f"{path} not found: --data must be the directory that holds it (see the job's README)")
    records = read_records(path)

    one_hot = [records[:, column] == level for column, levels in LEVELS.items() for level in levels[1:]]
    x = np.column_stack([records[:, NUMERIC], *one_hot])
    y = (records[:, DIAGNOSIS] > 0).astype(np.float64)

    # job_seed, unlike seed, is the same in every round and workflow, so a test record is never trained on.
    shuffled = np.random.default_rng(ctx.job_seed).permutation(len(y))
    by_label, count = shuffled[np.argsort(y[shuffled], kind="stable")], int(TRAIN_FRACTION * len(y))
    # Evenly spaced rows of that order give both parts the hospital's share of patients with the disease.
    is_train = np.isin(np.arange(len(y)), by_label[np.arange(count) * len(y) // max(count, 1)])
    varies = np.ptp(x[is_train], axis=0) > 0  # switzerland's cholesterol, for one, is always 0
    x = (x - x[is_train].mean(axis=0)) / np.where(varies, x[is_train].std(axis=0), 1)
    return {"train": (x[is_train], y[is_train]), "test": (x[~is_train], y[~is_train])}


def read_records(path: Path) -> Floats:
    """The file's rows, less those that lack a value in a column that is used."""
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), start=1):
        if line.strip():
            try:
                rows.append(parse_row(line))
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
    complete = [row for row in rows if not any(math.isnan(row[column]) for column in [*NUMERIC, *LEVELS, DIAGNOSIS])]
    if len(complete) < 2:
        raise ValueError(f"{path}: need at least 2 complete rows to train and test, found {len(complete)}")
    return np.array(complete)


def parse_row(line: str) -> list[float]:
    """One number per column, with NaN for `?`."""
    fields = [field.strip() for field in line.split(",")]
    if len(fields) != COLUMNS:
        raise ValueError(f"expected {COLUMNS} comma-separated values, got {len(fields)}")
    row = [math.nan if field == "?" else float(field) for field in fields]
    for column, (field, value) in enumerate(zip(fields, row, strict=True)):
        if field != "?" and not math.isfinite(value):
            raise ValueError(f"expected a finite number or ?, got {field!r}")
        if field != "?" and column in LEVELS and value not in LEVELS[column]:
            raise ValueError(f"expected one of {LEVELS[column]} as value {column + 1} of {COLUMNS}, got {field!r}")
    return row
