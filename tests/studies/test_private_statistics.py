"""`statistics` with `epsilon`: its figures without their noise, the size of that noise, and the report."""

import math
from operator import itemgetter

import numpy as np
import pandas as pd
import pytest

import ccwf
from ccwf.controllers.studies.descriptive.statistics import Statistics
from ccwf.controllers.studies.private.figures import NoisyFigures
from ccwf.report.html.sections import sections
from ccwf.report.studies.load import studies_of
from ccwf.report.terminal.summary import summary
from ccwf.runtime.sums import private_input
from ccwf.tables.site import SiteTables
from ccwf.testing import run_job

ARGUMENTS = {
    "epsilon": 8,
    "bounds": {"age": [20, 100]},
    "categorical": {"sex": ["female", "male", "other"], "stage": ["I", "II"]},
    "by": "sex",
    "patient": "mrn",
}
LAYOUT = Statistics(**ARGUMENTS).stated().totals()
NOISE = math.sqrt(3 * (1 + 3 + 1) / (2 * ccwf.PrivacyCost(8, 1e-5).rho))
ODD_ROWS = [
    *[("often", 1e9, "male", "II")] * 50,
    ("a", "old", "male", "IV"),
    ("b", "1e999", "unknown", "NA"),
    ("", 30, "male", "I"),
]


