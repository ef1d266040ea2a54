import json
import subprocess
import sys

import pytest

import ccwf
from ccwf.job.files.bundle import extract_bundle, make_bundle
from ccwf.job.load import load_job

CLIENT, SERVER = "config_fed_client.*", "config_fed_server.*"
FILTER = '"task_result_filters": [{"tasks": ["train"], "filters": [{"name": "PercentilePrivacy"}]}]'


def trainers(spec, site="@ALL"):
    return spec.executor.programs[site].trainers


def test_a_workflow_gathers_its_arguments_from_the_server_and_the_sites(launcher):
    spec = launcher.load()
    swarm, evaluation = (workflow.controller for workflow in spec.workflows)
    assert (spec.name, spec.sites) == ("launcher", 2)
    assert (swarm.num_rounds, swarm.min_responses_required, swarm.learn_task_timeout) == (3, 2, 600)
    assert (swarm.key_metric, swarm.key_metric_mode, swarm.require_key_metric) == ("mean", "min", False)
    assert evaluation.task_name_prefix == "cse"


def test_empty_arguments_are_defaults_and_min_clients_of_the_meta_file_counts_sites(toy):
    assert toy.load().sites == 2
    toy.change("meta.json", '"min_clients": 1', '"min_clients": 3')
    spec = toy.load()
    swarm = spec.workflows[0].controller
    assert (spec.sites, swarm.min_clients, swarm.min_responses_required, swarm.starting_client) == (3, 0, None, None)


def test_a_trainer_gets_only_the_tasks_that_a_workflow_sends(toy, launcher):
    assert [trainer.tasks for trainer in trainers(toy.load())] == [{"train": "train"}]
    (trainer,) = trainers(launcher.load())
    assert trainer.tasks == {"train": "train", "evaluate": "validate", "submit_model": "submit_model"}


def test_set_reaches_variables_through_both_kinds_of_reference_and_workflows_by_kind_or_id(launcher, per_site):
    flags = "step=0.5", "num_rounds=7", "job.seed=3", "swarm.patience=2", "swarm_controller.start_round=1"
    spec = launcher.load(*flags)
    swarm = spec.workflows[0].controller
    assert trainers(spec)[0].words[3:5] == ["--step", "0.5"]
    assert (swarm.num_rounds, spec.seed, swarm.patience, swarm.start_round) == (7, 3, 2, 1)
    assert spec.overrides == dict(zip((flag.partition("=")[0] for flag in flags), (0.5, 7, 3, 2, 1), strict=True))
    assert per_site.load("plan.rounds=9").workflows[0].controller.num_rounds == 9


def test_set_makes_a_job_stateless(launcher):
    assert not launcher.load().stateless
    assert launcher.load("job.stateless=true").stateless


def test_set_lets_a_job_wait_for_sites(launcher):
    assert launcher.load("job.wait_for_sites=600").wait_for_sites == 600


def test_an_override_is_never_ignored(launcher):
    assert launcher.faults("stepp=1") == ["--set stepp: the job has no such setting. Did you mean 'step'?"]
    assert "would change nothing" in launcher.faults("server.heart_beat_timeout=1")[0]
    assert "it replaces a number" in launcher.faults("num_rounds=many")[0]


def test_an_app_per_site_closes_the_list_of_sites(per_site):
    assert per_site.load().sites == ("oslo", "rome")
    assert "exactly the sites that it lists" in per_site.faults(sites=2)[0]
    assert "gives the site 'bern' no app" in per_site.faults("job.sites=oslo,rome,bern")[0]


def test_a_mandatory_site_must_take_part(launcher):
    place = launcher.change("meta.conf", "mandatory_clients = []", "mandatory_clients = [oslo]")
    assert launcher.load(sites=["rome", "oslo"]).sites == 2
    assert launcher.faults(sites=2) == [f"{place}the site 'oslo' is mandatory, and is not in this run."]


