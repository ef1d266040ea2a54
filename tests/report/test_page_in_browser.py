import pytest

import ccwf
from ccwf.protocol.events import Evaluated, Failure, JobFinished, JobStarted, Logged, Notice, RoundFinished, Status
from ccwf.report.comparison.page import write_comparison
from ccwf.report.html.page import write_report
from ccwf.workflow.records import Evaluations, Round, Score
from tests.end_to_end.harness import run, write_job
from tests.report.browser import chromium, opened
from tests.report.story import CROSS, SWARM, result_of
from tests.report.studies import made_up

LOGGING = """
def train(weights, ctx):
    ctx.log("pace", ctx.round / 4)
    return toy.train(weights, ctx)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def figure(page, title):
    return page.locator("figure", has=page.locator("h3", has_text=title))


def test_a_real_runs_report_draws_its_figures_and_asks_for_nothing(browser, tmp_path):
    workflows = [{"use": "swarm", "num_rounds": 3, "key_metric": "rising"}, {"use": "cross_site_eval"}]
    command = run("simulate", write_job(tmp_path, LOGGING, workflows), "--sites", "a,007", "-w", tmp_path / "run")
    result = ccwf.JobResult.load(tmp_path / "run")
    assert "run/report.html" in command.out

    with opened(browser, tmp_path / "run" / "report.html") as page:
        curve = figure(page, "rising of each round's model")
        assert sorted(curve.locator(".legendtext").all_text_contents()) == ["007", "a", "best: round 2", "overall"]
        assert curve.locator(".scatterlayer .point").count() == 3 * 3 + 1
        assert figure(page, "pace, as logged").locator(".plot").evaluate("plot => plot.data[0].y") == [0, 0.25, 0.5]
        assert figure(page, "seconds went").locator(".barlayer .point").count() == 3 * 3
        for title in ("Examples from each site", "For whom each round waited", "fingerprint of each model"):
            assert figure(page, title).locator(".hm image").count() == 1
            assert figure(page, title).locator(".ytick text", has_text="007").count() == 1
        assert result.models["best"]["sha256"] in page.inner_text("main")
        assert result.provenance["bundle"] in page.inner_text("main")
        assert page.locator("tr", has_text="swarm.key_metric").inner_text().split() == ["swarm.key_metric", "rising"]

        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_names_and_errors_stay_text(browser, tmp_path):
    sites, text = ("<a href='/'>&lt;", "<b>x</b>"), "</script><!--<img src=x>"
    scores = {site: Score(1, {text: value}, {"train": 1.0}) for site, value in zip(sites, (0.5, 0.75), strict=True)}
    result = result_of(
        tmp_path,
        JobStarted("j", f"</title>{text}", sites, text, {text: text}, 0),
        SWARM,
        RoundFinished("swarm", 0, 1.0, Round(contributors=scores, scores=scores, absent={sites[0]: text}, best=text)),
        Logged(sites[0], "swarm", 0, text, 1.0),
        Notice(0, text, sites[0], 0, text),
        CROSS,
        Evaluated("cross", Evaluations(dict.fromkeys(sites, scores), {text: text})),
        JobFinished(Failure(Status.ABNORMAL, text, sites[0], "swarm", 0), {}),
    )
    with opened(browser, write_report(result, tmp_path)) as page:
        assert page.title() == f"</title>{text}"
        assert page.inner_text(".failed") == f"Job failed in swarm, round 0, at {sites[0]}: {text}"
        assert figure(page, f"{text} in training").locator(".legendtext").all_text_contents() == [*sites, "overall"]
        rows = figure(page, "of each model").locator(".ytick text").all_text_contents()
        assert rows == [f"{site} update" for site in sites]
        assert page.locator("a, b, img").count() == 0


def test_a_comparison_draws_each_run_and_its_names_stay_text(browser, tmp_path):
    names, text = ("<b>x&lt;", "<a href=x>"), "</script><!--<img src=x>"
    for name in names:
        (tmp_path / name).mkdir()
        result_of(
            tmp_path / name,
            JobStarted("j", text, (name,), text, {}, 0, {text: name}),
            SWARM,
            RoundFinished("swarm", 0, 1.0, Round(scores={name: Score(1, {text: 0.5})}, best=text, best_mode="max")),
            JobFinished(Failure(Status.ABNORMAL, text), {}),
        )
    with opened(browser, write_comparison([tmp_path / name for name in names], tmp_path / "both.html")) as page:
        assert page.title() == f"2 runs of {text}"
        assert figure(page, text).locator(".legendtext").all_text_contents() == [f"1: {names[0]}", f"2: {names[1]}"]
        assert page.locator("th", has_text=text).count() == 1
        assert page.locator("a, b, img").count() == 0


def test_a_studys_figures_are_drawn_and_its_names_stay_text(browser, tmp_path):
    names = ("<b>x</b>", "007", "</script><img src=x>")
    result = made_up.result_with(
        tmp_path,
        ("<b>", "statistics", made_up.statistics(names[0], names[2], names[:2], names[:2])),
        ("cox", "cox", made_up.fit("cox", names[2], names[0], names[:2])),
        ("curves", "kaplan_meier", made_up.kaplan_meier(names)),
    )
    with opened(browser, write_report(result, tmp_path), width=360) as page:
        bars = figure(page, names[0]).locator(".plot").evaluate("plot => plot.data[0]")
        assert (bars["width"], bars["y"]) == ([5, 5, 5, 10, 5], [20, 12, 31, 20, 9])  # the areas are the counts
        assert figure(page, "Correlations").locator(".ytick text").all_text_contents() == [names[0], "loss"]
        curves = figure(page, "Survival")
        assert curves.locator(".legendtext").all_text_contents() == [*names[:2]]
        assert curves.locator(".y2tick text").all_text_contents() == [*names[:2]]
        assert curves.locator(".xtick text").all_text_contents() == ["0", "100", "200", "400"]
        assert curves.locator(".textpoint").all_text_contents() == ["120", "60", "0", "80", "70", "50"]
        assert page.locator("tr:has(.estimate) td:first-child").all_text_contents() == [names[2], names[1]]
        assert page.locator("a, b, img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
