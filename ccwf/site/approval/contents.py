"""What a job brings to a site, found by reading its bundle. Nothing in it is imported."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...config.text_file import decode_text
from ...config.tree import Findings
from ...config.yaml_reader import parse_yaml
from ...errors import ConfigError, NotAuthorized
from ...job.files.bundle import files_of
from ...job.files.folder import JOB_FILE
from ...job.load import own_classes
from ...job.overrides import apply_overrides

_NO_CODE = (".md", ".safetensors", ".npz")  # the endings of files that nothing imports or runs
_MODEL_FILES = (".safetensors", ".npz", ".pt")


@dataclass(frozen=True)
class Contents:
    """The code that a job brings or names, each part in words such as "the file 'task.py'"."""

    own_classes: tuple[str, ...]
    """The workflows, strategies and plugins. They run in the job process, beside its keys and outside any sandbox."""
    code: tuple[str, ...]
    """All of it. It is empty for a job that only arranges the workflows which come with ccwf."""


def contents_of(bundle: bytes, overrides: Mapping[str, str]) -> Contents:
    """Raises an Error, whose text may leave the site, if the bundle or its job.yaml cannot be read."""
    files = {name: contents for name, (_, contents) in files_of(bundle).items()}
    try:
        classes = own_classes(files, overrides)
        return Contents(classes, (*classes, *_other_code(files, overrides)))
    except ConfigError as error:
        raise NotAuthorized(f"its {JOB_FILE} cannot be read: {error.faults[0]}") from None


def _other_code(files: Mapping[str, memoryview], overrides: Mapping[str, str]) -> Iterator[str]:
    yield from (f"the file {name!r}" for name in files if name != JOB_FILE and not name.endswith(_NO_CODE))
    if JOB_FILE not in files:
        yield f"no {JOB_FILE}"
        return
    findings = Findings()  # the job process reports the faults
    root = parse_yaml(decode_text(bytes(files[JOB_FILE]), JOB_FILE), JOB_FILE, findings)
    job = root.value if isinstance(root.value, dict) else {}
    apply_overrides(job, overrides, findings)
    # Neither needs a file of the job's: they can name any installed module or program.
    if "executor" in job:
        yield "an executor"
    if "model" in job and not str(job["model"].value).lower().endswith(_MODEL_FILES):
        yield "a function that makes its model"
