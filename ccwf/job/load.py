"""Find a job folder's configuration, read it and validate it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from ..errors import ConfigError, escaped, suggest
from .folder import JOB_FILE, META_FILES
from .spec import JobSpec
from .text import read_text
from .tree import Findings
from .validate import validate
from .yaml_reader import parse_yaml

_FILES = (JOB_FILE, *META_FILES)


def load_job(
    folder: Path, overrides: Mapping[str, str] = MappingProxyType({}), sites: int | Sequence[str] | None = None
) -> JobSpec:
    """Raises one ConfigError that lists every fault. With `sites`, the job is also checked against those sites."""
    path = _job_file(Path(folder))
    if path.name != JOB_FILE:
        from .nvflare.layout import load_nvflare

        return load_nvflare(path, overrides, sites)
    findings = Findings()
    root = parse_yaml(read_text(path), str(path), findings)
    return validate(root, path.parent.resolve(), overrides, sites, findings)


def _job_file(given: Path) -> Path:
    try:
        folder = given.parent if given.name in _FILES and given.is_file() else given
        if folder.is_dir():
            # Asking the file system would find Job.yaml on macOS, and the job would then fail at a Linux site.
            names = sorted(path.name for path in folder.iterdir())
            if found := next((name for name in _FILES if name in names), None):
                return folder / found
            near = [f" Rename {name!r}." for name in names if name.lower().startswith((JOB_FILE, "job.yml"))]
            below = sorted(path.parent for name in _FILES for path in folder.glob(f"*/{name}"))
            near += [f" Did you mean {str(path)!r}?" for path in below]
            near += [" An NVFlare job needs a meta.json beside its apps." for _ in folder.glob("*/config/config_fed_*")]
            problem = f"this folder has no {JOB_FILE}.{''.join(near[:1])}"
        elif folder.exists():
            problem = f"this is a file. Give a job's folder, which holds a file called {JOB_FILE}."
        else:
            problem = f"no such folder.{suggest(folder.name, (path.name for path in folder.parent.glob('*/')))}"
    except OSError as error:
        problem = f"cannot read it: {error.strerror}."
    raise ConfigError(escaped(f"{given}: {problem}"))
