"""The checks of a job against a site's rules. tests/deployment/test_policy.py has real daemons apply them."""

import re
from types import SimpleNamespace

import pytest

from ccwf.errors import NotAuthorized
from ccwf.gate import rules
from ccwf.protocol import policy
from ccwf.protocol.order import Order
from ccwf.protocol.policy import (
    ALLOW_ALL,
    SecureRule,
    SiteRules,
    check_approved_code,
    check_order,
    check_plans,
    must_seal,
)

APPROVED = SiteRules(code=("0" * 64,))
AS_APPROVED = {"ordered_name": "toy", "name": "toy", "overrides": {"rounds": 3, "fast": True}, "replaced": ()}


def plan(private=True, on_server=False):
    return SimpleNamespace(name="swarm", members={"a", "b"}, private=private, on_server=on_server)


def test_an_approval_lets_only_the_overrides_that_it_names_replace_more_than_a_number():
    job = AS_APPROVED | {"overrides": {"path": "text", "columns": 0}, "replaced": ("path", "columns")}
    check_approved_code(APPROVED, **job, approved=("path", "columns"))
    with pytest.raises(NotAuthorized, match="and columns is none"):
        check_approved_code(APPROVED, **job, approved=("path",))


def test_the_rules_docstring_names_every_rule_and_every_check():
    rows = re.findall(r"^ *\| (\w*) *\| `(\w+)`", SiteRules.__doc__, re.MULTILINE)
    assert {rule for rule, _ in rows if rule} == set(SiteRules.__struct_fields__)
    checks = {name for name in (*vars(policy), *vars(rules)) if name.startswith(("check_", "must_"))}
    assert {name for _, name in rows} == checks | {
        "too_few_examples",
        "rule_on",
        "Disclosure",
        "rules_for",
        "StudyClient",
        "BudgetKeeper",
        "may_list_packages",
    }


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ordered_name": "hearts"}, "is the job 'toy', and this one is 'hearts'"),
        ({"overrides": {"rounds": 3, "path": "1e3"}}, "and path is none"),
        ({"replaced": ("model",)}, "and model is none"),
    ],
)
def test_approved_code_cannot_be_made_into_another_job(change, words):
    check_approved_code(APPROVED, **AS_APPROVED)
    check_approved_code(SiteRules(), **AS_APPROVED | change)
    with pytest.raises(NotAuthorized, match=words):
        check_approved_code(APPROVED, **AS_APPROVED | change)


@pytest.mark.parametrize(
    ("forbidden", "rule"), [(plan(private=False), "unsealed"), (plan(on_server=True), "server_aggregation")]
)
def test_a_site_refuses_a_forbidden_workflow_only_if_it_takes_part(forbidden, rule):
    plans = [plan(), forbidden]
    check_plans(SiteRules(**{rule: True}), "a", plans)
    check_plans(SiteRules(), "c", plans)
    with pytest.raises(NotAuthorized, match=rf"\({rule}: false\)"):
        check_plans(SiteRules(), "a", plans)


def test_sealing_is_off_only_if_both_the_workflow_and_the_site_say_so():
    assert not must_seal(ALLOW_ALL, plan(private=False))
    assert must_seal(ALLOW_ALL, plan())
    assert must_seal(SiteRules(), plan(private=False))


def order(sites, secure=True, **overrides):
    return Order("", "toy", "0" * 64, overrides, tuple(sites), 2, 0, {}, secure=secure)


def secure_plan(contributors, secure=True):
    return SimpleNamespace(**vars(plan()), secure=secure, contributors=tuple(contributors))


@pytest.mark.parametrize(
    ("rule", "sites", "secure", "words"),
    [
        (SecureRule(), "abc", False, "does not say secure: true"),
        (SecureRule(colluders=2), "abc", True, "at least 4 contributors, and the job has 3"),
        (SecureRule(sites=tuple("abcd")), "abc", True, "exactly these sites contribute: a, b, c, d"),
        (SecureRule(sites=tuple("abcd")), "abce", True, "exactly these sites contribute: a, b, c, d"),
    ],
)
def test_the_rule_secure_holds_for_the_order_and_again_for_the_loaded_job(rule, sites, secure, words):
    strict = SiteRules(secure=rule)
    check_order(strict, order("dcba"), ())
    check_plans(strict, "a", [secure_plan("dcba")])
    check_order(SiteRules(), order(sites, secure), ())
    with pytest.raises(NotAuthorized, match=words):
        check_order(strict, order(sites, secure), ())
    with pytest.raises(NotAuthorized, match=words):
        check_plans(strict, "a", [secure_plan(sites, secure)])


def test_a_pinned_cohort_allows_a_further_site_only_if_that_does_not_contribute():
    pinned = SiteRules(secure=SecureRule(sites=tuple("abc")))
    check_order(pinned, order("abcd"), ())
    check_plans(pinned, "a", [secure_plan("abc")])
    with pytest.raises(NotAuthorized, match="exactly these sites"):
        check_plans(pinned, "a", [secure_plan("abcd")])


def test_an_override_can_make_listed_code_secure_but_never_the_reverse():
    check_order(APPROVED, order("abc", **{"job.secure": "true"}), ())
    with pytest.raises(NotAuthorized, match=r"no override turn job\.secure off"):
        check_order(APPROVED, order("abc", secure=False, **{"job.secure": "false"}), ())
