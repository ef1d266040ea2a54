"""That each template trains is checked from the wheel, in tests/end_to_end/test_install.py."""

import runpy

import pytest
from click.testing import CliRunner

import ccwf
from ccwf.cli import main
from ccwf.job.load import load_job
from tests.end_to_end.harness import ROOT, files_in


def new(*arguments):
    return CliRunner().invoke(main, ["new", *map(str, arguments)]).exit_code


@pytest.mark.parametrize("name", ["hearts", "no", "007", "a: b #c", "größe"])
def test_the_job_has_its_folders_name(tmp_path, name):
    assert new(tmp_path / name) == 0
    assert load_job((tmp_path / name).rename(tmp_path / "moved")).name == name


def test_the_workflow_template_borrows_the_training_code(tmp_path):
    assert new(tmp_path / "job", "--template", "workflow") == 0
    assert set(files_in(tmp_path / "job")) == {"README.md", "job.yaml", "task.py", "workflow.py"}
    assert [workflow.name for workflow in load_job(tmp_path / "job").workflows] == ["committee"]


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "task.py").write_text("mine")
    assert [new(tmp_path), new(tmp_path / "task.py"), new(tmp_path / "task.py" / "below")] == [2, 2, 2]
    assert files_in(tmp_path) == {"task.py": b"mine"}


@pytest.fixture
def score(tmp_path):
    """Of the NumPy template after one round on a CSV file with this text, or with None on no data."""
    new(tmp_path / "job")
    task = runpy.run_path(tmp_path / "job" / "task.py")
    defaults = load_job(tmp_path / "job").params | {"features": 1, "classes": 2}

    def score(text, **params):
        for part in ("train", "test") if text else ():
            (tmp_path / f"{part}.csv").write_text(text, "utf-8")
        ctx = ccwf.Context(data=tmp_path if text else None, params=defaults | params)
        return task["evaluate"](task["train"](task["initial_model"](ctx), ctx).weights, ctx)

    return score


@pytest.mark.parametrize("start", ["", "pressure,ill\n", "\ufeff", '\ufeff"pressure","ill"\r\n'])
def test_a_site_with_data_trains_on_that(score, start):
    result = score(f"{start}110,0\n120,0\n160,1\n", center=[135], scale=[15])
    assert (result.examples, result.metrics) == (3, {"accuracy": 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,0\n", "train.csv has 3 columns, but job.yaml says 1 features and a class"),
        ("1,0\nSmith,1\n,1\n2,2\n", "train.csv: in 3 rows, a value is no number or the class is not 0 to 1"),
        (None, "this site has no data: give --data to a simulation, or set data in its kit's settings.yaml"),
    ],
)
def test_unusable_data_is_refused_without_being_quoted(score, text, message):
    with pytest.raises(ValueError) as caught:
        score(text, make_up_data=False)
    assert str(caught.value) == message


def test_all_templates_read_data_alike():
    tasks = [path.read_text() for path in ROOT.glob("ccwf/templates/*/task.py")]
    assert len({task[task.index("def site_data") :] for task in tasks}) == 1
