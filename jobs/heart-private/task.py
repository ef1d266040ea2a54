"""Heart disease at four hospitals, with differential privacy: the gradient of a logistic regression for each patient.

Whatever is computed for one patient depends on that patient's record alone. Nothing is fitted to the data.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import ccwf

Floats = NDArray[np.float64]

# The files have no header, and these are the data set's own names for the columns.
HEADER = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
FORMAT = {"header": HEADER.split(","), "missing": ["?"], "separator": ",", "decimal": ".", "skip": 0}
# A usual value and a usual spread, in round numbers. The data's own mean and deviation would tell of the patients.
SCALES = {
    "age": (55, 10),  # years
    "trestbps": (130, 20),  # resting blood pressure, mm Hg
    "chol": (240, 50),  # cholesterol, mg/dl
    "thalach": (140, 25),  # highest heart rate under exercise
    "oldpeak": (1, 1),  # ST depression, mm
}
LEVELS = {"sex": (1,), "fbs": (1,), "exang": (1,), "cp": (2, 3, 4), "restecg": (1, 2)}  # each but the first
DIAGNOSIS = "num"
FEATURES = 13
TEST_FRACTION = 1 / 3


def initial_model(ctx: ccwf.Context) -> ccwf.Weights:
    return {"weight": np.zeros(FEATURES), "bias": np.zeros(1)}


def gradients(weights: ccwf.Weights, ctx: ccwf.Context) -> Iterator[tuple[ccwf.Weights, NDArray[np.int64]]]:
    x, y = site_data(ctx)["train"]
    error = np.exp(-np.logaddexp(0, -logits(weights, x))) - y  # this form of the sigmoid cannot overflow
    # These files have one row for each patient, so the row's number will do as an id.
    yield {"weight": error[:, None] * x, "bias": error[:, None]}, np.arange(len(y))


def logits(weights: ccwf.Weights, x: Floats) -> Floats:
    return np.asarray(x @ weights["weight"] + weights["bias"])


def site_data(ctx: ccwf.Context) -> dict[str, tuple[Floats, Floats]]:
    """This hospital's "train" and "test" parts."""
    if "data" not in ctx.cache:  # the cache may be empty at any task
        ctx.cache["data"] = load(ctx)
    data: dict[str, tuple[Floats, Floats]] = ctx.cache["data"]
    return data


def load(ctx: ccwf.Context) -> dict[str, tuple[Floats, Floats]]:
    columns = dict.fromkeys([*SCALES, *LEVELS, DIAGNOSIS], float)
    records = ctx.table("{data}/processed.{site}.data", columns=columns, settings=FORMAT).dropna()
    records["chol"] = records["chol"].replace(0, SCALES["chol"][0])  # 0 stands for "not measured"

    scaled = [(records[column] - usual) / spread for column, (usual, spread) in SCALES.items()]
    signs = [np.where(records[column] == level, 1, -1) for column, levels in LEVELS.items() for level in levels]
    x = np.column_stack([*scaled, *signs])
    y = np.asarray(records[DIAGNOSIS] > 0, np.float64)
    is_test = np.array([is_held_out(record, ctx.job_seed) for record in records.to_numpy().tolist()], bool)
    return {"train": (x[~is_test], y[~is_test]), "test": (x[is_test], y[is_test])}


def is_held_out(record: list[float], seed: int) -> bool:
    """Decide by a hash of the record. With a shuffle, one more patient would change which others are trained on."""
    return int.from_bytes(hashlib.sha256(repr((seed, record)).encode()).digest()[:4]) < TEST_FRACTION * 2**32
