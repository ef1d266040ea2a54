import pytest

from ccwf.console.text import label, printable


@pytest.mark.parametrize("control", ["\x1b", "\x9b", "\r", "\x08", "\x7f", "\u202e", "\u2066", "\u2028", "\udc80"])
def test_control_characters_are_escaped(control):
    assert printable(f"a{control}b") == label(f"a{control}b") == ascii(f"a{control}b")[1:-1]


def test_ordinary_text_is_left_alone():
    assert printable("Zürich 東京 [red] C:\\data") == "Zürich 東京 [red] C:\\data"


def test_a_later_line_cannot_pass_for_one_of_ours():
    assert printable("no\r\nJob completed\n") == "no\n    Job completed"
    assert label("no\nJob completed") == "no\\nJob completed"


def test_a_long_name_keeps_both_ends():
    assert label("university-hospital-12", 16) == "univer...ital-12"
