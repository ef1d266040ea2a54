"""`simulate --from`."""

import pytest

import ccwf
from ccwf.report.terminal.summary import summary
from tests.end_to_end.harness import COMPLETED, write_job
from tests.support import personal
from tests.support.personal_job import personal_job

SITES = ["a", "b"]
SCORING = [{"use": "cross_site_eval", "evaluatees": "@none"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A job with local tensors that has failed, so that its models were made from checkpoints."""
    home = tmp_path_factory.mktemp("source")
    job = personal_job(home, params={"fails_in": 3})
    return ccwf.simulate(job, sites=SITES, workspace=home / "run", backend="pool")


@pytest.mark.parametrize(("which", "backend"), [("last", "processes"), ("best", "pool")])
def test_each_site_gets_its_local_tensors_back_also_in_the_same_workspace(source, tmp_path, which, backend):
    workspace = source.directory
    wanted = {site: personal.fingerprint(source.model(which, site=site)) for site in SITES}
    job = personal_job(tmp_path, SCORING)
    result = ccwf.simulate(job, sites=SITES, workspace=workspace, start_from=f"{workspace}:{which}", backend=backend)
    assert result.status == COMPLETED
    rows = result.workflows[0]["evaluations"]
    assert {site: row["last"]["metrics"]["fingerprint"] for site, row in rows.items()} == wanted
    round = source.models[which]["round"]
    assert result.provenance["start_from"] == {"job_id": source.job_id, "model": which, "round": round}
    assert f"It started from the {which} model of job {source.job_id} (round {round})." in summary(result)


def test_what_cannot_be_started_from_is_refused_before_the_workspace_is_touched(source, tmp_path):
    personal_folder = personal_job(tmp_path / "personal")
    for job, sites, where, cause in [
        (personal_folder, ["a", "c"], source.directory, "c would lack the local tensors"),
        (write_job(tmp_path), SITES, source.directory, "would send tensors that were to stay at a site"),
        (personal_folder, SITES, tmp_path / "nowhere", "start_from=.*there is no .*result.json"),
        (personal_folder, SITES, 5, "takes the path of a result's folder"),
    ]:
        with pytest.raises(ccwf.ConfigError, match=cause):
            ccwf.simulate(job, sites=sites, workspace=tmp_path / "run", start_from=where)
    assert not (tmp_path / "run").exists()


def test_a_resume_takes_no_other_starting_model(source, tmp_path):
    job = personal_job(tmp_path, params={"fails_in": 3})
    with pytest.raises(ccwf.ConfigError, match="started from the model that its code builds, and a resume keeps that"):
        ccwf.simulate(job, sites=SITES, workspace=source.directory, start_from=source.directory, resume=True)


def test_a_job_from_a_secure_jobs_model_keeps_its_contributors(tmp_path):
    job = write_job(
        tmp_path, "", [{"use": "swarm", "num_rounds": 1, "train_clients": list("abc")}], secure=True, sites=3
    )
    secure = ccwf.simulate(job, sites=list("abcd"), workspace=tmp_path / "secure", backend="pool")
    assert secure.provenance["contributors"] == list("abc")
    others = {"swarm.train_clients": list("abd")}
    with pytest.raises(ccwf.ConfigError, match=r"a secure job of a, b, c\. A secure job needs the same contributors"):
        ccwf.simulate(
            job, sites=list("abcd"), workspace=tmp_path / "run", overrides=others, start_from=secure.directory
        )
