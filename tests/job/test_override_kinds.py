"""A site that approves code must know what each override has replaced."""

import pytest

from ccwf.job.load import load_job
from ccwf.job.overrides import from_values

JOB = """
    sites: [a, b]
    params: {lr: 0.1, steps: 3, augment: true, drop: [name, mrn], note: hi, zip: "123", empty: null, net: {depth: 2}}
    workflows: [{use: swarm, num_rounds: 1_000, private_p2p: yes, aggr_clients: [a]}]
"""


def replaced(job, values):
    return load_job(job.write(JOB).path, from_values(values)).replaced_more_than_numbers


def test_numbers_and_booleans_are_replaced_whether_written_or_by_default(job):
    written = {"lr": 1, "steps": 0.5, "augment": False, "net.depth": 3, "swarm.num_rounds": 2}
    assert replaced(job, written | {"swarm.private_p2p": True, "swarm.progress_timeout": 5, "job.seed": 7}) == ()
    assert replaced(job, {"job.stateless": True}) == ()


@pytest.mark.parametrize("key", ["drop", "params.drop", "note", "zip", "empty", "net"])
@pytest.mark.parametrize("value", [False, 0])
def test_a_param_that_was_no_number_or_boolean_is_named(job, key, value):
    assert replaced(job, {"lr": 1, key: value}) == (key,)


def test_a_list_of_sites_and_an_argument_that_is_null_by_default_are_named(job):
    assert replaced(job, {"job.sites": 2, "swarm.clip_norm": 1}) == ("job.sites", "swarm.clip_norm")


def test_a_second_override_of_the_same_param_does_not_hide_the_first(job):
    assert replaced(job, {"drop": 0, "params.drop": 1}) == ("drop",)
