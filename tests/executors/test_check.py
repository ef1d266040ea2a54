import pytest

from ccwf.executors import CommandExecutor, ScriptExecutor


@pytest.mark.parametrize(
    ("executor", "argument", "words"),
    [
        (ScriptExecutor(script="trian.py"), "script", "no script 'trian.py'. It has broken.py, train.py."),
        (ScriptExecutor(script="broken.py"), "script", "broken.py:2: "),
        (ScriptExecutor(script="../train.py"), "script", "inside the job folder"),
        (ScriptExecutor(script="train.py", args="'open"), "args", "no closing quotation"),
        (ScriptExecutor(script="train.py", tasks=[]), "tasks", "at least one"),
        (ScriptExecutor(script="train.py", task_names={"fit": "x"}), "task_names", "'fit'"),
        (ScriptExecutor(script="train.py", directory=".."), "directory", "no directory '..'"),
        (ScriptExecutor(script="train.py", env={"A=B": ""}), "env", "'A=B'"),
        (CommandExecutor(command=" "), "command", "empty"),
        (CommandExecutor(command="python -u missing.py"), "command", "no script 'missing.py'"),
        (CommandExecutor(command="torchrun --nproc-per-node 2 broken.py"), "command", "broken.py:2: "),
    ],
)
def test_a_fault_is_found_without_running(tmp_path, executor, argument, words):
    (tmp_path / "train.py").write_text("")
    (tmp_path / "broken.py").write_text("\ndef (")
    ((found, fault),) = executor.check(tmp_path, {})
    assert found == argument
    assert words in fault


@pytest.mark.parametrize("command", ["python {data}/train.py", "python /opt/train.py", "sh -c 'cd a; python b.py'"])
def test_a_script_that_only_a_site_can_find_is_no_fault(tmp_path, command):
    assert not list(CommandExecutor(command=command).check(tmp_path, {}))


def test_an_unknown_placeholder_is_named(tmp_path):
    (tmp_path / "x.py").write_text("")
    ((argument, fault),) = ScriptExecutor(script="x.py", args="{lr} {site} {rl} {{rl}}").check(tmp_path, {"lr": 1})
    assert argument == "args"
    assert fault.startswith("{rl} is none of site, data, workdir, job_id, lr.")


def test_a_script_trains_and_scores_unless_told_otherwise(tmp_path):
    assert ScriptExecutor(script="x.py").offers(tmp_path) == {"train", "score"}
    assert CommandExecutor(command="x", tasks=["submit_model"]).offers(tmp_path) == {"submit_model"}
