"""A view's checkpoints: committing them to two disks, and fetching them from whichever site still has them."""

import asyncio
import hashlib
import itertools
import os
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from msgspec import structs

from ..codec import encode
from ..errors import Error, ProtocolError
from ..logs import log
from ..protocol.messages import CheckpointRef, Commit, Copied, View
from ..protocol.plan import Plan
from ..storage.checkpoint_file import CheckpointContents, LocalNote, contents_of, copy_of_checkpoint, read_checkpoint
from ..storage.receipts import KEY_BYTES
from ..storage.recovery_files import Point, RecoveryFiles
from ..tensors.average import Offload
from ..tensors.model import model_of, source_of
from ..tensors.packed import Packed
from ..tensors.snapshot_file import SnapshotFile
from ..trust.credentials import SERVER
from ..workflow.controller_base import CommitRequest
from ..workflow.output_codec import pack_output
from ..workflow.records import Checkpoint, Evaluations, Round
from ..workflow.value_codec import from_bytes, to_bytes
from .activity import ActivityTracker
from .messenger import Messenger
from .shards.agreed_models import AgreedModels

# A workflow's own topics are reprs of tuples, so these never clash with them.
_COPY = "copy"
_FETCH = "fetch"


class Checkpoints:
    """This job process's part in one view's checkpoints: it commits, keeps copies for others, fetches and serves.

    A checkpoint is written at the site that commits it and at a second site, while the next round already runs. Only
    then is the server told, so every checkpoint in its ledger survives the loss of one site. A workflow that commits
    at the server has no second copy. A site that has made the checkpoint's models itself does not fetch them.
    """

    def __init__(
        self,
        view: View,
        plans: Sequence[Plan],
        *,
        messenger: Messenger,
        tracker: ActivityTracker,
        files: RecoveryFiles,
        agreed: AgreedModels,
        offload: Offload,
        local: tuple[str, ...],
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        emit: Callable[[Commit | Copied], None],
    ) -> None:
        """`local` has the patterns of the job's `weights.local`."""
        self._view = view
        self._local_note = LocalNote(local, view.line) if local else None
        self._plans = plans
        self._may_copy = plans[view.workflow].copies_checkpoints
        self._site = messenger.site
        self._messenger = messenger
        self._tracker = tracker
        self._files = files
        self.agreed = agreed
        self._offload = offload
        self._spawn = spawn
        self._emit = emit
        self.stopping = view.stopping
        """Whether the next commit of a model is made final."""
        self._recorded_round = -1
        self.has_committed_output = False
        self._recorded_changed = asyncio.Event()
        self._request_numbers = itertools.count()
        self._opened: dict[Point, SnapshotFile] = {}
        self._start: tuple[bytes, Sequence[Any]] = (b"", ())  # the body and models of the view's checkpoint

    @property
    def may_commit(self) -> bool:
        """Whether this side commits: the server if the workflow sets `aggregates_on_server`, and else the sites."""
        if self._plans[self._view.workflow].on_server:
            return self._site == SERVER
        return self._site != SERVER

    # Committing.

    async def commit(self, request: CommitRequest, *, averaged_here: bool) -> None:
        """Start to write the checkpoint of a request that has been checked, and return without waiting for the disks.

        A final commit never returns: the caller is cancelled when the server, having recorded it, ends the view.
        """
        plan = self._plans[self._view.workflow]
        body, sources = to_bytes((request.model, request.state), "the committed state")
        output = [] if request.output is None else [pack_output(plan.name, request.output)]
        split = self._messenger.known_parts.split_if_known
        models = [await split(await self._messenger.load(model_of(source))) for source in sources] + output
        await self.wait_for_commits()  # so that writing never falls more than one round behind
        would_go_on = not request.final and request.round + 1 < plan.start_round + plan.num_rounds
        trains = request.model is not None or (isinstance(request.record, Round) and bool(request.record.alone))
        stopped = self.stopping and trains and would_go_on
        commit = Commit(
            view=self._view.number,
            round=request.round,
            has_model=request.model is not None,
            has_output=bool(output),
            final=bool(request.final) or stopped,
            stopped=stopped,
            record=request.record if isinstance(request.record, Round) else None,
            evaluations=request.record if isinstance(request.record, Evaluations) else None,
            second=self._second_holder(request.record, averaged_here),
        )
        contents = CheckpointContents(self._view.workflow, body, os.urandom(KEY_BYTES), self._local_note, bool(output))
        snapshot = SnapshotFile(contents.encoded(), models)
        receivers = [commit.second] if commit.second else []
        digests = self.agreed.digests_of(models)
        self.agreed.note_checkpoint(Point(commit.view, commit.round), digests)
        copy = (commit.round, *_as_value(snapshot), digests)
        await self._messenger.send(receivers, _COPY, copy, "a checkpoint", checkpoint=True)
        self._spawn(self._write_and_report(commit, snapshot))
        self._messenger.note_commit(commit.round)
        self.has_committed_output |= commit.has_output
        if commit.final:
            with self._tracker.doing("wait", f"waiting for the checkpoint of round {commit.round}"):
                await asyncio.Event().wait()

    def _second_holder(self, record: Round | Evaluations, averaged_here: bool) -> str:
        """Choose the site for the checkpoint's second copy: a neighbour in the order of sites. The server has none.

        Work tends to pass on in that order. If this site has just averaged, the next site is likely to average the
        next round and be the busiest, so take the previous site. Otherwise take the next site, which is likely to
        download the model anyway. Pass over sites that were absent or gave no score in this round: they may be slow.
        """
        if self._site == SERVER or not self._may_copy or len(self._view.live) == 1:
            return ""
        live = self._view.live
        own = live.index(self._site)
        others = [*live[own + 1 :], *live[:own]]
        if averaged_here:
            others.reverse()
        if isinstance(record, Evaluations):
            return others[0]
        return min(others, key=lambda site: (site in record.absent, site not in record.scores))

    async def _write_and_report(self, commit: Commit, snapshot: SnapshotFile) -> None:
        """Write this site's copy, and tell the server of the commit once both copies are on their disks."""

        def check_and_write() -> bytes:
            if commit.has_model:
                snapshot.models[0].check_finite()
            return self._write(Point(commit.view, commit.round), snapshot)

        with self._tracker.writing(f"writing the checkpoint of round {commit.round}"):
            digest = await self._offload(check_and_write)
        if commit.second:
            await self._confirm_copy(commit, digest)
        self._emit(structs.replace(commit, digest=digest))

    async def _confirm_copy(self, commit: Commit, digest: bytes) -> None:
        _, digest_of_copy = await self._messenger.take(f"{_COPY} {commit.round}", commit.second)
        if digest_of_copy != digest:
            raise Error(f"the copy of round {commit.round}'s checkpoint at {commit.second} differs from the original")

    def on_recorded(self, round: int) -> None:
        """Take the server's word that it has recorded this view's commits up to `round`."""
        self._recorded_round = round
        self._recorded_changed.set()

    async def all_recorded(self) -> None:
        """Wait until the server has recorded the latest commit that this site has heard of by now."""
        round = self._messenger.latest_commit
        while round is not None and self._recorded_round < round:
            self._recorded_changed.clear()
            await self._recorded_changed.wait()

    async def wait_for_commits(self) -> None:
        """Wait as `all_recorded` does, and show the wait in the site's status reports."""
        with self._tracker.doing("wait", f"waiting for the checkpoint of round {self._messenger.latest_commit}"):
            await self.all_recorded()

    # Fetching.

    async def fetch(self, ref: CheckpointRef) -> Checkpoint:
        """Fetch a checkpoint of this workflow or of an earlier one."""
        return await _checkpoint(ref, *await self._find(ref))

    async def fetch_own(self, ref: CheckpointRef) -> tuple[Checkpoint, CheckpointContents]:
        """Fetch a checkpoint to resume from or to write as a result, which this workflow itself must have committed."""
        body, models = await self._find(ref)
        contents = contents_of(body)
        if contents.workflow != self._view.workflow:
            raise ProtocolError("the server passed off a checkpoint of an earlier workflow as this one's")
        if ref == self._view.checkpoint:
            self._start = (body, models)
        return await _checkpoint(ref, body, models), contents

    async def fetch_output(self, ref: CheckpointRef, workflow: int) -> tuple[Packed, CheckpointContents]:
        """Fetch the output of the workflow with that index, and none of the checkpoint's large models."""
        body, models = await self._find(ref)
        contents = contents_of(body)
        if contents.workflow != workflow or not contents.has_output:
            raise ProtocolError("the server passed off another checkpoint as a workflow's output")
        return await self._messenger.load(models[-1]), contents

    async def digest_of_start(self) -> bytes:
        """The SHA-256 of the checkpoint that this site was in fact given to resume from, whatever the view calls it."""
        body, models = self._start
        digest = hashlib.sha256(encode(body))
        for model in models:
            for name, array in sorted((await self._messenger.load(model)).views().items()):
                digest.update(encode((name, array.dtype.name, array.shape)))
                await self._offload(digest.update, array.reshape(-1).view("u1"))
        return digest.digest()

    async def replace_lost_copies(self) -> None:
        """Copy here each checkpoint that has one holder left, if this is the first live site that does not hold it.

        The best model may be many rounds old. Without new copies it would be lost with its holders, one at a time.
        """
        view = self._view
        for ref in view.checkpoints() if self._may_copy else ():
            new_holder = next((site for site in view.live if site not in ref.holders), None)
            if len(ref.holders) == 1 and new_holder == self._site:
                try:
                    digest = await self._write_copy(Point(ref.view, ref.round), *await self._find(ref))
                except Error as error:  # no reason to fail, since the job may never need this checkpoint
                    log.warning("%s", error)
                else:
                    if digest == ref.digest:
                        self._emit(Copied(ref.view, ref.round))

    async def _find(self, ref: CheckpointRef) -> tuple[bytes, Sequence[Any]]:
        """Return a checkpoint's body and models: from this site's disk, or else from the first holder to send them."""
        faults = []
        if self._site in ref.holders:
            try:
                return _as_value(await self._open(ref.view, ref.round, ref.digest))
            except Error as error:
                log.warning("%s", error)
                faults.append(f"at {self._site} it is missing or damaged")
        others = [holder for holder in ref.holders if holder != self._site]
        reply_to = f"{_FETCH} {next(self._request_numbers)}"
        request = (ref.view, ref.round, ref.digest, reply_to)
        await self._messenger.send(list(filter(self._messenger.reaches, others)), _FETCH, request, "a request")
        try:
            with self._tracker.doing("wait", f"waiting for {' or '.join(others)} to send round {ref.round}"):
                while len(faults) < len(ref.holders):
                    holder, found = await self._messenger.take(reply_to, None)
                    if holder in others and found is not None:
                        self._check_workflow(found[0], holder)
                        return found[0], self.agreed.own_where_possible(found[1], found[2])
                    faults.append(f"at {holder} it is missing or damaged")
        finally:
            self._messenger.close(reply_to)
        reason = ", and ".join(faults) or "none of the sites that hold it can be reached"
        raise Error(f"no whole checkpoint of round {ref.round} is left: {reason}")

    # Serving the view's sites.

    async def serve_copies(self) -> None:
        """Write the second copies that other sites send, until cancelled."""
        await self._serve(_COPY, self._on_copy)

    async def serve_fetches(self) -> None:
        """Send checkpoints to the sites that ask for them, until cancelled."""
        if self._may_copy:
            await self._serve(_FETCH, self._on_fetch)

    async def _serve(self, topic: str, handle: Callable[..., Awaitable[None]]) -> None:
        while True:
            sender, request = await self._messenger.take(topic, None)
            if sender in self._view.members:
                await handle(sender, *request)
            del request  # so that no model stays in memory while this loop waits

    async def _on_copy(
        self, sender: str, round: int, body: bytes, models: Sequence[Any], digests: Sequence[bytes | None]
    ) -> None:
        point = Point(self._view.number, round)
        self.agreed.note_checkpoint(point, digests)
        digest = await self._write_copy(point, body, self.agreed.own_where_possible(models, digests))
        await self._messenger.send([sender], f"{_COPY} {round}", digest, "a digest")

    async def _on_fetch(self, sender: str, view: int, round: int, digest: bytes, reply_to: str) -> None:
        try:
            found = (*_as_value(await self._open(view, round, digest)), self.agreed.digests_at(Point(view, round)))
        except Error as error:
            log.warning("%s", error)
            found = None
        await self._messenger.send([sender], reply_to, found, "a checkpoint", checkpoint=found is not None)

    # The files.

    async def _open(self, view: int, round: int, digest: bytes) -> SnapshotFile:
        point = Point(view, round)
        if point not in self._opened:
            snapshot = await self._offload(read_checkpoint, self._files.path(point), digest)
            self._check_workflow(snapshot.body, self._site)
            models = [await self._messenger.known_parts.from_file(model) for model in snapshot.models]
            self._opened[point] = snapshot._replace(models=models)
        return self._opened[point]

    def _check_workflow(self, body: bytes, holder: str) -> None:
        """Refuse a checkpoint that this view may not have from `holder`. Its sender and its receiver both check.

        A checkpoint of a later workflow is refused because a hostile server could replay an earlier workflow, which
        may have other participants or `private_p2p: false`, to get that model sent to the wrong sites or in the clear.
        """
        workflow = contents_of(body).workflow
        if workflow > self._view.workflow:
            raise ProtocolError("the server asked in the name of a workflow for a checkpoint of a later one")
        if holder == SERVER and not self._plans[workflow].on_server:
            raise ProtocolError("the server handed over a checkpoint of a workflow that commits at the sites")

    async def _write_copy(self, point: Point, body: bytes, models: Sequence[Any]) -> bytes:
        """Download another holder's checkpoint and write it here. Returns its digest."""
        snapshot = copy_of_checkpoint(body, [await source_of(model).load() for model in models])
        with self._tracker.writing(f"writing a copy of the checkpoint of round {point.round}"):
            digest: bytes = await self._offload(self._write, point, snapshot)
        return digest

    def _write(self, point: Point, snapshot: SnapshotFile) -> bytes:
        """Write a checkpoint's file, and return the keyed digest by which the server knows it."""
        return contents_of(snapshot.body).digest(self._files.write(point, snapshot))


async def _checkpoint(ref: CheckpointRef, body: bytes, models: Sequence[Any]) -> Checkpoint:
    contents = contents_of(body)
    sources = [source_of(model) for model in (models[:-1] if contents.has_output else models)]
    return Checkpoint(ref.round, *await from_bytes(contents.body, sources))


def _as_value(snapshot: SnapshotFile) -> tuple[bytes, list[Any]]:
    """A checkpoint's file as a value that `Messenger` can send."""
    return snapshot.body, [model_of(model) for model in snapshot.models]
