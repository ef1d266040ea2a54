"""The arguments that several commands take: jobs, sites and machines, with what Tab offers for them."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from ...errors import Error, NotAuthorized, Unreachable
from ...protocol import requests as r
from ...trust.credentials import SERVER
from .session import AdminSession

T = TypeVar("T")
COMPLETION_PATIENCE = 2.0  # seconds for which Tab waits for the server
_ID_LENGTH = 36


def job_ids(context: click.Context, parameter: click.Parameter, beginning: str) -> list[CompletionItem]:
    found = _ask_briefly(context.obj, r.ListJobs("", beginning[:_ID_LENGTH], limit=50))
    return [CompletionItem(job.job_id, help=f"{job.job_name} {job.status}") for job in found or ()]


def site_names(context: click.Context, parameter: click.Parameter, beginning: str) -> list[CompletionItem]:
    overview = _ask_briefly(context.obj, r.GetOverview())
    return [CompletionItem(site.name, help=site.state) for site in overview.sites] if overview else []


def machine_names(context: click.Context, parameter: click.Parameter, beginning: str) -> list[CompletionItem]:
    return [*map(CompletionItem, (SERVER, "client", "all")), *site_names(context, parameter, beginning)]


job_argument = click.argument("job", shell_complete=job_ids)
jobs_argument = click.argument("job_ids", nargs=-1, required=True, metavar="JOB...", shell_complete=job_ids)
optional_job_argument = click.argument("job", required=False, shell_complete=job_ids)
site_argument = click.argument("site", shell_complete=site_names)
sites_argument = click.argument("sites", nargs=-1, metavar="[SITE]...", shell_complete=site_names)
machines_argument = click.argument(
    "machines", nargs=-1, metavar="[server|client|all|SITE]...", shell_complete=machine_names
)
set_option = click.option(
    "--set",
    "flags",
    metavar="K=V",
    multiple=True,
    help="Change a param, job.seed, job.sites, job.stateless, job.wait_for_sites, job.secure or WORKFLOW.ARG.",
)


def ask_machines(
    session: AdminSession, words: Sequence[str], sites: Sequence[str], ask: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """Call `ask` for each machine that `words` name. Return the answers, and why some machines gave none.

    `client` stands for all `sites`, and `all` for the server too. A site that gives no answer fails the command only
    if it was named itself.
    """
    if words[0] == "client" and words[1:]:  # "client north" names a site, as it does in check_status and shutdown
        words = words[1:]
    groups = {"all": [SERVER, *sites], "client": sites}
    names: list[str] = []
    for word in words:
        names += groups[word] if word in groups and word not in sites else [word]
    answers = {}
    unavailable = {}
    for name in dict.fromkeys(names):
        try:
            answers[name] = ask(name)
        except (NotAuthorized, Unreachable) as error:
            if name in words or name == SERVER:
                raise
            unavailable[name] = str(error)
            session.output.note(str(error))
    return answers, unavailable


def _ask_briefly(session: AdminSession, request: r.FromAdmin) -> Any:
    """The server's reply, or None if it gives none soon."""
    try:
        return session.connection.ask(request, until=time.monotonic() + COMPLETION_PATIENCE)
    except (Error, TimeoutError):
        return None
