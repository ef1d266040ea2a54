"""The command `check`, which tries all that a site needs and says what to fix."""

from dataclasses import asdict

from ...console.commands import command
from ...console.tables import table
from ...console.text import printable
from ..session import OwnerSession
from .executor import check_executor
from .machine import check_data, check_disk, check_gpus
from .policy import check_outputs_rule, check_privacy_rule, check_secure_rule
from .route import check_daemon, check_server
from .verdict import Check

CHECKS: tuple[Check, ...] = (
    check_daemon,
    check_server,
    check_data,
    check_disk,
    check_gpus,
    check_executor,
    check_secure_rule,
    check_privacy_rule,
    check_outputs_rule,
)


@command
def check(session: OwnerSession) -> int:
    """Try the route to the server, the data, the disk, the GPUs, the sandbox and the policy."""
    verdicts = [verdict for each in CHECKS for verdict in each(session)]
    lines = [table(["", "", ""], ([each.subject, "FAILED" if each.fix else "ok", each.found] for each in verdicts))]
    fixes = [printable(f"{each.subject}: {each.fix}") for each in verdicts if each.fix]
    if fixes:
        lines += ["", "To fix:", *fixes]
    session.output.answer([{**asdict(each), "ok": not each.fix} for each in verdicts], "\n".join(lines))
    return 1 if fixes else 0
