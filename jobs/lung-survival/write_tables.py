"""Write the lung cancer data that comes with lifelines as one table for each institution: `write_tables.py DIR`."""

import sys
from pathlib import Path

from lifelines.datasets import load_lung

NAMES = {
    "time": "days",
    "ph.ecog": "ecog",
    "ph.karno": "karnofsky",
    "pat.karno": "own_karnofsky",
    "meal.cal": "calories",
    "wt.loss": "weight_loss",
}


def write_tables(directory: Path) -> None:
    patients = load_lung().rename(columns=NAMES)
    patients["sex"] = patients["sex"].map({1: "male", 2: "female"})
    patients["status"] = patients["status"].map({0: "censored", 1: "dead"})
    placed = patients.dropna(subset="inst").convert_dtypes()
    directory.mkdir(parents=True, exist_ok=True)
    for code, rows in placed.groupby("inst"):
        rows.drop(columns="inst").to_csv(directory / f"inst-{code}.csv", index=False)
    print(f"Wrote {len(placed)} patients of {placed['inst'].nunique()} institutions to {directory}.")
    print(f"Left out, with no institution: {len(patients) - len(placed)}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: python {sys.argv[0]} DIR")
    write_tables(Path(sys.argv[1]).expanduser())
