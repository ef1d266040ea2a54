"""The messages of `ClientSideController.sum`. The first participant, the adder, leads three exchanges with each site:

    ready:   the latest slot that the site has released  ->  plan:   the round, and whether the slot is a repeat
    stored:  its input is in its outbox                  ->  go:     so are those of all others
    input:   that input, masked                          ->  total:  the sum

A repeat skips the second exchange. So a sum has either every site's old input or every site's new one, and a site that
has released its input is never left waiting for others that have lost theirs. The adder is not trusted with any of
this. By lying it can make a sum fail or come out wrong, but not make a site release two inputs to one slot.
"""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...errors import Error, ProtocolError, SiteError, shareable
from ...protocol.plan import Plan
from ...tensors.arrays import Array
from ...tensors.average import Offload
from ..activity import ActivityTracker
from ..checkpoints import Checkpoints
from ..messenger import Messenger
from .exact_encoding import ExactEncoding, checked_arrays
from .outbox import Outbox, StoredInput, is_released
from .pads import MIN_MASKED, Pads, Seeds
from .rings import Vector
from .slots import Slot, SumHistory, pad_context

MAX_SUMS = 1000  # in one round, each of which has a file in the outbox
MAX_LABEL = 1000  # characters


class SumPlan(NamedTuple):
    """The adder's word on the next sum. Each site checks the label and the arrays against its own."""

    round: int
    is_repeat: bool
    label: str
    encoding: ExactEncoding


