"""Which jobs bring code that runs in the job process. No other job has anything imported from its folder."""

import sys
from pathlib import Path

import pytest

import ccwf
from ccwf.job.files.bundle import files_of
from ccwf.job.links import BUNDLE
from ccwf.job.load import load_for_engine, own_classes, own_classes_in

RAISES = "raise SystemExit('imported')"


@pytest.mark.parametrize(
    ("workflows", "overrides", "expected"),
    [
        ("[{use: swarm}, {use: cross_site_eval}]", {}, ()),
        ("[{use: swarm, strategy: {use: fedadam, lr: 1}}]", {"swarm.num_rounds": "3"}, ()),
        ("[{use: swarm, strategy: 'own:Rule'}]", {"swarm.strategy": "median"}, ()),
        ("[{use: swarm}, {use: 'own:Ring'}]", {}, ("the workflow 'own:Ring'",)),
        ("[{use: 'unittest.__main__:main'}]", {}, ("the workflow 'unittest.__main__:main'",)),
        ("[{use: installed}]", {}, ("the workflow 'installed'",)),
        ("[{use: fedavg, strategy: 'own:Rule'}]", {}, ("the strategy 'own:Rule'",)),
        ('[{use: swarm, strategy: {use: "own\\x3aRule"}}]', {}, ("the strategy 'own:Rule'",)),
        ("[{use: swarm}]", {"swarm.strategy": "own:Rule"}, ("the strategy 'own:Rule'",)),
        ("[{use: swarm, name: a.b}]", {"a.b.strategy": "{use: 'own:Rule'}"}, ("the strategy 'own:Rule'",)),
    ],
)
def test_workflows_and_strategies_are_found_without_an_import(job, workflows, overrides, expected):
    job.add("own.py", RAISES)
    assert own_classes_in(job.write(f"workflows: {workflows}").path, overrides) == expected


@pytest.mark.parametrize("record", ["own-1.dist-info", "own.EGG-INFO"])
def test_a_plugin_in_the_folder_counts_though_the_job_names_only_built_in_workflows(job, record):
    job.add(f"{record}/entry_points.txt", "[console_scripts]\nown = own:main")
    assert own_classes_in(job.path, {}) == ()
    job.add(f"{record}/entry_points.txt", "[ccwf.workflows]\nswarm = own:Ring")
    assert own_classes_in(job.path, {}) == (f"the plugins of {record!r}",)


def test_an_override_can_give_a_strategy_to_a_job_in_another_layout():
    (meta,) = Path(__file__).parents[1].rglob("toy-2.9/meta.json")
    assert own_classes_in(meta.parent, {"swarm.num_rounds": "2", "lr": "a:b"}) == ()
    assert own_classes_in(meta.parent, {"any id.strategy": "own:Rule"}) == ("the strategy 'own:Rule'",)


def test_the_check_of_links_has_none():
    assert own_classes({name: contents for name, (_, contents) in files_of(BUNDLE.data).items()}, {}) == ()


def test_the_engine_imports_them_only_if_it_may_and_else_keeps_out_of_the_folder(job):
    job.add("own.py", RAISES)
    before = (list(sys.path), Path.cwd())
    load_for_engine(job.path, {}, ("a", "b"), allow_own_classes=False)
    with pytest.raises(ccwf.NotAuthorized, match="the strategy 'own:Rule' would run outside its sandbox"):
        load_for_engine(job.path, {"swarm.strategy": "own:Rule"}, ("a", "b"), allow_own_classes=False)
    assert (sys.path, Path.cwd()) == before


def test_a_file_cannot_stand_in_for_a_module_that_a_built_in_workflow_imports(job, tmp_path, monkeypatch):
    record = tmp_path / "installed" / "late-1.dist-info"
    record.mkdir(parents=True)
    (record / "entry_points.txt").write_text("[ccwf.workflows]\nswarm = imported_late:Swarm")
    (record.parent / "imported_late.py").write_text("from ccwf.controllers.swarm import Swarm")
    monkeypatch.syspath_prepend(record.parent)
    job.add("imported_late.py", RAISES)
    job.load()
    assert Path(sys.modules.pop("imported_late").__file__).parent == record.parent
