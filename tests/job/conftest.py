import textwrap

import pytest

from tests.job.folder import Folder

TASK = "def initial_model(ctx): ...\ndef train(weights, ctx): ...\ndef evaluate(weights, ctx): ...\n"
PARTS = {"model": "task:initial_model", "executor": "{module: task}", "workflows": "[{use: swarm}]"}


class Job(Folder):
    """A job folder. `write` puts a test's lines first, so that their numbers are plain to see."""

    def __init__(self, path):
        super().__init__(path)
        self.add("task.py", TASK)
        self.write("")

    def add(self, name, text=""):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def write(self, text):
        text = textwrap.dedent(text).lstrip("\n")
        rest = [f"{key}: {value}\n" for key, value in PARTS.items() if f"\n{key}:" not in f"\n{text}"]
        self.add("job.yaml", f"{text}\n{''.join(rest)}")
        return self


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "demo")
