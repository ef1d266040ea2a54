"""Accented names where Python takes file names for ASCII."""

import os
import sys

import pytest

from tests.end_to_end.harness import run, write_job

ASCII = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always UTF-8")


def test_a_command_takes_accented_folders_files_and_names(tmp_path):
    folder = write_job(tmp_path / "données", name="größe")
    (folder / "übersicht.md").touch()
    run("simulate", folder, env=ASCII, cwd=tmp_path)
    assert (tmp_path / "runs" / "größe" / "result.json").is_file()


def test_python_runs_an_accented_job_and_refuses_a_path_that_it_cannot_spell(tmp_path):
    write_job(tmp_path, name="größe")
    code = """
import ccwf
print(ccwf.simulate("job", backend="pool").status)
try:
    ccwf.simulate("job", workspace="\\xe9")
except ccwf.ConfigError as error:
    print(error)
"""
    status, refusal = run("-c", code, program=sys.executable, env=ASCII, cwd=tmp_path).out.splitlines()
    assert status == "FINISHED:COMPLETED"
    assert "PYTHONUTF8=1" in refusal
