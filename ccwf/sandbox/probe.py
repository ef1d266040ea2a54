"""A program that describes the Python that runs it, as JSON.

Its text is given to `python -c`, and it imports ccwf only to find it. So it also works where ccwf is missing.
Its arguments are "packages" if it is to list those and else "-", the paths to try, and the descriptor to answer on.
"""

import json
import os
import site
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from importlib.util import find_spec


def ccwf_version() -> str | None:
    try:
        import ccwf
    except ImportError:
        return None
    return getattr(ccwf, "__version__", None)


def editable_packages() -> Iterator[str]:
    """The packages that are installed with `pip install -e`, whose files may lie outside every entry of `sys.path`."""
    for package in distributions():
        if json.loads(package.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"):
            yield from (package.read_text("top_level.txt") or "").split()


def installed_packages() -> dict[str, str]:
    """The version of each package by its name. Of two with one name, the first on the import path counts."""
    versions: dict[str, str] = {}
    for package in distributions():
        fields = package.metadata.json  # empty for the remains of a failed install
        if "name" in fields and "version" in fields:
            versions.setdefault(str(fields["name"]), str(fields["version"]))
    return versions


def files_of(module: str) -> list[str]:
    spec = find_spec(module)
    if spec is None:
        return []
    return list(spec.submodule_search_locations or [spec.origin or ""])


def main(wanted: str, *paths: str, descriptor: int) -> None:
    version = ccwf_version()
    modules = ["ccwf", "ccwf.controllers", "ccwf.executors", *editable_packages()] if version else []
    needed = [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix, sys.executable, *sys.path]
    needed += [path for module in modules for path in files_of(module)]
    user_base = site.getuserbase() if site.getusersitepackages() in sys.path else None
    facts = {
        "ccwf": version,
        "executable": sys.executable,
        "paths": [path for path in needed if path.startswith("/")],
        "user_base": user_base,
        "packages": installed_packages() if wanted == "packages" else {},
        "readable": [path for path in paths if os.access(path, os.R_OK)],
        "writable": [path for path in paths if os.access(path, os.W_OK)],
    }
    try:
        with open(descriptor, "w") as answer:
            print(json.dumps(facts), file=answer)
    except OSError:
        sys.exit(f"descriptor {descriptor} was not passed on")


if __name__ == "__main__":
    main(*sys.argv[1:-1], descriptor=int(sys.argv[-1]))
