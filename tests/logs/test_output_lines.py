import pytest

from ccwf.logs.output_lines import MAX_LINE, OutputLines

UP = "\x1b[A"


def logged(*writes):
    lines = OutputLines()
    return [line for data in writes for line in lines.add(data)] + lines.end_line()


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("one\n\n  two\nthree", ["one", "  two", "three"]),
        ("windows\r\nlines\r\n", ["windows", "lines"]),
        ("\r  0%|  |\r 50%|█ |\r100%|██|\ndone\n", ["100%|██|", "done"]),
        ("1/3\r2/3\r3/3\r\n", ["3/3"]),
        ("\r 10%\r 20%", [" 20%"]),  # the job dies in the middle
        ("\r 10%\r 90%\r    \r\n", [" 90%"]),  # the bar wipes itself out
        (f"\router 0\n\rinner 1{UP}\n\rinner 2{UP}\n\rinner 3{UP}\router 1\n", ["outer 0", "outer 1"]),
    ],
)
def test_a_line_is_logged_as_its_last_state_however_the_output_is_cut(printed, expected):
    data = printed.encode()
    assert logged(data) == expected
    assert logged(*(data[at : at + 1] for at in range(len(data)))) == expected


def test_a_bar_without_end_gives_one_line():
    assert logged(*(f"\rstep {step}".encode() for step in range(2 * MAX_LINE))) == [f"step {2 * MAX_LINE - 1}"]


def test_output_without_a_line_break_is_passed_on_in_pieces():
    lines = OutputLines()
    assert lines.add(b"x" * (2 * MAX_LINE + 1)) == ["x" * MAX_LINE, "x" * MAX_LINE, "x"]
