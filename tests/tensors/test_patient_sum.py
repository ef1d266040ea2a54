"""One patient moves a site's sum by at most `clip`, whatever the rows hold and however they are batched."""

import tracemalloc
from decimal import Decimal
from fractions import Fraction
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ccwf
from ccwf.tables.cells import TableFile, read_cells
from ccwf.tables.settings import TableSettings
from ccwf.tensors.patients import clipped_sum
from ccwf.tensors.patients.batches import pieces_of
from ccwf.tensors.patients.clipped_sum import sum_of_patients
from ccwf.tensors.patients.terms import STEPS, PatientSumTerms, grid_step

pytestmark = pytest.mark.filterwarnings("error")  # a warning would tell of a value
TERMS = PatientSumTerms({"b": (), "w": (2, 2)}, clip=1.5, rho=0.02)
ROWS = np.random.default_rng(0).normal(0, 0.4, (200, 5))
IDS = np.random.default_rng(1).integers(60, size=200)


def batches(rows, ids, size=32):
    for at in range(0, len(rows), size):
        some = rows[at : at + size]
        yield {"w": some[:, 1:].reshape(-1, 2, 2), "b": some[:, 0]}, ids[at : at + size]


def total(rows, ids, size=32, terms=TERMS):
    return sum_of_patients(lambda: batches(rows, ids, size), terms, None)


def test_each_patients_rows_are_added_across_batches_and_then_clipped():
    vectors = np.array([ROWS[id == IDS].sum(axis=0) for id in set(IDS)])
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    assert lengths.min() < TERMS.clip < lengths.max()
    expected = (vectors * np.minimum(1, TERMS.clip / lengths)).sum(axis=0)
    assert total(ROWS, IDS) * grid_step(TERMS) == pytest.approx(expected, abs=60 * grid_step(TERMS))


@pytest.mark.parametrize("rho", [1e-12, 0.02, 1000])
@pytest.mark.parametrize(
    ("value", "moves"),
    [(1, True), (-1e30, True), (1e300, True), (1e308, False), (5e-324, False), (np.nan, False), (-np.inf, False)],
)
def test_a_patient_with_1000_extreme_rows_moves_the_sum_by_at_most_clip(value, moves, rho):
    terms = TERMS._replace(rho=rho)
    places = np.random.default_rng(2).integers(200, size=1000)
    shift = total(np.insert(ROWS, places, value, axis=0), np.insert(IDS, places, 99), terms=terms)
    shift -= total(ROWS, IDS, terms=terms)
    share = sum(int(each) ** 2 for each in shift) / (2 * Fraction(rho) * STEPS**2)
    assert 0.8 < share <= 1 if moves else share == 0


def test_the_check_in_integers_holds_where_the_floats_are_wrong(monkeypatch):
    monkeypatch.setattr(clipped_sum.np, "sqrt", lambda squares: squares**0.5 * 0.999)
    assert not total(np.full((1, 5), 9.0), [1]).any()


def test_where_the_batches_are_cut_changes_no_bit_even_if_rows_cancel():
    rows = np.tile([[1e20], [0.5], [-1e20], [0.25]], (5, 5))
    assert len({total(rows, [7] * 20, size).tobytes() for size in (1, 2, 3, 7, 20)}) == 1


def test_an_id_is_one_patient_in_every_form_and_a_row_without_one_is_dropped():
    forms = [
        [17],
        np.array([17.0]),
        pd.Index([" 17"]),
        np.array([b"17"]),
        [np.int8(17)],
        pd.Series([17], dtype="Int64"),
        ["17.0"],
        ["0017"],
        ["\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT SEVEN}"],
        [Decimal("17.00")],
    ]
    missing = [[None], np.array([np.nan]), [""], pd.Series([None], dtype="string"), [pd.NaT], ["nan"], ["<NA>"]]
    row = {"b": [0.125], "w": np.zeros((1, 2, 2))}
    found = sum_of_patients(lambda: [(row, ids) for ids in forms + missing], TERMS, None)
    assert found[0] * grid_step(TERMS) == pytest.approx(1.25, abs=1e-6)
    others = [["170"], ["-17"], ["17.1"], ["17.10"], [0], ["000"], ["ab 1"], ["AB  1"]]
    others += [[UUID(int=255)], [str(UUID(int=255)).upper()]]
    count = PatientSumTerms({"patients": ()}, 1, 0.5, counts_patients=True)
    found = sum_of_patients(lambda: [(row, ids) for ids in [*forms, *missing, *others]], count, None)
    assert found * grid_step(count) == pytest.approx([8], abs=1e-6)


