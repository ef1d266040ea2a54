"""`ctx.output` in a simulation."""

import ccwf
from tests.cli import inline
from tests.end_to_end.harness import files_in, write_job
from tests.sandbox import needs

CODE = """
def train(weights, ctx):
    with ctx.output("logs/rounds.txt").open("a") as log:
        print(ctx.site, ctx.round, file=log)
    return toy.train(weights, ctx)
"""
SCRIPT = """
import ccwf.client as flare

flare.init()
while flare.is_running():
    flare.send(flare.FLModel(params=flare.receive().params))
flare.output("after the loop.txt").write_text(flare.get_site_name())
"""


def test_the_summary_says_where_the_files_are_and_a_secure_job_is_warned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = write_job(tmp_path, CODE, [{"use": "swarm", "num_rounds": 2}], sites=3, secure=True)
    shown = inline.ccwf("simulate", job, "-w", "run", "--backend", "pool").output
    assert "Site files:  run/sites/*/work/ccwf-files" in shown
    assert files_in(tmp_path / "run/sites/site-2/work/ccwf-files") == {"logs/rounds.txt": b"site-2 0\nsite-2 1\n"}
    assert shown.count("stay at the site: a secure job hands over no files") >= 3


@needs.bubblewrap
def test_a_script_in_the_sandbox_writes_files_and_is_warned_of_those_after_its_loop(tmp_path):
    job = write_job(tmp_path, workflows=[{"use": "swarm", "num_rounds": 1}], executor={"script": "train.py"})
    (job / "train.py").write_text(SCRIPT)
    (policy := tmp_path / "settings.yaml").write_text("sandbox: true")
    result = ccwf.simulate(job, workspace=tmp_path / "run", policy=policy)
    assert result.error is None
    assert files_in(tmp_path / "run/sites/site-1/work/ccwf-files") == {"after the loop.txt": b"site-1"}
    assert sorted(each["site"] for each in result.warnings if "outputs: false" in each["message"]) == [
        "site-1",
        "site-2",
    ]
