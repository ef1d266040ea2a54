"""What a site checks for itself, in case the server has not."""

import uuid

import pytest
from msgspec import structs

from ccwf.errors import Error
from ccwf.kit.settings import SiteSettings
from ccwf.process.pipe import Premises
from ccwf.site.hosting import Hosting
from ccwf.site.records import Records
from ccwf.trust.certificates import Authority
from ccwf.workflow.protocol import Order

PROJECT = Authority("tests")
LEAD = PROJECT.issue("admin", "lead", "one", "lead")
ORDER = Order(str(uuid.uuid4()), "toy", "0" * 64, {}, ("a", "b"), 2, 0, {})


@pytest.fixture
def hosting(tmp_path):
    premises = Premises(server="", server_key=b"")
    return Hosting(PROJECT.issue("site", "a"), SiteSettings, premises, Records(tmp_path.joinpath), None, {})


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
def test_an_order_from_one_who_may_not_submit_is_refused(hosting, tmp_path, signer, attempt):
    with pytest.raises(Error):
        hosting.accept(ORDER.job, signer.sign(structs.replace(ORDER, attempt=attempt)))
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
def test_o8_an_order_for_others_or_with_a_forbidden_name_is_refused(hosting, tmp_path, changes):
    with pytest.raises(Error):
        hosting.accept(ORDER.job, LEAD.sign(structs.replace(ORDER, **changes)))
    assert not list(tmp_path.iterdir())


def test_a_finished_job_takes_a_resume_of_the_same_job_by_one_who_may_manage_it(hosting):
    hosting.accept(ORDER.job, first := LEAD.sign(ORDER))
    hosting.finish(ORDER.job, first)
    resume = structs.replace(ORDER, attempt=1)
    for signed, words in [
        (first, "has finished here"),
        (LEAD.sign(structs.replace(resume, seed=1)), "other code or settings"),
        (PROJECT.issue("admin", "other", "one", "lead").sign(resume), "only if they submitted"),
    ]:
        with pytest.raises(Error, match=words):
            hosting.accept(ORDER.job, signed)
    hosting.accept(ORDER.job, PROJECT.issue("admin", "steward", "one", "org_admin").sign(resume))
    with pytest.raises(Error, match="has finished here"):
        hosting.accept(ORDER.job, first)
