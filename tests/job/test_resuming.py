"""What a resume may change, as the admin's client, the server and each site check it."""

import pytest
from msgspec import structs

from ccwf.codec import decode
from ccwf.errors import ConfigError, Error, NotAuthorized
from ccwf.job import links
from ccwf.job.load import load_job
from ccwf.job.orders import make_order
from ccwf.job.overrides import from_values
from ccwf.job.resuming import as_changes, check_changes, next_attempt
from ccwf.job.signed import as_new_job, read_order, sign_order
from ccwf.protocol.order import Order, StartingModel
from ccwf.site.approval.terms import terms_of
from ccwf.trust.certificates import Authority, Root
from tests.end_to_end.harness import write_job

LEAD = Authority("tests").issue("admin", "lead", "one", "lead")
SITES = ("a", "b", "c")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    params = {"num_rounds": 1, "early": {"patience": 1}}
    return write_job(tmp_path_factory.mktemp("job"), workflows=[{"use": "swarm", "key_metric": "x"}], params=params)


@pytest.fixture(scope="module")
def order(folder):
    overrides = {"swarm.num_rounds": "2", "size": "5"}
    first = make_order(load_job(folder, overrides), "0" * 64, overrides, SITES, LEAD.signer)
    return decode(sign_order(LEAD, first).statement, Order)


def read(order):
    return read_order(Root(LEAD.root), sign_order(LEAD, order)).order


def test_changes_add_up_and_keep_the_jobs_id_and_its_approval(folder, order):
    second = next_attempt(order, as_changes({"swarm.num_rounds": "5", "swarm.patience": "2"}), completed=False)
    changes = as_changes(from_values({"swarm.patience": None, "swarm.progress_timeout": 7.5}))
    third = read(next_attempt(second, changes, completed=False))
    spec = load_job(folder, third.overrides_in_force)
    check_changes(spec, third.changes)
    swarm = spec.workflows[0].controller
    assert (swarm.num_rounds, swarm.patience, swarm.progress_timeout, spec.params["size"]) == (5, None, 7.5, 5)
    assert (third.job, terms_of(third, LEAD.signer, None)) == (order.job, terms_of(order, LEAD.signer, None))


@pytest.mark.parametrize(
    ("changes", "completed", "reopenings"),
    [
        ({}, False, 0),
        ({"swarm.num_rounds": 2, "swarm.min_clients": 2}, False, 0),
        ({"swarm.num_rounds": 3}, False, 1),
        ({}, True, 1),
    ],
)
def test_only_a_resume_that_asks_for_more_training_allows_a_reopening(order, changes, completed, reopenings):
    assert next_attempt(order, changes, completed=completed).reopenings == reopenings


@pytest.mark.parametrize(
    "key",
    ["size", "num_rounds", "params.num_rounds", "swarm.params.patience", "job.seed", "job.secure", "swarm.clip_norm"],
)
def test_any_other_key_is_refused_by_name_even_if_an_admin_signs_it(order, key):
    with pytest.raises(ConfigError, match=f"--set {key}: a resume cannot change this"):
        as_changes({key: "1"})
    with pytest.raises(NotAuthorized, match=f"a resume cannot change '{key}'"):
        read(next_attempt(order, {key: 1}, completed=False))


@pytest.mark.parametrize("text", ["", "many", "true", "[1]", "1e999", str(2**70), "!!str 3"])
def test_a_change_is_a_number_or_null(text):
    with pytest.raises(ConfigError, match="must be a number, or null"):
        as_changes({"swarm.num_rounds": text})


def test_a_param_that_is_spelt_like_an_argument_is_refused_once_the_job_is_loaded(folder, order):
    resumed = read(next_attempt(order, {"early.patience": 9}, completed=False))
    with pytest.raises(NotAuthorized, match=r"cannot change 'early\.patience'"):
        check_changes(load_job(folder, resumed.overrides_in_force), resumed.changes)


@pytest.mark.parametrize("fields", [{"changes": {"swarm.num_rounds": 9}}, {"reopenings": 1}])
def test_a_first_attempt_has_nothing_that_its_id_does_not_cover(order, fields):
    with pytest.raises(Error, match="more changes than resumes"):
        read(structs.replace(order, **fields))


def test_no_resume_makes_a_secure_job_tolerant(folder, order):
    resumed = next_attempt(order, {"swarm.min_clients": 2}, completed=False)
    with pytest.raises(ConfigError, match="a secure job cannot have min_clients"):
        load_job(folder, {"job.secure": "true"} | resumed.overrides_in_force, SITES, started=True)


def test_no_resume_makes_a_job_tolerant_that_starts_from_a_secure_jobs_model(order):
    started = structs.replace(order, start_from=StartingModel(job=order.job, name="last", contributors=SITES))
    next_attempt(started, {"swarm.num_rounds": 9}, completed=False)
    with pytest.raises(NotAuthorized, match="all of these sites and no min_clients"):
        next_attempt(started, {"swarm.min_clients": 2}, completed=False)


def test_a_check_of_links_cannot_be_changed_since_no_owner_approves_it(order):
    probe = as_new_job(structs.replace(order, bundle=links.BUNDLE.digest, overrides={}), LEAD.signer)
    with pytest.raises(NotAuthorized, match="a check of links cannot be changed"):
        read(next_attempt(read(probe), {"links.num_rounds": 9}, completed=True))


def test_a_clone_has_the_settings_as_first_submitted(order):
    clone = read(as_new_job(next_attempt(order, {"swarm.num_rounds": 9}, completed=True), LEAD.signer))
    assert (clone.overrides_in_force, clone.reopenings) == (order.overrides, 0)
