"""A template as `ccwf new` writes it, trained on CSV files at two sites."""

import runpy

import numpy as np
import pandas as pd

import ccwf
from tests.end_to_end.harness import COMPLETED, run

FEATURES = ["age", "pressure", "cholesterol"]
ROWS = {"north": 300, "south": 200}


def patients(seed, count):
    z = np.random.default_rng(seed).normal(size=(count, 3))
    noise = np.random.default_rng([seed, 1]).normal(scale=0.7, size=count)  # so that no model scores 1
    table = pd.DataFrame((z * [10, 15, 40] + [55, 130, 240]).round(1), columns=FEATURES)
    return table.assign(ill=(z.sum(axis=1) + noise > 0).astype(int))


class TrainedTemplate:
    """The job `directory`/job, simulated into `directory`/run. `flags` are further ones for `ccwf simulate`."""

    def __init__(self, template, directory, *flags, env=None):
        self.job = directory / "job"
        self.data = directory / "data"
        for number, (site, count) in enumerate(ROWS.items()):
            (self.data / site).mkdir(parents=True)
            for offset, part in enumerate(("train", "test")):
                patients(2 * number + offset, count).to_csv(self.data / site / f"{part}.csv", index=False)
        run("new", self.job, "--template", template)
        places = ["--sites", ",".join(ROWS), "--data", self.data / "{site}", "-w", directory / "run"]
        run("simulate", self.job, *places, *flags, env=env, patience=600)
        self.result = ccwf.JobResult.load(directory / "run")
        assert self.result.status == COMPLETED

    def test_rows(self, site, model):
        """The features of the site's test.csv, scaled as `model["moments"]` says, and their classes."""
        table = pd.read_csv(self.data / site / "test.csv")
        scaled = runpy.run_path(str(self.job / "rows.py"))["scaled"]
        return scaled(table[FEATURES].to_numpy(), model), table["ill"].to_numpy()

    def reported(self, site, which="best"):
        """The site's metrics of `last` or `best` in the job's final workflow."""
        return self.result.workflows[-1]["evaluations"][site][which]["metrics"]
