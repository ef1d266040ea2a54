import json
import math
import re
import shutil
from contextlib import chdir
from html import unescape
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from ccwf import PrivacyCost
from ccwf.cli import main
from ccwf.job.files.private_files import is_result
from ccwf.protocol.events import Evaluated, Failure, JobFinished, Logged, RoundFinished, Status, Warned, WorkflowStarted
from ccwf.workflow.records import Evaluations, Round, Score, Total
from tests.end_to_end.harness import ROOT
from tests.report.story import COMPLETED, CROSS, STARTED, SWARM, result_of


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path):
    with chdir(tmp_path):
        yield


def rounds(*values, metric="accuracy", mode="max", workflow="swarm"):
    pick = max if mode == "max" else min
    for number, value in enumerate(values):
        best = {"best": metric, "best_mode": mode} if value == pick(values[: number + 1]) else {}
        yield RoundFinished(workflow, number, 0.5, Round(scores={"a": Score(10, {metric: value})}, **best))


def write_run(folder, *events, settings=None, **started):
    folder.mkdir(parents=True)
    result_of(folder, replace(STARTED, **{"overrides": {}, "settings": settings or {}} | started), *events)
    return folder


def report(*arguments):
    outcome = CliRunner().invoke(main, ["report", *map(str, arguments)])
    return outcome.exit_code, outcome.output.strip()


class Page:
    def __init__(self, *folders):
        assert report(*folders) == (0, "comparison.html")
        self.html = Path("comparison.html").read_text().partition("</main>")[0]
        found = re.findall(r"<figure><h3>(.*?)</h3>.*?json\">(.*?)</script>", self.html)
        self.figures = {unescape(title): {t["name"]: t for t in json.loads(data)["data"]} for title, data in found}

    def table(self, title):
        (body,) = re.findall(f"<h3>{title}</h3><table>(.*?)</table>", self.html, re.DOTALL)
        return [[*map(unescape, re.findall("<t[hd]>(.*?)</t[hd]>", row))] for row in body.split("<tr>")[1:]]


def test_a_sweep_shows_its_curves_its_winner_and_only_the_settings_that_differ(tmp_path):
    def run(name, lr, *values):
        scores = {"a": {"best": Score(1, {"auc": values[0]})}, "b": {"best": Score(3, {"auc": 1.0})}}
        logged = [Logged(site, "swarm", 1, "pace", value) for site, value in zip("ab", values, strict=False)]
        events = (SWARM, *rounds(*values), *logged, CROSS, Evaluated("cross", Evaluations(scores)), COMPLETED)
        return write_run(tmp_path / name, *events, settings={"params.lr": lr, "params.steps": "5"})

    page = Page(run("slow", "0.01", 0.5, 0.75), run("fast", "1.0", 0.25, 0.875, 0.5))
    assert "2 of 2 runs completed. The highest accuracy is 0.8750, in run 2: fast." in page.html
    assert page.table("Outcomes")[2] == [
        *("2: fast", "completed", "swarm", "3", "1.5 s"),
        *("accuracy 0.5000", "highest accuracy 0.8750 (round 1)"),
    ]
    assert page.table("Settings that differ") == [["run", "params.lr"], ["1: slow", "0.01"], ["2: fast", "1.0"]]
    assert ["params.steps", "5"] in page.table("The same in all runs")
    assert {name: trace["y"] for name, trace in page.figures["accuracy of each round's model"].items()} == {
        "1: slow": [0.5, 0.75],
        "1: slow, best: round 1": [0.75],
        "2: fast": [0.25, 0.875, 0.5],
        "2: fast, best: round 1": [0.875],
    }
    assert page.figures["pace, as logged"]["1: slow"]["y"] == [0.625]
    assert page.table("cross, over all sites") == [["run", "auc of best"], ["1: slow", "0.8750"], ["2: fast", "0.8125"]]
    assert is_result(tmp_path / "comparison.html")  # so it stays out of a bundle


