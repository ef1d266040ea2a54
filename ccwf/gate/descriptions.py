"""What the record says of a daemon's message: its kind, its text, and this site's figures in it."""

import time
from collections.abc import Iterator
from typing import Any

from ..codec import encode
from ..protocol import messages, requests
from ..protocol.events import Notice, Warned
from ..protocol.messages import Answer, Commit, Died, Logs, Report, Up
from ..protocol.pieces import Piece
from ..tables.shapes import TableShape
from ..trust.credentials import SERVER
from ..workflow.records import Score
from .kinds import TO_SERVER, Kind, look_up
from .record import FORMAT, SentEntry, SentScore, digest_of

_PLAIN_WORDS: dict[type, str] = {  # for an owner, who does not know the classes; a request stands for its reply too
    messages.Joined: "the job's public keys",
    messages.Renewed: "the job's public keys, under its renewed certificate",
    messages.Answer: "an acknowledgement",
    messages.Copied: "that it holds a checkpoint's copy",
    messages.StateSaved: "that it has saved its ctx.state",
    messages.Paused: "that it is there, while the job waits for sites",
    messages.Closed: "that the job has stopped",
    Piece: "a part of it",
    TableShape: "how a table has its columns",
    requests.Present: "its release, max_jobs, waiting jobs, and whether it is drained",
    requests.Reconsider: "that waiting jobs be offered again, and whether it is drained",
    requests.Offer: "whether it takes a job, with the owner's reason if not",
    requests.ReadBundle: "for the job's code",
    requests.ReadCheckpoint: "for a checkpoint",
    requests.OpenStart: "the hash of a model that a job starts from",
    requests.ReadStart: "for the model that a job starts from",
    requests.Recall: "which models it has that the server has forgotten",
    requests.GetLog: "the end of the job's log",
    requests.GetMachine: "for sys_info",
    requests.Confirm: "which order it has accepted",
    requests.OpenModel: "the hash of a model's file",
}


def in_plain_words(message: object) -> str:
    return _PLAIN_WORDS.get(type(message), type(message).__name__)


def entry_for(sent: object, kind: Kind | None, to: str = SERVER, **fields: Any) -> SentEntry:
    """Return the entry of a message, request or reply that leaves now."""
    data = encode(sent)
    return SentEntry(
        format=FORMAT, time=time.time(), to=to, kind=str(kind), bytes=len(data), digest=digest_of(data), **fields
    )


def describe_control_message(message: Up, site: str) -> SentEntry:
    kind = look_up(TO_SERVER, message)
    match message:
        case Answer(error=str(error)):
            return entry_for(message, Kind.ERROR, about=error)
        case Answer() if message.data:
            return entry_for(message, Kind.MESSAGE, about="the reply to configure")
        case Report(status=status) if status.error is not None:
            return entry_for(message, Kind.ERROR, round=status.last_round, about=status.error)
        case Report(status=status):
            files = "".join(f", with the keyed digest of {name}" for name in message.files)
            return entry_for(message, kind, round=status.last_round, about=status.action + files)
        case Commit():
            return entry_for(message, kind, round=message.round, scores=own_scores(message, site))
        case Logs([*_, last] as values):
            logged = [(value.name, value.value, value.step) for value in values]
            return entry_for(message, kind, workflow=last.workflow, round=last.round, logged=logged)
        case Warned():
            subject = "" if message.site in (site, None) else f"{message.site}: "  # a round's leader warns of others
            about = subject + message.message
            return entry_for(message, kind, workflow=message.workflow, round=message.round, about=about)
        case Notice():
            return entry_for(message, kind, round=message.round, about=message.detail)
        case Died():
            return entry_for(message, kind, round=message.round, about=message.reason)
    return entry_for(message, kind, about=in_plain_words(message))


def own_scores(commit: Commit, site: str) -> list[SentScore]:
    """Return this site's figures in a commit. Those of other sites, which it only passes on, are in their records."""
    return [SentScore(score.examples, figures_of(score), of) for of, score in _scores_of(commit, site)]


def figures_of(score: Score) -> dict[str, float | None]:
    """A score's metrics, and the counts that go with them. A workflow's own `Score` may hold NumPy's numbers."""
    figures: dict[str, float | None] = {str(name): float(value) for name, value in score.metrics.items()}
    for name, part in score.pooled.items():
        if part.kind != "sum":
            figures[f"{name} ({'cases in its histogram' if part.histogram else 'count'})"] = part.count
    return figures


def _scores_of(commit: Commit, site: str) -> Iterator[tuple[str, Score]]:
    if (record := commit.record) is not None:
        if site in record.contributors:
            yield Kind.UPDATE, record.contributors[site]
        for scored in filter(None, (record.previous, record)):
            if site in scored.scores:
                yield Kind.SCORE, scored.scores[site]
    if commit.evaluations is not None:
        yield from commit.evaluations.scores.get(site, {}).items()
