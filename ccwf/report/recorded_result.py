"""A result as result.json records it. The summary and the report are made from this, and `JobResult` builds on it."""

import json
import os
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import msgspec

from ..errors import Error, too_new
from ..protocol.results import output_name
from ..storage.receipts import output_folder, result_path, shared_path
from . import schema
from .earlier_runs import find_run
from .paths import FILE_NAME, LATEST


class UnreadableResult(Error):
    """A result.json that is missing or damaged."""


@dataclass(frozen=True, kw_only=True, repr=False)
class RecordedResult:
    """The keys of a result.json as attributes, in plain values, and the `directory` that holds it, if any does.

    It is apart from `JobResult` because loading one of those may rebuild the result, and write its report again.
    """

    job_id: str
    name: str
    status: str
    sites: list[str]
    error: dict[str, Any] | None
    workflows: list[dict[str, Any]]
    models: dict[str, Any]
    events: list[dict[str, Any]]
    warnings: list[dict[str, Any]] = field(default_factory=list)
    logged: list[dict[str, Any]]
    provenance: dict[str, Any]
    privacy: dict[str, Any] | None = None
    _directory: Path | None = field(default=None, compare=False)

    @property
    def directory(self) -> Path | None:
        """The result's folder. It follows the files when a later simulation in the same workspace moves them aside."""
        if self._directory is not None:
            object.__setattr__(self, "_directory", find_run(self._directory, self.job_id))
        return self._directory

    @classmethod
    def _from_document(cls, document: dict[str, Any], directory: Path | None) -> Self:
        values = {each.name: document[each.name] for each in fields(cls) if each.name in document}
        values["_directory"] = directory
        return cls(**values)


def read_document(path: Path) -> dict[str, Any]:
    """The checked contents of a result.json."""
    try:
        document: dict[str, Any] = json.loads(path.read_text("utf-8-sig"), object_hook=_share_names)
        if (version := msgspec.convert(document, schema.ResultHeader).format) > schema.FORMAT:
            raise Error(too_new(path, version, schema.FORMAT))
        schema.check(document)
        return document
    except (FileNotFoundError, NotADirectoryError):
        raise UnreadableResult(f"there is no {path}. Name the folder that holds a job's {FILE_NAME}.") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UnreadableResult(f"{path} is damaged, or is not a ccwf result: {error}") from None


def model_files(result: RecordedResult, name: str) -> list[Path]:
    """The copies of a model that lie in the result's folder: a downloaded one, then the sites' own.

    In a job with `weights.local`, these are the files of the shared tensors.
    """
    return [path for _, path in _copies(result, name, result.models.get(name))]


def output_files(result: RecordedResult, index: int) -> list[tuple[Path, Path]]:
    """Likewise for the output of the workflow with that index: each folder that has `outputs/`, and the stored file."""
    return _copies(result, output_name(index), result.workflows[index].get("output"))


def output_folders(result: RecordedResult) -> dict[str, Path]:
    """The folder in which people can read each output that lies in the result's folder, by its workflow's name."""
    homes = {workflow["name"]: output_files(result, index) for index, workflow in enumerate(result.workflows)}
    return {name: output_folder(found[0][0], name) for name, found in homes.items() if found}


def _copies(result: RecordedResult, name: str, entry: dict[str, Any] | None) -> list[tuple[Path, Path]]:
    if not entry or (directory := result.directory) is None:
        return []
    homes = [directory, directory / LATEST, *(directory / "sites" / site for site in entry["sites"])]
    # Not Path.is_file, which may raise before Python 3.14.
    found = (next(filter(os.path.isfile, [shared_path(home, name), result_path(home, name)]), None) for home in homes)
    return [(home, path) for home, path in zip(homes, found, strict=True) if path is not None]


def _share_names(entry: dict[str, Any]) -> dict[str, Any]:
    """Intern the names in a JSON object, so that a million logged values hold one copy of each."""
    for key in ("site", "workflow", "name"):
        if isinstance(name := entry.get(key), str):
            entry[key] = sys.intern(name)
    return entry
