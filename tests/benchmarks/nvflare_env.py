"""NVFlare in a virtual environment of its own, since ccwf must work where it is not installed."""

import os
import subprocess
import sys
import venv
from pathlib import Path

VERSIONS = {"nvflare": "2.9.0", "torch": "2.13.0"}
_PROBE = "import sys, importlib.metadata as m; print(*(m.version(name).partition('+')[0] for name in sys.argv[1:]))"


def ensure() -> Path:
    """The environment's directory: $CCWF_NVFLARE_ENV, or one in the user's cache. The first call installs it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("CCWF_NVFLARE_ENV") or cache / "ccwf" / f"nvflare-{VERSIONS['nvflare']}").absolute()
    python = home / "bin" / "python"
    if not python.exists():
        venv.create(home, with_pip=True)
    found = subprocess.run([python, "-I", "-c", _PROBE, *VERSIONS], capture_output=True, text=True).stdout.split()
    if found != list(VERSIONS.values()):
        pins = [f"{name}=={version}" for name, version in VERSIONS.items()]
        print(f"Installing {' and '.join(pins)} in {home}", file=sys.stderr)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *pins], check=True)
    return home
