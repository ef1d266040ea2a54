"""Find a job folder's configuration, read it and validate it."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from ..config.text_file import decode_text, read_text
from ..config.tree import Findings, Node
from ..config.yaml_reader import parse_yaml
from ..errors import NotAuthorized, listing
from .files.folder import JOB_FILE
from .integration import Integration, foreign_job_file, foreign_job_files
from .locate import job_file
from .overrides import apply_overrides
from .plugins import classes_named_by, entry_point_files, plugins_among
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


def load_for_engine(
    folder: Path, overrides: Mapping[str, str], sites: Sequence[str], *, allow_own_classes: bool
) -> JobSpec:
    """Load a started job in a process that is no executor's, and that will load no other job.

    Only a job with classes of its own gets its folder on the import path and as the working directory. Any other job
    could use both to run code here: with a file named like a module or a library that the engine loads late.
    """
    if classes := own_classes_in(folder, overrides):
        if not allow_own_classes:
            raise NotAuthorized(f"{listing(classes, 3)} would run outside its sandbox, and its owner has not approved")
        sys.path.insert(0, str(folder))
        os.chdir(folder)
    return load_job(folder, overrides, sites, started=True)


def integration_among(files: Mapping[str, bytes | memoryview]) -> Integration:
    """The integration that `load_job` gives a folder with these files to. For job.yaml, one that adds nothing."""
    found = None if JOB_FILE in files else foreign_job_file(files.get)
    return found[1] if found else Integration()


def own_classes(files: Mapping[str, bytes | memoryview], overrides: Mapping[str, str]) -> tuple[str, ...]:
    """Describe the workflows, strategies and plugins that a job brings, as in "the workflow 'ring:Ring'".

    They run in the job process, beside its keys and outside any sandbox. If there are none, `load_job` imports nothing
    from the job's folder. Nor does this function, which is given the bundle's files by name. It raises a ConfigError
    if job.yaml cannot be parsed.
    """
    if not integration_among(files).can_bring_classes:
        return ()
    findings = Findings()  # `load_job` reports the faults
    if JOB_FILE in files:
        root = parse_yaml(decode_text(bytes(files[JOB_FILE]), JOB_FILE), JOB_FILE, findings)
        job = root.value if isinstance(root.value, dict) else {}
    else:
        # An integration's files give only built-in workflows, but an override can give one of those a strategy.
        names = sorted({key.rpartition(".")[0] for key in overrides})
        job = {"workflows": Node([Node({"name": Node(name, "")}, "") for name in names], "")}
    apply_overrides(job, overrides, findings)
    found = list(plugins_among(files))
    workflows = job["workflows"].value if "workflows" in job else []
    for workflow in workflows if isinstance(workflows, list) else ():
        if isinstance(workflow.value, dict):
            found += classes_named_by(workflow.value)
    return tuple(dict.fromkeys(found))


def own_classes_in(folder: Path, overrides: Mapping[str, str]) -> tuple[str, ...]:
    """As `own_classes`, for a job that is unpacked in `folder`."""
    path = job_file(folder)
    return own_classes({path.name: path.read_bytes(), **entry_point_files(folder)}, overrides)
