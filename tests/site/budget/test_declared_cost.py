"""How a job states its cost, and how a policy states the budget."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from ccwf.errors import ConfigError, Error, NotAuthorized, ProtocolError
from ccwf.execution.disclosure import Disclosure
from ccwf.job.load import load_job
from ccwf.job.orders import make_order
from ccwf.job.resuming import next_attempt
from ccwf.job.signed import read_order, sign_order
from ccwf.kit.settings import SiteSettings, read_settings
from ccwf.owner.checks.policy import check_privacy_rule
from ccwf.process.main import _load
from ccwf.protocol.policy import PrivacyRule, SiteRules, check_order
from ccwf.sandbox.settings import ExecutorSettings
from ccwf.site.budget.account import Balance
from ccwf.testing import run_job
from ccwf.workflow.privacy import PrivacyCost
from tests.cli import inline
from tests.end_to_end.harness import write_job
from tests.site.budget.private_job import write_private_job
from tests.site.budget.test_keeper import order_for
from tests.site.test_admission import LEAD

COUNT = {"use": "task:Counting", "name": "count"}


def settings_with(tmp_path, policy):
    (tmp_path / "settings.yaml").write_text(f"policy: {{{policy}}}")
    return tmp_path / "settings.yaml"


def test_check_prints_what_all_workflows_cost_together(tmp_path):
    job = write_private_job(tmp_path, [COUNT, COUNT | {"name": "again"}])
    assert "it costs each site epsilon 1.4" in inline.ccwf("check", job).stdout


@pytest.mark.parametrize(
    ("workflows", "words"),
    [
        ([COUNT | {"eps": 0}], "epsilon must be a number from 0.001"),
        ([COUNT | {"min_clients": 2}], "a private job cannot have min_clients"),
        ([COUNT, {"use": "cross_site_eval"}], "count is private and cross_site_eval is not"),
    ],
)
def test_check_refuses_what_would_make_the_cost_untrue(tmp_path, workflows, words):
    assert words in inline.ccwf("check", write_private_job(tmp_path, workflows), code=2).stderr


def test_the_cost_is_signed_and_is_part_of_the_jobs_id(tmp_path):
    order = make_order(load_job(write_private_job(tmp_path), {}, 2), "0" * 64, {}, ("a", "b"), LEAD.signer)
    signed = read_order(LEAD.trusted_root, sign_order(LEAD, order)).order
    assert signed.privacy == (PrivacyCost(1, 1e-5),)
    with pytest.raises(NotAuthorized, match="does not belong"):
        read_order(LEAD.trusted_root, LEAD.sign(structs.replace(signed, privacy=(PrivacyCost(0.1, 1e-5),))))
    with pytest.raises(ProtocolError, match="privacy cost"):
        order_for(-1).check()


@pytest.mark.parametrize("order_says", [(), (PrivacyCost(0.1, 1e-5),)])
def test_a_job_process_refuses_an_order_that_understates_the_cost(tmp_path, order_says):
    write_private_job(tmp_path).rename(tmp_path / "code")
    setup = SimpleNamespace(
        directory=tmp_path,
        site=SimpleNamespace(approved=True),
        executor=ExecutorSettings(),
        overrides={},
        sites=("a", "b"),
        secure=False,
        privacy=order_says,
    )
    assert "do not agree on what it costs" in _load(setup, Disclosure()).reason


@pytest.mark.parametrize(
    ("changes", "completed"), [({"count.num_rounds": 9}, False), ({"count.min_clients": 2}, False), ({}, True)]
)
def test_no_resume_changes_which_sums_are_given(changes, completed):
    order = order_for(1)
    next_attempt(order, {"count.progress_timeout": 9}, completed=False).check()
    with pytest.raises(NotAuthorized, match="private job"):
        next_attempt(order, changes, completed=completed)
    with pytest.raises(NotAuthorized, match="private job"):  # at a site
        structs.replace(order, attempt=1, changes=changes, reopenings=int(completed)).check()


def test_a_policy_holds_a_job_without_daemons_to_its_budget(tmp_path):
    job = write_private_job(tmp_path)
    policy = settings_with(tmp_path, "privacy: {epsilon: 1, delta: 1e-5, patient: false}")
    run_job(job, policy=policy)
    with pytest.raises(Error, match=r"costs epsilon 1\.01 .* all jobs together epsilon 1 "):
        run_job(job, policy=policy, overrides={"count.eps": 1.01})
    with pytest.raises(Error, match=r"policy \(privacy\)"):
        run_job(write_job(tmp_path / "plain"), policy=policy)


def test_a_job_that_protects_rows_runs_only_where_each_row_is_a_patient():
    order = structs.replace(order_for(1), privacy=(PrivacyCost(1.0, 1e-5, "row"),))
    check_order(SiteRules(privacy=PrivacyRule(3, 1e-5, "")), order, ())
    with pytest.raises(NotAuthorized, match="unit: row"):
        check_order(SiteRules(privacy=PrivacyRule(3, 1e-5, "mrn")), order, ())


@pytest.mark.parametrize(("written", "column"), [("007", "007"), ("No", "No"), ("false", "")])
def test_the_rule_is_read_as_written(tmp_path, written, column):
    path = settings_with(tmp_path, f"code: builtin, privacy: {{epsilon: 3, delta: 1e-5, patient: {written}}}")
    assert read_settings(path, SiteSettings).policy.privacy == PrivacyRule(3, 1e-5, column)


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("privacy: true", "must be a mapping"),
        ("privacy: {epsilon: 3}", "needs delta"),
        ("privacy: {epsilon: 3, delta: 1e5}", "at most 0.01"),
        ("privacy: {epsilon: .inf, delta: 1e-5}", "not a finite number"),
        ("privacy: {epsilon: 3, delta: 1e-5, patients: mrn}", "Did you mean 'patient'"),
        ("privacy: {epsilon: 3, delta: 1e-5, patient: }", "patient has no value"),
        ("privacy: {epsilon: 3, delta: 1e-5}", "needs patient"),
        ("privacy: {epsilon: 3, delta: 1e-5, patient: true}", "needs patient"),
        ("privacy: {epsilon: 3, delta: 1e-5, patient: ''}", "patient"),
        ("code: any, privacy: {epsilon: 3, delta: 1e-5}", "cannot go with 'code: any'"),
    ],
)
def test_a_slip_in_the_rule_never_weakens_it(tmp_path, policy, words):
    with pytest.raises(ConfigError, match=words):
        read_settings(settings_with(tmp_path, policy), SiteSettings)


@pytest.mark.parametrize(("running", "is_well"), [([], True), (["earlier"], False)])
def test_the_owners_check_names_a_job_without_noise_that_still_runs(running, is_well):
    jobs = SimpleNamespace(
        account=SimpleNamespace(read=lambda: Balance({})),
        running=lambda: running,
        ran_without_noise=lambda: [SimpleNamespace(id="earlier")],
    )
    settings = SiteSettings(policy=SiteRules(privacy=PrivacyRule(3, 1e-5, "mrn")))
    (verdict,) = check_privacy_rule(SimpleNamespace(jobs=jobs, settings=lambda: settings))
    assert (verdict.fix is None, "earlier" not in verdict.found) == (is_well, is_well)
