"""What a job's page shows above the report: where the job stands now. Its cost does not grow with the job."""

from collections.abc import Iterator

from ..admin.commands.render import when
from ..console.text import label
from ..errors import listing
from ..protocol.events import RoundFinished, Status
from ..report.html.markup import element
from ..report.terminal.rounds import round_metrics, round_name
from ..report.text import counted, duration
from .followed_job import LATEST, FollowedJob
from .markup import Row, command, joined, keyed_table, link, styled
from .overview import reason, status_badge
from .source import PageSource

_ACTIONS = 6  # that are listed, each with the sites that are at it


def job_head(source: PageSource, job: FollowedJob) -> str:
    info = job.state.info
    submitted = f"From {label(source.origin(info), 200)}, submitted {when(info.submit_time)}."
    pieces = [
        f"<nav>{link(label(source.title, 100), './')}</nav>",
        element("h1", label(info.job_name, 100)),
        f'<p data-key="status">{joined(status_badge(info), submitted)}</p>',
    ]
    if not info.status.finished:
        pieces += [*_now(job), *_latest(job)]
    rows: dict[str, Row] = {purpose: [purpose, command(line)] for purpose, line in source.commands(info)}
    if commands := keyed_table("commands", ["to", "run"], rows):
        pieces.append(f"<details><summary>Commands for this job</summary>{commands}</details>")
    lack = f"The figures and totals below do not have the last {counted(job.unreported_rounds, 'round')} yet."
    pieces.append(element("p", lack if job.unreported_rounds else "", "note behind"))  # always there, so nothing jumps
    return "".join(pieces)


def _now(job: FollowedJob) -> Iterator[str]:
    """The current round, the time left, and who holds the round up."""
    if workflow := job.workflow:
        done = job.rounds_done
        is_known = 0 < workflow.num_rounds >= done
        current = workflow.start_round + (min(done, workflow.num_rounds - 1) if is_known else done)
        text = f"{label(workflow.name)}: {round_name(workflow, current)}"
        if job.state.info.status == Status.RUNNING and (left := job.seconds_left()) is not None:
            text += f", about {duration(max(1, round(left)))} left"
        bar = f'<progress value="{done}" max="{workflow.num_rounds}"></progress>' * is_known
        yield f'<div class="progress">{element("p", text)}{bar}</div>'
    if waits := reason(job.state.info):
        yield element("p", f"It {waits}.", "outcome waits")
    working: dict[str, list[str]] = {}
    for active in sorted(job.activity, key=lambda active: (len(active.site), active.site)):
        if active.working and active.site not in job.state.info.delayed_by:
            working.setdefault(label(active.action, 80), []).append(label(active.site))
    if working or (job.activity and not waits):
        groups = [f"{listing(sites, 8)} ({action})" for action, sites in list(working.items())[:_ACTIONS]]
        yield element("p", f"This round waits for {'; '.join(groups)}." if groups else "No site is at work.")


def _latest(job: FollowedJob) -> Iterator[str]:
    # The report of a private job has no table of rounds, and not their times.
    numbers = [] if job.state.started._privacy else sorted(job.rounds, reverse=True)[:LATEST]
    rounds = {str(number): _round_row(job.rounds[number]) for number in numbers}
    yield keyed_table("rounds", ["round", "took", "trained longest", "absent", "metrics"], rounds)
    notices: dict[str, Row] = {
        f"{notice.time} {notice.kind} {notice.site}": [
            label(notice.kind.replace("_", " ")),
            styled(when(notice.time), "time"),
            label(notice.site or ""),
            label(notice.detail, 600),
        ]
        for notice in reversed(job.notices)
    }
    yield keyed_table("notices", ["latest events", "time", "site", "detail"], notices)


def _round_row(event: RoundFinished) -> Row:
    record = event.record
    seconds = {site: took for site, score in record.contributors.items() if (took := score.seconds.get("train", 0)) > 0}
    slowest = max(seconds, key=seconds.__getitem__, default=None)
    return [
        str(event.round),
        duration(event.seconds),
        slowest and f"{label(slowest)}, {duration(seconds[slowest])}",
        listing([*map(label, record.absent)], 3) if record.absent else None,
        round_metrics(record, limit=4),
    ]
