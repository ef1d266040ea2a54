"""The steps of a sum. The first participant, the adder, leads a workflow's sum in three exchanges with each site:

    ready:   the latest slot that the site has released  ->  plan:   the round, and whether the slot is a repeat
    stored:  its input is in its outbox                  ->  go:     so are those of all others
    input:   that input, masked                          ->  total:  the sum

A repeat skips the second exchange. So a sum has either every site's old input or every site's new one. It must, since
the pads depend on the checkpoint from which `run` began, and that differs between the views.

The engine's own sums need only the third exchange. Every site knows their round, and their inputs follow from a model
that the context names. So their pads are the same function of it in every view, and old inputs add up with new ones.

The adder is not trusted with any of this. By lying it can make a sum fail or come out wrong, but not make a site
release two inputs to one slot.
"""

import asyncio
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from ...errors import Error, SiteError, shareable
from ...protocol.messages import CheckpointRef
from ...protocol.plan import Plan
from ...storage.sum_journal import CohortEntry, Slot, SumJournal
from ...tensors.arrays import Array
from ...tensors.average import Offload
from ...tensors.frozen.content_digest import content_digest
from ...tensors.packed import Packed
from ..activity import ActivityTracker
from ..checkpoints import Checkpoints
from ..messenger import Messenger
from .exact_encoding import ExactEncoding, checked_arrays
from .outbox import Outbox, StoredInput, UpdateStamp, is_released
from .pads import MIN_MASKED, Pads, Seeds
from .private_input import PrivateInput
from .rings import Vector
from .slots import SumHistory, hash_of, pad_context
from .sum_messages import SumMessages

MAX_SUMS = 1000  # in one round, each of which has a file in the outbox
MAX_LABEL = 1000  # characters
SMALL = 2**14  # bytes of a vector that is worked on in the event loop, since a thread would take longer

NewInput: TypeAlias = Callable[[Slot], Awaitable[Vector]]
"""Makes a site's input to a workflow's sum. It is not called for a repeat."""


class SumPlan(NamedTuple):
    """The adder's word on a workflow's next sum. Each site checks the label and the arrays against its own."""

    round: int
    is_repeat: bool
    label: str
    encoding: ExactEncoding
    is_recalled: bool = False
    """Whether the sum takes no inputs, and its total is the one of the workflow's first round."""
    noise: tuple[float, ...] = ()
    """The clip and the rho of a private sum."""

    @property
    def description(self) -> tuple[object, ...]:
        """What gives the sum's inputs their meaning."""
        return (self.label, self.encoding, *self.noise)


