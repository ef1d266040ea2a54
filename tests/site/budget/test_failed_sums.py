"""After a private sum has failed, a site with a budget takes no private job until its owner approves one."""

import asyncio
from dataclasses import replace

import pytest
from msgspec import structs

from ccwf import PrivacyCost
from ccwf.errors import ConfigError
from ccwf.gate.private_jobs import PROCESS_ENDED, SUM_FAILED
from ccwf.kit.settings import SiteSettings
from ccwf.protocol.messages import Died, Failed
from ccwf.protocol.policy import PrivacyRule
from ccwf.site.approval.failed_sums import FAILED_SUM, FailedSums
from ccwf.site.budget.keeper import BudgetKeeper
from tests.site.test_intake import LEAD, Site

COST = (PrivacyCost(0.001, 1e-5),)


class Process:
    """Stands in for the launcher of a job whose process says one thing, and ends."""

    def __init__(self, launcher, says):
        self.site, self.directory, self._says = launcher.site, launcher.directory, says

    async def run_process(self, inbox, tell):
        if isinstance(self._says, Died):
            return self._says
        tell(self._says)
        return Died("it exited")


@pytest.mark.parametrize("code", ["ask", "listed"])
@pytest.mark.parametrize(
    ("message", "state"),
    [(Failed(SUM_FAILED), "waiting"), (Died(PROCESS_ENDED), "waiting"), (Failed("no such model"), "ready")],
)
def test_neither_a_resume_nor_other_numbers_try_a_failed_sum_again_without_the_owner(tmp_path, code, message, state):
    async def story():
        site = Site(tmp_path)
        site.admission._budget = BudgetKeeper(tmp_path, site.admission._records)
        first, running = site.order(privacy=COST), site.order(privacy=COST)
        policy = structs.replace(SiteSettings().policy, privacy=PrivacyRule(3, 1e-5, "mrn"))
        site.settings = SiteSettings(policy=structs.replace(policy, code="ask" if code == "ask" else (first.bundle,)))
        if code == "ask":
            site.approve(first)
        signed, signed_running = LEAD.sign(first), LEAD.sign(running)
        site.admission.accept(running.job, signed_running)
        admitted = site.admission.accept(first.job, signed)
        await replace(admitted, launcher=Process(admitted.launcher, message)).run_process(None, lambda message: None)
        site.admission.finish(first.job, signed)

        others = [structs.replace(first, attempt=1), site.order(privacy=COST, overrides={"age": "90"})]
        assert [(await site.offer(order)).state for order in others] == [state, state]
        assert site.admission.consider(running.job, signed_running).state == "ready"
        site.approve(others[1])
        assert [(await site.offer(order)).state for order in others] == ["ready", "ready"]

    asyncio.run(story())


def test_a_failure_outlasts_a_restart_and_holds_on_a_disk_that_cannot_be_written(tmp_path):
    FailedSums(tmp_path).note("job", Failed(SUM_FAILED))
    assert FailedSums(tmp_path).latest().job == "job"
    (tmp_path / FAILED_SUM).write_text("")
    with pytest.raises(ConfigError, match=r"failed_sum\.json is damaged"):
        FailedSums(tmp_path).latest()
    unwritable = FailedSums(tmp_path / FAILED_SUM)
    unwritable.note("other", Failed(SUM_FAILED))
    assert unwritable.latest().job == "other"
