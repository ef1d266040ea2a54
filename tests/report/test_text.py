from ccwf.report.text import duration, number


def test_small_and_large_values_keep_their_digits():
    assert [number(value) for value in (0, 0.95, 2e-7, -3e9)] == ["0.0000", "0.9500", "2.00e-07", "-3.00e+09"]


def test_durations_round_up_into_the_next_unit():
    assert [duration(s) for s in (0.003, 0.9999, 59.99, 3599.9)] == ["3 ms", "1.0 s", "1 min 0 s", "1 h 0 min"]
