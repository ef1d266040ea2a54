"""`params` in a workflow's entry, which are laid over the job's."""

import pytest

JOB = """
    params: {split: validation, lr: 0.1, augment: true, adam: {beta: 0.9, eps: 1e-8}}
    workflows:
      - {use: swarm}
      - {use: cross_site_eval, params: {split: test, adam: {beta: 0.5}, batches: 3}}
"""
OF_THE_JOB = {"split": "validation", "lr": 0.1, "augment": True, "adam": {"beta": 0.9, "eps": 1e-8}}
OF_THE_SECOND = OF_THE_JOB | {"split": "test", "adam": {"beta": 0.5, "eps": 1e-8}, "batches": 3}


def params_of_each(spec):
    return [workflow.params_over(spec.params) for workflow in spec.workflows]


def test_they_are_laid_over_the_jobs_at_every_depth_and_for_that_workflow_alone(job):
    spec = job.write(JOB).load()
    assert params_of_each(spec) == [OF_THE_JOB, OF_THE_SECOND]
    assert (spec.params, spec.notes) == (OF_THE_JOB, ())


def test_an_override_reaches_a_param_that_the_workflow_sets_or_inherits(job):
    flags = ["cross_site_eval.params.split=1.10", "swarm.params.adam.eps=0", "swarm.params.augment=no", "lr=2"]
    spec = job.write(JOB).load(*flags)
    assert params_of_each(spec) == [
        OF_THE_JOB | {"lr": 2, "augment": False, "adam": {"beta": 0.9, "eps": 0}},
        OF_THE_SECOND | {"lr": 2, "split": "1.10"},
    ]
    assert spec.params == OF_THE_JOB | {"lr": 2}


def test_an_override_may_give_all_of_a_workflows_params(job):
    assert params_of_each(job.write(JOB).load("swarm.params={lr: 3}"))[0] == OF_THE_JOB | {"lr": 3}


def test_an_override_of_a_param_that_nobody_has_is_refused(job):
    assert "Did you mean 'cross_site_eval.params.split'?" in job.write(JOB).fault("cross_site_eval.params.splt=a")
    assert "the job has no such setting" in job.fault("swarm.params.batches=1")


def test_an_override_of_the_jobs_param_says_which_workflow_it_does_not_reach(job):
    spec = job.write(JOB).load("split=train")
    assert [params["split"] for params in params_of_each(spec)] == ["train", "test"]
    (note,) = spec.notes
    assert "cross_site_eval keeps its own value. To change that one, set cross_site_eval.params.split." in note


def test_a_misspelt_param_is_pointed_out(job):
    (note,) = job.write(JOB.replace("{split: test", "{splt: test")).load().notes
    assert "job.yaml:4: the job's params have no 'splt', so this one replaces nothing. Did you mean 'split'?" in note


@pytest.mark.parametrize("value", ["test", "[a]", "{flag: yes}"])
def test_what_the_jobs_params_cannot_be_is_refused_here_too(job, value):
    assert job.write(f"workflows: [{{use: swarm, params: {value}}}]").fault().startswith("job.yaml:1: ")


@pytest.mark.parametrize(
    ("key", "needs_approval"),
    [
        ("swarm.params.lr", False),
        ("cross_site_eval.params.batches", False),
        ("swarm.params.split", True),
        ("cross_site_eval.params.split", True),
        ("swarm.params.adam", True),
    ],
)
def test_a_sites_approval_leaves_open_only_a_number_in_the_place_of_a_number(job, key, needs_approval):
    assert job.write(JOB).load(f"{key}=1").replaced_more_than_numbers == (key,) * needs_approval


def test_a_workflow_of_the_jobs_own_keeps_an_argument_named_params(job):
    job.add("mine.py", "import ccwf\nclass Mine(ccwf.ServerSideController):\n    params: list[int]\n")
    (workflow,) = job.write("workflows: [{use: 'mine:Mine', params: [1, 2]}]").load().workflows
    assert (workflow.controller.params, workflow.params) == ([1, 2], {})
