"""What the summary and the page say of studies, and where their outputs are found."""

import html
import math
import re
import shutil

import pytest

from ccwf.job.files.folder import WORKSPACE_MARKER
from ccwf.report.comparison.runs import load_runs
from ccwf.report.comparison.sections import sections as compared
from ccwf.report.html.sections import sections
from ccwf.report.recorded_result import read_document
from ccwf.report.result import result_from
from ccwf.report.studies.exhibits import ForestLine
from ccwf.report.studies.forest import Forest
from ccwf.report.studies.wording import p_value
from ccwf.report.terminal.summary import summary
from tests.report.studies.made_up import all_four, fit, result_with, statistics, term


def lines_of(result):
    return [re.sub(r"(?<=\S)  +", " | ", line) for line in summary(result).splitlines()]


def text_of(result):
    return html.unescape(re.sub(r"<[^>]*>", " ", "".join(sections(result))))


def test_the_summary_has_each_studys_main_table_and_none_of_training(tmp_path):
    lines = lines_of(all_four(tmp_path))
    for line in (
        "rows | 200 | 120 | 80",
        "age, mean (SD) | 62.4 (9.1) | 63.0 (9.1) | 61.0 (9.1)",
        "  median [IQR] | 63.4 [56.4, 69.4] | 64.0 [57.0, 70.0] | 62.0 [55.0, 68.0]",
        "  II | 50 (25.0%) | 30 (25.0%) | \N{EN DASH}",
        "Withheld: the counts of stage. The report says why.",
        "age | 2.00 (1.00 to 4.00) | <0.001",
        "  male | reference",
        "  female | 0.50 (0.25 to 1.00) | 0.040",
        "male | 120 | 78 | 100 to 200",
        "female | 80 | 27 | not reached",
    ):
        assert line in lines
    assert "rounds" not in "".join(lines).replace(str(tmp_path), "")


def test_the_page_has_no_training_sections_and_says_what_was_withheld(tmp_path):
    text = text_of(all_four(tmp_path))
    assert "round" not in text.partition("Provenance")[0]
    assert re.search(r"Withheld\s+why\s+what\s+fewer than 5 rows\s+the counts of stage", text)
    assert "Log-rank test of male, female, stratified by site: chi-squared 10.2 on 1 df, p = 0.001." in text


@pytest.mark.parametrize(
    ("family", "low", "high", "head", "shown"),
    [
        ("gaussian", -0.5, 1.5, "coefficient", "0.50 (-0.50 to 1.50)"),
        ("poisson", 0.00012, 0.00036, "rate ratio", "1.0002 (1.0001 to 1.0004)"),
        ("cox", -9, -5, "hazard ratio", "0.00091 (0.00012 to 0.0067)"),
        ("binomial", 2e-8, 6e-8, "odds ratio", "1.00000004 (1.00000002 to 1.00000006)"),
        ("binomial", -1000, 3000, "odds ratio", "inf (0 to inf)"),
    ],
)
def test_an_estimate_is_on_its_familys_scale_with_the_digits_that_it_needs(tmp_path, family, low, high, head, shown):
    result = result_with(tmp_path, ("fit", "glm", fit(family, coefficients={"x": term(low, high)})))
    assert f"x | {shown} | 0.040" in lines_of(result)
    assert f"{head} (95% CI)" in text_of(result)


def test_rounding_hides_no_quartile_no_rare_level_and_no_row(tmp_path):
    skewed = {"missing": 0, "mean": 90.0, "std": 2000.0, "quantiles": {"0.25": 0.2, "0.5": 0.4, "0.75": 0.9}}
    counted = {"count": 100_000, "missing": 0, "levels": {"no": 99_970, "yes": 20}}
    output = {"rows": 100_000, "columns": {"marker": skewed, "rash": counted}}
    lines = lines_of(result_with(tmp_path, ("s", "statistics", output)))
    assert "  median [IQR] | 0.40 [0.20, 0.90]" in lines
    assert {"  no | 99,970 (>99.9%)", "  yes | 20 (<0.1%)", "  (other) | 10 (<0.1%)"} <= set(lines)


def test_a_year_has_no_mark_between_thousands(tmp_path):
    year = {"missing": 0, "mean": 2018.12, "std": 2.5, "quantiles": {"0.25": 2016, "0.5": 2018, "0.75": 2020}}
    year["histogram"] = {"edges": [None, 2016, 2020, None], "counts": [500, 1000, 500]}
    cost = {"missing": 0, "mean": 25_000.0, "std": 12_000.0}
    result = result_with(tmp_path, ("s", "statistics", {"rows": 2000, "columns": {"year": year, "cost": cost}}))
    shown = {"rows | 2,000", "year, mean (SD) | 2018.12 (2.50)", "cost, mean (SD) | 25,000 (12,000)"}
    assert shown <= set(lines_of(result))
    assert "The pale bars are under 2016, and 2020 or more." in text_of(result)