def patients(count, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.normal(60, 12, count).round().clip(20, 100)
    sex, stage = rng.choice(["female", "male"], count), rng.choice(["I", "II"], count)
    return pd.DataFrame({"mrn": [f"p{number}" for number in range(count)], "age": age, "sex": sex, "stage": stage})


def totals_of(table, folder):
    table.to_csv(folder / "t.csv", index=False)
    ctx = ccwf.Context(_tables=SiteTables(default=str(folder / "t.csv")), _in_private_sum=True)
    return [(batch["totals"], ids) for batch, ids in LAYOUT.of_patients(None, ctx)]


@pytest.fixture(scope="module")
def noiseless(tmp_path_factory):
    """One site has ordinary rows, one has odd ones, and one has none."""
    folder = tmp_path_factory.mktemp("private")
    table = patients(600)
    for site, rows in enumerate([table, pd.DataFrame(ODD_ROWS, columns=table.columns), table[:0]], start=1):
        rows.to_csv(folder / f"site-{site}.csv", index=False)
    (folder / "job").mkdir()
    workflow = {"use": "statistics", **ARGUMENTS}
    (folder / "job/job.yaml").write_text(f"sites: 3\ntable: '{{data}}/{{site}}.csv'\nworkflows: [{workflow}]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private_input, "discrete_gaussian", lambda size, sigma: np.zeros(size, np.int64))
        return table, run_job(folder / "job", data=folder)


def test_without_noise_the_figures_are_those_of_the_patients_and_no_cell_fails_the_job(noiseless):
    table, result = noiseless
    output = result.output("statistics")
    ages = np.append(table.age, 100)  # the patient with 50 rows, at the bound
    age = output["columns"]["age"]
    assert (output["rows"], age["count"], age["missing"]) == (603, 601, 2)
    assert (age["mean"], age["std"]) == pytest.approx((ages.mean(), ages.std()), rel=1e-4)
    assert age["histogram"] == {
        "edges": [None, *range(28, 100, 8), None],
        "counts": np.histogram(ages, 10, (20, 100))[0].tolist(),
    }
    assert [*age["quantiles"].values()] == pytest.approx(np.quantile(ages, [0.05, 0.25, 0.5, 0.75, 0.95]), abs=4)
    men = table[table.sex == "male"]
    assert output["groups"]["male"]["rows"] == len(men) + 2
    assert output["groups"]["male"]["columns"]["stage"]["levels"] == {
        "I": sum(men.stage == "I"),
        "II": sum(men.stage == "II") + 1,
    }
    assert output["groups"]["male"]["noise"]["rows"] == pytest.approx(NOISE)
    assert output["noise"]["rows"] == pytest.approx(2 * NOISE)
    assert output["groups"]["other"]["columns"]["age"]["mean"] is None


def test_the_report_shows_each_figure_with_its_noise(noiseless):
    _, result = noiseless
    assert "about 603 patients" in summary(result)
    assert "603 ± 4.9" in summary(result) and "603 ± 4.9" in "".join(sections(result))
    rows = studies_of(result).shown["statistics"].files["characteristics.csv"]
    assert rows[1] == [None, None, None, "patients", 603, pytest.approx(2 * NOISE)]


def test_no_patient_adds_more_than_the_clip_and_the_most_extreme_adds_that_much(tmp_path):
    table = pd.concat(
        [patients(40).assign(mrn=np.arange(40) // 8), pd.DataFrame(ODD_ROWS, columns=patients(0).columns)]
    )
    [(rows, ids)] = totals_of(table, tmp_path)
    lengths = [np.linalg.norm(rows[ids == patient].sum(axis=0)) for patient in set(ids)]
    assert len(lengths) == 5 + 3
    assert max(lengths) == pytest.approx(LAYOUT.clip)


def test_a_quantile_is_withheld_if_noise_could_outweigh_the_patients_beyond_it(tmp_path):
    exact = sum(rows.sum(axis=0) for rows, _ in totals_of(patients(300), tmp_path))
    layout = Statistics(epsilon=1, bounds=ARGUMENTS["bounds"]).stated().totals()
    output = NoisyFigures(layout, 8).output(exact.sum(axis=0, keepdims=True)[:, : layout.shape[1]])
    assert [share for share, value in output["columns"]["age"]["quantiles"].items() if value is None] == [
        "0.05",
        "0.95",
    ]
    assert "the quantile 0.95 of age" in [entry["what"] for entry in output["withheld"]]


def test_the_stated_noise_is_how_much_the_figures_vary(tmp_path):
    exact = sum(rows.sum(axis=0) for rows, _ in totals_of(patients(1000), tmp_path))
    rng = np.random.default_rng(1)
    layout = Statistics(epsilon=1, bounds=ARGUMENTS["bounds"]).stated().totals()
    line = exact.sum(axis=0, keepdims=True)[:, : layout.shape[1]]
    ages = [NoisyFigures(layout, 5).output(rng.normal(line, 5))["columns"]["age"] for _ in range(150)]
    for pick in (itemgetter("count"), itemgetter("mean"), itemgetter("std"), lambda each: each["quantiles"]["0.25"]):
        stated = np.mean([pick(age["noise"]) for age in ages])
        assert np.std([pick(age) for age in ages]) == pytest.approx(stated, rel=0.2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"epsilon": None}, "bounds is for private statistics"),
        ({"columns": ["age", "weight", "stage"]}, "'weight' needs bounds"),
        ({"categorical": ["sex"]}, "'sex' needs its levels"),
        ({"bounds": {"age": [5, 5]}}, "LOW less than HIGH"),
        ({"bounds": {"age": [1e12, 1e12 + 1]}}, "too close together"),
        ({"bounds": {"Stage": [1, 2]}}, "both bounds and levels"),
        ({"columns": ["stage"]}, "not among the columns"),
        ({"bounds": None, "categorical": None, "by": None}, "no column with bounds"),
        ({"patient": "AGE"}, "holds the patients' ids"),
        ({"unit": "row"}, "for a table without ids"),
    ],
)
def test_what_the_data_would_decide_is_asked_of_the_job(change, words):
    assert list(Statistics(**ARGUMENTS).check()) == []
    assert any(words in fault for _, fault in Statistics(**ARGUMENTS | change).check())


def test_without_ids_the_job_must_say_so_and_the_report_then_speaks_of_rows(tmp_path):
    patients(30).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "job").mkdir()

    def run(*units):
        workflows = [{"use": "statistics", "epsilon": 1, "bounds": {"age": [0, 99]}, "unit": unit} for unit in units]
        workflows[1:] = [workflow | {"name": "second"} for workflow in workflows[1:]]
        (tmp_path / "job/job.yaml").write_text(f"sites: 3\ntable: '{{data}}/t.csv'\nworkflows: {workflows}")
        return run_job(tmp_path / "job", data=tmp_path)

    with pytest.raises(ccwf.Error, match="neither statistics nor the site's policy says whose each row is"):
        run("patient")
    with pytest.raises(ccwf.Error, match="Give them the same unit"):
        run("patient", "row")
    result = run("row", "row")
    assert result.privacy["unit"] == "row"
    assert "private for each row" in summary(result) and " rows, at epsilon 1" in summary(result)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"columns": None}, "each column's kind"),
        ({"columns": ["x"]}, "each column's kind"),
        ({"columns": {"x": None}}, "each column's kind"),
        ({"complete": True}, "neither complete nor study"),
        ({"study": True}, "neither complete nor study"),
        ({"patient": None}, "must know whose each row is"),
    ],
)
def test_a_private_sum_refuses_a_way_to_read_that_depends_on_cells_before_it_opens_the_file(change, words):
    with pytest.raises(ccwf.Error, match=words):
        ccwf.Context(_in_private_sum=True).table("none.csv", **{"columns": {"x": float}, "patient": "id"} | change)


def test_in_a_private_sum_no_cell_changes_how_another_is_read(tmp_path):
    (tmp_path / "t.csv").write_text("id;x\nNA;1\nb;1,5\nc;2.500\nd;true\ne;<3\nf;\n")
    table = ccwf.Context(_in_private_sum=True).table(tmp_path / "t.csv", columns={"x": float}, patient="id")
    assert table.index.isna().tolist() == [True] + [False] * 5
    np.testing.assert_equal(table.x.to_numpy(), [1, 1.5, 2.5, 1, np.nan, np.nan])
