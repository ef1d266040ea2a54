"""Every role against every request of the Python API. The console is a thin layer over it."""

from contextlib import suppress

import pytest

from ccwf.admin.api import Admin
from ccwf.errors import JobStateError, NotAuthorized, Unreachable
from tests.deployment.cluster import ADMINS, Cluster
from tests.deployment.hands import refusals
from tests.end_to_end.harness import COMPLETED, write_job

EVERYONE = set(ADMINS)
SUBMITTERS = {"boss", "lead", "other-lead"}
# boss, lead, steward and member are in the org `one`, and other-lead in `two`.
MANAGERS = {"lead": {"boss", "lead", "steward"}, "boss": {"boss", "steward"}, "other-lead": {"boss", "other-lead"}}
OPERATORS = {"attic": {"boss", "steward"}, "west": {"boss"}}

PLAIN = {
    "list_jobs": EVERYONE,
    "get_system_info": EVERYONE,
    "get_connected_client_list": EVERYONE,
    "get_machine_info": EVERYONE,
    "get_audit_trail": {"boss"},
    "check_links": EVERYONE - {"member"},
}
VIEWING = ["get_job_meta", "get_job_status", "follow", "wait_for_job", "monitor_job", "get_job_logs"]
MANAGING = ["abort_job", "resume_job", "delete_job", "download_job_result"]
OPERATING = ["disable_client", "enable_client", "shutdown"]
every_admin = pytest.mark.parametrize("name", ADMINS)
every_owner = pytest.mark.parametrize("owner", MANAGERS)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """attic and west never run, so a job for them stays queued and a shutdown stops nothing."""
    with Cluster(tmp_path_factory.mktemp("roles")) as cluster:
        cluster.participants.append({"name": "attic", "type": "site", "org": "one"})
        cluster.provision()
        for site in ("north", "south"):
            cluster.configure(site, policy={"download": "any", "share_logs": True})
        yield cluster.start("hub", "north", "south")


@pytest.fixture(scope="module")
def admins(cluster):
    return {name: cluster.connect(name) for name in ADMINS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("queued"), sites=["attic", "west"])


@pytest.fixture
def expect(admins, name):
    """Make a request, which must be served if `name` is among `allowed`, and else be refused and audited."""

    def check(allowed, method, *arguments):
        try:
            answer = getattr(admins[name], method)(*arguments)
            answer = list(answer) if method == "follow" else answer
        except NotAuthorized:
            assert name not in allowed
            target = arguments[0] if method in ("abort_job", "delete_job", *OPERATING) else None
            assert any(who == name and target in (None, at) for who, _, at in refusals(admins["boss"]))
            return None
        except Unreachable:
            assert method == "shutdown"
            answer = None
        assert name in allowed
        return answer

    return check


def test_the_tables_cover_the_whole_api():
    covered = {*PLAIN, *VIEWING, *MANAGING, *OPERATING, "submit_job", "clone_job", "stop_job", "close"}
    assert {method for method in vars(Admin) if not method.startswith("_")} == covered


@every_admin
@pytest.mark.parametrize("method", PLAIN)
def test_requests_about_the_project(expect, method):
    expect(PLAIN[method], method)


@every_admin
def test_submitting(expect, admins, folder, name):
    if job := expect(SUBMITTERS, "submit_job", folder):
        assert admins["member"].get_job_meta(job)["submitter"] == name


@every_admin
@every_owner
def test_viewing_and_cloning_a_job(expect, admins, folder, owner, name):
    admins[owner].abort_job(job := admins[owner].submit_job(folder))
    for method in VIEWING:
        expect(EVERYONE, method, job)
    expect(EVERYONE, "get_job_logs", job, "south")
    if clone := expect(SUBMITTERS, "clone_job", job):
        assert admins["member"].get_job_meta(clone)["submitter"] == name


@every_admin
@every_owner
@pytest.mark.parametrize("method", MANAGING)
def test_managing_a_job(expect, admins, folder, owner, name, method, tmp_path):
    boss, job = admins["boss"], admins[owner].submit_job(folder)
    if method != "abort_job":
        boss.abort_job(job)

    def state():
        return [entry["status"] for entry in boss.list_jobs(id_prefix=job)], (tmp_path / "result.json").exists()

    before = state()
    expect(MANAGERS[owner], method, job, *[tmp_path] * (method == "download_job_result"))
    assert (state() != before) == (name in MANAGERS[owner])
    with suppress(JobStateError):
        if state()[0]:
            boss.abort_job(job)


@every_admin
@every_owner
def test_stopping_a_job(expect, admins, folder, owner, name):
    job = admins[owner].submit_job(folder)
    expect(MANAGERS[owner], "stop_job", job)
    admins[owner].abort_job(job)
    kinds = [event["kind"] for event in admins[owner].wait_for_job(job).events]
    assert ("stop_requested" in kinds) == (name in MANAGERS[owner])


@pytest.fixture(scope="module")
def completed(admins, tmp_path_factory):
    job = admins["lead"].submit_job(write_job(tmp_path_factory.mktemp("completed")))
    assert admins["lead"].wait_for_job(job).status == COMPLETED
    return job


@every_admin
def test_downloading_a_model_where_the_sites_allow_any(expect, admins, completed, name, tmp_path):
    expect(MANAGERS["lead"], "download_job_result", completed, tmp_path)
    assert (tmp_path / "models" / "last.safetensors").exists() == (name in MANAGERS["lead"])
    assert ((name, "download a model", completed) in refusals(admins["boss"])) == (name not in MANAGERS["lead"])


@every_admin
@pytest.mark.parametrize("site", OPERATORS)
@pytest.mark.parametrize("method", OPERATING)
def test_operating_a_site(expect, admins, name, site, method):
    boss, enabling = admins["boss"], method == "enable_client"
    boss.disable_client(site) if enabling else boss.enable_client(site)
    expect(OPERATORS[site], method, site)
    [state] = [entry["state"] for entry in boss.get_system_info()["sites"] if entry["name"] == site]
    changed = name in OPERATORS[site] and method != "shutdown"
    assert (state == "disabled") == (enabling != changed)
    boss.enable_client(site)


@pytest.mark.parametrize("name", sorted(EVERYONE - {"boss"}))
def test_only_a_project_admin_stops_the_server(expect):
    expect({"boss"}, "shutdown", "server")
