import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pathspec import GitIgnoreSpec

import ccwf
from ccwf.job.files.ignore_files import Patterns

PIECES = ["a", "b", "ab", "A", ".", "/", "*", "**", "?", "[ab]", "[!a]", "[", "]", "\\a", "\\[", "!", "#", " "]
lines = st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=4)
paths = st.lists(st.sampled_from(["a", "b", "ab", "A", "a.b", "[a", "#a", "a b"]), min_size=1, max_size=3).map("/".join)


@settings(max_examples=300, deadline=None)
@given(lines, paths)
@pytest.mark.filterwarnings("ignore::FutureWarning")  # of `re`, about a bracket within brackets
def test_skipping_the_lines_that_cannot_match_changes_no_answer(lines, path):
    try:
        expected = GitIgnoreSpec.from_lines(lines).check_file(path).include
    except (ValueError, re.error):
        assume(False)
    assert Patterns(lines).lists(path) == expected


def test_an_invalid_line_that_could_match_is_refused_with_its_file():
    with pytest.raises(ccwf.ConfigError, match=r"^job/\.gitignore: "):
        Patterns(["scan[z-a]"], "job/.gitignore").lists("scan1")


def test_check_refuses_an_invalid_line_whatever_the_paths():
    with pytest.raises(ccwf.ConfigError, match=r"^job/\.ccwfignore: "):
        Patterns(["scan[z-a]"], "job/.ccwfignore").check()