def test_runs_that_failed_or_have_other_workflows_and_metrics_are_shown_for_what_they_are(tmp_path):
    cyclic = WorkflowStarted("cyclic", "cyclic", 0, 2)
    losses = {"metric": "loss", "mode": "min"}
    warned = Warned("a", "swarm", 0, "invented rows")
    totals = Evaluations(totals={"last": Total(examples=9, metrics={"auc": 0.5}, sites=3)})
    page = Page(
        write_run(tmp_path / "a", SWARM, *rounds(2.0, math.nan, **losses), COMPLETED, settings={"swarm.patience": "3"}),
        write_run(tmp_path / "b", cyclic, *rounds(3.0, 1.0, workflow="cyclic", **losses), COMPLETED, seed=8),
        write_run(tmp_path / "c", SWARM, *rounds(0.1), warned, CROSS, Evaluated("cross", totals), secure=True),
        write_run(tmp_path / "d", JobFinished(Failure(Status.FAILED_TO_RUN, "no data", "a"), {})),
    )
    assert "The lowest loss among the 2 runs that chose a round by it is 1.0000, in run 2: b." in page.html
    assert [row[1:3] for row in page.table("Outcomes")[1:]] == [
        *(["completed", "swarm"], ["completed", "cyclic"], ["has not finished", "swarm"], ["failed", "-"])
    ]
    assert page.table("Runs that ended early")[1] == ["4: d", "Job failed at a: no data"]
    assert page.table("Settings that differ")[:4] == [
        ["run", "swarm.patience", "workflows", "seed", "secure"],
        ["1: a", "3", "swarm", "7", "no"],
        ["2: b", "-", "cyclic", "8", "no"],
        ["3: c", "default", "swarm, cross (cross_site_eval)", "7", "yes"],
    ]
    assert page.figures["loss of each round's model"]["1: a"]["y"] == [2, None]
    assert page.figures["loss of each round's model"]["2: b"]["y"] == [3, 1]
    assert page.table("Warnings")[1:] == [["run 3", "invented rows"]]
    assert "Not in runs 3, 4." in page.html
    assert page.table("cross, over all sites")[1] == ["3: c", "0.5000"]


def test_settings_are_compared_by_value_however_they_were_given(tmp_path):
    long = "x" * 197 + "..."

    def run(name, **overrides):
        settings = {"params.adam": "{'beta': 1}", "params.text": long}
        return write_run(tmp_path / name, SWARM, *rounds(0.5), settings=settings, overrides=overrides)

    same = {"adam.beta": 1, "swarm.num_rounds": 10, "job.seed": 7}  # each is the value that it had anyway
    assert "No recorded setting differs." in Page(run("a"), run("b", **same)).html
    page = Page(run("c", text="x" * 300), run("d", **{"params.text": "x" * 301, "job.stateless": True}))
    assert [row[::2] for row in page.table("Settings that differ")] == [
        *(["run", "job.stateless"], ["1: c", "default"], ["2: d", "True"])
    ]
    assert page.table("Settings that differ")[0][1] == "params.text"
    skipped = Page(run("e"), run("f", **{"alone.skip": True}))
    assert skipped.table("Settings that differ")[0] == ["run", "alone.skip"]


def test_results_of_the_first_release_are_compared_by_what_they_recorded(tmp_path):
    for name in ("completed", "failed"):
        shutil.copytree(ROOT / "tests/formats/samples/0.1.0/downloads" / name, tmp_path / name)
    new = write_run(tmp_path / "new", SWARM, *rounds(0.5), settings={"params.stop": "none", "params.lr": "0.1"})
    page = Page("completed", "failed", new)
    differing = {row[0]: row[1:] for row in page.table("Settings that differ")}
    assert differing["params.stop"] == ["none", "fail", "none"]
    assert "params.lr" not in page.html
    assert {"1: completed", "2: failed"} <= set(page.figures["earliness of each round's model"])


