"""The environment of its own in which Flower is installed for the benchmarks."""

import os
import subprocess
import sys
import venv
from pathlib import Path

FLOWER = "1.42.0"


def flower_python():
    """In $CCWF_FLOWER_ENV, or else in the user's cache. The first call installs it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("CCWF_FLOWER_ENV") or cache / "ccwf" / f"flower-{FLOWER}").absolute()
    if not (python := home / "bin" / "python").exists():
        venv.create(home, with_pip=True)
    probe = "from importlib.metadata import version; version('ray'); print(version('flwr'))"
    if subprocess.run([python, "-I", "-c", probe], capture_output=True, text=True).stdout.strip() != FLOWER:
        print(f"Installing Flower {FLOWER} in {home}", file=sys.stderr)
        subprocess.run([python, "-m", "pip", "install", "--quiet", f"flwr[simulation]=={FLOWER}"], check=True)
    return python
