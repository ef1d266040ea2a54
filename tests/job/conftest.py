import textwrap

import pytest

import ccwf
from ccwf.job.load import load_job
from ccwf.job.overrides import parse_flags

TASK = "def initial_model(ctx): ...\ndef train(weights, ctx): ...\ndef evaluate(weights, ctx): ...\n"
PARTS = {"model": "task:initial_model", "executor": "{module: task}", "workflows": "[{use: swarm}]"}


class Job:
    """A job folder. `write` puts a test's lines first, so that their numbers are plain to see."""

    def __init__(self, folder):
        self.folder = folder
        self.add("task.py", TASK)
        self.write("")

    def add(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def write(self, text):
        text = textwrap.dedent(text).lstrip("\n")
        rest = [f"{key}: {value}\n" for key, value in PARTS.items() if f"\n{key}:" not in f"\n{text}"]
        self.add("job.yaml", f"{text}\n{''.join(rest)}")
        return self

    def load(self, *flags, sites=None):
        return load_job(self.folder, parse_flags(flags), sites)

    def faults(self, *flags, sites=None):
        with pytest.raises(ccwf.ConfigError) as caught:
            self.load(*flags, sites=sites)
        return [fault.removeprefix(f"{self.folder}/") for fault in caught.value.faults]

    def fault(self, *flags, sites=None):
        (fault,) = self.faults(*flags, sites=sites)
        return fault


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "demo")
