import pytest

import ccwf
from ccwf.job.spec import choose_sites


@pytest.mark.parametrize(
    ("sites", "requested", "chosen"),
    [
        ("2", None, ("site-1", "site-2")),
        ("2", 3, ("site-1", "site-2", "site-3")),
        ("2", ["b", "ada@example.org"], ("b", "ada@example.org")),
        ("2", "bern,zurich", ("bern", "zurich")),
        ("[b, a]", None, ("b", "a")),
        ("[b, a]", ["a", "b"], ("b", "a")),
    ],
)
def test_sites_are_chosen(job, sites, requested, chosen):
    assert choose_sites(job.write(f"sites: {sites}").load(), requested) == chosen


@pytest.mark.parametrize(
    ("sites", "requested", "words"),
    [
        ("4", 3, "at least 4 sites, not 3"),
        ("2", [], "at least 2 sites, not 0"),
        ("2", 10**12, "a number from 2 to"),
        ("2", [1, 2], "a list of names"),
        ("2", ["a", "a"], "named twice"),
        ("2", ["a", "A"], "differ only in case"),
        ("[bern, zurich]", ["bern", "zurch"], "Did you mean 'zurich'"),
        ("[a, b, c]", ["a", "b"], "Missing: 'c'"),
        ("[a, b]", 2, "exactly the sites"),
    ],
)
def test_sites_that_do_not_fit_the_job_are_refused(job, sites, requested, words):
    with pytest.raises(ccwf.ConfigError, match=words):
        choose_sites(job.write(f"sites: {sites}").load(), requested)
    assert words in job.fault(sites=requested)


@pytest.mark.parametrize(
    "name", ["server", "CA", "last", "best", "", "..", "a..b", "a/b", "a,b", "a\n", "@none", ".a", "-a", "é", "a" * 65]
)
def test_an_unsafe_or_reserved_site_name_is_refused(job, name):
    assert "the site name" in job.fault(sites=["fine", name])


def test_a_bad_name_in_the_file_is_shown_at_its_own_line(job):
    assert job.write("sites:\n  - a\n  - best").fault().startswith("job.yaml:3: the site name 'best' is reserved")


@pytest.mark.parametrize("sites", ["0", "[]", "2.5", "", "[[a], b]"])
def test_a_job_has_a_number_or_a_list_of_sites(job, sites):
    assert job.write(f"sites: {sites}").fault().startswith("job.yaml:1: sites ")


@pytest.mark.parametrize("sites", ["1", "[a]", "four"])
def test_training_together_takes_at_least_two_sites(job, sites):
    assert "this workflow needs at least 2 sites" in job.write(f"sites: {sites}").fault()
