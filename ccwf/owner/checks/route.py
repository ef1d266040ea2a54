"""The checks of a site's way to the server, and of whether its daemon runs."""

from collections.abc import Iterator

from ...errors import Error
from ...kit.server_route import try_route
from ...site.approval.signals import wake_daemon
from ..session import OwnerSession
from .verdict import Verdict


def check_server(session: OwnerSession) -> Iterator[Verdict]:
    """Greet the server with this site's keys, by the route that the daemon takes."""
    try:
        route = try_route(session.kit, session.settings().server or session.kit.server)
    except Error as error:
        fix = "See to that cause, or correct `server` in settings.yaml. This console's proxy must be the daemon's."
        yield Verdict("server", str(error).rstrip("."), fix)
    else:
        yield Verdict("server", f"{route} answers, and admits this site")


def check_daemon(session: OwnerSession) -> Iterator[Verdict]:
    """A daemon that does not run is no fault, since the checks are also for the time before its first start."""
    found = "it is running" if wake_daemon(session.state) else "it is not running; 'ccwf site' starts it"
    drained = session.jobs.approvals.decisions.is_drained()
    yield Verdict("daemon", f"{found}. The site is drained, until undrain" if drained else found)
