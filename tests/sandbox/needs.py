"""Marks for the tests that need a program."""

import shutil
import subprocess

import pytest


def bubblewrap_works(**as_user):
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return shutil.which("bwrap") and subprocess.run(command, capture_output=True, **as_user).returncode == 0


bubblewrap = pytest.mark.skipif(not bubblewrap_works(), reason="needs bubblewrap, and the right to make namespaces")
