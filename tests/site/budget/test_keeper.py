"""A site's privacy budget, without processes: the tests write the payments that a job process would."""

import json
import shutil

import pytest
from msgspec import structs

from ccwf import PrivacyCost
from ccwf.errors import ConfigError, DiskFault, NotAuthorized
from ccwf.job.signed import as_new_job, sign_order
from ccwf.kit.settings_in_force import REISSUED
from ccwf.protocol.order import Order
from ccwf.protocol.policy import PrivacyRule
from ccwf.site.approval.terms import terms_of
from ccwf.site.budget.account import ACCOUNT, Account, require_account_moved
from ccwf.site.budget.keeper import BudgetKeeper
from ccwf.site.job_records import SiteJobRecord, SiteJobRecords
from ccwf.storage.sum_journal import JOURNAL, PaymentEntry, ReleaseEntry, Slot, SumJournal, begin_journal
from tests.site.test_admission import LEAD

RULE = PrivacyRule(3, 1e-5, "mrn")
ONE = PrivacyCost(1.0, 1e-5).rho


def order_for(epsilon, delta=1e-5):
    order = Order("", "toy", "0" * 64, {}, ("a", "b"), 2, 0, {}, privacy=(PrivacyCost(float(epsilon), delta),))
    return as_new_job(order, LEAD.signer)


class Site:
    def __init__(self, state):
        self.state = state
        self.records = SiteJobRecords((state / "jobs").joinpath)
        self.restart()

    def restart(self):
        self.keeper = BudgetKeeper(self.state, self.records)

    def admit(self, order, rule=RULE):
        self.keeper.reserve(order, LEAD.signer, rule)
        self.records.put(order.job, SiteJobRecord(order=sign_order(LEAD, order), submitter=LEAD.signer))
        return order

    def pay(self, order, share, released=True):
        journal = SumJournal(self.records.directory_of(order.job))
        slot = Slot(0, len(journal.payments), 0)
        journal.add(PaymentEntry(slot, order.rho * share), *[ReleaseEntry(slot)] * released)

    def run(self, order, share=1, rule=RULE):
        self.pay(self.admit(order, rule), share)
        self.keeper.release(order.job)
        return order

    @property
    def balance(self):
        return Account(self.state, self.records).read()

    @property
    def figures(self):
        """What is spent and reserved, in jobs of epsilon 1."""
        return round(self.balance.spent / ONE, 9), round(self.balance.reserved / ONE, 9)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_a_job_of_exactly_the_budget_runs_and_leaves_nothing(site):
    order = site.admit(order_for(3))
    for _ in range(7):
        site.pay(order, 1 / 7)
    site.keeper.release(order.job)
    assert site.balance.left(RULE) == site.balance.reserved == 0
    with pytest.raises(NotAuthorized, match="That leaves 0, which allows no job"):
        site.admit(order_for(0.001))
    site.admit(order)  # a resume is free


def test_a_refusal_gives_the_figures_and_the_epsilon_that_it_names_fits(site):
    site.run(order_for(2))
    site.admit(order_for(1))
    with pytest.raises(NotAuthorized) as refusal:
        site.keeper.check(order_for(2), RULE)
    assert str(refusal.value) == (
        "the job costs epsilon 2 at delta 1e-05 (rho 0.1083), and its policy (privacy) gives all jobs together "
        "epsilon 3 at delta 1e-05 (rho 0.2242). Other jobs have spent rho 0.1083, and unfinished ones have reserved "
        "0.03056. That leaves 0.08544, which allows a job of up to epsilon 1.75"
    )
    with pytest.raises(NotAuthorized):
        site.admit(order_for(1.76))
    site.admit(order_for(1.75))


def test_a_check_costs_nothing(site, tmp_path):
    site.keeper.check(order_for(3), RULE)
    assert not list(tmp_path.iterdir())


def test_only_what_was_not_used_comes_back_and_a_resume_reserves_it_again(site):
    order = site.run(order_for(1), share=0.25)
    assert site.figures == (0.25, 0)
    site.admit(order)
    assert site.figures == (0.25, 0.75)
    site.keeper.release(order.job)
    site.run(order_for(site.balance.epsilon_left(RULE)))
    with pytest.raises(NotAuthorized, match="That leaves"):
        site.admit(order)


def test_a_sum_that_fails_before_its_input_leaves_costs_nothing_until_a_resume_sends_it(site):
    site.pay(order := site.admit(order_for(1)), 0.25)
    site.pay(order, 0.75, released=False)
    assert site.figures == (0.25, 0.75)
    site.keeper.release(order.job)
    assert site.figures == (0.25, 0)
    site.admit(order)
    SumJournal(site.records.directory_of(order.job)).add(ReleaseEntry(Slot(0, 1, 0)))
    assert site.figures == (1, 0)


