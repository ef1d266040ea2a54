"""The console's answers as text. All that comes from jobs, sites and the server is escaped here."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from ...console.tables import table
from ...console.text import label, printable
from ...report.text import counted, duration
from ..jobs import waiting

Facts: TypeAlias = Mapping[str, Any]
"""A job, site, machine or link as the plain values that `Admin` returns."""
_UNKNOWN = "unknown; see its log"
_WITHHELD = "withheld by its policy (share_packages)"
SHORT_ID = 8  # characters of a job's id in a table
_MINUTE = "%Y-%m-%d %H:%M"


def why(job: Facts) -> str:
    """What a job waits for, or why it ended early."""
    if error := job["error"]:
        round = None if error["round"] is None else f"round {error['round']}"
        place = ", ".join(filter(None, [error["workflow"], round, error["site"] and f"at {error['site']}"]))
        outcome = "aborted" if job["status"].endswith("ABORTED") else "failed"
        return f"{outcome}{f' ({place})' if place else ''}: {error['message']}"
    reasons = job["waiting_for"] or job["delayed_by"]
    return waiting(reasons) if reasons else ""


def status(job: Facts) -> str:
    return f"{job['status']} (simulated)" if job["simulated"] else str(job["status"])


def job_list(jobs: Sequence[Facts]) -> str:
    rows = [
        (job["job_id"][:SHORT_ID], job["job_name"], status(job), when(job["submit_time"], _MINUTE), _span(job))
        for job in jobs
    ]
    notes = [
        f"{job['job_id'][:SHORT_ID]} {label(note, 300 if job['status'] != 'SUBMITTED' else 1000)}"
        for job in jobs
        if (note := ", and ".join(filter(None, [_running(job), why(job)])))
    ]
    return _blocks(table(["job", "name", "status", "submitted", "took"], rows), "\n".join(notes))


def job_details(job: Facts) -> str:
    facts = {
        "job": job["job_id"],
        "name": job["job_name"],
        "status": status(job),
        "reason": why(job),
        "progress": _progress(job),
        "sites": ("simulated: " if job["simulated"] else "") + ", ".join(job["sites"]),
        "submitter": f"{job['submitter']} ({job['submitter_org'] or 'no org'})",
        "submitted": when(job["submit_time"]),
        "took": _span(job),
        "resumed": job["attempt"] and counted(job["attempt"], "time"),
        "bundle": job["bundle"],
    }
    return table(["", ""], [row for row in facts.items() if row[1]])


def server_status(info: Facts) -> str:
    connected = sum(site["state"] == "connected" for site in info["sites"])
    line = (
        f"Server {label(info['server'], 255)} runs ccwf {label(info['version'])}, since {when(info['start_time'])}. "
        f"Sites {'simulated' if info['simulated'] else 'connected'}: {connected} of {len(info['sites'])}."
    )
    return _blocks(line, job_list(info["jobs"]) if info["jobs"] else "No job is queued or running.")


def site_status(sites: Sequence[Facts]) -> str:
    """A row for each site, or for each of its running jobs, and notes on the sites that need attention."""
    rows: list[Sequence[object]] = []
    notes = []
    for site in sites:
        work: list[Sequence[object]] = [
            (job["job_id"][:SHORT_ID], job["round"], job["action"], _ago(job["seconds_since_report"]))
            for job in site["jobs"]
        ]
        state = f"{site['state']}, drained" if site["drained"] else site["state"]
        rows += [(site["name"], site["org"] or None, state, *job) for job in work or [(None,) * 4]]
        notes += _whereabouts(site)
        if site["drained"]:
            notes.append(f"{label(site['name'], 255)} takes no new jobs until its owner gives undrain.")
        if site["state"].startswith("needs"):
            notes.append(label(f"{site['name']} runs ccwf {site['version']}, and {site['state']}.", 400))
        if (expires := site["certificate_expires"]) < time.time() + 30 * 86400:
            notes.append(f"The certificate of {label(site['name'], 255)} is valid until {when(expires, _MINUTE)}.")
    return _blocks(table(["site", "org", "state", "job", "round", "action", "last report"], rows), "\n".join(notes))


def _whereabouts(site: Facts) -> list[str]:
    """Notes on a site that is away, and on further daemons with its kit."""
    name = site["name"]
    notes = []
    if since := site["away_since"]:
        notes.append(f"{name} has been away since {when(since)}, for {duration(max(0, time.time() - since))}.")
    elif site["state"] == "not connected":
        notes.append(f"{name} has no connection on record.")
    for address in site["standbys"]:
        first = f"is kept out while the one at {site['address']} is there" if site["address"] else "is about to enter"
        notes.append(f"{name} has a second daemon, at {address}, which {first}.")
    return [label(note, 400) for note in notes]


def machines(found: Mapping[str, Facts]) -> str:
    def size(value: object) -> str | None:
        return f"{value / 2**30:,.1f} GiB" if isinstance(value, int | float) else None

    keys = ("ccwf", "python", "system", "cpus", "load")
    sizes = ("memory_available", "disk_free")
    rows = [(name, *map(facts.get, keys), *(size(facts.get(key)) for key in sizes)) for name, facts in found.items()]
    if not rows:
        return ""
    overview = table(["machine", *keys, "free memory", "free disk"], rows)
    detailed = {name: facts for name, facts in found.items() if "packages" in facts}
    return _blocks(overview, _gpus(detailed), _packages(detailed)) if detailed else overview


def _gpus(found: Mapping[str, Facts]) -> str:
    listed = {name: [_UNKNOWN] if facts["gpus"] is None else facts["gpus"] for name, facts in found.items()}
    return table(["machine", "GPU"], [(name, gpu) for name, gpus in listed.items() for gpu in gpus or ["none"]])


def _packages(found: Mapping[str, Facts]) -> str:
    """A row for each version of a package, so that the table stays narrow and shows where machines differ."""
    known = {name: facts["packages"] for name, facts in found.items() if isinstance(facts["packages"], dict)}
    holders: dict[tuple[str, str], list[str]] = {}
    for machine, packages in known.items():
        for package in packages.items():
            holders.setdefault(package, []).append(machine)
    rows = [
        (name, version, "all" if len(machines) == len(found) else ", ".join(machines))
        for (name, version), machines in sorted(holders.items(), key=lambda item: item[0][0].casefold())
    ]
    rows += [
        (_UNKNOWN if facts["packages"] is None else _WITHHELD, "", machine)
        for machine, facts in found.items()
        if machine not in known
    ]
    return table(["package", "version", "machines"], rows)


def links(found: Sequence[Facts]) -> str:
    def row(link: Facts) -> Sequence[object]:
        latency = link["latency"] and f"{link['latency'] * 1000:,.1f} ms"
        speed = link["throughput"] and f"{link['throughput'] / 1e6:,.1f} MB/s"
        return link["from"], link["to"], link["route"], latency, speed

    return table(["from", "to", "route", "latency", "throughput"], map(row, found))


def audit(entries: Sequence[Facts]) -> str:
    keys = ("who", "action", "target", "outcome")
    return table(["time", *keys], [(when(entry["time"]), *(entry[key] or None for key in keys)) for entry in entries])


def log_entries(text: str) -> list[dict[str, Any]]:
    """The entries of a log. A line that is no JSON object, as when a crash cut it short, becomes an entry's `event`."""

    def entry(line: str) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(line), dict):
                return parsed
        return {"event": line}

    return [entry(line) for line in text.split("\n") if line]


