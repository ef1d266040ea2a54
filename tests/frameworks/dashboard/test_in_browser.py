"""The dashboard in Chromium, against one deployment of real daemons, and against a running simulation."""

import os
import signal
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect

from tests.dashboard.served import served
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, PATIENCE, started, write_job
from tests.report.browser import chromium

NAME = "<i>job<img> & 'co'"
METRIC = "<img src=x>loss"
INTERVAL = 10  # seconds of silence after which the server takes a site for lost
CODE = f"""
def train(weights, ctx):
    while ctx.site == ctx.sites[1] and not Path(ctx.params["gates"], str(ctx.round)).exists():
        time.sleep(0.02)
    return toy.train(weights, ctx)

def evaluate(weights, ctx):
    return ccwf.Result(examples=20, metrics={{{METRIC!r}: (1 + ctx.sites.index(ctx.site)) / (1 + ctx.round)}})
"""
expect.set_options(timeout=PATIENCE * 1000)


def gated_job(folder, rounds, **keys):
    """A job whose second site trains a round only once the function that is returned has been given its number."""
    workflow = {"use": "swarm", "num_rounds": rounds}
    job = write_job(folder, CODE, [workflow], {"gates": str(folder)}, **{"name": NAME} | keys)
    return job, lambda *numbers: [(folder / str(number)).touch() for number in numbers]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.fixture(scope="module")
def dashboard(cluster):
    with served(cluster.kits / "boss") as dashboard:
        yield dashboard


@contextmanager
def opened(browser, dashboard, page_name=""):
    """The page must log no error, load only once, ask nobody else, send no Referer, and make no element of a name."""
    faults, requests = [], []
    with closing(browser.new_page(viewport={"width": 1200, "height": 700})) as page:
        page.set_default_timeout(PATIENCE * 1000)
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: requests.append(request))
        page.goto(dashboard.address + page_name)
        yield page
        assert page.locator("main i, main img").count() == 0
        assert [request.url for request in requests if not request.url.startswith(dashboard.address)] == []
        assert {(request.method, request.headers.get("referer", "")) for request in requests} == {("GET", "")}
        documents = [request.url for request in requests if request.resource_type == "document"]
        assert len(documents) == len(set(documents))
    assert faults == []


def row(page, key):
    return page.locator(f'tr[data-key="{key}"]')


def picture(page, name):
    """With CCWF_PICTURES=DIR, save the page wide and narrow, for a person to look at."""
    for width in (390, 1200) if (folder := os.environ.get("CCWF_PICTURES")) else ():
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_timeout(700)
        page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)


def test_rounds_appear_without_a_reload_and_the_reader_keeps_their_place(browser, cluster, dashboard, tmp_path):
    folder, allow = gated_job(tmp_path, 6, sites=["north", "south"])
    admin = cluster.connect()
    with opened(browser, dashboard) as page:
        expect(row(page, "north")).to_contain_text("idle")
        assert "UTC" in row(page, "north").locator('[data-name="since"]').inner_text()
        job = admin.submit_job(folder)
        queued = admin.submit_job(folder)
        expect(row(page, "south")).to_contain_text(f"{NAME} train")
        expect(row(page, queued)).to_contain_text("waits for north, south (busy with another job)")
        picture(page, "overview")
        admin.abort_job(queued)
        row(page, job).get_by_role("link", name=NAME).click()
        expect(page.locator("h1")).to_have_text(NAME)
        expect(page.locator("#now")).to_contain_text("waits for south (training).")
        page.get_by_text("Commands for this job").click()
        expect(page.locator("code", has_text="abort_job")).to_contain_text(f"-c 'abort_job {job}'")

        allow(0, 1, 2, 3)
        expect(page.locator(".progress")).to_contain_text("round 4 (5/6), about")
        plot = page.locator("figure", has_text=f"{METRIC} of each round's model").locator(".plot")
        handle = plot.element_handle()
        page.wait_for_function("plot => plot.data?.[0].x.length >= 3", arg=handle)
        picture(page, "running")
        plot.scroll_into_view_if_needed()
        box = plot.locator(".nsewdrag").bounding_box()
        page.mouse.move(box["x"] + 50, box["y"] + 30)
        page.mouse.down()
        page.mouse.move(box["x"] + 250, box["y"] + 130, steps=3)
        page.mouse.up()
        page.wait_for_function("plot => plot.layout.xaxis.autorange === false", arg=handle)
        page.locator(".progress p").evaluate("line => getSelection().selectAllChildren(line)")
        view = "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range, String(getSelection())]"
        place = "plot => plot.getBoundingClientRect().top"
        before, top, points = plot.evaluate(view), plot.evaluate(place), plot.evaluate("plot => plot.data[0].x.length")

        allow(4)
        expect(row(page, 4)).to_contain_text("south")
        page.wait_for_function(f"plot => plot.data[0].x.length > {points}", arg=handle)
        assert plot.evaluate(view) == before
        assert plot.evaluate(place) == pytest.approx(top, abs=2)
        page.evaluate("getSelection().empty()")
        expect(page.locator(".progress")).to_contain_text("round 5 (6/6)")

        allow(5)
        expect(page.locator(".completed")).to_have_text("Job completed on 2 sites.")
        expect(page.locator("code", has_text="download_job")).to_be_visible()
        picture(page, "completed")

        admin.resume_job(job, {"swarm.num_rounds": 7})
        expect(page.locator(".progress")).to_contain_text("round 6 (7/7)")
        allow(6)
        expect(page.locator(".totals td").nth(1)).to_have_text("7")
        assert admin.wait_for_job(job, PATIENCE).status == COMPLETED