def test_nothing_comes_back_while_a_process_runs_or_may_start(site):
    order = site.admit(order_for(1))
    site.keeper.settle(order.job)  # as when the server withdraws it
    assert site.figures == (0, 1)
    with site.keeper.running(order.job):
        site.keeper.release(order.job)
        assert site.figures == (0, 1)
        site.admit(order)  # a resume, before the old process is gone
    assert site.figures == (0, 1)
    with site.keeper.running(order.job):
        site.keeper.release(order.job)
        site.pay(order, 0.5)
    assert site.figures == (0.5, 0)


def test_a_job_that_ended_while_the_daemon_was_down_is_settled_when_the_server_says_so(site):
    site.pay(order := site.admit(order_for(1)), 0.25)
    site.restart()
    assert site.keeper.unsettled() == [order.job]
    assert site.figures == (0.25, 0.75)
    site.keeper.settle(order.job)
    assert site.figures == (0.25, 0)
    assert site.keeper.unsettled() == []


@pytest.mark.parametrize("fault", ["missing", "damaged", "begun anew", "put back"])
def test_without_its_own_journal_a_job_is_charged_in_full_and_cannot_go_on(site, fault):
    order = site.admit(order_for(1))
    path = site.records.directory_of(order.job) / JOURNAL
    early = path.read_bytes()
    site.pay(order, 0.5)
    site.admit(order)
    path.unlink()
    if fault == "begun anew":
        begin_journal(path.parent)
    elif fault != "missing":
        path.write_bytes(early if fault == "put back" else b"?")
    with pytest.raises(NotAuthorized, match=r"sums\.jsonl is lost"):
        site.admit(order)
    site.keeper.release(order.job)
    assert site.figures == (1, 0)


def test_removing_a_jobs_folder_gives_nothing_back_and_does_not_let_it_run_again(site):
    order = site.run(order_for(1))
    shutil.rmtree(site.state / "jobs")
    assert site.figures == (1, 0)
    with pytest.raises(NotAuthorized, match="is lost"):
        site.admit(order)


@pytest.mark.parametrize("rule", [RULE, None])
@pytest.mark.parametrize("fault", ["missing", "a digit", "a charge", "newer"])
def test_a_lost_or_damaged_account_refuses_private_jobs_only(site, fault, rule):
    site.run(order_for(1))
    path = site.state / ACCOUNT
    stored = json.loads(path.read_text())
    less = [stored["charges"][0] | {"spent": 0.01}]
    changes = {"a digit": {"charges": less}, "a charge": {"charges": []}, "newer": {"format": 2}}
    path.write_text(json.dumps(stored | changes[fault])) if fault in changes else path.unlink()
    site.restart()
    with pytest.raises(ConfigError, match=r"account\.json (is missing|is damaged|has format 2)"):
        _ = site.balance
    with pytest.raises(NotAuthorized, match="cannot tell what is left") as refusal:
        site.admit(order_for(1), rule)
    assert str(site.state) not in str(refusal.value)
    site.admit(structs.replace(order_for(1), privacy=()), None)


def test_an_older_account_is_brought_up_to_date_from_the_jobs_folders(site):
    order = site.run(order_for(1), share=0.25)
    backup = (site.state / ACCOUNT).read_bytes()
    site.run(order, share=0.75)
    site.run(order_for(1))
    for older in (backup, b'{"charges": []}'):
        (site.state / ACCOUNT).write_bytes(older)
        assert site.figures == (2, 0)


def test_a_reissued_kit_in_a_new_folder_does_not_start_its_budget_afresh(tmp_path):
    require_account_moved(tmp_path, tmp_path)  # a new site
    (tmp_path / REISSUED).touch()
    with pytest.raises(ConfigError, match="would start afresh"):
        require_account_moved(tmp_path, tmp_path)
    (tmp_path / "budget").mkdir()
    (tmp_path / ACCOUNT).write_text('{"charges": []}')
    require_account_moved(tmp_path, tmp_path)


def test_a_job_whose_cost_cannot_be_stored_is_not_admitted(site):
    (site.state / "budget").touch()
    with pytest.raises(DiskFault, match=r"cannot write budget/account\.json"):
        site.admit(order_for(1))


def test_jobs_from_before_the_policy_count_and_each_change_of_it_applies_to_all_that_was_spent(site):
    site.run(order_for(4), rule=None)
    for rule in (RULE, PrivacyRule(4, 1e-5, "mrn"), PrivacyRule(4.5, 1e-9, "mrn")):
        assert site.balance.left(rule) == 0
        with pytest.raises(NotAuthorized, match="allows no job"):
            site.admit(order_for(1), rule)
    site.run(order_for(1), rule=PrivacyRule(4.5, 1e-5, "mrn"))
    site.run(order_for(1), rule=PrivacyRule(4, 1e-3, "mrn"))


def test_a_job_cannot_get_more_by_stating_a_larger_delta(site):
    with pytest.raises(NotAuthorized, match=r"epsilon 3 at delta 0\.01"):
        site.admit(order_for(3, 0.01))


def test_an_approval_covers_one_cost():
    terms = [terms_of(order_for(*cost), LEAD.signer, None) for cost in ((1,), (1,), (2,), (1, 1e-3))]
    assert [terms.count(each) for each in terms] == [2, 2, 1, 1]
