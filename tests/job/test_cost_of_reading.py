"""Ten times the configuration costs about ten times as much to read. The cost is counted, and not timed."""

import sys
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace

import pytest

import ccwf
from ccwf.admin.submit import require_known
from ccwf.config import hints
from ccwf.config.tree import Findings, Node
from ccwf.config.yaml_reader import parse_yaml
from ccwf.errors import suggest
from ccwf.integrations.nvflare.syntax.hocon import parse_hocon
from ccwf.integrations.nvflare.syntax.substitutions import Substitutions
from ccwf.job import site_arguments
from ccwf.job.overrides import apply_overrides


def cost(work):
    """The number of calls, and the bytes that were allocated between them, which shows copying that calls nothing."""
    calls = allocated = held = 0

    def count(frame, event, argument):
        nonlocal calls, allocated, held
        if event == "call":
            calls += 1
            now, peak = tracemalloc.get_traced_memory()
            allocated += peak - held
            held = now
            tracemalloc.reset_peak()

    tracemalloc.start()
    sys.setprofile(count)
    try:
        with suppress(ccwf.ConfigError):
            work()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return calls, allocated


def names(size, stem="name"):
    return [f"{stem}{number}" for number in range(size)]


def parsed(line):
    def prepare(size):
        text = "".join(line.replace("KEY", name) for name in names(size))
        return lambda: parse_hocon(text, "a.conf", None, Findings())

    return prepare


def expanded(value):
    def prepare(size):
        variables = {name: Node("1", "a.conf") for name in names(size)}
        uses = Node([Node(value.replace("KEY", name), "a.conf") for name in names(size)], "a.conf")
        return lambda: Substitutions(uses, Findings()).expand(uses, variables)

    return prepare


def overridden(key):
    def prepare(size):
        params = Node({name: Node("1", "") for name in names(size)}, "")
        job = {"params": params, "workflows": Node([Node({"use": Node("swarm", "")}, "")], "")}
        return lambda: apply_overrides(job, {key.replace("KEY", name): "2" for name in names(size)}, Findings())

    return prepare


def unknown_sites(size):
    known = [SimpleNamespace(name=name) for name in names(size)]
    return lambda: require_known(names(size, "nmae"), known)


def unknown_result_sites(size):
    workflow = ccwf.ServerSideController(result_clients=names(size, "nmae"))
    return lambda: list(site_arguments.faults(workflow, names(size), size, hints.Hints()))


CASES = {
    "HOCON keys": parsed("KEY{}\n"),
    "HOCON keys of one mapping": parsed("a.KEY{}\n"),
    "variables": expanded("{KEY}"),
    "variables in texts": expanded("a {KEY}"),
    "unknown variables": expanded("{xKEY}"),
    "overrides": overridden("KEY"),
    "overrides of a workflow's params": overridden("swarm.params.KEY"),
    "overrides of a workflow's arguments": overridden("swarm.KEY"),
    "unknown overrides": overridden("xKEY"),
    "unknown sites": unknown_sites,
    "unknown result sites": unknown_result_sites,
}


@pytest.mark.parametrize("case", CASES)
def test_ten_times_the_size_costs_about_ten_times_as_much(case, monkeypatch):
    monkeypatch.setattr(hints, "MAX_COMPARISONS", 10)
    size = 30
    cost(CASES[case](2))  # imports and caches are paid for once
    small, large = cost(CASES[case](size)), cost(CASES[case](10 * size))
    assert large[0] < 14 * small[0]
    assert large[1] < 14 * small[1]


def test_the_first_wrong_names_get_a_hint_and_all_are_listed(job, monkeypatch):
    monkeypatch.setattr(hints, "MAX_COMPARISONS", 1000)
    job.write("params: {" + ", ".join(f"{name}: 1" for name in names(30)) + "}")
    faults = job.faults(*(f"{name}=2" for name in names(30, "nmae")))
    hinted = ["Did you mean" in fault for fault in faults]
    assert len(hinted) == 30 > sum(hinted) > 5
    assert hinted == sorted(hinted, reverse=True)


def test_a_text_that_is_too_long_for_a_name_gets_no_hint():
    assert suggest("ab" * 100, ["ab" * 100 + "c"])
    assert not suggest("ab" * 1000, ["ab" * 1000 + "c"])


def test_merged_mappings_keep_their_order_and_the_first_ones_values():
    root = parse_yaml("{<<: [{a: 1, b: 1}, {c: 2, a: 2}], d: 3}", "a.yaml", Findings())
    assert [(key, node.value) for key, node in root.value.items()] == [("c", "2"), ("a", "1"), ("b", "1"), ("d", "3")]
