"""A study in job.yaml: when its job is secure, that it brings no code, and beside training."""

import pytest

import ccwf
from ccwf import testing
from ccwf.job.files.bundle import make_bundle
from ccwf.job.load import load_job
from ccwf.site.approval.contents import contents_of

TABLE = 'table: "{data}/patients.csv"\n'
STUDY = TABLE + "workflows:\n  - {use: statistics, columns: [age]}\n"
TASK = """
import ccwf, numpy as np

def model(ctx):
    return {"w": np.zeros(1)}

def train(weights, ctx):
    return ccwf.Result(weights={"w": weights["w"] + ctx.results["statistics"]["columns"]["age"]["mean"]}, examples=9)
"""
WITH_TRAINING = "model: task:model\nexecutor: {module: task}\n" + STUDY + "  - {use: swarm, num_rounds: 1}\n"


def job(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "job.yaml").write_text(text)
    if "task" in text:
        (folder / "task.py").write_text(TASK)
    return folder


def test_a_study_makes_its_whole_job_secure_unless_the_job_says_not(tmp_path):
    spec = load_job(job(tmp_path, WITH_TRAINING))
    assert (spec.secure, spec.sites, [each.controller.secure for each in spec.workflows]) == (True, 3, [True, True])
    assert not load_job(job(tmp_path, "secure: false\nsites: 2\n" + STUDY)).secure
    assert not load_job(job(tmp_path, STUDY), {"job.secure": "false"}).secure


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("sites: 2\n" + STUDY, "at least 3 sites.*A job with statistics is secure unless it says 'secure: false'"),
        (WITH_TRAINING.replace("swarm", "cyclic"), "cyclic cannot be secure.*unless it says 'secure: false'"),
        (STUDY.removeprefix(TABLE), "statistics needs a table"),
        (
            TABLE + "workflows: [{use: 'ccwf.controllers.studies.descriptive.statistics:Statistics'}]",
            "Say 'secure: true' or 'secure: false'",
        ),
    ],
)
def test_no_default_makes_a_study_less_secure(tmp_path, text, fault):
    with pytest.raises(ccwf.ConfigError, match=fault):
        load_job(job(tmp_path, text))


def test_a_study_brings_no_code(tmp_path):
    assert contents_of(make_bundle(job(tmp_path, STUDY)).data, {}).code == ()


def test_training_gets_the_output_of_an_earlier_study(tmp_path):
    (tmp_path / "patients.csv").write_text("age\n" + "50\n60\n" * 5)
    result = testing.run_job(job(tmp_path / "job", WITH_TRAINING), sites=3, data=tmp_path)
    assert result.model("last")["w"] == pytest.approx([55])
