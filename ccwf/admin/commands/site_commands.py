"""The commands about the sites and the server themselves."""

from functools import partial

import click

from ...console.commands import command
from ...console.text import printable
from ...errors import Error, listing
from ...protocol.requests import Overview, SiteInfo
from ...trust.certificates import Root
from ...trust.credentials import SERVER
from ...trust.roles import require
from .. import jobs
from ..submit import require_known
from . import render
from .parameters import ask_machines, machines_argument, site_argument, sites_argument
from .session import AdminSession


def greet(session: AdminSession) -> None:
    """Tell the person at the prompt who they are to the server, and how many sites are there."""
    sites = jobs.overview(session.connection).sites
    connected = sum(site.state == "connected" for site in sites)
    name = session.kit.identity.name
    session.output.note(f"Connected as {name}. Sites connected: {connected} of {len(sites)}. Type ? for help.")


@command
@click.argument("kind", type=click.Choice(["server", "client"]), required=False)
@sites_argument
def check_status(session: AdminSession, kind: str | None, sites: tuple[str, ...]) -> None:
    """Show open jobs, and each site's round, action and last report."""
    if sites:
        require_known(sites, jobs.overview(session.connection).sites)
    info = session.admin.get_system_info()
    chosen = [site for site in info["sites"] if site["name"] in sites or not sites]
    if kind == "client":
        session.output.answer(chosen, render.site_status(chosen))
    else:
        session.output.answer(info, f"{render.server_status(info)}\n\n{render.site_status(chosen)}")


@command
@sites_argument
def check_links(session: AdminSession, sites: tuple[str, ...]) -> int:
    """Measure route, latency and throughput between sites."""
    links = session.admin.check_links(sites)
    session.output.answer(links, render.links(links))
    return 1 if any(link["route"] == "none" for link in links) else 0


@command
@machines_argument
@click.option("-d", "detailed", is_flag=True, help="List GPUs and packages too.")
def sys_info(session: AdminSession, machines: tuple[str, ...], detailed: bool) -> None:
    """Show versions, load, memory and disk, by default of all machines."""
    sites = [site.name for site in _with_daemons(jobs.overview(session.connection))]
    ask = partial(session.admin.get_machine_info, detailed=detailed)
    found, unavailable = ask_machines(session, machines or ("all",), sites, ask)
    session.output.answer({"machines": found, "unavailable": unavailable}, render.machines(found))


@command
@site_argument
def disable_client(session: AdminSession, site: str) -> None:
    """Cut a site off until it is enabled again."""
    session.admin.disable_client(site)
    session.output.answer({"site": site, "disabled": True}, printable(f"Disabled {site}."))


@command
@site_argument
def enable_client(session: AdminSession, site: str) -> None:
    """Let a disabled site connect again."""
    session.admin.enable_client(site)
    session.output.answer({"site": site, "disabled": False}, printable(f"Enabled {site}."))


@command
@click.argument("kind", type=click.Choice(["server", "client", "all"]))
@sites_argument
def shutdown(session: AdminSession, kind: str, sites: tuple[str, ...]) -> None:
    """Stop daemons. Only their owners can start them again."""
    if bool(sites) != (kind == "client"):
        raise click.UsageError("write 'shutdown server', 'shutdown client SITE...' or 'shutdown all'.")
    overview = jobs.overview(session.connection)
    if kind == "all" or (sites == ("all",) and all(site.name != "all" for site in overview.sites)):
        # The role is checked here first, or an org_admin would stop their own sites before the server refuses the rest.
        identity = session.kit.identity
        admin, _ = Root(identity.root).identify(identity.certificate, expired_ok=True)
        require(admin, "govern")
        sites = tuple(site.name for site in _with_daemons(overview) if site.state == "connected")
    require_known(sites, overview.sites)
    names = list(dict.fromkeys(sites))
    if kind != "client":
        names.append(SERVER)
    session.output.confirm(f"Stop {listing(names)}?")
    for done, name in enumerate(names):
        try:
            session.admin.shutdown(name)
        except Error as error:
            if not done:
                raise
            raise type(error)(f"{error} Stopped so far: {listing(names[:done])}.") from None
    stopped = listing(names) or "nothing: no site is connected"
    session.output.answer({"stopped": names}, printable(f"Stopped {stopped}."))


def _with_daemons(overview: Overview) -> list[SiteInfo]:
    """The sites that have a daemon and a machine of their own, as simulated sites do not."""
    return [] if overview.simulated else overview.sites
