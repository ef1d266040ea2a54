"""A script whose site restarts, or whose job goes back to a commit, never gives another model in silence."""

import pytest

import ccwf
import ccwf.client
from tests.executors.conftest import only_command, only_script
from tests.executors.job_process import JobProcess

IN_VARIABLES = """
    lr = 8
    while flare.is_running():
        flare.send(flare.FLModel(params={"w": flare.receive().params["w"] + lr}))
        lr /= 2
    Path("exported").write_text(str(lr))
"""
IN_STATE = """
    import numpy as np
    from ccwf.client import state
    lr = state.get("lr", np.full(1, 8.0))
    while flare.is_running():
        flare.send(flare.FLModel(params={"w": flare.receive().params["w"] + lr}))
        lr = state["lr"] = lr / 2
    Path("exported").write_text(str(lr))
"""
ONE_TASK = """
    flare.state["lr"] = flare.state.get("lr", 16) / 2
    flare.send(flare.FLModel(params={"w": flare.receive().params["w"] + flare.state["lr"]}))
"""


def after_three_rounds(site, code, **options):
    process = JobProcess(site, code, **options)
    assert [process.train(round)["w"] for round in range(3)] == [8, 4, 2]
    return process


def test_a_strict_job_stops_for_lost_variables_and_a_resume_goes_on_with_a_warning(site):
    process = after_three_rounds(site, IN_VARIABLES)
    process.restart(committed=1)
    with pytest.raises(ccwf.Error, match=r"train\.py has to start again.*Resume the job.*ccwf\.client\.state"):
        process.train(2)
    assert process.warnings == []
    process.restart(committed=-1, resumed=True)
    assert [process.train(round)["w"] for round in (2, 3)] == [8, 4]
    [warning] = process.warnings
    assert "train.py has to start again" in warning


@only_script
@pytest.mark.parametrize(("round", "warnings"), [(0, 0), (3, 1)])
def test_a_job_that_has_trained_under_the_first_release_goes_on_with_a_warning(site, round, warnings):
    process = JobProcess(site, IN_VARIABLES, from_first_release=True)
    assert [process.train(round)["w"], process.train(round + 1)["w"]] == [8, 4]
    assert ["train.py has to start again" in warning for warning in process.warnings] == [True] * warnings


@only_script
def test_one_resume_does_not_excuse_the_next_restart(site):
    process = after_three_rounds(site, IN_VARIABLES)
    process.restart(committed=2, resumed=True)
    process.train(3)
    process.restart(committed=3)
    with pytest.raises(ccwf.Error, match="has to start again"):
        process.train(4)


@only_script
def test_a_script_that_has_lost_its_variables_does_not_score_either(site):
    process = after_three_rounds(site, IN_VARIABLES, tasks=["train", "evaluate"])
    process.restart(committed=2)
    with pytest.raises(ccwf.Error, match="has to start again"):
        process.evaluate(2)


@only_script
@pytest.mark.parametrize(("options", "warnings"), [({"min_clients": 2}, 1), ({"stateless": True}, 0)])
def test_a_tolerant_job_goes_on_with_a_warning_and_a_stateless_one_without(site, options, warnings):
    process = after_three_rounds(site, IN_VARIABLES, **options)
    process.restart(committed=1)
    assert process.train(2) == {"w": 8}
    assert len(process.warnings) == warnings


@only_script
@pytest.mark.parametrize("fault", [JobProcess.restart, JobProcess.go_back_to])
def test_before_the_first_commit_a_script_simply_starts_again(site, fault):
    process = JobProcess(site, IN_VARIABLES)
    process.train(0)
    fault(process, committed=-1)
    assert process.train(0, w=1) == {"w": 9}
    assert process.warnings == []
    assert not (site.folder / "exported").exists()


@only_script
def test_a_script_that_lives_on_is_not_asked_again_for_the_same_updates(site):
    process = after_three_rounds(site, IN_VARIABLES)
    process.go_back_to(committed=0)
    assert [process.train(round)["w"] for round in (1, 2, 3)] == [4, 2, 1]
    assert process.warnings == []


