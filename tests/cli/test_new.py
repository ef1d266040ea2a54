"""That each template trains is checked from the wheel, in tests/end_to_end/test_install.py."""

import runpy

import numpy as np
import pytest
from click.testing import CliRunner

import ccwf
from ccwf.cli import main
from ccwf.job.load import load_job
from tests.end_to_end.harness import files_in


def new(*arguments):
    return CliRunner().invoke(main, ["new", *map(str, arguments)]).exit_code


@pytest.mark.parametrize("name", ["hearts", "no", "007", "a: b #c", "größe"])
def test_the_job_has_its_folders_name(tmp_path, name):
    assert new(tmp_path / name) == 0
    assert load_job((tmp_path / name).rename(tmp_path / "moved")).name == name


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "task.py").write_text("mine")
    assert [new(tmp_path), new(tmp_path / "task.py"), new(tmp_path / "task.py" / "below")] == [2, 2, 2]
    assert files_in(tmp_path) == {"task.py": b"mine"}


def test_a_site_with_data_trains_on_that(tmp_path):
    new(tmp_path / "job")
    task = runpy.run_path(tmp_path / "job" / "task.py")
    for part in ("train", "test"):
        np.savetxt(tmp_path / f"{part}.csv", [[-1, 0], [-2, 0], [1, 1]], delimiter=",")
    ctx = ccwf.Context(data=tmp_path, params={"features": 1, "classes": 2, "steps": 20, "lr": 0.5})
    score = task["evaluate"](task["train"](task["initial_model"](ctx), ctx).weights, ctx)
    assert (score.examples, score.metrics) == (3, {"accuracy": 1})
