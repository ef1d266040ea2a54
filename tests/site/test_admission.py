"""What a site checks for itself, in case the server has not."""

import uuid
from dataclasses import replace

import pytest
from msgspec import structs

from ccwf.codec import decode
from ccwf.errors import Error
from ccwf.job.signed import as_new_job, sign_order
from ccwf.kit.settings import SiteSettings
from ccwf.process.pipe import SiteSetup
from ccwf.protocol.messages import View
from ccwf.protocol.order import Order
from ccwf.protocol.policy import SiteRules
from ccwf.site.admission import Admission
from ccwf.site.approval.approvals import Approvals
from ccwf.site.approval.intake import Intake
from ccwf.site.job_records import SiteJobRecords
from ccwf.trust.certificates import Authority

PROJECT = Authority("tests")
LEAD = PROJECT.issue("admin", "lead", "one", "lead")
ORDER = Order(str(uuid.uuid4()), "toy", "0" * 64, {}, ("a", "b"), 2, 0, {})  # with an id as 0.1.0 drew them
STEWARD = PROJECT.issue("admin", "steward", "one", "org_admin")


@pytest.fixture
def settings():
    """The last is in force."""
    return [SiteSettings(policy=SiteRules(code="any"))]


@pytest.fixture
def admission(tmp_path, settings):
    setup = SiteSetup(server="", server_key=b"")
    records = SiteJobRecords(tmp_path.joinpath)
    approvals = Approvals(tmp_path, records)
    return Admission(
        PROJECT.issue("site", "a"),
        settings=lambda: settings[-1],
        setup=setup,
        records=records,
        approvals=approvals,
        intake=Intake(approvals, None, None, None),
        read_bundle=None,
        environment={},
        for_executor=lambda settings: settings.for_executor(()),
    )


@pytest.mark.parametrize(
    "signer",
    [
        PROJECT.issue("admin", "member", role="member"),
        PROJECT.issue("admin", "steward", "one", "org_admin"),
        PROJECT.issue("site", "b", role="project_admin"),
        Authority("tests").issue("admin", "lead", "one", "lead"),
    ],
    ids=["member", "org_admin", "site", "another root"],
)
@pytest.mark.parametrize("attempt", [0, 1])
def test_an_order_from_one_who_may_not_submit_is_refused(admission, tmp_path, signer, attempt):
    with pytest.raises(Error):
        admission.accept(ORDER.job, signer.sign(structs.replace(ORDER, attempt=attempt)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes",
    [
        {"job": str(uuid.uuid4())},
        {"sites": ("b", "c")},
        {"sites": ("a", "server")},
        {"sites": ("a", "../b")},
        {"name": "\n"},
    ],
)
def test_an_order_for_others_or_with_a_forbidden_name_is_refused(admission, tmp_path, changes):
    with pytest.raises(Error):
        admission.accept(ORDER.job, LEAD.sign(structs.replace(ORDER, **changes)))
    assert not list(tmp_path.iterdir())


def test_a_finished_job_takes_a_resume_of_the_same_job_by_one_who_may_manage_it(admission):
    admission.accept(ORDER.job, first := LEAD.sign(ORDER))
    admission.finish(ORDER.job, first)
    resume = structs.replace(ORDER, attempt=1)
    for signed, words in [
        (first, "has finished here"),
        (LEAD.sign(structs.replace(resume, seed=1)), "other code or settings"),
        (PROJECT.issue("admin", "other", "one", "lead").sign(resume), "only if they submitted"),
    ]:
        with pytest.raises(Error, match=words):
            admission.accept(ORDER.job, signed)
    admission.accept(ORDER.job, PROJECT.issue("admin", "steward", "one", "org_admin").sign(resume))
    with pytest.raises(Error, match="has finished here"):
        admission.accept(ORDER.job, first)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"sandbox": True}, (True, ())),
        ({"sandbox": True}, {"launcher": ["enter"]}, (False, ("enter",))),
        ({"sandbox": True}, {}, (True, ())),
        ({"launcher": ["enter"]}, {}, (False, ("enter",))),
    ],
)
def test_a_change_of_settings_can_confine_an_admitted_job_and_cannot_free_it(
    admission, settings, before, after, expected
):
    settings.append(SiteSettings(policy=SiteRules(code=(ORDER.bundle,)), **before))
    launcher = admission.accept(ORDER.job, LEAD.sign(ORDER)).launcher
    settings.append(SiteSettings(**after))
    started = launcher.executor_settings()
    assert (started.sandbox, started.launcher) == expected


def resumed(submitter):
    """The order for the second attempt at a new job."""
    first = sign_order(submitter, as_new_job(ORDER, submitter.signer))
    return structs.replace(decode(first.statement, Order), attempt=1)


def test_a_site_that_first_hears_of_a_job_through_a_resume_knows_its_submitter(admission, tmp_path):
    admission.accept((order := resumed(LEAD)).job, sign_order(STEWARD, order))
    assert SiteJobRecords(tmp_path.joinpath).get(order.job).submitter == LEAD.signer


def test_a_resume_is_no_way_to_submit(admission, tmp_path):
    expired = replace(LEAD, certificate=PROJECT.certify(LEAD.signer, LEAD.key.public_key(), -1))
    in_the_leads_name = structs.replace(as_new_job(ORDER, LEAD.signer), attempt=1)
    for order, words in [
        (resumed(STEWARD), "may not submit"),
        (resumed(expired), "expired"),
        (in_the_leads_name, "does not belong"),
        (structs.replace(in_the_leads_name, submission=resumed(LEAD).submission), "does not belong"),
        (structs.replace(resumed(LEAD), attempt=0), "may not submit"),
    ]:
        with pytest.raises(Error, match=words):
            admission.accept(order.job, sign_order(STEWARD, order))
    assert not list(tmp_path.iterdir())


def test_a_closed_workflow_takes_its_closing_view_again_and_nothing_else_until_a_resume(admission):
    closing = View(2, 0, ("a", "b"), None, {}, True, {}, ())
    running = structs.replace(closing, number=4, closing=False)
    admission.accept(ORDER.job, LEAD.sign(ORDER))
    admission.enter(ORDER.job, closing)
    admission.accept(ORDER.job, LEAD.sign(ORDER))
    admission.enter(ORDER.job, structs.replace(closing, number=3))
    with pytest.raises(Error, match="has finished here"):
        admission.enter(ORDER.job, running)
    admission.accept(ORDER.job, LEAD.sign(structs.replace(ORDER, attempt=1)))
    admission.enter(ORDER.job, running)


def test_no_resume_turns_secure_off(admission):
    first = structs.replace(ORDER, secure=True)
    admission.accept(ORDER.job, LEAD.sign(first))
    with pytest.raises(Error, match="other code or settings"):
        admission.accept(ORDER.job, LEAD.sign(structs.replace(ORDER, attempt=1)))