def test_thirty_runs_in_equally_named_folders_are_all_there_and_the_best_have_colours(tmp_path):
    folders = [
        write_run(tmp_path / f"lr-{n}" / "run", SWARM, *rounds(0, n / 32), COMPLETED, settings={"params.lr": str(n)})
        for n in range(1, 31)
    ]
    page = Page(*folders, tmp_path / "lr-1/../lr-1/run")
    names = [f"{n}: lr-{n}/run" for n in range(1, 31)]
    assert [row[0] for row in page.table("Outcomes")[1:]] == names
    assert [row[0] for row in page.table("Settings that differ")[1:]] == names
    lines = page.figures["accuracy of each round's model"]
    assert [name for name in names if lines[name]["showlegend"]] == names[-8:]
    assert len({lines[name]["line"]["color"] for name in names}) == 9


def test_the_outcomes_state_each_runs_epsilon(tmp_path):
    private = write_run(tmp_path / "a", SWARM, *rounds(0.5), COMPLETED, _privacy=PrivacyCost(3.00001, 1e-5))
    head, first, second = Page(private, write_run(tmp_path / "b", SWARM, *rounds(0.5), COMPLETED)).table("Outcomes")
    assert (head[2:4], second[2:4]) == (["privacy", "workflow"], ["not private", "swarm"])
    assert first[2].startswith("epsilon 3.001, delta 1e-05, for each ")


def test_the_page_goes_where_it_is_told_but_never_over_another_file(tmp_path):
    runs = [write_run(tmp_path / name, SWARM) for name in "ab"]
    assert report(*runs, "-o", "page.html") == report(*runs, "page.html", "-o", "page.html") == (0, "page.html")
    (tmp_path / "comparison.html").write_text("mine")
    assert "is not a report of ccwf's" in report(*runs)[1]
    assert (tmp_path / "comparison.html").read_text() == "mine"
    assert report(*runs, "missing") == (
        1,
        "there is no missing/result.json. Name the folder that holds a job's result.json.",
    )
    assert report(*(f"run-{n}" for n in range(501))) == (2, "a comparison takes at most 500 runs, and these are 501.")


def test_baselines_stand_beside_the_runs_and_never_pass_for_a_shared_model(tmp_path):
    def scores(**values):
        return {name.replace("_", " "): Score(1, {"accuracy": value}) for name, value in values.items()}

    def alone(*sites):
        record = Round(scores=scores(**dict.fromkeys(sites, 0.99)), alone=dict.fromkeys(sites, (0, "accuracy")))
        return WorkflowStarted("alone", "alone", 0, 1), RoundFinished("alone", 0, 1.0, record)

    def swarm(value):
        record = Round(contributors={"a": Score(1)}, scores=scores(a=value), best="accuracy", best_mode="max")
        return SWARM, RoundFinished("swarm", 0, 1.0, record)

    def evaluated(**rows):
        return CROSS, Evaluated("cross", Evaluations(rows)), COMPLETED

    both = evaluated(a=scores(a_alone=0.5, best=0.75), b=scores(b_alone=0.875, best=0.625))
    page = Page(
        write_run(tmp_path / "both", *swarm(0.5), *alone("a", "b"), *both),
        write_run(tmp_path / "joint", *swarm(0.25), *evaluated(a=scores(last=0.25), b=scores(last=0.5))),
        write_run(tmp_path / "pooled", *alone("all"), *evaluated(all=scores(all_alone=1.0, last=0.0)), sites=("all",)),
    )
    assert page.table("accuracy at each site") == [
        ["run", "trained", "a", "b", "all", "sites that gain"],
        ["1: both", "alone", "0.5000", "0.8750", "-", ""],
        ["1: both", "together", "0.7500", "0.6250", "-", "1 of 2"],
        ["2: joint", "together", "0.2500", "0.5000", "-", "-"],
        ["3: pooled", "alone", "-", "-", "1.0000", ""],
    ]
    assert "Run 2. Together: its last model." in page.html
    assert "is 0.5000, in run 1: both." in page.html
    assert [row[0] for row in page.table("cross, over all sites")[1:]] == ["1: both", "2: joint"]
    lines = page.figures["accuracy of each round's model"]
    dashes = {name: trace["line"]["dash"] for name, trace in lines.items() if "line" in trace}
    assert dashes == {"1: both": "solid", "2: joint": "solid", "3: pooled": "dot"}
