"""Someone who follows a page from top to bottom, in a directory of their own.

| block | what the reader does |
|---|---|
| `sh` | Runs each line. One with the comment `# fails` must exit with 1. A daemon's line ends in `&`. |
| `console` | Runs the line after `$ `, and types into it those after a prompt. `JOB` is the last submitted job. |
| first line `# PATH` | Writes that file. YAML must then pass the product's reader for a file of that name. |
| first line `# in PATH` | The same, but replaces only the top-level keys that the block has. |
| other `python` | Executes it, in one namespace for the page. |

Any other block is an error, unless the line before it is `<!-- not run: WHY -->`. The port 8002 becomes a free one.
"""

import re
import shlex
import signal
import subprocess
from contextlib import chdir

from click.testing import CliRunner

from ccwf.cli import main
from ccwf.job.load import load_job
from ccwf.kit.kit import open_kit
from ccwf.kit.project import read_project
from ccwf.kit.settings import ServerSettings, SiteSettings, load_settings
from tests.deployment.cluster import Daemon, free_port
from tests.docs.pages import blocks
from tests.end_to_end.harness import CCWF, run, started

_READERS = {
    "job.yaml": load_job,
    "project.yml": read_project,
    "settings.yaml": lambda path: load_settings(
        path.parent, ServerSettings if path.parent.name == "hub" else SiteSettings
    ),
}


def load_yaml(path):
    return _READERS[path.name](path)


class Reader:
    def __init__(self, directory, stack):
        """Daemons run until `stack` is closed."""
        self.directory, self._stack = directory, stack
        self.daemons, self._names, self._port, self._job = [], {"__name__": "__main__"}, str(free_port()), None

    def follow(self, page):
        with chdir(self.directory):
            for block in blocks(page):
                try:
                    if not block.excuse:
                        self._act_on(block)
                except Exception as error:
                    error.add_note(f"in the block at {block.place}:\n{block.text}")
                    raise

    def _act_on(self, block):
        text = block.text.replace("8002", self._port)
        match block.language, block.file:
            case ("python" | "yaml", (path, partial)):
                self._write(path, _merged(path.read_text(), text) if partial else text)
            case ("python", None):
                exec(compile(text, block.place, "exec"), self._names)
            case ("sh", None):
                for line in text.replace("\\\n", " ").splitlines():
                    self._run(line.replace("_job JOB", f"_job {self._job}"))
            case ("console", None):
                command, *typed = text.splitlines()
                lines = [line.split("> ", 1)[1].replace("JOB", self._job or "JOB") for line in typed]
                self._run(command.removeprefix("$ "), "\n".join(lines))
            case _:
                raise AssertionError(f"this block cannot be run. The rules:\n{__doc__}")

    def _write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if path.suffix == ".py":
            compile(text, path, "exec")
        else:
            load_yaml(path)

    def _run(self, line, typed=None):
        code = int("# fails" in line)
        match shlex.split(line, comments=True):
            case ["ccwf", "server" | "site" as kind, kit, *options, "&"]:
                self._start(kind, kit, options)
            case ["ccwf", *arguments] if not re.search(r"[$&|;<>*`]", line):
                self._ccwf(arguments, typed, code)
            case words:
                assert typed is None and "&" not in words, "only a ccwf daemon can run in the background"
                run("-euo", "pipefail", "-c", f'PATH="{CCWF.parent}:$PATH"; {line}', program="bash", code=code)

    def _start(self, kind, path, options):
        kit = open_kit(path, kind)
        address = load_settings(kit.directory, ServerSettings).bind if kind == "server" else kit.server
        assert str(address).startswith("127.0.0.1:"), "a test's daemons stay on loopback"
        self.daemons.append(Daemon(self._stack.enter_context(started(kind, path, *options, stdout=subprocess.DEVNULL))))
        self.daemons[-1].says("listens on" if kind == "server" else "is connected")

    def _ccwf(self, arguments, typed, code):
        """In this process, since importing the engine anew would cost more than most commands do."""
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
        try:
            result = CliRunner().invoke(main, arguments, typed, catch_exceptions=False)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        assert result.exit_code == code, result.output
        if arguments[0] == "submit":
            self._job = result.stdout.strip()


def _merged(old, new):
    """As text, so that the product reads the block as it is printed."""
    for key in re.findall(r"(?m)^\w+:", new):
        old = re.sub(rf"(?m)^{key}.*\n(?:[ -].*\n)*", "", old)
    return old + new
