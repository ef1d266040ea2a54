"""A Flower app as a site and its owner see it before it runs, and the site's `node_config`."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ccwf
from ccwf.execution.disclosure import Disclosure
from ccwf.job.files.shipping import check_and_pack
from ccwf.job.orders import make_order
from ccwf.job.overrides import from_values
from ccwf.job.signed import sign_order
from ccwf.kit.settings import SiteSettings, read_settings
from ccwf.process.main import _load
from ccwf.protocol.policy import SiteRules
from ccwf.sandbox.settings import ExecutorSettings
from ccwf.site.approval.contents import contents_of
from ccwf.site.approval.waiting_jobs import WaitingJob, WaitingJobs
from tests.cli import inline
from tests.deployment.cluster import Cluster
from tests.integrations.flower.app_folder import write_fab
from tests.owner.conftest import Owner

TASK = """
import numpy as np, ccwf

def model(ctx):
    return {"w": np.zeros(1)}

def train(weights, ctx):
    assert repr(ctx._node_config) == "{'path': '/data/x', 'size': 16}"
    return ccwf.Result(weights=weights, examples=1)
"""


@pytest.fixture
def owner(tmp_path):
    return Owner(tmp_path / "project")


@pytest.fixture
def offer(owner, app):
    """Puts the app among the site's waiting jobs, as the daemon would, and returns the job's id."""
    lead = owner.project.open("lead@example.org", "admin").identity

    def offer(values=None, sites=("a", "b"), **changes):
        overrides = from_values(values or {})
        spec, (_, bundle) = check_and_pack(app.path, overrides, sites)
        order = make_order(replace(spec, **changes), bundle.digest, overrides, sites, lead.signer)
        waiting = WaitingJobs(owner.kit)
        waiting.put(order, WaitingJob(order=sign_order(lead, order), submitter=lead.signer, time=time.time()))
        waiting.bundle_path(bundle.digest).write_bytes(bundle.data)
        return order.job

    return offer


def test_the_owner_is_shown_the_host_and_the_apps_file_whatever_the_order_claims(owner, offer):
    text = owner.says(f"show_job {offer({'flower.host': 'b'}, layout='')}")
    for words in ("ServerApp runs at b,", "every site's updates", "goes to the submitter", "never counts as secure"):
        assert words in text
    assert "==> pyproject.toml" in text and "The job brings" not in text
    assert "ServerApp runs at a," in owner.asks(f"show_job {offer()}")["cautions"][0]


def test_submit_takes_a_fab_and_names_the_host_that_it_has_chosen(app, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start("hub")  # and no site, so that nothing runs
        done = inline.ccwf("submit", write_fab(tmp_path / "demo.fab", app.files()), "--kit", cluster.kits / "boss")
    assert "ServerApp runs at north," in done.stderr and len(done.stdout.split()) == 1


def test_an_approval_covers_other_numbers_and_no_other_host_or_text(owner, offer):
    owner.says(f"approve_job {offer()}")

    def status(job):
        return owner.asks(f"show_job {job}")["status"]

    assert status(offer({"lr": 0.5, "flower.progress_timeout": 60})) != "waits for approval"
    for job in (offer(sites=("b", "a")), offer({"flower.host": "b"}), offer({"model": 2}), offer({"lr": "auto"})):
        assert status(job) == "waits for approval"


@pytest.mark.parametrize(
    ("layout", "overrides", "subject"), [("", {}, "its layout"), ("flower", {"job.sites": "b,a"}, "its first site")]
)
def test_a_job_process_refuses_an_order_that_hides_the_host(app, tmp_path, layout, overrides, subject):
    app.path.rename(tmp_path / "code")
    setup = SimpleNamespace(
        directory=tmp_path,
        site=SimpleNamespace(approved=False, rules=SiteRules()),
        executor=ExecutorSettings(),
        overrides=overrides,
        sites=("a", "b"),
        secure=False,
        privacy=(),
        contributors=(),
        layout=layout,
    )
    assert f"do not agree on {subject}" in _load(setup, Disclosure()).reason


def test_an_app_is_code_and_no_classes(app):
    contents = contents_of(check_and_pack(app.path, {})[1].bundle.data, {"server.strategy": "a:B"})
    assert contents.code and not contents.own_classes


def test_node_config_has_flowers_types(tmp_path):
    (path := tmp_path / "settings.yaml").write_text(
        "node_config: {a-b: data/x, n: 1, f: 1.0, on: true, s: '1', z: 007}"
    )
    values = read_settings(path, SiteSettings).node_config
    assert repr(values) == "{'a-b': 'data/x', 'n': 1, 'f': 1.0, 'on': True, 's': '1', 'z': '007'}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a=1", "must be a mapping"),
        ("{a: [1]}", "must be a number, true, false or text"),
        ("{a: }", "must be a number, true, false or text"),
        ("{a: yes}", "Write true for a boolean"),
        ("{min_examples: 10}", "indent it under 'policy:'"),
    ],
)
def test_a_node_config_that_cannot_be_meant_is_refused(tmp_path, text, words):
    (path := tmp_path / "settings.yaml").write_text(f"node_config: {text}")
    with pytest.raises(ccwf.ConfigError, match=words):
        read_settings(path, SiteSettings)


@pytest.mark.parametrize("backend", ["processes", "pool"])
def test_node_config_reaches_the_jobs_code_and_no_file_of_the_server(tmp_path, backend):
    (job := tmp_path / "job").mkdir()
    (job / "task.py").write_text(TASK.replace("/data/x", "/data/\\x78"))  # the server stores the bundle
    (job / "job.yaml").write_text(
        "model: task:model\nexecutor: {module: task}\nworkflows: [{use: swarm, num_rounds: 1}]"
    )
    (policy := tmp_path / "settings.yaml").write_text("node_config: {path: /data/x, size: 16}")
    assert ccwf.simulate(job, workspace=tmp_path / "run", policy=policy, backend=backend).error is None
    stored = [path.read_bytes() for path in (tmp_path / "run/server").rglob("*") if path.is_file()]
    assert stored and not any(b"/data/x" in contents for contents in stored)
