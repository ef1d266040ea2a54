"""`JobResult`: a job's result for Python, with its models, its outputs, and its metrics as rows."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..console.text import label
from ..errors import ConfigError, Error, listing, suggest
from ..protocol.events import Status
from ..protocol.results import BEST, MODELS
from ..storage.local_copies import SITES
from ..storage.receipts import model_path, read_receipt, sha256_of
from .paths import FILE_NAME, LATEST
from .recorded_result import RecordedResult, UnreadableResult, model_files, output_files, read_document

if TYPE_CHECKING:
    from ..tensors.packed import Weights


@dataclass(frozen=True, kw_only=True, repr=False)
class JobResult(RecordedResult):
    """The keys of a job's result.json as attributes, and the `directory` that holds it, if any does."""

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> JobResult:
        """Read `directory`/result.json. In a simulation's workspace, one that is not up to date or whole is rebuilt."""
        if not isinstance(directory, str | os.PathLike):
            raise ConfigError(f"directory must be a folder's path, not {directory!r:.60}.")
        path = Path(os.path.expanduser(directory), FILE_NAME)  # noqa: PTH111 (that one raises for an unknown user)
        is_workspace = os.path.isfile(path.with_name("server") / "jobs.db")  # noqa: PTH113 (as in `model_files`)
        document = _read_in_workspace(path) if is_workspace else read_document(path)
        return cls._from_document(document, path.parent.absolute())

    def model(
        self, which: Literal["last", "best"] = "last", *, site: str | None = None, shared_only: bool = False
    ) -> Weights:
        """The weights of the job's `last` or `best` model, checked against the digest in result.json.

        With `weights.local` each site has a model of its own. Name the `site` to get that from a simulation's
        workspace, or ask for the tensors that all have in common with `shared_only`.
        """
        from ..tensors.model_files import patterns_lacked_by, read_model

        path = self._checked_file(which)
        sites = self.models[which]["sites"]
        if site is not None and site not in sites:
            raise Error(f"the {which} model is at {listing([*map(label, sites)])}, and not at {site!r:.80}")
        if shared_only or not (patterns := patterns_lacked_by(path)):
            return read_model(path)
        assert self.directory is not None
        lack = f"weights.local keeps {listing([*map(repr, patterns)])} at each site"
        if not (self.directory / SITES).is_dir():
            raise Error(
                f"the downloaded {which} model is not whole: {lack}. Each site has its whole model in the job's "
                "models/ folder. Pass shared_only=True for the shared tensors alone."
            )
        if site is None:
            raise Error(
                f"each site has a {which} model of its own: {lack}. Pass site={sites[0]!r} for that site's, "
                "or shared_only=True for the shared tensors alone."
            )
        return read_model(whole_file(self.directory, site, which, self.models[which]["sha256"]))

    def _checked_file(self, which: str) -> Path:
        """The first copy of the model that has the digest in result.json."""
        if which not in MODELS:
            raise Error(f"a job has the models 'last' and 'best', not {which!r}")
        if not self.models.get(which):
            raise Error(f"there is no {which} model: {_why_no_model(self, which)}")
        if self.directory is None:
            raise Error(f"the {which} model is at the sites. Fetch it with download_job_result.")
        problem = f"the {which} model is not in {self.directory}: it was removed, or never fetched from the sites"
        sha256 = self.models[which]["sha256"]
        for path in model_files(self, which) if sha256 else ():
            try:
                with path.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                        return path
                problem = f"{path} is not this job's {which} model: it is damaged, or a later run has replaced it"
            except OSError as error:
                problem = f"cannot read the model file {path}: {error.strerror}"
        raise Error(problem)

    def output(self, workflow: str) -> Any:
        """The value that the workflow of this name last committed as `output`, checked against result.json.

        For an output of files, it is a dict from each file's relative path to where it lies.
        """
        from ..storage.stored_outputs import files_in, has_contents, read_output
        from ..workflow.output_files import OutputFiles

        home, path = self._checked_output(workflow)
        output = read_output(path, writable=True)
        if not isinstance(output.value, OutputFiles):
            return output.value
        files = files_in(output, home)
        for file, contents in files.items():
            if not has_contents(file, contents):
                raise Error(f"{label(str(file), 1000)} is not as the job wrote it: it was changed or removed")
        return dict(zip(output.value, files, strict=True))

    def _checked_output(self, workflow: str) -> tuple[Path, Path]:
        """The folder with the first copy of the output that has the digest in result.json, and that copy."""
        names = [entry["name"] for entry in self.workflows]
        if workflow not in names:
            raise Error(f"the job has run no workflow {workflow!r:.80}.{suggest(str(workflow), names)}")
        what = f"the output of {label(workflow)}"
        if not (entry := self.workflows[names.index(workflow)].get("output")):
            why = "it has committed none, or no site was told to keep it (result_clients)"
            raise Error(f"{label(workflow)} has no output: {why}. The job's status is {label(self.status)}.")
        if self.directory is None:
            raise Error(f"{what} is at the sites. Fetch it with download_job_result.")
        problem = f"{what} is not in {self.directory}: it was removed, or never fetched from the sites"
        for home, path in output_files(self, names.index(workflow)) if entry["sha256"] else ():
            try:
                if sha256_of(path) == entry["sha256"]:
                    return home, path
                problem = f"{path} is not {what}: it is damaged, or a later run has replaced it"
            except OSError as error:
                problem = f"cannot read {path}: {error.strerror}"
        raise Error(problem)

    def metrics(self) -> list[dict[str, Any]]:
        """Every value that a site reported or logged, as rows that `pandas.DataFrame` takes.

        The totals of a secure job have no `site`.
        """
        rows = [
            _row(workflow["name"], round, kind, site, model, metric, value, examples=_weight(score, metric))
            for workflow in self.workflows
            for round, kind, site, model, score in _scores(workflow)
            for metric, value in score["metrics"].items()
        ]
        return rows + [_logged_row(entry) for entry in self.logged]

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from .notebook import summary_html

        return summary_html(self)

    def __repr__(self) -> str:
        return f"<JobResult {self.name!r} {self.status}{f' in {self.directory}' if self.directory else ''}>"


