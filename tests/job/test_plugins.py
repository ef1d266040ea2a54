import sys
from types import ModuleType

import pytest

FLOW = """
from __future__ import annotations
from dataclasses import dataclass
import ccwf
from parts.numbers import FANOUT

@dataclass
class Peer:
    name: str

class Flow(ccwf.ServerSideController):
    fanout: int = FANOUT
    peers: dict[str, Peer] = {}
"""


@pytest.fixture(autouse=True)
def with_own_workflow(job):
    job.add("flow.py", FLOW)
    job.add("parts/numbers.py", "FANOUT = 2")
    job.write("workflows: [{use: 'flow:Flow'}]")


def test_a_workflow_in_the_folder_takes_typed_arguments(job):
    job.write("workflows: [{use: 'flow:Flow', peers: {a: {name: 007}}}]")
    controller = job.load("flow:Flow.fanout=5").workflows[0].controller
    assert (controller.fanout, controller.peers["a"].name) == (5, "007")


def test_the_import_leaves_no_trace(job, monkeypatch, capsys):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setitem(sys.modules, "flow", unrelated := ModuleType("flow"))
    job.add("parts/numbers.py", "import sys; sys.path.append('elsewhere'); print('noise'); FANOUT = 2")
    path = list(sys.path)
    job.load()
    assert (sys.path, sys.modules["flow"], sys.dont_write_bytecode) == (path, unrelated, False)
    assert not {"parts", "parts.numbers"} & sys.modules.keys()
    assert not list(job.path.rglob("__pycache__"))
    assert capsys.readouterr().out == ""


def test_each_load_sees_the_code_as_it_is_now(job):
    job.load()
    job.add("parts/numbers.py", "FANOUT = 3")
    assert job.load().workflows[0].controller.fanout == 3


def test_with_the_folder_first_on_the_path_it_is_an_ordinary_import(job, monkeypatch):
    monkeypatch.syspath_prepend(job.path)
    try:
        assert type(job.load().workflows[0].controller) is sys.modules["flow"].Flow
    finally:
        for name in ("flow", "parts", "parts.numbers"):
            sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero (flow.py:13)"),
        ("raise SystemExit(4)", "sys.exit(4)"),
        ("def (", "flow.py:13"),
        ("Flows = Flow; del Flow", "Did you mean 'Flows'?"),
        ("Flow = 3", "not a subclass of ccwf.ServerSideController"),
        ("    client = int", "subclass of ccwf.ClientSideController"),
        ("    size: int", "needs the argument 'size'"),
        ("    size: Unknown = 1", "NameError"),
        ("    def __init__(self): raise ValueError('no')", "ValueError: no (flow.py:13)"),
        ("    def check(self): raise KeyError('k')", "KeyError: 'k' (flow.py:13)"),
        ("    def check(self): yield 'fanout', 'too wide.'", "too wide."),
    ],
)
def test_whatever_goes_wrong_in_the_folders_code_is_a_fault(job, tail, words):
    job.add("flow.py", FLOW + tail)
    fault = job.fault()
    assert fault.startswith("job.yaml:1: ")
    assert words in fault
    assert "flow" not in sys.modules
