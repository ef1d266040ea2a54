"""That each template trains is checked from the wheel, in tests/end_to_end/test_install.py."""

import pytest
from click.testing import CliRunner

from ccwf.cli import main
from ccwf.job.load import load_job
from tests.end_to_end.harness import files_in


def new(*arguments):
    return CliRunner().invoke(main, ["new", *map(str, arguments)]).exit_code


@pytest.mark.parametrize("name", ["hearts", "no", "007", "a: b #c", "größe"])
def test_the_job_has_its_folders_name(tmp_path, name):
    assert new(tmp_path / name) == 0
    assert load_job((tmp_path / name).rename(tmp_path / "moved")).name == name


def test_the_workflow_template_borrows_the_training_code(tmp_path):
    assert new(tmp_path / "job", "--template", "workflow") == 0
    assert set(files_in(tmp_path / "job")) == {"README.md", "job.yaml", "rows.py", "task.py", "workflow.py"}
    assert [workflow.name for workflow in load_job(tmp_path / "job").workflows] == ["committee", "cross_site_eval"]


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "task.py").write_text("mine")
    assert [new(tmp_path), new(tmp_path / "task.py"), new(tmp_path / "task.py" / "below")] == [2, 2, 2]
    assert files_in(tmp_path) == {"task.py": b"mine"}