class Summer:
    """One site's part in a workflow's sums, for the length of one view."""

    def __init__(
        self,
        job: str,
        plan: Plan,
        rounds: range,
        *,
        messenger: Messenger,
        tracker: ActivityTracker,
        checkpoints: Checkpoints,
        outbox: Outbox,
        offload: Offload,
        sealed: bool,
        on_round: Callable[[int], object],
    ) -> None:
        """`rounds` were not committed when the view began. `on_round` is told the round of each sum."""
        self._job = job
        self._plan = plan
        self._rounds = rounds
        self._messenger = messenger
        self._tracker = tracker
        self._checkpoints = checkpoints
        self._outbox = outbox
        self._offload = offload
        self._on_round = on_round
        self._cohort = plan.participants
        self._adder = plan.participants[0]
        self._is_adder = messenger.site == self._adder
        self._masks = sealed and len(self._cohort) >= MIN_MASKED
        self._pads: Pads | None = None
        self._history: SumHistory | None = None
        self._labels: set[str] = set()  # of the present round
        self._count = 0  # of this view's sums, which keeps their messages apart
        self._turn = asyncio.Lock()

    async def sum(self, label: str, given: Mapping[str, Any]) -> dict[str, Array]:
        if self._plan.min_clients:
            raise Error("sum needs all participants, so its workflow cannot have min_clients")
        if len(label) > MAX_LABEL:
            raise Error(f"the label of a sum has at most {MAX_LABEL:,} characters")
        arrays = checked_arrays(given, len(self._cohort))
        async with self._turn:
            self._count += 1
            totals = await self._sum(label, arrays)
        return {name: totals[name] for name in arrays}

    async def _sum(self, label: str, arrays: dict[str, Array]) -> dict[str, Array]:
        encoding = ExactEncoding.of(arrays)
        journal = await self._offload(self._outbox.journal, self._cohort)
        if self._masks and self._pads is None:
            with self._tracker.doing("wait", "waiting for the other sites to begin a sum"):
                self._pads = await Seeds(self._messenger, "sum seeds", journal.id).pads(self._cohort)
        if self._history is None:
            first = Slot(self._plan.index, self._rounds.start, 0)
            self._history = SumHistory(self._job, self._cohort, first, await self._checkpoints.digest_of_start())
        history = self._history

        plan = await self._agree(history, journal.released, label, encoding)
        self._enter(history, plan)
        slot, context = history.take_slot((label, encoding))
        # The round before must be safe first. If it were run again, this input would belong to a state that is gone.
        await self._checkpoints.wait_for_commits()

        if not plan.is_repeat:
            vector = await self._offload(encoding.encode, arrays)
            await self._offload(self._outbox.store, slot, StoredInput(context, history.origin, vector))
            await self._wait_until_all_have_stored()
        await self._release(slot, context, encoding)
        if self._is_adder:
            await self._add_up(encoding)
        _, total = await self._take_vector("total", self._adder, encoding)
        history.add_result(hashlib.sha256(total.data).digest())
        totals: dict[str, Array] = await self._offload(encoding.decode, total)
        return totals

    async def _agree(self, history: SumHistory, released: Slot | None, label: str, encoding: ExactEncoding) -> SumPlan:
        """Settle which sum this is. Only the site that has committed may know of a commit, but its message tells."""
        await self._send("ready", released)
        if self._is_adder:
            latest = [await self._take("ready", site, Slot | None) for site in self._cohort]
            round = self._first_open_round()
            slot = max(history.next_slot, Slot(self._plan.index, round, 0))
            is_repeat = any(is_released(slot, other) for other in latest)
            await self._send("plan", SumPlan(round, is_repeat, label, encoding), to_all=True)
        plan: SumPlan = await self._take("plan", self._adder, SumPlan)
        _check_same_sum(plan, label, encoding, self._adder)
        return plan

    def _first_open_round(self) -> int:
        commit = self._messenger.latest_commit
        return self._rounds.start if commit is None else commit + 1

    def _enter(self, history: SumHistory, plan: SumPlan) -> None:
        """Go on to the plan's round, and use up its label there."""
        if not history.next_slot.round <= plan.round <= self._first_open_round():
            raise SiteError(self._adder, "it began a sum in a round that is over, or has not begun")
        if plan.round >= self._rounds.stop:
            raise Error("a sum belongs to a round that is not committed yet, and none is left")
        if plan.round > history.next_slot.round:
            self._labels.clear()
        history.enter_round(plan.round)
        self._on_round(plan.round)
        if plan.label in self._labels:
            problem = "has been used since the last commit. Give each sum of a round a label of its own"
            raise shareable(Error(f"the label {plan.label} {problem}"), f"the label of a sum {problem}")
        if len(self._labels) == MAX_SUMS:
            raise Error(f"a round has at most {MAX_SUMS:,} sums. Commit more often")
        self._labels.add(plan.label)

    async def _wait_until_all_have_stored(self) -> None:
        await self._send("stored", None)
        if self._is_adder:
            for site in self._cohort:
                await self._take("stored", site, None)
            await self._send("go", None, to_all=True)
        await self._take("go", self._adder, None)

    async def _release(self, slot: Slot, context: bytes, encoding: ExactEncoding) -> None:
        """Send the adder what the outbox has for the slot, and never anything else."""
        peers = self._pads.journals if self._pads else {}
        stored: StoredInput = await self._offload(self._outbox.release, slot, context, self._cohort, peers)
        bound_to = pad_context(stored.context, stored.origin)
        if self._pads:
            for ring, where in encoding.parts():
                await self._offload(self._pads.mask, stored.vector[where], ring, bound_to, where.start)
        await self._send_vector(self._input_step, bound_to, stored.vector)

    async def _add_up(self, encoding: ExactEncoding) -> None:
        """At the adder: fetch one input at a time, and send the total to all."""
        own_context, total = await self._take_vector(self._input_step, self._adder, encoding)
        for site in self._cohort[1:]:
            context, vector = await self._take_vector(self._input_step, site, encoding)
            if context != own_context:
                raise SiteError(site, f"it was given another checkpoint, round or earlier sum than {self._adder}")
            await self._offload(encoding.add, total, vector)
        await self._send_vector("total", own_context, total, to_all=True)

    @property
    def _input_step(self) -> str:
        """The site's record shows the topic, so that says whether the input was masked."""
        return "masked input" if self._masks else "unmasked input"

    async def _send(self, step: str, value: object, *, to_all: bool = False) -> None:
        to = self._cohort if to_all else [self._adder]
        await self._messenger.send(to, self._topic(step), msgspec.to_builtins(value), "a sum")

    async def _send_vector(self, step: str, context: bytes, vector: Vector, *, to_all: bool = False) -> None:
        to = self._cohort if to_all else [self._adder]
        await self._messenger.send(to, self._topic(step), (context, vector), "a sum", of_sum=True)

    async def _take(self, step: str, sender: str, kind: Any) -> Any:
        with self._tracker.doing("wait", f"waiting for {sender} in a sum"):
            _, value = await self._messenger.take(self._topic(step), sender)
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise ProtocolError(f"{sender} sent a malformed message in a sum") from None

    async def _take_vector(self, step: str, sender: str, encoding: ExactEncoding) -> tuple[bytes, Vector]:
        context, vector = await self._take(step, sender, tuple[bytes, Any])
        if not isinstance(vector, np.ndarray) or (vector.dtype, vector.shape) != (np.uint8, (encoding.nbytes,)):
            raise ProtocolError(f"{sender} sent numbers that do not fit the arrays of a sum")
        return context, vector

    def _topic(self, step: str) -> str:
        return f"sum {self._count}: {step}"  # no topic of a workflow can clash with it, since those are tuples


def _check_same_sum(plan: SumPlan, label: str, encoding: ExactEncoding, adder: str) -> None:
    if plan.label != label:
        rule = "All sites must make the same sums, in the same order"
        error = Error(f"the label of a sum is {label} here, and {plan.label} at {adder}. {rule}")
        raise shareable(error, f"the label of a sum is not the same here as at {adder}. {rule}")
    for own, other in zip_longest(encoding.arrays, plan.encoding.arrays, fillvalue="nothing more"):
        if own != other:
            error = Error(f"the sum {label} has {own} here, and {other} at {adder}")
            raise shareable(error, f"the arrays of a sum have other names, shapes or types here than at {adder}")