def logs(found: Mapping[str, Sequence[Facts]]) -> str:
    """Machines' logs, merged in order of time. A line names the machine that was asked, whatever its entry claims."""

    def line(name: str, entry: Facts) -> tuple[str, str]:
        known = ("timestamp", "level", "event", "site", "job")
        stamp = str(entry.get("timestamp", ""))
        fields = "".join(f" {key}={value}" for key, value in entry.items() if key not in known)
        start = f"{label(stamp[:19], 19)}{'Z' if stamp else ''} {label(name, 255)} {label(str(entry.get('level', '')))}"
        return stamp, f"{start.strip()}: " + printable(f"{entry.get('event', '')}{fields}")

    lines = [line(name, entry) for name, entries in found.items() for entry in entries]
    return "\n".join(text for _, text in sorted(lines, key=lambda pair: pair[0]))


def _blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def _progress(job: Facts) -> str:
    return (job["workflow"] or "") + ("" if job["round"] is None else f", after round {job['round']}")


def _running(job: Facts) -> str:
    return f"is in {_progress(job)}" if job["workflow"] and not job["end_time"] else ""


def _span(job: Facts) -> str | None:
    return None if job["duration"] is None else duration(job["duration"])


def _ago(seconds: float | None) -> str:
    return "none yet" if seconds is None else f"{duration(seconds)} ago"


def when(timestamp: float | None, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    """A time in UTC, as logs and reports give it."""
    with suppress(OverflowError, ValueError, OSError):
        return "-" if timestamp is None else time.strftime(f"{form} UTC", time.gmtime(timestamp))
    return "-"
