from hypothesis import given, settings
from hypothesis import strategies as st

from ccwf.job import links
from ccwf.protocol.order import Order
from ccwf.server.sites.scheduler import schedule


def order(job, sites, quorum=None, bundle="code"):
    return Order(job, job, bundle, {}, tuple(sites), quorum or len(sites), 0, {})


def test_jobs_start_in_order_until_a_site_is_full():
    waits = schedule([order("1", "ab"), order("2", "ab")], [order("0", "ac")], lambda site: 2)
    assert waits == {"1": {}, "2": {"a": "busy with 2 other jobs"}}


def test_a_job_that_waits_holds_up_no_later_one():
    waits = schedule([order("1", "ac"), order("2", "ab")], [], {"a": 1, "b": 1, "c": "disabled"}.get)
    assert waits == {"1": {"c": "disabled"}, "2": {}}


def test_a_tolerant_job_starts_with_its_quorum_and_keeps_a_place_at_every_site():
    waits = schedule([order("1", "abc", 2), order("2", "cd")], [order("0", "ce")], lambda site: 1)
    assert waits == {"1": {}, "2": {"c": "busy with 2 other jobs"}}


def test_a_job_takes_no_place_at_a_site_whose_owner_has_not_approved_it():
    def obstacle(job, site):
        return "approval" if site == "c" and job in ("0", "1") else None

    waits = schedule([order("1", "cd"), order("2", "cd")], [order("0", "abc", 2)], lambda site: 1, obstacle)
    assert waits == {"1": {"c": "approval"}, "2": {}}


def test_checks_of_links_run_beside_jobs_but_one_at_a_time():
    first, second = (order(job, "ab", bundle=links.BUNDLE.digest) for job in "12")
    assert schedule([first, second], [order("0", "ab")], lambda site: 1)["1"] == {}
    waits = schedule([second, order("3", "ab")], [first], lambda site: 1)
    assert waits == {"2": dict.fromkeys("ab", "busy with another job"), "3": {}}


@settings(max_examples=30)
@given(st.lists(st.sets(st.sampled_from("abcd"), min_size=2)), st.integers(1, 3))
def test_strict_jobs_never_overfill_a_site_and_wait_only_for_full_ones(queue, room):
    orders = [order(str(number), sorted(sites)) for number, sites in enumerate(queue)]
    waits = schedule(orders, [], lambda site: room)
    started = [site for job in orders if not waits[job.job] for site in job.sites]
    assert all(started.count(site) <= room for site in started)
    assert all(started.count(site) == room for sites in waits.values() for site in sites)
