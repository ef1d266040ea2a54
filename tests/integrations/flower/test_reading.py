"""From an app's pyproject.toml and its overrides to a job. Nothing here needs flwr."""

import subprocess
import sys
from importlib.metadata import PackageNotFoundError, distribution

import pytest

import ccwf
from ccwf.execution import requirements
from ccwf.job.files.shipping import check_and_pack
from ccwf.job.load import load_job, own_classes_in
from ccwf.job.overrides import from_values
from ccwf.simulation.backend import Backend
from ccwf.simulation.simulate import Simulation
from tests.cli.inline import ccwf as command

FEDERATIONS = """[tool.flwr.federations]
default = "large"
small.options.num-supernodes = 3
large.options.num-supernodes = {}
"""


def typed(values):
    return {key: (type(value), value) for key, value in values.items()}


def prepare(app, sites=None, **more):
    return Simulation.prepare(app.path, sites, app.path.parent / "run", None, {}, False, False, Backend(), **more)


@pytest.fixture
def as_if_flwr_were_installed(monkeypatch):
    monkeypatch.setattr(requirements, "check_requirements", lambda requires: None)


def test_an_app_is_a_job_of_one_workflow_whose_params_are_its_flat_run_config(app):
    spec = app.load(sites="north,east")
    ((name, _, run, _),) = spec.workflows
    assert (spec.name, spec.layout, name, run.expected_rounds) == ("demo", "flower", "flower", 3)
    assert (run.starting_client, run.result_clients) == ("north", ["north"])
    assert (spec.executor.server_app, spec.executor.client_app) == ("demo.server_app:app", "demo.client_app:app")
    expected = {"num-server-rounds": 3, "lr": 0.01, "model": "1.9", "shuffle": True, "server.strategy": "avg"}
    assert typed(spec.params) == typed(expected)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("lr=1e-3", 0.001),
        ("lr=1", 1),
        ("lr=.5", 0.5),
        ("params.lr=1_000", 1000),
        ('lr="auto"', "auto"),
        ("shuffle=False", False),
        ("model=1.10", "1.10"),
        ("model=a b#c", "a b#c"),
        ("model=[1, 2]", "[1, 2]"),
        ("model=", ""),
        ("model='x'", "x"),
        ("model=!!int 7", 7),
        ("server.strategy=adam", "adam"),
    ],
)
def test_an_override_has_flowers_types_and_text_needs_no_quotes(app, flag, value):
    key = flag.partition("=")[0]
    spec = app.load(flag)
    assert typed(spec.overrides) == typed({key: value})
    assert typed(spec.params)[key.removeprefix("params.")] == (type(value), value)


def test_a_value_from_python_keeps_its_type(app):
    values = {"lr": "\N{ROCKET}\n", "model": 2.0, "shuffle": 0, "server.strategy": False, "num-server-rounds": 9}
    spec = load_job(app.path, from_values(values))
    assert typed(spec.params) == typed(values)
    assert spec.workflows[0].controller.expected_rounds == 9


def test_the_job_the_host_and_the_timeouts_can_be_set(app):
    flags = ("job.sites=a,b,7", "job.seed=5", "job.name=other", "flower.host=7", "flower.progress_timeout=60", "lr=2")
    spec = app.load(*flags, "model=3", "job.secure=false")
    run = spec.workflows[0].controller
    assert (spec.sites, spec.seed, spec.name) == (("a", "b", "7"), 5, "other")
    assert (run.starting_client, run.result_clients, run.progress_timeout) == ("7", ["7"], 60)
    assert set(spec.replaced_more_than_numbers) == {"job.name", "flower.host", "model"}


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("num_server_rounds=2", "Did you mean 'num-server-rounds'?"),
        ("strategy=adam", "Did you mean 'server.strategy'?"),
        ("lr=0,5", "it replaces a number"),
        ("lr=", "it replaces a number"),
        ("lr=[1]", "not a list"),
        ("lr=!!null null", "not None"),
        (f"lr={2**64}", "more than 64 bits"),
        ("shuffle=maybe", "it replaces true or false"),
        ("job.secure=true", "its ServerApp is given each site's reply"),
        ("job.wait_for_sites=60", "its ServerApp would not outlive the wait"),
        ("job.name=a/b", "must not start with '.', or hold a slash"),
        ("flower.num_rounds=2", "the ServerApp decides how many rounds"),
        ("flower.min_clients=2", "the ServerApp decides how many replies"),
        ("flower.starting_client=site-2", "is set by flower.host"),
        ("flower.private_p2p=false", "the app has no such setting"),
        ("flower.host=site-3", "'site-3' is not one of the job's sites"),
    ],
)
def test_an_override_that_cannot_work_is_refused_with_the_reason(app, flag, words):
    fault = app.fault(flag, sites=2)
    assert fault.startswith(f"--set {flag.partition('=')[0]}: ") and words in fault


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"serverapp": "demo.server_app"}, "it must be module:attribute"),
        ({"serverapp": "demo.server:app"}, "has no demo/server.py"),
        ({"serverapp": "demo.server_app:ap"}, "does not define 'ap'. Did you mean 'app'?"),
        ({"config": "sizes = [1, 2]"}, "'sizes' in [tool.flwr.app.config] must be a number"),
        ({"config": "day = 2024-01-01"}, "not a date or time"),
        ({"config": "a." * 40 + "b = 1"}, "nested more than 32 deep"),
        ({"config": "a." * 2000 + "b = 1"}, "more than 1,000 dots"),
        ({"config": "a = " + "[" * 5000}, "nested too deeply"),
        ({"config": "a = " + "1" * 5000}, "not valid TOML"),
        ({"config": "name = unquoted"}, "not valid TOML: Invalid value (at line 15"),
        ({"app": "fab-include = []"}, "must list at least one pattern"),
        ({"app": 'fab-exclude = "data"'}, "must be a list of texts"),
        ({"more": FEDERATIONS.format('"ten"')}, "must be a whole number"),
    ],
)
def test_a_fault_of_the_file_is_named_once(app, parts, words):
    with pytest.raises(ccwf.ConfigError) as caught:
        check_and_pack(app.write(**parts).path, {})
    (fault,) = caught.value.faults
    assert "pyproject.toml" in fault and words in fault


