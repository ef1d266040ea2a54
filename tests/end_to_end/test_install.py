"""Each way to install runs a job outside the checkout. Dependencies are borrowed, so nothing is downloaded."""

import functools
import os
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

import ccwf
from ccwf.simulation.backend import cores
from tests.end_to_end.harness import COMPLETED, ROOT, files_in, run

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="only a git checkout knows its tracked files")

# A git hook's variables would point git at the checkout, and PYTHONPATH could do so for Python.
ENV = {name: value for name, value in os.environ.items() if not name.startswith("GIT_") and name != "PYTHONPATH"}
TEMPLATES = ("numpy", "sklearn", "pytorch", "workflow")  # tests/frameworks runs the others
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


def install(env, requirement):
    """Returns the new environment's site-packages."""
    venv.create(env, symlinks=True)
    (packages,) = env.glob("lib/python*/site-packages")
    # The .pth files in a directory that is added this way are not read, so an editable ccwf there stays out of sight.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    run(
        "-m",
        "pip",
        "install",
        "--ignore-installed",
        *offline,
        requirement,
        program=env / "bin" / "python",
        env=ENV,
        cwd=env,
    )
    return packages


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The site-packages of each way to install. The source that they came from is gone."""
    home = tmp_path_factory.mktemp("installed")
    source = home / "source"
    for name in run("-c", f"safe.directory={ROOT}", "ls-files", "-z", program="git", cwd=ROOT).out.split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    packages = {way: install(home / way.__name__, way(source)) for way in (git_url, wheel)}
    shutil.rmtree(source)
    return packages


def command_of(packages, name, cwd):
    return functools.partial(run, program=packages.parents[2] / "bin" / name, cwd=cwd, env=ENV)


@pytest.mark.parametrize("way", [wheel, git_url])
def test_an_install_is_one_typed_package(installed, way, tmp_path):
    packages = installed[way]
    homes = [Path(line).parent for line in command_of(packages, "python", tmp_path)("-c", WHERE).out.splitlines()]
    assert homes == [packages / "ccwf", packages / "ccwf" / "controllers", packages / "ccwf" / "executors"]
    assert (packages / "ccwf" / "py.typed").exists()
    assert {path.name for path in packages.iterdir() if not path.suffix} == {"ccwf"}


def test_git_installs_the_files_that_the_wheel_does(installed):
    def files(way):
        return {name: data for name, data in files_in(installed[way] / "ccwf").items() if not name.endswith(".pyc")}

    assert files(git_url) == files(wheel)


@pytest.mark.parametrize(("way", "template"), [(git_url, "numpy"), *((wheel, template) for template in TEMPLATES)])
def test_an_installed_copy_runs_a_template(installed, way, template, tmp_path):
    command = command_of(installed[way], "ccwf", tmp_path)
    command("new", "mine", "--template", template)
    assert (tmp_path / "mine" / "README.md").exists()
    command("check", "mine")
    # Each worker imports the template's libraries, so there is room for only one.
    command("simulate", "mine", "-n", 5, "--backend", "pool", "--cpus-per-site", cores() * 0.6)
    result = ccwf.JobResult.load(tmp_path / "runs" / "mine")
    assert result.status == COMPLETED
    assert result.workflows[0]["rounds"][-1]["metrics"]["accuracy"] > 0.8  # chance is 0.25