def result_from(document: dict[str, Any], directory: Path | None = None) -> JobResult:
    """The result that a recorder's `document` describes."""
    return JobResult._from_document(document, directory)


def whole_file(workspace: Path, site: str, which: str, shared_sha256: str) -> Path:
    """A simulated site's whole model. Its receipt ties it to the shared tensors, whose digest result.json has."""
    problem = f"{site} has no whole {which} model in {workspace}: it was removed, or the site lost its local tensors"
    for home in (workspace / LATEST / SITES / site, workspace / SITES / site):
        receipt = read_receipt(home, which)
        path = model_path(home, which)
        if receipt is not None and receipt.sha256 == shared_sha256:
            with suppress(OSError):
                if sha256_of(path) == receipt.whole_sha256:
                    return path
                problem = f"{path} is not this job's {which} model: it is damaged, or was changed"
    raise Error(problem)


def _read_in_workspace(path: Path) -> dict[str, Any]:
    written = None
    with suppress(UnreadableResult):
        written = read_document(path)
    if written is not None and written["status"] == Status.COMPLETED:
        return written
    from .workspace_result import current_document  # late, since reading the job store takes heavy imports

    return current_document(path.parent.absolute(), written)


def _scores(workflow: dict[str, Any]) -> Iterator[tuple[int | None, str, str | None, str | None, dict[str, Any]]]:
    """Each score in a workflow's entry, after its round, kind, site and model."""
    for entry in workflow.get("rounds", ()):
        for kind, key in (("train", "contributors"), ("score", "scores")):
            yield from ((entry["round"], kind, site, None, score) for site, score in entry[key].items())
        for kind, examples, key in (("train", "examples", "pooled_training"), ("score", "scored_examples", "metrics")):
            if examples in entry:
                yield entry["round"], kind, None, None, {"examples": entry[examples], "metrics": entry.get(key, {})}
    for model, count in workflow.get("examples", {}).items():
        yield None, "evaluation", None, model, {"examples": count, "metrics": workflow["pooled"][model]}
    for site, row in workflow.get("evaluations", {}).items():
        yield from ((None, "evaluation", site, model, score) for model, score in row.items())


def _weight(score: dict[str, Any], metric: str) -> float:
    """A `Mean`'s own count, and for any other metric the score's examples."""
    weight: float = score.get("counts", {}).get(metric, score["examples"])
    return weight


def _row(*values: object, examples: float | None = None, step: int | None = None) -> dict[str, Any]:
    keys = ("workflow", "round", "kind", "site", "model", "metric", "value")
    return dict(zip(keys, values, strict=True), examples=examples, step=step)


def _logged_row(entry: dict[str, Any]) -> dict[str, Any]:
    step = entry.get("step")  # 0.1.0 stored none
    return _row(
        entry["workflow"], entry["round"], "logged", entry["site"], None, entry["name"], entry["value"], step=step
    )


def _why_no_model(result: JobResult, which: str) -> str:
    if result.status != Status.COMPLETED and not any(result.models.values()):
        cause = f" ({label(str(result.error.get('message')), 300)})" if result.error else ""
        return f"the job did not complete. Its status is {label(result.status)}{cause}."
    trained = [workflow for workflow in result.workflows if workflow.get("rounds")]
    outputs = [workflow["name"] for workflow in result.workflows if "output" in workflow]
    if outputs and not any(result.models.values()):
        return f"the job has only outputs. Read one with output({outputs[0]!r})."
    if not trained:
        return "no workflow of the job trained one."
    if which == BEST and not trained[-1].get("best"):
        return "the job's last training workflow has no key_metric, or no round had a finite score for it."
    return "no site was told to keep it. Set the workflow's result_clients or result_clients_policy."
