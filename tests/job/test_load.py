from pathlib import Path

import pytest

import ccwf
from ccwf.job.load import load_job


def test_a_whole_job_is_read(job):
    spec = job.write("""
        name: digits
        sites: 4
        seed: 7
        params: {lr: 0.1}
        workflows:
          - use: swarm
            num_rounds: 20
          - {use: cross_site_eval, name: scores}
    """).load()
    assert (spec.name, spec.sites, spec.seed, spec.params) == ("digits", 4, 7, {"lr": 0.1})
    assert (spec.model, spec.executor.module) == ("task:initial_model", "task")
    assert [workflow[:2] for workflow in spec.workflows] == [("swarm", "swarm"), ("scores", "cross_site_eval")]
    assert spec.workflows[0].controller.num_rounds == 20


def test_a_job_is_stateless_only_if_it_or_an_override_says_so(job):
    assert not job.write("params:").load().stateless
    assert job.load("job.stateless=true").stateless
    assert job.write("stateless: true").load().stateless
    assert not job.load("job.stateless=false").stateless
    assert "true or false" in job.faults("job.stateless=maybe")[0]


def test_keys_left_out_have_defaults(job):
    spec = job.write("params:").load()
    assert (spec.name, spec.sites, spec.seed, spec.params, spec.overrides, spec.notes) == ("demo", 2, 0, {}, {}, ())


def test_on_error_absent_is_for_tolerant_workflows_that_are_not_secure(job):
    job.write("sites: [a, b, c]\nworkflows:\n  - use: swarm\n    on_error: absent")
    assert job.load("swarm.min_clients=2").workflows[0].controller.on_error == "absent"
    assert job.fault().startswith("job.yaml:4: on_error: absent needs min_clients")
    assert job.faults("job.secure=true")[0].startswith("job.yaml:4: a secure job cannot have on_error: absent")


def test_all_faults_come_at_once_in_the_order_of_their_lines(job):
    job.write("""
        workflows:
          - use: swarm
            num_round: 3
            min_clients: 1
          - use: cylic
        model: task:inital_model
        seeds: 1
        name: a
        name: b
    """)
    assert job.faults("job.seed=-1") == [
        "job.yaml:3: swarm has no argument 'num_round'. Did you mean 'num_rounds'?",
        "job.yaml:4: min_clients must be 0 (every site, always) or at least 2, not 1.",
        "job.yaml:5: there is no workflow 'cylic'. Did you mean 'cyclic'?",
        "job.yaml:6: the module 'task' does not define 'inital_model'. Did you mean 'initial_model'?",
        "job.yaml:7: a job has no key 'seeds'. Did you mean 'seed'?",
        "job.yaml:9: 'name' is given twice, first on line 8.",
        "--set job.seed: seed must be at least 0, not -1.",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("num_rounds: 3", "Indent it"),
        ("name: ../up", "the job's name must not"),
        ("params: [1]", "params must be a mapping"),
        ("workflows: []", "at least one entry"),
        ("workflows: {use: swarm}", "a list"),
        ("workflows: [swarm]", "needs 'use:'"),
        ("workflows: [{use: [swarm]}]", "use must be text"),
        ("workflows: [{use: swarm}, {use: swarm}]", "two workflows are called 'swarm'"),
        ("workflows: [{use: swarm, name: job}]", "cannot be called 'job'"),
        ("workflows: [{use: swarm, name: a/b}]", "slash"),
        (f"workflows: [{'{use: swarm}, ' * 101}]", "at most 100"),
        ("workflows: [{use: swarm, num_rounds: 2.5}]", "must be a whole number"),
        ("workflows: [{use: swarm, num_rounds: true}]", "must be a whole number"),
        ("workflows: [{use: swarm, key_metric_mode: mx}]", "Did you mean 'max'?"),
        ("executor: task", "exactly one of"),
        ("executor: {modul: task}", "Did you mean 'module'?"),
        ("executor: {module: task, extra: 1}", "no argument 'extra'"),
        ("executor: {module: tsak}", "Did you mean 'task'?"),
        ("executor:", "swarm needs an executor"),
        ("model: init.pkl", "module:function, or a .safetensors, .npz or .pt file"),
        ("model: '{data}/init.pkl'", "or a .safetensors, .npz or .pt file"),
        ("model: init.npz", "no model file 'init.npz'"),
        ("model: ../init.npz", "inside the job folder"),
        ("model: /srv/init.npz", "inside the job folder"),
    ],
)
def test_a_mistake_is_one_fault_that_says_what_is_wrong(job, text, words):
    assert words in job.write(text).fault()


def test_a_workflow_needs_the_model_and_the_tasks_that_it_uses(job):
    job.add("task.py", "def train(weights, ctx): ...")
    first, second = job.write("workflows: [{use: swarm, key_metric: accuracy}]\nmodel:").faults()
    assert first == "job.yaml:1: swarm needs 'evaluate', which the module 'task' lacks."
    assert "swarm needs a model" in second


def test_site_arguments_are_checked_once_the_sites_are_known(job):
    text = "workflows: [{use: swarm, train_clients: [zurch]}]"
    job.write(text).load()
    assert "Did you mean 'zurich'?" in job.fault(sites=["bern", "zurich"])
    assert "Did you mean 'zurich'?" in job.write(f"{text}\nsites: [bern, zurich]").fault()


@pytest.mark.parametrize(("model", "file"), [("init.npz", "init.npz"), ("{site}/a[1].npz", "bern/a[1].npz")])
def test_a_model_file_in_the_folder_comes_with_a_warning(job, model, file):
    job.add(file)
    (note,) = job.write(f'model: "{model}"').load().notes
    assert "the server can see the model file" in note


def test_a_model_file_at_a_site_is_not_looked_for(job):
    assert job.write('model: "{data}/init.npz"').load().notes == ()


def test_a_fault_names_the_file_as_the_user_did(job, monkeypatch):
    job.write("seed: x")
    monkeypatch.chdir(job.path.parent)
    with pytest.raises(ccwf.ConfigError, match=r"^demo/job\.yaml:1: "):
        load_job(Path("demo"))


def test_the_path_of_job_yaml_stands_for_its_folder(job):
    assert load_job(job.path / "job.yaml").folder == job.path.resolve()


@pytest.mark.parametrize("name", ["job.yml", "Job.yaml", "job.yaml.txt"])
def test_a_misnamed_job_file_is_pointed_out(job, name):
    (job.path / "job.yaml").rename(job.path / name)
    assert f"Rename {name!r}" in job.fault()


@pytest.mark.parametrize(
    ("path", "words"), [("dmeo", "Did you mean 'demo'"), (".", "Did you mean .*demo"), ("demo/task.py", "is a file")]
)
def test_a_wrong_path_gets_a_hint(job, path, words):
    with pytest.raises(ccwf.ConfigError, match=words):
        load_job(job.path.parent / path)
