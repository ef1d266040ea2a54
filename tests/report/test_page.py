import json
import math
import re
from html import unescape

import pytest
from click.testing import CliRunner

from ccwf.cli import main
from ccwf.protocol.events import Evaluated, Failure, JobFinished, JobStarted, Logged, Notice, RoundFinished, Status
from ccwf.report.baselines import Gains, SiteGain
from ccwf.report.html import baselines, page
from ccwf.workflow.records import Evaluations, Round, Score
from tests.report.story import COMPLETED, CROSS, STARTED, SWARM, document_of, result_of, scored


def report_of(directory, *events):
    """The page without its scripts, and each figure's traces by title and name."""
    html = page.write_report(result_of(directory, *events), directory).read_text().partition("</main>")[0]
    found = re.findall(r"<figure><h3>(.*?)</h3>.*?json\">(.*?)</script>", html)
    return html, {unescape(title): {t.get("name"): t for t in json.loads(data)["data"]} for title, data in found}


def test_a_failure_before_any_round_is_told_without_scripts(tmp_path):
    html, _ = report_of(tmp_path, SWARM, JobFinished(Failure(Status.FAILED_TO_RUN, "no data", "a"), {}))
    assert "Job failed at a: no data" in html
    assert "default-src 'none'" in html
    assert "<script" not in (tmp_path / "report.html").read_text()


def test_a_recovery_shows_who_was_absent_and_for_whom_rounds_waited(tmp_path):
    quick, slow = Score(5, {}, {"train": 1.0, "wait": 2.0}), Score(7, {}, {"train": 3.0})
    html, figures = report_of(
        tmp_path,
        SWARM,
        scored(0, 0.5, contributors={"a": quick, "b": slow}, aggregator="server"),
        Notice(0, "site_lost", "b", 1, "silent"),
        scored(1, 0.75, best=True, contributors={"a": quick}, absent={"b": "it is lost"}),
        COMPLETED,
    )

    def spots(title, name):
        return list(zip(figures[title][name]["x"], figures[title][name]["y"], strict=True))

    assert "<td>site lost</td><td>b</td><td>1</td><td>silent</td>" in html
    assert "<td>b</td><td>1</td><td>it is lost</td>" in html
    assert figures["Examples from each site in a round"][None]["z"] == [[5, 5], [7, None]]
    assert spots("Examples from each site in a round", "absent") == [(1, 1)]
    assert spots("For whom each round waited: seconds of training", "slowest") == [(0, 1), (1, 0)]
    assert spots("Where each round's seconds went", "waiting") == [(0, 1), (1, 2)]
    assert spots("accuracy of each round's model", "best: round 1") == [(1, 0.75)]


def test_counts_of_examples_and_sites_can_be_read_off(tmp_path):
    rounds = (scored(n, 0.5, contributors={"a": Score(1200), "b": Score(7 + n)}) for n in range(3))
    rounds = [*rounds, scored(3, 0.5, contributors={"a": Score(1200)})]
    html, _ = report_of(tmp_path, SWARM, *rounds)
    assert '"ticktext":["a: 1,200","b: 7 to 9"]' in html
    assert '"yaxis":{"dtick":1}' in html


def test_a_chart_in_which_nothing_varies_is_a_sentence(tmp_path):
    sites = [{"a": Score(1200, {"loss": 1 / (n + 1)}), "<b>": Score(7, {"loss": 0.1})} for n in range(3)]
    html, figures = report_of(tmp_path, SWARM, *(scored(n, 0.25, contributors=sites[n]) for n in range(3)))
    assert "each round&#x27;s model</h3><p>In each of 3 rounds: a 0.2500, overall 0.2500.</p>" in html
    assert "Sites in each round</h3><p>In each of 3 rounds: contributors 2, absent 0.</p>" in html
    assert "site in a round</h3><p>In each of 3 rounds: a 1,200.</p>" in html
    assert list(figures) == ["loss in training"]


@pytest.mark.parametrize("other", [5, 9])
def test_a_sentence_about_every_site_holds_for_those_that_the_figure_leaves_out(tmp_path, other):
    sites = [f"s{n:02}" for n in range(30)]
    scores = {site: Score(5, {"loss": 5}) for site in sites} | {"s29": Score(other, {"loss": other})}
    balanced = scores | {"s27": Score(other, {"loss": 10 - other})}  # so that the mean is 5
    started = JobStarted("j", "many", tuple(sites), "0" * 64, {}, 0)
    evaluated = Evaluated("cross", Evaluations({site: {"last": score} for site, score in balanced.items()}))
    rounds = [RoundFinished("swarm", n, 1.0, Round(contributors=scores)) for n in range(2)]
    html, figures = report_of(tmp_path, started, SWARM, *rounds, CROSS, evaluated)
    assert ("site in a round</h3><p>In each of 2 rounds: 5 at every site." in html) == (other == 5)
    assert "loss of each model (rows) at each site (columns)" in figures


