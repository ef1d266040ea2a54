"""The gate between a job process and its peers, whether the route is the relay, a direct lane or a pool's memory."""

import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..errors import Error
from ..execution.calls import Task
from ..protocol.policy import SiteRules
from ..tensors.frozen.split_model import FrozenPart, Split
from ..tensors.packed import ComputedBytes, Packed, Source
from ..trust.credentials import SERVER
from ..wire.mailbox import Position
from ..wire.peers import Peers
from ..workflow.records import Score
from ..workflow.value_codec import EncodedValue
from .descriptions import figures_of
from .kinds import Kind, kind_between_peers
from .private_jobs import refuse_in_private_job
from .record import FORMAT, SentEntry, SentRecord, SentScore, digest_of
from .rules import check_sent_to_server, refuse_histograms


class Outgoing(NamedTuple):
    """A message for other job processes, and what the record says of it."""

    topic: str
    value: EncodedValue
    position: Position
    workflow: str
    round: int | None
    checkpoint: bool
    of_sum: bool
    """Whether its arrays are an input to a sum, or the total."""
    masked: bool
    """Whether they are under masks."""
    secure: bool
    """Whether it is of a secure job, and goes to another process."""
    private: bool
    """Whether it is of a private job."""

    @property
    def kind(self) -> Kind:
        value = self.value
        return kind_between_peers(
            checkpoint=self.checkpoint,
            of_sum=self.of_sum,
            masked=self.masked,
            updates=value.has_updates,
            arrays=not all(map(_only_names_frozen_part, value.models)),
            scores=any(score.refused is None for _, score in value.scores),
        )


class PeerGate:
    """The one sender of a job process's messages and models. It enforces `server_aggregation`, and records them.

    Without a `record`, as at the server and in most simulations, it only enforces.
    """

    def __init__(self, peers: Peers, rules: SiteRules, record: SentRecord | None, job: str) -> None:
        self._peers = peers
        self._rules = rules
        self.keeps_record = record is not None
        self._add = None if record is None else partial(record.add, job)
        self._digests: weakref.WeakKeyDictionary[Packed, str] = weakref.WeakKeyDictionary()

    def send(self, to: Sequence[str], message: Outgoing) -> None:
        """Queue the message for each site. Raises an Error if it may not leave, or cannot be recorded."""
        value = message.value
        if message.secure and (value.scores or (value.has_updates and not message.masked)):
            raise Error("a secure job lets no score leave a site, and no update without masks")
        if message.private:
            refuse_in_private_job(Kind.SCORE if value.scores and not value.has_updates else message.kind)
        if SERVER in to:
            refuse_histograms(score for _, score in value.scores)
        if value.models and SERVER in to:
            check_sent_to_server(self._rules)
        for site in to:
            witness = None if self._add is None else _Delivery(self._add, self._digest_of, site, message)
            self._peers.send(site, message.topic, value.body, value.models, message.position, witness)

    def _digest_of(self, model: Source) -> str:
        """Hash a model once, however many sites fetch it. One that is not held in memory gets no digest."""
        if not isinstance(model, Packed) or isinstance(model, ComputedBytes):
            return ""
        if model not in self._digests:
            self._digests[model] = digest_of(model.data.data)
        return self._digests[model]


class _Delivery:
    """The `Witness` of one message to one site, which writes its entries.

    A large model leaves only if the peer fetches it. So it gets an entry of its own, before its first chunk goes. This
    object lasts as long as the offer of such a model, and so must not keep the message's other models in memory.
    """

    def __init__(
        self, add: Callable[[SentEntry], None], digest: Callable[[Source], str], to: str, message: Outgoing
    ) -> None:
        value = message.value
        self._add = add
        self._digest = digest
        self._to = to
        self._topic = message.topic
        self._workflow = message.workflow
        self._round = message.round
        self._scores = value.scores
        self._kind = message.kind
        self._recorded_but_unsent: weakref.WeakKeyDictionary[Source, int] = weakref.WeakKeyDictionary()

    def before_message(self, data: bytes) -> None:
        several = len(self._scores) > 1
        scores = [
            SentScore(int(score.examples), figures_of(score), of=path if several else _task_of(score))
            for path, score in self._scores
            if score.refused is None
        ]
        refusals = [score.refused for _, score in self._scores if score.refused is not None]
        about = "; ".join([self._topic, *dict.fromkeys(refusals)])
        self._write(self._kind, bytes=len(data), digest=digest_of(data), about=about, scores=scores)

    def before_chunk(self, model: Source, length: int) -> None:
        unsent = self._recorded_but_unsent.get(model)
        is_frozen = isinstance(model, FrozenPart)
        about = f"the {'frozen tensors' if is_frozen else 'tensors'} of {self._topic}"
        kind = Kind.MODEL if is_frozen and self._kind in (Kind.SCORE, Kind.MESSAGE) else self._kind
        if unsent is None:
            unsent = model.layout.nbytes
            self._write(kind, bytes=unsent, count=0, digest=self._digest(model), about=about)
        if length > unsent:
            self._write(kind, bytes=length - unsent, count=0, about=f"part of {about}, again")
        self._recorded_but_unsent[model] = max(unsent - length, 0)

    def _write(self, kind: Kind, **fields: Any) -> None:
        self._add(
            SentEntry(
                format=FORMAT,
                time=time.time(),
                to=self._to,
                kind=kind,
                workflow=self._workflow,
                round=self._round,
                **fields,
            )
        )


def _only_names_frozen_part(model: Source) -> bool:
    """Whether the model has no numbers of its own, as in a description. Its frozen part leaves only if fetched."""
    return isinstance(model, Split) and not model.changing.layout.tensors


def _task_of(score: Score) -> str:
    """Tell the figures of training from a score, also where they travel without their model, as in `cyclic`."""
    return Kind.UPDATE if Task.TRAIN in score.seconds else ""
