"""What trackers are given, and that they cannot harm a job. tests/frameworks has TensorBoard and MLflow themselves."""

import math
import threading

import pytest
from click.testing import CliRunner

import ccwf
from ccwf.cli import main
from ccwf.integrations import tracking
from ccwf.integrations.tracked_values import Tracker, values_of
from ccwf.protocol import events
from ccwf.report.recorder import document_of
from ccwf.report.result import result_from
from tests.end_to_end.harness import write_job

START = [events.JobStarted("1f" * 16, "toy", ("a", "b"), "", {}, 0), events.WorkflowStarted("w", "swarm", 0, 2)]
END = events.JobFinished(None, {})


class InMemory(Tracker):
    def __init__(self):
        super().__init__("the tracker")
        self.runs = {}
        self.removed = []

    def _as_stored(self, values):
        return values

    def _read(self, result, on_progress):
        return {site: dict(values) for site, values in self.runs.items()}

    def _append(self, result, site, values):
        self.runs.setdefault(site, []).extend(values.items())

    def _remove(self, result, site):
        self.removed.append(site)
        del self.runs[site]

    def _describe(self, result, on_progress):
        pass


def logged(value, round=0, step=None, run=0, site="a"):
    return events.Logged(site, "w", round, "loss", value, step, "train", run)


def result_of(*more):
    return result_from(document_of([*START, *more]))


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ([(0, 10), (0, 20), (1, 30)], [10, 20, 30]),
        ([(0, 0), (0, 5), (1, 0), (1, 5)], [0, 5, 6, 11]),
        ([(0, None), (1, None), (4, None)], [0, 1, 4]),
        ([(0, None), (0, None), (1, None), (1, None)], [0, 1, 2, 3]),
    ],
)
def test_each_logged_value_has_a_step_of_its_own(given, steps):
    result = result_of(*(logged(index, round, step) for index, (round, step) in enumerate(given)))
    assert values_of(result)["a"] == {("w/logged/loss", step): index for index, step in enumerate(steps)}


def test_metrics_are_given_for_each_site_and_over_all_and_a_secure_job_has_only_totals():
    scores = {"a": ccwf.Score(1, {"m": 1.0}), "b": ccwf.Score(3, {"m": 5.0})}
    result = result_of(
        events.RoundFinished("w", 0, 1, ccwf.Round(contributors=scores)),
        events.RoundFinished("w", 1, 1, ccwf.Round(score_total=ccwf.Total(examples=4, metrics={"m": 7.0}, sites=2))),
        events.Evaluated("w", ccwf.Evaluations(scores={site: {"last": score} for site, score in scores.items()})),
    )
    assert values_of(result) == {
        None: {("w/train/m", 0): 4, ("w/score/m", 1): 7, ("w/evaluation/last/m", 0): 4},
        "a": {("w/train/m", 0): 1, ("w/evaluation/last/m", 0): 1},
        "b": {("w/train/m", 0): 5, ("w/evaluation/last/m", 0): 5},
    }


@pytest.mark.parametrize(("sites", "overall"), [("a", {("w/score/m", 0): 1}), ("ab", {})])
def test_training_alone_has_an_overall_curve_only_on_one_site(sites, overall):
    scores = dict.fromkeys(sites, ccwf.Score(1, {"m": 1.0}))
    record = ccwf.Round(scores=scores, alone=dict.fromkeys(sites, (0, "m")))
    assert values_of(result_of(events.RoundFinished("w", 0, 1, record)))[None] == overall


@pytest.mark.parametrize(("again", "removed"), [([math.nan, 2], []), ([math.nan, 3], ["a"]), ([math.nan], ["a"])])
def test_a_redone_task_replaces_its_sites_run_only_if_it_logs_other_values(again, removed):
    tracker = InMemory()
    history = [logged(math.nan), logged(2), logged(9, site="b")]
    for event in [*(logged(value, run=1) for value in again), END, END]:
        tracker.update(result_of(*history))
        history.append(event)
    assert [str(value) for _, value in tracker.runs["a"]] == [str(float(value)) for value in again]
    assert (tracker.removed, len(tracker.runs["b"])) == (removed, 1)


def test_a_tracker_that_hangs_or_fails_holds_up_no_other(monkeypatch):
    hanging, failing, working = InMemory(), InMemory(), InMemory()
    released, written = threading.Event(), threading.Event()
    hanging._append = lambda *_: released.wait()
    failing._append = lambda *_: int("http://me:secret@host")
    working._describe = lambda *_: written.set()
    monkeypatch.setattr(tracking, "SPACING", 0.01)
    monkeypatch.setattr(tracking, "END_PATIENCE", 0.3)
    faults = []
    with tracking.following([hanging, failing, working], faults.append) as add:
        for event in [*START, logged(1)]:
            add(event)
        assert written.wait(60)  # while the job runs
    released.set()
    assert working.runs == {"a": [(("w/logged/loss", 0), 1)]}
    assert "did not answer in time" in faults[0]
    assert "'http://host'" in faults[1]


@pytest.mark.parametrize("package", ["tensorboard", "mlflow"])
def test_a_missing_package_is_named_before_the_job_starts(tmp_path, monkeypatch, package):
    monkeypatch.setattr(tracking, "find_spec", lambda name: None)
    with pytest.raises(ccwf.ConfigError, match=rf"{package}= needs .* pip install 'ccwf\[{package}\]'"):
        ccwf.simulate(write_job(tmp_path), workspace=tmp_path / "run", **{package: "place"})
    assert not (tmp_path / "run").exists()


def test_a_job_goes_without_a_tracker_of_its_own_that_cannot_be_had(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "find_spec", lambda name: pytest.__spec__ if name == "mlflow" else None)
    faults = []
    assert not list(tracking.in_workspace(["tensorboard", "mlflow"], tmp_path / "name?mode=ro", faults.append))
    assert "pip install 'ccwf[tensorboard]'" in faults[0]
    assert "a URI cannot name the workspace" in faults[1]
    assert not list(tmp_path.iterdir())


def test_submit_takes_a_tracker_only_with_follow():
    answer = CliRunner().invoke(main, ["submit", "job", "--kit", "kit", "--tensorboard", "tb"])
    assert (answer.exit_code, "need --follow" in answer.output) == (2, True)
