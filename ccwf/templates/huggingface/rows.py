"""This site's texts."""

import numpy as np
import pandas as pd

import ccwf.client as federation

VALIDATION_SHARE = 0.2  # of train.csv


def site_texts(column: str, part: str) -> list[str]:
    """This site's "train", "validation" or "test" texts.

    The validation texts are drawn from train.csv by the job's seed, so they are the same in every task.
    """
    if part not in ("train", "validation"):
        return file_texts(column, part)
    texts = file_texts(column, "train")
    places = np.random.default_rng(federation.system_info()["job_seed"]).permutation(len(texts))
    held_out = places < int(VALIDATION_SHARE * len(texts))
    return [text for text, is_held_out in zip(texts, held_out, strict=True) if is_held_out == (part == "validation")]


def file_texts(column: str, part: str) -> list[str]:
    """The texts in train.csv or test.csv. A row without one is skipped."""
    table = federation.table(f"{{data}}/{part}.csv", columns={column: str}, invent=lambda: invented(column, part))
    return [str(text) for text in table[column].dropna()]


def invented(column: str, part: str) -> pd.DataFrame:
    """For a simulation without data: short notes in one style, which the pretrained model does not know."""
    info = federation.system_info()
    random = np.random.default_rng([info["job_seed"], part == "train", *info["site_name"].encode()])
    complaints = ["cough", "fever", "headache", "back pain", "nausea"]
    plans = ["rest", "fluids", "blood tests", "an X-ray"]
    notes = [
        f"Seen for {random.choice(complaints)}, day {random.integers(1, 9)}. Plan: {random.choice(plans)}."
        for _ in range(15 if part == "train" else 4)
    ]
    return pd.DataFrame({column: notes})
