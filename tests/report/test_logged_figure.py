import pytest

from ccwf.report.html.logged import logged_figure


@pytest.mark.parametrize(
    ("rounds", "axis", "x", "y"),
    [
        ([[30, 10], [100]], "step", [10, 30, 100], [1, 0, 2]),
        ([[0, 0], [1, 1]], "step", [0, 1], [0.5, 2.5]),
        ([[1, 5], [5, 9]], "step", [1, 5, 9], [0, 1.5, 3]),
        ([[3, 0], [0, 1]], "round", [0, 0.75, 1, 1.25], [1, 0, 2, 3]),
        ([[7], [7]], "round", [0, 1], [0, 1]),
        ([[None, None], [None]], "round", [0, 0.5, 1], [0, 1, 2]),
        ([[9, None], [1]], "round", [0, 0.5, 1], [0, 1, 2]),
    ],
    ids=["counting on", "repeated", "meeting", "from 0 in each round", "constant", "none", "only some"],
)
def test_a_logged_value_lies_at_its_step(rounds, axis, x, y):
    steps = [(round, step) for round, steps in enumerate(rounds) for step in steps]
    entries = [
        {"site": site, "round": round, "step": step, "value": float(value)}
        for value, (round, step) in enumerate(steps)
        for site in "ab"
    ]
    chart, _ = logged_figure(entries)
    assert chart.layout["xaxis"]["title"]["text"] == axis
    assert [(line["x"], line["y"]) for line in chart.data] == [(x, y)] * 2
