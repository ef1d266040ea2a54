"""A job's result, read back from its folder."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from ..console.text import label
from ..errors import ConfigError, Error, too_new
from ..protocol.events import Status
from . import schema as shape
from .earlier_runs import FILE_NAME as FILE_NAME
from .earlier_runs import find_run

if TYPE_CHECKING:
    from ..tensors.packed import Weights

REPORT_NAME = "report.html"
LATEST = "server/latest"  # within a workspace: the models that were last read while its simulation ran
FORMAT = 1


class _Unreadable(Error):
    """A result.json that is missing or damaged."""


@dataclass(frozen=True, kw_only=True, repr=False)
class JobResult:
    """The keys of a job's result.json as attributes, and the `directory` that holds it, if any does."""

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
    _directory: Path | None = field(default=None, compare=False)

    @property
    def directory(self) -> Path | None:
        """It follows the result's files when a later simulation in the same workspace moves them aside."""
        if self._directory is not None:
            object.__setattr__(self, "_directory", find_run(self._directory, self.job_id))
        return self._directory

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> JobResult:
        """Read `directory`/result.json. In a simulation's workspace, one that is not up to date or whole is rebuilt."""
        if not isinstance(directory, str | os.PathLike):
            raise ConfigError(f"directory must be a folder's path, not {directory!r:.60}.")
        path = Path(os.path.expanduser(directory), FILE_NAME)  # noqa: PTH111 (that one raises for an unknown user)
        if not os.path.isfile(path.with_name("server") / "jobs.db"):  # noqa: PTH113 (as in `model_files`)
            return cls._read(path)
        written = None
        with suppress(_Unreadable):
            written = cls._read(path)
        if written is not None and written.status == Status.COMPLETED:
            return written
        from .workspace_result import current_result

        return current_result(path.parent.absolute(), written)

    @classmethod
    def _read(cls, path: Path) -> JobResult:
        try:
            document = json.loads(path.read_text("utf-8-sig"), object_hook=_share_names)
            if (version := msgspec.convert(document, shape.ResultHeader).format) > FORMAT:
                raise Error(too_new(path, version, FORMAT))
            result = result_from(document, path.parent.absolute())
            shape.check(document)
            return result
        except (FileNotFoundError, NotADirectoryError):
            raise _Unreadable(f"there is no {path}. Name the folder that holds a job's {FILE_NAME}.") from None
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise _Unreadable(f"{path} is damaged, or is not a ccwf result: {error}") from None

    def model(self, which: Literal["last", "best"] = "last") -> Weights:
        """The weights of the job's `last` or `best` model, checked against the digest in result.json."""
        from ..tensors.model_files import read_model

        if which not in ("last", "best"):
            raise Error(f"a job has the models 'last' and 'best', not {which!r}")
        if not self.models.get(which):
            raise Error(f"there is no {which} model: {_why_none(self, which)}")
        if self.directory is None:
            raise Error(f"the {which} model is at the sites. Fetch it with download_job_result.")
        problem = f"the {which} model is not in {self.directory}: it was removed, or never fetched from the sites"
        for path in model_files(self, which) if self.models[which]["sha256"] else ():
            try:
                with path.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() == self.models[which]["sha256"]:
                        return read_model(path)
                problem = f"{path} is not this job's {which} model: it is damaged, or a later run has replaced it"
            except OSError as error:
                problem = f"cannot read the model file {path}: {error.strerror}"
        raise Error(problem)

    def metrics(self) -> list[dict[str, Any]]:
        """Every value that a site reported or logged, as rows that `pandas.DataFrame` takes."""
        rows = [
            _row(workflow["name"], round, kind, site, model, metric, value, examples=score["examples"])
            for workflow in self.workflows
            for round, kind, site, model, score in _scores(workflow)
            for metric, value in score["metrics"].items()
        ]
        return rows + [_logged_row(entry) for entry in self.logged]

    def __repr__(self) -> str:
        return f"<JobResult {self.name!r} {self.status}{f' in {self.directory}' if self.directory else ''}>"


def result_from(document: dict[str, Any], directory: Path | None = None) -> JobResult:
    result = msgspec.convert(document | {"_directory": None, "logged": []}, JobResult)  # which would copy each value
    return replace(result, _directory=directory, logged=document.get("logged", []))


def _share_names(entry: dict[str, Any]) -> dict[str, Any]:
    """Let a million logged values hold one copy of each name."""
    for key in ("site", "workflow", "name"):
        if isinstance(name := entry.get(key), str):
            entry[key] = sys.intern(name)
    return entry


def model_files(result: JobResult, which: str) -> list[Path]:
    """The copies of a model that lie in the result's folder: a downloaded one, then the sites' own."""
    if not (model := result.models.get(which)) or (directory := result.directory) is None:
        return []
    homes = [directory, directory / LATEST, *(directory / "sites" / site for site in model["sites"])]
    paths = (home / "models" / f"{which}.safetensors" for home in homes)
    return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (Path.is_file may raise before 3.14)


def _scores(workflow: dict[str, Any]) -> Iterator[tuple[int | None, str, str, str | None, dict[str, Any]]]:
    for entry in workflow.get("rounds", ()):
        for kind, key in (("train", "contributors"), ("score", "scores")):
            yield from ((entry["round"], kind, site, None, score) for site, score in entry[key].items())
    for site, row in workflow.get("evaluations", {}).items():
        yield from ((None, "evaluation", site, model, score) for model, score in row.items())


def _row(*values: object, examples: int | None = None, step: int | None = None) -> dict[str, Any]:
    keys = ("workflow", "round", "kind", "site", "model", "metric", "value")
    return dict(zip(keys, values, strict=True), examples=examples, step=step)


def _logged_row(entry: dict[str, Any]) -> dict[str, Any]:
    step = entry.get("step")  # 0.1.0 stored none
    return _row(
        entry["workflow"], entry["round"], "logged", entry["site"], None, entry["name"], entry["value"], step=step
    )


def _why_none(result: JobResult, which: str) -> str:
    if result.status != Status.COMPLETED and not any(result.models.values()):
        cause = f" ({label(str(result.error.get('message')), 300)})" if result.error else ""
        return f"the job did not complete. Its status is {label(result.status)}{cause}."
    trained = [workflow for workflow in result.workflows if workflow.get("rounds")]
    if not trained:
        return "no workflow of the job trained one."
    if which == "best" and not trained[-1].get("best"):
        return "the job's last training workflow has no key_metric, or no round had a finite score for it."
    return "no site was told to keep it. Set the workflow's result_clients or result_clients_policy."
