import pytest

from ccwf.report.text import duration, label, number, printable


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


def test_small_and_large_values_keep_their_digits():
    assert [number(value) for value in (0, 0.95, 2e-7, -3e9)] == ["0.0000", "0.9500", "2.00e-07", "-3.00e+09"]


def test_durations_round_up_into_the_next_unit():
    assert [duration(s) for s in (0.003, 0.9999, 59.99, 3599.9)] == ["3 ms", "1.0 s", "1 min 0 s", "1 h 0 min"]