def test_a_p_value_is_not_rounded_up_to_five_percent():
    assert [*map(p_value, (0.0494, 0.0496, 0.04999, 0.05, 0.0996))] == ["0.049", "0.0496", "0.0499", "0.050", "0.10"]


def test_a_forest_plot_of_ratios_is_logarithmic_and_marks_what_leaves_it():
    intervals = [ForestLine(*map(math.log, ratios)) for ratios in ((2, 1, 4), (0.5, 0.25, 1))]
    forest = Forest(intervals, of_ratios=True)
    ticks = {text: float(x) for x, text in re.findall(r'<text x="([\d.]+)%" y="16">([^<]+)', forest.axis())}
    assert ticks == {"0.25": 9, "0.5": 29.5, "1": 50, "2": 70.5, "4": 91}
    assert re.findall(r' x[12]?="([\d.]+)%"', forest.row(intervals[0])) == ["50.00"] * 3 + ["91.00", "70.50"]
    wide = ForestLine(0, -1, 20)
    assert Forest([wide], of_ratios=True).row(wide).count("beyond") == 1


def test_the_summary_fits_a_terminal_and_keeps_names_from_driving_it(tmp_path):
    output = statistics(number="[red]\x1b[2J\n" + "x" * 200)
    output["groups"] = {f"group {number}": output["groups"]["male"] for number in range(30)}
    table = summary(result_with(tmp_path, ("s", "statistics", output))).split("\n\n")[1]
    assert r"[red]\x1b[2J\n" in table
    assert max(map(len, table.splitlines())) <= 100
    assert "of 31 columns. The report has the rest." in table


def test_a_comparison_has_each_runs_tables(tmp_path):
    for name, high in (("crude", 4), ("adjusted", 9)):
        result_with(tmp_path / name, ("fit", "glm", fit(coefficients={"x": term(0, math.log(high))})))
    runs = load_runs([tmp_path / "crude", tmp_path / "adjusted"])
    assert [run.training for run in runs] == [None, None]
    text = re.sub(r"<[^>]*>", " ", "".join(compared(runs)))
    assert re.search(r"Run 1: crude.*2\.00 \(1\.00 to 4\.00\).*Run 2: adjusted.*3\.00 \(1\.00 to 9\.00\)", text)
    assert "rounds" not in text.partition("Settings")[0]


def test_a_report_without_the_outputs_says_how_to_get_them(tmp_path):
    result = all_four(tmp_path)
    (tmp_path / "outputs/.stored/output-2.ccwf").write_bytes((tmp_path / "outputs/.stored/output-3.ccwf").read_bytes())
    text = text_of(result)
    assert text.count("damaged, or is of another run. In 'ccwf admin', download_job j1 fetches it") == 1
    assert ("odds ratio" in text, "hazard ratio" in text) == (False, True)

    shutil.rmtree(tmp_path / "outputs")
    for lacking in (result, result_from(read_document(tmp_path / "result.json"))):
        assert text_of(lacking).count("the server never has it. In 'ccwf admin', download_job j1 fetches it") == 4


def test_a_simulation_without_its_outputs_is_not_told_to_download_them(tmp_path):
    result = all_four(tmp_path)
    (tmp_path / WORKSPACE_MARKER).touch()
    (tmp_path / "outputs/.stored/output-2.ccwf").write_bytes(b"damaged")
    (tmp_path / "outputs/.stored/output-3.ccwf").unlink()
    text = text_of(result)
    assert "damaged, or is of another run. Simulate the job again" in text
    assert "missing from the workspace. Simulate the job again" in text
    assert "download_job" not in text


@pytest.mark.parametrize(("status", "said"), [("RUNNING", "no result yet"), ("FINISHED:ABORTED", "did not finish")])
def test_a_study_without_an_output_has_failed_only_if_its_job_has_ended(tmp_path, status, said):
    result_with(tmp_path, ("s", "statistics", statistics()))
    document = read_document(tmp_path / "result.json") | {"status": status}
    del document["workflows"][0]["output"]
    assert said in text_of(result_from(document))


@pytest.mark.parametrize("output", [None, {"rows": "many"}, statistics() | {"withheld": 3}])
def test_an_output_of_another_shape_costs_only_its_own_section(tmp_path, output):
    text = text_of(result_with(tmp_path, ("s", "statistics", output), ("glm", "glm", fit())))
    assert "not of the shape" in text
    assert "odds ratio" in text
