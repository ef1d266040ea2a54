"""What an approval covers, what counts as code, and which jobs may run under each `code` rule."""

from dataclasses import replace

import pytest
from msgspec import structs

from ccwf.errors import NotAuthorized
from ccwf.job import links
from ccwf.job.files.bundle import pack
from ccwf.protocol.order import Order
from ccwf.site.approval.contents import Contents, contents_of
from ccwf.site.approval.decisions import Decision
from ccwf.site.approval.ruling import Case, Ruling, StoppedByOwner, rule_on
from ccwf.site.approval.terms import terms_of
from ccwf.trust.certificates import Signer

LEAD = Signer("admin", "lead", "one", "lead")
ORDER = Order("job", "toy", "0" * 64, {}, ("a", "b"), 2, 0, {})
RESUMED = structs.replace(ORDER, attempt=1)
FUNCTIONS = Contents((), ("the file 'task.py'",))
OWN_WORKFLOW = Contents(("the workflow 'ring:Ring'",), ("the workflow 'ring:Ring'",))
NEW = Case(
    order=ORDER,
    terms="terms",
    code="ask",
    confines=False,
    on_job=None,
    on_terms=None,
    accepted_by_first_release=False,
    has_outside_start=False,
    contents=lambda: FUNCTIONS,
)


def terms(submitter=LEAD, data="/data", **changes):
    return terms_of(structs.replace(ORDER, **changes), submitter, data)


def decided(kind, terms="terms"):
    return Decision(kind=kind, job="job", attempt=0, terms=terms, data=None, time=0, user="ann", reason="why")


def test_the_digest_of_terms_stays_since_stored_approvals_are_found_by_it():
    assert (
        terms(overrides={"note": "text", "lr": "1"})
        == "b5a32c1a2b03cae7fde9d0bed326aa7b0e3d6c55e8a7add64dcc11e1564c5913"
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"overrides": {"lr": "!!float 0.5", "swarm.num_rounds": "20", "augment": "false"}},
        {"job": "other", "nonce": b"1", "seed": 3, "attempt": 2},
        {"sites": ("b", "a")},
    ],
)
def test_a_sweep_over_numbers_has_the_same_terms(changes):
    assert terms(**changes) == terms()


@pytest.mark.parametrize(
    "changes",
    [
        {"bundle": "1" * 64},
        {"name": "other"},
        {"submitter": LEAD._replace(name="boss")},
        {"sites": ("a", "b", "c")},
        {"data": "/other"},
        {"overrides": {"start": "/srv/model.npz"}},
        {"overrides": {"swarm.private_p2p": "false"}},
        {"overrides": {"job.secure": "false"}},
        {"overrides": {"drop_columns": "0"}, "beyond_numbers": ("drop_columns",)},
    ],
)
def test_all_else_changes_the_terms(changes):
    assert terms(**changes) != terms()


def test_a_number_that_replaces_text_is_fixed_also_under_another_name_for_its_key():
    first, second = (terms(overrides={"id.columns": text}, beyond_numbers=("swarm.columns",)) for text in "01")
    assert first != second


@pytest.mark.parametrize(
    ("changes", "ruling"),
    [
        ({}, Ruling.NEEDS_APPROVAL),
        ({"code": "any"}, Ruling.ALLOWED),
        ({"code": (ORDER.bundle,)}, Ruling.LISTED),
        ({"order": structs.replace(ORDER, bundle=links.BUNDLE.digest)}, Ruling.ALLOWED),
        ({"accepted_by_first_release": True}, Ruling.ALLOWED),
        ({"on_job": decided("approved"), "order": RESUMED}, Ruling.APPROVED),
        ({"on_job": decided("approved", "other data")}, Ruling.NEEDS_APPROVAL),
        ({"on_terms": decided("approved")}, Ruling.APPROVED_ALIKE),
        ({"on_job": decided("approved"), "on_terms": decided("rejected"), "order": RESUMED}, Ruling.NEEDS_APPROVAL),
        ({"code": "any", "on_terms": decided("rejected")}, Ruling.NEEDS_APPROVAL),
        ({"code": "any", "on_job": decided("aborted"), "order": RESUMED}, Ruling.NEEDS_APPROVAL),
        ({"on_job": decided("aborted"), "on_terms": decided("approved"), "order": RESUMED}, Ruling.NEEDS_APPROVAL),
        ({"code": "builtin", "contents": lambda: Contents((), ())}, Ruling.ALLOWED),
        ({"code": "builtin", "contents": lambda: None}, Ruling.NEEDS_FILES),
    ],
)
def test_the_ruling(changes, ruling):
    assert rule_on(replace(NEW, **changes)) is ruling


@pytest.mark.parametrize(
    ("changes", "ruling"),
    [
        ({}, Ruling.NEEDS_APPROVAL),
        ({"code": "ask", "accepted_by_first_release": True}, Ruling.NEEDS_APPROVAL),
        ({"contents": lambda: None}, Ruling.NEEDS_FILES),
        ({"contents": lambda: FUNCTIONS}, Ruling.ALLOWED),
        ({"on_job": decided("approved")}, Ruling.APPROVED),
        ({"code": (ORDER.bundle,)}, Ruling.LISTED),
    ],
)
def test_a_site_with_a_sandbox_takes_a_jobs_own_workflow_only_by_approval_or_by_its_hash(changes, ruling):
    confining = replace(NEW, code="any", confines=True, contents=lambda: OWN_WORKFLOW)
    assert rule_on(replace(confining, **changes)) is ruling


@pytest.mark.parametrize("code", ["ask", "any", "builtin", (ORDER.bundle,)])
def test_a_rejection_wins_over_every_policy(code):
    with pytest.raises(StoppedByOwner, match="its owner rejected the job: why"):
        rule_on(replace(NEW, code=code, on_job=decided("rejected"), accepted_by_first_release=True))


def test_no_approval_lets_code_into_a_site_that_allows_none():
    with pytest.raises(NotAuthorized, match=r"policy \(code: builtin\).* the file 'task.py'"):
        rule_on(replace(NEW, code="builtin", on_job=decided("approved")))


def code_in(text="", overrides=None, files=()):
    named = {"job.yaml": f"workflows: [{{use: swarm}}]\n{text}".encode(), **dict.fromkeys(files, b"")}
    return contents_of(pack((name, False, named[name]) for name in sorted(named)).data, overrides or {}).code


def test_a_job_of_settings_notes_and_tensors_brings_no_code():
    assert code_in("model: start.npz", {"swarm.strategy": "fedadam"}, ["README.md", "start.npz"]) == ()


@pytest.mark.parametrize(
    "job",
    [
        {"files": ["task.py"]},
        {"files": ["x.dist-info/entry_points.txt"]},
        {"text": "executor: {command: 'true'}"},
        {"text": "model: os:getcwd"},
        {"overrides": {"swarm.strategy": "installed:Strategy"}},
    ],
)
def test_code_is_found_in_files_settings_and_overrides(job):
    assert code_in(**job)