@pytest.mark.parametrize("first", [7, 10**17])
def test_a_missing_id_in_a_parquet_file_changes_no_other_id(tmp_path, first):
    pq.write_table(pa.table({"mrn": [first, first + 1, None]}), tmp_path / "t.parquet")
    ids = read_cells(TableFile(tmp_path / "t.parquet", TableSettings(), deployed=False)).text("mrn")
    given = [({"b": np.zeros(3), "w": np.zeros((3, 2, 2))}, ids)]
    assert [ids for ids, _ in pieces_of(given, TERMS)] == [[str(first), str(first + 1)]]


@pytest.mark.parametrize("values", [[1, None], [1, 10**400], pd.Series([True, None], dtype="boolean")])
def test_a_value_that_makes_objects_of_a_batch_costs_only_its_own_patient(values):
    found = sum_of_patients(lambda: [({"b": values, "w": np.zeros((2, 2, 2))}, [1, 2])], TERMS, None)
    assert found[0] * grid_step(TERMS) == pytest.approx(1, abs=1e-6)


def test_tensors_serve_as_rows_and_as_ids():
    torch = pytest.importorskip("torch")
    rows = torch.tensor(ROWS, requires_grad=True)
    assert np.array_equal(total(rows, torch.tensor(IDS)), total(ROWS, IDS))
    assert np.array_equal(total(rows, list(torch.tensor(IDS))), total(ROWS, IDS))


def test_no_rows_give_zeros_of_the_layout():
    for given in ([], [({"b": [], "w": []}, [])]):
        assert sum_of_patients(given.copy, TERMS, None).tolist() == [0] * 5


@pytest.mark.parametrize(("grouped", "calls"), [(True, 1), (False, 2)])
def test_memory_is_bounded_and_the_sum_is_the_same(monkeypatch, tmp_path, grouped, calls):
    terms = PatientSumTerms({"w": (5000,)}, clip=100, rho=0.5)
    ids = np.sort(IDS) if grouped else IDS
    begun = []

    def rows():
        begun.append(True)
        for number, id in enumerate(ids):
            yield {"w": np.random.default_rng(number).normal(size=(1, 5000))}, [id]

    expected = sum_of_patients(rows, terms, tmp_path)
    begun.clear()
    monkeypatch.setattr(clipped_sum, "MAX_HELD", 4 * 8 * 5000)
    monkeypatch.setattr("ccwf.tensors.patients.batches._PIECE", 5000)
    tracemalloc.start()
    try:
        found = sum_of_patients(rows, terms, tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(found, expected)
    assert (len(begun), list(tmp_path.iterdir())) == (calls, [])
    assert peak < 20 * 8 * 5000  # of about 60 patients


ROW = {"b": np.zeros(1), "w": np.zeros((1, 2, 2))}


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (None, "yields pairs"),
        ([ROW], "yields pairs"),
        ((ROW, [1]), "yields pairs"),
        ([(ROW, None)], "patient ids, as a list"),
        ([(ROW, "a")], "patient ids, as a list"),
        ([(ROW, np.array(1))], "patient ids, as a list"),
        ([(ROW, [[1]])], "a patient id is a whole number or text, and not a list"),
        ([(ROW, [1, 2])], r"'b' .* has the shape \(1,\), and not \(2,\)"),
        ([(ROW | {"b": np.array(["many"], object)}, [1])], "'b' has dtype object"),
        ([({"b": [0]}, [1])], "lacks 'w'"),
        ([(ROW | {"c": [0]}, [1])], "has 'c', which `shapes` lacks"),
    ],
)
def test_a_malformed_batch_is_named(given, complaint):
    with pytest.raises(ccwf.Error, match=complaint):
        sum_of_patients(lambda: given, TERMS, None)
