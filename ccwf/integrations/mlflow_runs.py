"""A job's values in MLflow: a run for the job in the experiment of its name, and a child run for each site."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException
from mlflow.tracking import MlflowClient

from ..console.text import label
from ..errors import ConfigError
from ..options import option
from ..protocol.events import Status
from ..report.recorded_result import RecordedResult
from .tracked_values import TWICE, Tracker, Values, without_secrets

_JOB_TAG = "ccwf_job_id"
_SITE_TAG = "ccwf_site"
_PARENT_TAG = "mlflow.parentRunId"
_MAX_KEY = 250  # characters of a name, in MLflow
_MAX_PARAM = 6000  # characters of a param's value
_PARAMS_IN_A_BATCH = 100
_SQLITE = "sqlite:///"
_FIRST_CONTACT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


class MlflowRuns(Tracker):
    """The runs at one tracking URI. Credentials come from MLflow's own environment variables."""

    package = "mlflow"

    def __init__(self, uri: str) -> None:
        self._uri = _absolute(uri)
        super().__init__(f"MLflow at {label(without_secrets(self._uri).partition('?')[0], 200)}")
        self._experiment = ""
        self._runs: dict[str | None, Run] = {}
        self._statuses: dict[str, str] = {}  # by the run's id
        self._described = ""  # the id of the run that has been given the job's settings

    def connect(self) -> None:
        """Raise whatever MLflow does if the URI is of no use. It would try for minutes unless told not to."""
        with _environment(_FIRST_CONTACT):
            self._client = MlflowClient(self._uri)
            self._client.search_experiments(max_results=1)

    def _as_stored(self, values: Values) -> Values:
        return {(_as_key(name), step): value for (name, step), value in values.items()}

    def _read(self, result: RecordedResult, on_progress: Callable[[], None]) -> dict[str | None, Values]:
        self._experiment = self._experiment_for(result)
        self._runs = {}
        self._described = ""
        runs: dict[str | None, Values] = {}
        for run in list(self._runs_of(result)):
            site = run.data.tags.get(_SITE_TAG)
            if site in self._runs:  # two programs have written at once
                self._client.delete_run(run.info.run_id)
                continue
            self._runs[site] = run
            values = runs[site] = {}
            for name in run.data.metrics:
                for metric in self._client.get_metric_history(run.info.run_id, name):
                    values[name, metric.step] = TWICE if (name, metric.step) in values else metric.value
                on_progress()
        self._statuses = {run.info.run_id: run.info.status for run in self._runs.values()}
        return runs

    def _append(self, result: RecordedResult, site: str | None, values: Values) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for (name, step), value in values.items()]
        self._client.log_batch(self._run_id(result, site), metrics, synchronous=True)

    def _remove(self, result: RecordedResult, site: str | None) -> None:
        """MLflow cannot take a value back. The run goes among its deleted ones, from where it can be restored."""
        self._client.delete_run(self._runs.pop(site).info.run_id)

    def _describe(self, result: RecordedResult, on_progress: Callable[[], None]) -> None:
        parent = self._run_id(result, None)
        if parent != self._described:
            self._give_settings(result, self._runs[None])
            self._described = parent
        status = _status_of(Status(result.status))
        for site, run in self._runs.items():
            run_id = run.info.run_id
            if site is not None and run.data.tags.get(_PARENT_TAG) != parent:
                self._client.set_tag(run_id, _PARENT_TAG, parent, synchronous=True)
                run.data.tags[_PARENT_TAG] = parent
            if self._statuses.get(run_id, "RUNNING") != status:
                self._set_status(run_id, status)
                self._statuses[run_id] = status
            on_progress()

    def _set_status(self, run_id: str, status: str) -> None:
        if status == "RUNNING":
            self._client.update_run(run_id, status)
        else:
            with _environment({"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true"}):
                self._client.set_terminated(run_id, status)

    def _give_settings(self, result: RecordedResult, run: Run) -> None:
        """A param cannot be changed, so a setting that a resume has changed becomes a tag."""
        settings = {"job.seed": result.provenance["seed"], **result.provenance.get("settings", {})}
        new = []
        for name, setting in settings.items():
            key, text = _as_key(name), str(setting)[:_MAX_PARAM]
            if key not in run.data.params:
                new.append(Param(key, text))
            elif run.data.params[key] != text:
                self._client.set_tag(run.info.run_id, _as_key(f"ccwf_changed.{name}"), text, synchronous=True)
        for start in range(0, len(new), _PARAMS_IN_A_BATCH):
            self._client.log_batch(run.info.run_id, params=new[start : start + _PARAMS_IN_A_BATCH], synchronous=True)

    def _experiment_for(self, result: RecordedResult) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or result.name
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:  # another run of a sweep may have made it meanwhile
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        return str(experiment.experiment_id)

    def _runs_of(self, result: RecordedResult) -> Iterator[Run]:
        query = f"tags.`{_JOB_TAG}` = '{_as_key(result.job_id)}'"
        token = None
        while True:
            page = self._client.search_runs([self._experiment], query, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _run_id(self, result: RecordedResult, site: str | None) -> str:
        if site not in self._runs:
            tags = {_JOB_TAG: _as_key(result.job_id)}
            if site is not None:
                tags |= {_SITE_TAG: site, _PARENT_TAG: self._run_id(result, None)}
            name = site or f"{result.name[:200]}-{result.job_id[:8]}"
            self._runs[site] = self._client.create_run(self._experiment, tags=tags, run_name=name)
        return str(self._runs[site].info.run_id)


def _absolute(uri: str) -> str:
    """A URI that does not depend on the working directory, which a debugged job changes."""
    if uri.startswith(_SQLITE):
        file, mark, query = uri.removeprefix(_SQLITE).partition("?")
        path = Path(file).absolute()
        if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):  # noqa: PTH110, PTH112
            raise ConfigError(f"{option('--mlflow')}: cannot write the database {label(str(path), 200)}.")
        return f"{_SQLITE}{path}{mark}{query}"
    try:
        is_path = not urlsplit(uri).scheme and uri != "databricks"
    except ValueError:
        is_path = True
    if is_path:
        raise ConfigError(
            f"{option('--mlflow')} takes a URI such as http://localhost:5000 or sqlite:///mlflow.db, "
            f"not {label(without_secrets(uri), 80)!r}."
        )
    return uri


@lru_cache(10_000)
def _as_key(name: str) -> str:
    """A name that MLflow takes. One that had to be changed ends in a hash, so that it stays apart from others."""
    parts = (re.sub(r"[^\w.\- :]", "_", part) for part in name.split("/"))
    key = "/".join(part if part.strip(".") else "_" for part in parts)
    key = re.sub(r"^\.\.", "_", key)
    if key == name and len(key) <= _MAX_KEY:
        return key
    return f"{key[: _MAX_KEY - 9]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def _status_of(status: Status) -> str:
    if not status.finished:
        return "RUNNING"
    return {Status.COMPLETED: "FINISHED", Status.ABORTED: "KILLED"}.get(status, "FAILED")


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
