"""Run with `pytest`. Each test runs the whole job in memory, on the real engine."""

import runpy
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import ccwf
from ccwf.testing import Lose, Restart, run_job

JOB = Path(__file__).parent
ROWS = [runpy.run_path(str(JOB / "task.py"))["rows"](index, 0) for index in range(4)]
FIVE_ROUNDS = {"scaffold.num_rounds": 5}


def plain(rounds: int, *, without_second_site: Container[int] = (), corrects: bool = True) -> Any:
    """The algorithm in one loop, with the settings of job.yaml. Without `corrects`, it is FedAvg.

    A site's variate is here the mean of its gradients along the round's steps. Option II gets the same from their ends.
    """
    lr, steps = 0.02, 20
    model, control, own = np.zeros(5), np.zeros(5), np.zeros((4, 5))
    for round in range(rounds):
        present = [site for site in range(4) if site != 1 or round not in without_second_site]
        ends = []
        for site in present:
            x, y = ROWS[site]
            local, gradients = model, []
            for _ in range(steps):
                gradients.append(x.T @ (x @ local - y) / len(y))
                local = local - lr * (gradients[-1] + corrects * (control - own[site]))
            own[site] = np.mean(gradients, axis=0)
            ends.append(local)
        sizes = [len(ROWS[site][1]) for site in present]
        model, control = np.average(ends, axis=0, weights=sizes), np.average(own[present], axis=0, weights=sizes)
    return model


def pooled(*sites: int) -> Any:
    """The least-squares slopes of those sites' rows together."""
    xs, ys = zip(*(ROWS[site] for site in sites), strict=True)
    return np.linalg.lstsq(np.vstack(xs), np.hstack(ys), rcond=None)[0]


def assert_model(result: ccwf.JobResult, expected: Any) -> None:
    assert list(result.model()) == ["slopes"]  # and no control variate
    np.testing.assert_allclose(result.model()["slopes"], expected, rtol=1e-12)


def test_it_equals_a_plain_computation() -> None:
    assert_model(run_job(JOB, overrides=FIVE_ROUNDS), plain(5))


def test_it_goes_on_without_a_lost_site() -> None:
    result = run_job(JOB, overrides=FIVE_ROUNDS, faults=[Lose("site-2", round=2)])
    assert_model(result, plain(5, without_second_site=[2, 3, 4]))


def test_a_site_that_comes_back_still_has_its_variate() -> None:
    result = run_job(JOB, overrides=FIVE_ROUNDS, faults=[Lose("site-2", round=1, back=3)])
    assert_model(result, plain(5, without_second_site=[1, 2]))


@pytest.mark.parametrize("machine", ["site-3", "server"])
def test_a_restart_changes_nothing(machine: str) -> None:
    assert_model(run_job(JOB, overrides=FIVE_ROUNDS, faults=[Restart(machine, round=2)]), plain(5))


def test_its_best_model_is_that_of_the_pooled_rows_which_fedavg_misses() -> None:
    assert np.abs(run_job(JOB).model("best")["slopes"] - pooled(0, 1, 2, 3)).max() < 1e-4
    assert np.abs(plain(30, corrects=False) - pooled(0, 1, 2, 3)).max() > 0.1


def test_without_a_site_it_reaches_the_model_of_the_other_sites_rows() -> None:
    result = run_job(JOB, faults=[Lose("site-2", round=2)])
    assert np.abs(result.model()["slopes"] - pooled(0, 2, 3)).max() < 1e-3
