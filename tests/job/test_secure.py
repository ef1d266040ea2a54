"""What cannot be secure is refused when the job is read, with its reason and its line."""

import pytest

from ccwf.executors import FunctionExecutor
from ccwf.integrations.nvflare.filters.steps import PercentilePrivacy
from ccwf.job.orders import job_of
from ccwf.workflow.filters import TaskFilters
from tests.end_to_end.harness import ROOT
from tests.job.folder import Folder

FOUR = "secure: true\nsites: [a, b, c, d]\n"
ID = "00000000-0000-8000-8000-000000000000"
OWN = """
import ccwf

class Sums(ccwf.ServerSideController):
    def check(self):
        if not self.secure:
            yield "", "Sums is for secure jobs."

class Asks(ccwf.ServerSideController):
    async def sub_flow(self, grid): ...

class Shows(ccwf.ServerSideController):
    def needs(self):
        return {"own_model"}

class Largest(ccwf.Strategy):
    def reduce(self, updates, weights):
        return updates.max(axis=0)
"""


def plans(spec):
    return job_of(spec, ID, spec.sites, attempt=0).plans


def test_the_key_and_its_override_reach_every_plan(job):
    job.write("sites: [a, b, c]\nworkflows: [{use: swarm}, {use: cross_site_eval}]")
    assert [plan.secure for plan in plans(job.load())] == [False, False]
    assert [plan.secure for plan in plans(job.load("job.secure=true"))] == [True, True]
    assert not job.write(FOUR).load("job.secure=false").secure


@pytest.mark.parametrize("value", ["", "maybe", "{colluders: 1}"])
def test_a_value_that_is_no_boolean_never_means_false(job, value):
    assert job.write(f"secure: {value}").fault().startswith("job.yaml:1: secure must be true or false")


def test_the_key_under_a_workflow_is_pointed_to_its_place(job):
    assert "secure is a key of the whole job" in job.write("workflows: [{use: swarm, secure: true}]").fault()


@pytest.mark.parametrize(
    ("sites", "requested"), [("sites: [a, b]", None), ("sites: 2", None), ("", 2), ("sites: 2", 2)]
)
def test_two_sites_are_refused(job, sites, requested):
    fault = job.write(f"{sites}\nsecure: true").fault(sites=requested)
    assert fault.startswith("job.yaml:1: a secure job needs at least 3 sites: with two, each could subtract")


def test_a_job_that_gives_no_sites_or_a_low_minimum_asks_for_three(job):
    assert job.write("secure: true").load().sites == 3
    assert job.write("secure: true\nsites: 2").load(sites=4).sites == 3


@pytest.mark.parametrize(
    ("use", "argument", "reason"),
    [
        ("swarm", "train_clients: [a, b]", "at least 3 train_clients"),
        ("swarm", "participating_clients: [a, b]", "at least 3 participating_clients"),
        ("swarm", "site_weights: {a: 0.001}", "would show one site's update"),
        ("swarm", "score_weights: {a: 0.001}", "would show one site's score"),
        ("swarm", "weigh_scores_by_examples: false", "two means"),
        ("swarm", "min_clients: 3", "a round without a site"),
        ("swarm", "min_clients: 4", "a round without a site"),
        ("swarm", "min_responses_required: 3", "a round without a slow site"),
        ("swarm", "strategy: median", "the strategy median, since its `reduce`"),
        ("swarm", "strategy: {use: trimmed_mean}", "the strategy trimmed_mean, since its `reduce`"),
        ("swarm", "strategy: own:Largest", "the strategy own:Largest, since its `reduce`"),
        ("swarm", "private_p2p: false", "the seeds of the masks"),
        ("cross_site_eval", "evaluatees: [a]", "own model shows its update"),
        ("cross_site_eval", "evaluators: [a, b]", "at least 3 evaluators"),
        ("cross_site_eval", "evaluators: '@none'", "at least 3 evaluators"),
        ("cross_site_eval", "global_model_client: '@none'", "only last and best"),
    ],
)
def test_an_unfit_argument_is_refused_at_its_line(job, use, argument, reason):
    job.add("own.py", OWN)
    job.write(f"{FOUR}workflows:\n  - use: {use}\n    {argument}")
    job.load("job.secure=false")
    fault = job.fault()
    assert fault.startswith("job.yaml:5: a secure job ")
    assert reason in fault


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        ("cyclic", "cyclic cannot be secure: each site gets the model from the site before it"),
        ("fedavg, sites_per_round: 3", "fedavg cannot be secure: it sends the sites' updates to the server"),
        ("own:Asks", "own:Asks cannot be secure: its sub_flow"),
        ("own:Shows", "a secure job cannot have a workflow that needs own_model"),
    ],
)
def test_a_workflow_that_shows_single_sites_is_refused(job, use, reason):
    job.add("own.py", OWN)
    assert job.write(f"{FOUR}workflows:\n  - {{use: {use}}}").fault().startswith(f"job.yaml:4: {reason}")