def test_apps_must_agree_on_what_belongs_to_the_workflow(per_site):
    for app, metric in [("north", "f1"), ("south", "auc")]:
        with (per_site.path / app / "config" / "config_fed_client.yml").open("a") as file:
            file.write(f"  - {{id: selector, name: IntimeModelSelector, args: {{key_metric: {metric}}}}}\n")
    (fault,) = per_site.faults()
    assert fault.startswith("south/config/config_fed_client.yml:15: key_metric must be the same in all apps")


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        (SERVER, '"num_rounds": 2', '"num_round": 2', "no argument 'num_round'. Did you mean 'num_rounds'?"),
        (SERVER, '"num_rounds": 2', '"num_rounds": 0', "num_rounds must be at least 1"),
        (SERVER, '"components": []', '"components": [,]', "not valid JSON"),
        (SERVER, "ccwf.swarm_server_ctl.SwarmServer", "psi.dh_psi.DhPSI", "Use the swarm, cyclic or FedAvg controller"),
        (CLIENT, '"task_result_filters": []', FILTER.replace("Percentile", "My"), "cannot run the filter MyPrivacy"),
        (CLIENT, '"task_result_filters": []', FILTER.replace("result", "results"), "no section 'task_results_filters'"),
        (CLIENT, 'Persistor"', 'Persistor", "arg": {}', "no key 'arg'. Did you mean 'args'?"),
        (CLIENT, '"NPTrainer"', '"NPTrainr"', "component NPTrainr. Did you mean 'NPTrainer'?"),
        (CLIENT, '"name": "NPTrainer"', '"path": "mine.NPTrainer"', "component mine.NPTrainer. Run a script with"),
        (
            CLIENT,
            '"NPFileModelPersistor"',
            '"PTFileModelPersistor", "args": {"filter_id": "f"}',
            "never skips a filter",
        ),
        (CLIENT, '"args": {}', '"args": {"persistor_id": "persister"}', "no component has that id. Did you mean"),
        (CLIENT, '"args": {}', '"args": {"persistor_id": "aggregator"}', "which is no persistor"),
        (CLIENT, '"args": {}', '"args": {"learn_task_name": "fit"}', "takes the task 'fit'"),
        (CLIENT, '"aggregation_weights": {}', '"exclude_vars": "("', "not a regular expression"),
        (CLIENT, '"aggregation_weights": {}', '"weigh_by_local_iter": false', "cannot be false"),
        ("meta.json", '"app"', '"../app"', "which is no folder here"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_named_with_its_line_and_the_alternative(toy, file, old, new, words):
    place = toy.change(file, old, new)
    assert any(fault.startswith(place) and words in fault for fault in toy.faults()), toy.faults()


def test_the_jobs_own_code_is_checked_without_running_it(per_site, launcher):
    per_site.change(CLIENT, "net.Net", "net.Nett")
    per_site.change(CLIENT, "train.py", "trian.py")
    script, model = per_site.faults()
    assert "north/custom has no file 'trian.py'. Did you mean 'train.py'?" in script
    assert "does not define 'Nett'. Did you mean 'Net'?" in model
    launcher.change("train.py", "own = None", "own = = None")
    assert "custom/train.py:14: invalid syntax" in launcher.faults()[0]


def test_a_workflow_needs_its_other_half(toy):
    toy.change(CLIENT, "swarm_*", "cyclic_*")
    (fault,) = toy.faults()
    assert "needs a SwarmClientController" in fault


def test_check_lists_the_faults_of_all_files_and_imports_nothing_heavy(launcher):
    launcher.change(SERVER, "eval_task_timeout", "eval_timeout")
    launcher.change(CLIENT, '"IntimeModelSelector"', '"FilePSIWriter"')
    launcher.change(
        CLIENT, "executors = [", "task_data_filters = [{filters = [{name = HEModelDecryptor}]}], executors=["
    )
    command = [sys.executable, "-X", "importtime", "-m", "ccwf", "check", launcher.path]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    faults = [line for line in lines if not line.startswith("import time:")]
    assert (done.returncode, len(faults)) == (2, 3)
    assert all(name in line for name, line in zip(["HEModel", "FilePSI", "'eval_timeout'"], faults, strict=True))
    assert not {line.rpartition("|")[2].strip() for line in lines} & {"numpy", "torch"}


def test_a_site_reads_from_the_bundle_what_the_submitter_read(launcher, tmp_path):
    (launcher.path / ".ccwfignore").write_text("*.yaml\n")
    extract_bundle(make_bundle(launcher.path).data, tmp_path / "code")
    here, there = launcher.load(), load_job(tmp_path / "code")
    assert (here.name, here.executor.programs) == (there.name, there.executor.programs)
    assert [vars(w.controller) for w in here.workflows] == [vars(w.controller) for w in there.workflows]
    (launcher.path / ".ccwfignore").write_text("config_fed_client.conf\n")
    with pytest.raises(ccwf.ConfigError, match=r"leaves out app/config/config_fed_client\.conf"):
        make_bundle(launcher.path)


def test_aggregation_weights_reach_the_swarm(toy):
    toy.change(CLIENT, '"aggregation_weights": {}', '"aggregation_weights": {"site-1": 0.5}')
    assert toy.load().workflows[0].controller.site_weights == {"site-1": 0.5}


@pytest.mark.parametrize(
    ("workflow", "rounds", "sites_per_round"),
    [
        ("{name: ScatterAndGather, args: {persistor_id: persistor}}", 5, None),
        ("{name: FedAvg, args: {num_rounds: 2}}", 2, 3),
    ],
)
def test_server_side_averaging_takes_its_model_from_the_servers_app(per_site, workflow, rounds, sites_per_round):
    (per_site.path / "hub" / "config" / "config_fed_server.yml").write_text(f"""
        workflows: [{workflow}]
        components:
          - {{id: persistor, name: PTFileModelPersistor, args: {{model: {{path: net.Net}}}}}}
          - {{id: aggregator, name: InTimeAccumulateWeightedAggregator}}
          - {{id: shareable_generator, name: FullModelShareableGenerator}}
    """)
    (per_site.path / "hub" / "custom").mkdir()
    (per_site.path / "hub" / "custom" / "net.py").write_text("def Net(): return 'hub'")
    spec = per_site.load()
    ((_, use, fedavg, *_),) = spec.workflows
    assert (use, fedavg.num_rounds, fedavg.sites_per_round) == ("fedavg", rounds, sites_per_round)
    assert spec.executor.programs["oslo"].persistor.initial_model(spec.folder, "north", 0, str) == "hub"


TOY_TRAINER = '{"tasks": ["train", "validate"], "executor": {"name": "NPTrainer", "args": {"delta": "{delta}"}}}'


def add_scripts(toy, code="", **paths):
    """Replace the toy trainer by an in-process script for each task pattern."""
    (toy.path / "app" / "custom").mkdir(exist_ok=True)
    executors = []
    for task, path in paths.items():
        (toy.path / "app" / "custom" / path.rpartition("/")[2]).write_text(code)
        executor = {"name": "InProcessClientAPIExecutor", "args": {"task_script_path": path}}
        executors.append(json.dumps({"tasks": [task], "executor": executor}))
    toy.change(CLIENT, TOY_TRAINER, ", ".join(executors))


def add_workflow(toy, kind, prefix, server_args=(), **client_args):
    half = {"tasks": [f"{prefix}_*"], "executor": {"name": f"{kind}ClientController", "args": client_args}}
    toy.change(CLIENT, '"executors": [', f'"executors": [{json.dumps(half)},')
    workflow = {"id": "second", "name": f"{kind}ServerController", "args": dict(server_args)}
    toy.change(SERVER, '""}\n\t\t}', f'""}}}}, {json.dumps(workflow)}')


@pytest.mark.parametrize(("code", "offered"), [("", False), ("flare.is_submit_model()", True)])
def test_a_script_that_takes_every_task_is_asked_for_its_model_only_if_it_knows_how(toy, code, offered):
    add_scripts(toy, code, **{"*": "train.py"})
    add_workflow(toy, "CrossSiteEval", "cse")
    assert ("submit_model" in trainers(toy.load())[0].tasks) == offered


def test_two_scripts_in_one_process_are_refused(toy):
    add_scripts(toy, train="train.py", validate="score.py")
    add_workflow(toy, "CrossSiteEval", "cse")
    (fault,) = toy.faults()
    assert "a site runs one script" in fault


def test_a_script_may_be_named_by_the_custom_directorys_variable(toy):
    add_scripts(toy, train="{JOB_CUSTOM_DIR}/train.py")
    (trainer,) = trainers(toy.load())
    assert trainer.make("app").script == "custom/train.py"


@pytest.mark.parametrize(
    "chain",
    [{"disabled": True, "filters": [{"path": "x.Noise"}]}, {"filters": [{"path": "x.Noise", "disabled": "true"}]}],
)
def test_a_filter_that_only_looks_disabled_is_refused(toy, chain):
    toy.change(CLIENT, '"task_result_filters": []', f'"task_result_filters": [{json.dumps(chain)}]')
    (fault,) = toy.faults()
    assert "cannot run the filter x.Noise" in fault


def test_a_later_workflows_own_persistor_or_excluded_tensors_are_never_ignored(toy):
    add_workflow(toy, "Cyclic", "cyclic", {"num_rounds": 1}, persistor_id="other")
    toy.change(CLIENT, '"components": [', '"components": [{"id": "other", "name": "NPFileModelPersistor"},')
    toy.change(CLIENT, '"aggregation_weights": {}', '"exclude_vars": "bn"')
    faults = " ".join(toy.faults())
    assert "share one persistor" in faults
    assert "the same exclude_vars" in faults
