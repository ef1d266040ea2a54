"""What a site's owner says about the executor's process, and the folders that one such process is given."""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct


class ExecutorSettings(Struct, frozen=True, kw_only=True):
    """The keys of a site's settings.yaml that say how a job's code is started. All paths are absolute."""

    sandbox: bool = False
    launcher: tuple[str, ...] = ()
    """Words to put before the command. They may hold `{code}`, `{work}` and `{data}`."""
    python: str | None = None
    """The interpreter, if it is not the daemon's."""
    environment: tuple[str, ...] = ()
    """The sandbox's variables, each as `NAME=value`, or as `NAME` for the daemon's value."""
    read_only: tuple[str, ...] = ()
    """What the sandbox shows besides the system, Python, the job's code and its data."""
    private: tuple[str, ...] = ()
    """The site's kit and state folder. A job's code sees only what is named within them, such as its data."""
    secret: tuple[str, ...] = ()
    """What no setting can show: the keys, the records of jobs, and the daemon's sockets, wherever they really lie."""

    @property
    def confines(self) -> bool:
        """Whether the owner means to keep a job's code from the site's keys."""
        return self.sandbox or bool(self.launcher)

    @property
    def is_plain(self) -> bool:
        """Whether the job's code runs as the daemon's own Python would."""
        return not self.confines and self.python is None


class JobFolders(NamedTuple):
    """All that one process is to see of a site's files."""

    code: Path
    work: Path
    """The only one that it may write to."""
    data: Path | None = None

    @staticmethod
    def data_path(setting: str | None) -> Path | None:
        """The path in a value of `data:`. A URL has none."""
        return None if setting is None or "://" in setting else Path(setting)
