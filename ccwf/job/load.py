"""Find a job folder's configuration, read it and validate it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from ..config.text_file import read_text
from ..config.tree import Findings
from ..config.yaml_reader import parse_yaml
from .folder import JOB_FILE
from .integration import foreign_job_files
from .locate import job_file
from .spec import JobSpec
from .validate import validate


def load_job(
    folder: Path,
    overrides: Mapping[str, str] = MappingProxyType({}),
    sites: int | Sequence[str] | None = None,
    *,
    started: bool = False,
) -> JobSpec:
    """Read and check the job in `folder`, in any layout. Raises one ConfigError that lists every fault.

    With `sites`, the job is also checked against those sites. A job that has been `started` can no longer be edited,
    so a doubtful value in it gives a note and not a fault.
    """
    path = job_file(Path(folder))
    findings = Findings(strict=not started)
    if path.name != JOB_FILE:
        return foreign_job_files()[path.name].load(path, overrides, sites, findings)
    root = parse_yaml(read_text(path), str(path), findings)
    return validate(root, path.parent.resolve(), overrides, sites, findings)