@pytest.mark.parametrize(
    ("first", "second", "role"),
    [
        ("swarm", "swarm, name: again, train_clients: [a, b, c]", "contributors"),
        ("swarm, train_clients: [a, b, c]", "cross_site_eval", "contributors"),
        ("swarm", "cross_site_eval, evaluators: [a, b, c]", "contributors"),
        ("swarm, train_clients: [a, b, c]", "own:Sums", "contributors"),
        ("swarm, participating_clients: [a, b, c]", "cross_site_eval, evaluators: [a, b, c]", "participants"),
    ],
)
def test_workflows_with_different_sites_are_refused(job, first, second, role):
    job.add("own.py", OWN)
    fault = job.write(f"{FOUR}workflows:\n  - {{use: {first}}}\n  - {{use: {second}}}").fault()
    assert fault.startswith(f"job.yaml:5: all workflows of a secure job need the same {role}")


def test_the_sites_are_compared_once_they_are_known(job):
    job.write("secure: true\nworkflows: [{use: swarm, train_clients: [a, b, c]}, {use: cross_site_eval}]")
    job.load()
    job.load(sites=["c", "b", "a"])
    assert "the same contributors" in job.fault(sites=["a", "b", "c", "d"])


def test_what_keeps_the_same_sites_in_every_sum_is_taken(job):
    swarm = "{use: swarm, train_clients: [c, a, b], aggr_clients: [d], strategy: fedadam, clip_norm: 1}"
    spec = job.write(f"{FOUR}workflows: [{swarm}, {{use: cross_site_eval, evaluators: [a, b, c]}}]").load()
    assert [plan.contributors for plan in plans(spec)] == [("a", "b", "c")] * 2


def test_limits_on_a_round_are_taken_if_they_cannot_leave_a_site_out(job):
    job.write("secure: true\nworkflows: [{use: swarm, min_responses_required: 3, learn_task_timeout: 9, shards: 2}]")
    assert "one that misses this limit fails the job" in job.load(sites=3).notes[0]
    assert "below its 4 sites that train" in job.fault(sites=4)
    job.load("swarm.train_clients=[a, b, c]", sites=list("abcd"))


def test_the_check_of_a_jobs_own_workflow_can_read_the_key(job):
    job.add("own.py", OWN)
    job.write(f"{FOUR}workflows: [{{use: own:Sums}}]").load()
    assert "Sums is for secure jobs" in job.fault("job.secure=false")


def test_the_example_of_a_workflow_that_sends_updates_says_that_it_cannot_be_secure():
    assert "gossip cannot be secure" in Folder(ROOT / "jobs/gossip").fault("job.secure=true")


def test_filters_must_be_the_same_at_all_sites(job, monkeypatch):
    limits = dict.fromkeys("abcd", 1e-9)

    def filters_of(executor, site):
        return TaskFilters(returned={"train": (PercentilePrivacy(percentile=0, gamma=limits[site]),)})

    monkeypatch.setattr(FunctionExecutor, "_filters_of", filters_of)
    job.write(FOUR).load()
    limits["c"] = 1
    assert job.fault().endswith("filtered least. Those of a and c differ.")