def test_a_syntax_error_in_a_module_that_the_app_imports_is_found(app):
    app.add("demo/client_app.py", "from demo import task\napp = 1").add("demo/task.py", "\ndef (")
    assert "demo/task.py:2" in app.fault()


def test_only_the_apps_table_makes_a_job_and_job_yaml_comes_first(app):
    app.add("job.yaml", "workflows: [{use: 'ccwf.job.links:CheckLinks'}]")
    assert app.load().layout == ""
    (app.path / "job.yaml").unlink()
    app.add("pyproject.toml", "[project]\nname = 'library'\n# [tool.flwr.app]\n")
    assert "Its pyproject.toml has no table [tool.flwr.app]." in app.fault()
    app.add("meta.json", "{}")
    assert "deploy_map" in app.fault()


def test_an_app_brings_no_classes_whatever_its_keys_and_files_are_called(app):
    app.add("x.dist-info/entry_points.txt", "[ccwf.workflows]\nflower = planted:Run\n")
    app.add("planted.py", "raise SystemExit('imported')")
    assert own_classes_in(app.path, {"server.strategy": "planted:Run"}) == ()
    assert app.load("server.strategy=planted:Run").params["server.strategy"] == "planted:Run"


def test_fab_include_and_fab_exclude_choose_the_files_and_ccwfignore_can_add_one(app):
    app.write(app='fab-include = ["demo/**/*.py"]\nfab-exclude = ["demo/old/"]')
    for name in ("notes.md", "demo/old/a.py", "demo/old/deep/b.py", "demo/old/deep/c.py", "demo/codes.json"):
        app.add(name)
    app.add(".ccwfignore", "!demo/codes.json\n!demo/old/deep/b.py")
    selection = check_and_pack(app.path, {})[1].selection
    modules = {f"demo/{name}.py" for name in ("__init__", "client_app", "server_app", "old/deep/b")}
    assert set(selection.files) == {"pyproject.toml", "demo/codes.json", *modules}
    assert selection.why_left_out("notes.md") == "not listed in fab-include"
    assert selection.why_left_out("demo/old/a.py") == "listed in fab-exclude"
    with pytest.raises(ccwf.ConfigError, match=r"server_app.py was left out of the bundle \(listed in fab-exclude\)"):
        check_and_pack(app.write(app='fab-exclude = ["server_app.py"]').path, {})


@pytest.mark.usefixtures("as_if_flwr_were_installed")
def test_a_simulation_says_where_its_number_of_sites_is_from(app):
    simulation = prepare(app)
    assert simulation.sites == ("site-1", "site-2")
    assert "has 2 sites, as `flwr run` has by default" in simulation.spec.notes[-1]
    simulation = prepare(app.write(more=FEDERATIONS.format(10)))
    assert len(simulation.sites) == 10 and simulation.spec.workflows[0].controller.starting_client == "site-1"
    assert "has 10 sites, the num-supernodes" in simulation.spec.notes[-1]
    simulation = prepare(app, 3)
    assert (len(simulation.sites), simulation.spec.notes) == (3, ())


@pytest.mark.usefixtures("as_if_flwr_were_installed")
def test_an_app_cannot_start_from_another_jobs_model(app):
    with pytest.raises(ccwf.ConfigError, match="ServerApp makes its own first model"):
        prepare(app, start_from="nowhere")


def test_without_flwr_an_app_can_be_packed_and_not_simulated(app, monkeypatch):
    def without_flwr(name):
        if name == "flwr":
            raise PackageNotFoundError(name)
        return distribution(name)

    monkeypatch.setattr(requirements, "distribution", without_flwr)
    app.write(dependencies='"flwr[simulation]==1.0", "numpy==0.1", "No_Such.Package>=1", "x; os_name == \'none\'", "?"')
    spec, _ = check_and_pack(app.path, {})
    remedy = "(flwr is not installed). Run pip install 'ccwf[flower]'"
    assert remedy in spec.notes[0]
    assert "this Python lacks no-such-package. ccwf installs none" in spec.notes[1]
    for attempt in (lambda: prepare(app), lambda: requirements.check_requirements(spec.requires)):
        with pytest.raises(ccwf.Error) as caught:
            attempt()
        assert remedy in str(caught.value)


def test_check_names_the_host_and_what_it_sees(app):
    assert "runs at the job's first site" in command("check", app.path).output
    text = command("check", app.path, "--sites", "a,b", "--set", "flower.host=b").output
    for words in (
        "ServerApp runs at b,",
        "sees every site's updates",
        "goes to the submitter",
        "never counts as secure",
    ):
        assert words in text


def test_check_imports_neither_flwr_nor_the_app(app):
    report = (
        "print([name for name in sys.modules if name.partition('.')[0] in ('flwr', 'demo', 'numpy', 'cryptography')])"
    )
    code = f"import atexit, sys; from ccwf.cli import main; atexit.register(lambda: {report}); main()"
    done = subprocess.run([sys.executable, "-c", code, "check", app.path], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("demo: no faults found") and done.stdout.endswith("\n[]\n")
