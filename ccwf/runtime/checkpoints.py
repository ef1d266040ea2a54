"""A view's commits: each is written here and at a second site, beside the next round, and fetched from either."""

import asyncio
import itertools
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from msgspec import structs

from ..errors import Error, ProtocolError
from ..protocol.messages import CheckpointRef, Commit, Copied, View
from ..protocol.plan import Plan
from ..storage.checkpoint_file import CheckpointContents, contents_of, copy_of_checkpoint, read_checkpoint
from ..storage.receipts import KEY_BYTES
from ..storage.recovery_files import Point, RecoveryFiles
from ..tensors.average import Offload
from ..tensors.model import model_of, source_of
from ..tensors.snapshot_file import SnapshotFile
from ..trust.credentials import SERVER
from ..workflow.records import Checkpoint
from ..workflow.value_codec import from_bytes
from .activity import ActivityTracker
from .messenger import Messenger

# A workflow's own topics are reprs of tuples, so these never clash with them.
_COPY, _FETCH = "copy", "fetch"
log = logging.getLogger("ccwf.engine")


class Checkpoints:
    def __init__(
        self,
        view: View,
        plans: Sequence[Plan],
        post: Messenger,
        tracker: ActivityTracker,
        shelf: RecoveryFiles,
        offload: Offload,
        spawn: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._view, self._workflow, self._post, self._tracker = view.number, view.workflow, post, tracker
        self._shelf, self._offload, self._spawn = shelf, offload, spawn
        self._plans = plans
        self._recorded = -1
        self._changed = asyncio.Event()
        self._requests = itertools.count()
        self._read: dict[Point, SnapshotFile] = {}

    def on_recorded(self, round: int) -> None:
        self._recorded = round
        self._changed.set()

    async def recorded(self, round: int | None) -> None:
        while round is not None and self._recorded < round:
            self._changed.clear()
            await self._changed.wait()

    async def settled(self, round: int | None) -> None:
        """Wait until the server has recorded `round`, and say so in the site's reports."""
        with self._tracker.doing("wait", f"waiting for the checkpoint of round {round}"):
            await self.recorded(round)

    async def begin(self, commit: Commit, stored: SnapshotFile, second: str, emit: Callable[[Commit], None]) -> None:
        """Returns once the second site has been asked. The server is told when both files are on their disks."""
        stored = SnapshotFile(
            CheckpointContents(self._workflow, stored.body, os.urandom(KEY_BYTES)).encoded(), stored.models
        )
        await self._post.send([second] if second else [], _COPY, (commit.round, *_as_value(stored)), "a checkpoint")

        def check_and_write() -> bytes:
            if commit.has_model:
                stored.models[0].check_finite()
            return self._write(Point(self._view, commit.round), stored)

        async def write() -> None:
            digest = await self._offload(check_and_write)
            if second and (await self._post.take(f"{_COPY} {commit.round}", second))[1] != digest:
                raise Error(f"the copy of round {commit.round}'s checkpoint at {second} differs from the original")
            emit(structs.replace(commit, digest=digest, second=second))

        self._spawn(write())

    async def fetch(self, kept: CheckpointRef) -> Checkpoint:
        return await _checkpoint(kept, *await self._find(kept))

    async def fetch_own(self, kept: CheckpointRef) -> tuple[Checkpoint, CheckpointContents]:
        """One to go on from or to end with, which only this workflow can have committed."""
        body, models = await self._find(kept)
        contents = contents_of(body)
        if contents.workflow != self._workflow:
            raise ProtocolError("the server passed off a checkpoint of an earlier workflow as this one's")
        return await _checkpoint(kept, body, models), contents

    async def replace_lost_copies(self, view: View, emit: Callable[[Copied], None]) -> None:
        """`best` may be many rounds old, so without this it would be lost with its holders, one at a time."""
        for kept in dict.fromkeys(filter(None, (view.checkpoint, view.last, view.best))):
            heir = next((site for site in view.live if site not in kept.holders), None)
            if len(kept.holders) == 1 and heir == self._post.site:
                try:
                    stored = await _loaded(*await self._find(kept))
                    digest = await self._offload(self._write, Point(kept.view, kept.round), stored)
                except Error as error:  # the job may never need it
                    log.warning("%s", error)
                else:
                    del stored
                    if digest == kept.digest:
                        emit(Copied(kept.view, kept.round))

    async def _find(self, kept: CheckpointRef) -> tuple[bytes, Sequence[Any]]:
        """From this site's disk if it is there and whole, or else from the first holder that has it so."""
        site, faults = self._post.site, []
        if site in kept.holders:
            try:
                return _as_value(await self._open(kept.view, kept.round, kept.digest))
            except Error as error:
                log.warning("%s", error)
                faults.append(f"at {site} it is missing or damaged")
        others, reply_to = [holder for holder in kept.holders if holder != site], f"{_FETCH} {next(self._requests)}"
        request = (kept.view, kept.round, kept.digest, reply_to)
        await self._post.send(list(filter(self._post.reaches, others)), _FETCH, request, "a request")
        try:
            with self._tracker.doing("wait", f"waiting for {' or '.join(others)} to send round {kept.round}"):
                while len(faults) < len(kept.holders):
                    holder, found = await self._post.take(reply_to, None)
                    if holder in others and found is not None:
                        self._check_workflow(found[0], holder)
                        return found[0], found[1]
                    faults.append(f"at {holder} it is missing or damaged")
        finally:
            self._post.close(reply_to)
        reason = ", and ".join(faults) or "none of the sites that hold it can be reached"
        raise Error(f"no whole checkpoint of round {kept.round} is left: {reason}")

    async def serve_copies(self, allowed: frozenset[str]) -> None:
        await self._serve(_COPY, allowed, self._copy)

    async def serve_fetches(self, allowed: frozenset[str]) -> None:
        await self._serve(_FETCH, allowed, self._send)

    async def _serve(self, topic: str, allowed: frozenset[str], handle: Callable[..., Awaitable[None]]) -> None:
        while True:
            sender, request = await self._post.take(topic, None)
            if sender in allowed:
                await handle(sender, *request)
            del request  # so that no model stays in memory while this waits

    async def _copy(self, sender: str, round: int, body: bytes, models: Sequence[Any]) -> None:
        digest = await self._offload(self._write, Point(self._view, round), await _loaded(body, models))
        await self._post.send([sender], f"{_COPY} {round}", digest, "a digest")

    async def _send(self, sender: str, view: int, round: int, digest: bytes, reply_to: str) -> None:
        try:
            found = _as_value(await self._open(view, round, digest))
        except Error as error:
            log.warning("%s", error)
            found = None
        await self._post.send([sender], reply_to, found, "a checkpoint")

    async def _open(self, view: int, round: int, digest: bytes) -> SnapshotFile:
        if (point := Point(view, round)) not in self._read:
            stored = await self._offload(read_checkpoint, self._shelf.path(point), digest)
            self._check_workflow(stored.body, self._post.site)
            self._read[point] = stored
        return self._read[point]

    def _check_workflow(self, body: bytes, holder: str) -> None:
        """Both the site that hands a checkpoint over and the one that takes it check which workflow committed it."""
        workflow = contents_of(body).workflow
        if workflow > self._workflow:  # a later one never agreed to this one's readers or lack of sealing
            raise ProtocolError("the server asked in the name of a workflow for a checkpoint of a later one")
        if holder == SERVER and not self._plans[workflow].on_server:
            raise ProtocolError("the server handed over a checkpoint of a workflow that commits at the sites")

    def _write(self, point: Point, stored: SnapshotFile) -> bytes:
        """Returns the digest that the server knows it by."""
        return contents_of(stored.body).digest(self._shelf.write(point, stored))


async def _checkpoint(kept: CheckpointRef, body: bytes, models: Sequence[Any]) -> Checkpoint:
    return Checkpoint(kept.round, *await from_bytes(contents_of(body).body, [source_of(model) for model in models]))


def _as_value(stored: SnapshotFile) -> tuple[bytes, list[Any]]:
    return stored.body, [model_of(model) for model in stored.models]


async def _loaded(body: bytes, models: Sequence[Any]) -> SnapshotFile:
    return copy_of_checkpoint(body, [await source_of(model).load() for model in models])
