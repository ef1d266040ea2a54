"""The check of how a site starts a job's code: its sandbox, its launcher or its other Python."""

from collections.abc import Iterator

from ...errors import ConfigError
from ...process.environment import with_environment
from ...sandbox.trial import try_site
from ..session import OwnerSession
from .verdict import Verdict


def check_executor(session: OwnerSession) -> Iterator[Verdict]:
    """Start Python as a job would, and see whether it can read the kit."""
    settings = session.settings()
    executor = settings.for_executor([session.state, session.kit.directory])
    subject = "launcher" if settings.launcher else "sandbox"
    try:
        exposed = try_site(executor, session.state, settings.data_paths, with_environment({}))
    except ConfigError as error:
        yield Verdict(subject if settings.confines else "python", "no job's code can be started", str(error))
        return
    if settings.python is not None:
        yield Verdict("python", f"{settings.python} has this release of ccwf")
    if not settings.confines:
        yield Verdict(subject, "there is none, so a job's code can read the kit and reach the network")
    elif exposed:
        fix = "Have the launcher show only {code}, {work} and {data}, and neither the kit nor the home folder."
        yield Verdict(subject, f"a job's code can read {exposed[0]}", fix)
    else:
        yield Verdict(subject, "a job's code starts, and cannot read the kit")
