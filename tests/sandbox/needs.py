"""Marks for the tests that need a program."""

import shutil
import subprocess

import pytest


def _bubblewrap_works():
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return shutil.which("bwrap") and subprocess.run(command, capture_output=True).returncode == 0


bubblewrap = pytest.mark.skipif(not _bubblewrap_works(), reason="needs bubblewrap, and the right to make namespaces")