@only_script
def test_a_script_that_would_train_a_round_twice_stops_a_strict_job(site):
    process = after_three_rounds(site, IN_VARIABLES)
    process.go_back_to(committed=0)
    process.train(1)
    with pytest.raises(ccwf.Error, match=r"train\.py has to train a round again"):
        process.train(2, w=1)


@only_script
def test_a_script_that_trains_a_round_twice_keeps_its_variables_in_a_tolerant_job(site):
    process = after_three_rounds(site, IN_VARIABLES, min_clients=2)
    process.go_back_to(committed=1)
    assert process.train(2, w=10) == {"w": 11}
    [warning] = process.warnings
    assert "has to train a round again" in warning


@pytest.mark.parametrize("fault", [JobProcess.restart, JobProcess.go_back_to])
def test_state_goes_back_with_the_job_even_if_it_is_read_once_and_set_after_send(site, fault):
    process = after_three_rounds(site, IN_STATE)
    fault(process, committed=0)
    assert [process.train(round, w=10)["w"] for round in (1, 2, 3)] == [14, 12, 11]
    assert process.warnings == []
    assert not (site.folder / "exported").exists()


def test_state_lasts_from_one_run_of_a_script_to_the_next(site):
    process = after_three_rounds(site, ONE_TASK)
    process.restart(committed=1)
    assert process.train(2) == {"w": 2}


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("flare.state['file'] = sys.stdout", "only plain values"),
        ("flare.state = {}", "was replaced"),
    ],
)
def test_state_that_would_not_be_saved_fails_its_task(site, code, words, monkeypatch):
    monkeypatch.setattr(ccwf.client, "state", ccwf.client.state)
    process = JobProcess(site, f"{code}\nflare.send(flare.FLModel(params=flare.receive().params))")
    with pytest.raises(ccwf.Error, match=rf"ccwf\.client\.state.*{words}"):
        process.train(0)


@only_command
def test_a_command_that_skips_its_exit_handlers_does_not_lose_state_unnoticed(site):
    process = JobProcess(site, ONE_TASK + "    os._exit(0)")
    with pytest.raises(ccwf.Error, match=r"ended before its ccwf\.client\.state was saved"):
        process.train(0)


@only_script
def test_a_script_that_ends_after_each_task_has_no_variables_to_lose(site):
    process = JobProcess(site, "flare.send(flare.FLModel(params={'w': flare.receive().params['w'] + 1}))")
    process.train(0)
    for round in (1, 2):
        process.train(round)
        process.restart(committed=round)
    assert process.train(3) == {"w": 1}
    assert process.warnings == []


@only_command
def test_a_command_that_is_launched_for_each_task_takes_one_and_recovers_by_itself(site):
    process = JobProcess(site, IN_VARIABLES, launch_once=False)
    assert process.train(0) == {"w": 8}
    process.restart(committed=0)
    assert [process.train(round)["w"] for round in (1, 2)] == [8, 8]
    assert process.warnings == []


def test_a_restart_after_the_last_task_exports_nothing_untrained_and_says_so(site):
    process = after_three_rounds(site, IN_VARIABLES)
    process.restart(committed=2)
    process.finish()
    assert not (site.folder / "exported").exists()
    [warning] = process.warnings
    assert "what follows the script's loop may not have run" in warning


@pytest.mark.parametrize("misdeed", ["1 / 0", "step = float('nan')"])
def test_with_on_error_absent_a_script_that_failed_starts_again_from_its_state_before_that_task(site, misdeed):
    code = f"""
        while flare.is_running():
            model = flare.receive()
            step = flare.state["steps"] = flare.state.get("steps", 0) + 1
            if model.current_round == 1:
                {misdeed}
            flare.send(flare.FLModel(params={{"w": model.params["w"] + step}}))
    """
    process = JobProcess(site, code, min_clients=2, on_error="absent")
    assert [process.train(round)["w"] for round in range(4)] == [1, 0, 2, 3]
    assert process.warnings == []


def test_with_on_error_absent_a_script_that_failed_warns_of_its_lost_variables(site):
    code = IN_VARIABLES.replace("lr /= 2", "lr /= 2; assert lr != 2")
    process = JobProcess(site, code, min_clients=2, on_error="absent")
    assert [process.train(round)["w"] for round in range(4)] == [8, 4, 0, 8]
    [warning] = process.warnings
    assert "train.py has to start again" in warning
