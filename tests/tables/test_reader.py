"""A table that is saved in another way reads as the clean one does, or its error names the place and the setting."""

import io
import re

import numpy as np
import pandas as pd
import pytest

import ccwf
from ccwf.errors import outline

CLEAN = "age,dose,sex\n45,1.5,female\n47,2.25,male\n49,0.1,female\n"
COLUMNS = {"age": float, "dose": float, "sex": ["female", "male"]}
ROWS = [[45, 1.5, "female"], [47, 2.25, "male"], [49, 0.1, "female"]]
BODY = CLEAN.partition("\n")[2]
SEMICOLONS = CLEAN.replace(",", ";")
NAMES = "header: [age, dose, sex]"


@pytest.fixture
def read(tmp_path):
    def read(content, settings=None, name="t.csv", **arguments):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        if settings is not None:
            (tmp_path / f"{name}.yaml").write_text(settings)
        return ccwf.Context(data=tmp_path).table(f"{{data}}/{name}", **arguments)

    return read


def fault(read, *content, **arguments):
    with pytest.raises(ccwf.Error) as caught:
        read(*content, **arguments)
    return str(caught.value)


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("female", '"female"'),
    "another order": "sex,age,dose\nfemale,45,1.5\nmale,47,2.25\nfemale,49,0.1\n",
    "capitals": CLEAN.upper(),
    "padding": CLEAN.replace(",", "\N{NO-BREAK SPACE},"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.strip(),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "byte order mark": '\ufeff"age"' + CLEAN[3:],
    "empty rows": "\n \n,,\n" + CLEAN.replace("\n47", "\n\n  \n,,\n47") + ",,\n\n",
    "a separator ends each line": CLEAN.replace("\n", ",\n"),
    "row labels": ",age,dose,sex\n0,45,1.5,female\n1,47,2.25,male\n2,49,0.1,female\n",
    "a column of notes": 'age,dose,sex,note\n45,1.5,female,"a,\n""b"""\n47,2.25,male,5\n49,0.1,female,#\n',
    "other numerals": "age,dose,sex\n+45,1.50,female\n47.0,225e-2,male\n049,.1,female\n",
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_other_ways_to_save_a_table_read_the_same(read, text):
    table = read(text, columns=COLUMNS, complete=True)
    assert (list(table), table.to_numpy().tolist(), list(table.index)) == (list(COLUMNS), ROWS, [0, 1, 2])


SETTLED = {
    "title": ("Patients of 2020\n" + CLEAN, "row 2 has more", "skip: 1"),
    "one word of title": ("# patients\n\n" + CLEAN, "row 3 has more", "skip: 1"),
    "title over semicolons": ("Patients\n" + SEMICOLONS, "row 1 has one cell", "skip: 1"),
    "padded title": ("Patients,,\n,,\n" + CLEAN, "column 2 has no name in row 1", "skip: 2"),
    "title as wide": ("Ward,North,Spring\n" + CLEAN, "no column 'age'", "skip: 1"),
    "separator line": ("sep=;\n" + SEMICOLONS, "row 2 has more", "skip: 1"),
    "no header": (BODY, "row 1 should name the columns", NAMES),
    "numbered header": ("0,1,2\n" + BODY, "row 1 should name the columns", f"{NAMES}\nskip: 1"),
    "units": ("age,dose,sex\nyears,mg,\n" + BODY, "column 'age', row 2,", f"{NAMES}\nskip: 2"),
    "decimal commas": (SEMICOLONS.replace(".", ","), "column 'dose', row 2 (and 2 more)", 'decimal: ","'),
    "cp1252": (CLEAN.replace("\n", ",é\n").replace(",é", ",x", 1).encode("cp1252"), "not utf-8", "encoding: cp1252"),
    "utf-16": (CLEAN.encode("utf-16"), "not utf-8", "encoding: utf-16"),
    "utf-16 unmarked": (CLEAN.encode("utf-16-le"), "not utf-8", "encoding: utf-16-le"),
    "two separators": (SEMICOLONS.replace("\n", ";a,b\n").replace("a,b", "c,d", 1), "row 1", 'separator: ";"'),
}


@pytest.mark.parametrize(("content", "place", "settings"), SETTLED.values(), ids=SETTLED)
def test_what_a_file_leaves_open_is_settled_by_the_setting_that_its_error_names(read, content, place, settings):
    message = fault(read, content, columns=COLUMNS)
    assert message.startswith("t.csv: ")
    assert place in message
    assert all(f"`{line.partition(':')[0]}" in message for line in settings.splitlines())
    assert message.endswith("in a file t.csv.yaml beside it.")
    assert read(content, settings, columns=COLUMNS).to_numpy().tolist() == ROWS


REFUSED = {
    "a word among numbers": (CLEAN.replace("47", "SECRET"), "column 'age', row 3, is no number"),
    "after empty rows": ("\n" + CLEAN.replace("\n47", "\n\nSECRET"), "column 'age', row 5, is no number"),
    "infinity": (CLEAN.replace("47", "1e999"), "column 'age', row 3, is too large"),
    "a short row": (CLEAN.replace("2.25,male", "SECRET"), "row 3 has fewer cells than row 1"),
    "a long row": (CLEAN.replace("\n47,2.25", "\n\n47,2,SECRET"), "row 4 has more cells than row 1"),
    "all rows long": (CLEAN.replace(".", ","), "row 2 has more cells than row 1"),
    "an open quote": (CLEAN.replace("2.25", '"SECRET'), "row 3 cannot be split into cells"),
    "one name twice": ("SECRET,dose, secret\n1,2,3\n", "columns 1 and 3 have the same name"),
    "no header, and text": ("SECRET,male\nother,male\n", "row 1 should name the columns"),
    "a second header": (CLEAN + CLEAN, "a value that a later row repeats"),
    "thousands": ("age;cells\n45;1.234\n47;980\n", "column 'cells', row 2, has a point that may mark"),
    "text or missing": ("age,region\n45,EU\n47,NA\n", "column 'region', row 3, has a word that may be"),
    "one label in two cases": ("a\nSECRET\nb\nsecret\n", "column 'a', row 4, differs from an earlier row only in"),
    "totals": ("id,age\nSECRET,45\nb,47\nTotal,92\n", "row 4 looks like a row of totals"),
    "nothing": (" \n\n", "it is empty"),
    "a workbook": (b"PK\x03\x04\x14\x00SECRET\xff", "A workbook or an archive"),
}


@pytest.mark.parametrize(("content", "words"), REFUSED.values(), ids=REFUSED)
def test_a_faulty_table_is_refused_by_its_place_and_no_cell_is_quoted(read, content, words):
    message = fault(read, content)
    assert words in message
    assert "secret" not in message.lower()


def test_without_columns_each_has_the_type_that_it_holds(read):
    table = read(" Age ,dose,sex,id,day\n45,1.5,female,12345678901234567,2020-01-02\n47,,,22345678901234567,\n")
    assert list(table) == ["Age", "dose", "sex", "id", "day"]
    assert [table["Age"].dtype, table["dose"].dtype] == [np.int64, np.float64]
    assert table.iloc[0].tolist() == [45, 1.5, "female", "12345678901234567", "2020-01-02"]
    assert table.iloc[1].isna().tolist() == [False, True, True, False, True]


def test_a_table_may_have_one_column_or_no_rows(read):
    assert read("age\n45\n47\n")["age"].tolist() == [45, 47]
    assert read("age,dose,sex\n", columns=COLUMNS, complete=True).shape == (0, 3)


def test_a_missing_value_keeps_its_row(read):
    text = CLEAN.replace("47", "#N/A")
    assert read(text)["age"].isna().tolist() == [False, True, False]
    assert "column 'age', row 3, has no value" in fault(read, text, complete=True)


def test_a_sites_words_for_missing_replace_the_usual_ones(read):
    table = read("age,region\n?,NA\n-99.0,?\n45,EU\n", 'missing: ["?", -99]')
    assert table.fillna({"age": 0, "region": ""}).to_numpy().tolist() == [[0, "NA"], [0, ""], [45, "EU"]]


def test_a_word_for_missing_is_taken_as_written(read):
    assert read("a\nno\n010\n8\n", "missing: [no, 010]")["a"].isna().tolist() == [True, True, False]


def test_levels_are_matched_by_text_or_by_number(read):
    table = read("ill,stage\n1.0, II\nFALSE,na\n", columns={"ill": [0, 1], "Stage": ["NA", "i", "ii"]})
    assert (table["ill"].cat.codes.tolist(), table["Stage"].tolist()) == ([1, 0], ["ii", "NA"])
    message = fault(read, CLEAN.replace(",male", ",SECRET"), columns=COLUMNS)
    assert "column 'sex', row 3, is none of the job's levels, which are 'female', 'male'" in message


def test_an_accent_matches_however_it_is_stored(read):
    table = read("Re\u0301gion\nZu\u0308rich\n", columns={"région": ["Zürich"]})
    assert table["région"].tolist() == ["Zürich"]


def test_a_job_can_say_what_a_column_holds(read):
    assert read("id\n007\nA1\n", columns={"id": str})["id"].tolist() == ["007", "A1"]
    assert "column 'sex', row 2 (and 2 more), is no number" in fault(read, CLEAN, columns={"sex": float})
    assert "a list of names" in fault(read, CLEAN, columns={"age": int})


def test_a_header_of_numbers_can_be_confirmed(read):
    assert list(read("id,2019\na,1\n", "header: true")) == ["id", "2019"]


def test_every_float_is_read_exactly(read):
    values = np.random.default_rng(0).normal(size=500) * 10.0 ** np.arange(-250, 250)
    assert read("x\n" + "\n".join(map(repr, values.tolist())))["x"].tolist() == values.tolist()


def test_a_files_own_settings_win_over_the_jobs(read, tmp_path):
    (tmp_path / "t.csv").write_text("Title\n" + SEMICOLONS.replace(".", ","))
    (tmp_path / "t.csv.yaml").write_text("skip: 1")
    assert ccwf.Context().table(tmp_path / "t.csv", settings={"skip": 5, "decimal": ","}).to_numpy().tolist() == ROWS


def test_row_labels_are_no_column_unless_they_are_asked_for(read):
    assert read(SAME["row labels"]).to_numpy().tolist() == ROWS
    assert read(SAME["row labels"], columns=["column 1"])["column 1"].tolist() == [0, 1, 2]


def test_true_and_false_are_numbers_in_any_case(read):
    assert read("a\nTRUE\nFalse\ntrue\n")["a"].tolist() == [1, 0, 1]


def test_a_file_is_parsed_again_only_if_it_has_changed(read, monkeypatch):
    first = read(CLEAN)
    first.loc[0, "age"] = 0
    assert read(CLEAN.replace("45", "46"))["age"][0] == 46
    monkeypatch.setattr("ccwf.tables.reader.read_cells", None)
    assert read(CLEAN).to_numpy().tolist() == ROWS


@pytest.mark.parametrize(
    "settings",
    [
        "seperator: x",
        r"separator: \t",
        "encoding: hex",
        "skip: -1",
        "header: false",
        "skip:",
        "skip: 1\nskip: 2",
        "decimal: ,",
        "- x",
    ],
)
def test_a_wrong_setting_is_refused(read, settings):
    assert fault(read, CLEAN, settings).startswith("t.csv.yaml: ")


def test_parquet_reads_as_csv_does_and_keeps_its_other_types(read):
    frame = pd.read_csv(io.StringIO(CLEAN.upper())).assign(zip=["01", "02", None], day=pd.Timestamp("2020-01-02"))
    content = frame.set_index("AGE").to_parquet()
    assert read(content, name="t.parquet", columns=COLUMNS).to_numpy().tolist() == ROWS
    assert read(content, name="t.parquet").iloc[0].tolist() == [45, 1.5, "FEMALE", "01", pd.Timestamp("2020-01-02")]
    assert "column 'zip', row 3, has no value" in fault(read, content, name="t.parquet", complete=True)
    assert "not a Parquet file" in fault(read, CLEAN, name="t.parquet")


def test_a_column_of_bytes_does_not_keep_the_others_from_being_read(read):
    content = pd.DataFrame({"scan": [b"\xff"], "age": [45]}).to_parquet()
    assert read(content, name="t.parquet").iloc[0].tolist() == [b"\xff", 45]


def test_the_server_invents_no_rows():
    with pytest.raises(ccwf.Error, match="at the server"):
        ccwf.Context(site="server").table("{data}/t.csv", invent=pd.DataFrame)


def test_a_path_is_only_ever_a_file(tmp_path):
    with pytest.raises(ccwf.Error, match="no such file"):
        ccwf.Context().table("http://127.0.0.1:1/t.csv")
    with pytest.raises(ccwf.Error, match="this is not a file"):
        ccwf.Context().table(tmp_path)


@pytest.mark.parametrize(("columns", "shared"), [(None, "column number 2, row 3"), (["Ada"], "column 'Ada', row 3")])
def test_a_columns_name_leaves_the_site_only_if_the_job_gave_it(read, columns, shared):
    with pytest.raises(ccwf.Error, match="column 'Ada', row 3") as caught:
        read("gene,Ada\na,1\nb,x\nc,2\n", columns=columns)
    assert outline(caught.value).startswith(f"a table: {shared}")


@pytest.mark.parametrize(
    ("text", "kept", "shared"),
    [
        ("id,age\na,1\nb,x\nc,x\nd,x\n", "row 3 (and 2 more)", "column number 2, row 3, is no number"),
        ("id,age\na,45\nb,47\nTotal,92\n", "row 4 looks like", "its last row looks like"),
    ],
)
def test_an_error_leaves_the_site_without_a_count_of_rows(read, text, kept, shared):
    with pytest.raises(ccwf.Error) as caught:
        read(text)
    assert kept in str(caught.value)
    assert outline(caught.value).startswith(f"a table: {shared}")
