import os
import sys
import textwrap

import pytest

import ccwf
from ccwf.executors import CommandExecutor, ScriptExecutor

PRELUDE = "import os, sys, nvflare.client as flare; from pathlib import Path\n"
only_script = pytest.mark.parametrize("site", ["script"], indirect=True)
only_command = pytest.mark.parametrize("site", ["command"], indirect=True)


class Site:
    """An executor, driven in this process as a job process would drive it."""

    def __init__(self, kind, root):
        self.kind, self.folder, self.logged, self.executor = kind, root / "job", [], None
        self.ctx = ccwf.Context(site="bern", job_id="j1", total_rounds=3, workdir=root / "work", _sink=self._log)
        self.folder.mkdir()
        self.warnings = []
        self.ctx._warn = self.warnings.append

    def _log(self, name, value, step):
        self.logged.append((name, value, step))

    def write(self, path, text):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)

    def load(self, code, args="", **arguments):
        return self.make(code, args, **arguments).load(self.ctx)

    def make(self, code, args="", program="python", **arguments):
        """The first line of `code` is line 2 of train.py."""
        self.write(f"./{arguments.get('directory', '')}/train.py", PRELUDE + textwrap.dedent(code).lstrip("\n"))
        if self.kind == "script":
            self.executor = ScriptExecutor(script="train.py", args=args, **arguments)
        else:
            self.executor = CommandExecutor(command=f"{program} train.py {args}", **arguments)
        assert not list(self.executor.check(self.folder, self.ctx.params))
        return self.executor

    def run(self, weights, task="train", round=0):
        self.ctx.round = round
        return self.executor.execute(task, weights, self.ctx)

    def failure(self, weights):
        with pytest.raises(BaseException) as raised:
            self.run(weights)
        return ccwf.errors.describe(raised.value, self.folder)


@pytest.fixture(params=["script", "command"])
def site(request, tmp_path, monkeypatch):
    """An executor owns its process, so all that it changes there is put back."""
    made, environment = Site(request.param, tmp_path), dict(os.environ)
    monkeypatch.chdir(made.folder)
    for name in ("path", "argv", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    yield made
    if made.executor is not None:
        made.executor.close()
    os.environ.clear()
    os.environ.update(environment)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "nvflare" or str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
