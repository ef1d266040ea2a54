"""The console's commands. Each gives one answer, and returns an exit code if that is not 0."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from ..console.text import printable
from ..errors import ConfigError, Error, NotAuthorized, Unreachable, listing, suggest
from ..protocol.events import Status, Warned
from ..protocol.results import MODELS
from ..report.recorder import document_of
from ..report.result import FILE_NAME, REPORT_NAME, model_files
from ..report.terminal.summary import is_simulated, warning_lines
from ..trust.certificates import Root
from ..trust.credentials import SERVER
from ..trust.roles import require
from . import jobs
from . import render as views
from .arguments import as_path
from .console_session import SIMULATED, ConsoleSession
from .download import download
from .submit import require_known

T = TypeVar("T")
COMMANDS: dict[str, click.Command] = {}
ALIASES = {"?": "help", "exit": "bye", "quit": "bye"}

# Completion goes by an argument's name: job, folder, sites, machines or command.
_job = click.argument("job")
_sites = click.argument("sites", nargs=-1, metavar="[SITE]...")
_machines = click.argument("machines", nargs=-1, metavar="[server|client|all|SITE]...")


class Bye(Exception):
    pass


def command(function: Callable[..., int | None]) -> click.Command:
    name = function.__name__.removesuffix("_")
    COMMANDS[name] = made = click.command(name, add_help_option=False)(click.pass_obj(function))
    made.options_metavar = "[OPTIONS]" if any(isinstance(param, click.Option) for param in made.params) else ""
    return made


def look_up(name: str) -> click.Command:
    if found := COMMANDS.get(ALIASES.get(name, name)):
        return found
    raise ConfigError(f"there is no command {name!r}.{suggest(name, COMMANDS) or ' Type help for a list.'}")


@command
@click.argument("folder")
@click.option(
    "--set",
    "flags",
    metavar="K=V",
    multiple=True,
    help="Change a param, job.seed, job.sites, job.stateless or WORKFLOW.ARG.",
)
def submit_job(session: ConsoleSession, folder: str, flags: tuple[str, ...]) -> None:
    """Check, sign and upload a job folder."""
    _queued(session, session.submit(folder, flags), "Submitted")


@command
@click.argument("job", required=False)
@click.option("-n", "name", metavar="NAME", help="Only jobs whose name begins with NAME.")
@click.option("-d", "detailed", is_flag=True, help="Show all that is known of each.")
@click.option("-r", "reverse", is_flag=True, help="Newest first.")
@click.option("-m", "limit", metavar="MAX", type=click.IntRange(0), help="Only the newest MAX.")
def list_jobs(
    session: ConsoleSession, job: str | None, name: str | None, detailed: bool, reverse: bool, limit: int
) -> None:
    """List jobs, with what they wait for or why they failed."""
    found = session.admin.list_jobs(True, limit, job, name, reverse)
    text = "\n\n".join(map(views.job_details, found)) if detailed else views.job_list(found)
    session.answer(found, text if found else "No jobs.")


@command
@_job
def get_job_meta(session: ConsoleSession, job: str) -> None:
    """Show all that is known of a job."""
    session.answer(meta := session.admin.get_job_meta(job), views.job_details(meta))


@command
@_job
def watch_job(session: ConsoleSession, job: str) -> int:
    """Show a job's progress to its end. Ctrl-C leaves it running."""
    return 0 if session.watch(job, sys.stdout) else 1


@command
@_job
def abort_job(session: ConsoleSession, job: str) -> None:
    """End a queued or running job. It can be resumed."""
    session.admin.abort_job(job := jobs.find(session.link, job).job_id)
    meta = session.admin.get_job_meta(job)
    value = {"job_id": job, "status": meta["status"]} | _if_simulated(meta["simulated"])
    session.answer(value, f"Job {job} is {views.status(meta)}.")


@command
@_job
def resume_job(session: ConsoleSession, job: str) -> None:
    """Go on with a failed or aborted job from its last commit."""
    _queued(session, session.admin.resume_job(job), "Resumed")


@command
@_job
def clone_job(session: ConsoleSession, job: str) -> None:
    """Submit a job's code and settings again, as a new job."""
    _queued(session, session.admin.clone_job(job), "Submitted")


@command
@_job
def delete_job(session: ConsoleSession, job: str) -> None:
    """Remove a finished job and its checkpoints. Sites keep its models."""
    info = jobs.find(session.link, job)
    _confirm(session, f"Delete job {info.job_id} ({info.job_name})?")
    session.admin.delete_job(info.job_id)
    session.answer({"job_id": info.job_id}, f"Deleted job {info.job_id}.")


