"""A site's policy wins over the server and the job. Each test gives south the rules, and north none."""

import shutil

import pytest

from ccwf.errors import Error, NotAuthorized
from ccwf.job.files.bundle import make_bundle
from tests.deployment.cluster import Cluster
from tests.deployment.hands import policy, refusals
from tests.end_to_end.harness import COMPLETED, files_in, write_job
from tests.site.budget.private_job import write_private_job
from tests.site.budget.test_with_daemons import wait_until

REFUSED = "FINISHED:CAN_NOT_SCHEDULE"
SECRET = "patient 4711"
_SAY = 'SECRET = "patient " + str(4700 + 11)\n'  # so that the bundle, which the server has, does not hold it
ASKS_FOR_WEIGHTS = """
from ccwf import ClientSideController, Message, ServerSideController
import numpy as np

class Teller(ClientSideController):
    async def run(self):
        pass

    async def answer(self, task, content):
        return {"w": np.ones(3)}

class Asker(ServerSideController):
    client = Teller

    async def sub_flow(self, grid):
        [reply] = await grid.send_and_receive([Message(site="south", task="tell", content=None)])
        raise ValueError(reply.error or "it has the weights")
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("policy"), ("north", "south")) as cluster:
        cluster.configure("north", policy={"unsealed": True, "download": []})
        yield cluster.start()


@pytest.fixture(scope="module")
def lead(cluster):
    return cluster.connect("lead")


def outcome(admin, folder, overrides=None):
    admin.wait_for_job(job := admin.submit_job(folder, overrides), timeout=90)
    return admin.get_job_meta(job)


def assert_refused(meta, rule):
    assert (meta["status"], meta["error"]["site"]) == (REFUSED, "south")
    assert f"policy ({rule}" in meta["error"]["message"]


@pytest.fixture(scope="module")
def allowed(cluster, lead, tmp_path_factory):
    """A job that needs the consent of three rules at once, and has it."""
    folder = write_job(tmp_path_factory.mktemp("allowed"), workflows=[{"use": "swarm", "private_p2p": False}])
    with policy(cluster, "south", submitters=["lead"], code=[make_bundle(folder).digest], unsealed=True):
        return outcome(lead, folder, {"size": 10})


def test_a_listed_submitter_runs_approved_code_with_other_numbers_and_unsealed_where_all_consent(allowed):
    assert allowed["status"] == COMPLETED


def test_submitters_binds_a_project_admin_too(cluster, tmp_path):
    with policy(cluster, "south", submitters=["lead"]):
        assert_refused(meta := outcome(cluster.connect("boss"), write_job(tmp_path)), "submitters")
    assert not (cluster.kits / "south" / "jobs" / meta["job_id"]).exists()


def test_approved_code_runs_with_no_other_text_or_code(cluster, lead, tmp_path):
    folder = write_job(tmp_path, params={"note": "text"})
    with policy(cluster, "south", code=[make_bundle(folder).digest]):
        assert_refused(outcome(lead, folder, {"note": "1"}), "code")  # text, however much it looks like a number
        assert_refused(outcome(lead, folder, {"note": False}), "code")  # a boolean, but in the place of text
        (folder / "more.py").touch()
        assert_refused(outcome(lead, folder), "code")


def test_unsealed_takes_every_sites_consent(lead, tmp_path):
    assert_refused(outcome(lead, write_job(tmp_path, workflows=[{"use": "swarm", "private_p2p": False}])), "unsealed")


def test_weights_go_to_the_server_only_with_server_aggregation(cluster, lead, tmp_path):
    folder = write_job(tmp_path, workflows=[{"use": "asker:Asker", "name": "ask"}])
    (folder / "asker.py").write_text(ASKS_FOR_WEIGHTS)
    assert "policy (server_aggregation: false)" in outcome(lead, folder)["error"]["message"]
    with policy(cluster, "south", server_aggregation=True):
        assert "it has the weights" in outcome(lead, folder)["error"]["message"]


def test_download_binds_a_project_admin_too_and_a_refusal_is_audited(cluster, lead, allowed, tmp_path):
    job, boss = allowed["job_id"], cluster.connect("boss")

    def gets(admin, name):
        admin.download_job_result(job, tmp_path / name)
        return (tmp_path / name / "models" / "last.safetensors").exists()

    with pytest.warns(match=r"south refused: boss is not listed in its policy \(download\)"):
        assert not gets(boss, "refused")
    assert ("boss", "download a model", f"{job} south last") in refusals(boss)
    assert gets(lead, "submitter")
    with policy(cluster, "south", download=["boss"]):
        assert gets(boss, "listed")
        with pytest.warns(match="lead is not listed"):
            assert not gets(lead, "unlisted")


def at_south(statement):
    return f"""