@pytest.mark.parametrize(("last", "sentence"), [(1, "It is 1 at every site, alone and together."), (0.5, "")])
def test_gains_are_a_sentence_only_if_all_scores_are_the_same(last, sentence):
    sites = [SiteGain(str(number), 5, 1, 1) for number in range(30)] + [SiteGain("last", 5, last, 1)]
    assert baselines._figure(Gains("accuracy", False, True, sites, [])).sentence == sentence


def test_only_a_completed_job_is_shown_in_green(tmp_path):
    assert 'class="outcome completed"' in report_of(tmp_path, SWARM, COMPLETED)[0]
    assert 'class="outcome">Job has not finished' in report_of(tmp_path, SWARM)[0]


def test_a_slow_first_round_does_not_flatten_the_others(tmp_path):
    rounds = (scored(n, 0.5, contributors={"a": Score(1, {}, {"train": 1.0 if n else 50.0})}) for n in range(5))
    html, figures = report_of(tmp_path, SWARM, *rounds)
    assert figures["For whom each round waited: seconds of training"][None]["zmax"] == 2
    assert html.count("beyond the scale, up to 50.") == 2


def test_values_that_are_missing_or_not_finite_leave_gaps(tmp_path):
    odd = Score(1, {"loss": math.inf}, {"train": math.nan})
    html, figures = report_of(
        tmp_path,
        SWARM,
        scored(0, 0.5),
        scored(1, math.nan, best=True, seconds=math.nan, contributors={"a": odd, "b": Score()}),
        RoundFinished("swarm", 2, 1.0, Round()),
        Logged("a", "swarm", 2, "lr", math.nan),
        CROSS,
        Evaluated("cross", Evaluations({"a": {"last": odd}, "b": {"a": Score(1, {"loss": 2.0})}})),
    )
    assert figures["accuracy of each round's model"]["overall"]["y"] == [0.5, None]
    assert figures["loss of each model (rows) at each site (columns)"][None]["z"] == [[None, 2, 2], [None] * 3]
    assert "not finite" in html


def test_a_thousand_sites_become_bands_and_samples_that_keep_the_outliers(tmp_path):
    sites = tuple(f"site-{number}" for number in range(1000))
    scores = {site: Score(1, {"f1": float(n)}, {"train": 1.0 + (n == 777)}) for n, site in enumerate(sites[:-1])}
    html, figures = report_of(
        tmp_path,
        JobStarted("j", "big", sites, "", {}, 0),
        SWARM,
        *(RoundFinished("swarm", n, 1.0, Round(contributors=scores, absent={sites[-1]: "lost"})) for n in range(3)),
        CROSS,
        Evaluated("cross", Evaluations({site: {"last": score} for site, score in scores.items()})),
    )
    assert [trace["y"][0] for trace in figures["f1 in training"].values()] == [998, 898, 499, 499]
    assert figures["f1 in training"]["all sites"]["mode"] == "lines"
    assert figures["f1 of each model (rows) at each site (columns)"][None]["z"][0][-1] == 499
    assert all(
        text in html for text in ("span 999 sites", "20 of 1,000 sites", '"site-777"', '"site-999"', "18 of 999")
    )
    assert len(html) < 30_000


def test_a_thousand_rounds_are_merged_but_best_stays_exact(tmp_path):
    trained = {"a": Score(1, {}, {"train": 1.0})}
    rounds = (scored(n, float(n == 321), best=n == 321, contributors=trained) for n in range(1000))
    html, figures = report_of(tmp_path, SWARM, *rounds)
    assert figures["accuracy of each round's model"]["best: round 321"]["y"] == [1]
    assert "Each 4 successive values" in html
    assert len(html) < 40_000


@pytest.mark.parametrize("fault", ["find_spec", "sections"])
def test_a_report_that_cannot_be_written_is_a_warning_and_leaves_no_stale_one(tmp_path, monkeypatch, caplog, fault):
    document = document_of(STARTED, SWARM, scored(0, 0.5), scored(1, 0.75))
    page.leave_report(document, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
    monkeypatch.setattr(page, fault, {"find_spec": lambda _: None, "sections": lambda _: 1 / 0}[fault])
    page.leave_report(document, tmp_path)
    assert "No report was written" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_page_of_the_users_own_is_neither_replaced_nor_removed(tmp_path, caplog):
    (tmp_path / "report.html").write_text("<!doctype html>mine")
    page.leave_report(document_of(STARTED, SWARM, scored(0, 0.5)), tmp_path)
    assert "is not a report of ccwf's" in caplog.text
    assert (tmp_path / "report.html").read_text() == "<!doctype html>mine"


def test_the_command_writes_the_report_or_names_the_fault(tmp_path):
    def report():
        outcome = CliRunner().invoke(main, ["report", str(tmp_path)])
        return outcome.exit_code, outcome.output

    assert report() == (1, f"there is no {tmp_path}/result.json. Name the folder that holds a job's result.json.\n")
    result_of(tmp_path, SWARM, scored(0, 0.5), COMPLETED)
    assert report() == (0, f"{tmp_path}/report.html\n")
    (tmp_path / "result.json").write_text(json.dumps(document_of(STARTED) | {"workflows": [{"rounds": [1]}]}))
    assert "result.json is damaged" in report()[1]