@command
@_job
@click.argument("folder", metavar="[DIR]", required=False)
def download_job(session: ConsoleSession, job: str, folder: str | None) -> int:
    """Fetch a job's result and its latest models. DIR defaults to its id."""
    downloaded = download(session.link, job, None if folder is None else as_path("DIR", folder))
    result = downloaded.result
    missing = downloaded.missing
    fetched = [which for which in MODELS if all(gap.which != which for gap in missing)]
    models = {which: str(paths[0]) for which in fetched if (paths := model_files(result, which))}
    path = f"{result.directory}/{FILE_NAME}"
    lines = [SIMULATED] if is_simulated(result) else []
    lines.append(f"Result: {path}")
    if (report := Path(path).with_name(REPORT_NAME)).exists():
        lines.append(f"Report: {report}")
    lines += (f"{which.title()} model: {file}" for which, file in models.items())
    if result.status != Status.COMPLETED and models:
        rounds = " and ".join(f"the {which} model is of round {result.models[which]['round']}" for which in models)
        lines.append(f"The job is {result.status}: {rounds}.")
    if not any(result.models.values()):
        why = "no site was told to keep one" if result.status == Status.COMPLETED else f"it is {result.status}"
        lines.append(f"The job has no model: {why}.")
    value = {"job_id": result.job_id, "status": result.status, "result": path, "models": models}
    value |= _if_simulated(is_simulated(result))
    session.answer(value | {"missing": {gap.which: str(gap) for gap in missing}}, "\n".join(map(printable, lines)))
    for note in downloaded.notes():
        session.note(note)
    return 0 if all(gap.by_policy for gap in missing) else 1


@command
@_job
@_machines
def get_job_log(session: ConsoleSession, job: str, machines: tuple[str, ...]) -> None:
    """Show the end of a job's log, by default the server's."""
    logs, gaps = _logs(session, session.admin.get_job_meta(job), machines or (SERVER,))
    session.answer({"logs": logs, "unavailable": gaps}, views.logs(logs) or "Nothing is logged.")


@command
@click.argument("job", required=False)
@_machines
def show_errors(session: ConsoleSession, job: str | None, machines: tuple[str, ...]) -> None:
    """Show a job's failure, warnings and logged errors, or list failed jobs."""
    if job is None:
        failed = [meta for meta in session.admin.list_jobs(True, 100) if meta["error"]]
        session.answer(failed, views.job_list(failed) if failed else "None of the newest 100 jobs has failed.")
        return
    logs, gaps = _logs(session, meta := session.admin.get_job_meta(job), machines or ("all",))
    logs = {name: [e for e in log if e.get("level") in ("warning", "error", "critical")] for name, log in logs.items()}
    events = jobs.events_so_far(session.link, meta["job_id"])
    warnings = document_of(event for event in events if isinstance(event, Warned))["warnings"]
    lines = [
        printable(f"Job {meta['job_id']} {views.why(meta)}") if meta["error"] else "",
        *(f"warning: {line}" for line in warning_lines(warnings)),
        views.logs(logs),
    ]
    value = {
        "job_id": meta["job_id"],
        "failure": meta["error"],
        "warnings": warnings,
        "logs": logs,
        "unavailable": gaps,
    }
    session.answer(value, "\n".join(filter(None, lines)) or "No errors.")


@command
@click.argument("kind", type=click.Choice(["server", "client"]), required=False)
@_sites
def check_status(session: ConsoleSession, kind: str | None, sites: tuple[str, ...]) -> None:
    """Show open jobs, and each site's round, action and last report."""
    if sites:
        require_known(sites, jobs.overview(session.link).sites)
    info = session.admin.get_system_info()
    chosen = [site for site in info["sites"] if site["name"] in sites or not sites]
    if kind == "client":
        session.answer(chosen, views.site_status(chosen))
    else:
        session.answer(info, f"{views.server_status(info)}\n\n{views.site_status(chosen)}")


@command
@_sites
def check_links(session: ConsoleSession, sites: tuple[str, ...]) -> int:
    """Measure route, latency and throughput between sites."""
    session.answer(found := session.admin.check_links(sites), views.links(found))
    return int(any(link["route"] == "none" for link in found))


@command
@_machines
def sys_info(session: ConsoleSession, machines: tuple[str, ...]) -> None:
    """Show versions, load, memory and disk, by default of all machines."""
    server = jobs.overview(session.link)
    sites = [] if server.simulated else [site.name for site in server.sites]
    found, gaps = _ask_each(session, machines or ("all",), sites, session.admin.get_machine_info)
    session.answer({"machines": found, "unavailable": gaps}, views.machines(found))