def train(weights, ctx):
    if ctx.site == "south":
        print(SECRET, flush=True)
        {statement}
    return toy.train(weights, ctx)
"""


@pytest.mark.parametrize(
    "code",
    [
        at_south("raise ValueError(SECRET)"),
        at_south("os.abort()"),
        "if 'south' in os.getcwd(): raise ImportError(SECRET)",
    ],
    ids=["raises", "crashes", "import"],
)
def test_without_share_logs_no_error_text_or_log_leaves_the_site(cluster, lead, tmp_path, code):
    folder = write_job(tmp_path, _SAY + code)
    job = outcome(lead, folder)["job_id"]
    with pytest.raises(NotAuthorized, match=r"south refused.*share_logs"):
        lead.get_job_logs(job, "south")
    with policy(cluster, "south", share_logs=True):
        assert SECRET in lead.get_job_logs(job, "south")
    assert SECRET not in repr(list(lead.follow(job))) + lead.get_job_logs(job)
    assert SECRET not in (cluster.kits / "north" / "jobs" / job / "log.jsonl").read_text()
    assert not any(SECRET.encode() in data for data in files_in(cluster.kits / "hub" / "jobs" / job).values())


def test_a_budget_closes_earlier_jobs_and_a_private_job_keeps_its_log_without_one(cluster, lead, allowed, tmp_path):
    def use_of(site):
        facts = lead.get_machine_info(site)
        return {facts[name] is None for name in ("load", "memory_available", "disk_free")}

    earlier = allowed["job_id"]
    folder = write_private_job(tmp_path)
    budget = {"epsilon": 3, "delta": 1e-5, "patient": False}
    with policy(cluster, "south", share_logs=True, code=[make_bundle(folder).digest], privacy=budget):
        assert (use_of("north"), use_of("south")) == ({False}, {True})
        with pytest.raises(NotAuthorized, match=r"south refused.*policy \(privacy"):
            lead.get_job_logs(earlier, "south")
        with pytest.warns(UserWarning, match=r"not downloaded.*south refused.*policy \(privacy"):
            lead.download_job_result(earlier, tmp_path / "earlier")

        (hold := tmp_path / "hold").mkdir()
        job = lead.submit_job(folder)
        wait_until(lambda: len(list(hold.iterdir())) == 2)
        assert use_of("north") == {True}
        shutil.rmtree(hold)
        lead.wait_for_job(job, timeout=90)
        result = lead.download_job_result(job, tmp_path / "private")
        assert (result.privacy["epsilon"], result.provenance["sites_with_budget"]) == (1, ["south"])
        assert "n" in result.output("count")
    with policy(cluster, "south", share_logs=True), pytest.raises(NotAuthorized, match="a private job lets no log"):
        lead.get_job_logs(job, "south")


def test_broken_settings_refuse_everything_and_are_quoted_at_the_site_only(cluster, lead, tmp_path):
    with policy(cluster, "south", share_logs=SECRET):
        meta = outcome(lead, write_job(tmp_path))
        with pytest.raises(Error, match="cannot use its settings") as refusal:
            lead.get_job_logs(meta["job_id"], "south")
    assert (meta["status"], meta["error"]["site"]) == (REFUSED, "south")
    assert SECRET not in f"{meta} {refusal.value}"
    cluster.daemons["south"].says(SECRET)