def test_a_secure_job_shows_no_sites_work_and_a_member_no_command_that_acts(browser, cluster, tmp_path):
    folder, allow = gated_job(tmp_path, 4, sites=3, secure=True)
    admin = cluster.connect()
    job = admin.submit_job(folder)
    allow(0, 1, 2)
    with served(cluster.kits / "member") as dashboard:
        with opened(browser, dashboard, f"job?id={job}") as page:
            expect(row(page, 2)).to_be_visible()
            expect(page.locator("#report")).to_contain_text("all figures are totals")
            assert any(site["jobs"] for site in admin.get_system_info()["sites"])
            picture(page, "secure")
            assert page.locator("code").all_text_contents() == [
                f"ccwf admin {cluster.kits}/member -c 'show_errors {job}'"
            ]
        assert not any(site in dashboard.live(f"job?id={job}")["now"] for site in cluster.sites)
        with opened(browser, dashboard) as page:
            expect(row(page, "south").locator("td").last).to_have_text(f"{NAME} takes part")
    allow(3)
    assert admin.wait_for_job(job, PATIENCE).status == COMPLETED


def test_a_killed_site_shows_within_its_interval(browser, cluster, dashboard):
    with opened(browser, dashboard) as page:
        state = row(page, "west").locator(".badge").first
        expect(state).to_have_text("connected")
        cluster.stop("west", signal=signal.SIGKILL)
        expect(state).to_have_text("not connected", timeout=(INTERVAL + 2) * 1000)  # with the page's own second
        cluster.start("west")
        expect(state).to_have_text("connected")
        admin = cluster.connect()
        admin.disable_client("west")
        expect(row(page, "west").locator("code")).to_contain_text("-c 'enable_client west'")
        admin.enable_client("west")


def test_it_says_that_the_server_is_away_and_recovers(browser, cluster, dashboard, tmp_path):
    folder, allow = gated_job(tmp_path, 3, sites=["north", "south"])
    job = cluster.connect().submit_job(folder)
    allow(0)
    with opened(browser, dashboard, f"job?id={job}") as page:
        expect(row(page, 0)).to_be_visible()
        cluster.stop("hub", signal=signal.SIGKILL)
        expect(page.get_by_role("alert")).to_contain_text("The server is away")
        expect(row(page, 0)).to_be_visible()
        picture(page, "away")
        cluster.start("hub")
        expect(page.get_by_role("alert")).to_be_hidden()
        allow(1, 2)
        expect(page.locator(".outcome.completed")).to_contain_text("Faults and recoveries")


def test_a_simulation_appears_in_its_folder_and_is_followed_to_its_end(browser, tmp_path):
    folder, allow = gated_job(tmp_path, 3)
    (runs := tmp_path / "runs").mkdir()
    with served(runs) as dashboard, opened(browser, dashboard) as page:
        expect(page.locator("main")).to_contain_text("There is none yet")
        with started("simulate", folder, "-w", runs / "a") as simulation:
            expect(page.locator(".badge")).to_have_text("running")
            picture(page, "folder")
            page.get_by_role("link", name=NAME).click()
            allow(0)
            expect(row(page, 0)).to_be_visible()
            expect(page.locator("code")).to_have_text(f"ccwf stop {runs}/a")
            allow(1, 2)
            assert simulation.finish().returncode == 0
        expect(page.locator("#report")).to_contain_text("SHA-256")
        expect(page.locator(".outcome")).to_have_text("Job completed on 2 sites.")