class Summer:
    """One site's part in the sums of a workflow and of the engine, for the length of one view."""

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
        last: CheckpointRef | None,
        on_round: Callable[[int], object],
    ) -> None:
        """`rounds` were not committed when the view began, and `last` was the job's latest model then.

        `on_round` is told the round of each sum.
        """
        self._plan = plan
        self._last = last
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
        self._masks = sealed and len(self._cohort) >= MIN_MASKED and (plan.secure or plan.privacy is None)
        # The site's record shows the topic, so that says whether the input was masked.
        self._input_step = "masked input" if self._masks else "unmasked input"
        self._journal: SumJournal | None = None
        self._pads: Pads | None = None
        self._start: bytes | None = None  # the digest of the checkpoint that the view began with
        self._history = SumHistory(job, self._cohort, Slot(plan.index, rounds.start, 0))
        self._labels: set[str] = set()  # of the present round
        self._totals_ahead: list[tuple[bytes, Vector]] = []  # of private sums, with the names to keep them under
        self._numbers = itertools.count(1)
        self._turn = asyncio.Lock()

    async def note_model(self, model: Packed, round: int) -> bytes:
        """Make the pads of the next sums depend on a model that this site works with. Returns its digest."""
        digest: bytes = await self._compute(model.layout.nbytes, content_digest, model)
        self._history.add_model(round, digest)
        return digest

    # A workflow's sums.

    async def sum(self, label: str, given: Mapping[str, Any]) -> dict[str, Array]:
        arrays = checked_arrays(given, len(self._cohort))
        encoding = ExactEncoding.of(arrays)
        total = await self._total(label, encoding, lambda _: self._compute(encoding.nbytes, encoding.encode, arrays))
        return await self._decode(total, encoding, arrays)

    async def private_sum(self, label: str, own: PrivateInput, is_ahead: bool) -> dict[str, Array]:
        """`is_ahead` says that `run` has not read its rounds yet. The budget has no room to make such a sum anew."""
        if (cost := self._plan.privacy) is None:
            raise Error("a workflow that calls private_sum must declare its whole cost, in `privacy_cost`")

        async def paid_input(slot: Slot) -> Vector:
            # Only now is it plain that those sums were ahead of a loop, and not in one that counts its own rounds.
            while self._totals_ahead and not is_ahead and slot.round == self._plan.start_round:
                await self._offload(self._outbox.keep_total, self._plan.index, *self._totals_ahead.pop())
            await self._offload(self._outbox.pay, slot, own.terms.rho, cost.rho)
            return await own.vector()

        noise = (own.terms.clip, own.terms.rho)
        kept_as = hash_of("ahead", label, own.encoding, noise) if is_ahead else b""
        total = await self._total(label, own.encoding, paid_input, noise, kept_as)
        if is_ahead and self._is_adder and self._history.next_slot.round == self._plan.start_round:
            self._totals_ahead.append((kept_as, total))
        totals: dict[str, Array] = await self._compute(total.nbytes, own.decode, total)
        return totals

    async def _total(
        self,
        label: str,
        encoding: ExactEncoding,
        new_input: NewInput,
        noise: tuple[float, ...] = (),
        kept_as: bytes = b"",
    ) -> Vector:
        if len(label) > MAX_LABEL:
            raise Error(f"the label of a sum has at most {MAX_LABEL:,} characters")
        async with self._turn:
            messages = self._new_messages()
            plan = await self._agree(messages, SumPlan(0, False, label, encoding, noise=noise), kept_as)
            self._enter(plan.round, label)
            if plan.is_recalled:
                _, total = await messages.take_vector("total", self._adder, encoding.nbytes)
                self._history.add_earlier_result(hashlib.sha256(total.data).digest())
            else:
                total = await self._sum(messages, plan, new_input)
        return total

    async def _agree(self, messages: SumMessages, asked: SumPlan, kept_as: bytes) -> SumPlan:
        """Settle the round of the sum that the workflow has `asked` for, and whether it is a repeat.

        Only the site that has committed may know of a commit, but its message tells. A total that was `kept_as` that
        name is recalled even if the slot is free.
        """
        await messages.send("ready", (await self._begin()).released)
        if self._is_adder:
            latest = [await messages.take("ready", site, Slot | None) for site in self._cohort]
            slot = max(self._history.next_slot, Slot(self._plan.index, self._first_open_round(), 0))
            is_repeat = any(is_released(slot, other) for other in latest)
            name = hash_of(*asked.description) if is_repeat else kept_as
            recalled = await self._recall(slot, asked.description, name) if name else None
            own = asked._replace(round=slot.round, is_repeat=is_repeat, is_recalled=recalled is not None)
            await messages.send("plan", own, to_all=True)
            if recalled is not None:
                await messages.send_vector("total", b"", recalled, to_all=True)
        plan: SumPlan = await messages.take("plan", self._adder, SumPlan)
        _check_same_sum(plan, asked, self._adder)
        earliest = self._history.next_slot.round
        if not earliest <= plan.round <= max(earliest, self._first_open_round()):
            raise SiteError(self._adder, "it began a sum in a round that is over, or has not begun")
        return plan

    async def _recall(self, slot: Slot, description: tuple[object, ...], name: bytes) -> Vector | None:
        """At the adder: the first round's total of a sum that `run` makes ahead of its loop over the rounds.

        A recovery calls `run` anew, so such a sum then comes first in a later round, whose first slot has another.
        """
        if slot != Slot(self._plan.index, self._rounds.start, 0) or slot.round == self._plan.start_round:
            return None
        context = self._history.next_context(description)
        total: Vector | None = await self._offload(self._outbox.total_in_place_of, slot, context, name)
        return total

    async def _sum(self, messages: SumMessages, plan: SumPlan, new_input: NewInput) -> Vector:
        slot, context = self._history.take_slot(plan.description)
        # The round before must be safe first. If it were run again, this input would belong to a state that is gone.
        await self._checkpoints.wait_for_commits()
        if not plan.is_repeat:
            self._start = self._start or await self._checkpoints.digest_of_start()
            given = StoredInput(context, self._history.origin(self._start), await new_input(slot))
            await self._offload(self._outbox.store, slot, given)
            await self._wait_until_all_have_stored(messages)
        stored = await self._offload(self._outbox.release, slot, context, self._cohort_entry())
        first_rounds = [each.round for each in self._outbox.reopened if each.workflow == slot.workflow]
        may_be_recalled = slot.round in (self._plan.start_round, *first_rounds) and self._plan.num_rounds > 1
        keep_as = hash_of(*plan.description) if may_be_recalled else b""
        return await self._exchange(messages, stored, plan.encoding, keep_as)

    async def _wait_until_all_have_stored(self, messages: SumMessages) -> None:
        await messages.send("stored", None)
        if self._is_adder:
            for site in self._cohort:
                await messages.take("stored", site, None)
            await messages.send("go", None, to_all=True)
        await messages.take("go", self._adder, None)

    def _first_open_round(self) -> int:
        commit = self._messenger.latest_commit
        return self._rounds.start if commit is None else commit + 1

    # The engine's sums.

    async def engine_sum(self, name: str, given: Mapping[str, Any], round: int) -> dict[str, Array]:
        """Sum what the engine has computed from the models of `round` that have been noted."""
        totals, _ = await self.engine_sum_with_note(name, given, round, b"")
        return totals

    async def engine_sum_with_note(
        self, name: str, given: Mapping[str, Any], round: int, note: bytes
    ) -> tuple[dict[str, Array], bytes]:
        """As `engine_sum`. The `note` is stored with the input and not sent, and a repeat returns the stored one."""
        arrays = checked_arrays(given, len(self._cohort))
        encoding = ExactEncoding.of(arrays)
        async with self._turn:
            journal = await self._begin()
            origin = self._history.origin_of_engine_sum(round)
            slot, context = await self._take_engine_slot(name, round, encoding)
            if not is_released(slot, journal.released):
                vector = await self._compute(encoding.nbytes, encoding.encode, arrays)
                await self._offload(self._outbox.store, slot, StoredInput(context, origin, vector, note))
            stored = await self._offload(self._outbox.release, slot, context, self._cohort_entry())
            total = await self._exchange(self._new_messages(), stored, encoding)
        return await self._decode(total, encoding, arrays), stored.note

    async def next_slot_in(self, round: int) -> Slot:
        """Make ready for a sum of the engine in that round, and return the slot that it will have."""
        async with self._turn:
            await self._begin()
        return max(self._history.next_slot, Slot(self._plan.index, round, 0))

    async def sum_from_update(
        self, name: str, given: Mapping[str, Any], round: int, update: UpdateStamp, *, settings: object = None
    ) -> dict[str, Array]:
        """As `engine_sum`, for arrays that follow from a stored update and `settings`, and so need no file."""
        arrays = checked_arrays(given, len(self._cohort))
        encoding = ExactEncoding.of(arrays)
        async with self._turn:
            context = await self._release_from_update(name, round, (encoding, settings), update)
            vector = await self._compute(encoding.nbytes, encoding.encode, arrays)
            total = await self._exchange(self._new_messages(), StoredInput(context, b"", vector.copy()), encoding)
        return await self._decode(total, encoding, arrays)

    async def pads_for_update(
        self, name: str, description: bytes, round: int, update: UpdateStamp
    ) -> tuple[Pads | None, bytes]:
        """Release a slot whose input the caller computes from a stored update, masks and sends.

        Returns the pads, which are None where nothing is masked, and the context to use them with.
        """
        async with self._turn:
            context = await self._release_from_update(name, round, description, update)
        self._history.add_result(context, b"")
        return self._pads, pad_context(context, b"")

    async def refuse_for_good(self) -> None:
        """Note that a total was false, so that this site joins no more of the job's sums."""
        self._journal = None
        await self._offload(self._outbox.refuse_for_good)

    async def _release_from_update(self, name: str, round: int, description: object, update: UpdateStamp) -> bytes:
        await self._begin()
        slot, context = await self._take_engine_slot(name, round, description)
        await self._offload(self._outbox.release_from_update, slot, context, self._cohort_entry(), update)
        return context

    async def _take_engine_slot(self, name: str, round: int, description: object) -> tuple[Slot, bytes]:
        if round < max(self._history.next_slot.round, self._first_open_round()):
            raise Error(f"round {round} is over, so nothing more can be summed in it")
        self._enter(round, name)
        taken = self._history.take_slot((name, description, self._history.models_of_round()))
        await self._checkpoints.wait_for_commits()  # as for a workflow's sum
        return taken

    # Every sum.

    async def _begin(self) -> SumJournal:
        """Open the journal and exchange the seeds, if this is the view's first sum."""
        if self._plan.min_clients:
            raise Error("sum needs all participants, so its workflow cannot have min_clients")
        reopened = self._outbox.reopened
        if self._journal is None and self._plan.secure and reopened and reopened[-1].workflow < self._plan.index:
            await self._offload(self._outbox.require_new_start, self._last)
        journal: SumJournal = self._journal or await self._offload(self._outbox.journal, self._cohort)
        self._journal = journal
        # A private workflow needs the journals' ids even without masks: a site with a new one has forgotten its costs.
        if (self._masks or self._plan.privacy) and self._pads is None:
            with self._tracker.doing("wait", "waiting for the other sites to begin a sum"):
                self._pads = await Seeds(self._messenger, "sum seeds", journal.id).pads(self._cohort)
            # At once, or a first model that such a site has built anew would fail as a fault of this site.
            await self._offload(self._outbox.require_same_journals, self._pads.journals)
        return journal

    def _enter(self, round: int, label: str) -> None:
        """Go on to `round`, and use up the label there."""
        if round >= self._rounds.stop:
            raise Error("a sum belongs to a round that is not committed yet, and none is left")
        if round > self._history.next_slot.round:
            self._labels.clear()
        self._history.enter_round(round)
        self._on_round(round)
        if label in self._labels:
            problem = "has been used since the last commit. Give each sum of a round a label of its own"
            raise shareable(Error(f"the label {label} {problem}"), f"the label of a sum {problem}")
        if len(self._labels) == MAX_SUMS:
            raise Error(f"a round has at most {MAX_SUMS:,} sums. Commit more often")
        self._labels.add(label)

    async def _exchange(
        self, messages: SumMessages, own: StoredInput, encoding: ExactEncoding, keep_as: bytes = b""
    ) -> Vector:
        """Send the adder an input that the outbox has released, and return the total. The adder may keep that."""
        bound_to = pad_context(own.context, own.origin)
        if self._masks and self._pads:
            work = encoding.nbytes * len(self._cohort)
            for ring, where in encoding.parts():
                await self._compute(work, self._pads.mask, own.vector[where], ring, bound_to, where.start)
        await messages.send_vector(self._input_step, bound_to, own.vector, masked=self._masks)
        if self._is_adder:
            total = await self._add_up(messages, encoding)
            if keep_as:
                await self._offload(self._outbox.keep_total, self._plan.index, keep_as, total)
            await messages.send_vector("total", bound_to, total, to_all=True)
        _, total = await messages.take_vector("total", self._adder, encoding.nbytes)
        self._history.add_result(own.context, hashlib.sha256(total.data).digest())
        return total

    async def _add_up(self, messages: SumMessages, encoding: ExactEncoding) -> Vector:
        """At the adder: fetch one input at a time, and return their sum."""
        own_context, total = await messages.take_vector(self._input_step, self._adder, encoding.nbytes)
        for site in self._cohort[1:]:
            context, vector = await messages.take_vector(self._input_step, site, encoding.nbytes)
            if context != own_context:
                raise SiteError(site, f"it was given another model, checkpoint, round or sum than {self._adder}")
            await self._compute(encoding.nbytes, encoding.add, total, vector)
        return total

    async def _decode(self, total: Vector, encoding: ExactEncoding, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Return the totals in the order of `arrays`."""
        totals = await self._compute(encoding.nbytes, encoding.decode, total)
        return {name: totals[name] for name in arrays}

    async def _compute(self, size: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that works on `size` bytes, in a thread unless they are few."""
        return function(*arguments) if size <= SMALL else await self._offload(function, *arguments)

    def _new_messages(self) -> SumMessages:
        return SumMessages(self._messenger, self._tracker, self._cohort, next(self._numbers))

    def _cohort_entry(self) -> CohortEntry:
        return CohortEntry(self._cohort, dict(self._pads.journals) if self._pads else {})


def _check_same_sum(plan: SumPlan, asked: SumPlan, adder: str) -> None:
    label = asked.label
    if plan.label != label:
        rule = "All sites must make the same sums, in the same order"
        error = Error(f"the label of a sum is {label} here, and {plan.label} at {adder}. {rule}")
        raise shareable(error, f"the label of a sum is not the same here as at {adder}. {rule}")
    for own, other in zip_longest(asked.encoding.arrays, plan.encoding.arrays, fillvalue="nothing more"):
        if own != other:
            error = Error(f"the sum {label} has {own} here, and {other} at {adder}")
            raise shareable(error, f"the arrays of a sum have other names, shapes or types here than at {adder}")
    if plan.noise != asked.noise:
        raise Error(f"the clip or the rho of a private sum is not the same here as at {adder}")
