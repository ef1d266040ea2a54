"""Find a job folder's configuration, read it and validate it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from ..errors import ConfigError, suggest
from .bundle import JOB_FILE
from .spec import JobSpec
from .text import printable, read_text
from .tree import Findings
from .validate import validate
from .yaml_reader import parse_yaml


def load_job(
    folder: Path, overrides: Mapping[str, str] = MappingProxyType({}), sites: int | Sequence[str] | None = None
) -> JobSpec:
    """Raises one ConfigError that lists every fault. With `sites`, the job is also checked against those sites."""
    path = _job_file(Path(folder))
    findings = Findings()
    root = parse_yaml(read_text(path), str(path), findings)
    return validate(root, path.parent.resolve(), overrides, sites, findings)


def _job_file(given: Path) -> Path:
    try:
        folder = given.parent if given.name == JOB_FILE and given.is_file() else given
        if folder.is_dir():
            # Asking the file system would find Job.yaml on macOS, and the job would then fail at a Linux site.
            names = sorted(path.name for path in folder.iterdir())
            if JOB_FILE in names:
                return folder / JOB_FILE
            near = [f" Rename {name!r}." for name in names if name.lower().startswith((JOB_FILE, "job.yml"))]
            near += [f" Did you mean {str(path.parent)!r}?" for path in sorted(folder.glob(f"*/{JOB_FILE}"))]
            problem = f"this folder has no {JOB_FILE}.{''.join(near[:1])}"
        elif folder.exists():
            problem = f"this is a file. Give a job's folder, which holds a file called {JOB_FILE}."
        else:
            problem = f"no such folder.{suggest(folder.name, (path.name for path in folder.parent.glob('*/')))}"
    except OSError as error:
        problem = f"cannot read it: {error.strerror}."
    raise ConfigError(printable(f"{given}: {problem}"))
