"""The heart-disease job's plain functions, with no engine."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import ccwf

FOLDER = Path(__file__).parents[2] / "jobs" / "heart-disease"
JOB = yaml.safe_load((FOLDER / "job.yaml").read_text())
task = SimpleNamespace(**runpy.run_path(str(FOLDER / "task.py")))

# Made-up patients: cholesterol is always 0, and the older half is ill.
ROWS = [f"{30 + i},{i % 2},{1 + i % 4},{110 + i % 7},0,0,{i % 3},150,0,.5,?,?,?,{2 * (i >= 25)}" for i in range(50)]


def context(data: Path | None, site: str = "va", job_seed: int = 0) -> ccwf.Context:
    params = JOB["params"] | {"split": "test"}
    return ccwf.Context(site=site, sites=tuple(JOB["sites"]), params=params, data=data, job_seed=job_seed)


def hospital(directory: Path, rows: list[str]) -> ccwf.Context:
    (directory / "processed.va.data").write_bytes("\n".join(rows).encode())
    return context(directory)


def with_value(column: int, value: str) -> str:
    fields = ROWS[0].split(",")
    fields[column] = value
    return ",".join(fields)


@pytest.fixture
def real_data() -> Path:
    directory = os.environ.get("CCWF_HEART_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("CCWF_HEART_DATA does not name a directory with the UCI Heart Disease files")
    return Path(directory)


def test_without_data_the_error_says_how_to_give_it() -> None:
    with pytest.raises(ccwf.Error, match="--data"):
        task.train(task.initial_model(context(None)), context(None))


def test_a_missing_file_is_named(tmp_path: Path) -> None:
    with pytest.raises(ccwf.Error, match=r"processed\.va\.data: this site has no such file"):
        task.load(context(tmp_path))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2,3", "row 3 has fewer cells"),
        (ROWS[0] + ",", "row 3 has more cells"),
        (with_value(0, "old"), "column 'age', row 3, is no number"),
        (with_value(3, "nan"), "column 'trestbps', row 3, is no number"),
        (with_value(2, "5"), "column 'cp', row 3, is none of the job's levels"),
    ],
)
def test_a_malformed_row_is_reported_with_file_and_line(tmp_path: Path, row: str, message: str) -> None:
    with pytest.raises(ccwf.Error, match=rf"processed\.va\.data: {message}"):
        task.load(hospital(tmp_path, [ROWS[0], "", row, *ROWS]))


@pytest.mark.parametrize("rows", [ROWS[:1], [with_value(0, "?")] * 5])
def test_too_few_complete_rows_are_an_error(tmp_path: Path, rows: list[str]) -> None:
    with pytest.raises(ValueError, match="at least 2 complete rows"):
        task.load(hospital(tmp_path, rows))


def test_bom_crlf_and_blank_lines_read_like_a_clean_file(tmp_path: Path) -> None:
    clean = task.load(hospital(tmp_path, ROWS))
    untidy = task.load(hospital(tmp_path, ["\ufeff" + ROWS[0], "", " \r", *(row + "\r" for row in ROWS[1:]), ""]))
    np.testing.assert_equal(untidy, clean)


def test_only_a_missing_value_in_a_used_column_drops_a_row(tmp_path: Path) -> None:
    data = task.load(hospital(tmp_path, [with_value(column, "?") for column in range(14)]))
    assert sum(len(y) for _, y in data.values()) == 3


def test_records_are_split_66_34_and_standardised_by_the_training_part(tmp_path: Path) -> None:
    data = task.load(hospital(tmp_path, ROWS))
    (x, y), (test_x, test_y) = data["train"], data["test"]
    assert (x.shape, test_x.shape) == ((33, 13), (17, 13))
    assert set(x[:, 0]).isdisjoint(test_x[:, 0])
    assert sorted([*y, *test_y]) == [0] * 25 + [1] * 25
    np.testing.assert_allclose(x.mean(axis=0), 0, atol=1e-12)
    np.testing.assert_allclose(x.std(axis=0), [1, 1, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1])


def test_the_split_follows_the_job_seed_and_not_the_task_seed(tmp_path: Path) -> None:
    ctx = hospital(tmp_path, ROWS)
    first = task.load(ctx)
    ctx.seed = 7
    np.testing.assert_equal(task.load(ctx), first)
    assert not np.array_equal(task.load(context(tmp_path, job_seed=1))["test"][0], first["test"][0])


def test_a_fifth_of_the_training_part_is_held_out_to_choose_the_best_round(tmp_path: Path) -> None:
    ages = {part: set(x[:, 0]) for part, (x, _) in task.site_data(hospital(tmp_path, ROWS)).items()}
    assert {part: len(values) for part, values in ages.items()} == {"train": 27, "validation": 6, "test": 17}
    assert len(set().union(*ages.values())) == 50


def test_training_learns_and_leaves_its_input_alone(tmp_path: Path) -> None:
    ctx = hospital(tmp_path, ROWS)
    weights = task.initial_model(ctx)
    brief = task.train(weights, ctx)
    ctx.params |= {"epochs": 200, "batch_size": 8}
    long = task.train(weights, ctx)
    np.testing.assert_equal(weights, task.initial_model(ctx))
    assert long.metrics["loss"] < brief.metrics["loss"]
    score = task.evaluate(long.weights, ctx)
    assert (long.examples, score.examples) == (27, 17)
    assert score.metrics["accuracy"] > 0.75


def test_positive_weight_moves_the_model_towards_disease(tmp_path: Path) -> None:
    ctx = hospital(tmp_path, ROWS)
    weighted = task.train(task.initial_model(ctx), ctx).weights
    ctx.params["positive_weight"] = 1
    assert weighted["bias"] > task.train(task.initial_model(ctx), ctx).weights["bias"]


def test_740_real_records_remain(real_data: Path) -> None:
    sizes = {site: sum(len(y) for _, y in task.load(context(real_data, site)).values()) for site in JOB["sites"]}
    assert sizes == {"cleveland": 303, "hungarian": 261, "switzerland": 46, "va": 130}


def test_averaging_reaches_a_mean_accuracy_of_70_percent_over_five_splits(real_data: Path) -> None:
    accuracies = []
    for job_seed in range(5):
        contexts = [context(real_data, site, job_seed) for site in JOB["sites"]]
        weights = task.initial_model(contexts[0])
        for round_ in range(JOB["workflows"][0]["num_rounds"]):
            for index, ctx in enumerate(contexts):
                ctx.seed = round_ * len(contexts) + index
            updates = [task.train(weights, ctx) for ctx in contexts]
            examples = [update.examples for update in updates]
            weights = {key: np.average([u.weights[key] for u in updates], axis=0, weights=examples) for key in weights}
        accuracies += [task.evaluate(weights, ctx).metrics["accuracy"] for ctx in contexts]
    assert np.mean(accuracies) >= 0.70
