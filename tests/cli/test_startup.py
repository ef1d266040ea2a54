import sys

import ccwf
from tests.end_to_end.harness import run

HEAVY = {"numpy", "zmq", "cryptography", "rich", "structlog", "safetensors", "ml_dtypes", "yaml", "torch"}


def test_importing_the_command_loads_no_heavy_library():
    loaded = set(run("-c", "import sys, ccwf.cli; print(*sys.modules)", program=sys.executable).out.split())
    assert "ccwf.cli" in loaded
    assert loaded & HEAVY == set()


def test_help_lists_the_commands():
    assert {"check", "simulate"} <= set(run("--help").out.split())


def test_python_m_ccwf_is_the_command():
    assert ccwf.__version__ in run("-m", "ccwf", "--version", program=sys.executable).out


def test_an_unknown_command_exits_with_2():
    assert "simulat" in run("simulat", code=2).err
