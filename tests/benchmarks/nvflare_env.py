"""NVFlare in a virtual environment of its own, since ccwf must work where it is not installed."""

import os
import subprocess
import sys
import venv
from pathlib import Path

NEWEST = "2.9.0"
# What each release's environment holds beside NVFlare.
PACKAGES = {
    NEWEST: {"torch": "2.13.0"},
    "2.7.2": {"torch": "2.13.0", "pytorch_lightning": "2.6.6", "tensorboard": "2.22.0"},
}
_PROBE = "import sys, importlib.metadata as m; print(*(m.version(name).partition('+')[0] for name in sys.argv[1:]))"


def ensure(release: str = NEWEST) -> Path:
    """The directory of a release's environment, in the user's cache. The first call installs it.

    $CCWF_NVFLARE_ENV names another directory for the newest release.
    """
    versions = {"nvflare": release} | PACKAGES[release]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    chosen = os.environ.get("CCWF_NVFLARE_ENV") if release == NEWEST else None
    home = Path(chosen or cache / "ccwf" / f"nvflare-{release}").absolute()
    python = home / "bin" / "python"
    if not python.exists():
        venv.create(home, with_pip=True)
    found = subprocess.run([python, "-I", "-c", _PROBE, *versions], capture_output=True, text=True).stdout.split()
    if found != list(versions.values()):
        pins = [f"{name}=={version}" for name, version in versions.items()]
        print(f"Installing {' and '.join(pins)} in {home}", file=sys.stderr)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *pins], check=True)
    return home
