"""The console, with commands of its own that know nothing of admins."""

import json
import math
import os
from dataclasses import dataclass

import click
import pytest
from click.shell_completion import CompletionItem
from prompt_toolkit.document import Document

from ccwf.console.commands import command, folders, with_help_and_bye
from ccwf.console.loop import run_script
from ccwf.console.output import Output
from ccwf.console.prompt import HISTORY, CommandCompleter, _history
from ccwf.errors import Error


@dataclass
class Kitchen:
    """A session."""

    output: Output
    fruit: tuple[str, ...] = ("pear", "plum", "sour cherry")


def fruit_in_stock(context, parameter, beginning):
    return [CompletionItem(name) for name in context.obj.fruit]


@command
@click.argument("fruit", shell_complete=fruit_in_stock)
@click.argument("folder", required=False, shell_complete=folders)
@click.option("--twice", is_flag=True)
def peel(session, fruit, folder, twice):
    """Peel a fruit."""
    if fruit not in session.fruit:
        raise Error(f"there is no {fruit}.")
    session.output.answer({"peeled": fruit}, f"Peeled a {fruit}.")


COMMANDS = with_help_and_bye(peel, hint="Mind the knife.")


def run(*lines, as_json=False):
    shown = []
    return run_script(COMMANDS, Kitchen(Output(lambda text, stream: shown.append(text), as_json)), lines), shown


def offered(line):
    completer = CommandCompleter(COMMANDS, Kitchen(Output(print)))
    return [each.text for each in completer.get_completions(Document(line), None)]


def test_a_script_runs_the_commands_that_it_is_given_up_to_a_failure_or_bye():
    assert run("peel pear", "peel fig", "peel plum") == (1, ["Peeled a pear.", "there is no fig."])
    assert run("peel 'sour cherry'", "quit", "peel fig") == (0, ["Peeled a sour cherry."])


def test_help_lists_and_explains_the_commands_that_it_is_given():
    _, [listed, explained] = run("?", "peel -h")
    assert [line.split()[0] for line in listed.splitlines()[:3]] == ["peel", "help", "bye"]
    assert listed.endswith("Mind the knife.")
    assert explained.startswith("Usage: peel [OPTIONS] FRUIT [FOLDER]")


def test_an_answer_in_json_is_strict_and_cannot_drive_a_terminal():
    shown = []
    texts = ["\x9b31m", "\u202e", "caf\udce9"]
    Output(lambda text, stream: shown.append(text), as_json=True).answer([math.nan, -math.inf, *texts])
    assert shown[0].isascii()
    assert json.loads(shown[0], parse_constant=pytest.fail) == [None, None, *texts]


def test_tab_completes_commands_options_and_what_an_argument_offers():
    assert offered("") == offered("? ") == ["peel", "help", "bye"]
    assert offered("peel --") == ["--twice"]
    assert offered("peel --twice p") == ["pear", "plum"]
    assert offered("peel s") == ["sour\\ cherry"]
    assert offered("peel pear . ") == offered("'open quote' ") == []


def test_tab_completes_folders_and_hidden_ones_only_after_their_dot(tmp_path, monkeypatch):
    for name in ("bowl", ".bin"):
        (tmp_path / name).mkdir()
    (tmp_path / "book").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert offered("peel pear ~/") == offered("peel pear ~/bo") == ["~/bowl/"]
    assert offered("peel pear ~/.") == ["~/.bin/"]


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
def test_root_leaves_no_history_in_another_users_folder(tmp_path):
    os.chown(tmp_path, 10001, 10001)
    _history(tmp_path / HISTORY).append_string("list_jobs")
    assert list(tmp_path.iterdir()) == []
