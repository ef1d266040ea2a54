"""`ccwf simulate --policy` with the settings of a site that has a sandbox."""

import pytest

import ccwf
from tests.cli import inline
from tests.end_to_end.harness import write_job
from tests.sandbox import needs

LOOKING = """
def evaluate(weights, ctx):
    others = [ctx.workdir.parents[1] / site / "work" for site in ctx.sites if site != ctx.site]
    return ccwf.Result(metrics={"others": sum(map(os.path.exists, others))})
"""
RULE = """
import ccwf

class Rule(ccwf.Strategy):
    pass
"""


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "settings.yaml").write_text("sandbox: true")
    return tmp_path / "settings.yaml"


@needs.bubblewrap
def test_sites_are_confined_though_the_workspace_is_within_their_data_and_need_no_approval(tmp_path, policy):
    job = write_job(tmp_path, LOOKING, [{"use": "swarm", "num_rounds": 1, "strategy": "rule:Rule"}])
    (job / "rule.py").write_text(RULE)
    result = ccwf.simulate(job, workspace=tmp_path / "run", data=tmp_path, policy=policy)
    assert result.error is None
    assert {row["value"] for row in result.metrics() if row["metric"] == "others"} == {0}


@needs.bubblewrap
def test_an_author_is_told_why_the_data_cannot_be_shown(tmp_path, policy):
    result = ccwf.simulate(write_job(tmp_path), workspace=tmp_path / "run", data="/proc", policy=policy)
    assert "the sandbox has a /proc of its own" in str(result.error)


def test_a_pool_says_that_it_has_no_sandbox(tmp_path, policy):
    job = write_job(tmp_path, workflows=[{"use": "swarm", "num_rounds": 1}])
    output = inline.ccwf("simulate", job, "-w", tmp_path / "run", "--policy", policy, "--backend", "pool").output
    assert "the backend pool does not follow sandbox" in output


def test_a_machine_that_cannot_follow_the_settings_says_so_before_it_starts(tmp_path, policy):
    policy.write_text("python: /no/python")
    with pytest.raises(ccwf.ConfigError, match=r"/no/python cannot be started.*a copy that lacks python"):
        ccwf.simulate(write_job(tmp_path), workspace=tmp_path / "run", policy=policy)
    assert not (tmp_path / "run").exists()