@command
@click.option("-m", "limit", metavar="MAX", type=click.IntRange(0, 10_000), default=100, help="[default: 100]")
def show_audit(session: ConsoleSession, limit: int) -> None:
    """Show the newest entries of the server's audit trail."""
    session.answer(entries := session.admin.get_audit_trail(limit), views.audit(entries))


@command
@click.argument("sites", metavar="SITE")
def disable_client(session: ConsoleSession, sites: str) -> None:
    """Cut a site off until it is enabled again."""
    session.admin.disable_client(sites)
    session.answer({"site": sites, "disabled": True}, printable(f"Disabled {sites}."))


@command
@click.argument("sites", metavar="SITE")
def enable_client(session: ConsoleSession, sites: str) -> None:
    """Let a disabled site connect again."""
    session.admin.enable_client(sites)
    session.answer({"site": sites, "disabled": False}, printable(f"Enabled {sites}."))


@command
@click.argument("kind", type=click.Choice(["server", "client", "all"]))
@_sites
def shutdown(session: ConsoleSession, kind: str, sites: tuple[str, ...]) -> None:
    """Stop daemons. Only their owners can start them again."""
    if bool(sites) != (kind == "client"):
        raise click.UsageError("write 'shutdown server', 'shutdown client SITE...' or 'shutdown all'.")
    server, identity = jobs.overview(session.link), session.kit.identity
    known = server.sites
    if kind == "all" or (sites == ("all",) and all(site.name != "all" for site in known)):
        # Checked ahead, or an org_admin would stop their own sites before the server refuses the rest.
        require(Root(identity.root).identify(identity.certificate, expired_ok=True)[0], "govern")
        sites = tuple(site.name for site in known if site.state == "connected" and not server.simulated)
    require_known(sites, known)
    names = [*dict.fromkeys(sites), *([] if kind == "client" else [SERVER])]
    _confirm(session, f"Stop {listing(names)}?")
    for done, name in enumerate(names):
        try:
            session.admin.shutdown(name)
        except Error as error:
            if not done:
                raise
            raise type(error)(f"{error} Stopped so far: {listing(names[:done])}.") from None
    session.answer({"stopped": names}, printable(f"Stopped {listing(names) or 'nothing: no site is connected'}."))


@command
@click.argument("command", required=False)
def help_(session: ConsoleSession, command: str | None) -> None:
    """List the commands, or explain one."""
    if command is None:
        found = {name: entry.help for name, entry in COMMANDS.items()}
        hint = "help COMMAND shows its arguments. For JOB, the beginning of a job's id will do."
        session.answer(found, f"{views.table(['', ''], found.items())}\n\n{hint}")
    else:
        entry = look_up(command)
        text = entry.get_help(click.Context(entry, info_name=entry.name))
        session.answer({entry.name: text}, text)


@command
def bye(session: ConsoleSession) -> None:
    """Leave the console."""
    session.answer({}, "")
    raise Bye


def _queued(session: ConsoleSession, job: str, verb: str) -> None:
    try:
        info = jobs.find(session.link, job)
    except Error:  # the id must reach the user all the same
        session.answer({"job_id": job, "waiting_for": {}}, f"{verb} job {job}")
        return
    text = f"{verb} job {job}{' on simulated sites' if info.simulated else ''}"
    text += f"; it {views.waiting(info.waiting_for)}." if info.waiting_for else ""
    session.answer({"job_id": job, "waiting_for": info.waiting_for} | _if_simulated(info.simulated), printable(text))


def _if_simulated(simulated: bool) -> dict[str, Any]:
    return {"simulated": True} if simulated else {}


def _confirm(session: ConsoleSession, question: str) -> None:
    if session.interactive and not click.confirm(printable(question), err=True):
        raise Error("nothing was done.")


def _logs(session: ConsoleSession, job: views.Facts, machines: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    return _ask_each(
        session, machines, job["sites"], lambda name: views.log_entries(session.admin.get_job_logs(job["job_id"], name))
    )


def _ask_each(
    session: ConsoleSession, words: Sequence[str], sites: Sequence[str], ask: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """The answers, and why there is none from some. Only a machine that was named fails the command."""
    if words[0] == "client" and words[1:]:  # NVFlare's way to name sites
        words = words[1:]
    groups = {word: group for word, group in (("all", [SERVER, *sites]), ("client", sites)) if word not in sites}
    found, gaps = {}, {}
    for name in dict.fromkeys(name for word in words for name in groups.get(word, [word])):
        try:
            found[name] = ask(name)
        except (NotAuthorized, Unreachable) as error:
            if name in words or name == SERVER:
                raise
            gaps[name] = str(error)
            session.note(str(error))
    return found, gaps
