"""`ctx.table(study=True)`, whose quick way with plain numbers must give what the careful one gives."""

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ccwf
from ccwf.job.load import load_job
from ccwf.tables import cells
from ccwf.tables.settings import TableSettings
from ccwf.tables.site import SiteTables

CELLS = ["+1", "-.5", "1.", "1E5", "007", "0.1", "\N{MINUS SIGN}2", "", "NA", "Na", "NaN", "-99.0", "true"]
NO_NUMBERS = ["inf", "-Infinity", "-nan", "nan(1)", "1e999", "0x10", "1_0", "1d5", "1e", "1 2", "?"]


def outcome(path, **options):
    try:
        return repr(ccwf.Context().table(path, columns={"x": float}, **options)["x"].tolist())
    except ccwf.Error as error:
        return str(error)


@pytest.mark.parametrize("settings", [{}, {"missing": ["?", -99]}])
def test_numbers_are_read_as_without_study(tmp_path, settings):
    path = tmp_path / "t.csv"
    for cell in CELLS + NO_NUMBERS:
        path.write_text(f"x,y\n2.5,a\n{cell},b\n")
        assert outcome(path, settings=settings, study=True) == outcome(path, settings=settings), cell


def test_parquet_and_csv_give_the_same_table(tmp_path):
    frame = pd.DataFrame(
        {
            "Whole": [1, -99, 3],
            "single": pd.Series([0.1, None, 2], dtype="float32"),
            "double": [0.1, None, 1 / 3],
            "numerals": ["1", "2", None],
            "flag": [True, False, True],
            "sex": ["F", None, "m"],
        }
    )
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    stored, text = (
        ccwf.Context().table(tmp_path / name, settings={"missing": [-99]}, study=True)
        for name in ("t.parquet", "t.csv")
    )
    assert list(text.columns) == ["whole", "single", "double", "numerals", "flag", "sex"]
    assert (list(stored.index), list(text.index)) == ([1, 2, 3], [2, 3, 4])
    pd.testing.assert_frame_equal(stored.reset_index(drop=True), text.reset_index(drop=True))


def test_the_digest_covers_the_file_and_its_settings(tmp_path):
    def digest():
        return ccwf.Context().table(tmp_path / "t.csv", study=True).attrs["digest"]

    digests = []
    for name, text in [("t.csv", "x\n1\n"), ("t.csv", "x\n1\n"), ("t.csv", "x\n2\n"), ("t.csv.yaml", "missing: [2]")]:
        (tmp_path / name).write_text(text)
        digests.append(digest())
    assert [digests.index(each) for each in digests] == [0, 0, 2, 3]


@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from(["x,y\n", '\ufeff"x", "y"\r\n', "x\n", "\nx,y\n", "x,y\r", '"x\n",y\n']),
    st.lists(st.sampled_from(["1,a\n", " 2 , b\r\n", ",c\r", ",\n", "\n", " \n", "3", ",", '"', "\\"]), max_size=6),
)
@example("x,y\n", ["1,a\n", "\n", " , \n", ", b\r\n", "2,c"])
@example("x,y\n", ['"1"," a"\n', '"",""\n', '2,""'])
@example("x,y\n", ['"1,a"\n'])
@example("x,y\n", ['1,"a\n', '2,b"\n'])
@example("x,y\n", ['1,"a""b"\n', '2, "c"\n'])
@example("x,y\n", ['1,"a" \n'])
def test_the_quick_splitting_of_plain_files_gives_what_the_careful_one_gives(tmp_path_factory, header, pieces):
    path = tmp_path_factory.getbasetemp() / "plain.csv"
    path.write_bytes("".join([header, *pieces]).encode())

    def read(**given):
        try:
            return cells.read_cells(cells.TableFile(path, TableSettings(**given), False)).frame.to_dict()
        except ccwf.Error as error:
            return str(error)

    assert read() == read(encoding="utf-8")  # a named encoding rules the quick way out


@pytest.mark.parametrize("table", ["{data}/../other/t.csv", "{data}/a/../../t.csv", "{data}-old/t.csv", "{data}.csv"])
def test_the_jobs_table_cannot_be_outside_the_data_path(tmp_path, table):
    with pytest.raises(ccwf.Error, match="under each site's data path"):
        SiteTables(default=table).locate(None, "a", tmp_path)
    (tmp_path / "job.yaml").write_text(f'table: "{table}"\nworkflows: [{{use: statistics}}]')
    with pytest.raises(ccwf.ConfigError, match="under each site's data path"):
        load_job(tmp_path, {}, None)
