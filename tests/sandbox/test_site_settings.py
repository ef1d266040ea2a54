"""The keys `sandbox`, `launcher` and `python`: their faults, the owner's check, and a site that cannot obey them."""

import os
import sys
import venv

import pytest

import ccwf
from ccwf.console.output import Output
from ccwf.kit.settings import SiteSettings, load_settings
from ccwf.owner.checks.executor import check_executor
from ccwf.owner.session import OwnerSession
from tests.end_to_end.harness import run
from tests.owner.conftest import Owner
from tests.sandbox import needs


@pytest.fixture
def owner(tmp_path):
    return Owner(tmp_path / "project")


def verdicts(owner):
    return list(check_executor(OwnerSession(owner.kit, Output(print))))


def program(folder, name, text):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)
    return folder / name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sandbox: true\nlauncher: [nice]", "Give only one of the two"),
        ("environment: [A]", "environment has no effect without 'sandbox: true'"),
        ("launcher: [nice]\nread_only: [/opt]", "read_only has no effect without"),
        ("sandbox: true\nenvironment: [A B]", "NAME or NAME=value, and 'A B' is neither"),
        ("launcher: [run, '{kit}']", "Its placeholders are {code}, {work}, {data}"),
        ("python: ''", "python must be a path"),
        ("sandbox:", "sandbox has no value"),
        ("policy: {sandbox: true}", "policy has no key 'sandbox'"),
    ],
)
def test_a_setting_that_would_not_be_in_force_is_a_fault(tmp_path, text, words):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(ccwf.ConfigError) as caught:
        load_settings(tmp_path, SiteSettings)
    assert words in str(caught.value)


def test_paths_start_from_the_kit_and_names_of_programs_stay(tmp_path):
    (tmp_path / "site.sif").touch()
    (tmp_path / "settings.yaml").write_text("launcher: [apptainer, exec, site.sif]\npython: python3")
    settings = load_settings(tmp_path, SiteSettings)
    assert (settings.launcher, settings.python) == (["apptainer", "exec", str(tmp_path / "site.sif")], "python3")
    (tmp_path / "settings.yaml").write_text("sandbox: true\nread_only: [models]\npython: env/bin/python")
    settings = load_settings(tmp_path, SiteSettings)
    assert (settings.read_only, settings.python) == ([str(tmp_path / "models")], str(tmp_path / "env/bin/python"))


def test_a_site_without_bubblewrap_does_not_start(owner, tmp_path):
    owner.configure(sandbox=True)
    error = run("site", owner.kit, code=2, env={**os.environ, "PATH": str(tmp_path)}).err
    assert "Install the package bubblewrap" in error


def test_what_bubblewrap_says_is_passed_on_with_what_to_fix(owner, tmp_path, monkeypatch):
    program(tmp_path / "bin", "bwrap", "echo 'bwrap: No permissions to create new namespace' >&2; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    owner.configure(sandbox=True)
    (verdict,) = verdicts(owner)
    assert "No permissions to create new namespace" in verdict.fix
    assert "user.max_user_namespaces" in verdict.fix


@needs.bubblewrap
def test_the_check_passes_with_a_sandbox_and_leaves_nothing(owner):
    owner.configure(sandbox=True, python=sys.executable, data={"one": "..", "two": "s3://bucket"})
    before = set(owner.kit.iterdir())
    assert [(verdict.subject, verdict.fix) for verdict in verdicts(owner)] == [("python", None), ("sandbox", None)]
    assert set(owner.kit.iterdir()) == before


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        (["no-such-launcher"], "no-such-launcher: not found"),
        (["sh", "-c", 'exec "$@" 3<&-', "closing"], "descriptor 3 was not passed on"),
        (["sh", "-c", 'rmdir {work}; exec "$@"', "hiding"], "must show {code} and {work}"),
        (["env"], "neither the kit nor the home folder"),
    ],
)
def test_the_check_says_what_a_launcher_lacks(owner, launcher, words):
    owner.configure(launcher=launcher)
    (verdict,) = verdicts(owner)
    assert words in verdict.fix


def test_another_python_must_exist_and_have_this_release(owner, tmp_path):
    python = tmp_path / "env" / "bin" / "python"
    owner.configure(python=str(python))
    assert "cannot be started here: No such file" in verdicts(owner)[0].fix
    venv.create(tmp_path / "env", symlinks=True)
    assert f"{python} has no ccwf here, and the daemon has {ccwf.__version__}" in verdicts(owner)[0].fix
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "ccwf").mkdir()
    (packages / "ccwf" / "__init__.py").write_text("__version__ = '0.1.0'")
    assert f"{python} has ccwf 0.1.0 here" in verdicts(owner)[0].fix
