"""What every study gets from its base: agreed columns and levels, the floor, and the same output after a fault."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccwf.controllers.studies.floor import hidden_among_totals
from ccwf.execution.disclosure import Disclosure
from tests.support.studies import CompleteTally, Tally, run_studies


def csv(header, *rows):
    """Each row is its text, or its text and how often it occurs."""
    pairs = [(row, 1) if isinstance(row, str) else row for row in rows]
    return "\n".join([header, *(text for text, times in pairs for _ in range(times))]) + "\n"


USUAL = csv("age,sex", ("50,male", 6), ("60,female", 7))


def at_sites(c=USUAL, b=USUAL, a=USUAL, **more):
    return {"a": a, "b": b, "c": c, **more}


def output_of(tables, *studies, **options):
    outcome = run_studies(tables, *(studies or [Tally()]), **options)
    assert outcome.error is None, outcome.error
    return outcome.outputs[-1]


def error_of(tables, *studies, **options):
    """As it leaves a deployed site."""
    outcome = run_studies(tables, *(studies or [Tally()]), disclosure=Disclosure(), **options)
    assert outcome.error
    return json.dumps(outcome.error)


def test_the_output_does_not_depend_on_how_the_sites_save_their_tables():
    saved_otherwise = at_sites(
        a="\ufeff" + csv(" SEX ;Age", ("FEMALE ;60", 7), ("Male;50", 3), ("male;50.0", 3)),
        b=csv(
            '"","Sex","age"',
            *(f'"{row}","{"Male" if row < 6 else "Female"}",{50 + 10 * (row >= 6)}' for row in range(13)),
        ),
    )
    expected = {
        "study": "tally",
        "min_cell": 5,
        "secure": True,
        "rows": 39,
        "dropped": 0,
        "columns": {"age": 2160.0, "sex": {"unlisted": 0, "missing": 0, "female": 21, "male": 18}},
        "withheld": [],
    }
    assert json.dumps(output_of(saved_otherwise)) == json.dumps(output_of(at_sites())) == json.dumps(expected)


def test_the_jobs_spelling_and_order_win_and_numbers_as_levels_are_sorted_by_size():
    table = csv("sex,stage,arm", ("male,10,1.0", 5), ("female,9,2", 5))
    study = Tally(columns=["Sex", "Stage"], by="arm", categorical={"SEX": ["Male", "Female"], "stage": []})
    columns = output_of(at_sites(table, table, table), study)["columns"]
    assert {name: list(levels)[2:] for name, levels in columns.items()} == {
        "Sex": ["Male", "Female"],
        "Stage": ["9", "10"],
        "arm": ["1", "2"],
    }


def test_a_name_keeps_the_spelling_that_all_sites_share_whichever_site_leads():
    usual = csv("Größe,ECOG,Maß,Fuß", ("IIIa,10 mg,Süß,x", 5), ("HER2+,5 mg,m²,x", 5))
    other = csv("Größe, Ecog,MAß,FUSS", ("IIIa,10 mg,süß,x", 5), (" HER2+,5 MG,m²,x", 5))
    expected = [("ecog", ["5 mg", "10 mg"]), ("fuss", ["x"]), ("Größe", ["HER2+", "IIIa"]), ("maß", ["m²", "süß"])]
    for tables in (at_sites(usual, usual, other), at_sites(other, usual, usual)):
        assert [(name, list(levels)[2:]) for name, levels in output_of(tables)["columns"].items()] == expected


def test_a_tiny_site_a_rare_level_and_a_column_of_names_give_nothing_away():
    def table(site, *rows):
        sexes = [sex for sex, times in rows for _ in range(times)]
        return csv("name,sex", *(f"{'Okafor' if n < 5 else f'Zed{site}{n}'},{sex}" for n, sex in enumerate(sexes)))

    tables = {
        "a": table("a", ("male", 20), ("female", 30)),
        "b": table("b", ("male", 9), ("female", 9), ("xxy", 1)),
        "c": table("c", ("male", 2), ("female", 1)),
    }
    outcome = run_studies(tables, Tally(), disclosure=Disclosure(), records=True)
    [output] = outcome.outputs
    # The tiny site's rows count under the levels that others offer. One count would give the rare one away.
    assert output["columns"] == {"sex": {"unlisted": None, "missing": 0, "female": 40, "male": None}}
    assert [entry["what"] for entry in output["withheld"]] == ["the column name"]
    errors = [
        error_of(tables, Tally(columns=["name"])),
        error_of(tables, CompleteTally(columns=["sex"])),
        error_of(tables, Tally(), secure=False),
    ]
    assert "the column 'name' is refused" in errors[0]
    assert "categorical: {sex: [FIRST, SECOND]}" in errors[1]
    assert "a site has fewer than 5 rows" in errors[2]
    seen = repr([vars(outcome), errors]).lower()
    assert not [word for word in ("okafor", "zeda", "zedb", "xxy") if word in seen]


@pytest.mark.parametrize(
    ("values", "why"),
    [
        (lambda site: [(f"{site}{n}", 6) for n in range(4)], "no two sites share"),  # ids with six visits each
        (lambda site: [(f"n{n}", 5) for n in range(41)], "more than 40 levels"),
        (lambda site: [("smith", 5), *((f"{site}{n}", 1) for n in range(9))], "often enough"),
    ],
)
def test_columns_that_are_no_levels_are_left_out(values, why):
    output = output_of({site: csv("who", *values(site)) for site in "abc"})
    assert output["columns"] == {}
    assert why in output["withheld"][0]["why"]


def test_ids_that_are_numbers_are_left_out_unless_the_job_names_them():
    large = csv("id,dose,days", *(f"{n},{n}.5,{n}" for n in range(50)))
    tables = at_sites(csv("id,dose,days", "70,1,3", "71,2,3"), large, large)
    output = output_of(tables)
    assert list(output["columns"]) == ["days", "dose"]
    assert [entry["what"] for entry in output["withheld"]] == ["the column id"]
    assert list(output_of(tables, Tally(columns=["id"]))["columns"]) == ["id"]


def test_a_column_that_only_one_site_has_is_left_out_unnamed():
    output = output_of(at_sites(csv("age,secret,sex", ("1,1,male", 5))))
    assert list(output["columns"]) == ["age", "sex"]
    assert output["withheld"] == [{"what": "a column", "why": "only c has it"}]


def test_empty_sites_and_columns_work_and_complete_rows_are_counted():
    tables = at_sites(d="age,sex\n", e=csv("age,sex", (",male", 3), ("NA,", 3)))
    assert output_of(tables)["columns"]["sex"]["female"] is None  # it covers the three that are missing
    output = output_of(tables, CompleteTally(), min_examples=6)
    assert (output["rows"], output["dropped"], output["columns"]["age"]) == (39, 6, 2160)
    empty = csv("age,nothing", ("1,", 5))
    assert output_of(at_sites(empty, empty, empty))["columns"] == {"age": 15, "nothing": 0}
    output = output_of(at_sites(USUAL + ",male\n"), CompleteTally())
    assert (output["dropped"], output["withheld"][0]["what"]) == (None, "the number of dropped rows")


def test_the_strictest_floor_wins_on_totals_if_secure_and_else_on_each_sites_counts():
    table = csv("stage", ("i", 30), ("ii", 8), ("iii", 20))
    tables = at_sites(csv("stage", ("i", 30), ("ii", 6), ("iii", 20)), table, table)

    def counts(**options):
        return list(output_of(tables, **options)["columns"]["stage"].values())[2:]

    assert counts(secure=False) == counts(rules_at={"b": {"min_cell": 7}}) == [90, 22, 60]
    assert counts(secure=False, rules_at={"b": {"min_cell": 7}}) == [90, None, None]
    assert output_of(tables, rules_at={"c": {"min_cell": 9}})["columns"]["stage"] == {
        "unlisted": 22,
        "missing": 0,
        "i": 90,
        "iii": 60,
    }


@settings(max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=6))
def test_no_small_count_is_shown_or_follows_from_the_others(cells):
    totals = np.array(cells)
    hidden = hidden_among_totals(totals, 5)
    is_small = (totals > 0) & (totals < 5)
    assert not (is_small & ~hidden).any()
    assert hidden.any() == is_small.any()
    assert not 0 < totals[hidden].sum() < 5 or totals.sum() < 5


STATUS = csv("status", ("Dead", 6), ("alive", 7))


def test_an_event_is_zero_or_one_or_a_level():
    tables = at_sites(csv("status", "DEAD", "alive", "dead"), STATUS, STATUS)
    assert output_of(tables, Tally(columns=[], event={"status": "dead"}))["columns"] == {"status": 14}
    coded = csv("status", ("1", 6), ("2.0", 7), "3")
    study = Tally(columns=[], event={"status": "2"}, categorical=["status"])
    assert output_of(at_sites(coded, coded, coded), study)["columns"] == {"status": 21}
    flags = csv("status", ("TRUE", 6), ("false", 7))
    assert output_of(at_sites(flags, flags, flags), Tally(columns=[], event="status"))["columns"] == {"status": 18}


@pytest.mark.parametrize(
    ("tables", "arguments", "options", "expected"),
    [
        (
            at_sites(USUAL + "secret,male\n"),
            {"columns": ["age"]},
            {},
            ['"c"', "'age', in a row", "`categorical`", "`missing`"],
        ),
        (at_sites(csv("age,sex", ("secret,male", 5))), {}, {}, ['"c"', "'age', in a row, holds text", "`categorical`"]),
        (at_sites(csv("age,sex", ("1,1", 5))), {}, {}, ['"c"', "'sex', in a row, holds numbers"]),
        (at_sites(csv("age", ("1", 5))), {}, {}, ["c lacks the column 'sex'"]),
        ({"a": USUAL, "c": csv("age,secret,sex", ("1,1,male", 5))}, {}, {"secure": False}, ["a lacks column number 2"]),
        (at_sites(USUAL + "1,secret\n"), {"categorical": {"sex": ["male", "female"]}}, {}, ['"c"', "'sex', in a row"]),
        (at_sites(), {"event": "sex"}, {}, ["'sex', in a row, is neither 0 nor 1", "{sex: LEVEL}"]),
        (at_sites(USUAL + "1,secret\n"), {"event": {"sex": "male"}}, {}, ['"c"', "'sex', in a row, has a third level"]),
        (at_sites(), {"event": {"sex": "mail"}}, {}, ["more than one level besides 'mail'"]),
        (at_sites(), {"event": {"sex": "mail"}, "categorical": ["sex"]}, {}, ["in no row, or in too few", "'mail'"]),
        (at_sites("age,sex\n"), {}, {}, ["needs rows at 3 sites"]),
        (at_sites(), {}, {"rules_at": {"b": {"min_cell": 40}}}, ["together have fewer than 40 rows"]),
        (at_sites(), {}, {"rules_at": {"b": {"min_examples": 14}}}, ['"b"', "kept back"]),
    ],
)
def test_a_fault_names_its_place_and_its_remedy_and_no_cell_or_row(tables, arguments, options, expected):
    error = error_of(tables, Tally(**arguments), **options)
    assert [part for part in expected if part not in error] == [], error
    assert "secret" not in error
    assert not re.search(r"row \d", error)


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ({"columns": ["age", "AGE"]}, "named twice"),
        ({"columns": ["age"], "categorical": ["sex"]}, "does not use"),
        ({"categorical": {"sex": ["1", "1.0"]}}, "more than spelling"),
        ({"event": "dead", "categorical": ["dead"]}, "needs as numbers"),
        ({"event": {"a": "1", "b": "1"}}, "one column and level"),
        ({"event": {"a": "x"}, "categorical": {"a": ["y", "z"]}}, "lack 'x'"),
        ({"num_rounds": 2}, "one round"),
        ({"min_clients": 2}, "every site"),
    ],
)
def test_arguments_that_do_not_fit_are_found_before_the_start(arguments, fault):
    [(_, found)] = Tally(**arguments).check()
    assert fault in found


@pytest.mark.parametrize(("secure", "victims"), [(True, {2: "a", 4: "server", 6: "c"}), (False, {5: "b"})])
def test_a_study_that_is_killed_half_way_ends_with_the_same_output(secure, victims):
    undisturbed = run_studies(at_sites(), Tally(), secure=secure)
    for step, victim in victims.items():

        async def story(federation, step=step, victim=victim):
            await federation.after_messages(len(undisturbed.trace) * step // 8)
            federation.crash(victim)
            federation.start(victim)

        assert output_of(at_sites(), secure=secure, story=story) == undisturbed.outputs[0]


def test_a_table_that_changes_fails_the_job_until_it_is_restored():
    undisturbed = run_studies(at_sites(), Tally(), Tally(columns=["age"]))
    errors = []

    async def story(federation):
        await federation.after_messages(len(undisturbed.trace) // 3)
        for table in (USUAL + "70,male\n", USUAL + "70,male\n", USUAL):
            (federation.tables / "b.csv").write_text(table)
            federation.crash("b")
            federation.start("b")
            if federation.over:
                federation.resume()
            await federation.until(lambda: federation.over)
            errors.append(json.dumps(federation.outcome().error))

    outcome = run_studies(at_sites(), Tally(), Tally(columns=["age"]), story=story)
    assert ["has changed since the job first read it" in error for error in errors] == [True, True, False]
    assert outcome.outputs == undisturbed.outputs
    assert len(outcome.outputs) == 2
