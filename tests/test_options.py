"""An error names an option as its caller spells it."""

import ast
import re

import pytest

import ccwf
from tests.cli.inline import ccwf as command
from tests.end_to_end.harness import ROOT, write_job

FLAG = re.compile(r"(?<![\w-])(-w|--(set|data|sites|resume|relay|backend|[cg]pus-per-site))\b")


@pytest.mark.parametrize(
    ("arguments", "in_python", "flags", "in_a_command"),
    [
        ({"overrides": {"sise": 1}}, "overrides['sise']: ", ["--set", "sise=1"], "--set sise: "),
        ({"workspace": "job"}, "with workspace=.", ["-w", "job"], "with -w."),
        ({"resume": True}, "Leave out resume=True,", ["--resume"], "Leave out --resume,"),
        ({"data": "no/{site}"}, "as in sites='north,south'", ["--data", "nowhere"], "--data: "),
        ({"cpus_per_site": 0}, "cpus_per_site= must", ["--cpus-per-site", "0"], "--cpus-per-site must"),
        ({"backend_config": {"a": 1}}, "backend='ray'", ["--backend-config", '{"a": 1}'], "--backend ray"),
    ],
)
def test_python_hears_of_arguments_and_a_command_of_flags(
    tmp_path, monkeypatch, arguments, in_python, flags, in_a_command
):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path)
    with pytest.raises(ccwf.ConfigError) as caught:
        ccwf.simulate("job", **arguments)
    assert in_python in str(caught.value)
    assert not FLAG.search(str(caught.value))
    assert in_a_command in command("simulate", "job", *flags, code=2).stderr


def test_no_message_that_python_can_meet_spells_a_flag_by_itself():
    for_commands = re.compile(r"ccwf/(cli/|dashboard/|admin/(commands|console|prompt|session))")
    spelled = []
    for path in (path for package in ("ccwf", "controllers", "executors") for path in (ROOT / package).rglob("*.py")):
        if path.name == "options.py" or for_commands.match(path.relative_to(ROOT).as_posix()):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        # A flag alone is an argument of `option`. Some messages give both spellings, or are about a flag's syntax.
        sentences = [text for text in texts if " " in text and not re.search("in Python|KEY=VALUE|^--set $", text)]
        spelled += [(path.name, text) for text in sentences if FLAG.search(text)]
    assert spelled == []
