"""A script under a workflow whose params are not the job's."""

import pytest

import ccwf
from tests.executors.conftest import only_script
from tests.executors.job_process import JobProcess

SCRIPT = """
    trained = None
    while flare.is_running():
        model = flare.receive()
        if flare.is_evaluate():
            in_meta = {model.meta["workflow"]: model.meta["job_params"]["split"]}
            flare.send(flare.FLModel(metrics={"args": [*map(int, sys.argv[1:])], **in_meta}))
        else:
            trained = {"w": model.params["w"] + 1} if flare.is_train() else trained
            flare.send(flare.FLModel(params=trained))
    with open("ends", "a") as file:
        print(*sys.argv[1:], trained is not None, file=file)
"""


def in_second_workflow(site, args="{split}", tasks=("train", "evaluate"), model=None, **options):
    site.ctx.params = {"split": 1}
    process = JobProcess(site, SCRIPT, args=args, tasks=list(tasks), later_params={"split": 2}, **options)
    process.train(0, **model or {})
    process.next_workflow(committed=0)
    return process


def ends(site):
    return (site.folder / "ends").read_text().splitlines()


def test_a_script_runs_to_its_end_and_starts_again_with_the_workflows_command_line(site):
    process = in_second_workflow(site)
    assert process.evaluate(0) == process.evaluate(0) == {"args/0": 2, "cross": 2}
    process.finish()
    assert (ends(site), process.warnings) == (["1 True", "2 False"], [])


@only_script
def test_a_script_whose_command_line_stays_runs_on_and_finds_the_params_in_meta(site):
    process = in_second_workflow(site, args="")
    assert process.evaluate(0) == {"cross": 2}
    process.finish()
    assert (ends(site), process.warnings) == (["True"], [])


def test_after_a_restart_it_scores_as_it_would_have_and_does_not_end_with_the_first_command_line(site):
    process = in_second_workflow(site)
    process.restart(committed=-1)
    assert process.evaluate(0) == {"args/0": 2, "cross": 2}
    process.finish()
    assert ends(site) == ["2 False"]


@only_script
def test_only_the_run_that_trained_is_asked_for_its_model(site):
    process = in_second_workflow(site, tasks=["train", "evaluate", "submit_model"])
    assert process.own_model() == {"w": 1}
    process.evaluate(0)
    with pytest.raises(ccwf.Error, match="no longer has the model that it trained"):
        process.own_model()


@only_script
def test_a_run_that_lacks_the_sites_own_tensors_gives_no_score(site):
    process = in_second_workflow(site, model={"w": 0, "head": 0})
    with pytest.raises(ccwf.Error, match="has lost the tensors that it leaves out"):
        process.evaluate(0, w=0, head=0)


@only_script
@pytest.mark.parametrize("stateless", [False, True])
def test_training_on_without_its_variables_is_warned_of(site, stateless):
    process = in_second_workflow(site, stateless=stateless)
    assert [process.train(round)["w"] for round in range(2)] == [1, 1]
    assert ["trains on without its variables" in warning for warning in process.warnings] == [True] * (not stateless)
