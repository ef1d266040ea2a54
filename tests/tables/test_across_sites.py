"""What a job leaves to its files must be the same at all sites, or the job fails."""

import numpy as np
import pytest

import ccwf
from ccwf.codec import encode
from ccwf.controllers import Cyclic, Swarm
from ccwf.tables.shapes import MAX_COLUMNS, ColumnShape, TableShape
from tests.end_to_end.harness import write_job
from tests.support.federation import SITES, run_job

CLEAN = "age,dose,sex\n45,1.5,f\n47,2,m\n49,3,f\n"
REORDERED = "dose,age,sex\n1.5,45,f\n2,47,m\n3,49,f\n"
DIFFERENT = {
    "order": (REORDERED, "is in place"),
    "spelling": (CLEAN.replace("age", "Age"), "has its name spelled otherwise"),
    "labels": (CLEAN.replace(",f", ",F").replace(",m", ",M"), "upper case"),
    "type": (CLEAN.replace(",f", ",0").replace(",m", ",1"), "numbers"),
}


@pytest.fixture
def run(tmp_path):
    def run(text_at_b, columns=None, workflow=Swarm):
        for site in SITES:
            (tmp_path / f"{site}.csv").write_text(text_at_b if site == "b" else CLEAN)

        def train(weights, ctx):
            table = ctx.table(tmp_path / f"{ctx.site}.csv", columns=columns)
            return ccwf.Result(weights={"w": table.to_numpy()[:, :2].astype(float).mean(axis=0)}, examples=3)

        return run_job(workflow(num_rounds=1), model=lambda ctx: {"w": np.zeros(2)}, train=train, evaluate=None)

    return run


@pytest.mark.parametrize("workflow", [Swarm, Cyclic])
@pytest.mark.parametrize(("text", "words"), DIFFERENT.values(), ids=DIFFERENT)
def test_a_table_that_differs_at_one_site_fails_the_job(run, text, words, workflow):
    message = run(text, workflow=workflow).error["message"]
    assert all(part in message for part in ("column ", " at b", words, "`columns`"))


def test_named_columns_settle_order_and_spelling_and_levels_settle_labels(run):
    assert run(REORDERED.replace("age", "AGE"), ["age", "dose", "sex"]).model()["w"][0] == 47
    assert "upper case" in run(REORDERED.upper(), ["age", "dose", "sex"]).error["message"]
    assert run(REORDERED.upper(), {"age": float, "dose": float, "sex": ["f", "m"]}).model()["w"][0] == 47


@pytest.mark.parametrize(
    "text",
    [
        '"","age","dose","sex"\n"1",45,1.5," f"\n"2",47,2,"m "\n"3",49,3,"f"\n',
        "age;dose;sex\n45.0;1;\n49;2;\n",
    ],
    ids=["as R saves it", "an empty column"],
)
def test_a_table_that_is_only_saved_otherwise_trains(run, text):
    assert run(text).model()["w"][0] == 47


@pytest.mark.parametrize("backend", ["processes", "pool"])
def test_a_simulation_names_the_column(tmp_path, backend):
    (tmp_path / "north.csv").write_text(CLEAN)
    (tmp_path / "south.csv").write_text(REORDERED)
    code = "def train(weights, ctx):\n    return ccwf.Result(weights=weights, examples=len(ctx.table()))"
    job = write_job(tmp_path, code, table="{data}/{site}.csv", sites=["north", "south"])
    result = ccwf.simulate(job, data=tmp_path, backend=backend, workspace=tmp_path / "w")
    assert "column 'age' of the table at" in result.error["message"]


def test_a_description_is_small_and_holds_no_name():
    columns = [ColumnShape(f"patient {n}", n, f"Patient {n}", "numbers", None) for n in range(10 * MAX_COLUMNS)]
    message = encode(TableShape.of("a", columns, with_names=False))
    assert b"atient" not in message
    assert len(message) < 2**17
