import json
from importlib.metadata import entry_points

import pytest

from ccwf.job.plugins import installed_plugins


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, text):
        (info := tmp_path / name / f"{name}-1.0.dist-info").mkdir(parents=True)
        (info / "entry_points.txt").write_text(text)
        monkeypatch.syspath_prepend(info.parent)

    return install


@pytest.mark.parametrize("kind", ["workflows", "executors"])
def test_it_finds_what_the_standard_library_finds(tmp_path, kind):
    expected = {point.name: point.load() for point in entry_points(group=f"ccwf.{kind}")}
    assert expected
    assert {name: point.load() for name, point in getattr(installed_plugins(tmp_path), kind).items()} == expected


def test_spaces_extras_comments_and_other_groups_are_read_as_the_format_says(install, tmp_path):
    before = installed_plugins(tmp_path).workflows
    group = "[ccwf.workflows]\n# no = a:b\nmy flow=json : JSONDecoder.decode [extra]"
    install("one", f"[other]\nx = a:b\n\n{group}\n[last]\ny = a:b")
    added = {name: point.load() for name, point in installed_plugins(tmp_path).workflows.items() if name not in before}
    assert added == {"my flow": json.JSONDecoder.decode}


def test_the_package_that_comes_first_on_the_path_wins(install, tmp_path):
    install("later", "[ccwf.workflows]\nflow = json:dumps")
    install("earlier", "[ccwf.workflows]\nflow = json:loads")
    assert installed_plugins(tmp_path).workflows["flow"].load() is json.loads


def test_another_packages_workflow_is_used_by_its_name(install, job):
    install("one", "[ccwf.workflows]\nring = ccwf.controllers:Cyclic")
    assert type(job.write("workflows: [{use: ring}]").load().workflows[0].controller).__name__ == "Cyclic"
