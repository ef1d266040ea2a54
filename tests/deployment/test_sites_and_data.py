"""Which sites a deployed job runs on, and what they read. The site west is provisioned, and never started."""

import pytest

from tests.cli.inline import ccwf
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, PATIENCE, write_job

CODE = """
def train(weights, ctx):
    doses = ctx.table(columns={"dose": float}, invent=lambda: {"dose": [1]})["dose"]
    return ccwf.Result(weights=weights, examples=int(sum(doses)))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        (cluster.directory / "north.csv").write_text("dose\n1.5\n2.5\n")
        (cluster.directory / "south.csv").write_text("Id;DOSE\na;47,25\nb;2,75\n")
        cluster.configure("north", data=str(cluster.directory))
        yield cluster.start("hub", "north", "south")


@pytest.fixture(scope="module")
def admin(cluster):
    return cluster.connect()


@pytest.fixture
def outcome(cluster, admin, tmp_path):
    """Of a job that reads a table, with these settings at south."""
    folder = write_job(tmp_path, CODE, table="{data}/{site}.csv", sites=["north", "south"])

    def outcome(data, table=None):
        cluster.configure("south", data=data, table=table or {})
        return admin.wait_for_job(admin.submit_job(folder), PATIENCE)

    yield outcome
    cluster.configure("south", data=None)


def test_a_job_without_sites_waits_for_all(admin, tmp_path):
    job = admin.submit_job(write_job(tmp_path, sites=None))
    assert admin.get_job_meta(job)["waiting_for"] == {"west": "not connected"}
    admin.abort_job(job)


def test_a_job_for_a_number_of_sites_names_those_left_out(cluster, admin, tmp_path):
    folder = write_job(tmp_path, sites=2)
    with pytest.warns(UserWarning, match="leaves out west.*not connected") as caught:
        result = admin.wait_for_job(admin.submit_job(folder), PATIENCE)
    assert (result.status, caught[0].filename) == (COMPLETED, __file__)
    assert [warning["site"] for warning in result.warnings if "leaves out" in warning["message"]] == ["west"]
    submitted = ccwf("submit", folder, "--kit", cluster.kits / "boss")
    assert "warning: the job leaves out west" in submitted.stderr
    admin.wait_for_job(submitted.stdout.strip(), PATIENCE)


def test_a_site_whose_data_map_lacks_the_job_refuses_it(cluster, outcome):
    result = outcome({"another": str(cluster.directory)})
    assert (result.status, result.error["site"]) == ("FINISHED:CAN_NOT_SCHEDULE", "south")
    assert "has no path for a job named 'toy'" in result.error["message"]


def test_a_site_without_data_invents_none(outcome):
    error = outcome(None).error
    assert error["site"] == "south"
    assert "set `data` in its settings.yaml" in error["message"]


def test_a_sites_settings_settle_what_its_table_leaves_open(cluster, outcome):
    error = outcome(str(cluster.directory)).error
    assert error["site"] == "south"
    assert "column 'DOSE', row 2" in error["message"]
    assert """`decimal: ","` under `table` in the site's settings.yaml""" in error["message"]
    assert "47,25" not in error["message"]
    contributors = outcome(str(cluster.directory), {"decimal": ","}).workflows[0]["rounds"][0]["contributors"]
    assert {site: score["examples"] for site, score in contributors.items()} == {"north": 4, "south": 50}


def test_the_console_gives_its_times_in_utc(cluster, admin, tmp_path):
    admin.abort_job(admin.submit_job(write_job(tmp_path, sites=3)))
    for command in ("list_jobs", "list_jobs -d", "check_status"):
        assert " UTC" in ccwf("admin", cluster.kits / "boss", "-c", command).stdout
