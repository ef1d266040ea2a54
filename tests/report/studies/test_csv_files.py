import csv
import math

import pytest

from ccwf.report.studies.as_csv import csv_bytes, write_tables
from ccwf.report.studies.load import studies_of
from tests.cli.inline import ccwf
from tests.report.studies.made_up import all_four, fit, result_with

MISREAD = ["=1+1", "@x", "-x", "+1", " =1", "1-2", "007", "1e5", "3/4", "12:30", "(5)", "$5", "5%", ".5", "#N/A"]
MISREAD += ["TRUE", "wahr", "MARCH1", "Sep-2", "Okt 3", "'a", "\N{FULLWIDTH EQUALS SIGN}1", ""]
PLAIN = ["age", "sex[male]", "größe", "年齢", 'a "b", c', "stage 1", "may", "a; b", "x=1"]


def read(path):
    """Quoted cells as text, and all others as numbers, or as "" if they are empty."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


def test_names_stay_text_and_numbers_stay_numbers(tmp_path):
    numbers = [-1, -0.1 - 0.2, 1e-300, 2**53]
    rows = [MISREAD, PLAIN, numbers, [None, math.inf, "a;=1+1", "\t=1", "a\r\n=1"]]
    (path := tmp_path / "t.csv").write_bytes(csv_bytes(rows))
    last = ["", "", "a;'=1+1", r"'\t=1", r"a\r\n=1"]
    assert read(path) == [[f"'{name}" for name in MISREAD], PLAIN, numbers, last]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")


def test_ccwf_report_writes_each_table_in_full_precision(tmp_path):
    all_four(tmp_path)
    ccwf("report", tmp_path)
    folder = tmp_path / "report-tables"
    tables = {str(path.relative_to(folder).with_suffix("")): read(path) for path in folder.glob("*/*")}
    rows = {name: [dict(zip(head, row, strict=True)) for row in rest] for name, (head, *rest) in tables.items()}
    assert set(rows) == {
        *(f"statistics/{name}" for name in ("characteristics", "histograms", "correlations", "withheld")),
        *("glm/coefficients", "cox/coefficients", "kaplan_meier/survival", "kaplan_meier/log_rank"),
    }
    described = {(row["group"], row["column"], row["level"]): row for row in rows["statistics/characteristics"]}
    assert [described["", "loss", ""][key] for key in ("mean", "missing", "quantile_0.25")] == [-1 / 3, "", -1 / 3 - 6]
    assert [described[group, "stage", "II"]["percent"] for group in ("", "male", "female")] == [25, 25, ""]
    assert tables["statistics/histograms"][1:3] == [["", "age", "", 50, 20], ["", "age", 50, 55, 12]]
    intercept, _, female = rows["glm/coefficients"]
    assert (intercept["estimate"], intercept["odds_ratio"]) == (-2, "")
    assert (female["term"], female["low"]) == ("sex[female]", math.log(0.25))
    assert female["odds_ratio_low"] == pytest.approx(0.25)
    assert tables["kaplan_meier/survival"][2][:7] == ["male", 100, 200, 60, 60, 30, 0.3]


def test_a_file_that_the_user_has_edited_is_kept(tmp_path):
    studies = studies_of(result_with(tmp_path, ("größe <1>", "glm", fit()))).shown
    folder = tmp_path / "report-tables" / "größe <1>"
    write_tables(studies, tmp_path)
    written = (folder / "coefficients.csv").read_bytes()
    write_tables(studies, tmp_path)
    (folder / "coefficients.csv").write_bytes(b"mine")
    write_tables(studies, tmp_path)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert files == {"coefficients.csv": written, "coefficients.earlier.csv": b"mine"}
