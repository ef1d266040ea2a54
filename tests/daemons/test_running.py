"""Real daemons with `metrics`, through one job that is renewed in its course, fails, and is resumed."""

import json
import re
import resource
import signal
import socket
import time
from contextlib import ExitStack
from urllib.parse import quote

import pytest
import yaml

from ccwf.kit.provision import provision
from tests.daemons.scraping import PAGE, from_the_page, get, needs_prometheus, scrape
from tests.deployment.cluster import Cluster, Daemon
from tests.deployment.hands import Held
from tests.end_to_end import toy
from tests.end_to_end.harness import COMPLETED, PATIENCE, started

PAIR = ("north", "south")
WATCHED = ("hub", "north")
FEW_DESCRIPTORS = 256
FAILS_ONCE = """
held_train = train

def train(weights, ctx):
    result = held_train(weights, ctx)
    if (ctx.site, ctx.round) == ("south", 4) and not (mark := ctx.workdir / "failed").exists():
        mark.touch()
        raise ValueError("patient 4711")
    return result
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """west is provisioned, and never runs."""
    with Cluster(tmp_path_factory.mktemp("daemons")) as cluster:
        for name in WATCHED:
            cluster.configure(name, metrics="127.0.0.1:0")
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (FEW_DESCRIPTORS, limit[1]))
        try:
            cluster.start("hub", *PAIR)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        yield cluster


def address_of(cluster, name):
    return re.search(r"/metrics and /health on (\S+)", "".join(cluster.daemons[name].lines))[1]


def eventually(look):
    """Prometheus and the daemons tell nobody of a new value."""
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_idle_daemons_say_who_is_connected_and_what_is_left(cluster):
    hub, north = (scrape(address_of(cluster, name)) for name in WATCHED)
    assert [hub.value("site_connected", site=site) for site in cluster.sites] == [1, 1, 0]
    assert (hub.value("sites_connected"), north.value("server_connected")) == (2, 1)
    for metrics in (hub, north):
        assert 0 < metrics.value("disk_free_bytes") < metrics.value("disk_size_bytes")
        assert round(metrics.value("certificate_days_left", kind="site", holder="north")) == 730
        assert metrics.value("certificate_days_left", kind="root") > 7000
    assert round(hub.value("certificate_days_left", kind="admin", holder="boss")) == 730
    assert [get(address_of(cluster, name), "/health") for name in WATCHED] == [(200, "ok\n")] * 2
    assert not any("/metrics" in line for line in cluster.daemons["south"].lines)


def test_the_server_serves_more_connections_than_the_limit_that_it_was_started_with(cluster):
    with ExitStack() as stack:
        for _ in range(FEW_DESCRIPTORS + 50):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", cluster.port), PATIENCE))
            assert connection.recv(1)
    assert not any("cannot accept" in line for line in cluster.daemons["hub"].lines)


@needs_prometheus
def test_prometheus_scrapes_both_daemons_with_the_pages_configuration(cluster, tmp_path):
    configuration = yaml.safe_load(from_the_page("prometheus.yml"))
    (scraped,) = configuration["scrape_configs"]
    scraped["static_configs"] = [{"targets": [address_of(cluster, name) for name in WATCHED]}]
    scraped["scrape_interval"] = "2s"
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(configuration))
    (tmp_path / "ccwf-rules.yml").write_text(from_the_page("ccwf-rules.yml"))
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    with started(*options, program="prometheus", cwd=tmp_path) as command:
        address = re.search(r"address=(\S+)", Daemon(command).says('msg="Listening on"'))[1]

        def names_of(query):
            status, text = get(address, f"/api/v1/query?query={quote(query)}")
            return {row["metric"]["name"] for row in json.loads(text)["data"]["result"]} if status == 200 else set()

        connected = "ccwf_sites_connected == 2 or ccwf_server_connected == 1"
        eventually(
            lambda: (
                names_of(f'ccwf_info and on (instance) ({connected}) and on (instance) up{{job="ccwf"}}') == {*WATCHED}
            )
        )


def test_a_job_is_followed_through_a_renewal_a_failure_and_its_resume(cluster, tmp_path):
    def both():
        return [scrape(address_of(cluster, name)) for name in WATCHED]

    def of_job(name, **labels):
        return [metrics.value(name, job_id=job, job_name="toy", **labels) for metrics in both()]

    boss = cluster.connect()
    with Held(tmp_path, rounds=5, held_round=2, size=toy.BIG) as held:
        with (held.folder / "task.py").open("a") as code:
            code.write(FAILS_ONCE)
        job = boss.submit_job(held.folder)
        held.entered.wait(2)
        eventually(lambda: of_job("job_round") == [1, 1])
        assert of_job("job_state", state="running") == [1, 1]
        before = of_job("job_seconds_since_commit")
        assert all(0 < early < late for early, late in zip(before, of_job("job_seconds_since_commit"), strict=True))
        for direction in ("sent_bytes_total", "received_bytes_total"):  # a site's job process moves the models
            eventually(lambda name=direction: all(metrics.value(name) > 4 * toy.BIG for metrics in both()))
        shown = both()

        project = cluster.directory / "project.yml"
        project.write_text(f"{project.read_text()}valid_days: 1000\n")
        provision(project, cluster.kits, renew=True)
        for daemon in cluster.daemons.values():
            daemon.command.send_signal(signal.SIGHUP)
            daemon.says("has taken its renewed kit")
        for name, metrics in zip(WATCHED, both(), strict=True):
            assert round(metrics.value("certificate_days_left", holder=name)) == 1000

        held.release()
        result = boss.wait_for_job(job)
        assert (result.error["site"], result.error["round"], result.events) == ("south", 4, [])
        eventually(lambda: of_job("job_state", state="failed") == [1, 1])
        assert of_job("job_seconds_since_commit") == [None, None]
        shown += both()
        boss.resume_job(job)
        assert boss.wait_for_job(job).status == COMPLETED
        eventually(lambda: of_job("job_state") == [None, None])

    assert not re.search("fingerprint|rising|patient|ValueError|task", "".join(metrics.text for metrics in shown))
    names = {sample.name for metrics in shown for sample in metrics.samples if sample.name.startswith("ccwf_")}
    assert names == set(re.findall(r"ccwf_[a-z_]+", PAGE.read_text()))
