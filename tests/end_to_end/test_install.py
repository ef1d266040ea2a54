"""Each way to install runs an example outside the checkout. Dependencies are borrowed, so nothing is downloaded."""

import os
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

import ccwf
from ccwf.cli.new import TEMPLATES
from tests.end_to_end.harness import COMPLETED, ROOT, run

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="only a git checkout knows its tracked files")

# A git hook's variables would point git at the checkout, and PYTHONPATH could do so for Python.
ENV = {name: value for name, value in os.environ.items() if not name.startswith("GIT_") and name != "PYTHONPATH"}
WHERE = """
import ccwf.controllers, ccwf.executors
for package in (ccwf, ccwf.controllers, ccwf.executors):
    print(package.__file__)
"""


def git(*arguments, cwd):
    return run(*arguments, program="git", cwd=cwd, env=ENV | {"GIT_CONFIG_GLOBAL": os.devnull}).out


def wheel(source):
    run("-m", "build", "--wheel", "--no-isolation", program=sys.executable, cwd=source, env=ENV)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    git("init", cwd=source)
    git("add", ".", cwd=source)
    git("-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Add everything", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in run("ls-files", "-z", program="git", cwd=ROOT).out.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_an_installed_copy_runs_digits_and_the_templates(tmp_path, source, requirement):
    env = tmp_path / "env"
    venv.create(env, symlinks=True)
    (packages,) = env.glob("lib/python*/site-packages")
    # The .pth files in a directory that is added this way are not read, so an editable ccwf there stays out of sight.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    outside = {"cwd": tmp_path, "env": ENV}
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    python = env / "bin" / "python"
    run("-m", "pip", "install", "--ignore-installed", *offline, requirement(source), program=python, **outside)
    shutil.copytree(source / "jobs" / "digits", tmp_path / "digits")
    shutil.rmtree(source)

    homes = [Path(line).parent for line in run("-c", WHERE, program=python, **outside).out.splitlines()]
    assert homes == [packages / "ccwf", packages / "ccwf" / "controllers", packages / "ccwf" / "executors"]
    assert (packages / "ccwf" / "py.typed").exists()
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"ccwf"}

    brief = ["--set", "job.sites=2", "--set", "swarm.num_rounds=3"]
    run("simulate", "digits", *brief, program=env / "bin" / "ccwf", **outside)
    result = ccwf.JobResult.load(tmp_path / "runs" / "digits")
    assert result.status == COMPLETED
    assert result.workflows[0]["best"]["value"] > 0.5

    for template in TEMPLATES if requirement is wheel else ():
        command = {"program": env / "bin" / "ccwf", **outside}
        run("new", f"my-{template}", "--template", template, **command)
        assert (tmp_path / f"my-{template}" / "README.md").exists()
        run("check", f"my-{template}", **command)
        run("simulate", f"my-{template}", "-n", 5, "--backend", "pool", **command)
        rounds = ccwf.JobResult.load(tmp_path / "runs" / f"my-{template}").workflows[0]["rounds"]
        assert rounds[-1]["metrics"]["accuracy"] > 0.8, template  # chance is 0.25
