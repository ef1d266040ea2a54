"""The paths of simulated sites' data.

They are checked when given, and recorded for a resume. A path into the workspace's earlier run follows that run when
it is moved aside.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from ..disk import replacing
from ..errors import ConfigError, too_new
from ..job.files.bundle import Bundle, files_of
from ..job.spec import JobSpec
from ..options import option
from ..trust.credentials import SERVER
from .workspace import RUN_ENTRIES, is_part_of_run

FORMAT = 1
_RECORD = Path(SERVER, "data.json")
# Release 0.1.0 kept no record of the paths. A job could reach its data only by an attribute `data` or by the
# placeholder {data}, so one whose files have neither can be resumed without them.
_MAY_READ_DATA = re.compile(rb"(?<!\butils)\.data\b|\{data\}")
_NO_DATA = "none"  # the value of --data by which the user says that a run without a record had no data


class _DataPaths(msgspec.Struct):
    """The file in which a workspace keeps each site's data path, and the path that `--policy` gave."""

    format: int
    data: dict[str, str] = {}
    policy: str | None = None


def data_paths(
    data: str | os.PathLike[str] | None, sites: Sequence[str], resumed: Path | None = None
) -> dict[str, Path]:
    """Each site's path, made from the pattern `data`. `resumed` is the workspace, if its run is to go on."""
    if data is None or (data == _NO_DATA and resumed is not None and not (resumed / _RECORD).exists()):
        return {}
    paths = {site: Path(os.fspath(data).replace("{site}", site)).expanduser().absolute() for site in sites}
    if missing := _missing(paths):
        faults = [f"{option('--data')}: {path} does not exist." for path in missing[:10]]
        if len(missing) == len(sites) > 1 and sites[0] == "site-1":
            example = option("--sites", "north,south")
            faults.append(f"If the data is filed under other names, give the sites those, as in {example}.")
        raise ConfigError(*faults)
    return paths


def check_inputs_can_move(spec: JobSpec, data: Mapping[str, Path], workspace: Path) -> None:
    """Refuse a job that names a file of the earlier run in a way that `follow_move` cannot put right."""
    params = [spec.params, *(workflow.params for workflow in spec.workflows)]
    named = [Path(text).expanduser() for text in _texts(params) if text.startswith(("/", "~/"))]
    for site, path in data.items():
        if spec.model and "{data}" in spec.model and not _follows(path, workspace):
            named.append(Path(spec.model.replace("{site}", site).replace("{data}", str(path))))
    for path in named:
        if os.path.exists(path) and is_part_of_run(path, workspace):  # noqa: PTH110 (Path.exists may raise)
            raise ConfigError(
                f"the job reads {path}, which would move aside with the earlier run in {workspace}. "
                "Copy it out first, or name another workspace."
            )


def follow_move(data: Mapping[str, Path], workspace: Path, earlier: Path) -> dict[str, Path]:
    """The same data, now that the run in `workspace` has moved to `earlier`."""
    moved = {
        site: earlier / path.resolve().relative_to(workspace)
        for site, path in data.items()
        if _follows(path, workspace)
    }
    if earlier in moved.values():  # the data was the whole workspace, and so the user's files in it too
        for path in workspace.iterdir():
            if path != earlier and path.name not in RUN_ENTRIES and not (earlier / path.name).exists():
                (earlier / path.name).symlink_to(path)
    return {**data, **moved}


def record_data(workspace: Path, data: Mapping[str, Path], policy: Path | None) -> None:
    record = {"format": FORMAT, "data": {site: str(path) for site, path in data.items()}}
    if policy is not None:
        record["policy"] = str(policy)
    try:
        with replacing(workspace / _RECORD) as partial:
            partial.write_text(json.dumps(record, indent=1), "ascii")
    except OSError as error:
        raise ConfigError(f"cannot use {workspace} as the workspace: {error.strerror}.") from None


def recorded_data(workspace: Path, bundle: Bundle) -> dict[str, Path]:
    """The paths that the workspace's run last had. Without a record, a job that may have had some is refused."""
    path = workspace / _RECORD
    try:
        record = msgspec.convert(json.loads(path.read_bytes()), _DataPaths)
    except FileNotFoundError:
        if any(_MAY_READ_DATA.search(contents) for _, contents in files_of(bundle.data).values()):
            raise ConfigError(
                f"the run in {workspace} has no record of its data, since ccwf 0.1.0 kept none. "
                f"Give {option('--data')} as the run had it, or {option('--data', _NO_DATA)} if it had none."
            ) from None
        return {}
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        raise ConfigError(f"{path} is damaged. Remove it, and give {option('--data')} as the run had it.") from None
    if record.format > FORMAT:
        raise ConfigError(too_new(path, record.format, FORMAT))
    data = {site: Path(text) for site, text in record.data.items()}
    if missing := _missing(data):
        raise ConfigError(
            f"the run in {workspace} had its data in {missing[0]}, which no longer exists. "
            f"Put it back, or give its new place with {option('--data')}."
        )
    return data


def recorded_policy(workspace: Path) -> Path | None:
    """The settings file that the workspace's run was tried under, if it was. `recorded_data` reports a bad record."""
    try:
        policy = msgspec.convert(json.loads((workspace / _RECORD).read_bytes()), _DataPaths).policy
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None
    return None if policy is None else Path(policy)


def _follows(path: Path, workspace: Path) -> bool:
    """Whether a data path has to follow the workspace's run when that is moved aside."""
    return is_part_of_run(path, workspace) or path.resolve() == workspace


def _missing(data: Mapping[str, Path]) -> list[Path]:
    return [path for path in dict.fromkeys(data.values()) if not os.path.exists(path)]  # noqa: PTH110


def _texts(value: object) -> Iterator[str]:
    """All the strings in a nest of dicts and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
