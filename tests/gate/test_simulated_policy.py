"""`ccwf simulate --policy`, on each backend that needs nothing installed."""

import pytest

import ccwf
from ccwf.gate.record import read_entries
from ccwf.simulation.policy import sent_by
from tests.cli import inline
from tests.end_to_end import toy
from tests.end_to_end.harness import write_job

# toy trains on 7 examples at site-1, 14 at site-2 and 21 at site-3, with one more each round. It scores on 1.
LOGGING = """
def train(weights, ctx):
    ctx.log("loss", 0.5)
    return toy.train(weights, ctx)
"""
SUBMITTING = """
import ccwf.client as flare

flare.init()
own = None
while flare.is_running():
    model = flare.receive()
    steps = {"site-1": 3}.get(flare.get_site_name(), 30)
    if flare.is_train():
        own = {"w": model.params["w"] + 1}
        flare.send(flare.FLModel(params=own, meta={"NUM_STEPS_CURRENT_ROUND": steps}))
        flare.log("loss", steps)
    elif flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"m": 1.0}, meta={"NUM_STEPS_CURRENT_ROUND": 30}))
    else:
        flare.send(flare.FLModel(params=own))
"""


@pytest.fixture
def policy(tmp_path):
    path = tmp_path / "hospital.yaml"
    path.write_text("data: /srv/theirs\npolicy: {submitters: [somebody], code: [%s], min_examples: 10}" % ("a" * 64))
    return path


def test_processes_and_a_pool_keep_back_and_record_the_same(tmp_path, policy):
    swarm = {"use": "swarm", "num_rounds": 2, "min_clients": 2}
    job = write_job(tmp_path, LOGGING, [swarm], {"size": toy.BIG}, sites=3)
    models = []
    sent = []
    for backend in ("processes", "pool"):
        workspace = tmp_path / backend
        result = ccwf.simulate(job, workspace=workspace, policy=policy, backend=backend)
        assert result.error is None
        models.append(result.model()["w"].tobytes())
        totals = {site: sent_by(workspace, site, result.job_id) for site in ("site-1", "site-2")}
        assert not totals["site-1"].figures
        assert {name[1:]: figure.highest for name, figure in totals["site-2"].figures.items()} == {
            ("update", "examples"): 15,
            ("logged", "loss"): 0.5,
        }
        sent.append(totals["site-2"].bytes_by_kind())
    assert models[0] == models[1]
    for kind in ("update", "model"):
        assert sent[1][kind] == pytest.approx(sent[0][kind], rel=0.01)


def test_a_scripts_own_model_and_logged_values_stay_if_it_trained_on_too_few(tmp_path, policy):
    workflows = [{"use": "swarm", "num_rounds": 2, "min_clients": 2}, {"use": "cross_site_eval"}]
    executor = {"script": "train.py", "tasks": ["train", "evaluate", "submit_model"]}
    job = write_job(tmp_path, workflows=workflows, executor=executor, sites=3)
    (job / "train.py").write_text(SUBMITTING)
    result = ccwf.simulate(job, workspace=tmp_path / "run", policy=policy)
    assert result.error is None
    [commit] = [
        entry
        for entry in read_entries(tmp_path / "run" / "sites" / "site-1" / "sent", result.job_id)
        if entry.kind == "round record" and any(score.of == "last" for score in entry.scores)
    ]
    assert {score.of for score in commit.scores} == {"site-2", "site-3", "last"}
    logged = {site: sent_by(tmp_path / "run", site, result.job_id).figures for site in ("site-1", "site-2")}
    assert [name.name for name in logged["site-2"] if name.source == "logged"] == ["loss"]
    assert not [name for name in logged["site-1"] if name.source != "score"]


def test_the_command_shows_the_refusal_and_what_was_sent_and_a_resume_keeps_the_policy(tmp_path, policy):
    run = ("simulate", write_job(tmp_path), "-w", tmp_path / "run", "--backend", "pool")
    for options in (("--policy", policy), ("--resume",)):
        output = inline.ccwf(*run, *options, code=1).output
        assert "the update of site-1 was refused: its policy (min_examples: 10)" in output
        assert "sent by" in output


def test_the_other_rules_hold_in_a_pool_too(tmp_path, policy):
    def failure(name, **job):
        folder = write_job(tmp_path / name, **job)
        return str(ccwf.simulate(folder, workspace=tmp_path / name / "run", policy=policy, backend="pool").error)

    assert "server_aggregation: false" in failure("fedavg", workflows=[{"use": "fedavg"}])
    said = failure("raising", code="def train(weights, ctx):\n    raise ValueError('patient ' + 'Meier')")
    assert "ValueError" in said and "Meier" not in said


@pytest.mark.parametrize(
    ("text", "fault"), [(None, "is not a file"), ("policy: {min_examples: -1}", r"p\.yaml:1.*min_examples")]
)
def test_a_bad_file_is_refused_before_anything_runs(tmp_path, text, fault):
    if text is not None:
        (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(ccwf.ConfigError, match=fault):
        ccwf.simulate(write_job(tmp_path), workspace=tmp_path / "run", policy=tmp_path / "p.yaml")
    assert not (tmp_path / "run").exists()
