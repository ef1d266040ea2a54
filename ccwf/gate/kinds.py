"""What kind of thing each message is that leaves a site. The gate lets nothing pass that is not listed here."""

from enum import StrEnum

from ..errors import Error
from ..protocol import events, messages, pieces, requests
from ..tables.shapes import TableShape


class Kind(StrEnum):
    """A kind of thing that leaves a site. The record stores these words, so they keep their spelling."""

    UPDATE = "update"
    """A model that training has produced, with its count of examples and its metrics."""
    MASKED_UPDATE = "masked update"
    """A shard of an update under masks, which only the sum of all sites' shards removes."""
    MODEL = "model"
    """Any other model or arrays, such as a round's average or this site's own model."""
    CHECKPOINT = "checkpoint"
    MASKED_INPUT = "masked input"
    """This site's input to a sum, under masks."""
    SUM = "sum"
    """The total of all sites' inputs to a sum, or this site's input where nothing is masked."""
    SCORE = "score"
    """Counts of examples and metrics, without a model."""
    MESSAGE = "message"
    """Plain values from one half of a workflow to another."""
    ROUND_RECORD = "round record"
    """A round's entry in the job's result, with every site's counts and metrics."""
    LOGGED = "logged values"
    TABLE_SHAPE = "table shape"
    WARNING = "warning"
    ERROR = "error"
    STATUS = "status"
    """What the site is doing or has done, and its public keys."""
    LOG = "log"
    DOWNLOAD = "download"
    RECEIPT = "receipt"
    """The hash of a model's file, with which a download begins."""
    FILE = "file"
    """A file that the job has written with `ctx.output`, or the list of those."""
    MACHINE = "machine facts"
    REQUEST = "request"


HOLD_NOTHING_OF_A_JOB = frozenset({Kind.MACHINE, Kind.REQUEST})
"""These still leave when the record cannot be written, so that the site can connect and show that its disk is full."""

TO_SERVER: dict[type, Kind] = {
    messages.Joined: Kind.STATUS,
    messages.Renewed: Kind.STATUS,
    messages.Planned: Kind.STATUS,
    messages.Answer: Kind.STATUS,  # a MESSAGE if it has the reply to `configure`, and an ERROR if it has one
    messages.Report: Kind.STATUS,  # an ERROR if it has one
    messages.Copied: Kind.STATUS,
    messages.StateSaved: Kind.STATUS,
    messages.Paused: Kind.STATUS,
    messages.Closed: Kind.STATUS,
    messages.Commit: Kind.ROUND_RECORD,
    pieces.Piece: Kind.ROUND_RECORD,
    messages.Logs: Kind.LOGGED,
    TableShape: Kind.TABLE_SHAPE,
    events.Notice: Kind.WARNING,
    events.Warned: Kind.WARNING,
    messages.Died: Kind.ERROR,
}
"""The control messages of a job."""

ASKED: dict[type, Kind] = {
    requests.Present: Kind.REQUEST,
    requests.Reconsider: Kind.REQUEST,
    requests.ReadBundle: Kind.REQUEST,
    requests.ReadCheckpoint: Kind.REQUEST,
    requests.OpenStart: Kind.REQUEST,
    requests.ReadStart: Kind.REQUEST,
}
"""The requests that a site makes."""

REPLY_TO: dict[type, Kind | None] = {
    requests.GetLog: Kind.LOG,
    requests.GetMachine: Kind.MACHINE,
    requests.Confirm: Kind.STATUS,
    requests.OpenModel: Kind.RECEIPT,
    requests.ReadModel: Kind.DOWNLOAD,
    requests.ReadFile: Kind.FILE,
    requests.ReadCheckpoint: Kind.CHECKPOINT,
    requests.OpenStart: Kind.RECEIPT,
    requests.ReadStart: Kind.DOWNLOAD,
    requests.Offer: Kind.STATUS,
    requests.Recall: Kind.STATUS,
    requests.Withdraw: None,
    requests.Shutdown: None,
    requests.SaveModel: None,
    requests.Forget: None,
}
"""The reply to each request that a site answers. None is an empty one, and a refusal is an ERROR."""


def look_up(table: dict[type, Kind] | dict[type, Kind | None], message: object) -> Kind | None:
    """Return the message's kind in one of the tables above. Raises an Error if it is not listed there."""
    if type(message) not in table:
        raise Error(f"the site's gate does not know {type(message).__name__}, and so does not let it pass")
    return table[type(message)]


def kind_between_peers(
    *, checkpoint: bool, of_sum: bool, masked: bool, updates: bool, arrays: bool, scores: bool
) -> Kind:
    """Return the kind of a message to another job process, which is that of the most telling thing in it."""
    if checkpoint:
        return Kind.CHECKPOINT
    if of_sum:
        return Kind.MASKED_INPUT if masked else Kind.SUM
    if updates:
        return Kind.MASKED_UPDATE if masked else Kind.UPDATE
    if arrays:
        return Kind.MODEL
    return Kind.SCORE if scores else Kind.MESSAGE
